"""The KV cache and the recurrent states of one device's slots, and the attention and the delta rule that read them.

An attention kernel takes queries [rows, tokens, heads, head_size] and returns the same shape. The rows' own keys and
values are in the cache already. The result of an unused row is meaningless.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pcsd_jax.hardware.devices import Choices
from pcsd_jax.model.attention import MASKED, RunningSoftmax
from pcsd_jax.model.delta_net import Chunk, Projected, chunk_step, convolve, prepare_chunks, token_step, window_after
from pcsd_jax.model.layers import Compute, matmul
from pcsd_jax.model.spec import DeltaNetSpec, ModelSpec, Recurrent, layer_memory
from pcsd_jax.sampling.work import CACHE_BLOCK, Copy, Prefill, SamplerShape

Cache = list[list[Any]]  # by period and layer: a LayerCache for attention, and LayerStates for a recurrent layer
Kernel = Callable[[Array, "LayerCache", "Rows"], Array]
TPU_LANES = 128
MOST_GATHERED = 4096  # `cudnn_prefill` copies whole slots, so it is used only for slots of at most this many positions.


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
        # Indexing the leading axes in order keeps XLA from transposing the whole cache. A row's tokens are one window,
        # because a TPU writes one window after another.
        index = jnp.stack(jnp.broadcast_arrays(slot[:, None], jnp.arange(kv_heads), start[:, None]), axis=-1)
        windows = lax.ScatterDimensionNumbers(
            (2, 3), inserted_window_dims=(0, 1), scatter_dims_to_operand_dims=(0, 1, 2)
        )

        def written(old: Array, new: Array) -> Array:
            return lax.scatter(old, index, new.swapaxes(1, 2), windows, unique_indices=True, mode="drop")

        return LayerCache(written(self.keys, keys), written(self.values, values))

    def read(self, slot: Array | None, start: Array, length: int) -> tuple[Array, Array]:
        """Returns keys and values as [rows, kv_heads, length, head_size]. `length` divides `start` and the capacity."""

        def read(x: Array) -> Array:
            if slot is None:
                return lax.dynamic_slice_in_dim(x, start, length, 2, allow_negative_indices=False)
            if len(slot) == 1:  # A slice is faster than a gather.
                sizes = 1, x.shape[1], length, x.shape[3]
                return lax.dynamic_slice(x, (slot[0], 0, start, 0), sizes, allow_negative_indices=False)
            blocks = x.reshape(*x.shape[:2], -1, length, x.shape[3])
            return blocks.at[slot[:, None], jnp.arange(x.shape[1]), start // length].get(mode="promise_in_bounds")

        return read(self.keys), read(self.values)


class LayerStates(NamedTuple):
    """A recurrent layer's memory of each slot.

    A state cannot be rewound. So a slot also keeps the state that its prefill ended with, from which the same prompt,
    or one that extends it, can start again. The scheduler chooses between the two.
    """

    live: Recurrent  # [slots, ...] after all the tokens that the slot has read
    saved: Recurrent  # [slots, ...] after those that it has prefilled

    def restore(self, source: Array, target: Array) -> "LayerStates":
        """Starts the slot `target` from what `source` has saved. They may be the same slot."""
        # The barrier ends the read before the writes, which can then be done in place.
        saved = lax.optimization_barrier(jax.tree.map(lambda x: x[source], self.saved))
        return jax.tree.map(
            lambda x, new: lax.dynamic_update_index_in_dim(x, new, target, 0), self, LayerStates(saved, saved)
        )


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
    attending = [layer for period in cache for layer in period if isinstance(layer, LayerCache)]
    recurrent = [layer for period in cache for layer in period if isinstance(layer, LayerStates)]

    def one_slot(index: Array, layers: list[LayerStates]) -> list[LayerStates]:
        return [layer.restore(work.source[index], work.target[index]) for layer in layers]

    copied = iter(_copy_blocks(attending, work) if attending else [])
    with jax.named_scope("copied_slots"):
        restored = iter(lax.fori_loop(0, jnp.sum(work.length > 0), one_slot, recurrent))
    return [[next(copied if isinstance(x, LayerCache) else restored) for x in period] for period in cache]


def _copy_blocks(layers: list[LayerCache], work: Copy) -> list[LayerCache]:
    """One loop takes all slots' blocks, because a GPU waits for the host on each trip of each loop."""
    size = layers[0].block_size
    counts = jnp.where(work.source == work.target, 0, -(-work.length // size))
    ends = jnp.cumsum(counts)

    def one_block(number: Array, layers: list[LayerCache]) -> list[LayerCache]:
        index = jnp.sum(ends <= number)
        start = (number - ends[index] + counts[index]) * size
        old_place, new_place = ((slots[index], 0, start, 0) for slots in (work.source, work.target))
        blocks = jax.tree.map(lambda x: lax.dynamic_slice(x, old_place, (1, x.shape[1], size, x.shape[3])), layers)
        # The barrier ends each read before its write, which can then be done in place.
        blocks = lax.optimization_barrier(blocks)
        return jax.tree.map(lambda old, new: lax.dynamic_update_slice(old, new, new_place), layers, blocks)

    with jax.named_scope("copied_blocks"):
        return lax.fori_loop(0, ends[-1], one_block, layers)


def choose_kernels(compute: Compute, spec: ModelSpec, shape: SamplerShape, choices: Choices) -> tuple[Kernel, Kernel]:
    """Returns the attention of prefill, and that of decoding."""
    if shape.is_small:  # The others save time by skipping blocks, and here a slot is a single one.
        return xla_attention, xla_attention
    if choices.samples_few_rows:
        return row_by_row_attention, row_by_row_attention
    gathers = compute.kernel == "cudnn" and shape.capacity <= MOST_GATHERED
    return cudnn_prefill if gathers else xla_attention, decoding_kernel(compute, spec)


def decoding_kernel(compute: Compute, spec: ModelSpec) -> Kernel:
    """Returns the kernel for decoding that goes with the model's own attention kernel.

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

    def one_block(block: Array, sums: RunningSoftmax) -> RunningSoftmax:
        keys, values = cache.read(rows.slot, block * span, span)
        scores = matmul("rhqd,rhkd->rhqk", q, keys, jnp.float32)
        return sums.add(jnp.where(block * span + jnp.arange(span) <= position, scores, MASKED), values)

    longest = jnp.max(jnp.where(rows.used, rows.start + tokens, 0))
    # A GPU waits for the host in a loop whose length depends on the data, so a slot of one block gets a fixed length.
    blocks = -(-longest // span) if cache.keys.shape[2] > span else 1
    with jax.named_scope("cache_blocks"):
        _, total, mixed = lax.fori_loop(0, blocks, one_block, RunningSoftmax.start(q))
    total = jnp.maximum(total, 1)  # It is less only if no row is used.
    output = (mixed / total).astype(q.dtype).reshape(count, kv_heads, tokens, -1, size)
    return output.swapaxes(1, 2).reshape(count, tokens, heads, size)


def row_by_row_attention(q: Array, cache: LayerCache, rows: Rows) -> Array:
    """Takes one row at a time. On a CPU a loop costs little, and a row's block stays in the processor's cache."""

    def one_row(row: tuple[Array, Rows]) -> Array:
        q, rows = jax.tree.map(lambda x: x[None], row)
        return xla_attention(q, cache, rows, CACHE_BLOCK // 2)[0]

    return lax.map(one_row, (q, rows._replace(slot=jnp.arange(len(q))) if rows.slot is None else rows))


def paged_attention(q: Array, cache: LayerCache, rows: Rows) -> Array:
    """Decodes one token in every slot on a TPU. To the kernel, each (slot, KV head) is a sequence of pages."""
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
    """Decodes one token in every slot on a GPU.

    To cuDNN, each (slot, KV head) is a sequence whose queries are that head's group, so the cache is read once.
    """
    slots, kv_heads, _, size = cache.keys.shape
    q_rows, keys, values = (x.reshape(slots * kv_heads, -1, 1, size) for x in (q, *cache))
    lengths = jnp.where(rows.used, rows.start + 1, 1).repeat(kv_heads)
    output = jax.nn.dot_product_attention(
        q_rows, keys, values, key_value_seq_lengths=lengths, implementation=implementation
    )
    return output.reshape(q.shape)


def cudnn_prefill(q: Array, cache: LayerCache, rows: Rows, implementation: Any = "cudnn") -> Array:
    """Gives each chunk a copy of its slot. Unlike `xla_attention`, this has no loop for a GPU to ask the host about."""
    tokens, capacity = q.shape[1], cache.keys.shape[2]
    keys, values = (x.at[rows.slot].get(mode="promise_in_bounds").swapaxes(1, 2) for x in cache)
    # cuDNN's own causal mask has no offset. The lengths let it skip what lies beyond a chunk.
    mask = jnp.arange(capacity) <= rows.start[:, None, None, None] + jnp.arange(tokens)[:, None]
    return jax.nn.dot_product_attention(
        q, keys, values, mask=mask, key_value_seq_lengths=rows.start + tokens, implementation=implementation
    )


def prefill_states(
    sizes: DeltaNetSpec, work: Prefill, tokens: Projected, filters: Array, layer: LayerStates
) -> tuple[Array, LayerStates]:
    """This is the `Recur` for the chunks of a `Prefill`, among which those of one slot are consecutive."""
    slot, start, length, _ = work
    follows = (length > 0) & (slot == jnp.append(-1, slot[:-1]))  # whether a chunk continues the one before it
    is_last = (length > 0) & ~jnp.append(follows[1:], False)
    first = _where(start > 0, jax.tree.map(lambda x: x[slot], layer.live))
    windows = _where(follows, jnp.roll(tokens.qkv[:, -first.window.shape[1] :], 1, axis=0), first.window)
    tokens = tokens.keeping(jnp.arange(tokens.qkv.shape[1]) < length[:, None])

    def one_chunk(state: Array, inputs: tuple[Array, Any, Chunk]) -> tuple[Array, tuple[Array, Array]]:
        follows, own_first, chunk = inputs
        state, output = chunk_step(jnp.where(follows, state, own_first), chunk)
        return state, (state, output)

    chunks = prepare_chunks(convolve(sizes, windows, tokens, filters))
    with jax.named_scope("prefill_chunks"):
        states, outputs = lax.scan(one_chunk, first.state[0], (follows, first.state, chunks))[1]
    last = Recurrent(states, jax.vmap(window_after)(windows, tokens.qkv, length))
    return outputs.swapaxes(1, 2), LayerStates(*(_written(x, slot, is_last, last) for x in layer))


def decode_states(
    sizes: DeltaNetSpec, rows: Rows, token: Projected, filters: Array, layer: LayerStates
) -> tuple[Array, LayerStates]:
    """This is the `Recur` for one token in each row."""
    slot, start, used = rows
    old = layer.live if slot is None else jax.tree.map(lambda x: x[slot], layer.live)
    # A prompt of a single token has had no prefill, so its slot still holds another text. Full decay erases that.
    is_first = used & (start == 0)
    token = token.keeping(used[:, None])
    token = token._replace(log_decay=jnp.where(is_first[:, None, None], -jnp.inf, token.log_decay))
    window = _where(~is_first, old.window)
    state, output = token_step(old.state, convolve(sizes, window, token, filters))
    new = Recurrent(state, _where(used, jnp.concatenate([window[:, 1:], token.qkv], axis=1), window))
    return output.swapaxes(1, 2), layer._replace(live=new if slot is None else _written(layer.live, slot, used, new))


def _where(chosen: Array, values: Any, others: Array | int = 0) -> Any:
    """Chooses by row, for `chosen` [rows] and arrays [rows, ...]."""
    return jax.tree.map(lambda x: jnp.where(jnp.expand_dims(chosen, range(1, x.ndim)), x, others), values)


def _written(slots: Recurrent, slot: Array, chosen: Array, rows: Recurrent) -> Recurrent:
    target = jnp.where(chosen, slot, len(slots.state))  # A write beyond the end is dropped.
    return jax.tree.map(lambda x, new: x.at[target].set(new, mode="drop", unique_indices=True), slots, rows)
