"""Attention by cuDNN, which takes only plain rows. Pages are gathered into rows, and the result back into pages.

Where many rows share few pages, the copies would cost more than they save. Then the pages are one row, under a mask.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pcsd_jax.model.attention.tiles import KeysValues, after_prefix
from pcsd_jax.model.pages import MOST_MASKED_TOKENS, NO_PAGE, PAGE, ROW_COPIES, Pages


def keeps_cudnn_output(primitive: Any, *_: Any, **__: Any) -> bool:
    """A remat policy. cuDNN's backward pass takes its output from inside JAX, where `KEPT` cannot name it."""
    return primitive.name == "dot_product_attention_fwd_wrapper"


def cudnn_attention(
    q: Array, k: Array, v: Array, pages: Pages, prefix: KeysValues | None, prefix_length: Array | int
) -> Array:
    """Queries [tokens, heads, size] against keys and values [tokens, kv_heads, size], after the prefix if any."""
    rows, length = len(pages.table), pages.table.shape[1] * PAGE
    if rows * length > ROW_COPIES * len(q):
        return _as_one_row(q, k, v, pages.ends, prefix, prefix_length)

    def as_rows(x: Array) -> Array:
        return x.reshape(rows, length, *x.shape[1:])

    def shared(x: Array) -> Array:
        # The detour through float32 makes a shared page's gradient a float32 sum over its rows.
        return as_rows(_take_pages(x.astype(jnp.float32), pages.table.ravel()).astype(x.dtype))

    # A shared page's queries are computed in its first row only. The other rows hold zeros there.
    queries, keys, values = as_rows(_permute_pages(q, pages.owned.ravel(), pages.owner)), shared(k), shared(v)
    # cuDNN skips what lies beyond a row's length, and may leave garbage there. Lengths are whole pages, so that
    # nothing is ever gathered from beyond them. An unused row is given one page of zeros.
    lengths = PAGE * jnp.maximum(jnp.sum(pages.table != NO_PAGE, axis=1, dtype=jnp.int32), 1)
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
    return _permute_pages(mixed.reshape(-1, *q.shape[1:]), pages.owner, pages.owned.ravel())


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
    """The pages `index` [pages] of x [tokens, ...], end to end. NO_PAGE gives zeros."""
    taken = jnp.take(x.reshape(-1, PAGE, *x.shape[1:]), index, axis=0, mode="fill", fill_value=0)
    return taken.reshape(-1, *x.shape[1:])


@jax.custom_vjp
def _permute_pages(x: Array, index: Array, inverse: Array) -> Array:
    """`_take_pages` where no page is taken twice, so that the gradient is a gather too, and not a slow scatter."""
    return _take_pages(x, index)


_permute_pages.defvjp(
    lambda x, index, inverse: (_take_pages(x, index), inverse),
    lambda inverse, grad: (_take_pages(grad, inverse), None, None),
)
