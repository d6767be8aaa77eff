"""Sets up JAX for a command."""

import os

import jax

from pcsd_jax.errors import UserError, gist
from pcsd_jax.hardware import pod
from pcsd_jax.hardware.cpu import keep_freed_memory
from pcsd_jax.paths import cache_folder

# libtpu, installed without a TPU for launch/fit.py, prints errors unless it is told some TPU and host.
NO_TPU = {"TPU_ACCELERATOR_TYPE": "v5litepod-4", "TPU_WORKER_HOSTNAMES": "localhost"}


def start_jax() -> None:
    """Joins the pod, if any. Compiled programs are kept on disk, in $JAX_COMPILATION_CACHE_DIR if that is set."""
    if jax.config.values["jax_platforms"] is None:  # JAX sets it where there is a TPU
        for name, value in NO_TPU.items():
            os.environ.setdefault(name, value)
    pod.join()
    try:
        platform = jax.default_backend()
    except RuntimeError as error:
        raise UserError(f"JAX cannot start ({gist(error)}). Check that no other run holds the accelerator.") from error
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError("This TPU slice has several hosts. Set PCSD_COORDINATOR=auto on each, or use tpu_pod.py.")
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if platform == "cpu":
        keep_freed_memory()
