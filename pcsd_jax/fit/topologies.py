"""Devices that can be compiled for but not run on, from a name such as h100:8 or v5e:2x4."""

import importlib.util
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from pcsd_jax.errors import UserError, gist
from pcsd_jax.hardware.peaks import PEAKS

MOST_DEVICES, GPUS_IN_A_HOST = 1024, 8
GPU_JAX = "0.10.2"  # JAX 0.12 asks cuDNN for a plan while it compiles, and that needs a GPU's driver.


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
    """Grouped into hosts as Cloud TPU groups them."""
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
    topology = f"1x{hosts}x{count // hosts}"
    return topologies.get_topology_desc(platform="cuda", target_config=_target_config(gpu), topology=topology).devices


def _target_config(gpu: Gpu) -> str:
    """XLA's GpuTargetConfigProto, as text. The limits that are written out are the same on all of these GPUs."""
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
