"""The probe and the benchmarks import these from here until they are switched to tables.py."""

import numpy as np

from pcsd_jax.analysis.tables import Estimate, as_json, mean_interval  # noqa: F401
from pcsd_jax.runs.scores import success_interval


def success_estimate(wins: np.ndarray) -> Estimate:
    return Estimate(float(wins.mean()), *success_interval(wins))
