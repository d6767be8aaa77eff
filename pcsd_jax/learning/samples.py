"""Training samples: what they hold, how scored turns become them, and how they are dealt into mini-batches."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
from jax import ShapeDtypeStruct
from ml_collections import ConfigDict

from pcsd_jax.episodes import TEACHER, ScoredTurn
from pcsd_jax.learning.packing import Row
from pcsd_jax.objective.interface import Credit, Method
from pcsd_jax.rollout.tasks import shuffled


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
