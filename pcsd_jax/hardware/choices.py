"""How a run uses each kind of device. Code reads these choices and not the device's name, so that a test can give a
CPU an accelerator's. No accelerator has timed them: they follow from published rates and compilers' buffers.
"""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Choices:
    """The defaults are a TPU's."""

    dtype: str = "bfloat16"  # of model.dtype=auto
    kernel: str = "pallas"  # the fastest attention; see model/attention
    xla_tile: int = 512  # queries and keys that XLA's attention takes at a time
    wave: int = 8  # pages that a recurrent layer takes at a time; see model/tree_scan.py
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
    compiles_every_shape: bool = True  # before the first update, and not when it is first needed
    tiny_model: int = 10**7  # With fewer parameters, compiling a second shape takes longer than computing its padding.


CHOICES = {  # by `jax.Device.platform`
    "tpu": Choices(),
    "gpu": Choices(kernel="cudnn", converts_all_layers=False, most_slots=256),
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
    """cuDNN's attention needs an NVIDIA GPU, Ampere or newer."""
    choices = CHOICES[device.platform]
    if device.platform == "gpu" and not ("NVIDIA" in device.device_kind and float(device.compute_capability) >= 8):
        return dataclasses.replace(choices, kernel="xla")
    return choices
