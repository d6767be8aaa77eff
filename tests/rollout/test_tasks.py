import collections

from pcsd_jax.envs.protocol import Task
from pcsd_jax.rollout.task_source import spare_tasks, training_jobs, training_tasks, validation_jobs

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


def test_a_mixture_keeps_to_its_weights_and_each_part_to_its_own_order():
    sizes, weights = {"a": 7, "b": 10, "c": 3}, {"a": 5.0, "b": 2.5, "c": 0.5}
    parts = {name: [Task(f"{name}/{n}", "type", source=name) for n in range(size)] for name, size in sizes.items()}
    tasks, drawn = [task for own in parts.values() for task in own], []
    for update in range(1, 201):
        drawn += training_tasks(tasks, 0, update, 3, weights)
        counts = collections.Counter(task.source for task in drawn)
        assert len(drawn) == 3 * update
        assert all(abs(counts[name] - len(drawn) * weight / 8) < 1 for name, weight in weights.items())
    for name, own in parts.items():
        assert [task for task in drawn if task.source == name] == training_tasks(own, 0, 1, counts[name])
    spare = spare_tasks(tasks, 0, 1, drawn[:6], drawn[:6])
    assert [task.source for task in spare] == [task.source for task in drawn[:6]]
