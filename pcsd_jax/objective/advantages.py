"""Compares the episodes of a group. An advantage estimator gives each of their turns a number."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.episodes import Episode, Group, Turn, groups_of, turns_of
from pcsd_jax.errors import UserError

Advantage = Callable[[Group, ConfigDict], Sequence[np.ndarray]]  # It returns an array [turns] for each episode.


def with_advantages(episodes: Sequence[Episode], advantage: Advantage, config: ConfigDict) -> list[Episode]:
    """Sets `turn.advantage`. The estimator never sees an unscored episode, whose turns get 0."""
    by_turn: dict[Turn, float] = dict.fromkeys(turns_of(episodes), 0.0)
    for group in groups_of([episode for episode in episodes if not episode.unscored]):
        values, expected = advantage(group, config), [(len(episode.turns),) for episode in group]
        shapes = [np.shape(x) for x in values] if np.iterable(values) else repr(values)
        if shapes != expected:
            raise UserError(
                f"{config.advantage} must return, for each episode, one number per turn. For this group those are the "
                f"shapes {expected}, but it returned {shapes}."
            )
        by_turn.update(zip(turns_of(group), map(float, np.concatenate(list(values))), strict=True))
    return [x.map_turns(lambda turn: dataclasses.replace(turn, advantage=by_turn[turn])) for x in episodes]


def episode_advantage(group: Group, config: ConfigDict, scale: bool = True) -> list[np.ndarray]:
    """(R − mean R) / (std R + 1e-6) over the episodes, the same for all of an episode's turns."""
    values = _standardise(np.array([episode.reward for episode in group]), ddof=0, scale=scale)
    return [np.full(len(episode.turns), value) for episode, value in zip(group, values, strict=True)]


def centred_advantage(group: Group, config: ConfigDict) -> list[np.ndarray]:
    """R − mean R, as in Dr. GRPO."""
    return episode_advantage(group, config, scale=False)


def turn_advantage(group: Group, config: ConfigDict, scale: bool = True) -> list[np.ndarray]:
    """R, less a penalty for an invalid format, standardised over all of the group's turns."""
    rewards = np.array([episode.reward for episode in group for _ in episode.turns])
    return _by_episode(_standardise(rewards - _penalties(group, config), ddof=1, scale=scale), group)


def gigpo_advantage(group: Group, config: ConfigDict) -> list[np.ndarray]:
    """The turn advantage, plus the discounted return standardised among turns that saw the same thing."""
    scale, discount = config.reward.gigpo_divides_by_std, config.reward.gigpo_discount
    values = np.concatenate(turn_advantage(group, config, scale))
    returns = np.concatenate([_returns(episode, discount) for episode in group]) - _penalties(group, config)
    alike = collections.defaultdict(list)
    for row, turn in enumerate(turns_of(group)):
        alike[turn.observation].append(row)
    for rows in alike.values():
        values[rows] += _standardise(returns[rows], ddof=1, scale=scale)
    return _by_episode(values, group)


def _returns(episode: Episode, discount: float) -> list[float]:
    """G_k = Σ_j γ^j r_(k+j). The part of the episode's reward that no turn has as its own comes with the last."""
    rewards = np.array([turn.reward for turn in episode.turns], float)
    rewards[-1:] += episode.reward - rewards.sum()
    return [rewards[k:] @ discount ** np.arange(len(rewards) - k) for k in range(len(rewards))]


def _penalties(group: Group, config: ConfigDict) -> np.ndarray:
    return np.array([0 if turn.valid_format else config.reward.format_penalty for turn in turns_of(group)])


def _standardise(x: np.ndarray, ddof: int, scale: bool = True) -> np.ndarray:
    if len(set(x)) < 2:  # The mean of equal numbers may differ from them by rounding.
        return np.zeros(len(x))
    return (x - x.mean()) / (x.std(ddof=ddof) + 1e-6 if scale else 1)


def _by_episode(values: np.ndarray, group: Group) -> list[np.ndarray]:
    return np.split(values, np.cumsum([len(episode.turns) for episode in group])[:-1])


ADVANTAGES: dict[str, Advantage] = {
    "episode": episode_advantage,
    "dr_grpo": centred_advantage,
    "turn": turn_advantage,
    "gigpo": gigpo_advantage,
}
