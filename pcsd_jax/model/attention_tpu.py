"""The algorithm of `attention.xla_attention`, as Pallas kernels for a TPU.

JAX's own splash kernel would need the pages copied into padded rows, and a program for each row length. These kernels
read the flat pages as they are. Their grid is the list of tiles that are not empty, whose length is known at run time.

Scores are held as [keys, queries], so that what is kept for each query is one row of vector lanes.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pcsd_jax.model.attention import KEPT, MASKED, TILE, active_tiles, fold_keys, fold_queries, unfold_queries

QUERY_TILE, KEY_TILE = 128, TILE


def tpu_attention(q: Array, k: Array, v: Array, ends: Array) -> Array:
    """Takes scaled queries [tokens, heads, size], keys and values [keys, kv_heads, size], and `ends` [keys]."""
    folded = fold_queries(q, k.shape[1], QUERY_TILE), fold_keys(k, KEY_TILE), fold_keys(v, KEY_TILE)
    return unfold_queries(_attention(*folded, ends), QUERY_TILE)


@jax.custom_vjp
def _attention(q: Array, k: Array, v: Array, ends: Array) -> Array:
    return _forward(q, k, v, ends)[0]


def _forward(q: Array, k: Array, v: Array, ends: Array) -> tuple[Array, tuple]:
    """`q` and the result are [tiles, kv_heads, group × tile, size]; `k` and `v` are [tiles, kv_heads, tile, size]."""
    tiles, kv_heads, queries, size = q.shape
    outputs = [q, jax.ShapeDtypeStruct((tiles, kv_heads, 1, queries), jnp.float32)]
    scratch = [(1, queries), (1, queries), (size, queries)]
    mixed, normaliser = _run(_forward_kernel, "query", [q], [k, v], ends, outputs, scratch)
    mixed, normaliser = checkpoint_name(mixed, KEPT), checkpoint_name(normaliser, KEPT)
    return mixed, (q, k, v, ends, mixed, normaliser)


def _backward(saved: tuple, d_mixed: Array) -> tuple:
    q, k, v, ends, mixed, normaliser = saved
    centre = jnp.sum(d_mixed.astype(jnp.float32) * mixed, axis=-1)[:, :, None]
    by_query = [q, d_mixed, normaliser, centre]
    (d_q,) = _run(_query_gradient_kernel, "query", by_query, [k, v], ends, [q], [(q.shape[3], q.shape[2])])
    # A tile of the prefix's padding is never visited, and so never written. The prefix's gradient is not used.
    d_k, d_v = _run(_key_gradient_kernel, "key", by_query, [k, v], ends, [k, v], [k.shape[2:], v.shape[2:]])
    return d_q, d_k, d_v, None


_attention.defvjp(_forward, _backward)


def _forward_kernel(step: "_Step", *refs: Any) -> None:
    q, k, v, output, normaliser, peak, total, mixed = refs

    @pl.when(step.is_first)
    def start() -> None:
        peak[...] = jnp.full_like(peak, MASKED)

    scores = step.scores(q, k)
    new_peak = jnp.maximum(peak[...], scores.max(axis=0, keepdims=True))
    weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak[...] - new_peak)
    peak[...] = new_peak
    total[...] = total[...] * fade + weights.sum(axis=0, keepdims=True)
    mixed[...] = mixed[...] * fade + _product(v[...], 0, weights, 0)

    @pl.when(step.is_last)
    def finish() -> None:
        output[...] = (mixed[...] / total[...]).T.astype(output.dtype)
        normaliser[...] = peak[...] + jnp.log(total[...])


def _query_gradient_kernel(step: "_Step", *refs: Any) -> None:
    *inputs, k, v, d_q, d_q_sum = refs
    _, d_scores = _score_gradients(step, *inputs, k, v)
    d_q_sum[...] += _product(k[...], 0, d_scores, 0)

    @pl.when(step.is_last)
    def finish() -> None:
        d_q[...] = d_q_sum[...].T.astype(d_q.dtype)


def _key_gradient_kernel(step: "_Step", *refs: Any) -> None:
    q, d_mixed, *inputs, d_k, d_v, d_k_sum, d_v_sum = refs
    weights, d_scores = _score_gradients(step, q, d_mixed, *inputs)
    d_k_sum[...] += _product(d_scores.astype(q.dtype), 1, q[...], 0)
    d_v_sum[...] += _product(weights.astype(q.dtype), 1, d_mixed[...], 0)

    @pl.when(step.is_last)
    def finish() -> None:
        d_k[...] = d_k_sum[...].astype(d_k.dtype)
        d_v[...] = d_v_sum[...].astype(d_v.dtype)


def _score_gradients(step: "_Step", *refs: Any) -> tuple[Array, Array]:
    """Returns the softmax and the scores' gradient, both [keys, queries]."""
    q, d_mixed, normaliser, centre, k, v = refs
    weights = jnp.exp(step.scores(q, k) - normaliser[...])
    return weights, weights * (_product(v[...], 1, d_mixed[...], 1) - centre[...])


def _product(left: Array, left_axis: int, right: Array, right_axis: int) -> Array:
    """Multiplies two matrices over the given axes, in the dtype of the left one, and sums in float32."""
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    axes = ((left_axis,), (right_axis,)), ((), ())
    return lax.dot_general(left, right.astype(left.dtype), axes, precision, jnp.float32)


class _Step:
    """Where a kernel is in its grid. Consecutive steps with the same `outer` tile add to one block of the output."""

    def __init__(self, query_tiles: Any, key_tiles: Any, outer: Any, ends: Any, prefix: int) -> None:
        index = pl.program_id(1)
        self.is_first = (index == 0) | (outer[jnp.maximum(index - 1, 0)] != outer[index])
        self.is_last = outer[index + 1] != outer[index]
        self._first_query, self._first_key = query_tiles[index] * QUERY_TILE, key_tiles[index] * KEY_TILE - prefix
        self._ends = ends

    def scores(self, q: Any, k: Any) -> Array:
        """Returns scores [keys, queries], which are MASKED where the query cannot see the key."""
        shape = KEY_TILE, QUERY_TILE
        key = self._first_key + lax.broadcasted_iota(jnp.int32, shape, 0)
        query = self._first_query + lax.broadcasted_iota(jnp.int32, shape, 1)
        mask = jnp.where((key <= query) & (query < self._ends[...]), 0.0, MASKED)
        return _product(k[...], 1, q[...], 1) + jnp.concatenate([mask] * (q.shape[0] // QUERY_TILE), axis=1)


def _run(
    kernel: Callable, outer: str, by_query: list, by_key: list, ends: Array, outputs: list, scratch: list[tuple]
) -> list[Array]:
    """Calls `kernel` for each key head and active tile, with the blocks of the inputs, outputs and scratch arrays.

    Inputs and outputs are [tiles, kv_heads, rows, columns]. `outer` says whether the outputs are tiled by "query" or by
    "key". The scratch arrays are float32, and are zeroed whenever that tile changes.
    """
    queries, kv_heads = len(by_query[0]) * QUERY_TILE, by_query[0].shape[1]
    active = active_tiles(ends, queries, QUERY_TILE, KEY_TILE)
    listed = functools.partial(jnp.nonzero, size=active.size + 1, fill_value=-1)
    query_tiles, key_tiles = listed(active) if outer == "query" else listed(active.T)[::-1]

    def block(array: Any, side: str) -> pl.BlockSpec:
        def place(head: Array, index: Array, query_tiles: Any, key_tiles: Any) -> tuple:
            return (query_tiles if side == "query" else key_tiles)[index], head, 0, 0

        return pl.BlockSpec((None, None, *array.shape[2:]), place)

    def body(query_tiles: Any, key_tiles: Any, tile_ends: Any, *refs: Any) -> None:
        outer_tiles = query_tiles if outer == "query" else key_tiles
        step = _Step(query_tiles, key_tiles, outer_tiles, tile_ends, prefix=len(ends) - queries)

        @pl.when(step.is_first)
        def start() -> None:
            for ref in refs[-len(scratch) :]:
                ref[...] = jnp.zeros_like(ref)

        kernel(step, *refs)

    ends_block = pl.BlockSpec((KEY_TILE, 1), lambda head, index, query_tiles, key_tiles: (key_tiles[index], 0))
    return pl.pallas_call(
        body,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(kv_heads, active.sum()),
            in_specs=[ends_block, *(block(x, "query") for x in by_query), *(block(x, "key") for x in by_key)],
            out_specs=[block(x, outer) for x in outputs],
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in scratch],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name=f"paged_attention{kernel.__name__}",
    )(query_tiles, key_tiles, ends[:, None], *by_query, *by_key)
