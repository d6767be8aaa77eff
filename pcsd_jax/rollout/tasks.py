"""Which episodes are played, and with which randomness. Nothing here depends on hardware or batch sizes."""

import dataclasses
import zlib
from collections.abc import Sequence

import numpy as np

from pcsd_jax.envs.protocol import Task

# Every seed tuple starts with one of these, so that different uses never draw the same numbers.
TASK_ORDER, TRAINING, VALIDATION_ORDER, VALIDATION, ROW_ORDER, GENERATION = range(1, 7)


@dataclasses.dataclass(frozen=True)
class Job:
    """An episode to play."""

    task: Task
    group: int
    seed: tuple[int, ...]  # With the turn and the position, it decides each token's randomness.


def training_jobs(tasks: Sequence[Task], seed: int, update: int, count: int, group_size: int) -> list[Job]:
    """Updates, counted from 1, go through the tasks in an order that is shuffled again for each epoch."""
    jobs = []
    orders: dict[int, np.ndarray] = {}  # by epoch
    for group in range(count):
        epoch, place = divmod((update - 1) * count + group, len(tasks))
        if epoch not in orders:
            orders[epoch] = shuffled(len(tasks), (TASK_ORDER, seed, epoch))
        task = tasks[orders[epoch][place]]
        jobs += [Job(task, group, (TRAINING, seed, update, group, member)) for member in range(group_size)]
    return jobs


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
