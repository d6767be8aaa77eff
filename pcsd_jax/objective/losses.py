"""The loss of each token, and the ways in which the step averages it over a mini-batch."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from ml_collections import ConfigDict

from pcsd_jax.errors import UserError


class Tokens(NamedTuple):
    """What a loss sees: a response in each row, padded to T. `logp`, `entropy` and `divergence` have a gradient."""

    mask: Array  # [rows, T] true for a response's tokens
    logp: Array  # [rows, T] under the current policy
    entropy: Array  # [rows, T] of the current policy
    # The rest comes from scoring and from the method. Supervised training has none of it.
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
    divergence: Any = None  # [rows, T] from the method's `divergence`; 0 where no teacher scored the turn

    @property
    def gap(self) -> Array:
        """δ = log π_T − log π_θ, [rows, T]. It is 0, and has no gradient, in turns that no teacher scored."""
        if self.teacher_logp is None:
            return jnp.zeros_like(self.logp)
        return jnp.where(self.has_teacher, self.teacher_logp - self.logp, 0)


Loss = Callable[[Tokens, ConfigDict], Array]  # A loss returns one number for each token, [rows, T].


def check_shape(value: Any, tokens: Tokens, what: str) -> Array:
    """Returns `value` if it has one number for each token. Broadcasting would hide such a mistake in a user's code."""
    shape = getattr(value, "shape", None)
    if shape != tokens.mask.shape:
        came = f"a {type(value).__name__}" if shape is None else f"the shape {shape}"
        raise UserError(
            f"{what} must have the shape [rows, T], which is {tokens.mask.shape} here, but it returned {came}. "
            "Return one number for each token: the step applies the mask and takes the mean."
        )
    return value


class Sum:
    """A loss that is the sum of named terms. Each term is logged as `loss/NAME`."""

    def __init__(self, **terms: Loss) -> None:
        self.terms = terms

    def __call__(self, tokens: Tokens, config: ConfigDict) -> Array:
        return sum((term(tokens, config) for term in self.terms.values()), jnp.zeros(()))


def probability_ratio(tokens: Tokens) -> Array:
    """ρ = π_θ / π_old"""
    return _safe_exp(tokens.logp - tokens.old_logp)


def response_ratio(tokens: Tokens) -> Array:
    """exp(mean of log ρ over the response), for each of its tokens.

    A token's gradient goes to its own log-prob, as in GSPO-token. Through the mean, every token of a response would get
    the mean of their advantages. With one advantage for the response, the two gradients are the same.
    """
    log_ratios = jnp.where(tokens.mask, tokens.logp - tokens.old_logp, 0)
    mean = log_ratios.sum(-1, keepdims=True) / jnp.maximum(tokens.mask.sum(-1, keepdims=True), 1)
    return _safe_exp(lax.stop_gradient(mean) + (tokens.logp - lax.stop_gradient(tokens.logp)))


def clip_range(config: ConfigDict) -> tuple[float, float]:
    """1 − ε_low and 1 + ε_high"""
    high = config.loss.clip if config.loss.clip_high is None else config.loss.clip_high
    return 1 - config.loss.clip, 1 + high


def ppo(tokens: Tokens, config: ConfigDict) -> tuple[Array, Array]:
    """The clipped loss on ρ, and at most −cA where A < 0."""
    loss, clipped = _clipped_loss(probability_ratio(tokens), tokens.advantage, config)
    return jnp.where(tokens.advantage < 0, jnp.minimum(loss, -config.loss.dual_clip * tokens.advantage), loss), clipped


def gspo(tokens: Tokens, config: ConfigDict) -> tuple[Array, Array]:
    """The clipped loss on one ratio for the whole response."""
    return _clipped_loss(response_ratio(tokens), tokens.advantage, config)


def cispo(tokens: Tokens, config: ConfigDict) -> tuple[Array, Array]:
    """−min(ρ, cap) A log π_θ, with no gradient through ρ. A capped token therefore keeps a gradient."""
    ratio, cap = lax.stop_gradient(probability_ratio(tokens)), config.loss.cispo_cap
    return -jnp.minimum(ratio, cap) * tokens.advantage * tokens.logp, (ratio > cap) & (tokens.advantage != 0)


POLICY_LOSSES = {"ppo": ppo, "gspo": gspo, "cispo": cispo}  # Each gives the loss, and where it is clipped.


def policy_loss(tokens: Tokens, config: ConfigDict) -> Array:
    """The loss that `loss.policy` names. With `loss.sampler_cap`, it is multiplied by min(π_old / π_sampler, cap)."""
    loss, _ = POLICY_LOSSES[config.loss.policy](tokens, config)
    if not config.loss.sampler_cap:
        return loss
    return loss * jnp.minimum(_safe_exp(tokens.old_logp - tokens.sampler_logp), config.loss.sampler_cap)


def is_clipped(tokens: Tokens, config: ConfigDict) -> Array:
    return POLICY_LOSSES[config.loss.policy](tokens, config)[1]


def _clipped_loss(ratio: Array, advantage: Array, config: ConfigDict) -> tuple[Array, Array]:
    """max(−Aρ, −A clip(ρ, 1 − ε_low, 1 + ε_high)), and where the clip has taken the gradient away."""
    low, high = clip_range(config)
    loss = jnp.maximum(-advantage * ratio, -advantage * jnp.clip(ratio, low, high))
    return loss, ((advantage > 0) & (ratio > high)) | ((advantage < 0) & (ratio < low))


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


def mean_terms(counted: Any, default: str, config: ConfigDict) -> tuple[Any, Any]:
    """Returns each token's factor and count, such that the mean loss is Σ factor × loss / Σ count.

    Both sums run over tokens, so they can be added up over micro-batches and devices. `counted` is 1 for the tokens
    that the mean is over, [rows, T] or [T], and `default` is the method's own kind of mean.
    """
    kind = config.loss.mean
    if kind == "auto":
        kind = "responses" if config.loss.policy == "gspo" else default
    if kind == "tokens":
        return counted, counted
    share_of_response = counted / counted.sum(-1, keepdims=True).clip(min=1)
    if kind == "responses":
        return share_of_response, share_of_response
    return counted, share_of_response * config.rollout.max_response_tokens  # Dr. GRPO divides by this constant.
