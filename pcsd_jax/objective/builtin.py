"""The methods that `config.method` can name."""

import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from pcsd_jax.episodes import Context
from pcsd_jax.objective import agent_opsd, grsd, ocsd, on_policy
from pcsd_jax.objective.losses import Sum, Tokens, base_loss, distillation, distilled_loss, policy_loss, regularisers
from pcsd_jax.objective.methods import (
    Credit,
    Learned,
    Method,
    Update,
    constant_gate,
    pcsd_config,
    persistent_gate,
    response_gate,
    scaled_advantages,
    skills_context,
    token_gate,
)


def _importance_ratio(tokens: Tokens) -> Array:
    return jnp.exp(jnp.minimum(tokens.logp - tokens.old_logp, 10))


def _skill_sd_distillation(tokens: Tokens, config: ConfigDict) -> Array:
    """0.001 ρ (e^δ − 1 − δ), with a gradient through both factors."""
    return 0.001 * _importance_ratio(tokens) * (jnp.exp(jnp.minimum(tokens.gap, 20)) - 1 - tokens.gap)


skill_sd = Method(
    loss=Sum(**base_loss.terms, distillation=_skill_sd_distillation),
    weighting=lambda gap, mask, config, tokens: _importance_ratio(tokens),
)


def _advantage_scale(tokens: Tokens) -> Array:
    """How far the teacher agrees with the reward. Its share starts at a half, and fades out by update 100."""
    share = 0.5 * jnp.maximum(0, 1 - tokens.update / 100)
    agreement = jnp.exp(jnp.sign(tokens.advantage) * (tokens.teacher_logp - tokens.old_logp))
    return 1 - share + share * jnp.clip(agreement, 0.8, 1.2)


def _rlsd_policy_loss(tokens: Tokens, config: ConfigDict) -> Array:
    return policy_loss(tokens._replace(advantage=tokens.advantage * _advantage_scale(tokens)), config)


rlsd = Method(
    loss=Sum(policy=_rlsd_policy_loss, **regularisers.terms),
    weighting=lambda gap, mask, config, tokens: _advantage_scale(tokens),
)


__all__ = [
    "METHODS",
    "Context",
    "Credit",
    "Learned",
    "Method",
    "Update",
    "constant_gate",
    "distilled_loss",
    "pcsd_config",
    "persistent_gate",
    "response_gate",
    "scaled_advantages",
    "skills_context",
    "token_gate",
]

METHODS = {
    "pcsd": Method(),
    "grpo": Method(loss=base_loss, weighting=constant_gate, context=None),
    "sdar": Method(weighting=token_gate),
    "step_mean": Method(weighting=response_gate),
    "opsd": Method(loss=Sum(**regularisers.terms, distillation=distillation), weighting=token_gate),
    "grpo_opsd": Method(weighting=constant_gate),
    "skill_sd": skill_sd,
    "rlsd": rlsd,
    "skill_grpo": Method(loss=base_loss, weighting=constant_gate, context=None, student_sees_skills=True),
    "agent_opsd": agent_opsd.method,
    "grsd": grsd.method,
    "ocsd": ocsd.method,
    "opd": on_policy.opd,
    "gkd": on_policy.gkd,
    "opsd_full": on_policy.opsd_full,
    "sdpo": on_policy.sdpo,
    "sdft": on_policy.sdft,
    "pcsd_full": on_policy.pcsd_full,
}
BUILT_IN = frozenset(METHODS)  # A user's program may add to METHODS.
