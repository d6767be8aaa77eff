"""Sets up JAX for a command."""

import contextlib
import os
import warnings

import jax

from pcsd_jax.errors import UserError, gist
from pcsd_jax.hardware import pod
from pcsd_jax.hardware.cpu import has_only_cpus, keep_freed_memory
from pcsd_jax.paths import cache_folder

# launch/fit.py needs libtpu even without a TPU. There it prints errors unless it is told some TPU type and host name.
NO_TPU = {"TPU_ACCELERATOR_TYPE": "v5litepod-4", "TPU_WORKER_HOSTNAMES": "localhost"}
# JAX would take only 75% of a GPU, which is too little for the paper's run on 80 GB. The rest is for cuDNN and NCCL.
GPU_SHARE = 0.94


def gpu_share() -> float:
    """The share of a GPU's memory that a command takes, unless the user has set another."""
    return float(
        os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", GPU_SHARE)
    )


def start_jax() -> None:
    """Joins the pod, if there is one, starts the devices, and decides where compiled programs are kept."""
    if jax.config.values["jax_platforms"] is None:  # JAX sets this option where it finds a TPU.
        for name, value in NO_TPU.items():
            os.environ.setdefault(name, value)
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # This is the variable's newer name, and JAX refuses to have both.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_SHARE))
    if has_only_cpus():
        keep_freed_memory()
    pod.join()
    try:
        jax.default_backend()
    except RuntimeError as error:
        raise UserError(f"JAX cannot start ({gist(error)}). Check that no other run holds the accelerator.") from error
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError("This TPU slice has several hosts. Set PCSD_COORDINATOR=auto on each, or use tpu_pod.py.")
    _set_up_compilation_cache()


def running_jax() -> contextlib.AbstractContextManager:
    """Starts JAX for a block, in which an error on one host ends every host's process."""
    start_jax()
    return pod.failing_together()


def _set_up_compilation_cache() -> None:
    """A single host keeps compiled programs on disk, in $JAX_COMPILATION_CACHE_DIR if that is set. A pod keeps none."""
    if jax.process_count() > 1:
        # JAX caches only host 0's programs. With JAX 0.12.1, a program that host 0 loads and the others compile hangs
        # in its collectives, and jax-ml/jax#38004 reports that a cached program for some of a TPU's chips halts them.
        # Little is lost, since host 0 would wait for the other hosts to compile.
        jax.config.update("jax_enable_compilation_cache", False)
        return
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # On a full disk JAX would warn for each program. A run does not need the cache, and reports a full workdir itself.
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache entry")
