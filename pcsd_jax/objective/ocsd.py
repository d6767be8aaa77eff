"""OCSD (arXiv 2608.04788): a token gets more credit the more the observations that followed its turn favour it.

The teacher scores a turn twice: once shown what happened next, and once shown the same text with the observations
withheld. The difference leaves out whatever the added text does merely by being there.
"""

import math
import re
from collections.abc import Sequence

import numpy as np

from pcsd_jax.episodes import TEACHER, Context, Episode, Group, ScoredTurn, turns_of
from pcsd_jax.objective.methods import Factors, Update, Views, scaled_advantages

ABLATED = "ablated"  # The name of the view without observations. The one with them is the teacher's usual view.
PLACEHOLDER = "(withheld)"
LINKING_WORDS = ("to", "from", "in", "on", "in/on", "into", "with", "at")


def selected(episode: Episode) -> list[int]:
    """The indices of the fifth of the eligible turns that the policy was least sure of."""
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


def hindsight(following: Sequence[ScoredTurn], observations: Sequence[str]) -> Context:
    """What the teacher is told of the one or two turns that follow the scored one."""
    lines = [f"Result of this reply: {observations[0]}"]
    if len(following) == 2:
        lines += [f"Next action: {outline(following[0].action)}", f"Its result: {observations[1]}"]
    return Context(before_reply="\n".join(lines))


def views(groups: Sequence[Group], update: Update) -> Views:
    contexts = {}
    for episode in (episode for group in groups for episode in group):
        for index in selected(episode):
            following = episode.turns[index + 1 : index + 3]
            contexts[episode.turns[index]] = {
                TEACHER: hindsight(following, [turn.observation for turn in following]),
                ABLATED: hindsight(following, [PLACEHOLDER] * len(following)),
            }
    return contexts


def factors(group: Group, update: Update) -> Factors:
    """1 + 0.5 sign(A) tanh((ℓ_full − ℓ_ablated) / 2), for each token."""
    return {
        turn: 1 + 0.5 * np.sign(turn.advantage) * np.tanh((turn.teacher_logp - turn.views[ABLATED].logp) / 2)
        for turn in turns_of(group)
        if turn.views
    }


method = scaled_advantages(factors, views=views)
