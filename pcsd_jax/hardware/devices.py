"""Starts JAX, and says how a run uses each kind of device."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import platform as host
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental.compilation_cache import compilation_cache

from pcsd_jax.errors import UserError, cache_folder, gist
from pcsd_jax.hardware import pod


@dataclasses.dataclass(frozen=True)
class Choices:
    """How a run uses one kind of device. The defaults suit a TPU."""

    dtype: str = "bfloat16"  # of model.dtype=auto
    kernel: str = "pallas"  # the fastest attention; see model/attention.py
    cudnn_head_size: int = 128  # the widest heads that cuDNN takes
    xla_tile: int = 512  # queries and keys that XLA's attention takes at a time
    wave: int = 8  # pages that a recurrent layer takes at a time; see `pages.tree_scan`
    logit_chunk: int = 1024  # tokens whose logits exist at one time
    # Larger micro-batches would lose as much to padding as they save in calls.
    micro_tokens: tuple[int, ...] = (10240, 8192, 6144, 5120, 4096, 3072, 2048, 1024)
    # Keeping activations saves a quarter of the step. That is lost again if it makes micro-batches smaller than this,
    # because reading the weights, or under fsdp exchanging them, then takes much of the time.
    light_remat_tokens: int = 3072
    light_remat_tokens_sharded: int = 8192
    converts_all_layers: bool = True  # whether the step may hold all layers' weights in the compute dtype at once
    most_slots: int = 128
    spare_slots: float = 1.25  # On a host with many devices, they let a prompt go to one that would idle in prefill.
    samples_few_rows: bool = False  # whether fewer rows take less time, so that the sampler has narrow programs too
    launch_blocks: bool = False  # whether a program with a loop of varying length holds the thread that launches it
    compiles_every_shape: bool = True  # before the first update, and not when it is first needed
    tiny_model: int = 10**7  # With fewer parameters, compiling a second shape takes longer than computing its padding.


CHOICES = {  # by `jax.Device.platform`
    "tpu": Choices(),
    "gpu": Choices(kernel="cudnn", converts_all_layers=False, most_slots=256, launch_blocks=True),
    "cpu": Choices(
        dtype="float32",
        kernel="xla",
        xla_tile=64,
        wave=1,
        logit_chunk=256,
        micro_tokens=(4096, 2048, 1024),
        light_remat_tokens=1024,
        light_remat_tokens_sharded=1024,
        most_slots=64,
        spare_slots=1,
        samples_few_rows=True,
        compiles_every_shape=False,
    ),
}


def choices_for(device: Any) -> Choices:
    """cuDNN's attention needs an NVIDIA GPU, Ampere or newer. On Hopper it also takes Qwen3.5's heads of 256."""
    choices = CHOICES[device.platform]
    if device.platform != "gpu":
        return choices
    capability = float(device.compute_capability) if "NVIDIA" in device.device_kind else 0
    if capability < 8:
        return dataclasses.replace(choices, kernel="xla")
    return dataclasses.replace(choices, cudnn_head_size=256) if capability == 9 else choices


class Peak(NamedTuple):
    flops: float  # per second, in dense bfloat16 matrix products
    bandwidth: float  # bytes per second, between the device and its memory
    links: float = 32e9  # bytes per second that it can send: by PCIe 4, by NVLink, or both ways round a ring of TPUs


# By `jax.Device.device_kind`.
PEAKS = {
    "TPU v4": Peak(275e12, 1200e9, 90e9),
    "TPU v5 lite": Peak(197e12, 819e9, 100e9),  # v5e
    "TPU v5": Peak(459e12, 2765e9, 200e9),  # v5p
    "TPU v6 lite": Peak(918e12, 1640e9, 200e9),  # v6e
    "TPU7x": Peak(1153.5e12, 3690e9, 100e9),  # half a chip, which is what JAX calls a device
    "NVIDIA A10": Peak(125e12, 600e9),
    "NVIDIA A40": Peak(150e12, 696e9),
    "NVIDIA A100-PCIE-40GB": Peak(312e12, 1555e9),
    "NVIDIA A100-SXM4-40GB": Peak(312e12, 1555e9, 300e9),
    "NVIDIA A100 80GB PCIe": Peak(312e12, 1935e9),
    "NVIDIA A100-SXM4-80GB": Peak(312e12, 2039e9, 300e9),
    "NVIDIA L4": Peak(121e12, 300e9),
    "NVIDIA L40S": Peak(362e12, 864e9),
    "NVIDIA H100 PCIe": Peak(756e12, 2000e9, 64e9),
    "NVIDIA H100 NVL": Peak(835e12, 3900e9, 64e9),
    "NVIDIA H100 80GB HBM3": Peak(989e12, 3350e9, 450e9),
    "NVIDIA H200": Peak(989e12, 4800e9, 450e9),
    "NVIDIA B200": Peak(2250e12, 8000e9, 900e9),
}


@functools.cache
def compiler_options(platform: str) -> dict[str, str]:
    """Returns XLA's options for programs with large matmuls. Eigen runs those faster on a Xeon, but not on an EPYC."""
    info = Path("/proc/cpuinfo")
    if platform != "cpu" or not info.exists() or "GenuineIntel" not in info.read_text():
        return {}
    options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
    try:
        jax.jit(lambda: 0).lower().compile(dict(options))
    except jax.errors.JaxRuntimeError:  # This JAX no longer has the option, which changes only the speed.
        return {}
    return options


def sampler_options(platform: str) -> dict[str, Any]:
    """Returns XLA's options for the sampler. On a GPU it would copy the gate and up weights together at every step."""
    return {"xla_gpu_dot_merger_threshold_mb": 0} if platform == "gpu" else {}


# JAX would take only 75% of a GPU, which is too little for the paper's run on 80 GB. The rest is for cuDNN and NCCL.
GPU_SHARE = 0.94
# Compiling for a TPU needs libtpu on a machine without one. There it prints errors unless it is told a type and a host.
NO_TPU = {"TPU_ACCELERATOR_TYPE": "v5litepod-4", "TPU_WORKER_HOSTNAMES": "localhost"}
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # These are mallopt's options in glibc's malloc.h.
GLIBC = ctypes.CDLL(None) if host.libc_ver()[0] == "glibc" else None


def gpu_share() -> float:
    """Returns the share of a GPU's memory that a run takes: GPU_SHARE, unless the user has set another."""
    return float(
        os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", GPU_SHARE)
    )


@functools.cache
def start_jax() -> None:
    """Joins the pod if there is one, starts the devices, and turns on the compilation cache.

    Only the first call does anything. Devices that have started already, and options that the user has set, stay as
    they are.
    """
    defaults = dict(NO_TPU) if jax.config.values["jax_platforms"] is None else {}  # JAX sets this where it finds a TPU.
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # This is the variable's newer name, and JAX refuses to have both.
        defaults["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(GPU_SHARE)
    if has_only_cpus():
        keep_freed_memory()
    with _environment_defaults(defaults):
        pod.join()
        try:
            jax.default_backend()
        except RuntimeError as error:
            advice = "Check that no other run holds the accelerator."
            raise UserError(f"JAX cannot start ({gist(error)}). {advice}") from error
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError("This TPU slice has several hosts. Set PCSD_COORDINATOR=auto on each, or use tpu_pod.py.")
    _set_up_compilation_cache()


@contextlib.contextmanager
def running_jax() -> Iterator[None]:
    """Starts JAX for a block, in which an error on one host ends every host's process. Such blocks may nest."""
    start_jax()
    try:
        with pod.failing_together():
            yield
    finally:
        if GLIBC:  # The process may live on, as a notebook does, so it returns what `keep_freed_memory` has kept.
            GLIBC.malloc_trim(0)


def has_only_cpus() -> bool:
    """Says whether JAX will find no accelerator, without starting it."""
    return jax.config.values["jax_platforms"] == "cpu" or not (find_spec("jax_plugins") or find_spec("libtpu"))


def keep_freed_memory() -> None:
    """Makes glibc reuse large blocks. XLA frees its scratch space after every call, and fresh pages are slow.

    This helps most before JAX starts, since a thread that already has its own arena still maps each large block anew.
    """
    if GLIBC:
        for option, value in ((M_TRIM_THRESHOLD, -1), (M_MMAP_MAX, 0), (M_ARENA_MAX, 1)):
            GLIBC.mallopt(option, value)


@contextlib.contextmanager
def _environment_defaults(defaults: dict[str, str]) -> Iterator[None]:
    """Sets those variables that are unset, for the block only, so that no child process inherits them."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def _set_up_compilation_cache() -> None:
    """A single host keeps compiled programs on disk, in $JAX_COMPILATION_CACHE_DIR if that is set. A pod keeps none."""
    if jax.process_count() > 1:
        # JAX caches only host 0's programs. With JAX 0.12.1, a program that host 0 loads and the others compile hangs
        # in its collectives, and jax-ml/jax#38004 reports that a cached program for some of a TPU's chips halts them.
        # Little is lost, since host 0 would wait for the other hosts to compile.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()  # JAX reads that option at its first compilation, which may have passed.
        return
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
    threshold = "jax_persistent_cache_min_compile_time_secs"
    if jax.config.values[threshold] == 1 and threshold.upper() not in os.environ:  # JAX's default skips most programs.
        jax.config.update(threshold, 0.1)
    # On a full disk JAX would warn for each program. A run does not need the cache, and reports a full workdir itself.
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache entry")
