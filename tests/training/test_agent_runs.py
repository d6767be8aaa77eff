"""Agents through the library's entry points, on a tiny model."""

import copy
import json

import jax
import numpy as np
import pytest
from chat_models import write_chat_model
from plain_agents import ask, three_calls, user
from tiny import ROOT, launch, reproducible, tiny_config

import pcsd_jax as pcsd
from pcsd_jax.analysis.probe import probe
from pcsd_jax.configs import reading_agent
from pcsd_jax.episodes import groups_of, turns_of
from pcsd_jax.objective import controls
from pcsd_jax.objective.builtin import METHODS
from pcsd_jax.objective.methods import teacher_views
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import read_metrics
from pcsd_jax.training.environments import Environments

ROWS = [{"question": f"{n}+{n}?", "answer": 2 * n} for n in range(10)]
SIZES = {"env.actors": 1, "rollout.tasks": 2, "rollout.group_size": 4, "rollout.slots": 8, "eval.episodes": 2}
SIZES |= {"rollout.max_prompt_tokens": 160, "rollout.max_response_tokens": 6, "train.learning_rate": 1e-3}
SIZES |= {"train.micro_tokens": 512, "train.length_step": 64, "train.updates": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"))


def config_of(model, agent=three_calls, rows=ROWS, **fields):
    config = pcsd.load_config("agent", SIZES | {"model.path": str(model), "env.privileged": "row {answer}"} | fields)
    config.env.update(agent=agent, train_data=rows)
    return config


def one_update(config):
    with pcsd.Trainer(config, jax.devices()[:1]) as trainer:
        episodes = trainer.score(trainer.play())
        return episodes, trainer.step(episodes), trainer


def teacher_text(contexts):
    return contexts["teacher"].before_template if contexts else None


@pytest.mark.slow
def test_the_teacher_reads_the_rows_text_or_the_calls_and_the_control_another_tasks(model):
    episodes, metrics, trainer = one_update(config_of(model))
    assert metrics["train/turns"] == 3 and metrics["train/env/extending_calls"] == pytest.approx(2 / 3)
    assert metrics["policy/sampler_mismatch_max"] < 1e-4 and metrics["grad_norm"] > 0
    control = teacher_views(controls.pcsd, episodes, trainer.next_update())
    for group, other in zip(groups_of(episodes), groups_of(episodes)[::-1], strict=True):
        own, others = group[0].task.data["answer"], other[0].task.data["answer"]
        for episode in group:
            read = [teacher_text({name: x.context for name, x in turn.views.items()}) for turn in episode.turns]
            assert read == [f"row {own}", None, f"own {own}"]
            assert [teacher_text(control.get(x)) for x in episode.turns] == [f"row {others}", None, f"own {others}"]
            assert len({turn.advantage for turn in episode.turns}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("method", sorted(set(METHODS) - {"pcsd"}))
def test_every_method_trains_an_agent(model, method):
    episodes, metrics, trainer = one_update(config_of(model, method=method))
    assert not any(episode.failure for episode in episodes) and metrics["steps/taken"] == 1
    if method == "rlsd":  # A turn without a teacher keeps its advantage.
        assert all(np.all(trainer.token_reports[x.turns[1]].weight == 1) for x in episodes)


@pytest.mark.slow
def test_a_teacher_with_nothing_to_read_is_refused_once_the_calls_show_that(model):
    with pytest.raises(pcsd.UserError, match="extra_body"):
        one_update(config_of(model, lambda row, endpoint: len(ask(endpoint, "?")), **{"env.privileged": ""}))


@pytest.mark.slow
def test_a_chat_through_the_endpoint_has_the_ids_and_the_cost_of_the_same_chat_as_a_game(model):
    def agent(row, endpoint):
        messages = [user(row["question"])]
        for _ in range(3):
            messages += [ask(endpoint, messages), user("more")]
        return 0

    class Game:
        def reset(self):
            return pcsd.Observation("", "", ())

        def step(self, action):
            return pcsd.Observation("", "more", ())

        def close(self):
            pass

    through_endpoint = config_of(model, agent)
    tasks = Environments(pcsd.settings.resolved(through_endpoint)).tasks("train")

    class Games:
        validation_splits, type_labels = ("valid",), {}

        def tasks(self, split):
            return [pcsd.Task(x.id, x.type, prompt=(("user", x.text),), privileged=x.privileged) for x in tasks]

        def open(self, task):
            return Game()

    as_game = copy.deepcopy(through_endpoint).unlock()
    del as_game.env.agent, as_game.env.train_data, as_game.env.valid_data, as_game.env.privileged
    as_game.env.update(name=Games(), max_turns=3)
    (ours, our_metrics, _), (theirs, their_metrics, _) = one_update(through_endpoint), one_update(as_game)
    for first, second in zip(turns_of(ours), turns_of(theirs), strict=True):
        assert first.prompt_ids.tolist() == second.prompt_ids.tolist()
        assert first.response_ids.tolist() == second.response_ids.tolist()
    assert our_metrics["hardware/computed_per_token"] <= their_metrics["hardware/computed_per_token"]


@pytest.mark.slow
@pytest.mark.parametrize("is_async", [False, True])
def test_a_notebooks_agent_that_waits_at_random_resumes_exactly(model, tmp_path, is_async):
    import asyncio
    import random
    import time

    def plain(row, endpoint):
        messages = [user(row["question"])]
        while len(messages) < 3 + 4 * (len(str(messages)) % 2):
            messages += [ask(endpoint, messages, max_tokens=1 + len(str(messages)) % 6), user("more")]
            time.sleep(random.random() / 50)
        return sum(str(messages).encode()) % 2

    async def awaiting(row, endpoint):
        return await asyncio.to_thread(plain, row, endpoint)

    for name, lengths in {"whole": [3], "resumed": [1, 3]}.items():
        for updates in lengths:
            fields = {"train.updates": updates, "eval.every": 1, "rollout.sync_tokens": 2}
            config = config_of(model, awaiting if is_async else plain, **fields)
            pcsd.train(config, str(tmp_path / name), jax.devices()[:1])
    whole, resumed = (
        [reproducible(x) for x in read_metrics(Workdir(tmp_path / name))] for name in ("whole", "resumed")
    )
    assert whole == resumed and whole[-1]["grad_norm"] > 0


@pytest.mark.slow
def test_evaluate_probe_and_the_viewer_work_on_an_agent(model, tmp_path):
    config = config_of(model)
    pcsd.train(config, str(tmp_path / "run"), jax.devices()[:1])
    assert [turn.privileged is None for turn in pcsd.load_episodes(tmp_path / "run")[0].turns] == [True, False, False]
    (result,) = pcsd.evaluate(str(tmp_path / "run"))
    assert result["split"] == "valid" and result["turns"]["response_tokens"] > 0
    viewed = launch("view", tmp_path / "run")
    assert viewed.returncode == 0, viewed.stderr
    assert "own " in next(tmp_path.glob("run/**/*.html")).read_text()
    assert probe(config, tasks=2, devices=jax.devices()[:1]).reading == "by task"


@pytest.mark.slow
def test_an_agent_trains_in_a_mixture_with_a_game(model):
    corridor = tiny_config(model, rollout__max_prompt_tokens=400)
    episodes, metrics, _ = one_update(pcsd.mix({"agent": config_of(model), "corridor": corridor}))
    assert [episode.task.source for episode in episodes if not episode.failure] == ["agent"] * 4 + ["corridor"] * 4
    assert metrics["train/agent/turns"] == 3 and "train/corridor/success" in metrics


def test_no_part_trains_on_a_question_that_another_validates_on(model):
    plain = pcsd.load_config("dataset", SIZES | {"model.path": str(model), "env.prompt": "Add {question}"})
    plain.env.update(train_data=ROWS[:8], valid_data=ROWS[8:], reward=lambda completions: [0] * len(completions))
    agent = config_of(model, rows=ROWS[2:])
    agent.env.valid_data = ROWS[:2]
    environments = Environments(pcsd.settings.resolved(pcsd.mix({"plain": plain, "agent": agent})))
    assert [task.data["question"] for task in environments.tasks("train")] == [row["question"] for row in ROWS[2:8]] * 2


@pytest.mark.slow
def test_the_readmes_agent_trains(model, tmp_path, monkeypatch):
    (example,) = [
        x.partition("```")[0] for x in (ROOT / "README.md").read_text().split("```python\n") if "OpenAI(" in x
    ]
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    monkeypatch.chdir(tmp_path)
    sizes = SIZES | {"model.path": str(model), "rollout.max_prompt_tokens": 256}
    monkeypatch.setattr(pcsd, "load_config", lambda name: pcsd.settings.load_config(name, sizes), raising=False)
    exec(example, {"__name__": "example"})
    episodes = pcsd.load_episodes("runs/agent", update=1)
    assert episodes and all([bool(turn.views) for turn in x.turns] == [False, True] for x in episodes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent, first_text", [("solve", "question"), ("solve_with_the_answer_on_both_calls", "answer")]
)
def test_the_reading_example_searches_and_then_answers(model, tmp_path, agent, first_text):
    def article(n):
        question = {"id": n, "question": f"Who owns box{n}?", "answers": [{"text": f"Kid{n}", "answer_start": 0}]}
        return {"paragraphs": [{"context": f"Kid{n} owns box{n}.", "qas": [question]}]}

    (tmp_path / "xquad.en.json").write_text(json.dumps({"data": list(map(article, range(8)))}))
    fields = {"model.path": str(model), "env.data_dir": str(tmp_path), "env.agent": f"{reading_agent.__name__}:{agent}"}
    episodes, metrics, _ = one_update(pcsd.load_config("reading_agent", SIZES | fields))
    assert "train/env/found" in metrics and reading_agent.search_in(str(tmp_path))("the box5") == "Kid5 owns box5."
    for episode in episodes:
        read = [turn.views["teacher"].context.earlier_reply for turn in episode.turns]
        assert read == [episode.task.data[first_text], episode.task.data["answer"]]
