"""Draws tokens from logits of which each device has a part, with top-k and top-p if asked.

A draw picks a block of the vocabulary and then a token in it, each by the Gumbel-max trick. That is exact, and needs
some 800 random numbers where a single pick would need 150,000. Devices exchange only their best candidates.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from pcsd_jax.errors import UserError
from pcsd_jax.hardware.layout import AXIS
from pcsd_jax.model.attention import MASKED

VOCAB_BLOCK = 256


def draw(logits: Array, key: Array, position: Array, greedy: Array, vocab: int) -> tuple[Array, Array, Array]:
    """Returns one row's token, its log-prob, and the entropy of its distribution. All devices return the same.

    `logits` is this device's part, in whole blocks; those beyond `vocab` are MASKED. `key` is [2].
    """
    blocks = logits.reshape(-1, VOCAB_BLOCK)
    masses, entropies = _pool(blocks, 0.0)
    first_block = lax.axis_index(AXIS) * len(blocks)

    # The random numbers are those of the whole vocabulary, so the token does not depend on how it is split.
    key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
    real_blocks = -(-vocab // VOCAB_BLOCK)
    noise = jax.random.gumbel(key, (VOCAB_BLOCK + real_blocks,), mode="high")
    token_noise = jnp.where(greedy, 0, noise[:VOCAB_BLOCK])
    block_noise = jnp.pad(noise[VOCAB_BLOCK:], (0, lax.axis_size(AXIS) * len(blocks) - real_blocks))
    block_noise = lax.dynamic_slice_in_dim(block_noise, first_block, len(blocks))

    scores = jnp.where(greedy, blocks.max(axis=1), masses + block_noise)
    block = jnp.argmax(scores)
    within = jnp.argmax(blocks[block] + token_noise)
    token = (first_block + block) * VOCAB_BLOCK + within

    # One array makes one exchange. A float32 holds any id below 16 million exactly.
    candidate = jnp.stack([scores[block], token.astype(jnp.float32), blocks[block, within], *_pool(masses, entropies)])
    scores, tokens, token_logits, masses, entropies = lax.all_gather(candidate, AXIS, axis=1)
    winner = jnp.argmax(scores)
    mass, entropy = _pool(masses, entropies)
    return tokens[winner].astype(jnp.int32), token_logits[winner] - mass, entropy


def _pool(masses: Array, entropies: Array | float) -> tuple[Array, Array]:
    """Joins the parts of a distribution along the last axis, given each part's log-mass and its own entropy.

    With shares p = softmax(masses), the entropy of the whole is Σ p (entropy - log p).
    """
    peak = masses.max(axis=-1, keepdims=True)
    shifted = masses - peak
    weights = jnp.exp(shifted)
    total = weights.sum(axis=-1)
    return jnp.log(total) + peak[..., 0], jnp.log(total) + jnp.sum(weights * (entropies - shifted), axis=-1) / total


@dataclasses.dataclass(frozen=True)
class Truncation:
    """Keeps the `top_k` likeliest tokens, and of those the fewest that hold the share `top_p`. Ties stay together.

    Training never truncates, because its loss needs samples from the policy's whole distribution.
    """

    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if self.top_k < 0 or not 0 < self.top_p <= 1:
            raise UserError(
                f"Cannot sample with top-k {self.top_k} and top-p {self.top_p}. "
                "Give a top-k of 0 or more, and a top-p above 0 and at most 1."
            )

    def changes(self) -> dict[str, float]:
        """Returns the settings that cut anything."""
        return {name: value for name, value in vars(self).items() if value != getattr(Truncation, name)}

    def apply(self, logits: Array) -> Array:
        """Sets those of `logits` [rows, this device's part] that are cut to MASKED."""
        if self.top_k:
            logits = _keep_highest(logits, jnp.ones_like(logits), self.top_k)
        if self.top_p < 1:
            weights = jnp.exp(logits - lax.pmax(logits.max(axis=1, keepdims=True), AXIS))
            logits = _keep_highest(logits, weights, self.top_p * _row_sums(weights))
        return logits


NO_TRUNCATION = Truncation()


def _keep_highest(logits: Array, weights: Array, enough: Array | int) -> Array:
    """Keeps each row's highest logits until their `weights` add up to `enough`.

    The lowest one to keep is found bit by bit. That is exact, and the devices exchange only sums and sort nothing.
    """
    bits = lax.bitcast_convert_type(logits, jnp.uint32)
    sign = jnp.uint32(1 << 31)
    order = jnp.where(bits >= sign, ~bits, bits | sign)  # These integers are in the same order as the floats.

    def try_bit(index: Array, lowest: Array) -> Array:
        higher = lowest | (sign >> index.astype(jnp.uint32))
        return jnp.where(_row_sums(jnp.where(order >= higher, weights, 0)) >= enough, higher, lowest)

    lowest = lax.fori_loop(jnp.int32(0), 32, try_bit, jnp.zeros((len(logits), 1), jnp.uint32))
    return jnp.where(order >= lowest, logits, MASKED)


def _row_sums(values: Array) -> Array:
    return lax.psum(values.sum(axis=1, keepdims=True), AXIS)
