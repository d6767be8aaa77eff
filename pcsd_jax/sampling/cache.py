"""What the slots remember, as one device sees it: keys and values here, and recurrent states in `states.py`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pcsd_jax.model.memory import Recurrent, layer_memory
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.sampling.shape import CACHE_BLOCK
from pcsd_jax.sampling.states import LayerStates
from pcsd_jax.sampling.work import Copy


class Rows(NamedTuple):
    """Where some rows of new tokens belong in the cache."""

    slot: Array | None  # [rows]; None when row i is slot i, which saves a gather
    start: Array  # [rows] position of the row's first token
    used: Array  # [rows] False for padding, which is neither written nor read


class LayerCache(NamedTuple):
    keys: Array  # [slots, kv_heads, capacity, head_size]
    values: Array

    @property
    def block_size(self) -> int:
        return min(CACHE_BLOCK, self.keys.shape[2])

    def write(self, rows: Rows, keys: Array, values: Array) -> "LayerCache":
        """Stores `keys` and `values`, which are [rows, tokens, kv_heads, head_size]."""
        slots, kv_heads, capacity, _ = self.keys.shape
        slot = jnp.arange(slots) if rows.slot is None else rows.slot
        start = jnp.where(rows.used, rows.start, capacity)  # A write beyond the end is dropped.
        # Indexing the leading axes in order keeps XLA from transposing the whole cache.
        index = slot[:, None, None], jnp.arange(kv_heads)[:, None], start[:, None, None] + jnp.arange(keys.shape[1])

        def written(old: Array, new: Array) -> Array:
            return old.at[index].set(new.swapaxes(1, 2), unique_indices=True, mode="drop")

        return LayerCache(written(self.keys, keys), written(self.values, values))

    def read(self, slot: Array | None, start: Array, length: int) -> tuple[Array, Array]:
        """Keys and values as [rows, kv_heads, length, head_size]. `length` divides `start` and the capacity."""

        def read(x: Array) -> Array:
            if slot is None:
                return lax.dynamic_slice_in_dim(x, start, length, 2, allow_negative_indices=False)
            if len(slot) == 1:  # A slice is faster than a gather.
                sizes = 1, x.shape[1], length, x.shape[3]
                return lax.dynamic_slice(x, (slot[0], 0, start, 0), sizes, allow_negative_indices=False)
            blocks = x.reshape(*x.shape[:2], -1, length, x.shape[3])
            return blocks.at[slot[:, None], jnp.arange(x.shape[1]), start // length].get(mode="promise_in_bounds")

        return read(self.keys), read(self.values)


Cache = list[list[Any]]  # By period and layer: a LayerCache for attention, and LayerStates for a recurrent layer.


def empty_cache(spec: ModelSpec, slots: int, capacity: int, dtype: Any) -> Cache:
    def by_head(x: Any) -> Array:
        positions, kv_heads, size = x.shape
        return jnp.zeros((slots, kv_heads, positions, size), x.dtype)

    def empty_layer(kind: str) -> LayerCache | LayerStates:
        memory = layer_memory(spec, kind, capacity, dtype)
        if isinstance(memory, Recurrent):
            return jax.tree.map(lambda x: jnp.zeros((slots, *x.shape), x.dtype), LayerStates(memory, memory))
        return LayerCache(*map(by_head, memory))

    return [[empty_layer(kind) for kind in spec.period] for _ in range(spec.periods)]


def copy_slots(cache: Cache, work: Copy) -> Cache:
    """Copies whole blocks, so the target's positions beyond `work.length` may be overwritten too."""

    def one_slot(index: Array, cache: Cache) -> Cache:
        source, target, length = (x[index] for x in work)
        attending = [layer for period in cache for layer in period if isinstance(layer, LayerCache)]
        copied = iter(_copy_blocks(attending, source, target, length) if attending else [])
        return [
            [next(copied) if isinstance(x, LayerCache) else x.restore(source, target) for x in period]
            for period in cache
        ]

    with jax.named_scope("copied_slots"):
        return lax.fori_loop(0, jnp.sum(work.length > 0), one_slot, cache)


def _copy_blocks(layers: list[LayerCache], source: Array, target: Array, length: Array) -> list[LayerCache]:
    size = layers[0].block_size

    def one_block(block: Array, layers: list[LayerCache]) -> list[LayerCache]:
        old_place, new_place = ((slot, 0, block * size, 0) for slot in (source, target))
        blocks = jax.tree.map(lambda x: lax.dynamic_slice(x, old_place, (1, x.shape[1], size, x.shape[3])), layers)
        # The barrier ends each read before its write, which can then be done in place.
        blocks = lax.optimization_barrier(blocks)
        return jax.tree.map(lambda old, new: lax.dynamic_update_slice(old, new, new_place), layers, blocks)

    with jax.named_scope("copied_blocks"):
        return lax.fori_loop(0, jnp.where(source == target, 0, -(-length // size)), one_block, layers)
