"""A user's own choice of the training tasks, such as a curriculum."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import Group
from pcsd_jax.errors import UserError
from pcsd_jax.hardware import hosts
from pcsd_jax.import_paths import import_object
from pcsd_jax.rollout.tasks import TASK_SOURCE


class TaskSource(Protocol):
    """A class that `rollout.task_source` names. It is built as `Source(tasks, config)`, with the training tasks."""

    state: Any  # All that it remembers, as dictionaries, lists, strings and numbers. Checkpoints hold it.

    def choose(self, count: int, rng: np.random.Generator) -> Sequence[Task]:
        """The tasks to play next, which may be newly made."""

    def observe(self, groups: Sequence[Group]) -> Mapping[str, float] | None:
        """Is given the episodes of each task that it has just chosen. What it returns is logged as tasks/NAME."""


class CheckedSource:
    """Runs a TaskSource on every host. All follow the first host, so they agree even if the user's code does not."""

    def __init__(self, config: ConfigDict, tasks: Sequence[Task]) -> None:
        self._name, self._seed = config.rollout.task_source, config.seed
        kind = import_object(self._name)
        if not (isinstance(kind, type) and hasattr(kind, "choose") and hasattr(kind, "observe")):
            raise UserError(f"{self._name} is not a class with `choose` and `observe`. See docs/datasets.md.")
        self._source: TaskSource = kind(tasks, config)
        self._initial_state = self._encoded_state()

    def restore(self, state: str) -> None:
        """The state passes through JSON before every update, so that a resume changes nothing. "" is the first."""
        self._source.state = json.loads(state or self._initial_state)

    def saved_state(self) -> str:
        return hosts.exchange(self._encoded_state())[0]

    def choose(self, count: int, update: int, refill_round: int) -> Sequence[Task]:
        tasks = self._source.choose(count, np.random.default_rng((TASK_SOURCE, self._seed, update, refill_round)))
        is_list = isinstance(tasks, Sequence | np.ndarray)
        if not (is_list and len(tasks) == count and all(isinstance(task, Task) for task in tasks)):
            raise UserError(f"{self._name} chose {tasks!r:.200}. Make `choose` return a list of {count} Tasks.")
        return hosts.exchange(list(tasks))[0]

    def observe(self, groups: Sequence[Group]) -> dict[str, float]:
        metrics = self._source.observe(groups) or {}
        try:
            return {f"tasks/{name}": float(value) for name, value in metrics.items()}
        except (AttributeError, TypeError, ValueError) as error:
            raise UserError(
                f"{self._name} returned {metrics!r:.200} from `observe`. Return None, or a dictionary of numbers to "
                "log, and keep what it must remember in `self.state`."
            ) from error

    def _encoded_state(self) -> str:
        try:
            _check_keys(self._source.state)
            return json.dumps(self._source.state, default=lambda array: array.tolist())
        except (AttributeError, TypeError, ValueError) as error:
            raise UserError(
                f"The state of {self._name} cannot be saved: {error}. Give it a `state` of dictionaries, lists, "
                "strings and numbers, with strings as keys."
            ) from error


def _check_keys(state: Any) -> None:
    """JSON makes a string of any key, so the source would silently miss what it had stored under a number."""
    if isinstance(state, dict):
        if others := [key for key in state if not isinstance(key, str)]:
            raise TypeError(f"the key {others[0]!r} would come back as text")
        state = list(state.values())
    if isinstance(state, list | tuple):
        for part in state:
            _check_keys(part)
