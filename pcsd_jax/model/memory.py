"""What each kind of layer remembers of the text it has read. The teacher's prefixes and the sampler's slots hold it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pcsd_jax.model.spec import DELTA_NET, DeltaNetSpec, ModelSpec


class Recurrent(NamedTuple):
    """A Gated DeltaNet layer's memory, which does not grow with the text. It is all zeros before the first token."""

    state: Any  # [heads, key size, value size] in float32
    window: Any  # [taps − 1, channels] the convolution's latest inputs


def delta_net_memory(sizes: DeltaNetSpec, dtype: Any) -> Recurrent:
    return Recurrent(
        jax.ShapeDtypeStruct((sizes.num_value_heads, sizes.key_head_dim, sizes.value_head_dim), jnp.float32),
        jax.ShapeDtypeStruct((sizes.conv_kernel_dim - 1, sizes.channels), dtype),
    )


def layer_memory(spec: ModelSpec, kind: str, positions: int, dtype: Any) -> tuple[Any, Any]:
    """The shapes of one layer's memory of one sequence. That of attention is its keys and values."""
    if kind == DELTA_NET:
        return delta_net_memory(spec.delta_net, dtype)
    keys = jax.ShapeDtypeStruct((positions, spec.kv_heads, spec.head_size), dtype)
    return keys, keys


def memory_shapes(spec: ModelSpec, positions: int, dtype: Any) -> list:
    """All layers' memory of one sequence, as the decoder's scan takes it: a stack for each layer of a period."""
    period = [layer_memory(spec, kind, positions, dtype) for kind in spec.period]
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((spec.periods, *x.shape), x.dtype), period)


def byte_count(shapes: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))
