"""What the trainer asks of an environment."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from pcsd_jax.errors import UserError
from pcsd_jax.import_paths import import_object


@dataclasses.dataclass(frozen=True)
class Task:
    id: str  # unique, and the same on every machine
    type: str  # results are reported, and skills chosen, by type
    text: str = ""  # where it is known before play; searched for the skills' keywords


@dataclasses.dataclass(frozen=True)
class Observation:
    goal: str  # what the agent is asked to do
    text: str
    admissible: tuple[str, ...]  # the actions that the prompt lists
    accepted: bool = True  # whether the action that led here was admissible
    done: bool = False
    won: bool = False
    score: float = 0.0  # from 0 to 1, the episode's score if it ended here


class Game(Protocol):
    """One episode. The same actions give the same observations, so that it can be replayed."""

    def reset(self) -> Observation: ...

    def step(self, action: str) -> Observation:
        """Takes any text. Nonsense, the empty string included, changes nothing and never raises."""

    def close(self) -> None: ...


class Environment(Protocol):
    """Built once in the trainer and once in each actor. Many of its games are open at a time."""

    template: Path  # the default prompt template
    skills_dir: Path  # the default skill library
    validation_splits: tuple[str, ...]  # training validates on the first
    type_labels: Mapping[str, str]  # task type → its name in tables, in their order

    def tasks(self, split: str) -> Sequence[Task]:
        """The tasks of "train" or of a validation split, in an order that never changes."""

    def open(self, task: Task) -> Game: ...


MEMBERS = (*Environment.__annotations__, "tasks", "open")


def load_environment(name: str, options: Mapping[str, Any]) -> Environment:
    """Calls the class or function at the import path `name` with `options` as keywords."""
    factory = import_object(name)
    try:
        inspect.signature(factory).bind(**options)
    except TypeError as error:
        raise UserError(f"{name} does not fit the config's env fields: {error}. Make them agree.") from error
    environment = factory(**options)
    if missing := [member for member in MEMBERS if not hasattr(environment, member)]:
        raise UserError(f"The environment {name} has no `{missing[0]}`. Define it; see docs/environments.md.")
    return environment
