"""An advantage: each episode's reward minus the mean of the others in its group (leave one out)."""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.episodes import Episode


def leave_one_out(group: Sequence[Episode], config: ConfigDict) -> list[np.ndarray]:
    rewards = np.array([episode.reward for episode in group]) / config.reward.win
    others = (rewards.sum() - rewards) / (len(group) - 1) if len(group) > 1 else rewards
    return [np.full(len(episode.turns), value) for episode, value in zip(group, rewards - others, strict=True)]
