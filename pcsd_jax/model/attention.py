"""Causal attention over right-padded rows, after an optional shared prefix.

Queries are [rows, length, heads, size]; keys and values are [rows, length, kv_heads, size]. Padding needs no
mask, since it comes after everything that is used. A prefix is padded to a static length, so that the causal
mask is static too.
"""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from pcsd_jax.model.layers import matmul

KeysValues = tuple[Array, Array]
MASKED = -1e30  # finite, so that a fully masked block gives no NaN
KEPT = "attention"  # names what light rematerialisation keeps
KERNEL_TILE = 128  # the TPU and GPU kernels take lengths in multiples of this


def attend(
    q: Array, k: Array, v: Array, prefix: KeysValues | None, *, kernel: str, prefix_length: Array | int = 0
) -> tuple[Array, KeysValues]:
    """Returns the output, and the rows' own keys and values. A prefix is [1, padded, kv_heads, size]."""
    own, visible = (k, v), None
    if prefix is not None:
        k, v = (jnp.concatenate([p.repeat(len(x), axis=0), x], axis=1) for p, x in zip(prefix, own, strict=True))
        index = jnp.arange(k.shape[1])
        visible = (index < prefix_length) | (index >= prefix[0].shape[1])
    return KERNELS[kernel](q, k, v, visible), own


def xla_attention(q: Array, k: Array, v: Array, visible: Array | None) -> Array:
    """Takes the queries in blocks, each against only the keys up to its end."""
    rows, length, heads, size = q.shape
    kv_heads, offset = k.shape[2], k.shape[1] - length
    group = heads // kv_heads
    # A key head's queries are folded into the length axis, which makes plain batched matmuls.
    q = (q * size**-0.5).reshape(rows, length, kv_heads, group, size).transpose(0, 2, 1, 3, 4)
    q, k, v = q.reshape(rows, kv_heads, -1, size), k.swapaxes(1, 2), v.swapaxes(1, 2)
    blocks = min(max(length // 128, 1), 8)
    outputs, keep = [], functools.partial(checkpoint_name, name=KEPT)
    for start, end in itertools.pairwise(length * block // blocks for block in range(blocks + 1)):
        keys = offset + end
        mask = jnp.arange(keys) <= offset + jnp.arange(start * group, end * group)[:, None] // group
        if visible is not None:
            mask &= visible[:keys]
        scores = matmul("bhqd,bhkd->bhqk", q[:, :, start * group : end * group], k[:, :, :keys], jnp.float32)
        scores += lax.optimization_barrier(jnp.where(mask, 0.0, MASKED))  # built once, for all rows and heads
        # Dividing after the product saves a pass over the scores; with these three kept, so does the backward pass.
        weights = jnp.exp(scores - keep(lax.stop_gradient(scores).max(axis=-1, keepdims=True)))
        mixed = keep(matmul("bhqk,bhkd->bhqd", weights.astype(v.dtype), v[:, :, :keys], jnp.float32))
        outputs.append((mixed / keep(weights.sum(axis=-1, keepdims=True))).astype(v.dtype))
    output = jnp.concatenate(outputs, axis=2).reshape(rows, kv_heads, length, group, size)
    return output.transpose(0, 2, 1, 3, 4).reshape(rows, length, heads, size)


def splash_attention(q: Array, k: Array, v: Array, visible: Array | None, interpret: bool = False) -> Array:
    """The TPU kernel. Its mask must be static, so a prefix's padding is hidden by segment ids."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, size = q.shape
    q, k, v, visible = _pad_to_tiles(q * size**-0.5, k, v, visible)
    queries, keys = q.shape[1], k.shape[1]
    block_q, block_kv = math.gcd(queries, 512), math.gcd(keys, 512)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((queries, keys), offset=keys - queries)] * heads),
        block_sizes=splash.BlockSizes(
            block_q=block_q,
            block_kv=block_kv,
            block_q_dkv=block_q,
            block_kv_dkv=block_kv,
            block_q_dq=block_q,
            block_kv_dq=block_kv,
        ),
        interpret=interpret,
    )
    segments = None
    if visible is not None:
        segments = splash.SegmentIds(q=jnp.ones(queries, jnp.int32), kv=visible.astype(jnp.int32))
    output = jax.vmap(lambda *qkv: kernel(*qkv, segment_ids=segments))(*(x.swapaxes(1, 2) for x in (q, k, v)))
    return output.swapaxes(1, 2)[:, :length]


def cudnn_attention(q: Array, k: Array, v: Array, visible: Array | None) -> Array:
    """The GPU kernel. It has no segment ids and no causal offset, so a prefix needs an explicit mask."""
    length = q.shape[1]
    q, k, v, visible = _pad_to_tiles(q, k, v, visible)
    mask = None
    if visible is not None:
        causal = jnp.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1], dtype=bool)
        mask = (causal & visible)[None, None]
    output = jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=mask is None, implementation="cudnn")
    return output[:, :length]


def _pad_to_tiles(q: Array, k: Array, v: Array, visible: Array | None) -> tuple[Array, Array, Array, Array | None]:
    padding = (0, -q.shape[1] % KERNEL_TILE)
    q, k, v = (jnp.pad(x, ((0, 0), padding, (0, 0), (0, 0))) for x in (q, k, v))
    return q, k, v, None if visible is None else jnp.pad(visible, padding, constant_values=True)


KERNELS: dict[str, Callable[..., Array]] = {
    "xla": xla_attention,
    "splash": splash_attention,
    "cudnn": cudnn_attention,
}
