"""What the XLA and TPU implementations share: cutting attention into tiles, and skipping the empty ones.

With N queries and K keys, the first K − N keys are a prefix. Query i sees key j if j − (K − N) ≤ i < ends[j].
"""

import jax.numpy as jnp
from jax import Array

KeysValues = tuple[Array, Array]
MASKED = -1e30  # Finite, so that a fully masked tile gives no NaN.
KEPT = "attention"  # Names the values that rematerialisation may keep.
TILE = 256  # The kernels take token counts and prefixes in multiples of this.


def after_prefix(
    k: Array, v: Array, ends: Array, prefix: KeysValues | None, prefix_length: Array | int
) -> tuple[Array, Array, Array]:
    """Puts the prefix in front as more keys. Every query sees its real entries, and none sees its padding."""
    if prefix is None:
        return k, v, ends
    prefix_ends = jnp.where(jnp.arange(len(prefix[0])) < prefix_length, len(k), 0)
    return jnp.concatenate([prefix[0], k]), jnp.concatenate([prefix[1], v]), jnp.concatenate([prefix_ends, ends])


def active_tiles(ends: Array, queries: int, query_tile: int, key_tile: int) -> Array:
    """[query tiles, key tiles] whether any query of the one can see any key of the other. `ends` is [keys]."""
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
    """The inverse of `fold_queries`."""
    tiles, kv_heads, _, size = q.shape
    return q.reshape(tiles, kv_heads, -1, tile, size).transpose(0, 3, 1, 2, 4).reshape(tiles * tile, -1, size)


def fold_keys(k: Array, tile: int) -> Array:
    """[keys, kv_heads, size] → [tiles, kv_heads, tile, size]"""
    return k.reshape(-1, tile, *k.shape[1:]).swapaxes(1, 2)
