"""GRSD (arXiv 2607.28076), without its judge: the teacher reads a guide that the policy writes in hindsight.

The policy draws lessons from each episode of a group, and condenses them into the group's guide. A turn gets more
credit the more the guide moves the teacher in the direction of the turn's advantage.
"""

from collections.abc import Sequence

import numpy as np

from pcsd_jax.episodes import TEACHER, Context, Episode, Group, turns_of
from pcsd_jax.objective.methods import Factors, Update, Views, scaled_advantages

# The published limits. A run whose own prompts or responses are shorter than the paper's gets lower ones.
MESSAGE_TOKENS, REPLY_TOKENS, TEACHER_TOKENS = 8096, 512, 4096
TURNS, SEEN_CHARACTERS, REPLY_CHARACTERS = 50, 400, 600

# A message that is too long loses its beginning, so the task and the request come last.
LESSONS = """{turns}

Above is your attempt at this task: {task}
The attempt {outcome}. Write three short lessons on what decided that, which would help with similar tasks."""

GUIDE = """{lessons}

Above are lessons from several attempts at this task: {task}
Condense them into a guide: under "Do", 3 to 5 things that led to success, and under "Avoid", 3 to 5 that led to \
failure. Reply with the guide alone."""


def views(groups: Sequence[Group], update: Update) -> Views:
    """Only a group with both a win and a loss gets a guide, so no lessons are written for the others."""
    mixed = [group for group in groups if len({episode.won for episode in group}) == 2]
    episodes = [episode for group in mixed for episode in group]
    lessons = dict(zip(episodes, _write([_ask_for_lessons(episode) for episode in episodes], update), strict=True))
    guides = _write([_ask_for_guide(group, lessons) for group in mixed], update)

    limit = min(TEACHER_TOKENS, 2 * update.config.rollout.max_prompt_tokens)
    contexts = {}
    for group, guide in zip(mixed, guides, strict=True):
        if not guide.strip():
            continue
        ids = update.encode(guide)
        for turn in turns_of(group):
            # The guide comes first in the teacher's prompt, so it is what a cut from the left takes.
            excess = len(ids) + len(turn.prompt_ids) - limit
            contexts[turn] = {TEACHER: Context(before_template=update.decode(ids[excess:]) if excess > 0 else guide)}
    return contexts


def factors(group: Group, update: Update) -> Factors:
    """max(1 + 0.5 g, 0.1), where g = clip(u / mean |u|, ±0.2) and u = exp(sign(A) mean_t (ℓ_T − ℓ_old)) − 1."""
    turns = [turn for turn in turns_of(group) if turn.views]
    if not turns:
        return {}
    agreement = [np.sign(turn.advantage) * np.mean(turn.teacher_logp - turn.old_logp, dtype=float) for turn in turns]
    u = np.expm1(np.clip(agreement, -20, 20))
    g = np.clip(u / (np.abs(u).mean() + 1e-6), -0.2, 0.2)
    return dict(zip(turns, np.maximum(1 + 0.5 * g, 0.1), strict=True))


def _ask_for_lessons(episode: Episode) -> str:
    turns = [
        f"Turn {number}\nYou saw: {turn.observation[:SEEN_CHARACTERS]}\nYou replied: {turn.response[:REPLY_CHARACTERS]}"
        for number, turn in enumerate(episode.turns[:TURNS], 1)
    ]
    return LESSONS.format(turns="\n\n".join(turns), task=episode.goal, outcome=_outcome(episode))


def _ask_for_guide(group: Group, lessons: dict[Episode, str]) -> str:
    texts = [f"From an attempt that {_outcome(episode)}:\n{lessons[episode].strip()}" for episode in group]
    return GUIDE.format(lessons="\n\n".join(texts), task=group[0].goal)


def _outcome(episode: Episode) -> str:
    return "succeeded" if episode.won else "failed"


def _write(messages: list[str], update: Update) -> list[str]:
    rollout = update.config.rollout
    return update.generate(
        messages,
        max_prompt_tokens=min(MESSAGE_TOKENS, 4 * rollout.max_prompt_tokens),
        max_tokens=min(REPLY_TOKENS, rollout.max_response_tokens),
    )


method = scaled_advantages(factors, views=views)
