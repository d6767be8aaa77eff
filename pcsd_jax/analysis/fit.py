"""Checks whether a run fits an accelerator, by compiling its programs for devices that are not here."""

import collections
import dataclasses
import importlib.util
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies
from ml_collections import ConfigDict

from pcsd_jax.errors import UserError, gist
from pcsd_jax.hardware.compiling import Call, bytes_on_device
from pcsd_jax.hardware.devices import PEAKS
from pcsd_jax.training.experiment import load_method
from pcsd_jax.training.plan import Plan, make_plan
from pcsd_jax.training.programs import Programs, build_programs
from pcsd_jax.training.state import snapshot_shapes

MOST_DEVICES, GPUS_IN_A_HOST = 1024, 8
GPU_JAX = "0.10.2"  # JAX 0.12 asks cuDNN for a plan while it compiles, and that needs a GPU's driver.
UNITS = {"G": 2**30, "T": 2**40, ")": 1}  # The compiler writes "17.20G" or "(size=18468359372)".
SCORING = ("reference", "old log-probs", "teacher")


class Gpu(NamedTuple):
    kind: str  # as `jax.Device.device_kind` has it
    memory: int  # bytes
    capability: tuple[int, int]
    cores: int
    units_per_core: int
    threads_per_core: int
    shared_kib_per_core: int
    cache_mib: int
    clock_ghz: float


# The figures are those of XLA's own descriptions. XLA has none of the L4, whose figures are NVIDIA's.
GPUS = {
    "h100": Gpu("NVIDIA H100 80GB HBM3", 84_942_979_072, (9, 0), 132, 128, 2048, 228, 50, 1.98),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 85_100_068_864, (8, 0), 108, 64, 2048, 164, 40, 1.41),
    "a100-40gb": Gpu("NVIDIA A100-SXM4-40GB", 42_298_834_944, (8, 0), 108, 64, 2048, 164, 40, 1.41),
    "l4": Gpu("NVIDIA L4", 23_583_784_960, (8, 9), 58, 128, 1536, 100, 48, 2.04),
}
EXAMPLES = (
    f"Give a GPU ({', '.join(GPUS)}) and a count, as in h100:8, or a TPU slice such as v5e:1x1, v5e:2x4 (a v5e-8), "
    "v6e:2x2, v4:2x2x1 (a v4-8) or v5p:2x2x2."
)


def described_devices(topology: str) -> Sequence[Any]:
    name, _, size = topology.partition(":")
    dimensions = dict.fromkeys(GPUS, 1) | {"v5e": 2, "v6e": 2, "v4": 3, "v5p": 3}
    sides = [int(side) for side in size.split("x")] if re.fullmatch(r"[1-9]\d{0,3}(x[1-9]\d{0,3})*", size) else []
    if len(sides) != dimensions.get(name) or math.prod(sides) > MOST_DEVICES:
        raise UserError(f"{topology!r} is not a topology of at most {MOST_DEVICES} devices. {EXAMPLES}")
    try:
        return _gpus(GPUS[name], *sides) if name in GPUS else _tpus(topology, sides)
    except RuntimeError as error:
        raise UserError(f"The compiler cannot describe {topology}: {gist(error)}. {EXAMPLES}") from error


def _tpus(topology: str, sides: list[int]) -> Sequence[Any]:
    """Groups the chips into hosts as Cloud TPU does."""
    if not importlib.util.find_spec("libtpu"):
        raise UserError('The TPU compiler is not installed. On Linux, run: pip install "jax[tpu]"')
    one_host = len(sides) == 2 and math.prod(sides) <= 8
    return topologies.get_topology_desc(
        topology,
        "tpu",
        chip_config_name="default" if len(sides) == 2 else "megacore",
        chips_per_host_bounds=(*sides, 1) if one_host else (2, 2, 1),
        num_slices=1,
    ).devices


def _gpus(gpu: Gpu, count: int) -> Sequence[Any]:
    hosts = math.ceil(count / GPUS_IN_A_HOST)
    if hosts > 1 and count % GPUS_IN_A_HOST:
        raise UserError(f"{count} GPUs do not fill hosts of {GPUS_IN_A_HOST}. Give {hosts * GPUS_IN_A_HOST}, or fewer.")
    if jax.__version__ != GPU_JAX or not importlib.util.find_spec("jax_cuda12_plugin"):
        raise UserError(
            f"Compiling for a GPU that is not here needs JAX {GPU_JAX} with its CUDA plugin. On Linux, run this in a "
            f'virtual environment of its own: pip install "jax[cuda12]=={GPU_JAX}"'
        )
    # JAX asks the present GPU how wide a head cuDNN takes, and there is none. The version is fixed above.
    cudnn: Any = importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")
    cudnn.check_compute_capability = lambda least: gpu.capability >= tuple(map(int, least.split(".")))
    topology = f"1x{hosts}x{count // hosts}"
    return topologies.get_topology_desc(platform="cuda", target_config=_target_config(gpu), topology=topology).devices


def _target_config(gpu: Gpu) -> str:
    """Writes XLA's GpuTargetConfigProto. The limits that are written out are the same on all of these GPUs."""
    return f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.kind}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {gpu.capability[0]} minor: {gpu.capability[1]} }}
            device_memory_size: {gpu.memory}  memory_bandwidth: {PEAKS[gpu.kind].bandwidth:.0f}
            l2_cache_size: {gpu.cache_mib * 2**20}  clock_rate_ghz: {gpu.clock_ghz}
            core_count: {gpu.cores}  fpus_per_core: {gpu.units_per_core}
            threads_per_core_limit: {gpu.threads_per_core}  threads_per_block_limit: 1024  threads_per_warp: 32
            shared_memory_per_core: {gpu.shared_kib_per_core * 1024}  shared_memory_per_block: 49152
            shared_memory_per_block_optin: {(gpu.shared_kib_per_core - 1) * 1024}
            registers_per_core_limit: 65536  registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
        }}"""


@dataclasses.dataclass(frozen=True)
class Stage:
    """One shape of one program of an update."""

    call: Call
    held: int  # Bytes on a device while it runs, with its arguments but without its scratch space and results.

    def peak(self) -> float:
        """Returns the bytes on one device, even if the TPU compiler refuses the program for its size."""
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

    def argument_bytes(self, program: str) -> list[int]:
        return next(list(map(bytes_on_device, x.arguments)) for x in self.programs.calls if x.name == program)

    def large_programs(self) -> int:
        """Counts the programs that contain the model's layers, with every shape of each."""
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
