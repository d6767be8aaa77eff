"""Which episodes are played, and with which randomness. Nothing here depends on hardware or batch sizes."""

import collections
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Sequence

import numpy as np

from pcsd_jax.envs.protocol import Task

# Every seed tuple starts with one of these, so that different uses never draw the same numbers.
TASK_ORDER, TRAINING, VALIDATION_ORDER, VALIDATION, ROW_ORDER, GENERATION, SPARE_ORDER, TASK_SOURCE = range(1, 9)


@dataclasses.dataclass(frozen=True)
class Job:
    """An episode to play."""

    task: Task
    group: int
    seed: tuple[int, ...]  # With the turn and the position, it decides each token's randomness.


def training_tasks(tasks: Sequence[Task], seed: int, update: int, count: int) -> list[Task]:
    """Updates, counted from 1, go through the tasks in an order that is shuffled again for each epoch."""
    order = functools.cache(lambda epoch: shuffled(len(tasks), (TASK_ORDER, seed, epoch)))
    places = (divmod(index, len(tasks)) for index in range((update - 1) * count, update * count))
    return [tasks[order(epoch)[place]] for epoch, place in places]


def spare_tasks(tasks: Sequence[Task], seed: int, update: int, count: int, drawn: Sequence[Task]) -> list[Task]:
    """Tasks to refill an update with: others than those `drawn` in it, for as long as there are any.

    They have an order of their own, so that refilling needs no state and leaves every update's first draw as it is.
    """
    order = shuffled(len(tasks), (SPARE_ORDER, seed, update))[: len(drawn) + count]
    times_drawn = collections.Counter(task.id for task in drawn)
    candidates = sorted((tasks[index] for index in order), key=lambda task: times_drawn[task.id])
    return list(itertools.islice(itertools.cycle(candidates), count))


def group_jobs(tasks: Sequence[Task], seed: int, update: int, group_size: int, first_group: int = 0) -> list[Job]:
    """A group of episodes for each task."""
    return [
        Job(task, group, (TRAINING, seed, update, group, member))
        for group, task in enumerate(tasks, first_group)
        for member in range(group_size)
    ]


def training_jobs(tasks: Sequence[Task], seed: int, update: int, count: int, group_size: int) -> list[Job]:
    """An update's episodes, without a task source or refilling."""
    return group_jobs(training_tasks(tasks, seed, update, count), seed, update, group_size)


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
    """A permutation. NumPy promises to keep a generator's raw bits the same, but not its `permutation`."""
    return np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")
