"""Compiles a run's programs for a TPU that is not here, and adds up what each leaves on a chip."""

import collections
import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import topologies
from ml_collections import ConfigDict

from pcsd_jax.errors import UserError
from pcsd_jax.hardware.compiling import Call
from pcsd_jax.objective.interface import Method
from pcsd_jax.setup.initial_state import snapshot_shapes
from pcsd_jax.setup.inputs import load_method
from pcsd_jax.setup.memory import KEPT_SKILL_TEXTS
from pcsd_jax.setup.plan import Plan, make_plan
from pcsd_jax.setup.programs import Programs, TextSizes, build_programs

MAX_CHIPS = 1024
UNITS = {"G": 2**30, "T": 2**40, ")": 1}  # The compiler writes "17.20G" or "(size=18468359372)".
SCORING = ("reference", "old log-probs", "teacher")
# The phase of an update that each call belongs to. A scorer's other calls belong to the phase that they follow.
PHASES = {
    "publish": "prefill",
    "new cache": "prefill",
    "copy": "prefill",
    "prefill": "prefill",
    "decode": "decode",
    **{name: name for name in SCORING},
    "zero sums": "step",
    "accumulate": "step",
    "apply": "step",
}


def tpu_devices(topology: str) -> Sequence[Any]:
    """Devices that can be compiled for but not run on, grouped into hosts as Cloud TPU groups them."""
    match = re.fullmatch(r"(v5e|v6e):([1-9]\d*x[1-9]\d*)|(v4|v5p):([1-9]\d*x[1-9]\d*x[1-9]\d*)", topology)
    advice = "Give one such as v5e:1x1, v5e:2x4 (a v5e-8), v5e:4x4, v6e:2x2, v4:2x2x1 (a v4-8) or v5p:2x2x2."
    sides = [int(side) for side in topology.partition(":")[2].split("x")] if match else []
    if not match or math.prod(sides) > MAX_CHIPS:
        raise UserError(f"{topology!r} is not a TPU topology of at most {MAX_CHIPS} chips. {advice}")
    one_host = len(sides) == 2 and math.prod(sides) <= 8
    try:
        return topologies.get_topology_desc(
            topology,
            "tpu",
            chip_config_name="default" if len(sides) == 2 else "megacore",
            chips_per_host_bounds=(*sides, 1) if one_host else (2, 2, 1),
            num_slices=1,
        ).devices
    except RuntimeError as error:
        raise UserError(f"libtpu cannot describe {topology}: {error}. {advice}") from error


@dataclasses.dataclass(frozen=True)
class Stage:
    """One program of an update, at its largest shape, since that is the one that needs the most memory."""

    phase: str
    call: Call
    held: int  # Bytes on a chip while it runs, with its arguments but without its scratch space and results.

    def peak(self) -> float:
        """Bytes on one chip, also when the compiler refuses the program for its size."""
        try:
            used = self.call.compile().memory_analysis()
        except jax.errors.JaxRuntimeError as error:
            headline = str(error).partition("\n")[0]
            wanted = re.search(r"(\d[\d.]*)([GT)])", headline)
            if not ("RESOURCE_EXHAUSTED" in headline and "hbm" in headline.lower() and wanted):
                raise
            return float(wanted[1]) * UNITS[wanted[2]] + self.held - bytes_on_chip(self.call.arguments)
        # The compiler drops unused arguments, which stay in memory all the same, and pads the others.
        padding = max(0, used.argument_size_in_bytes - bytes_on_chip(self.call.arguments))
        return self.held + padding + used.peak_memory_in_bytes - used.argument_size_in_bytes


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    """A run's real programs, built from shapes alone."""

    plan: Plan
    method: Method
    programs: Programs
    stages: list[Stage]

    def large_programs(self) -> int:
        """How many programs that contain the model's layers the run compiles, counting every shape."""
        large = [call for call in self.programs.calls if call.has_layers]
        return len({(call.program, tuple(x.shape for x in jax.tree.leaves(call.arguments))) for call in large})


def rehearse(config: ConfigDict, devices: Sequence[Any], skills_tokens: int) -> Rehearsal:
    """Reads no weights, tokenizer or data, and compiles nothing yet."""
    method, plan = load_method(config), make_plan(config, devices)
    max_prompt = config.rollout.max_prompt_tokens + (skills_tokens if method.student_sees_skills else 0)
    frozen = plan.frozen_shapes()
    programs = build_programs(plan, method, TextSizes(plan.spec.vocab - 1, (0,), max_prompt, skills_tokens), frozen)

    resident: list[Any] = [frozen, snapshot_shapes(plan, method).trees()]
    if plan.teacher_spec:
        resident.append(plan.frozen_shapes(plan.teacher_spec))
    if method.has_teacher and config.teacher == "frozen":
        resident += [programs.teacher.prefix_shapes()] * KEPT_SKILL_TEXTS
    return Rehearsal(plan, method, programs, _stages(programs.calls, resident))


def _stages(calls: Sequence[Call], resident: Any) -> list[Stage]:
    shapes: dict[tuple[str, str], list[Call]] = collections.defaultdict(list)
    phase = ""
    for call in calls:
        phase = PHASES.get(call.name, phase)
        # Reading a prefix is a small part of what the teacher's own program does, and is seldom run.
        if call.name != "read prefix":
            shapes[phase, call.name].append(call)

    stages = []
    for (phase, name), alike in shapes.items():
        call = max(alike, key=lambda call: bytes_on_chip(call.arguments))
        if name in ("prefill", "decode") or (name in SCORING and (phase, "copy weights") in shapes):
            own = jax.tree.leaves(call.arguments)  # These read a copy, which may look just like resident weights.
        else:
            own = list((_arrays(call.arguments) - _arrays(resident)).elements())
        stages.append(Stage(phase, call, bytes_on_chip(resident) + bytes_on_chip(own)))
    return stages


def _arrays(tree: Any) -> collections.Counter:
    return collections.Counter(jax.tree.leaves(tree))


def bytes_on_chip(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))
