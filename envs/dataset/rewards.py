"""Scores a group's replies with reward functions that were written for TRL or for verl."""

import asyncio
import collections
import contextlib
import copy
import inspect
import math
import numbers
import statistics
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pcsd_jax.envs.dataset.tasks import is_blank
from pcsd_jax.envs.prompts import ends_in_reasoning
from pcsd_jax.envs.protocol import EpisodeFailed, Observation, Reply, Task
from pcsd_jax.errors import UserError
from pcsd_jax.files import printable
from pcsd_jax.user_code import import_object, split_paths

TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "log_metric", "log_extra")
# verl passes a reply as solution_str. Some of its own graders name that argument otherwise.
VERL_REPLY = ("solution_str", "model_output", "predict_str")
VERL_ARGUMENTS = (*VERL_REPLY, "ground_truth", "extra_info")
_ROUNDING = 1e-6

Logged = dict[str, list[float]]  # what `log_metric` was given, by name
Value = tuple[float | None, dict[str, float]]  # one reply's reward, and the other numbers of a dict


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
        if "trainer_state" in required:
            raise UserError(f"The reward {path} takes TRL's trainer_state, which is not passed here. Remove that.")
        self.columns = [name for name in required if name not in offered]  # those that it needs
        self.needs_ground_truth = self._is_verl and "ground_truth" in required

    def call(self, task: Task, replies: Sequence[Reply], logged: Logged) -> list[Any]:
        """Returns the result of each call, which may be awaitable. Each gets its own copy of the row."""
        with self._named_in_errors(task):
            if self._is_verl:
                return [self._function(**self._verl_arguments(task.data, reply)) for reply in replies]
            return [self._function(**self._trl_arguments(task, replies, logged))]

    async def awaited(self, task: Task, result: Any) -> Any:
        with self._named_in_errors(task):
            return await result if inspect.isawaitable(result) else result

    def read(self, task: Task, results: list[Any], count: int) -> list[Value]:
        """Checks the results of `call`, and returns a value for each of the `count` replies."""
        result = results if self._is_verl else results[0]
        with contextlib.suppress(KeyError, TypeError, ValueError):
            is_list = isinstance(result, Iterable) and not isinstance(result, Mapping | set | str | bytes)
            if is_list and len(values := list(map(reward_and_extras, result))) == count:
                return values
        wanted = 'a number, or a dict with a "score"' if self._is_verl else "a list with a number for each"
        raise EpisodeFailed(
            f"The reward {self.path} returned {result!r:.200} for the {count} replies to {task.id}. Make it return "
            f"{wanted}. A number must be finite, or else None."
        )

    def _trl_arguments(self, task: Task, replies: Sequence[Reply], logged: Logged) -> dict[str, Any]:
        prompt: Any = task.prompt
        completions = list[Any](reply.text for reply in replies)
        if not isinstance(prompt, str):
            prompt = [{"role": role, "content": text} for role, text in prompt]
            completions = [[{"role": "assistant", "content": text}] for text in completions]
        columns = self._taken(task.data | {"prompts": prompt})
        return self._taken({
            **{name: [copy.deepcopy(value) for _ in replies] for name, value in columns.items()},
            "completions": completions,
            "completion_ids": [list(reply.ids) for reply in replies],
            "log_metric": lambda name, value: logged[name].append(float(value)),
            "log_extra": lambda *_, **__: None,
        })  # fmt: skip

    def _verl_arguments(self, row: Mapping[str, Any], reply: Reply) -> dict[str, Any]:
        """A parameter with a default is one of the grader's settings, so no column of that name replaces it."""
        given = {"data_source": row.get("data_source"), "ground_truth": ground_truth(row)}
        given |= {"extra_info": row.get("extra_info") or {}} | {name: row[name] for name in self.columns}
        return copy.deepcopy(self._taken(given)) | dict.fromkeys(self._named.intersection(VERL_REPLY), reply.text)

    def _taken(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if self._takes_any or name in self._named}

    @contextlib.contextmanager
    def _named_in_errors(self, task: Task) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A UserError would end the run, but a judge that failed may answer the next try.
            where, cause = f"{task.id} ({task.text[:60]!r})", f"{type(error).__name__}({str(error)!r})"
            raise RuntimeError(f"The reward {self.path} failed on the task {where}: {cause}") from error


def ground_truth(row: Mapping[str, Any]) -> Any:
    """verl's files have it under reward_model. A flat table has it as a column."""
    holder = row["reward_model"] if isinstance(row.get("reward_model"), dict) else row
    return None if is_blank(value := holder.get("ground_truth")) else value


def reward_and_extras(value: Any, key: str = "score") -> Value:
    """Reads a number, or a dict that has one under `key`. Anything else raises a KeyError, TypeError or ValueError."""
    extras = {}
    if isinstance(value, Mapping):
        plain = {str(name): x.item() if getattr(x, "shape", None) == () else x for name, x in value.items()}
        extras = {name: float(x) for name, x in plain.items() if name != key and isinstance(x, numbers.Real)}
        value = value[key]
    if value is None or math.isnan(value):
        return None, extras
    if math.isinf(value):
        raise ValueError("a reward must be finite")
    return float(value), extras


def is_win(value: float, won_at: float | None) -> bool | None:
    """Without `won_at`, a reward from 0 to 1 wins at 1, and one on another scale says nothing about success."""
    if won_at is not None:
        return value >= won_at
    return value >= 1 - _ROUNDING if -_ROUNDING <= value <= 1 + _ROUNDING else None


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

    def score(self, task: Task, replies: Sequence[Reply]) -> list[Observation] | Awaitable[list[Observation]]:
        """Plain functions run at once, on the caller's thread, so that they can use signals. Async ones overlap."""
        logged: Logged = collections.defaultdict(list)
        results = {reward: reward.call(task, replies, logged) for reward in self.rewards.values()}

        def observations(finished: Iterable[list]) -> list[Observation]:
            values = [reward.read(task, own, len(replies)) for reward, own in zip(results, finished, strict=True)]
            shared = {name: statistics.fmean(given) for name, given in logged.items()}
            group = dict(zip(self.rewards, values, strict=True))
            return [self._observation(task, reply, index, group, shared) for index, reply in enumerate(replies)]

        async def when_ready() -> list[Observation]:
            waits = (asyncio.gather(*(reward.awaited(task, x) for x in own)) for reward, own in results.items())
            return observations(await asyncio.gather(*waits))

        is_async = any(inspect.isawaitable(x) for own in results.values() for x in own)
        return when_ready() if is_async else observations(results.values())

    def _observation(
        self, task: Task, reply: Reply, index: int, group: Mapping[str, list[Value]], shared: dict[str, float]
    ) -> Observation:
        has_no_answer, applied, metrics = reply.is_cut and ends_in_reasoning(reply.text), {}, dict(shared)
        for name, values in group.items():
            (value, extras), weight = values[index], self._weights[name]
            if has_no_answer and value and value * weight > 0:  # A draft earns nothing, nor more than a wrong answer.
                value, extras = min([0.0, *(x for x, _ in values if x and x * weight < 0)], key=weight.__mul__), {}
            metrics |= {key if len(group) == 1 else f"{name}/{key}": x for key, x in extras.items()}
            if value is not None:
                applied[name] = metrics[f"reward/{name}"] = value
        metrics = {printable(str(key)): x for key, x in metrics.items() if math.isfinite(x)}
        if not applied:
            return Observation(task.text, "", (), done=True, won=None, score=None, metrics=metrics)
        score = math.fsum(self._weights[name] * value for name, value in applied.items())
        if self._won_by:
            won = self._won_by in applied and is_win(applied[self._won_by], self._won_at)
        else:
            won = None if self._won_at is None else score >= self._won_at
        return Observation(task.text, "", (), done=True, won=won and not has_no_answer, score=score, metrics=metrics)
