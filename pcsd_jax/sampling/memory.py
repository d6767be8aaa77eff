"""What the sampler needs of each device's memory, known from sizes alone."""

import dataclasses
from typing import Any

import jax

from pcsd_jax.model.memory import byte_count
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.model.weights import param_shapes, random_adapters
from pcsd_jax.sampling.cache import empty_cache
from pcsd_jax.sampling.shape import SamplerShape
from pcsd_jax.sampling.weights import published_shapes

LOGIT_COPIES = 3  # float32 arrays of the vocabulary's size that a draw may hold for each slot


@dataclasses.dataclass(frozen=True)
class SamplerBytes:
    weights: int  # a device's part of the sampler's copy
    slot: int  # one slot's keys, values and logits

    def total(self, slots: int) -> int:
        return self.weights + slots * self.slot

    def slots_within(self, free_bytes: float, wanted: int) -> int:
        """As many of the `wanted` slots as fit on a device, which may be 0."""
        return int(max(0, min(wanted, (free_bytes - self.weights) / self.slot)))


def sampler_bytes(
    spec: ModelSpec, dtype: Any, host_devices: int, max_prompt: int, max_response: int, lora_rank: int = 0
) -> SamplerBytes:
    """The programs' scratch space comes on top; `launch/fit.py` gives exact figures."""
    variables = {"params": param_shapes(spec)}
    if lora_rank:
        variables["lora"] = jax.eval_shape(lambda: random_adapters(spec, lora_rank, jax.random.key(0)))
    capacity = SamplerShape(1, max_prompt, max_response).capacity
    cache = jax.eval_shape(lambda: empty_cache(spec, 1, capacity, dtype))
    weights = published_shapes(variables, dtype, host_devices)
    return SamplerBytes(byte_count(weights), byte_count(cache) + LOGIT_COPIES * spec.vocab * 4)
