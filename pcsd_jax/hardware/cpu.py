"""Settings that only CPUs need."""

import ctypes
import functools
import platform as host

import jax

_PLAIN_MATMULS = {"xla_cpu_experimental_ynn_fusion_type": "reduce"}


@functools.cache
def compiler_options(platform: str) -> dict[str, str]:
    """For programs with large matmuls, which on x86 are faster in Eigen than in XLA's default library."""
    if platform != "cpu" or host.machine() != "x86_64":
        return {}
    try:
        jax.jit(lambda: 0).lower().compile(_PLAIN_MATMULS)
    except jax.errors.JaxRuntimeError:  # the option is experimental, and changes only the speed
        return {}
    return _PLAIN_MATMULS


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. XLA frees its scratch space after every call, and fresh pages are slow."""
    if host.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
