"""The paper's two robustness analyses, as functions of gaps. `robustness.py` applies them to a run.

Spikes: how much do a few spikes in the gaps reorder the weights?
Teacher quality: do the weights fall when the teacher gets worse? For each turn, ΔQ is the change in the teacher's mean
log-prob, and ΔW is the change in the mean weight.
"""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from scipy import stats

from pcsd_jax.analysis.tables import Estimate, Table, cell, mean_interval
from pcsd_jax.learning.samples import gap_statistics
from pcsd_jax.objective.methods import persistent_gate, token_gate

WEIGHTINGS: dict[str, Callable] = {"PCSD": persistent_gate, "SDAR": token_gate}
DIFFERENCE = "PCSD minus SDAR"
SPIKE = 3.0  # what is added to a gap
SHARES = (0.01, 0.05, 0.1)  # of the tokens that get a spike
DRAWS = 100

# From gaps and their mask, both [turns, T], to each weighting's weights [turns, T], which are 0 in the padding.
Weigh = Callable[[np.ndarray, np.ndarray], dict[str, np.ndarray]]
Correlations = dict[str, np.ndarray]  # For each weighting, [shares, draws].
SpikeSummary = dict[str, dict[str, Estimate]]  # By weighting, and then by share, such as "5%".
Change = tuple[np.ndarray, np.ndarray]  # ΔQ and ΔW, both [turns]
Changes = dict[str, dict[str, Change]]  # By worse teacher, and then by weighting.
Fits = dict[str, dict[str, dict[str, Estimate]]]  # Likewise, and then by the name of a statistic.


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


def spike_correlations(gap: np.ndarray, mask: np.ndarray, weigh: Weigh, draws: int = DRAWS) -> Correlations:
    """Spearman's correlation of all tokens' weights before and after spikes. `gap` and `mask` are [turns, T]."""
    rng = np.random.default_rng(0)
    tokens = np.flatnonzero(mask)
    before = weigh(gap, mask)
    correlations = {name: np.zeros((len(SHARES), draws)) for name in before}
    for row, share in enumerate(SHARES):
        count = max(1, round(share * len(tokens)))
        for draw in range(draws):
            spiked = gap.copy()
            spiked.flat[rng.choice(tokens, count, replace=False)] += SPIKE
            for name, after in weigh(spiked, mask).items():
                correlations[name][row, draw] = spearman(before[name][mask], after[mask])
    return correlations


def summarise_spikes(runs: Sequence[Correlations]) -> SpikeSummary:
    """Each mean has an interval over the runs, or over the draws if there is only one run."""
    if len(runs) == 1:
        samples = dict(runs[0])
    else:
        samples = {name: np.stack([run[name].mean(axis=1) for run in runs], axis=1) for name in runs[0]}
    samples[DIFFERENCE] = samples["PCSD"] - samples["SDAR"]
    return {
        name: {f"{share:.0%}": mean_interval(row) for share, row in zip(SHARES, by_share, strict=True)}
        for name, by_share in samples.items()
    }


def spike_table(summary: SpikeSummary, source: str) -> Table:
    rows = [[name, *map(cell, by_share.values())] for name, by_share in summary.items()]
    caption = (
        f"Spearman correlation of the weights before and after adding {SPIKE} to that share of the gaps; "
        f"{DRAWS} draws for each run, the same for all weightings. {source}"
    )
    return Table("Spikes", caption, ["Weighting", *summary["PCSD"]], rows)


def weight_changes(gap: np.ndarray, shift: np.ndarray, mask: np.ndarray, weigh: Weigh) -> dict[str, Change]:
    """For each weighting, what follows when the teacher's log-probs move by `shift`. All arrays are [turns, T].

    The student's log-probs stay as they were, so each gap moves by the same amount.
    """

    def turn_means(values: np.ndarray) -> np.ndarray:
        return values.sum(axis=1, where=mask) / mask.sum(axis=1)

    before, after = weigh(gap, mask), weigh(gap + shift, mask)
    return {name: (turn_means(shift), turn_means(after[name] - before[name])) for name in before}


def summarise_changes(runs: Sequence[Changes]) -> Fits:
    """Fits each run by itself, and gives each statistic's mean with an interval over the runs."""
    summary: Fits = {}
    for teacher, by_weighting in runs[0].items():
        summary[teacher] = {}
        for weighting in by_weighting:
            fits = [_fit(*run[teacher][weighting]) for run in runs]
            summary[teacher][weighting] = {name: mean_interval([fit[name] for fit in fits]) for name in fits[0]}
    return summary


def teacher_table(fits: Fits, source: str) -> Table:
    rows, header = [], []
    for teacher, by_weighting in fits.items():
        for weighting, fit in by_weighting.items():
            header = ["Weighting and teacher", *fit]
            rows.append([f"{weighting}, {teacher}", *map(cell, fit.values())])
    caption = (
        "For each turn, ΔQ is the change in the teacher's mean log-prob and ΔW the change in the mean weight. "
        f"The correlation and the line are those of ΔW against ΔQ. {source}"
    )
    return Table("Teacher quality", caption, header, rows)


def _fit(quality: np.ndarray, weight: np.ndarray) -> dict[str, float]:
    slope, intercept = np.polyfit(quality, weight, 1) if np.ptp(quality) > 0 else (np.nan, np.nan)
    return {
        "mean ΔQ": quality.mean(),
        "mean ΔW": weight.mean(),
        "Spearman": spearman(quality, weight),
        "slope": slope,
        "intercept": intercept,
    }
