"""Per-token losses. The step averages them over all response tokens of a mini-batch."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict


class Tokens(NamedTuple):
    """What a loss sees: one response in each row, padded to T tokens. Only `logp` and `entropy` carry a gradient."""

    mask: Array  # [rows, T] true for a response's tokens
    logp: Array  # [rows, T] under the current policy
    entropy: Array  # [rows, T] of the current policy
    # The samples' columns. Supervised samples have none.
    old_logp: Any = None  # [rows, T] under the policy that sampled
    ref_logp: Any = None  # [rows, T] under the initial model; see `Method.reads_reference`
    teacher_logp: Any = None  # [rows, T] 0 where no teacher scored the turn
    advantage: Any = None  # [rows, 1], or [rows, T] for a method with `credit`
    weight: Any = None  # [rows, T] from the method's weighting
    update: Any = None  # [] counted from 1
    has_teacher: Any = True  # [rows, 1] whether a teacher scored the turn
    values: Mapping[str, Array] = {}  # each [rows, T], from the method's `credit`
    params: Any = None  # the method's `learned` parameters
    sampler_logp: Any = None  # [rows, T] as the sampler gave them; `old_logp` differs only if it is recomputed

    @property
    def gap(self) -> Array:
        """δ = log π_T − log π_θ, [rows, T]. It is 0, and has no gradient, in turns that no teacher scored."""
        return jnp.where(self.has_teacher, self.teacher_logp - self.logp, 0)


Loss = Callable[[Tokens, ConfigDict], Array]  # Returns [rows, T], as do all the functions below.


class Sum:
    """A loss that is the sum of named terms. Each term is logged as `loss/NAME`."""

    def __init__(self, **terms: Loss) -> None:
        self.terms = terms

    def __call__(self, tokens: Tokens, config: ConfigDict) -> Array:
        return sum((term(tokens, config) for term in self.terms.values()), jnp.zeros(()))


def probability_ratio(tokens: Tokens) -> Array:
    """ρ = π_θ / π_old"""
    return _safe_exp(tokens.logp - tokens.old_logp)


def clip_range(config: ConfigDict) -> tuple[float, float]:
    """1 − ε_low and 1 + ε_high"""
    high = config.loss.clip if config.loss.clip_high is None else config.loss.clip_high
    return 1 - config.loss.clip, 1 + high


def policy_loss(tokens: Tokens, config: ConfigDict) -> Array:
    """p = max(−Aρ, −A clip(ρ, 1 − ε_low, 1 + ε_high)), and at most −cA where A < 0."""
    advantage, ratio = tokens.advantage, probability_ratio(tokens)
    loss = jnp.maximum(-advantage * ratio, -advantage * jnp.clip(ratio, *clip_range(config)))
    return jnp.where(advantage < 0, jnp.minimum(loss, -config.loss.dual_clip * advantage), loss)


def is_clipped(tokens: Tokens, config: ConfigDict) -> Array:
    """Where ρ has left the clip range in the advantage's direction, so that p has no gradient."""
    (low, high), ratio = clip_range(config), probability_ratio(tokens)
    return ((tokens.advantage > 0) & (ratio > high)) | ((tokens.advantage < 0) & (ratio < low))


def kl(tokens: Tokens) -> Array:
    """KL = clip(e^d − d − 1, −10, 10), with d = log π_ref − log π_θ."""
    difference = tokens.ref_logp - tokens.logp
    return jnp.clip(_safe_exp(difference) - difference - 1, -10, 10)


def kl_penalty(tokens: Tokens, config: ConfigDict) -> Array:
    return config.loss.kl_coef * kl(tokens) if config.loss.kl_coef else jnp.zeros_like(tokens.logp)


def entropy_bonus(tokens: Tokens, config: ConfigDict) -> Array:
    return -config.loss.entropy_coef * tokens.entropy


def distillation(tokens: Tokens, config: ConfigDict) -> Array:
    """λ w δ"""
    return config.pcsd.coef * tokens.weight * tokens.gap


def _safe_exp(x: Array) -> Array:
    # The limit lies far beyond every clip, so no result changes. An overflow would make the gradient 0 × inf.
    return jnp.exp(jnp.minimum(x, 30))


regularisers = Sum(kl=kl_penalty, entropy=entropy_bonus)
base_loss = Sum(policy=policy_loss, **regularisers.terms)  # GRPO's loss, B
distilled_loss = Sum(**base_loss.terms, distillation=distillation)  # B + λ w δ
