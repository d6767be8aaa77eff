"""An adapter for text environments with Gymnasium's `reset` and `step`, such as GEM's games."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pcsd_jax.envs.overlap import question_key
from pcsd_jax.envs.protocol import Observation, Task
from pcsd_jax.errors import UserError, gist
from pcsd_jax.user_code import import_object

FIRST_VALID_SEED = 1_000_000_000
MAX_SEEDS = 10_000_000
_MOST_DEALS = 100
_ROUNDING = 1e-6  # Partial rewards that add up to a win, such as nine times 1/9, can miss it by this much.

logger = logging.getLogger(__name__)


class GymEnvironment:
    """Plays the environments that `make(game, **make_options)` builds, or `make(**make_options)` without `games`.

    `make` is an import path, such as "gem:make". A task is a game and a seed. Each game has `train_seeds` tasks for
    training and `valid_seeds` for validation. An episode's score is the sum of its rewards, scaled so that `min_return`
    is 0 and `max_return` is 1. It is won if its `info` says so, or else if `max_return` is given and reached.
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
        max_return: float | None = None,
        replayable: bool = True,
        **make_options: Any,
    ) -> None:
        top = 1.0 if max_return is None else max_return
        if not min_return < top:
            raise UserError(f"env.min_return is {min_return} and env.max_return {top}. Make the first lower.")
        if not all(1 <= count <= MAX_SEEDS for count in (train_seeds, valid_seeds)):
            raise UserError(f"Make env.train_seeds and env.valid_seeds 1 or more, up to {MAX_SEEDS:,}.")
        self._make, self.replayable = make, replayable
        build = functools.partial(import_object(make), **make_options)
        names = [games] if isinstance(games, str) else games
        self._builders = {name: functools.partial(build, name) for name in names if name} or {"game": build}
        self._seeds = {"train": range(train_seeds), "valid": range(FIRST_VALID_SEED, FIRST_VALID_SEED + valid_seeds)}
        self._scale = min_return, top - min_return
        self._top_wins = max_return is not None
        self._held_out = functools.cache(self._held_out_openings)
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
        """A training task's `data` holds the openings that it must not start with."""
        if split not in self._seeds:
            raise UserError(f"There is no split {split!r}. Choose one of: {', '.join(self._seeds)}.")
        held_out = {name: self._held_out(name) for name in self._builders}  # This also marks the labels.
        return [
            Task(f"{name}/{seed}", name, data=held_out[name] if split == "train" else None)
            for name in self._builders
            for seed in self._seeds[split]
        ]

    def open(self, task: Task) -> "GymGame":
        name, _, seed = task.id.rpartition("/")
        if name not in self._builders or not seed.isdecimal():
            raise UserError(f"There is no task {task.id!r}. Use the env.games that the task came from.")
        return GymGame(self._builders[name], int(seed), task.data or (), *self._scale, self._top_wins)

    def _held_out_openings(self, name: str) -> frozenset[bytes]:
        """Returns how the game's validation tasks start, if that tells them apart. Two seeds may ask one question."""
        if not self.replayable:  # A seed then says nothing about what its game will ask.
            return frozenset()
        seeds = self._seeds["valid"]
        openings = frozenset(self._opening(name, seed) for seed in seeds)
        if len(openings) > max(1, len(seeds) / 2):
            return openings
        if len(openings) > 1:
            self.type_labels[name] += " (starts as in training)"
            logger.warning(
                "The %d validation tasks of %s start in only %d ways, so its puzzles seem to be hidden, and cannot be "
                "told from training's. If it has just so few questions, lower env.valid_seeds to hold some out.",
                len(seeds),
                name,
                len(openings),
            )
        return frozenset()

    def _opening(self, name: str, seed: int) -> bytes:
        try:
            with contextlib.closing(self.open(Task(f"{name}/{seed}", name))) as game:
                return _opening_key(game.reset())
        except UserError:
            raise
        except Exception as error:  # Someone else's code can raise anything.
            raise UserError(
                f"{self._make} cannot start {name!r} with seed {seed} ({type(error).__name__}: {gist(error)}). "
                "Check env.games and the options that the config passes on."
            ) from error


class GymGame:
    """Builds its environment anew at each reset, because many keep state that their own `reset` does not clear."""

    def __init__(
        self, build: Callable[[], Any], seed: int, held_out: Collection[bytes], zero: float, unit: float, top_wins: bool
    ) -> None:
        self._build, self._first_seed, self._held_out = build, seed, held_out
        self._zero, self._unit, self._top_wins = zero, unit, top_wins
        self._env: Any = None

    def reset(self) -> Observation:
        """A game that starts as a validation task does is dealt again, from a seed that no other task has."""
        if not self._held_out:
            return self._deal(self._first_seed)
        seed, dice = self._first_seed, random.Random(self._first_seed)
        for deal in range(_MOST_DEALS):
            if _opening_key(first := self._deal(seed)) not in self._held_out:
                return dataclasses.replace(first, metrics={"dealt_again": deal > 0})
            seed = dice.randrange(MAX_SEEDS, FIRST_VALID_SEED)
        raise UserError("Validation has nearly all of the game's questions. Lower env.valid_seeds.")

    def step(self, action: str) -> Observation:
        with self._generators.in_use():
            result = self._env.step(action)
        fields = ("observation", "reward", "terminated", "truncated", "info")
        text, reward, terminated, truncated, info = _checked(result, "step", fields)
        self._return += float(reward)
        done = any([_flag("terminated", terminated), _flag("truncated", truncated)])
        if not done and (suffix := info.get("suffix")):  # GEM puts the current board there.
            text = f"{text}\n{suffix}"
        score = (self._return - self._zero) / self._unit
        score = 1.0 if abs(score - 1) < _ROUNDING else score
        won = self._has_won(info, done, score)
        return Observation(self._goal, text, (), done=done, won=won, score=score, reward=float(reward) / self._unit)

    def close(self) -> None:
        if hasattr(self._env, "close"):  # GEM's environments have none.
            with self._generators.in_use():
                self._env.close()
        self._env = None

    def _deal(self, seed: int) -> Observation:
        """The first observation states the game's rules, so it becomes the goal, which every prompt shows."""
        self.close()
        self._generators, self._return = PrivateGenerators(seed), 0.0
        self._success: bool | None = None  # This is what `info` said last.
        with self._generators.in_use():
            self._env = self._build()
            result = self._env.reset(seed=seed)
        self._goal, info = _checked(result, "reset", ("observation", "info"))
        return Observation(self._goal, info.get("suffix") or "", (), won=self._has_won(info, False, 0.0))

    def _has_won(self, info: Mapping[str, Any], done: bool, score: float) -> bool | None:
        if key := next((key for key in ("is_success", "success") if info.get(key) is not None), None):
            self._success = _flag(f'info["{key}"]', info[key])
        if self._success is not None:
            return done and self._success
        return (done and score >= 1) if self._top_wins else None


class PrivateGenerators:
    """One game's own state for the global generators of `random` and `numpy.random`.

    GEM's `reset(seed)` seeds those generators, and its steps draw from them. An actor plays many games in turn, so
    without this each game would change what happens in the others.
    """

    def __init__(self, seed: int) -> None:
        self._python: Any = random.Random(seed).getstate()
        self._numpy: Any = np.random.RandomState(seed).get_state()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap_with_global()
        try:
            yield
        finally:
            self._swap_with_global()

    def _swap_with_global(self) -> None:
        global_python, global_numpy = random.getstate(), np.random.get_state()
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        self._python, self._numpy = global_python, global_numpy


def _checked(result: Any, method: str, fields: tuple[str, ...]) -> tuple[Any, ...]:
    has_fields = isinstance(result, tuple) and len(result) == len(fields)
    if not (has_fields and isinstance(result[0], str) and isinstance(result[-1], Mapping)):
        raise UserError(
            f"The environment's {method}() returned {result!r:.200}. Wrap it so that it returns "
            f"({', '.join(fields)}), with a string as the observation and a dict as the info."
        )
    return result


def _flag(name: str, value: Any) -> bool:
    """Truthiness would take "False" for true. Gymnasium's own environments give 0.0 and 1.0."""
    if value is not None and not (getattr(value, "ndim", 0) == 0 and value in (0, 1)):
        raise UserError(f"The environment gave {name} {value!r:.200} ({type(value).__name__}). Make it True or False.")
    return bool(value)


def _opening_key(first: Observation) -> bytes:
    """This is a hash and not the text, because all of a game's validation openings travel with each training task."""
    return hashlib.sha256(question_key(first.goal + first.text).encode(errors="replace")).digest()[:12]
