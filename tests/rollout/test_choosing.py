"""Refilling and task sources, with a player that needs no model."""

import collections

import pytest
from tiny import ROOT

from pcsd_jax.configs import base
from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import Episode, groups_of
from pcsd_jax.errors import UserError
from pcsd_jax.rollout.task_source import CheckedSource, play_update, spare_tasks

# Only every third task gives a group whose rewards differ.
TASKS = [Task(str(number), "middling" if number % 3 == 0 else "hard") for number in range(30)]
CURRICULUM = f"{ROOT}/docs/examples/curriculum.py:Curriculum"


def run(updates, state=None, **settings):
    """Each update's result, and the jobs of each of its rounds."""
    config = base.get_config()
    config.rollout.update({"tasks": 4, "group_size": 2} | settings)
    source = CheckedSource(config, TASKS) if config.rollout.task_source else None
    for update in updates:
        rounds = []

        def play(jobs, rounds=rounds):
            rounds.append(jobs)
            wins = [job.task.type == "middling" and job.seed[-1] == 0 for job in jobs]
            episodes = [Episode(x.task, x.group, won=won, reward=won) for x, won in zip(jobs, wins, strict=True)]
            return episodes, {"train/success": sum(wins) / len(wins)}

        played = play_update(play, TASKS, source, state, config, update)
        state = played.task_state
        yield played, rounds


def test_a_seed_gives_the_jobs_that_the_second_release_gave():
    ((_, (jobs,)),) = run([8])  # It spans the end of the first epoch.
    assert [job.task.id for job in jobs[::2]] == ["29", "23", "10", "3"]
    assert [job.seed for job in jobs] == [(2, 0, 8, group, member) for group in range(4) for member in range(2)]


@pytest.mark.parametrize("most_rounds", [1, 30])
def test_only_uniform_groups_are_replaced_and_the_cost_is_logged(most_rounds):
    for (played, rounds), (plain, (first,)) in zip(
        run(range(1, 9), refill_rounds=most_rounds), run(range(1, 9)), strict=True
    ):
        jobs, groups = [job for jobs in rounds for job in jobs], groups_of(played.episodes)
        assert rounds[0] == first and played.metrics.items() >= plain.metrics.items()
        assert len({job.seed for job in jobs}) == len(jobs) == 2 * len({job.task for job in jobs})
        assert [[episode.group for episode in group] for group in groups] == [[place] * 2 for place in range(4)]
        mixed = {job.task for job in jobs if job.task.type == "middling"}
        assert mixed <= {group[0].task for group in groups}
        assert len(rounds) - 1 <= most_rounds and (len(mixed) == 4 or len(rounds) - 1 == most_rounds == 1)
        costs = [played.metrics[f"refill/{name}"] for name in ("rounds", "extra_episodes", "mixed_groups")]
        assert costs == [len(rounds) - 1, len(jobs) - 8, len(mixed) / 4]


def test_a_few_tasks_are_repeated_evenly():
    spare = spare_tasks(TASKS[:3], 0, 1, TASKS[:4], TASKS[:2])
    assert set(collections.Counter(spare + TASKS[:2]).values()) == {2}


def test_the_curriculum_learns_to_prefer_middling_tasks_and_resumes_exactly():
    settings = {"task_source": CURRICULUM, "refill_rounds": 1}
    whole = list(run(range(1, 41), **settings))
    assert sum(played.metrics["train/mixed_groups"] for played, _ in whole[20:]) / 20 > 0.7
    resumed = list(run(range(11, 41), whole[9][0].task_state, **settings))
    assert [(x.task_state, rounds) for x, rounds in resumed] == [(x.task_state, rounds) for x, rounds in whole[10:]]
    assert whole[-1][0].metrics["tasks/seen"] == len({x.task for _, rounds in whole for jobs in rounds for x in jobs})


class Sound:
    def __init__(self, tasks, config):
        self.state = {}

    def choose(self, count, rng):
        return TASKS[:count]

    def observe(self, groups):
        pass


@pytest.mark.parametrize(
    ("member", "faulty", "cause"),
    [
        ("choose", lambda self, count, rng: TASKS[:1], "a list of 4 Tasks"),
        ("choose", lambda self, count, rng: range(count), "a list of 4 Tasks"),
        ("observe", lambda self, groups: self.state.update(seen={1}), "cannot be saved"),
        ("observe", lambda self, groups: self.state.update(rates=[{1: 0.5}]), "the key 1 would come back as text"),
        ("observe", lambda self, groups: [1], "from `observe`"),
        ("__init__", lambda self, tasks, config: None, "Give it a `state`"),
    ],
)
def test_a_faulty_source_is_named(monkeypatch, member, faulty, cause):
    monkeypatch.setattr(Sound, member, faulty)
    with pytest.raises(UserError, match=cause):
        list(run([1], task_source=f"{__name__}:Sound"))
