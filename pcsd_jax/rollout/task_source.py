"""Chooses the episodes to play, and their randomness. Nothing here depends on hardware or batch sizes."""

import collections
import dataclasses
import functools
import itertools
import json
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import Episode, Group, groups_of, turns_of
from pcsd_jax.errors import UserError
from pcsd_jax.hardware import pod
from pcsd_jax.mixtures import part_weights
from pcsd_jax.user_code import encode_state, import_object

# Every seed tuple starts with one of these, so that different uses never draw the same numbers.
TASK_ORDER, TRAINING, VALIDATION_ORDER, VALIDATION, ROW_ORDER, GENERATION, SPARE_ORDER, TASK_SOURCE = range(1, 9)


@dataclasses.dataclass(frozen=True)
class Job:
    """An episode to play."""

    task: Task
    group: int
    seed: tuple[int, ...]  # With the turn and the position, it decides each token's randomness.
    is_spare: bool = False  # This is true in a replacement group, whose failure does not stop the run.


def training_tasks(
    tasks: Sequence[Task], seed: int, update: int, count: int, weights: Mapping[str, float] | None = None
) -> list[Task]:
    """Updates, counted from 1, go through each part's tasks in an order that is shuffled again for each epoch."""
    parts = _by_part(tasks)
    weights = weights or dict.fromkeys(parts, 1.0)
    first, last = _shares(weights, (update - 1) * count), _shares(weights, update * count)
    order = functools.cache(lambda size, epoch: shuffled(size, (TASK_ORDER, seed, epoch)))
    chosen = []
    for name, own in parts.items():
        places = (divmod(index, len(own)) for index in range(first[name], last[name]))
        chosen += [own[order(len(own), epoch)[place]] for epoch, place in places]
    return chosen


def _shares(weights: Mapping[str, float], draws: int) -> dict[str, int]:
    """Returns how many of a run's first `draws` tasks come from each part.

    Each draw goes to the part that is furthest behind its weight (Sainte-Laguë's rule), so chance plays no role. That
    keeps a part close to its quota, so the count can start just below it.
    """
    total = sum(weights.values())
    shares = {name: max(0, int(draws * weight / total) - len(weights)) for name, weight in weights.items()}
    for _ in range(draws - sum(shares.values())):
        shares[min(shares, key=lambda name: (shares[name] + 0.5) / weights[name])] += 1
    return shares


def spare_tasks(
    tasks: Sequence[Task], seed: int, update: int, replaced: Sequence[Task], drawn: Sequence[Task]
) -> list[Task]:
    """Returns another task of the same part for each one that is `replaced`. Those `drawn` least often come first.

    They have an order of their own, so that refilling needs no state and leaves every update's first draw as it is.
    """
    times_drawn, spares = collections.Counter(task.id for task in drawn), {}
    for name, own in _by_part(tasks).items():
        order = shuffled(len(own), (SPARE_ORDER, seed, update))[: len(drawn) + len(replaced)]
        spares[name] = itertools.cycle(sorted((own[index] for index in order), key=lambda task: times_drawn[task.id]))
    return [next(spares[task.source]) for task in replaced]


def _by_part(tasks: Sequence[Task]) -> dict[str, list[Task]]:
    parts = collections.defaultdict(list)
    for task in tasks:
        parts[task.source].append(task)
    return parts


def group_jobs(tasks: Sequence[Task], seed: int, update: int, group_size: int, first_group: int = 0) -> list[Job]:
    """Returns a group of episodes for each task."""
    return [
        Job(task, group, (TRAINING, seed, update, group, member), is_spare=first_group > 0)
        for group, task in enumerate(tasks, first_group)
        for member in range(group_size)
    ]


def training_jobs(
    tasks: Sequence[Task],
    seed: int,
    update: int,
    count: int,
    group_size: int,
    weights: Mapping[str, float] | None = None,
) -> list[Job]:
    """Returns an update's episodes, without a task source or refilling."""
    return group_jobs(training_tasks(tasks, seed, update, count, weights), seed, update, group_size)


def validation_jobs(tasks: Sequence[Task], seed: int, episodes: int) -> list[Job]:
    """Every run validates on the same tasks in the same order. Beyond the split's size, tasks repeat evenly."""
    order, jobs = shuffled(len(tasks), (VALIDATION_ORDER,)), []
    for index in range(episodes):
        repeat, place = divmod(index, len(tasks))
        jobs.append(validation_job(tasks[order[place]], place, seed, repeat))
    return jobs


def validation_job(task: Task, group: int, seed: int, repeat: int) -> Job:
    """Its randomness follows the task's id, so it is the same whichever tasks are played beside it."""
    return Job(task, group, (VALIDATION, seed, zlib.crc32(task.id.encode(errors="surrogatepass")), repeat))


def shuffled(count: int, seed: tuple[int, ...]) -> np.ndarray:
    """Returns a permutation. NumPy promises to keep a generator's raw bits the same, but not its `permutation`."""
    return np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")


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
        self._parts = list(part_weights(config))
        kind = import_object(self._name)
        if not (isinstance(kind, type) and hasattr(kind, "choose") and hasattr(kind, "observe")):
            raise UserError(f"{self._name} is not a class with `choose` and `observe`. See docs/datasets.md.")
        self._source: TaskSource = kind(tasks, config)
        self._initial_state = self._encoded_state()

    def restore(self, state: str) -> None:
        """The state passes through JSON before every update, so that a resume changes nothing. "" is the first."""
        self._source.state = json.loads(state or self._initial_state)

    def saved_state(self) -> str:
        return pod.exchange(self._encoded_state())[0]

    def choose(self, count: int, update: int, refill_round: int) -> Sequence[Task]:
        tasks = self._source.choose(count, np.random.default_rng((TASK_SOURCE, self._seed, update, refill_round)))
        is_list = isinstance(tasks, Sequence | np.ndarray)
        if not (is_list and len(tasks) == count and all(isinstance(task, Task) for task in tasks)):
            raise UserError(f"{self._name} chose {tasks!r:.200}. Make `choose` return a list of {count} Tasks.")
        if any(task.source not in self._parts for task in tasks):
            raise UserError(f"{self._name} made a task for no part. Make its `source` one of {self._parts}.")
        return pod.exchange(list(tasks))[0]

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
        if not hasattr(self._source, "state"):
            raise UserError(f"{self._name} cannot be saved. Give it a `state` that holds all that it remembers.")
        return encode_state(self._source.state, self._name)


Metrics = dict[str, float]
Play = Callable[[Sequence[Job]], tuple[list[Episode], Metrics]]


class Played(NamedTuple):
    episodes: list[Episode]  # those to train on
    metrics: Metrics  # Success and reward describe the first draw only, because refilling would bias them.
    task_state: str | None  # of the task source, if there is one


def play_update(
    play: Play, tasks: Sequence[Task], source: CheckedSource | None, state: str | None, config: ConfigDict, update: int
) -> Played:
    """Draws the update's tasks, and plays a group of each.

    A group whose rewards are all equal is replaced by one of a new task, up to `rollout.refill_rounds` times.
    """
    rollout, drawn, observed = config.rollout, list[Task](), Metrics()

    def draw(refill_round: int, replaced: Sequence[Task] = ()) -> tuple[list[list[Episode]], Metrics]:
        if source:
            chosen = source.choose(len(replaced) or rollout.tasks, update, refill_round)
        elif replaced:
            chosen = spare_tasks(tasks, config.seed, update, replaced, drawn)
        else:
            chosen = training_tasks(tasks, config.seed, update, rollout.tasks, part_weights(config))
        episodes, metrics = play(group_jobs(chosen, config.seed, update, rollout.group_size, first_group=len(drawn)))
        drawn.extend(chosen)
        if source:
            observed.update(source.observe(groups_of([x for x in episodes if not x.failure])))
        return groups_of(episodes), metrics

    if source:
        source.restore(state or "")
    groups, metrics = draw(0)
    metrics["train/mixed_groups"] = _mixed_share(groups)

    start, rounds, extra = time.perf_counter(), 0, list[Episode]()
    while rounds < rollout.refill_rounds and (uniform := [i for i, x in enumerate(groups) if not _is_mixed(x)]):
        rounds += 1
        new_groups, _ = draw(rounds, [groups[place][0].task for place in uniform])
        for place, group in zip(uniform, new_groups, strict=True):
            extra += group
            if not all(episode.failure for episode in group):
                groups[place] = [dataclasses.replace(episode, group=place) for episode in group]
    if rollout.refill_rounds:
        metrics |= {
            "refill/rounds": rounds,
            "refill/extra_episodes": len(extra),
            "refill/extra_tokens": sum(len(turn.response_ids) for turn in turns_of(extra)),
            "refill/mixed_groups": _mixed_share(groups),
            "speed/refill_seconds": time.perf_counter() - start,
        }
    episodes = [episode for group in groups for episode in group]
    return Played(episodes, metrics | observed, source.saved_state() if source else None)


def _is_mixed(group: Group) -> bool:
    return len({episode.reward for episode in group if not (episode.failure or episode.unscored)}) > 1


def _mixed_share(groups: Sequence[Group]) -> float:
    return sum(map(_is_mixed, groups)) / len(groups)
