"""The methods that `config.method` can name, and the baselines from SDAR's code (arXiv 2605.15155)."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from pcsd_jax.objective import followups, on_policy
from pcsd_jax.objective.losses import Sum, Tokens, base_loss, distillation, policy_loss, regularisers
from pcsd_jax.objective.methods import Method, constant_gate, response_gate, token_gate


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
    """Scales A up where the teacher agrees with it. The scaled share starts at a half, and is gone by update 100."""
    share = 0.5 * jnp.maximum(0, 1 - tokens.update / 100)
    gap = jnp.where(tokens.has_teacher, tokens.teacher_logp - tokens.old_logp, 0)
    agreement = jnp.exp(jnp.sign(tokens.advantage) * gap)
    return 1 - share + share * jnp.clip(agreement, 0.8, 1.2)


def _rlsd_policy_loss(tokens: Tokens, config: ConfigDict) -> Array:
    return policy_loss(tokens._replace(advantage=tokens.advantage * _advantage_scale(tokens)), config)


rlsd = Method(
    loss=Sum(policy=_rlsd_policy_loss, **regularisers.terms),
    weighting=lambda gap, mask, config, tokens: _advantage_scale(tokens),
)


_METHODS = {
    "pcsd": Method(),
    "grpo": Method(loss=base_loss, weighting=None, context=None),
    "sdar": Method(weighting=token_gate),
    "step_mean": Method(weighting=response_gate),
    "opsd": Method(loss=Sum(**regularisers.terms, distillation=distillation), weighting=token_gate),
    "grpo_opsd": Method(weighting=constant_gate),
    "skill_sd": skill_sd,
    "rlsd": rlsd,
    "skill_grpo": Method(loss=base_loss, weighting=None, context=None, student_sees_skills=True),
    "agent_opsd": followups.agent_opsd,
    "grsd": followups.grsd,
    "ocsd": followups.ocsd,
    "opd": on_policy.opd,
    "gkd": on_policy.gkd,
    "opsd_full": on_policy.opsd_full,
    "sdpo": on_policy.sdpo,
    "sdft": on_policy.sdft,
    "pcsd_full": on_policy.pcsd_full,
}
# In all of these only the KL penalty reads the reference, so loss.kl_coef=0 saves its forward pass.
METHODS = {name: dataclasses.replace(method, reads_reference=False) for name, method in _METHODS.items()}
