"""Attention over the cache: in plain XLA, and by decoding kernels that read each slot to its own length.

Queries are [rows, tokens, heads, head_size], and so is the result. The rows' own keys and values are in the cache
already. The result of an unused row is meaningless.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pcsd_jax.hardware.choices import Choices
from pcsd_jax.model.attention import MASKED
from pcsd_jax.model.layers import Compute, matmul
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.sampling.cache import LayerCache, Rows
from pcsd_jax.sampling.shape import CACHE_BLOCK, SamplerShape

Kernel = Callable[[Array, LayerCache, Rows], Array]
TPU_LANES = 128


def choose_kernels(compute: Compute, spec: ModelSpec, shape: SamplerShape, choices: Choices) -> tuple[Kernel, Kernel]:
    """The attention of prefill, and that of decoding."""
    if shape.is_small:  # The others save time by skipping blocks, and here a slot is a single one.
        return xla_attention, xla_attention
    if choices.samples_few_rows:
        return row_by_row_attention, row_by_row_attention
    return xla_attention, decoding_kernel(compute, spec)


def decoding_kernel(compute: Compute, spec: ModelSpec) -> Kernel:
    """An accelerator's counterpart of the model's own attention kernel.

    The TPU kernel reads rows of 128 numbers and rounds them to bfloat16. So float32 decodes with XLA, and so do
    the narrower heads of models such as Qwen2.5-0.5B and SmolLM2.
    """
    if compute.kernel == "pallas" and compute.dtype == jnp.bfloat16 and spec.head_size % TPU_LANES == 0:
        return paged_attention
    if compute.kernel == "cudnn":
        return cudnn_attention
    return xla_attention


def xla_attention(q: Array, cache: LayerCache, rows: Rows, span: int = CACHE_BLOCK) -> Array:
    """Reads all rows `span` positions at a time, as far as the longest. It takes any number of tokens in a row."""
    count, tokens, heads, size = q.shape
    kv_heads, span = cache.keys.shape[1], min(span, cache.block_size)
    # A key head's queries are folded into the token axis, which makes plain batched matmuls.
    q = (q * size**-0.5).reshape(count, tokens, kv_heads, -1, size).swapaxes(1, 2).reshape(count, kv_heads, -1, size)
    position = rows.start[:, None, None, None] + jnp.arange(tokens).repeat(heads // kv_heads)[:, None]

    def one_block(block: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = carry
        keys, values = cache.read(rows.slot, block * span, span)
        scores = matmul("rhqd,rhkd->rhqk", q, keys, jnp.float32)
        scores = jnp.where(block * span + jnp.arange(span) <= position, scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        added = matmul("rhqk,rhkd->rhqd", weights.astype(values.dtype), values, jnp.float32)
        return new_peak, total * fade + weights.sum(axis=-1, keepdims=True), mixed * fade + added

    zero = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    longest = jnp.max(jnp.where(rows.used, rows.start + tokens, 0))
    with jax.named_scope("cache_blocks"):
        start = zero + MASKED, zero, jnp.zeros(q.shape, jnp.float32)
        _, total, mixed = lax.fori_loop(0, -(-longest // span), one_block, start)
    total = jnp.maximum(total, 1)  # It is less only if no row is used.
    output = (mixed / total).astype(q.dtype).reshape(count, kv_heads, tokens, -1, size)
    return output.swapaxes(1, 2).reshape(count, tokens, heads, size)


def row_by_row_attention(q: Array, cache: LayerCache, rows: Rows) -> Array:
    """For a CPU, where a loop costs little and a row's block stays in the processor's own cache."""

    def one_row(row: tuple[Array, Rows]) -> Array:
        q, rows = jax.tree.map(lambda x: x[None], row)
        return xla_attention(q, cache, rows, CACHE_BLOCK // 2)[0]

    return lax.map(one_row, (q, rows._replace(slot=jnp.arange(len(q))) if rows.slot is None else rows))


def paged_attention(q: Array, cache: LayerCache, rows: Rows) -> Array:
    """The TPU kernel, for one token in every slot. To it, each (slot, KV head) is a sequence with its own pages."""
    from jax.experimental.pallas.ops.tpu import paged_attention as library

    slots, kv_heads, capacity, size = cache.keys.shape
    sequences, pages = slots * kv_heads, capacity // cache.block_size
    output = library.paged_attention(
        (q * size**-0.5).reshape(sequences, -1, size),
        *(x.reshape(1, sequences * pages, cache.block_size, size) for x in cache),
        lengths=jnp.where(rows.used, rows.start + 1, 0).repeat(kv_heads),
        page_indices=jnp.arange(sequences * pages).reshape(sequences, pages),
        pages_per_compute_block=math.gcd(pages, 2),
    )
    return output.astype(q.dtype).reshape(q.shape)


def cudnn_attention(q: Array, cache: LayerCache, rows: Rows, implementation: Any = "cudnn") -> Array:
    """The GPU kernel, for one token in every slot.

    To it, each (slot, KV head) is a sequence whose queries are that head's group, so the cache is read once.
    """
    slots, kv_heads, _, size = cache.keys.shape
    q_rows, keys, values = (x.reshape(slots * kv_heads, -1, 1, size) for x in (q, *cache))
    lengths = jnp.where(rows.used, rows.start + 1, 1).repeat(kv_heads)
    output = jax.nn.dot_product_attention(
        q_rows, keys, values, key_value_seq_lengths=lengths, implementation=implementation
    )
    return output.reshape(q.shape)


def kernel_error(compute: Compute, spec: ModelSpec, kernel: Kernel | None = None) -> float:
    """How far the decoding kernel is from XLA on a small input: the worst slot's relative error, by norm.

    It runs on this host's first device. Rounding gives under 0.01 in bfloat16, and a fault about 1, or NaN.
    """
    kernel = kernel or decoding_kernel(compute, spec)
    if kernel is xla_attention:
        return 0.0
    capacity = 4 * CACHE_BLOCK
    lengths = np.array([0, 1, 37, 0, 2 * CACHE_BLOCK, 2 * CACHE_BLOCK + 1, capacity, 0], np.int32)  # 0 is unused
    rows = Rows(None, jnp.asarray(np.maximum(lengths - 1, 0)), jnp.asarray(lengths > 0))
    random, cache_shape = np.random.default_rng(0), (2, len(lengths), spec.kv_heads, capacity, spec.head_size)
    q = random.standard_normal((len(lengths), 1, spec.heads, spec.head_size), np.float32).astype(compute.dtype)
    keys, values = random.standard_normal(cache_shape, np.float32).astype(compute.dtype)
    ours, plain = (
        np.asarray(jax.jit(attend)(q, LayerCache(keys, values), rows), np.float32).reshape(len(lengths), -1)
        for attend in (kernel, xla_attention)
    )
    errors = np.linalg.norm(ours - plain, axis=1) / np.linalg.norm(plain, axis=1)
    return float(errors[lengths > 0].max())
