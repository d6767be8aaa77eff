"""Gaps as padded arrays: what they are like, and the weights that each weighting gives them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from scipy import stats

from pcsd_jax.learning.samples import gap_statistics
from pcsd_jax.objective.methods import persistent_gate, token_gate

WEIGHTINGS: dict[str, Callable] = {"PCSD": persistent_gate, "SDAR": token_gate}

# From gaps and their mask, both [turns, T], to each weighting's weights [turns, T], which are 0 in the padding.
Weigh = Callable[[np.ndarray, np.ndarray], dict[str, np.ndarray]]


def padded(rows: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Rows of any lengths as values and a mask, both [rows, longest]."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    values = np.zeros(mask.shape, np.float32)
    values[mask] = np.concatenate(rows)
    return values, mask


def weigher(config: ConfigDict, weightings: Mapping[str, Callable] = WEIGHTINGS) -> Weigh:
    """Applies all the weightings in one compiled call, with the config's parameters."""

    @jax.jit
    def all_weights(gap: jax.Array, mask: jax.Array) -> list[jax.Array]:
        # This is a list because JAX would sort a dictionary by its keys.
        return [jnp.where(mask, weighting(gap, mask, config), 0) for weighting in weightings.values()]

    def weigh(gap: np.ndarray, mask: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(weightings, jax.device_get(all_weights(gap, mask)), strict=True))

    return weigh


def describe_gaps(gap: np.ndarray, mask: np.ndarray) -> dict[str, float]:
    """The statistics that training logs, of gaps [turns, T], by their names in a table. An undefined one is NaN."""
    logged = gap_statistics([row[is_real] for row, is_real in zip(gap, mask, strict=True)])
    labels = {"mean": "mean", "std": "standard deviation", "autocorrelation": "lag-1 autocorrelation"}
    return {label: logged.get(name, np.nan) for name, label in labels.items()}


def spearman(x: np.ndarray, y: np.ndarray) -> float:
    """The rank correlation, which is NaN if either side is constant."""
    return float(stats.spearmanr(x, y).statistic) if len(x) > 1 and np.ptp(x) > 0 and np.ptp(y) > 0 else np.nan
