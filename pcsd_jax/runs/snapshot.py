"""Everything that training carries from one update to the next, and how a checkpoint stores it."""

import dataclasses
import functools
from typing import Any, Self

import jax
import optax

from pcsd_jax.learning.step import State
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.runs.checkpoints import Checkpoint


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The run after `update` updates."""

    update: int
    state: State
    average: Variables | None  # The moving average of `state.trained`, for teacher=ema.
    method_state: str | None  # The method's host state, as JSON.
    metrics: dict[str, float]  # Of that update. A checkpoint has them, so that a resume can log them if need be.
    task_state: str | None = None  # The task source's state, as JSON. It is "" before the first update.

    def trees(self) -> dict[str, Any]:
        state = self.state
        trees = {"weights": state.trained, "optimizer": {"state": state.optimizer, "skipped": state.skipped_in_a_row}}
        if self.average is not None:
            trees["teacher"] = self.average
        if state.learned is not None:
            trees["method"] = {"params": state.learned, "optimizer": state.learned_optimizer}
        return trees

    def records(self) -> dict[str, Any]:
        records: dict[str, Any] = {"metrics_row": self.metrics}
        if self.method_state is not None:
            records["method_state"] = {"json": self.method_state}
        if self.task_state is not None:
            records["task_state"] = {"json": self.task_state}
        return records

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        trees, records = checkpoint.trees, checkpoint.records
        optimizer, method = trees["optimizer"], trees.get("method", {})
        state = State(
            trees["weights"], optimizer["state"], optimizer["skipped"], method.get("params"), method.get("optimizer")
        )
        method_state, task_state = (records.get(name, {}).get("json") for name in ("method_state", "task_state"))
        return cls(checkpoint.update, state, trees.get("teacher"), method_state, records["metrics_row"], task_state)

    def is_overwritten(self) -> bool:
        """Whether the next update's steps have begun to reuse this one's memory."""
        return any(array.is_deleted() for array in jax.tree.leaves(self.trees()))


@functools.partial(jax.jit, static_argnums=2, donate_argnums=0)
def moved_average(average: Variables, trained: Variables, decay: float) -> Variables:
    """decay × average + (1 − decay) × trained"""
    return optax.incremental_update(trained, average, 1 - decay)
