"""Scores a group's replies with reward functions that were written for TRL or for verl."""

import asyncio
import collections
import copy
import inspect
import math
import numbers
import statistics
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from typing import Any

from pcsd_jax.envs.dataset.tasks import is_blank
from pcsd_jax.envs.prompts import ends_in_reasoning
from pcsd_jax.envs.protocol import Observation, Reply, Task
from pcsd_jax.errors import UserError
from pcsd_jax.files import printable
from pcsd_jax.user_code import import_object, split_paths

TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "log_metric", "log_extra")
# verl passes a reply as solution_str. Some of its own graders name that argument otherwise.
VERL_REPLY = ("solution_str", "model_output", "predict_str")
VERL_ARGUMENTS = (*VERL_REPLY, "data_source", "ground_truth", "extra_info")
_ROUNDING = 1e-6

Logged = dict[str, list[float]]  # what `log_metric` was given, by name


class Reward:
    """One function. TRL's kind is called once for a group, and verl's once for each reply."""

    def __init__(self, path: str) -> None:
        self.path, self.name, self._function = path, path.rpartition(":")[2], import_object(path)
        if not callable(self._function):
            raise UserError(f"The reward {path} is not a function. Define it to take (completions, **columns).")
        parameters = inspect.signature(self._function).parameters.values()
        named = {x.name: x for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)}
        self._named, self._takes_any = set(named), any(x.kind is x.VAR_KEYWORD for x in parameters)
        self._is_verl = self._named.isdisjoint(TRL_ARGUMENTS) and not self._named.isdisjoint(VERL_REPLY)
        offered = VERL_ARGUMENTS if self._is_verl else TRL_ARGUMENTS
        required = [name for name, x in named.items() if x.default is x.empty]
        self.columns = [name for name in required if name not in offered]  # those that it needs
        self.needs_ground_truth = self._is_verl and "ground_truth" in required

    def call(self, task: Task, replies: Sequence[Reply], logged: Logged) -> list[Any]:
        """Returns the result of each call, which may be awaitable. Each gets its own copy of the row."""
        if self._is_verl:
            return [self._function(**self._verl_arguments(task, reply)) for reply in replies]
        arguments = {name: [copy.deepcopy(x) for _ in replies] for name, x in task.data.items() if self._takes(name)}
        if isinstance(task.prompt, str):
            prompts, completions = [task.prompt] * len(replies), list[Any](reply.text for reply in replies)
        else:
            prompts = list[Any]([{"role": role, "content": text} for role, text in task.prompt] for _ in replies)
            completions = [[{"role": "assistant", "content": reply.text}] for reply in replies]
        arguments |= {"prompts": prompts, "completions": completions, "completion_ids": [list(x.ids) for x in replies]}
        callbacks = {
            "log_metric": lambda name, value: logged[name].append(float(value)),
            "log_extra": lambda *_, **__: None,
        }
        return [self._function(**{name: x for name, x in (arguments | callbacks).items() if self._takes(name)})]

    def read(self, results: list[Any], count: int, where: str) -> list[tuple[float | None, dict[str, float]]]:
        """Turns the results of `call` into each reply's reward, and the other numbers of a dict."""
        result = results if self._is_verl else results[0]
        try:
            if isinstance(result, Iterable) and not isinstance(result, Mapping | set | str | bytes):
                values = [_reward_and_extras(value) for value in result]
                if len(values) == count:
                    return values
        except (KeyError, TypeError, ValueError):
            pass
        wanted = 'a number, or a dict with a "score"' if self._is_verl else "a list with a number for each"
        raise UserError(
            f"The reward {self.path} returned {result!r:.200} for the {count} replies to {where}. Make it return "
            f"{wanted}. A number must be finite, or else None."
        )

    def _takes(self, name: str) -> bool:
        return self._takes_any or name in self._named

    def _verl_arguments(self, task: Task, reply: Reply) -> dict[str, Any]:
        row = task.data
        given = {"data_source": row.get("data_source"), "ground_truth": ground_truth(row)}
        given |= {"extra_info": row.get("extra_info") or {}}
        arguments = {name: row[name] for name in self._named & row.keys()}
        arguments |= {name: value for name, value in given.items() if self._takes(name)}
        return copy.deepcopy(arguments) | dict.fromkeys(self._named.intersection(VERL_REPLY), reply.text)


def ground_truth(row: Mapping[str, Any]) -> Any:
    """verl's files have it under reward_model. A flat table has it as a column."""
    holder = row["reward_model"] if isinstance(row.get("reward_model"), dict) else row
    return None if is_blank(value := holder.get("ground_truth")) else value


def _reward_and_extras(value: Any) -> tuple[float | None, dict[str, float]]:
    extras = {}
    if isinstance(value, Mapping):
        plain = {str(key): x.item() if getattr(x, "shape", None) == () else x for key, x in value.items()}
        extras = {key: float(x) for key, x in plain.items() if key != "score" and isinstance(x, numbers.Real)}
        value = value["score"]
    if value is None or math.isnan(value):
        return None, extras
    if math.isinf(value):
        raise ValueError
    return float(value), extras


def load_rewards(paths: str | Sequence[str]) -> dict[str, Reward]:
    """Returns the functions by the names under which they are logged. A string holds import paths between commas."""
    if isinstance(paths, str):
        paths = split_paths(paths)
    if not isinstance(paths, list | tuple) or not paths or not all(isinstance(path, str) for path in paths):
        raise UserError(f"env.reward is {paths!r:.100}. Name one reward function or more, as file.py:name.")
    rewards = [Reward(path) for path in paths]
    names = [reward.name for reward in rewards]
    return {x.name if names.count(x.name) == 1 else f"{x.name}_{number}": x for number, x in enumerate(rewards, 1)}


class Scorer:
    """Adds up the rewards, and decides what is a win. configs/dataset.py describes the arguments."""

    def __init__(self, paths: str | Sequence[str], weights: Sequence[Any], won_by: str, won_at: float | None) -> None:
        self.rewards = load_rewards(paths)
        try:
            self._weights = dict(zip(self.rewards, map(float, weights or [1] * len(self.rewards)), strict=True))
            if not all(map(math.isfinite, self._weights.values())):
                raise ValueError
        except (TypeError, ValueError) as error:
            raise UserError(
                f"env.reward_weights is {weights!r}. Give a number for each of {[*self.rewards]}."
            ) from error
        if won_by and won_by not in self.rewards:
            raise UserError(f"env.won_by is {won_by!r}. Choose from {', '.join(self.rewards)}.")
        self._won_by, self._won_at = next(iter(self.rewards)) if len(self.rewards) == 1 else won_by, won_at
        self.no_success_note = (
            f"The reward {self._won_by} went outside 0 to 1, so this run has a score and no success. Set env.won_at "
            "to the reward that wins."
            if self._won_by
            else "With several rewards, this run has a score and no success. Set env.won_by to the one that decides."
        )

    def score(
        self, task: Task, replies: Sequence[Reply], where: str
    ) -> list[Observation] | Awaitable[list[Observation]]:
        """Plain functions run at once, on the caller's thread, so that they can use signals. Async ones overlap."""
        logged: Logged = collections.defaultdict(list)
        results = {}
        for name, reward in self.rewards.items():
            try:
                results[name] = reward.call(task, replies, logged)
            except Exception as error:
                raise _failure(reward, where, error) from error

        async def awaited(name: str, index: int) -> None:
            try:
                results[name][index] = await results[name][index]
            except Exception as error:
                raise _failure(self.rewards[name], where, error) from error

        def observations() -> list[Observation]:
            values = {name: reward.read(results[name], len(replies), where) for name, reward in self.rewards.items()}
            shared = {name: statistics.fmean(given) for name, given in logged.items()}
            by_reply = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
            return [self._observation(task, *pair, shared) for pair in zip(replies, by_reply, strict=True)]

        async def when_ready() -> list[Observation]:
            await asyncio.gather(*(awaited(*place) for place in waiting))
            return observations()

        waiting = [(name, i) for name, calls in results.items() for i, x in enumerate(calls) if inspect.isawaitable(x)]
        return when_ready() if waiting else observations()

    def _observation(self, task: Task, reply: Reply, values: Mapping[str, tuple], shared: dict) -> Observation:
        applied = {name: value for name, (value, _) in values.items() if value is not None}
        metrics = shared | {key: x for _, extras in values.values() for key, x in extras.items()}
        metrics = {printable(str(key)): x for key, x in metrics.items() if math.isfinite(x)}
        if has_no_answer := reply.is_cut and ends_in_reasoning(reply.text):
            # The reply gave no answer, so its drafts earn nothing. Penalties still count.
            applied = {name: value if value * self._weights[name] < 0 else 0.0 for name, value in applied.items()}
        metrics |= {f"reward/{name}": value for name, value in applied.items()}
        if not applied:
            return Observation(task.text, "", (), done=True, won=None, score=None, metrics=metrics)
        score = math.fsum(self._weights[name] * value for name, value in applied.items())
        won = self._won(applied.get(self._won_by) if self._won_by else score)
        return Observation(task.text, "", (), done=True, won=won and not has_no_answer, score=score, metrics=metrics)

    def _won(self, deciding: float | None) -> bool | None:
        """Returns None where the user has not defined a win."""
        if deciding is None:
            return False
        if self._won_at is not None:
            return deciding >= self._won_at
        if self._won_by and -_ROUNDING <= deciding <= 1 + _ROUNDING:
            return deciding >= 1 - _ROUNDING
        return None


def _failure(reward: Reward, where: str, error: Exception) -> RuntimeError:
    """A UserError would end the run at once, but a judge that failed may answer the next try."""
    return RuntimeError(f"The reward {reward.path} failed on {where}: {type(error).__name__}({str(error)!r})")
