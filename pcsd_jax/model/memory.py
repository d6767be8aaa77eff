"""What a layer remembers of the text that it has read. The teacher's prefixes and the sampler's slots hold this."""

from typing import Any

import jax

from pcsd_jax.model.spec import ModelSpec


def layer_memory(spec: ModelSpec, positions: int, dtype: Any) -> tuple[Any, Any]:
    """The shapes of one layer's keys and values, for one sequence."""
    keys = jax.ShapeDtypeStruct((positions, spec.kv_heads, spec.head_size), dtype)
    return keys, keys


def memory_shapes(spec: ModelSpec, positions: int, dtype: Any) -> Any:
    """All layers' memory of one sequence, stacked as the decoder's scan takes it."""
    layer = layer_memory(spec, positions, dtype)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((spec.layers, *x.shape), x.dtype), layer)


def byte_count(shapes: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))
