import collections

from pcsd_jax.envs.protocol import Task
from pcsd_jax.rollout.task_source import training_jobs, validation_jobs

TASKS = [Task(str(number), "type") for number in range(10)]


def test_an_epoch_has_every_task_once_and_every_episode_its_own_seed():
    jobs = [job for update in range(1, 6) for job in training_jobs(TASKS, 0, update, 4, 3)]
    first, second = ([job.task.id for job in epoch[::3]] for epoch in (jobs[:30], jobs[30:]))
    assert sorted(first) == sorted(second) == [task.id for task in TASKS] and first != second
    assert len({job.seed for job in jobs}) == 60
    assert [job.task for job in training_jobs(TASKS, 1, 1, 4, 3)] != [job.task for job in jobs[:12]]


def test_the_validation_set_is_fixed_and_repeats_evenly():
    jobs = validation_jobs(TASKS, 0, 25)
    assert set(collections.Counter(job.task for job in jobs).values()) == {2, 3}
    assert len({job.seed for job in jobs}) == 25
    assert validation_jobs(TASKS, 0, 4) == jobs[:4]
    assert [job.task for job in validation_jobs(TASKS, 9, 25)] == [job.task for job in jobs]
