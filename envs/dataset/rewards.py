"""Calls reward functions as TRL's GRPOTrainer does, for one completion at a time."""

import asyncio
import copy
import functools
import inspect
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from pcsd_jax.errors import UserError
from pcsd_jax.user_code import import_object, split_paths

# What every function is offered besides the columns.
ARGUMENTS = ("prompts", "completions", "completion_ids", "log_metric", "log_extra")


class Reward:
    def __init__(self, path: str) -> None:
        self.path, self.name = path, path.rpartition(":")[2]
        self._function = import_object(path)
        if not callable(self._function):
            raise UserError(f"The reward {path} is not a function. Define it to take (completions, **columns).")
        parameters = inspect.signature(self._function).parameters.values()
        named = [x for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
        self.columns = [x.name for x in named if x.default is x.empty and x.name not in ARGUMENTS]  # those it needs
        takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters)
        self._accepted = None if takes_any else {x.name for x in named}

    def __call__(self, values: Mapping[str, Any], metrics: dict[str, float], where: str) -> float | None:
        """`values` are one completion's, and the function gets each in a list. What it logs goes to `metrics`."""
        arguments: dict[str, Any] = {name: [copy.deepcopy(value)] for name, value in values.items()}
        arguments |= {"log_metric": metrics.__setitem__, "log_extra": lambda column, values: None}
        if self._accepted is not None:
            arguments = {name: value for name, value in arguments.items() if name in self._accepted}
        try:
            result = self._function(**arguments)
            if inspect.iscoroutine(result):
                result = asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
        except Exception as error:
            # Not a UserError, which would end the run at once: a judge that failed may answer the next try.
            raise RuntimeError(f"The reward {self.path} failed on {where}: {error!r}") from error
        try:
            (reward,) = result
            if reward is None:
                return None
            if not isinstance(reward, str) and math.isfinite(reward):
                return float(reward)
        except (TypeError, ValueError):
            pass
        raise UserError(
            f"The reward {self.path} returned {result!r:.200} for {where}. Make it return a list with a finite "
            "number, or None, for each completion."
        )


def load_rewards(paths: str | Sequence[str]) -> dict[str, Reward]:
    """By the name under which each is logged. A string holds import paths between commas."""
    if isinstance(paths, str):
        paths = split_paths(paths)
    if not isinstance(paths, list | tuple) or not paths or not all(isinstance(path, str) for path in paths):
        raise UserError(f"env.reward is {paths!r:.100}. Name one reward function or more, as file.py:name.")
    rewards = [Reward(path) for path in paths]
    names = [reward.name for reward in rewards]
    return {x.name if names.count(x.name) == 1 else f"{x.name}_{number}": x for number, x in enumerate(rewards, 1)}


_LOOP_LOCK = threading.Lock()


def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, because a client's connections belong to the loop that opened them."""
    with _LOOP_LOCK:
        return _running_loop()


@functools.cache
def _running_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
