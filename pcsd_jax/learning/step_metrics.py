"""What an update's steps report: metrics, and the gap and weight that each token had."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pcsd_jax.episodes import TokenReport
from pcsd_jax.learning.samples import Sample
from pcsd_jax.objective.interface import Method

TokenValues = Mapping[Sample, Mapping[str, np.ndarray]]  # The arrays are [response]; see `in_step.token_values`.


class StepResult(NamedTuple):
    values: TokenValues
    grad_norm: float  # Not finite if the step was skipped.


@dataclasses.dataclass(frozen=True)
class StepMetrics:
    metrics: dict[str, float]
    tokens: Mapping[Sample, TokenReport]  # A sample whose step was skipped is absent.


def summarise_steps(
    steps: Sequence[StepResult], method: Method, learning_rate: float, tokens: Mapping[str, int]
) -> StepMetrics:
    """Skipped steps are counted, and are left out of every mean. `tokens` is as in `Feeder.tokens`."""
    taken = [step for step in steps if math.isfinite(step.grad_norm)]
    values = {sample: by_name for step in taken for sample, by_name in step.values.items()}
    reports = {}
    for sample, by_name in values.items():
        has_teacher = np.any(sample.columns.get("has_teacher"))
        gap = by_name["gap"] if has_teacher else None
        weight = by_name.get("weight") if has_teacher or method.weighting_reads_tokens else None
        reports[sample] = TokenReport(sample.columns.get("advantage", np.zeros(1)), gap, weight)

    metrics = {"steps/taken": len(taken), "steps/skipped": len(steps) - len(taken), "learning_rate": learning_rate}
    metrics |= _sampler_mismatch(steps[0].values)
    metrics["hardware/padding"] = tokens["unused"] / tokens["computed"]
    metrics["hardware/computed_per_token"] = tokens["computed"] / tokens["real"]
    if taken:
        metrics["grad_norm"] = float(np.mean([step.grad_norm for step in taken]))
        metrics |= _token_means([by_name for step in taken for by_name in step.values.values()])
    if gaps := [x.gap for x in reports.values() if x.gap is not None]:
        metrics |= {f"distill/gap_{name}": value for name, value in gap_statistics(gaps).items()}
    if weights := [x.weight for x in reports.values() if x.weight is not None]:
        metrics["distill/weight_mean"] = _mean(weights)
        metrics["distill/gate_ratio"] = _mean([weight > 0.5 for weight in weights])
    return StepMetrics(metrics, reports)


def _token_means(responses: Sequence[Mapping[str, np.ndarray]]) -> dict[str, float]:
    """Only names with a slash are metrics. The losses are averaged as the step averages them; see `means.py`."""
    joined = {name: np.concatenate([x[name] for x in responses], dtype=float) for name in responses[0]}
    means = {name: values.mean() for name, values in joined.items() if "/" in name}
    for name in means:
        if name.startswith("loss/"):
            means[name] = (joined["factor"] * joined[name]).sum() / (joined["count"].sum() or 1)
    return {name: float(mean) for name, mean in means.items()}


def gap_statistics(gaps: Sequence[np.ndarray]) -> dict[str, float]:
    """The mean, standard deviation and lag-1 autocorrelation of responses' gaps, each [response].

    The autocorrelation is Pearson's, between each token's gap and the next one's in the same response. It is left out
    where it is undefined.
    """
    statistics = {"mean": _mean(gaps), "std": float(np.concatenate(gaps).std(dtype=float))}
    earlier, later = np.concatenate([gap[:-1] for gap in gaps]), np.concatenate([gap[1:] for gap in gaps])
    if len(earlier) and np.ptp(earlier) > 0 and np.ptp(later) > 0:
        statistics["autocorrelation"] = float(np.corrcoef(earlier, later)[0, 1])
    return statistics


def _sampler_mismatch(first_step: TokenValues) -> dict[str, float]:
    """Only in the first step are the weights still those that sampled."""
    if "sampler_logp" not in next(iter(first_step)).columns:
        return {}
    errors = np.abs(np.concatenate([x["logp"] - sample.columns["sampler_logp"] for sample, x in first_step.items()]))
    return {
        "policy/sampler_mismatch": float(errors.mean()),
        "policy/sampler_mismatch_p99": float(np.percentile(errors, 99)),
        "policy/sampler_mismatch_max": float(errors.max()),
    }


def _mean(arrays: Sequence[np.ndarray]) -> float:
    return float(np.concatenate(arrays).mean(dtype=float))
