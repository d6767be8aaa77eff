"""Makes the sampler's copy of the weights: in the compute dtype, layer by layer, and split over a host's devices.

Adapters stay apart from the weights, because merging them in bfloat16 would round most of a small change away.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from pcsd_jax.hardware.layout import AXIS, SAME, STACK, TABLE, Layout, role_of, unstacked
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.sampling.draw import VOCAB_BLOCK

Path = tuple[str, ...]


def reshard(layout: Layout, host_devices: int, dtype: Any, variables: Variables, layer: Array) -> Variables:
    """Copies variables that are laid out for training, on all hosts at once. Of a stack it copies only `layer`.

    Each host gets the same parts, so along a split axis the result repeats once for each host.
    """
    specs = flatten_dict(layout.specs(variables))

    def own_part(path: Path, stored: Array, layer: Array) -> Array:
        spec = tuple(specs[path])
        if path[1] == STACK:
            stored, spec = stored[layer], spec[1:]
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

    def on_each_device(variables: Variables, layer: Array) -> Variables:
        return unflatten_dict({path: own_part(path, x, layer) for path, x in flatten_dict(variables).items()})

    inputs, outputs = (unflatten_dict(specs), SAME), split_specs(variables, AXIS)
    mapped = jax.shard_map(on_each_device, mesh=layout.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
    return mapped(variables, layer)


def stacks_and_rest(variables: Variables) -> tuple[Variables, Variables]:
    leaves = flatten_dict(variables)
    stacks = {path: x for path, x in leaves.items() if path[1] == STACK}
    return unflatten_dict(stacks), unflatten_dict({path: x for path, x in leaves.items() if path not in stacks})


def layer_by_layer(copy: Callable[[Variables, Any], Variables], variables: Variables) -> Variables:
    """Makes the whole copy with one call of a `reshard` for each layer, and one for the other weights.

    A single program would take far longer to compile, and might gather the whole model at once.
    """
    stacks, rest = stacks_and_rest(variables)
    parts = flatten_dict(copy(rest, np.int32(0)))
    for layer in range(len(jax.tree.leaves(stacks)[0])):
        # CPU devices can hang in their collectives if dozens of programs are queued.
        copied = jax.block_until_ready(copy(stacks, np.int32(layer)))
        for (collection, _, *names), part in flatten_dict(copied).items():
            parts[collection, f"{STACK}_{layer}", *names] = part
    return unflatten_dict(parts)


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
