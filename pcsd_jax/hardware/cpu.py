"""Settings that only CPUs need."""

import ctypes
import functools
import platform as host
from pathlib import Path

import jax


@functools.cache
def compiler_options(platform: str) -> dict[str, str]:
    """For programs with large matmuls, which Eigen ran faster on a Xeon, and XLA's default faster on an EPYC."""
    info = Path("/proc/cpuinfo")
    if platform != "cpu" or not info.exists() or "GenuineIntel" not in info.read_text():
        return {}
    options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
    try:
        jax.jit(lambda: 0).lower().compile(dict(options))
    except jax.errors.JaxRuntimeError:  # this JAX no longer has the option, which changes only the speed
        return {}
    return options


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. XLA frees its scratch space after every call, and fresh pages are slow."""
    if host.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
