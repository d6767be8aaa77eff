"""Settings that only CPUs need."""

import ctypes
import functools
import platform as host
from importlib.util import find_spec
from pathlib import Path

import jax

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # The numbers of mallopt's options in glibc's malloc.h.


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


def has_only_cpus() -> bool:
    """Whether JAX will find no accelerator. This does not start it."""
    return jax.config.values["jax_platforms"] == "cpu" or not (find_spec("jax_plugins") or find_spec("libtpu"))


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. XLA frees its scratch space after every call, and fresh pages are slow.

    It must come before JAX starts: a thread that already has an arena of its own still maps each large block anew.
    """
    if host.libc_ver()[0] == "glibc":
        for option, value in ((M_TRIM_THRESHOLD, -1), (M_MMAP_MAX, 0), (M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)
