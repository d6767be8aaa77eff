"""An adapter for text environments with Gymnasium's `reset` and `step`, such as GEM's games."""

import contextlib
import functools
import logging
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pcsd_jax.envs.protocol import Observation, Task
from pcsd_jax.errors import UserError, gist
from pcsd_jax.user_code import import_object

FIRST_VALID_SEED = 1_000_000_000
MAX_SEEDS = 10_000_000
_OVERLAP_SECONDS = 20.0  # for all games together
_UNNAMED = "game"
_ROUNDING = 1e-6  # Partial rewards that add up to a win, such as nine times 1/9, can miss it by this much.

logger = logging.getLogger(__name__)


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

    def open(self, task: Task) -> "GymGame":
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


class GymGame:
    """Builds its environment anew at each reset, because many keep state that their own `reset` does not clear."""

    def __init__(self, build: Callable[[], Any], seed: int, min_return: float, max_return: float) -> None:
        self._build, self._seed = build, seed
        self._min_return, self._max_return = min_return, max_return
        self._env: Any = None

    def reset(self) -> Observation:
        """The first observation states the game's rules, so it becomes the goal, which every prompt shows."""
        self.close()
        self._generators = PrivateGenerators(self._seed)
        self._return = 0.0
        with self._generators.in_use():
            self._env = self._build()
            result = self._env.reset(seed=self._seed)
        self._goal, info = _checked(result, "reset", ("observation", "info"))
        return Observation(self._goal, self._suffix(info), ())

    def step(self, action: str) -> Observation:
        with self._generators.in_use():
            result = self._env.step(action)
        fields = ("observation", "reward", "terminated", "truncated", "info")
        text, reward, terminated, truncated, info = _checked(result, "step", fields)
        self._return += self._reward(reward)
        done = any([self._flag("terminated", terminated), self._flag("truncated", truncated)])
        score = self._score()
        if not done and (suffix := self._suffix(info)):
            text = f"{text}\n{suffix}"
        return Observation(self._goal, text, (), done=done, won=done and self._has_won(info, score), score=score)

    def close(self) -> None:
        if hasattr(self._env, "close"):  # GEM's environments have none.
            with self._generators.in_use():
                self._env.close()
        self._env = None

    def _reward(self, reward: Any) -> float:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(reward):
                return float(reward)
        raise self._wrong("the reward", reward, "a finite number")

    def _flag(self, name: str, value: Any) -> bool:
        """Truthiness would take "False" for true. Gymnasium's own environments give 0.0 and 1.0."""
        if value is not None and not (getattr(value, "ndim", 0) == 0 and value in (0, 1)):
            raise self._wrong(name, value, "True or False")
        return bool(value)

    def _has_won(self, info: Mapping[str, Any], score: float) -> bool:
        for key in ("is_success", "success"):
            if info.get(key) is not None:
                return self._flag(f'info["{key}"]', info[key])
        return score == 1

    def _suffix(self, info: Mapping[str, Any]) -> str:
        """GEM puts the current board, and its request for the next move, in `info`."""
        suffix = info.get("suffix")
        if not isinstance(suffix, str | None):
            raise self._wrong('info["suffix"]', suffix, "a string")
        return suffix or ""

    def _wrong(self, name: str, value: Any, wanted: str) -> UserError:
        shown = repr(value) if isinstance(value, str) else str(value)
        return UserError(
            f"The environment gave {name} {shown:.200} ({type(value).__name__}) with seed {self._seed}. "
            f"Make it {wanted}."
        )

    def _score(self) -> float:
        share = (self._return - self._min_return) / (self._max_return - self._min_return)
        if share > 1 + _ROUNDING:
            _warn_once_of_larger_returns(self._max_return)
        return 1.0 if share > 1 - _ROUNDING else max(share, 0.0)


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


@functools.cache
def _warn_once_of_larger_returns(max_return: float) -> None:
    logger.warning(
        "An episode's rewards add up to more than env.max_return, which is %g, so its score is cut to 1. "
        "Set env.max_return to the return of a perfect episode.",
        max_return,
    )


def warn_of_overlap(name: str, opening: Callable[[int], int], train: range, valid: range, seconds: float) -> None:
    """`opening` gives a hash of the text with which a seed's game starts. A slow game is compared only in part."""
    start = time.monotonic()
    validated = [opening(seed) for seed in _until(valid, start + seconds / 4)]
    only_validated, trained = set(validated), 0
    for seed in _until(train, start + seconds):
        only_validated.discard(opening(seed))
        trained += 1
        if not only_validated:
            break
    shared = sum(text not in only_validated for text in validated)
    if len(validated) < len(valid) or (only_validated and trained < len(train)):
        message = "%s is slow to start, so only %d of its validation tasks were compared with %d training tasks."
        logger.info(message, name, len(validated), trained)
    if len(validated) > 1 and len(set(validated)) == 1:
        logger.info("All validation tasks of %s start with one text, so they cannot be told from training's.", name)
    elif shared:
        logger.warning(
            "%d of %d validation tasks (%.0f%%) of %s start with the same text as a training task. Unless the game "
            "hides part of its puzzle, validation will reward memorising. Give the game more questions, or lower "
            "env.train_seeds.",
            shared,
            len(validated),
            100 * shared / len(validated),
            name,
        )


def _until(seeds: range, deadline: float) -> Iterator[int]:
    for seed in seeds:
        yield seed
        if time.monotonic() > deadline:
            return
