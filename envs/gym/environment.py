"""Gymnasium-style environments as the trainer sees them. A task is a game and a seed."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pcsd_jax.envs.gym.game import GymGame
from pcsd_jax.envs.gym.overlap import warn_of_overlap
from pcsd_jax.envs.protocol import Task
from pcsd_jax.errors import UserError, gist
from pcsd_jax.user_code import import_object

FIRST_VALID_SEED = 1_000_000_000
MAX_SEEDS = 10_000_000
_OVERLAP_SECONDS = 20.0  # for all games together
_UNNAMED = "game"


class GymEnvironment:
    """Plays the environments that `make(game, **make_options)` builds, or `make(**make_options)` without `games`.

    `make` is an import path, such as "gem:make". Each game has `train_seeds` tasks for training and `valid_seeds`
    for validation. An episode's score is the sum of its rewards, scaled from `min_return` and `max_return` to 0 and 1.
    """

    template = Path(__file__).with_name("prompt.txt")
    skills_dir = Path(__file__).with_name("skills")
    validation_splits: tuple[str, ...] = ("valid",)
    # Each game has its own rules for an action that it cannot read. GEM's games end.
    forgives_nonsense = False
    thread_safe = False  # Each game swaps its own random state into the global generators.

    def __init__(
        self,
        make: str,
        games: str | Sequence[str] = (),
        train_seeds: int = 10_000,
        valid_seeds: int = 256,
        min_return: float = 0.0,
        max_return: float = 1.0,
        replayable: bool = True,
        **make_options: Any,
    ) -> None:
        if not min_return < max_return:
            raise UserError(f"env.min_return is {min_return} and env.max_return {max_return}. Make the first lower.")
        if not all(1 <= count <= MAX_SEEDS for count in (train_seeds, valid_seeds)):
            raise UserError(
                f"env.train_seeds and env.valid_seeds count tasks. Make both 1 or more, up to {MAX_SEEDS:,}."
            )
        self._make = make
        factory = import_object(make)
        names = [games] if isinstance(games, str) else games
        self._builders = {name: functools.partial(factory, name, **make_options) for name in names if name}
        if not self._builders:
            self._builders[_UNNAMED] = functools.partial(factory, **make_options)
        self._seeds = {"train": range(train_seeds), "valid": range(FIRST_VALID_SEED, FIRST_VALID_SEED + valid_seeds)}
        self._returns = (min_return, max_return)
        self.replayable = replayable
        # GEM's names start with a category, as in "game:Sudoku-v0-easy", which tables can do without.
        short_names = {name: name.rpartition(":")[2] for name in self._builders}
        are_distinct = len(set(short_names.values())) == len(short_names)
        self.type_labels = short_names if are_distinct else {name: name for name in self._builders}
        for name in self._builders:
            self._opening(name, 0)  # A wrong name or option shows here.

    @staticmethod
    def parse(reply: str) -> tuple[str, bool]:
        """These games find the action in a reply themselves, so they get all of it."""
        return reply, bool(reply.strip())

    def tasks(self, split: str) -> Sequence[Task]:
        if split not in self._seeds:
            raise UserError(f"There is no split {split!r}. Choose one of: {', '.join(self._seeds)}.")
        return [Task(f"{name}/{seed}", name) for name in self._builders for seed in self._seeds[split]]

    def check_splits(self, splits: Sequence[str]) -> None:
        # A game that is not replayable may be a service, for which thousands of resets are not free.
        if self.replayable and {"train", "valid"} <= set(splits):
            for name in self._builders:
                opening, seconds = functools.partial(self._opening, name), _OVERLAP_SECONDS / len(self._builders)
                warn_of_overlap(name, opening, self._seeds["train"], self._seeds["valid"], seconds)

    def open(self, task: Task) -> GymGame:
        name, _, seed = task.id.rpartition("/")
        if name not in self._builders or not seed.isdecimal():
            raise UserError(f"There is no task {task.id!r}. Use the env.games that the task came from.")
        return GymGame(self._builders[name], int(seed), *self._returns)

    def _opening(self, name: str, seed: int) -> int:
        """A hash of the text with which the game starts."""
        try:
            with contextlib.closing(self.open(Task(f"{name}/{seed}", name))) as game:
                return hash(game.reset())
        except UserError:
            raise
        except Exception as error:  # Someone else's code can raise anything.
            raise UserError(
                f"{self._make} cannot start {name!r} with seed {seed} ({type(error).__name__}: {gist(error)}). "
                "Check env.games and the options that the config passes on."
            ) from error
