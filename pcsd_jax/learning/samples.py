"""What goes into the step and comes out of it: samples made of scored turns, their mini-batches, and the metrics."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from ml_collections import ConfigDict

from pcsd_jax.episodes import TEACHER, Episode, ScoredTurn, TokenReport, turns_of
from pcsd_jax.hardware.compiling import Program
from pcsd_jax.hardware.layout import Layout
from pcsd_jax.learning.packing import Row, Shape
from pcsd_jax.model.logprobs import LanguageModel, LastLayer, Variables
from pcsd_jax.objective.losses import base_loss, mean_terms
from pcsd_jax.objective.methods import Credit, Method
from pcsd_jax.rollout.task_source import shuffled


@dataclasses.dataclass(frozen=True, eq=False)
class Sample(Row):
    """What the step trains on. Each column is [response] or [1], and reaches the loss in `Tokens` under its name."""

    columns: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    teacher_hidden: np.ndarray | None = None  # [response, width] for a method with a `divergence`
    is_cut: bool = False  # whether the response reached the limit of tokens
    entropy: np.ndarray | None = None  # [response] the sampler's, which is logged if the step skips the row


# To give losses a new value for each token, add it here and as a field of `losses.Tokens`.
TOKEN_COLUMNS = {
    "sampler_logp": lambda turn: turn.sampler_logp,
    "old_logp": lambda turn: turn.old_logp,
    "ref_logp": lambda turn: turn.ref_logp,
    "teacher_logp": lambda turn: turn.teacher_logp if TEACHER in turn.views else np.zeros(len(turn.response_ids)),
}


def column_shapes(method: Method, config: ConfigDict) -> dict[str, ShapeDtypeStruct]:
    """Returns the padded shape of each column of a method's samples. The step is compiled for them in advance."""
    max_response = config.rollout.max_response_tokens
    by_token = [name for name in TOKEN_COLUMNS if name != "ref_logp" or method.needs_reference(config)]
    by_token += [f"values/{name}" for name in method.value_names]
    return dict.fromkeys(by_token, ShapeDtypeStruct((max_response,), np.float32)) | {
        "advantage": ShapeDtypeStruct((max_response if method.credit else 1,), np.float32),
        "has_teacher": ShapeDtypeStruct((1,), bool),
    }


def sample_of(turn: ScoredTurn, credit: Credit) -> Sample:
    """`credit` is the result of `methods.checked_credit`."""
    columns = {name: values for name, read in TOKEN_COLUMNS.items() if (values := read(turn)) is not None}
    columns |= {f"values/{name}": by_turn[turn] for name, by_turn in credit.values.items()}
    columns["advantage"] = np.atleast_1d(np.float32(credit.advantages.get(turn, turn.advantage)))  # type: ignore[arg-type]
    columns["has_teacher"] = np.array([TEACHER in turn.views])
    hidden = turn.views[TEACHER].hidden if TEACHER in turn.views else None
    return Sample(turn.prompt_ids, turn.response_ids, columns, hidden, turn.response_cut, turn.entropy)


def padded(rows: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Rows of any lengths as values and a mask, both [rows, longest]."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    values = np.zeros(mask.shape, np.float32)
    values[mask] = np.concatenate(rows)
    return values, mask


def padded_columns(samples: Sequence[Sample], shapes: Mapping[str, ShapeDtypeStruct], rows: int) -> dict:
    """Returns each column as one array [rows, its padded length], with zeros in the padding."""
    arrays = {name: np.zeros((rows, *x.shape), x.dtype) for name, x in shapes.items()}
    for name, array in arrays.items():
        for row, sample in zip(array, samples, strict=False):
            row[: len(sample.columns[name])] = sample.columns[name]
    return arrays


def minibatches(rows: Sequence[Row], most: int, seed: tuple[int, ...]) -> list[np.ndarray]:
    """Shuffles the rows' numbers, and splits them evenly into batches of up to `most`, whatever the hardware.

    Rows that extend each other, as a chat's turns do, form a chain and stay together. Their common history is then
    computed once, and not again in each mini-batch.
    """
    breaks = [index for index in range(1, len(rows)) if not rows[index].extends(rows[index - 1])]
    chains = np.split(np.arange(len(rows)), breaks)
    order = np.concatenate([chains[index] for index in shuffled(len(chains), seed)])
    return np.array_split(order, math.ceil(len(rows) / most))


class TeacherTargets:
    """Gives the step what a `divergence` needs of the teacher: its last hidden states and its output layer.

    The step computes the teacher's logits from those, a chunk at a time. `teacher` may be wider than the student.
    """

    def __init__(self, teacher: LanguageModel, layout: Layout, max_response: int) -> None:
        self._teacher, self._layout, self._max_response = teacher, layout, max_response
        self._copy = Program(jax.jit(lambda x: jnp.copy(x).astype(teacher.compute.dtype), out_shardings=layout.same))

    def head(self, weights: Variables) -> jax.Array:
        """Copies the output layer to each device, because the step overwrites the weights of a live teacher."""
        return self._copy(weights["params"]["embed_tokens" if self._teacher.spec.tied else "lm_head"]["weight"])

    def hidden(self, bins: Sequence[Any], shape: Shape) -> jax.Array:
        """Returns [devices, padded tokens, width]. A host gathers only the samples of its own devices."""
        by_device = [[x.teacher_hidden for x in samples if x.teacher_hidden is not None] for samples in bins]
        wanted = self.shapes(shape, max(sum(map(len, arrays)) for arrays in by_device)).hidden

        def on_device(index: Any) -> np.ndarray:
            arrays = by_device[index[0].start or 0]
            padding = np.zeros((wanted.shape[1] - sum(map(len, arrays)), wanted.shape[2]), wanted.dtype)
            return np.concatenate([*arrays, padding])[None]

        return jax.make_array_from_callback(wanted.shape, self._layout.each, on_device)

    def shapes(self, shape: Shape, response_tokens: int = 0) -> Any:
        """Returns the shapes of both. Rows that share responses can have more such tokens than a bin holds."""
        spec, compute, layout = self._teacher.spec, self._teacher.compute, self._layout
        tokens = min(shape.tokens, shape.rows * self._max_response)
        tokens += -tokens % compute.logit_chunk
        while tokens < response_tokens:
            tokens *= 2
        hidden = jax.ShapeDtypeStruct((len(layout.devices), tokens, spec.width), compute.dtype, sharding=layout.each)
        head = jax.ShapeDtypeStruct((spec.vocab, spec.width), compute.dtype, sharding=layout.same)
        return LastLayer(hidden, head)  # type: ignore[arg-type]


# For each sample, the arrays [response] of `step.token_values`. An idle sample has only those of `idle_values`.
TokenValues = Mapping[Sample, Mapping[str, np.ndarray]]


def idle_values(sample: Sample, method: Method, config: ConfigDict) -> dict[str, np.ndarray]:
    """A sample that `Method.skips_idle_rows` leaves out adds 0 to the loss, but its tokens count in the mean."""
    ones = np.ones(len(sample.response_ids), np.float32)
    factor, count = mean_terms(ones, method.mean, config)
    names = [*(f"loss/{name}" for name in base_loss.terms), "loss/total", "policy/clip_share"]
    entropy = {} if sample.entropy is None else {"policy/entropy": sample.entropy}
    return dict.fromkeys(names, 0 * ones) | {"factor": factor, "count": count} | entropy


class StepMetrics(NamedTuple):
    metrics: dict[str, float]
    tokens: Mapping[Sample, TokenReport]  # A sample is absent if no step trained on it.


def summarise_steps(
    steps: Sequence[tuple[TokenValues, float]],
    method: Method,
    config: ConfigDict,
    learning_rate: float,
    tokens: Mapping[str, int],
) -> StepMetrics:
    """Each step has its values and its gradient's norm. One whose norm is not finite is left out of every mean.

    `tokens` counts what the steps computed, as in `Collator.tokens`.
    """
    taken = [(values, norm) for values, norm in steps if math.isfinite(norm)]
    responses = [pair for values, _ in taken for pair in values.items()]
    reports = {}
    for sample, by_name in responses:
        has_teacher = np.any(sample.columns.get("has_teacher"))
        gap = by_name.get("gap") if has_teacher else None
        weight = by_name.get("weight") if has_teacher or method.weighting_reads_tokens else None
        reports[sample] = TokenReport(sample.columns.get("advantage", np.zeros(1)), gap, weight)

    metrics = {"steps/taken": len(taken), "steps/skipped": len(steps) - len(taken), "learning_rate": learning_rate}
    metrics["steps/counted_tokens"] = sum(int(np.count_nonzero(by_name["count"])) for _, by_name in responses)
    if tokens["computed"]:
        metrics["hardware/padding"] = tokens["unused"] / tokens["computed"]
        metrics["hardware/computed_per_token"] = tokens["computed"] / tokens["real"]
    if steps:
        metrics |= _sampler_mismatch(steps[0][0])
    if taken:
        metrics["grad_norm"] = float(np.mean([norm for _, norm in taken]))
        metrics |= _token_means([by_name for _, by_name in responses])
    if taken and method.skips_idle_rows(config):
        metrics["steps/idle_rows"] = float(np.mean(["logp" not in by_name for _, by_name in responses]))
    if gaps := [x.gap for x in reports.values() if x.gap is not None]:
        metrics |= {f"distill/gap_{name}": value for name, value in gap_statistics(gaps).items()}
    if weights := [x.weight for x in reports.values() if x.weight is not None]:
        metrics["distill/weight_mean"] = _mean(weights)
        metrics["distill/gate_ratio"] = _mean([weight > 0.5 for weight in weights])
    return StepMetrics(metrics, reports)


def why_no_gradient(episodes: Sequence[Episode], config: ConfigDict, counted_tokens: float) -> str:
    """Names the cause and the fix for an update without a gradient. `counted_tokens` is its steps/counted_tokens."""
    turns = turns_of(episodes)
    if config.loss.skip_cut_replies and all(turn.response_cut for turn in turns):
        cause = (
            "every reply was cut off, and loss.skip_cut_replies leaves those out. Raise rollout.max_response_tokens."
        )
    elif not counted_tokens:
        longest = max(len(turn.response_ids) for turn in turns)
        cause = (
            f"{config.method} counts none of the replies' tokens in its loss, and the longest reply has {longest}. "
            "sdft leaves out a reply's first 3 tokens, and sdpo every turn for which its teacher has nothing to read. "
            "Choose another method."
        )
    elif not any(turn.advantage for turn in turns):
        cause = (
            f"no group had differing rewards, so every advantage was 0, and no other term of {config.method}'s loss "
            "changes with the policy. Check the reward, or use a method that also learns from a teacher."
        )
    else:
        cause = (
            f"the loss of {config.method} does not change with the policy. Only tokens.logp, entropy, gap and "
            "divergence carry a gradient, so check that it reads one of them, with a coefficient that is not 0."
        )
    return f"There was no gradient: {cause}"


def _token_means(responses: Sequence[Mapping[str, np.ndarray]]) -> dict[str, float]:
    """Only names with a slash are metrics. The losses are averaged as the step averages them; see `mean_terms`."""
    names = sorted(set().union(*responses))
    joined = {name: np.concatenate([x[name] for x in responses if name in x], dtype=float) for name in names}
    means = {name: values.mean() for name, values in joined.items() if "/" in name}
    for name in means:
        if name.startswith("loss/"):
            means[name] = (joined["factor"] * joined[name]).sum() / (joined["count"].sum() or 1)
    return {name: float(mean) for name, mean in means.items()}


def gap_statistics(gaps: Sequence[np.ndarray]) -> dict[str, float]:
    """Returns the mean, standard deviation and lag-1 autocorrelation of responses' gaps, each [response].

    The autocorrelation is Pearson's, between each token's gap and the next one's in the same response. It is left out
    where it is undefined.
    """
    statistics = {"mean": _mean(gaps), "std": float(np.concatenate(gaps).std(dtype=float))}
    earlier, later = np.concatenate([gap[:-1] for gap in gaps]), np.concatenate([gap[1:] for gap in gaps])
    if len(earlier) and np.ptp(earlier) > 0 and np.ptp(later) > 0:
        statistics["autocorrelation"] = float(np.corrcoef(earlier, later)[0, 1])
    return statistics


def _sampler_mismatch(first_step: TokenValues) -> dict[str, float]:
    """Compares the step's log-probs with the sampler's. Only the first step still has the weights that sampled."""
    both = [(x, sample.columns) for sample, x in first_step.items() if "logp" in x and "sampler_logp" in sample.columns]
    if not both:
        return {}
    errors = np.abs(np.concatenate([x["logp"] - columns["sampler_logp"] for x, columns in both]))
    return {
        "policy/sampler_mismatch": float(errors.mean()),
        "policy/sampler_mismatch_p99": float(np.percentile(errors, 99)),
        "policy/sampler_mismatch_max": float(errors.max()),
    }


def _mean(arrays: Sequence[np.ndarray]) -> float:
    return float(np.concatenate(arrays).mean(dtype=float))
