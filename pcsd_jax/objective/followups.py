"""Three methods that followed PCSD. Each trains GRPO's loss on advantages that a teacher has scaled.

A is a turn's advantage, ℓ_T the teacher's log-prob of a token, and ℓ_old that of the policy which played.
"""

import math
import re
from collections.abc import Sequence

import numpy as np

from pcsd_jax.episodes import TEACHER, Context, Episode, Group, ScoredTurn, turns_of
from pcsd_jax.objective.methods import ByTurn, Update, Views, scaled_advantages, winners

# AgentOPSD (arXiv 2608.05987) gives a turn more credit the more it moves the teacher's belief in success. The teacher
# reads the skills, as PCSD's does. The constants are the paper's; its released code has some others.

DISCOUNT = 0.95  # γ, of the earlier turns' evidence
SHARE = 0.5  # λ, the part of the advantage that is scaled
BAND = 0.2  # b, the most by which that part is scaled up or down


def _beliefs(episode: Episode, prior: float) -> np.ndarray:
    """V [turns + 1]. V_0 is the prior, and V_k = σ(logit V_0 + c_k) with c_k = γ c_(k−1) + Σ_t (ℓ_T − ℓ_old)."""
    prior = np.clip(prior, 1e-4, 1 - 1e-4)
    evidence, values = 0.0, [prior]
    for turn in episode.turns:
        gain = np.sum(turn.teacher_logp - turn.old_logp, dtype=float) if turn.views else 0.0
        evidence = DISCOUNT * evidence + gain
        log_odds = np.log(prior / (1 - prior)) + evidence
        belief = (1 + np.tanh(log_odds / 2)) / 2  # This form of the sigmoid cannot overflow.
        values.append(np.clip(belief, 1e-6, 1 - 1e-6))
    return np.array(values)


def _agent_opsd_factors(group: Group, update: Update) -> ByTurn:
    """1 − λ + λ clip(1 + b sign(A) z, 1 − b, 1 + b), where z is V_k − V_(k−1), standardised within the episode."""
    success_rate = len(winners(group)) / max(sum(not episode.unscored for episode in group), 1)
    by_turn = {}
    for episode in group:
        changes = np.diff(_beliefs(episode, success_rate))
        standardised = (changes - changes.mean()) / (changes.std() + 1e-6)
        for turn, z in zip(episode.turns, standardised, strict=True):
            by_turn[turn] = 1 - SHARE + SHARE * np.clip(1 + BAND * np.sign(turn.advantage) * z, 1 - BAND, 1 + BAND)
    return by_turn


agent_opsd = scaled_advantages(_agent_opsd_factors)


# GRSD (arXiv 2607.28076), without its judge. The policy draws lessons from each episode of a group, and condenses them
# into a guide for the teacher. A turn gets more credit the more the guide moves the teacher towards the sign of its A.

# These are the published limits. A run whose own prompts or responses are shorter than the paper's gets lower ones.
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


def _grsd_views(groups: Sequence[Group], update: Update) -> Views:
    """Only a group with both a win and a loss gets a guide, so no lessons are written for the others."""
    scored = [[episode for episode in group if not episode.unscored] for group in groups]
    mixed = [group for group in scored if 0 < len(winners(group)) < len(group)]
    requests = {episode: _ask_for_lessons(episode, group) for group in mixed for episode in group}
    lessons = dict(zip(requests, _write(list(requests.values()), update), strict=True))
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


def _grsd_factors(group: Group, update: Update) -> ByTurn:
    """max(1 + 0.5 g, 0.1), where g = clip(u / mean |u|, ±0.2) and u = exp(sign(A) mean_t (ℓ_T − ℓ_old)) − 1."""
    turns = [turn for turn in turns_of(group) if turn.views]
    if not turns:
        return {}
    agreement = [np.sign(turn.advantage) * np.mean(turn.teacher_logp - turn.old_logp, dtype=float) for turn in turns]
    u = np.expm1(np.clip(agreement, -20, 20))
    g = np.clip(u / (np.abs(u).mean() + 1e-6), -0.2, 0.2)
    return dict(zip(turns, np.maximum(1 + 0.5 * g, 0.1), strict=True))


def _ask_for_lessons(episode: Episode, group: Group) -> str:
    turns = [
        f"Turn {number}\nYou saw: {turn.observation[:SEEN_CHARACTERS]}\nYou replied: {turn.response[:REPLY_CHARACTERS]}"
        for number, turn in enumerate(episode.turns[:TURNS], 1)
    ]
    return LESSONS.format(turns="\n\n".join(turns), task=episode.goal, outcome=_outcome(episode, group))


def _ask_for_guide(group: Group, lessons: dict[Episode, str]) -> str:
    texts = [f"From an attempt that {_outcome(episode, group)}:\n{lessons[episode].strip()}" for episode in group]
    return GUIDE.format(lessons="\n\n".join(texts), task=group[0].goal)


def _outcome(episode: Episode, group: Group) -> str:
    return "succeeded" if episode in winners(group) else "failed"


def _write(messages: list[str], update: Update) -> list[str]:
    rollout = update.config.rollout
    return update.generate(
        messages,
        max_prompt_tokens=min(MESSAGE_TOKENS, 4 * rollout.max_prompt_tokens),
        max_tokens=min(REPLY_TOKENS, rollout.max_response_tokens),
    )


grsd = scaled_advantages(_grsd_factors, views=_grsd_views)


# OCSD (arXiv 2608.04788) gives a token more credit the more the observations that followed its turn favour it. The
# teacher scores a turn once with those observations, and once with the same text round them but the observations
# withheld. The difference leaves out whatever the added text does merely by being there.

ABLATED = "ablated"  # The name of the view without observations. The one with them is the teacher's usual view.
PLACEHOLDER = "(withheld)"
LINKING_WORDS = ("to", "from", "in", "on", "in/on", "into", "with", "at")


def _least_sure_turns(episode: Episode) -> list[int]:
    """Returns the indices of a fifth of the turns that have an advantage and are not the last."""
    eligible = [index for index, turn in enumerate(episode.turns[:-1]) if abs(turn.advantage) > 1e-6]
    least_sure_first = sorted(eligible, key=lambda index: episode.turns[index].old_logp.mean())
    return least_sure_first[: math.ceil(len(eligible) / 5)]


def outline(action: str) -> str:
    """An action without its names or arguments: `take ... from ...`, `click[...]` or `<search>...</search>`."""
    if tag := re.match(r"\s*<(\w+)>", action):
        return f"<{tag[1]}>...</{tag[1]}>"
    if call := re.match(r"\s*(\w+)\s*[\[(]", action):
        return f"{call[1]}[...]"
    kept: list[str] = []
    for index, word in enumerate(action.split()):
        is_verb = index == 0 and word.isalpha()
        if is_verb or word in LINKING_WORDS:
            kept.append(word)
        elif kept[-1:] != ["..."]:
            kept.append("...")
    return " ".join(kept) or "(none)"


def _hindsight(following: Sequence[ScoredTurn], observations: Sequence[str]) -> Context:
    """What the teacher is told of the one or two turns that follow the scored one."""
    lines = [f"Result of this reply: {observations[0]}"]
    if len(following) == 2:
        lines += [f"Next action: {outline(following[0].action)}", f"Its result: {observations[1]}"]
    return Context(before_reply="\n".join(lines))


def _ocsd_views(groups: Sequence[Group], update: Update) -> Views:
    contexts = {}
    for episode in (episode for group in groups for episode in group):
        for index in _least_sure_turns(episode):
            following = episode.turns[index + 1 : index + 3]
            contexts[episode.turns[index]] = {
                TEACHER: _hindsight(following, [turn.observation for turn in following]),
                ABLATED: _hindsight(following, [PLACEHOLDER] * len(following)),
            }
    return contexts


def _ocsd_factors(group: Group, update: Update) -> ByTurn:
    """1 + 0.5 sign(A) tanh((ℓ_full − ℓ_ablated) / 2), for each token."""
    return {
        turn: 1 + 0.5 * np.sign(turn.advantage) * np.tanh((turn.teacher_logp - turn.views[ABLATED].logp) / 2)
        for turn in turns_of(group)
        if turn.views
    }


ocsd = scaled_advantages(_ocsd_factors, views=_ocsd_views)
