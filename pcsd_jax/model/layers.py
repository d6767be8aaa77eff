"""Layers that hold weights. Each casts its own, and gathers it first under `Compute.sharded`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from pcsd_jax.hardware.layout import AXIS, role_of

FEW_ROWS = 64  # Up to this many, as in decoding, a CPU multiplies faster with the operands swapped.


@dataclasses.dataclass(frozen=True)
class Compute:
    """How the model is run, as opposed to what it is."""

    dtype: Any = jnp.float32
    kernel: str = "xla"  # see attention/__init__.py
    xla_tile: int = 64  # Queries and keys that XLA's attention takes at a time. This many stay in a CPU's cache.
    remat: str = "full"  # "light" keeps the projections' outputs for the backward pass
    logit_chunk: int = 128  # tokens whose logits exist at one time
    lora_rank: int = 0
    lora_scale: float = 1.0
    sharded: bool = False  # each device has its part of a weight (fsdp), and gathers the rest
    unrolled: bool = False  # the layers' weights are apart ("layers_0", ...), and not stacked for a scan
    split: bool = False  # each device multiplies all devices' tokens by its own part of the MLPs and the tables
    wave: int = 1  # pages that a recurrent layer takes at a time; see tree_scan.py


def matmul(subscripts: str, left: Array, right: Array, out_dtype: Any = None) -> Array:
    """An einsum in which float32 means float32: accelerators would otherwise round the inputs."""
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=out_dtype)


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


@jax.custom_vjp
def look_up(table: Array, ids: Array) -> Array:
    """A table [vocab, width] and ids [...] → [..., width].

    The gradient is summed in float32, because in bfloat16 frequent tokens would lose some of theirs.
    """
    return table[ids]


def _look_up_backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, None]:
    table, ids = saved
    return jnp.zeros(table.shape, jnp.float32).at[ids].add(grad.astype(jnp.float32)).astype(table.dtype), None


look_up.defvjp(lambda table, ids: (table[ids], (table, ids)), _look_up_backward)


def look_up_in_parts(part: Array, ids: Array) -> Array:
    """Like `look_up`, where each device has its own ids and a consecutive part [vocab / devices, width]."""
    rows = lax.all_gather(ids, AXIS, tiled=True) - lax.axis_index(AXIS) * len(part)
    found = part.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return lax.psum_scatter(found, AXIS, tiled=True)


class Weighted(nn.Module):
    compute: Compute

    def whole(self, name: str, value: Array, shape: tuple[int, ...]) -> Array:
        """The weight of this name and shape in the compute dtype, given what this device stores of it."""
        devices = lax.axis_size(AXIS) if self.compute.sharded else 1
        axis = role_of((*self.path, name)).fsdp_axis(shape, devices)
        if devices > 1 and axis is not None:
            return _gather(value, axis, self.compute.dtype)
        return value.astype(self.compute.dtype)

    def weight(self, name: str, shape: tuple[int, ...], init: Callable[..., Array]) -> Array:
        # Not self.param, which would reject a shard for its shape.
        stored = self.variable("params", name, lambda: init(self.make_rng("params"), shape))
        return self.whole(name, stored.value, shape)


class Table(Weighted):
    """The embedding or the output head, [vocab, width]."""

    @nn.compact
    def __call__(self, vocab: int, width: int) -> Array:
        return self.weight("weight", (vocab, width), nn.initializers.normal(0.02))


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
    """Stored [out, in], as checkpoints are. Adds an adapter where the "lora" collection has one."""

    features: int
    bias: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        inputs, rank = x.shape[-1], self.compute.lora_rank
        y = project(x, self.weight("weight", (self.features, inputs), nn.initializers.normal(0.02)))
        if self.bias:
            y += self.weight("bias", (self.features,), nn.initializers.zeros)
        if self.has_variable("lora", "a"):
            a = self.whole("a", self.get_variable("lora", "a"), (rank, inputs))
            b = self.whole("b", self.get_variable("lora", "b"), (self.features, rank))
            y += self.compute.lora_scale * project(project(x, a), b)
        return y


def project(x: Array, weight: Array, out_dtype: Any = None) -> Array:
    """x Wᵀ, for x [..., in] and W [out, in]."""
    # With more than two axes, XLA would transpose the activations to compute W's gradient.
    rows = x.reshape(-1, x.shape[-1])

    def plain() -> Array:
        return matmul("ti,oi->to", rows, weight, out_dtype)

    def swapped() -> Array:
        # CPU matmuls repack their right operand, which should be the small one. The barrier keeps it so.
        return lax.optimization_barrier(matmul("oi,ti->ot", weight, rows, out_dtype)).T

    y = lax.platform_dependent(cpu=swapped, default=plain) if len(rows) <= FEW_ROWS else plain()
    return y.reshape(*x.shape[:-1], -1)
