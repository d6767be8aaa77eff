"""Sets up JAX for a command."""

import os
from pathlib import Path

import jax

from pcsd_jax.hardware import pod
from pcsd_jax.hardware.cpu import keep_freed_memory

# libtpu, installed without a TPU for launch/fit.py, prints errors unless it is told some TPU and host.
NO_TPU = {"TPU_ACCELERATOR_TYPE": "v5litepod-4", "TPU_WORKER_HOSTNAMES": "localhost"}


def start_jax() -> None:
    """Joins the pod, if any. Compiled programs are kept on disk, in $JAX_COMPILATION_CACHE_DIR if that is set."""
    if not jax.config.jax_platforms:  # JAX sets it where there is a TPU
        for name, value in NO_TPU.items():
            os.environ.setdefault(name, value)
    pod.join()
    if not jax.config.jax_compilation_cache_dir:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "pcsd-jax" / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if jax.default_backend() == "cpu":
        keep_freed_memory()
