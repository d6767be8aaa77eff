"""Settings that only CPUs need."""

import ctypes
import functools
import platform as host

import jax

# Measured on x86. They change only the speed, so one that this JAX no longer has is left out.
TUNING: dict[str, str | bool] = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",  # leaves large matmuls to Eigen
    "xla_cpu_use_fusion_emitters": False,  # compiles a third sooner
}


@functools.cache
def compiler_options(platform: str) -> dict[str, str | bool]:
    """For programs with large matmuls. Decoding is faster with XLA's defaults."""
    if platform != "cpu" or host.machine() != "x86_64":
        return {}
    return {name: value for name, value in TUNING.items() if _is_known({name: value})}


def _is_known(option: dict[str, str | bool]) -> bool:
    try:
        jax.jit(lambda: 0).lower().compile(option)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. XLA frees its scratch space after every call, and fresh pages are slow."""
    if host.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
