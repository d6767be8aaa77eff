"""Causal attention over pages (see `pages.py`), after an optional prefix that all rows follow.

Queries are [tokens, heads, size], and keys and values are [tokens, kv_heads, size]. With N queries and K keys, the
first K − N keys are the prefix, and query i sees key j if j − (K − N) ≤ i < ends[j].

This file has the implementations for XLA and cuDNN, and `attention_tpu.py` has the TPU's.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from pcsd_jax.model.layers import Compute, matmul
from pcsd_jax.model.pages import MOST_MASKED_TOKENS, NO_PAGE, ROW_COPIES, Pages

KeysValues = tuple[Array, Array]
MASKED = -1e30  # It is finite, so that a fully masked tile gives no NaN.
KEPT = "attention"  # Rematerialisation may keep the values that have this name.
TILE = 256  # The kernels take token counts and prefixes in multiples of this.
LOOPS = 2  # One tile is too little work for a CPU's cores to share, but XLA runs independent loops side by side.


def attend(
    compute: Compute, pages: Pages, prefix_length: Array | int, q: Array, k: Array, v: Array, prefix: KeysValues | None
) -> tuple[Array, KeysValues]:
    """Returns the output [tokens, heads, size], and the pages' own keys and values.

    `prefix` holds two arrays [padded, kv_heads, size], of which the first `prefix_length` entries are real. It gets no
    gradient.
    """
    prefix = lax.stop_gradient(prefix)
    if compute.kernel == "cudnn":
        return cudnn_attention(q, k, v, pages, prefix, prefix_length), (k, v)

    keys, values, ends = after_prefix(k, v, pages.ends, prefix, prefix_length)
    q = q * q.shape[-1] ** -0.5
    if compute.kernel == "pallas":
        from pcsd_jax.model.attention_tpu import tpu_attention  # Pallas is slow to import.

        return tpu_attention(q, keys, values, ends), (k, v)
    return xla_attention(q, keys, values, ends, compute.xla_tile), (k, v)


def after_prefix(
    k: Array, v: Array, ends: Array, prefix: KeysValues | None, prefix_length: Array | int
) -> tuple[Array, Array, Array]:
    """Puts the prefix in front as more keys. Every query sees its real entries, and none sees its padding."""
    if prefix is None:
        return k, v, ends
    prefix_ends = jnp.where(jnp.arange(len(prefix[0])) < prefix_length, len(k), 0)
    return jnp.concatenate([prefix[0], k]), jnp.concatenate([prefix[1], v]), jnp.concatenate([prefix_ends, ends])


def active_tiles(ends: Array, queries: int, query_tile: int, key_tile: int) -> Array:
    """Says, as [query tiles, key tiles], whether any query of the one can see any key of the other."""
    first_query = jnp.arange(0, queries, query_tile)[:, None]
    first_key = jnp.arange(queries - len(ends), queries, key_tile)
    return (first_key < first_query + query_tile) & (first_query < ends.reshape(-1, key_tile).max(axis=1))


def fold_queries(q: Array, kv_heads: int, tile: int) -> Array:
    """[tokens, heads, size] → [tiles, kv_heads, group × tile, size]

    The query heads that share a key head are stacked, so that one matrix product serves them all.
    """
    tokens, heads, size = q.shape
    split = q.reshape(tokens // tile, tile, kv_heads, heads // kv_heads, size)
    return split.transpose(0, 2, 3, 1, 4).reshape(tokens // tile, kv_heads, -1, size)


def unfold_queries(q: Array, tile: int) -> Array:
    """Undoes `fold_queries`."""
    tiles, kv_heads, _, size = q.shape
    return q.reshape(tiles, kv_heads, -1, tile, size).transpose(0, 3, 1, 2, 4).reshape(tiles * tile, -1, size)


def fold_keys(k: Array, tile: int) -> Array:
    """[keys, kv_heads, size] → [tiles, kv_heads, tile, size]"""
    return k.reshape(-1, tile, *k.shape[1:]).swapaxes(1, 2)


class RunningSoftmax(NamedTuple):
    """Attention over the keys so far, in float32. The output is `mixed / total`."""

    peak: Array  # [..., queries, 1] the highest score
    total: Array  # [..., queries, 1] the sum of exp(score − peak)
    mixed: Array  # [..., queries, size] the sum of exp(score − peak) × value

    @classmethod
    def start(cls, queries: Array) -> "RunningSoftmax":
        zero = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
        return cls(zero + MASKED, zero, jnp.zeros(queries.shape, jnp.float32))

    def add(self, scores: Array, values: Array) -> "RunningSoftmax":
        """Takes in more keys, given their scores [..., queries, keys] and values [..., keys, size]."""
        peak = jnp.maximum(self.peak, scores.max(axis=-1, keepdims=True))
        weights, fade = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        added = matmul("...qk,...kd->...qd", weights.astype(values.dtype), values, jnp.float32)
        return RunningSoftmax(peak, self.total * fade + weights.sum(axis=-1, keepdims=True), self.mixed * fade + added)


def xla_attention(q: Array, k: Array, v: Array, ends: Array, largest_tile: int) -> Array:
    """Runs flash attention's algorithm on scaled queries, and loops over only the tiles that are not empty."""
    tile = math.gcd(len(q), len(k), largest_tile)
    mixed = _attention(tile, fold_queries(q, k.shape[1], tile), fold_keys(k, tile), fold_keys(v, tile), ends)
    return unfold_queries(mixed, tile)


# The number of tiles is known only at run time, and JAX cannot differentiate such a loop by itself.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(tile: int, q: Array, k: Array, v: Array, ends: Array) -> Array:
    return _forward(tile, q, k, v, ends)[0]


def _work(tile: int, q: Array, ends: Array) -> tuple[Array, Array, Array]:
    """Returns, for each tile of queries, its number, the key tiles with the active ones first, and their count."""
    active = active_tiles(ends, len(q) * tile, tile, tile)
    return jnp.arange(len(q)), jnp.argsort(~active, axis=1, stable=True), active.sum(axis=1)


def _split(by_tile: Any) -> list[Any]:
    """Cuts arrays [query tiles, ...] into one part for each of the LOOPS."""
    loops = min(LOOPS, len(by_tile[0]))
    return list(zip(*(jnp.array_split(x, loops) for x in by_tile), strict=True))


def _joined(parts: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)


def _add_at(sums: Array, index: Array, term: Array) -> Array:
    return lax.dynamic_update_index_in_dim(sums, sums[index] + term, index, 0)


def _scores(tile: int, queries: Array, query_tile: Array, k: Array, key_tile: Array, ends: Array, prefix: int) -> Array:
    """Returns scores [kv_heads, group × tile, tile], which are MASKED where the query cannot see the key."""
    query = query_tile * tile + jnp.tile(jnp.arange(tile), queries.shape[1] // tile)[:, None]
    key = key_tile * tile + jnp.arange(tile) - prefix
    visible = (key <= query) & (query < ends.reshape(-1, tile)[key_tile])
    mask = lax.optimization_barrier(jnp.where(visible, 0.0, MASKED))  # The barrier builds it once for all heads.
    return matmul("hqd,hkd->hqk", queries, k[key_tile], jnp.float32) + mask


def _forward(tile: int, q: Array, k: Array, v: Array, ends: Array) -> tuple[Array, tuple]:
    """`q` and the result are [tiles, kv_heads, group × tile, size]; `k` and `v` are [tiles, kv_heads, tile, size]."""
    prefix = (len(k) - len(q)) * tile

    def one_query_tile(inputs: tuple) -> tuple[Array, Array]:
        queries, number, key_tiles, count = inputs

        def add_key_tile(index: Array, sums: RunningSoftmax) -> RunningSoftmax:
            return sums.add(_scores(tile, queries, number, k, key_tiles[index], ends, prefix), v[key_tiles[index]])

        peak, total, mixed = lax.fori_loop(0, count, add_key_tile, RunningSoftmax.start(queries))
        return (mixed / total).astype(q.dtype), peak + jnp.log(total)

    with jax.named_scope("attention_tiles"):
        mixed, normaliser = _joined([lax.map(one_query_tile, part) for part in _split((q, *_work(tile, q, ends)))])
    mixed, normaliser = checkpoint_name(mixed, KEPT), checkpoint_name(normaliser, KEPT)
    return mixed, (q, k, v, ends, mixed, normaliser)


def _backward(tile: int, saved: tuple, d_mixed: Array) -> tuple:
    """With P the softmax and O the output: dV = Pᵀ dO, dS = P (dO Vᵀ − Σ dO O), dQ = dS K and dK = dSᵀ Q."""
    q, k, v, ends, mixed, normaliser = saved
    prefix = (len(k) - len(q)) * tile
    centre = jnp.sum(d_mixed.astype(jnp.float32) * mixed, axis=-1, keepdims=True)

    def one_query_tile(d_keys_values: tuple[Array, Array], inputs: tuple) -> tuple[tuple, Array]:
        queries, d_output, normaliser, centre, number, key_tiles, count = inputs
        # The keys' gradients are computed transposed, so that no product needs the scores transposed.
        # Without the barrier XLA folds the transposes into a product that a CPU cannot run in bfloat16.
        queries_t, d_output_t = lax.optimization_barrier((queries.swapaxes(1, 2), d_output.swapaxes(1, 2)))

        def add_key_tile(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_queries, d_k, d_v = sums
            at = key_tiles[index]
            weights = jnp.exp(_scores(tile, queries, number, k, at, ends, prefix) - normaliser)
            d_scores = (weights * (matmul("hqd,hkd->hqk", d_output, v[at], jnp.float32) - centre)).astype(q.dtype)
            return (
                d_queries + matmul("hqk,hkd->hqd", d_scores, k[at], jnp.float32),
                _add_at(d_k, at, matmul("hdq,hqk->hdk", queries_t, d_scores, jnp.float32)),
                _add_at(d_v, at, matmul("hdq,hqk->hdk", d_output_t, weights.astype(q.dtype), jnp.float32)),
            )

        start = jnp.zeros(queries.shape, jnp.float32), *d_keys_values
        d_queries, d_k, d_v = lax.fori_loop(0, count, add_key_tile, start)
        return (d_k, d_v), d_queries.astype(q.dtype)

    zeros = jnp.zeros(k.swapaxes(2, 3).shape, jnp.float32)
    parts = _split((q, d_mixed, normaliser, centre, *_work(tile, q, ends)))
    with jax.named_scope("attention_tiles"):
        d_keys_values, d_q = zip(*(lax.scan(one_query_tile, (zeros, zeros), part) for part in parts), strict=True)
    d_k, d_v = (
        functools.reduce(jnp.add, sums).swapaxes(2, 3).astype(k.dtype) for sums in zip(*d_keys_values, strict=True)
    )
    return _joined(d_q), d_k, d_v, None


_attention.defvjp(_forward, _backward)


def cudnn_attention(
    q: Array, k: Array, v: Array, pages: Pages, prefix: KeysValues | None, prefix_length: Array | int
) -> Array:
    """cuDNN takes only plain rows, so this gathers the pages into rows, and the result back into pages.

    Where many rows share few pages, the copies would cost more than they save. Then the pages are one masked row.
    """
    page = len(q) // len(pages.owner)
    rows, length = len(pages.table), pages.table.shape[1] * page
    if rows * length > ROW_COPIES * len(q):
        return _as_one_row(q, k, v, pages.ends, prefix, prefix_length)

    def as_pages(x: Array) -> Array:
        return x.reshape(-1, page, *x.shape[-2:])

    def as_rows(x: Array) -> Array:
        return x.reshape(rows, length, *x.shape[-2:])

    def shared(x: Array) -> Array:
        # The detour through float32 makes a shared page's gradient a float32 sum over its rows.
        return as_rows(_take_pages(as_pages(x).astype(jnp.float32), pages.table.ravel()).astype(x.dtype))

    # A shared page's queries are computed in its first row only. The other rows hold zeros there.
    queries, keys, values = as_rows(_permute_pages(as_pages(q), pages.owned.ravel(), pages.owner)), shared(k), shared(v)
    # cuDNN skips what lies beyond a row's length, and may leave garbage there. Lengths are whole pages, so that
    # nothing is ever gathered from beyond them. An unused row is given one page of zeros.
    lengths = page * jnp.maximum(jnp.sum(pages.table != NO_PAGE, axis=1, dtype=jnp.int32), 1)
    mask, padded = None, 0
    if prefix is not None:
        # cuDNN's own causal mask has no offset, so behind a prefix the mask is given in full.
        padded = len(prefix[0])
        keys = jnp.concatenate([prefix[0][None].repeat(rows, axis=0), keys], axis=1)
        values = jnp.concatenate([prefix[1][None].repeat(rows, axis=0), values], axis=1)
        key = jnp.arange(padded + length)
        mask = (jnp.tri(length, padded + length, padded, bool) & ((key < prefix_length) | (key >= padded)))[None, None]
    mixed = jax.nn.dot_product_attention(
        queries,
        keys,
        values,
        mask=mask,
        is_causal=prefix is None,
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths + padded,
        implementation="cudnn",
    )
    return _permute_pages(as_pages(mixed), pages.owner, pages.owned.ravel()).reshape(q.shape)


def _as_one_row(
    q: Array, k: Array, v: Array, ends: Array, prefix: KeysValues | None, prefix_length: Array | int
) -> Array:
    """Takes the queries in blocks, because under a mask cuDNN's backward pass holds all heads' scores at once."""
    k, v, ends = after_prefix(k, v, ends, prefix, prefix_length)
    padded = len(k) - len(q)

    def block(start: int) -> Array:
        stop = min(start + MOST_MASKED_TOKENS, len(q))
        query, seen = jnp.arange(start, stop)[:, None], padded + stop
        mask = (jnp.arange(seen) - padded <= query) & (query < ends[:seen])
        inputs = q[None, start:stop], k[None, :seen], v[None, :seen]
        return jax.nn.dot_product_attention(*inputs, mask=mask[None, None], implementation="cudnn")[0]

    return jnp.concatenate([block(start) for start in range(0, len(q), MOST_MASKED_TOKENS)])


def _take_pages(x: Array, index: Array) -> Array:
    """NO_PAGE gives zeros."""
    return jnp.take(x, index, axis=0, mode="fill", fill_value=0)


@jax.custom_vjp
def _permute_pages(x: Array, index: Array, inverse: Array) -> Array:
    """Takes no page twice, so that the gradient is a gather too, and not a slow scatter."""
    return _take_pages(x, index)


_permute_pages.defvjp(
    lambda x, index, inverse: (_take_pages(x, index), inverse),
    lambda inverse, grad: (_take_pages(grad, inverse), None, None),
)


def keeps_cudnn_output(primitive: Any, *_: Any, **__: Any) -> bool:
    """This remat policy keeps cuDNN's output, which arises inside JAX, where `KEPT` cannot name it."""
    return primitive.name == "dot_product_attention_fwd_wrapper"
