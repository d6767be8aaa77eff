"""The field's on-policy distillation methods. docs/method.md has their sources, and their published teachers."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from ml_collections import ConfigDict

from pcsd_jax.episodes import TEACHER, Episode, Group, turns_of
from pcsd_jax.objective.divergences import forward_kl, jensen_shannon, reverse_kl, top_k, with_tail
from pcsd_jax.objective.losses import Sum, Tokens, base_loss, policy_loss, probability_ratio, regularisers
from pcsd_jax.objective.methods import Credit, Method, Update, Views, placed_context, winners

divergence_alone = Sum(distillation=lambda tokens, config: tokens.divergence)


def _opd_credit(groups: Sequence[Group], update: Update) -> Credit:
    """A token's advantage gains λ (log π_T − log π_old)."""
    turns = [turn for group in groups for turn in turns_of(group) if TEACHER in turn.views]
    gains = {turn: update.config.pcsd.coef * (turn.teacher_logp - turn.old_logp) for turn in turns}
    return Credit({turn: turn.advantage + gain for turn, gain in gains.items()}, {"gain": gains})


def _without_gain(tokens: Tokens, config: ConfigDict) -> Array:
    return policy_loss(tokens._replace(advantage=tokens.advantage - tokens.values["gain"]), config)


# The loss is GRPO's on the raised advantages. It is split only so that the teacher's part is logged.
opd = Method(
    loss=Sum(
        policy=_without_gain,
        **regularisers.terms,
        distillation=lambda tokens, config: policy_loss(tokens, config) - _without_gain(tokens, config),
    ),
    weighting=None,
    credit=_opd_credit,
    value_names=("gain",),
)

gkd = Method(
    loss=divergence_alone,
    weighting=None,
    divergence=lambda student, teacher, config: jensen_shannon(student, teacher),
    context=lambda episode, group, skills: "",  # The teacher is another model, and reads the student's own prompt.
)


def _clipped_forward_kl(student: Array, teacher: Array, config: ConfigDict) -> Array:
    """Σ min(T (log T − log S), clip). Each entry is clipped before the sum, so the result can be negative."""
    return jnp.minimum(jnp.exp(teacher) * (teacher - student), config.loss.entry_clip).sum(axis=-1)


opsd_full = Method(loss=divergence_alone, weighting=None, divergence=_clipped_forward_kl)


def _hindsight(episode: Episode, group: Group) -> str:
    """The teacher reads another winner of the group, or else what the environment said last."""
    winner = next((other for other in winners(group) if other is not episode), None)
    if winner is None:
        return episode.last_observation
    return winner.turns[0].response if len(winner.turns) == 1 else "\n".join(turn.action for turn in winner.turns)


def _sdpo_views(groups: Sequence[Group], update: Update) -> Views:
    return {
        turn: {TEACHER: placed_context(text, update.config)}
        for group in groups
        for episode in group
        if (text := _hindsight(episode, group).strip())
        for turn in episode.turns
    }


def _sdpo_divergence(student: Array, teacher: Array, config: ConfigDict) -> Array:
    """The Jensen-Shannon divergence, on the student's 100 likeliest tokens and one entry for all the others."""
    return jensen_shannon(with_tail(top_k(student, student, 100)), with_tail(top_k(teacher, student, 100)))


def _sdpo_loss(tokens: Tokens, config: ConfigDict) -> Array:
    return lax.stop_gradient(jnp.minimum(probability_ratio(tokens), 2)) * tokens.divergence


sdpo = Method(
    loss=Sum(distillation=_sdpo_loss),
    weighting=None,
    divergence=_sdpo_divergence,
    views=_sdpo_views,
    counted=lambda tokens: tokens.has_teacher,
)

sdft = Method(
    loss=divergence_alone,
    weighting=None,
    divergence=lambda student, teacher, config: forward_kl(student, teacher),
    counted=lambda tokens: jnp.arange(tokens.mask.shape[-1]) >= 3,
    mean="responses",
)

pcsd_full = Method(
    loss=Sum(
        **base_loss.terms, distillation=lambda tokens, config: config.pcsd.coef * tokens.weight * tokens.divergence
    ),
    divergence=lambda student, teacher, config: reverse_kl(student, teacher),
)
