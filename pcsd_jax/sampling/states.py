"""The slots' memory in a recurrent layer, as one device sees it, and the delta rule on it.

A state cannot be rewound. So beside its live state a slot keeps the one that its prefill ended with, from which the
same prompt, or one that extends it, can start again. `slots.py` chooses between the two.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pcsd_jax.model.delta_net import Projected, convolve, window_after
from pcsd_jax.model.delta_rule import Chunk, chunk_step, prepare_chunks, token_step
from pcsd_jax.model.memory import Recurrent
from pcsd_jax.model.spec import DeltaNetSpec


class LayerStates(NamedTuple):
    live: Recurrent  # [slots, ...] after all the tokens that the slot has read
    saved: Recurrent  # [slots, ...] after those that it has prefilled

    def restore(self, source: Array, target: Array) -> "LayerStates":
        """Starts the slot `target` from what `source` has saved. They may be the same slot."""
        # The barrier ends the read before the writes, which can then be done in place.
        saved = lax.optimization_barrier(jax.tree.map(lambda x: x[source], self.saved))
        return jax.tree.map(
            lambda x, new: lax.dynamic_update_index_in_dim(x, new, target, 0), self, LayerStates(saved, saved)
        )


def prefill_states(
    sizes: DeltaNetSpec, slot: Array, start: Array, length: Array, tokens: Projected, filters: Array, layer: LayerStates
) -> tuple[Array, LayerStates]:
    """A `Recur` for the chunks of a `Prefill`, among which those of one slot are consecutive."""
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
    sizes: DeltaNetSpec,
    slot: Array | None,
    start: Array,
    used: Array,
    token: Projected,
    filters: Array,
    layer: LayerStates,
) -> tuple[Array, LayerStates]:
    """A `Recur` for one token in each row. `slot` is None where row i is slot i."""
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
