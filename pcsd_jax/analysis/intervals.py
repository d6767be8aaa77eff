"""Means with their 95% confidence intervals or their standard deviations."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from pcsd_jax.runs.scores import success_interval


class Estimate(NamedTuple):
    mean: float
    low: float | None = None
    high: float | None = None


def success_estimate(wins: np.ndarray) -> Estimate:
    """The success rate of `wins` [tasks, repeats], with Wilson's interval."""
    return Estimate(float(wins.mean()), *success_interval(wins))


def mean_interval(samples: ArrayLike) -> Estimate:
    """The mean of independent samples, with Student's t interval. One sample has none."""
    count = np.size(samples)
    return mean_and_sd(samples, times=stats.t.ppf(0.975, count - 1) / np.sqrt(count))


def mean_and_sd(samples: ArrayLike, times: float = 1) -> Estimate:
    """The mean, and `times` sample standard deviations (with n − 1) to either side of it. One sample has none."""
    samples = np.asarray(samples, float)
    mean = float(samples.mean())
    if len(samples) < 2:
        return Estimate(mean)
    deviation = float(times * samples.std(ddof=1))
    return Estimate(mean, mean - deviation, mean + deviation)


def as_json(value: Estimate | Mapping[str, Any]) -> dict[str, Any]:
    """An estimate, or nested dictionaries of them. What is undefined, like a constant's correlation, becomes null."""
    if isinstance(value, Estimate):
        return {name: None if x is None or np.isnan(x) else x for name, x in value._asdict().items()}
    return {name: as_json(inner) for name, inner in value.items()}


# How a report shows the spread over seeds, by the value of its --spread flag.
SPREADS = {"interval": mean_interval, "sd": mean_and_sd}
