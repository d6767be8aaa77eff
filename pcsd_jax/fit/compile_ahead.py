"""Compiles a run's programs for devices that are not here, and adds up what each leaves on a device."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

from pcsd_jax.hardware.compiling import Call, bytes_on_device
from pcsd_jax.setup.initial_state import snapshot_shapes
from pcsd_jax.setup.method import load_method
from pcsd_jax.setup.plan import Plan, make_plan
from pcsd_jax.setup.programs import Programs, build_programs

UNITS = {"G": 2**30, "T": 2**40, ")": 1}  # The compiler writes "17.20G" or "(size=18468359372)".
SCORING = ("reference", "old log-probs", "teacher")


@dataclasses.dataclass(frozen=True)
class Stage:
    """One shape of one program of an update."""

    call: Call
    held: int  # Bytes on a device while it runs, with its arguments but without its scratch space and results.

    def peak(self) -> float:
        """Bytes on one device, also when the TPU compiler refuses the program for its size."""
        try:
            used = self.call.compile().memory_analysis()
        except jax.errors.JaxRuntimeError as error:
            headline = str(error).partition("\n")[0]
            wanted = re.search(r"(\d[\d.]*)([GT)])", headline)
            if not ("RESOURCE_EXHAUSTED" in headline and "hbm" in headline.lower() and wanted):
                raise
            return float(wanted[1]) * UNITS[wanted[2]] + self.held - bytes_on_device(self.call.arguments)
        # The compiler drops unused arguments, which stay in memory all the same, and pads the others.
        padding = max(0, used.argument_size_in_bytes - bytes_on_device(self.call.arguments))
        return self.held + padding + used.peak_memory_in_bytes - used.argument_size_in_bytes


@dataclasses.dataclass(frozen=True)
class AbstractRun:
    """A run's real programs, built from shapes alone."""

    plan: Plan
    programs: Programs
    stages: list[Stage]

    def arguments(self, program: str) -> tuple:
        return next(call.arguments for call in self.programs.calls if call.name == program)

    def large_programs(self) -> int:
        """How many programs that contain the model's layers the run compiles, counting every shape."""
        large = [call for call in self.programs.calls if call.has_layers]
        return len({(call.program, tuple(x.shape for x in jax.tree.leaves(call.arguments))) for call in large})


def abstract_run(config: ConfigDict, devices: Sequence[Any], skills_tokens: int) -> AbstractRun:
    """Reads no weights, tokenizer or data, and compiles nothing yet."""
    method = load_method(config)
    plan = make_plan(config, devices, method=method)
    max_prompt = config.rollout.max_prompt_tokens + (skills_tokens if method.student_sees_skills else 0)
    frozen = plan.frozen_shapes() if method.needs_frozen_model(config) else {}
    programs = build_programs(
        plan,
        method,
        frozen,
        known_ids=plan.spec.vocab - 1,
        end_ids=(0,),
        max_prompt=max_prompt,
        longest_skills=skills_tokens,
    )

    resident: list[Any] = [frozen, snapshot_shapes(plan, method).trees()]
    if plan.teacher_spec:
        resident.append(plan.frozen_shapes(plan.teacher_spec))
    resident += [programs.teacher.prefix_shapes()] * programs.kept_prefixes
    return AbstractRun(plan, programs, _stages(programs.calls, resident))


def _stages(calls: Sequence[Call], resident: Any) -> list[Stage]:
    stages, scorer = [], ""
    for index, call in enumerate(calls):
        scorer = call.name if call.name in SCORING else scorer  # A scorer's other calls follow its main one.
        scoring = scorer, "read prefix"
        after_scoring = next(x.name for x in calls[index:] if x.name not in scoring)
        if call.name in ("prefill", "decode") or (call.name in scoring and after_scoring == "copy weights"):
            own = jax.tree.leaves(call.arguments)  # These read a copy, which may look just like resident weights.
        else:
            own = list((_arrays(call.arguments) - _arrays(resident)).elements())
        stages.append(Stage(call, bytes_on_device(resident) + bytes_on_device(own)))
    return stages


def _arrays(tree: Any) -> collections.Counter:
    return collections.Counter(jax.tree.leaves(tree))
