"""Training samples: what they hold, how scored turns become them, and how they are dealt into mini-batches."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax import ShapeDtypeStruct
from ml_collections import ConfigDict

from pcsd_jax.episodes import TEACHER, ScoredTurn, TokenReport
from pcsd_jax.learning.packing import Row
from pcsd_jax.objective.methods import Credit, Method
from pcsd_jax.rollout.task_source import shuffled


@dataclasses.dataclass(frozen=True, eq=False)
class Sample(Row):
    """What the step trains on. Each column is [response] or [1], and reaches the loss in `Tokens` under its name."""

    columns: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    teacher_hidden: np.ndarray | None = None  # [response, width] for a method with a `divergence`


# To give losses a new value for each token, add it here and as a field of `losses.Tokens`.
TOKEN_COLUMNS = {
    "sampler_logp": lambda turn: turn.sampler_logp,
    "old_logp": lambda turn: turn.old_logp,
    "ref_logp": lambda turn: turn.ref_logp,
    "teacher_logp": lambda turn: turn.teacher_logp if TEACHER in turn.views else np.zeros(len(turn.response_ids)),
}


def column_shapes(method: Method, config: ConfigDict) -> dict[str, ShapeDtypeStruct]:
    """The columns of a method's samples, padded. The step is compiled for them in advance."""
    max_response = config.rollout.max_response_tokens
    by_token = [name for name in TOKEN_COLUMNS if name != "ref_logp" or method.needs_reference(config)]
    by_token += [f"values/{name}" for name in method.value_names]
    return dict.fromkeys(by_token, ShapeDtypeStruct((max_response,), np.float32)) | {
        "advantage": ShapeDtypeStruct((max_response if method.credit else 1,), np.float32),
        "has_teacher": ShapeDtypeStruct((1,), bool),
    }


def sample_of(turn: ScoredTurn, credit: Credit) -> Sample:
    """`credit` is the result of `on_host.checked_credit`."""
    columns = {name: values for name, read in TOKEN_COLUMNS.items() if (values := read(turn)) is not None}
    columns |= {f"values/{name}": by_turn[turn] for name, by_turn in credit.values.items()}
    columns["advantage"] = np.atleast_1d(np.float32(credit.advantages.get(turn, turn.advantage)))  # type: ignore[arg-type]
    columns["has_teacher"] = np.array([TEACHER in turn.views])
    return Sample(
        turn.prompt_ids, turn.response_ids, columns, turn.views[TEACHER].hidden if TEACHER in turn.views else None
    )


def padded_columns(samples: Sequence[Sample], shapes: Mapping[str, ShapeDtypeStruct], rows: int) -> dict:
    """Each column as one array [rows, its padded length], with zeros in the padding."""
    arrays = {name: np.zeros((rows, *x.shape), x.dtype) for name, x in shapes.items()}
    for name, array in arrays.items():
        for row, sample in zip(array, samples, strict=False):
            row[: len(sample.columns[name])] = sample.columns[name]
    return arrays


def minibatches(rows: Sequence[Row], most: int, seed: tuple[int, ...]) -> list[np.ndarray]:
    """Row numbers, shuffled and split evenly. The result does not depend on the hardware.

    Rows that extend each other, as a chat's turns do, form a chain and stay together. Their common history is then
    computed once, and not again in each mini-batch.
    """
    breaks = [index for index in range(1, len(rows)) if not rows[index].extends(rows[index - 1])]
    chains = np.split(np.arange(len(rows)), breaks)
    order = np.concatenate([chains[index] for index in shuffled(len(chains), seed)])
    return np.array_split(order, math.ceil(len(rows) / most))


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
    """Skipped steps are counted, and are left out of every mean. `tokens` is as in `Collator.tokens`."""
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
