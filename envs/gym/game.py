"""One episode of a Gymnasium-style environment, kept apart from the others in its process."""

import contextlib
import functools
import logging
import math
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from pcsd_jax.envs.protocol import Observation
from pcsd_jax.errors import UserError

_ROUNDING = 1e-6  # Partial rewards that add up to a win, such as nine times 1/9, can miss it by this much.

logger = logging.getLogger(__name__)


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
