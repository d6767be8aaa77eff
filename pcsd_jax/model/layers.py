"""The parts that the decoder is built from: products, embeddings, norms and rotary position embeddings."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pcsd_jax.hardware.layout import AXIS, role_of
from pcsd_jax.model.spec import ModelSpec

Rotation = tuple[Array, Array]  # cosines and sines, each [..., tokens, 1, rotated size / 2]
FEW_ROWS = 64  # Up to this many, as in decoding, a CPU multiplies faster with the operands swapped.


@dataclasses.dataclass(frozen=True)
class Compute:
    """How the model is run, as opposed to what it is."""

    dtype: Any = jnp.float32
    kernel: str = "xla"  # the attention: "xla", "cudnn" or "pallas"
    xla_tile: int = 64  # Queries and keys that XLA's attention takes at a time. This many stay in a CPU's cache.
    remat: str | None = "full"  # "light" keeps the projections' outputs for the backward pass; None if there is none
    logit_chunk: int = 128  # tokens whose logits exist at one time
    lora_rank: int = 0
    lora_scale: float = 1.0
    sharded: bool = False  # each device has its part of a weight (fsdp), and gathers the rest
    unrolled: bool = False  # the layers' weights are apart ("layers_0", ...), and not stacked for a scan
    split: bool = False  # each device multiplies all devices' tokens by its own part of the MLPs and the tables
    wave: int = 1  # pages that a recurrent layer takes at a time; see `pages.tree_scan`


def matmul(subscripts: str, left: Array, right: Array, out_dtype: Any = None) -> Array:
    """Computes an einsum without rounding float32 inputs, which accelerators do by default."""
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=out_dtype)


def project(x: Array, weight: Array, out_dtype: Any = None) -> Array:
    """Returns x Wᵀ, for x [..., in] and W [out, in]."""
    # With more than two axes, XLA would transpose the activations to compute W's gradient.
    rows = x.reshape(-1, x.shape[-1])

    def plain() -> Array:
        return matmul("ti,oi->to", rows, weight, out_dtype)

    def swapped() -> Array:
        # CPU matmuls repack their right operand, which should be the small one. The barrier keeps it so.
        return lax.optimization_barrier(matmul("oi,ti->ot", weight, rows, out_dtype)).T

    y = lax.platform_dependent(cpu=swapped, default=plain) if len(rows) <= FEW_ROWS else plain()
    return y.reshape(*x.shape[:-1], -1)


class Weighted(nn.Module):
    """A layer that casts its own weights, and under fsdp gathers them first."""

    compute: Compute

    def whole(self, name: str, value: Array, shape: tuple[int, ...]) -> Array:
        """Returns the whole weight in the compute dtype, given the `value` that this device stores."""
        devices = lax.axis_size(AXIS) if self.compute.sharded else 1
        axis = role_of((*self.path, name)).fsdp_axis(shape, devices)
        if devices > 1 and axis is not None:
            return _gather(value, axis, self.compute.dtype)
        return value.astype(self.compute.dtype)

    def weight(self, name: str, shape: tuple[int, ...], init: Callable[..., Array]) -> Array:
        # self.param would reject a shard for its shape.
        stored = self.variable("params", name, lambda: init(self.make_rng("params"), shape))
        return self.whole(name, stored.value, shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _gather(shard: Array, axis: int, dtype: Any) -> Array:
    """Gathers in the compute dtype, to move fewer bytes, but sums the gradient in float32."""
    return lax.all_gather(shard.astype(dtype), AXIS, axis=axis, tiled=True)


_gather.defvjp(
    lambda shard, axis, dtype: (_gather(shard, axis, dtype), None),
    lambda axis, dtype, _, grad: (
        lax.psum_scatter(grad.astype(jnp.float32), AXIS, scatter_dimension=axis, tiled=True),
    ),
)


class Table(Weighted):
    """The embedding or the output head, [vocab, width]."""

    @nn.compact
    def __call__(self, vocab: int, width: int) -> Array:
        return self.weight("weight", (vocab, width), nn.initializers.normal(0.02))


@jax.custom_vjp
def look_up(table: Array, ids: Array) -> Array:
    """Returns the rows [..., width] that `ids` [...] name in a table [vocab, width].

    The gradient is summed in float32, because in bfloat16 frequent tokens would lose some of theirs.
    """
    return table[ids]


def _look_up_backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, None]:
    table, ids = saved
    return jnp.zeros(table.shape, jnp.float32).at[ids].add(grad.astype(jnp.float32)).astype(table.dtype), None


look_up.defvjp(lambda table, ids: (table[ids], (table, ids)), _look_up_backward)


def look_up_in_parts(part: Array, ids: Array) -> Array:
    """Does `look_up` where each device has its own ids and a consecutive part [vocab / devices, width]."""
    rows = lax.all_gather(ids, AXIS, tiled=True) - lax.axis_index(AXIS) * len(part)
    found = part.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return lax.psum_scatter(found, AXIS, tiled=True)


class RMSNorm(Weighted):
    eps: float
    zero_centred: bool = False  # whether it multiplies by 1 + its weight

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = x.astype(jnp.float32)
        x = x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps)
        if self.zero_centred:  # The sum is in float32, because in bfloat16 a small weight would be lost in it.
            weight = self.weight("weight", x.shape[-1:], nn.initializers.zeros)
            return (x * (1 + weight.astype(jnp.float32))).astype(self.compute.dtype)
        return x.astype(self.compute.dtype) * self.weight("weight", x.shape[-1:], nn.initializers.ones)


class Linear(Weighted):
    """Its weight is [out, in], as in checkpoints. It adds an adapter if the "lora" collection has one."""

    features: int
    bias: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        inputs, rank = x.shape[-1], self.compute.lora_rank
        if self.has_variable("stacks", "weight"):
            y = _project_from_stack(x, self.get_variable("params", "weight"), *self.get_variable("stacks", "weight"))
        else:
            y = project(x, self.weight("weight", (self.features, inputs), nn.initializers.normal(0.02)))
        if self.bias:
            y += self.weight("bias", (self.features,), nn.initializers.zeros)
        if self.has_variable("lora", "a"):
            a = self.whole("a", self.get_variable("lora", "a"), (rank, inputs))
            b = self.whole("b", self.get_variable("lora", "b"), (self.features, rank))
            y += self.compute.lora_scale * project(project(x, a), b)
        return y


@jax.custom_vjp
def _project_from_stack(x: Array, weight: Array, stack: Array, layer: Array) -> Array:
    """Does `project` with a float32 `weight` that equals `stack[layer]`. It is read from there, so XLA keeps no copy.

    Its gradient is a product in float32, which a GPU can add to the gradients' sum in the same kernel.
    """
    # Without the barrier, XLA would convert all the layers in one kernel and hold them.
    return project(x, stack[lax.optimization_barrier(layer)].astype(x.dtype))


def _project_backward(saved: tuple[Array, Array, Array], grad: Array) -> tuple:
    x, stack, layer = saved
    rows, d_rows = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
    d_x = matmul("to,oi->ti", d_rows, stack[layer].astype(x.dtype)).reshape(x.shape)
    return d_x, matmul("to,ti->oi", d_rows, rows, jnp.float32), None, None


_project_from_stack.defvjp(
    lambda x, weight, *at: (_project_from_stack.fun(x, weight, *at), (x, *at)), _project_backward
)


def rotation_at(positions: Array, spec: ModelSpec) -> Rotation:
    """Returns the cosines and sines of the rotary embedding at `positions` [..., tokens]."""
    size, base, scaling = int(spec.head_size * spec.rope_share), spec.rope_base, spec.rope_scaling
    frequencies = 1 / np.float32(base) ** (np.arange(0, size, 2, dtype=np.float32) / size)
    if scaling:
        slowed = scaling.slowed_share(frequencies, base)
        frequencies = frequencies * (1 - slowed + slowed / scaling.factor)
    angles = positions[..., None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return (scaling.attention_factor * cos, scaling.attention_factor * sin) if scaling else (cos, sin)


def rotate(x: Array, rotation: Rotation) -> Array:
    """`x` and the result are [..., tokens, heads, head_size]. What lies beyond the rotation's size stays as it is."""
    cos, sin = rotation
    size = 2 * cos.shape[-1]
    first, second = jnp.split(x[..., :size].astype(jnp.float32), 2, axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
    return rotated if size == x.shape[-1] else jnp.concatenate([rotated, x[..., size:]], axis=-1)
