"""A setting that only CPUs need."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. XLA frees its scratch space after every call, and fresh pages are slow."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
