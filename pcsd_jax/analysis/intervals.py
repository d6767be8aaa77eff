"""95% confidence intervals."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


class Estimate(NamedTuple):
    mean: float
    low: float | None = None
    high: float | None = None


def success_interval(wins: np.ndarray) -> tuple[float, float]:
    """Wilson's interval for wins [tasks, repeats].

    Repeats of a task tend to agree, so they count only for what they add: the sample size is the one that
    the spread between tasks implies, from the number of tasks up to the number of episodes.
    """
    rate, spread, z = wins.mean(), wins.mean(axis=1).var(), stats.norm.ppf(0.975)
    tasks = len(wins)
    size = np.clip(tasks * rate * (1 - rate) / spread, tasks, wins.size) if spread > 0 else tasks
    centre = (rate + z**2 / (2 * size)) / (1 + z**2 / size)
    half = z * np.sqrt(rate * (1 - rate) / size + z**2 / (4 * size**2)) / (1 + z**2 / size)
    return max(0.0, float(centre - half)), min(1.0, float(centre + half))


def mean_interval(samples: ArrayLike) -> Estimate:
    """The mean of independent samples with Student's t interval. One sample has none."""
    samples = np.asarray(samples, float)
    mean = float(samples.mean())
    if len(samples) < 2:
        return Estimate(mean)
    half = float(stats.t.ppf(0.975, len(samples) - 1) * samples.std(ddof=1) / np.sqrt(len(samples)))
    return Estimate(mean, mean - half, mean + half)
