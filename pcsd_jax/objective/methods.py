"""The methods that `config.method` can name, and the types for writing another."""

from pcsd_jax.episodes import Context
from pcsd_jax.objective import agent_opsd, baselines, grsd, ocsd, on_policy
from pcsd_jax.objective.gates import constant_gate, pcsd_config, persistent_gate, response_gate, token_gate
from pcsd_jax.objective.interface import Credit, Learned, Method, Update, skills_context
from pcsd_jax.objective.losses import Sum, base_loss, distillation, distilled_loss, regularisers
from pcsd_jax.objective.scaling import scaled_advantages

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
    "skill_sd": baselines.skill_sd,
    "rlsd": baselines.rlsd,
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
