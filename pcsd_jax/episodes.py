"""The values that flow through an update. All are frozen: each stage returns new ones.

    play → Episode of Turns → score → Episode of ScoredTurns → credit → Samples → step → TokenReports

Turns and episodes compare by identity, so they can be the keys of a dictionary.
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from pcsd_jax.envs.protocol import Task

TEACHER = "teacher"  # The name of the view that the loss reads as `tokens.teacher_logp`.


@dataclasses.dataclass(frozen=True, eq=False)
class Turn:
    """One prompt and its response."""

    observation: str
    prompt_ids: np.ndarray  # [prompt]
    response_ids: np.ndarray  # [response] as sampled, and never tokenised again
    sampler_logp: np.ndarray  # [response]
    response: str
    action: str
    valid_format: bool
    admissible: bool = False  # whether the environment accepted the action
    prompt_cut: bool = False
    response_cut: bool = False
    advantage: float = 0.0  # from the run's advantage estimator; 0 until the episode is scored
    # These two are set only in a turn that is read from a log. During an update they are in its TokenReport.
    gap: np.ndarray | None = None  # [response]
    weight: np.ndarray | None = None  # [response]
    entropy: np.ndarray | None = None  # [response] of the distribution that each token was sampled from
    reward: float = 0.0  # what the environment gave for this turn's action; the episode's reward includes it
    privileged: str | None = None  # what an agent's call gave the teacher in place of the task's text; "" is no teacher

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.response_ids)


@dataclasses.dataclass(frozen=True)
class Context:
    """Text that a teacher reads and the student does not, by where it goes in the student's prompt."""

    before_template: str = ""  # Before everything else. It is read once for all the turns that share it.
    in_message: str = ""  # At the start of the last user message.
    before_reply: str = ""  # Just before the marker that opens the reply.
    # (role, text) pairs before the last user message, in which "user" and "assistant" take turns.
    earlier_turns: Sequence[tuple[str, str]] = ()
    prompt: str = ""  # A user message in place of all the student's messages. The system prompt stays.
    earlier_reply: str = ""  # The last user message was sent before, got this reply, and is now sent again.

    @property
    def is_empty(self) -> bool:
        return not any(part.strip() if isinstance(part, str) else part for part in vars(self).values())


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A teacher's scores of one response, given one context."""

    context: Context
    logp: np.ndarray  # [response]
    entropy: np.ndarray  # [response]
    hidden: np.ndarray | None = None  # [response, width] the last layer's, for a method with a `divergence`


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ScoredTurn(Turn):
    old_logp: np.ndarray  # [response] under the policy that played
    ref_logp: Any  # [response] under the initial model; None if the run needs no KL reference
    views: Mapping[str, View] = dataclasses.field(default_factory=dict)  # empty if no teacher scored this turn

    @classmethod
    def of(cls, turn: Turn, **scores: Any) -> Self:
        return cls(**vars(turn) | scores)

    @property
    def teacher_logp(self) -> np.ndarray:
        return self.views[TEACHER].logp


@dataclasses.dataclass(frozen=True, eq=False)
class Episode:
    task: Task
    group: int  # The episodes that play one draw of a task form a group.
    goal: str = ""
    turns: Sequence[Any] = ()  # Turns in order, which are ScoredTurns once the episode is scored.
    last_observation: str = ""
    won: bool | None = False  # None if the environment has a score but no notion of success
    score: float = 0.0
    reward: float = 0.0
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)  # the game's named numbers
    # An episode that no reward could score is trained on with advantage 0, and stays out of its group's baseline.
    unscored: bool = False
    failure: str = ""  # Why the episode could not be played. It is then not trained on, and is lost in validation.

    def map_turns(self, change: Callable[[Any], Turn]) -> Self:
        """Returns the same episode with `change(turn)` in place of each turn."""
        return dataclasses.replace(self, turns=tuple(map(change, self.turns)))


@dataclasses.dataclass(frozen=True, eq=False)
class TokenReport:
    """What the step that trained on a turn used for each of its tokens."""

    advantage: np.ndarray  # [1] or [response], as in the Sample
    gap: np.ndarray | None  # [response] the teacher's log-prob minus the student's; None without a teacher
    weight: np.ndarray | None  # [response] None if the method does not weight this turn


Group = Sequence[Episode]


def groups_of(episodes: Sequence[Episode]) -> list[list[Episode]]:
    groups = collections.defaultdict(list)
    for episode in episodes:
        groups[episode.group].append(episode)
    return list(groups.values())


def turns_of(episodes: Sequence[Episode]) -> list[Any]:
    return [turn for episode in episodes for turn in episode.turns]


def has_success(episodes: Sequence[Episode]) -> bool:
    """Whether some episodes have a score, and each of them also says if it was won."""
    return {episode.won is None for episode in episodes if not episode.unscored} == {False}


def summarise(episodes: Sequence[Episode], type_labels: Mapping[str, str]) -> dict[str, float]:
    """Returns the means over episodes and over turns. A mean of nothing is left out.

    A failed episode counts as lost. An unscored one is not a success, and is left out of the score and the reward.
    """
    turns, scored = turns_of(episodes), [episode for episode in episodes if not episode.unscored]
    values: dict[str, list] = {
        "success": [bool(episode.won) for episode in episodes] if has_success(episodes) else [],
        "score": [episode.score for episode in scored],
        "reward": [episode.reward for episode in scored],
        "unscored": [episode.unscored for episode in episodes],
        "turns": [len(episode.turns) for episode in episodes if not episode.failure],
        "prompt_tokens": [len(turn.prompt_ids) for turn in turns],
        "response_tokens": [len(turn.response_ids) for turn in turns],
    }
    for flag in ("valid_format", "admissible", "prompt_cut", "response_cut"):
        values[flag] = [getattr(turn, flag) for turn in turns]
    for episode in episodes:
        label = type_labels.get(episode.task.type, episode.task.type)
        if values["success"]:
            values.setdefault(f"success/{label}", []).append(bool(episode.won))
        elif not episode.unscored:
            values.setdefault(f"score/{label}", []).append(episode.score)
        for name, value in episode.metrics.items():
            values.setdefault(f"env/{name}", []).append(value)
    means = {name: float(np.mean(samples)) for name, samples in values.items() if samples}
    return means | {"failed": sum(bool(episode.failure) for episode in episodes)}
