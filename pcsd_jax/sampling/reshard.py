"""Makes the sampler's copy of the weights: in the compute dtype, layer by layer, and split over a host's devices.

Adapters stay apart from the weights, because merging them in bfloat16 would round most of a small change away.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from pcsd_jax.hardware.layout import AXIS, SAME, STACK, TABLE, Layout, role_of, unstacked
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.sampling.draw import VOCAB_BLOCK

Path = tuple[str, ...]


def reshard(layout: Layout, host_devices: int, dtype: Any, variables: Variables) -> Variables:
    """Makes the copy on all hosts at once, from variables that are laid out for training.

    Each host gets the same parts, so along a split axis the result repeats once for each host.
    """
    specs = flatten_dict(layout.specs(variables))

    def own_part(path: Path, spec: tuple, stored: Array) -> Array:
        weight = stored.astype(dtype)
        if AXIS in spec:
            weight = lax.all_gather(weight, AXIS, axis=spec.index(AXIS), tiled=True)
        axis = role_of(path).sampler_axis
        if axis is None:
            return weight
        size = _part_shape(path, weight.shape, host_devices)[axis]
        padding = [(0, size * host_devices - length if i == axis else 0) for i, length in enumerate(weight.shape)]
        start = lax.axis_index(AXIS) % host_devices * size
        return lax.dynamic_slice_in_dim(jnp.pad(weight, padding), start, size, axis)

    def on_each_device(variables: Variables) -> Variables:
        parts: dict[Path, Array] = {}
        for path, stored in flatten_dict(variables).items():
            # Without the barrier and the loop, a TPU would gather all weights first, and hold the whole model.
            parts, stored = lax.optimization_barrier((parts, stored))
            spec = tuple(specs[path])
            if path[1] == STACK:
                layers = lax.map(functools.partial(own_part, path, spec[1:]), stored)
                parts |= flatten_dict(unstacked(unflatten_dict({path: layers})))
            else:
                parts[path] = own_part(path, spec, stored)
        return unflatten_dict(parts)

    mapped = jax.shard_map(
        on_each_device,
        mesh=layout.mesh,
        in_specs=(unflatten_dict(specs),),
        out_specs=split_specs(resharded_shapes(variables, dtype, host_devices), AXIS),
        check_vma=False,
    )
    return mapped(variables)


def resharded_shapes(variables: Variables, dtype: Any, devices: int) -> Variables:
    """Returns the shapes of one device's copy, for variables (or their shapes) with stacked layers."""
    layers = flatten_dict(jax.eval_shape(unstacked, variables))
    return unflatten_dict(
        {at: jax.ShapeDtypeStruct(_part_shape(at, x.shape, devices), dtype) for at, x in layers.items()}
    )


def split_specs(weights: Variables, names: str | tuple[str, ...]) -> Variables:
    """Says how the copy lies on a mesh whose axes with these names run over all devices."""

    def spec(path: Path) -> P:
        axis = role_of(path).sampler_axis
        return SAME if axis is None else P(*[None] * axis, names)

    return unflatten_dict({path: spec(path) for path in flatten_dict(weights)})


def _part_shape(path: Path, shape: tuple[int, ...], devices: int) -> tuple[int, ...]:
    """Returns the shape of a device's part of one layer's weight. Sizes that do not divide are padded with zeros."""
    axis = role_of(path).sampler_axis
    if axis is None:
        return shape
    unit = VOCAB_BLOCK if role_of(path) == TABLE else 1
    return *shape[:axis], math.ceil(shape[axis] / (devices * unit)) * unit, *shape[axis + 1 :]
