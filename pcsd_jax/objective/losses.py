"""Per-token loss terms. The step averages them over all response tokens of a mini-batch."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict


class Tokens(NamedTuple):
    """What a loss sees of some responses, each [rows, T]. Only `logp` and `entropy` carry a gradient."""

    mask: Array
    logp: Array  # the current policy's
    entropy: Array
    old_logp: Array  # the policy's that sampled
    ref_logp: Array  # the initial model's
    teacher_logp: Array  # 0 for a method without a teacher
    advantage: Array  # [rows, 1]
    weight: Array  # from the method's weighting
    update: Array  # a scalar, counted from 1

    @property
    def gap(self) -> Array:
        """δ = log π_T − log π_θ"""
        return self.teacher_logp - self.logp


def policy_loss(tokens: Tokens, config: ConfigDict) -> Array:
    """p = max(−Aρ, −A clip(ρ, 1 − ε, 1 + ε)), and at most −cA where A < 0, with ρ = π_θ / π_old."""
    advantage, ratio = tokens.advantage, probability_ratio(tokens)
    clipped = jnp.clip(ratio, 1 - config.loss.clip, 1 + config.loss.clip)
    loss = jnp.maximum(-advantage * ratio, -advantage * clipped)
    return jnp.where(advantage < 0, jnp.minimum(loss, -config.loss.dual_clip * advantage), loss)


def is_clipped(tokens: Tokens, config: ConfigDict) -> Array:
    """Where ρ has moved further than ε in the advantage's direction, so that p has no gradient."""
    return jnp.sign(tokens.advantage) * (probability_ratio(tokens) - 1) > config.loss.clip


def probability_ratio(tokens: Tokens) -> Array:
    return _exp(tokens.logp - tokens.old_logp)


def kl(tokens: Tokens) -> Array:
    """clip(e^d − d − 1, −10, 10), with d = log π_ref − log π_θ."""
    difference = tokens.ref_logp - tokens.logp
    return jnp.clip(_exp(difference) - difference - 1, -10, 10)


def regularisers(tokens: Tokens, config: ConfigDict) -> Array:
    return config.loss.kl_coef * kl(tokens) - config.loss.entropy_coef * tokens.entropy


def base_loss(tokens: Tokens, config: ConfigDict) -> Array:
    """B = p + c_KL KL − c_H H"""
    return policy_loss(tokens, config) + regularisers(tokens, config)


def distillation(tokens: Tokens, config: ConfigDict) -> Array:
    """λ w δ"""
    return config.pcsd.coef * tokens.weight * tokens.gap


def _exp(x: Array) -> Array:
    # Far beyond every clip, so no result changes; but an overflow would make the gradient 0 × inf.
    return jnp.exp(jnp.minimum(x, 30))
