import collections

from pcsd_jax.envs.prompts import Template
from pcsd_jax.envs.protocol import Observation, Task
from pcsd_jax.model.chat import Chat
from pcsd_jax.rollout.prompter import Prompter
from pcsd_jax.rollout.tasks import training_jobs, validation_jobs

TASKS = [Task(str(number), "type") for number in range(10)]


def test_an_epoch_has_every_task_once_and_every_episode_its_own_seed():
    jobs = [job for update in range(1, 6) for job in training_jobs(TASKS, 0, update, 4, 3)]
    first, second = ([job.task.id for job in epoch[::3]] for epoch in (jobs[:30], jobs[30:]))
    assert sorted(first) == sorted(second) == [task.id for task in TASKS] and first != second
    assert len({job.seed for job in jobs}) == 60
    assert [job.task for job in training_jobs(TASKS, 1, 1, 4, 3)] != [job.task for job in jobs[:12]]


def test_the_panel_is_fixed_and_repeats_evenly():
    jobs = validation_jobs(TASKS, 0, 25)
    assert set(collections.Counter(job.task for job in jobs).values()) == {2, 3}
    assert len({job.seed for job in jobs}) == 25
    assert validation_jobs(TASKS, 0, 4) == jobs[:4]
    assert [job.task for job in validation_jobs(TASKS, 9, 25)] == [job.task for job in jobs]


def test_a_long_prompt_loses_history_then_the_middle_of_the_observation(tiny_model, tmp_path):
    (tmp_path / "prompt.txt").write_text("{task} {history} {observation} {admissible}")
    chat, template = Chat(tiny_model), Template.load(tmp_path / "prompt.txt")
    past = [("hint " * 9, "wait"), ("secret " * 9, "wait")]

    def words(cap, observation="left " * 10 + "right " * 10, admissible=("wait",), skills=""):
        prompter = Prompter(chat, template, 2, cap)
        ids, cut = prompter.build(past, Observation("task", observation, admissible), skills)
        assert len(ids) <= prompter.room_for(skills)
        return collections.Counter(chat.text(ids).split()), cut, len(ids)

    whole, cut, length = words(999)
    assert (whole["hint"], whole["secret"], cut) == (9, 9, False)
    assert words(length) == (whole, False, length)
    shorter, cut, _ = words(length - 1)
    assert (shorter["hint"], shorter["secret"], shorter["left"], cut) == (0, 9, 10, True)
    squeezed = words(20)[0]
    assert squeezed["secret"] == 0 and 0 < squeezed["left"] < 10 and 0 < squeezed["right"] < 10 and squeezed["task"]
    assert words(20, admissible=("wait",) * 99)[1]
    assert words(20, skills="hint " * 50)[0]["hint"] == 50
