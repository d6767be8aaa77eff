"""Scores a run's saved turns again with its frozen teacher, which is given a worse context."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.analysis.gaps import Weigh, padded
from pcsd_jax.analysis.teacher_quality import (
    NO_CONTEXT,
    NO_SKILLS,
    OTHER_CONTEXT,
    OTHER_SKILLS,
    Changes,
    weight_changes,
)
from pcsd_jax.episodes import TEACHER, Context, Episode, Turn
from pcsd_jax.errors import UserError
from pcsd_jax.learning.scoring import Teacher
from pcsd_jax.objective.methods import placed_context
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.identity import located
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.programs import build_programs_for
from pcsd_jax.training.state import load_frozen

T = TypeVar("T")
Contexts = dict[Turn, Context]  # What the teacher reads for each turn.


class TurnInGroup(NamedTuple):
    """A saved turn that has gaps, with what a method may look at to make the teacher's context."""

    group: Sequence[Episode]
    episode: Episode
    turn: Any  # a SavedTurn


class Rescorer:
    """Loads the teacher once, for runs that are seeds of one setting."""

    def __init__(self, config: ConfigDict, runs: Sequence[Workdir], weigh: Weigh) -> None:
        self.experiment = experiment = set_up(located(runs[0], config), workdir=runs[0])
        now = experiment.fingerprints()
        for run in runs:
            for name, stored in run.read_json("config.json")["fingerprints"].items():
                if name in ("skills", "model", "teacher") and now[name] != stored:
                    raise UserError(f"The contents of the {name} have changed since {run.path} ran. Restore them.")
        frozen = load_frozen(experiment.plan, experiment.tensors, experiment.start)
        scorer = build_programs_for(experiment, frozen).teacher
        self.weigh, self.weights = weigh, experiment.load_teacher(frozen)
        self.teacher = Teacher(
            scorer, experiment.environments.chat, experiment.environments.skill_texts(), kept_prefixes=0
        )

    def changes(self, saved: Sequence[TurnInGroup]) -> Changes:
        gap, mask = padded([item.turn.gap for item in saved])
        if self.experiment.method.views:
            own, worse = saved_contexts(saved)
        else:
            own, worse = self._skill_contexts(saved)
        own_logp = self._teacher_logp(own)
        return {
            teacher: weight_changes(gap, self._teacher_logp(contexts) - own_logp, mask, self.weigh)
            for teacher, contexts in worse.items()
        }

    def _skill_contexts(self, saved: Sequence[TurnInGroup]) -> tuple[Contexts, dict[str, Contexts]]:
        """What the method's `context` makes of each task's own skills, and of worse ones."""
        experiment, context = self.experiment, self.experiment.method.context
        assert context  # The turns have gaps, so there was a teacher.

        def with_skills(skills: Callable[[Episode], str]) -> Contexts:
            texts = {turn: context(episode, group, skills(episode)) for group, episode, turn in saved}
            return {turn: placed_context(text, experiment.config) for turn, text in texts.items()}

        def own_skills(episode: Episode) -> str:
            return experiment.environments.skills_for(episode.task)

        def other_skills(episode: Episode) -> str:
            return _one_of(
                [text for text in experiment.environments.skill_texts() if text != own_skills(episode)], episode
            )

        worse = {NO_SKILLS: with_skills(lambda episode: "")}
        if len(experiment.environments.skill_texts()) > 1:
            worse[OTHER_SKILLS] = with_skills(other_skills)
        return with_skills(own_skills), worse

    def _teacher_logp(self, contexts: Contexts) -> np.ndarray:
        """[turns, longest response]"""
        views = self.teacher.score(self.weights, {turn: {TEACHER: context} for turn, context in contexts.items()})
        logp, _ = padded([views[turn][TEACHER].logp for turn in contexts])
        return logp


def saved_contexts(saved: Sequence[TurnInGroup]) -> tuple[Contexts, dict[str, Contexts]]:
    """What the teacher read in training, and worse. `views` cannot be called again, since it may have had state."""
    own = {item.turn: item.turn.contexts[TEACHER] for item in saved}
    worse = {NO_CONTEXT: dict.fromkeys(own, Context())}

    # Going backwards leaves each task with the context of its first turn.
    by_task = {item.episode.task.id: own[item.turn] for item in reversed(saved)}
    exchanged = {}
    for _, episode, turn in saved:
        others = [context for task, context in by_task.items() if task != episode.task.id and context != own[turn]]
        if not others:
            return own, worse
        exchanged[turn] = _one_of(others, episode)
    return own, worse | {OTHER_CONTEXT: exchanged}


def _one_of(choices: Sequence[T], episode: Episode) -> T:
    """An arbitrary choice that is the same in every analysis of the episode's task."""
    return choices[zlib.crc32(episode.task.id.encode()) % len(choices)]
