"""Advantage estimators. Each takes one task's episodes, and gives every turn of each a number."""

import collections
from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.episodes import Episode

Advantage = Callable[[Sequence[Episode], ConfigDict], Sequence[np.ndarray]]


def episode_advantage(group: Sequence[Episode], config: ConfigDict) -> list[np.ndarray]:
    """(R − mean R) / (std R + 1e-6) over the episodes, the same for all of an episode's turns."""
    values = _standardise(np.array([episode.reward for episode in group]), ddof=0)
    return [np.full(len(episode.turns), value) for episode, value in zip(group, values, strict=True)]


def centred_advantage(group: Sequence[Episode], config: ConfigDict) -> list[np.ndarray]:
    """R − mean R, as in Dr. GRPO."""
    mean = np.mean([episode.reward for episode in group])
    return [np.full(len(episode.turns), episode.reward - mean) for episode in group]


def turn_advantage(group: Sequence[Episode], config: ConfigDict) -> list[np.ndarray]:
    """R, less a penalty for an invalid format, standardised over all of the group's turns."""
    return _by_episode(_standardise(_returns(group, config, discount=1), ddof=1), group)


def gigpo_advantage(group: Sequence[Episode], config: ConfigDict) -> list[np.ndarray]:
    """The turn advantage, plus the discounted return standardised among turns that saw the same thing."""
    scale = config.reward.gigpo_divides_by_std
    values = _standardise(_returns(group, config, discount=1), ddof=1, scale=scale)
    returns = _returns(group, config, config.reward.gigpo_discount)
    alike = collections.defaultdict(list)
    for row, turn in enumerate(turn for episode in group for turn in episode.turns):
        alike[turn.observation].append(row)
    for rows in alike.values():
        values[rows] += _standardise(returns[rows], ddof=1, scale=scale)
    return _by_episode(values, group)


def _returns(group: Sequence[Episode], config: ConfigDict, discount: float) -> np.ndarray:
    """[the group's turns]. The reward comes with an episode's last turn."""
    returns = []
    for episode in group:
        for index, turn in enumerate(episode.turns):
            turns_left = len(episode.turns) - 1 - index
            penalty = 0 if turn.valid_format else config.reward.format_penalty
            returns.append(episode.reward * discount**turns_left - penalty)
    return np.array(returns)


def _standardise(x: np.ndarray, ddof: int, scale: bool = True) -> np.ndarray:
    """`x` and the result are [values]."""
    if len(x) < 2:
        return np.zeros(len(x))
    return (x - x.mean()) / (x.std(ddof=ddof) + 1e-6 if scale else 1)


def _by_episode(values: np.ndarray, group: Sequence[Episode]) -> list[np.ndarray]:
    return np.split(values, np.cumsum([len(episode.turns) for episode in group])[:-1])


ADVANTAGES: dict[str, Advantage] = {
    "episode": episode_advantage,
    "dr_grpo": centred_advantage,
    "turn": turn_advantage,
    "gigpo": gigpo_advantage,
}
