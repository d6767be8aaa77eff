"""Top-k and top-p sampling, for logits of which each device has a part.

Training never uses them: its loss needs samples from the policy's whole distribution.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from pcsd_jax.errors import UserError
from pcsd_jax.hardware.layout import AXIS
from pcsd_jax.model.attention import MASKED


@dataclasses.dataclass(frozen=True)
class Truncation:
    """Keeps the `top_k` likeliest tokens, and of those the fewest that hold the share `top_p`. Ties stay together."""

    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if self.top_k < 0 or not 0 < self.top_p <= 1:
            raise UserError(
                f"Cannot sample with top-k {self.top_k} and top-p {self.top_p}. "
                "Give a top-k of 0 or more, and a top-p above 0 and at most 1."
            )

    def changes(self) -> dict[str, float]:
        """The settings that cut anything."""
        return {name: value for name, value in vars(self).items() if value != getattr(Truncation, name)}

    def apply(self, logits: Array) -> Array:
        """`logits` [rows, this device's part], with those that are cut set to MASKED."""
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
