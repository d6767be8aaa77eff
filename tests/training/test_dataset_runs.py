"""A data set from its config to a finished run, and environments with neither a template nor skills."""

import json
import shutil

import jax
import numpy as np
import pytest
import tokenizers
from chat_models import write_chat_model, write_llama_model
from tiny import ROOT
from transformers import AutoTokenizer

import pcsd_jax as pcsd
from pcsd_jax.envs.dataset import Dataset
from pcsd_jax.envs.protocol import Observation, Task
from pcsd_jax.episodes import Context
from pcsd_jax.errors import UserError
from pcsd_jax.runs.identity import default_workdir
from pcsd_jax.settings import load_config
from pcsd_jax.training.environments import Environments
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.loop import train

EXAMPLE = ROOT / "docs/examples/capitals.py"
SYSTEM, USER, REPLY = ({"role": role, "content": f"A {role} text."} for role in ("system", "user", "assistant"))
SIZES = {"rollout.tasks": 2, "rollout.group_size": 4, "rollout.max_prompt_tokens": 128, "rollout.slots": 4}
SIZES |= {"rollout.max_response_tokens": 8, "train.updates": 1, "eval.episodes": 4, "env.actors": 1}


def small(model, **fields):
    return load_config(str(EXAMPLE), {"model.path": str(model)} | SIZES | fields)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"))


def environments_of(model, folder, prompts, **overrides):
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps({"prompt": prompt, "capital": "Suva"}) + "\n" for prompt in prompts))
    fields = {"model.path": str(model), "env.train_data": str(path), "env.valid_data": str(path), "env.prompt": ""}
    return set_up(load_config(str(EXAMPLE), fields | overrides), jax.devices()[:1]).environments


@pytest.mark.slow
def test_the_readmes_example_runs(model, tmp_path, monkeypatch):
    example = (ROOT / "README.md").read_text().partition("```python\n")[2].partition("```")[0]
    shutil.copytree(EXAMPLE.parent, tmp_path / "docs/examples")
    monkeypatch.chdir(tmp_path)
    sizes = SIZES | {"model.path": str(model)}
    monkeypatch.setattr(pcsd, "load_config", lambda name, fields: load_config(name, fields | sizes), raising=False)
    exec(example, {"__name__": "example"})
    assert pcsd.load_episodes("runs/capitals", update=1) and list(tmp_path.glob("runs/capitals/evaluations/*.json"))
    assert (tmp_path / "models/capitals/config.json").exists()


def test_the_example_trains_with_a_teacher_that_reads_each_rows_own_text(model, tmp_path):
    (tmp_path / "more.py").write_text("def odd(completion_ids): return [sum(ids) % 2 for ids in completion_ids]")
    config = small(model)
    config.env.reward = (config.env.reward, f"{tmp_path}/more.py:odd")
    last = train(config, str(tmp_path / "run"), jax.devices()[:1])[-1]

    episodes = pcsd.load_episodes(tmp_path / "run", update=1)
    capitals = dict(line.split(",") for line in EXAMPLE.with_suffix(".csv").read_text("utf-8").splitlines())
    for episode in episodes:
        (turn,) = episode.turns
        country = episode.goal.removeprefix("Name the capital of ").removesuffix(".")
        assert f"It is {capitals[country]}." in vars(turn.contexts["teacher"]).values()
        assert episode.reward == turn.response_ids.sum() % 2 and episode.won is None
    assert 0 < last["train/env/reward/odd"] == last["train/reward"] < 1
    assert last["val/env/reward/correct"] == 0 and last["grad_norm"] > 0
    assert not [name for name in last if "success" in name]


GRADERS = """
import asyncio, multiprocessing, signal
from concurrent.futures import ProcessPoolExecutor

from .marks import FULL_MARKS

waiting = 0


def grade(text):
    return FULL_MARKS


def in_a_process(completions):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(grade, completions))


def with_an_alarm(completions):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    return [len(completions)] * len(completions)


async def judge(solution_str):
    '''Gives 1 only if the calls of both groups wait at the same time.'''
    global waiting
    waiting += 1
    for _ in range(500):
        if waiting >= 8:
            return 1
        await asyncio.sleep(0.02)
    return 0
"""


def test_graders_in_a_package_may_use_processes_signals_and_async_calls(model, tmp_path):
    (tmp_path / "graders").mkdir()
    for name, text in {"__init__": "", "marks": "FULL_MARKS = 1.0", "main": GRADERS}.items():
        (tmp_path / f"graders/{name}.py").write_text(text)
    rewards = ",".join(f"{tmp_path}/graders/main.py:{name}" for name in ("in_a_process", "with_an_alarm", "judge"))
    with pcsd.Trainer(small(model, **{"env.reward": rewards, "rollout.threads": 4}), jax.devices()[:1]) as trainer:
        metrics = [episode.metrics for episode in trainer.play()]
    assert metrics == [{"reward/in_a_process": 1, "reward/with_an_alarm": 4, "reward/judge": 1}] * 8


def test_rows_from_python_train_and_a_reward_beyond_1_is_named_once(model, tmp_path):
    import datasets

    def rows(*names):
        return [{"country": name, "capital": "Suva"} for name in names]

    def by_ids(completion_ids):
        import sys

        assert "datasets" not in sys.modules
        return [5 + sum(ids) % 90 for ids in completion_ids]

    config = small(model, **{"train.updates": 2})
    config.env.train_data = datasets.Dataset.from_list(rows(*"ABCD")).with_format("numpy")
    config.env.update(valid_data=(rows("a"), rows("B", "E")), reward=by_ids)
    last = train(config, tmp_path, jax.devices()[:1])[-1]
    assert {x.goal[-2] for update in (1, 2) for x in pcsd.load_episodes(tmp_path, update=update)} == {"C", "D"}
    assert last["val/score"] == pytest.approx((last["val/set1/score"] + last["val/set2/score"]) / 2)
    assert last["val/score"] > 5 and not [name for name in last if "success" in name]
    assert (tmp_path / "log.txt").read_text().count("Set env.won_at") == 1


def test_a_released_run_resumes_and_keeps_its_held_out_rows_under_another_template(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/2862b16", tmp_path / "released"))
    (run,), released = (
        (tmp_path / "released/runs").iterdir(),
        json.loads((tmp_path / "released/resumed.json").read_text()),
    )
    config = load_config("config.py", {"train.updates": 2})
    assert default_workdir("config.py", config) == f"runs/{run.name}"
    as_new = Dataset("rows.csv", config.env.reward, prompt=config.env.prompt)
    assert [task.id for task in as_new.tasks("valid")] != released["held_out"]
    last = train(config, run, jax.devices()[:1])[-1]
    for name in ("train/score", "val/score", "loss/total", "grad_norm"):
        assert last[name] == pytest.approx(released["update_2"][name], rel=1e-4), name
    (result,) = pcsd.evaluate(run, overrides={"env.prompt": "hint {question}"})
    assert sorted(episode["task"] for episode in result["episodes"]) == released["held_out"]
    pcsd.export(run, "exported")
    given = {"env.train_data": "rows.csv", "env.reward": config.env.reward, "env.prompt": "hint {question}"}
    with pcsd.load_agent("exported", overrides=given) as agent:
        assert sorted(task.id for task in agent.tasks("valid")) == released["held_out"]


def sometimes(completion_ids, **columns):
    return [None if sum(ids) % 2 else sum(ids) % 7 - 3 for ids in completion_ids]


def often(completion_ids, **columns):
    return [None if sum(ids) % 3 == 0 else sum(ids) % 5 for ids in completion_ids]


@pytest.mark.slow
def test_the_turn_advantage_is_trls(model, tmp_path, monkeypatch):
    import datasets
    import torch
    from trl import GRPOConfig, GRPOTrainer

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # TRL reports each trainer.
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    fields = {"advantage": "turn", "env.reward_weights": "2,0.5", "rollout.tasks": 4, "rollout.group_size": 8}
    config = small(model, **fields)
    config.env.reward = (sometimes, often)
    with pcsd.Trainer(config, jax.devices()[:1]) as trainer:
        episodes = trainer.score(trainer.play())
    assert 0 < sum(episode.unscored for episode in episodes) < len(episodes) / 2

    def replay(prompts, trainer):
        turns = [episode.turns[0] for episode in episodes]
        return {
            "prompt_ids": [turn.prompt_ids.tolist() for turn in turns],
            "completion_ids": [turn.response_ids.tolist() for turn in turns],
            "logprobs": [[0.0] * len(turn.response_ids) for turn in turns],
        }

    rows = [{"prompt": episode.goal} for episode in episodes]
    sizes = {"num_generations": 8, "per_device_train_batch_size": len(rows)}
    settings = GRPOConfig(str(tmp_path), reward_weights=[2, 0.5], use_cpu=True, bf16=False, report_to=[], **sizes)
    data = datasets.Dataset.from_list(rows)
    trl = GRPOTrainer(str(model), [sometimes, often], settings, data, rollout_func=replay)
    trl.model.train()
    with torch.no_grad():
        expected = trl._generate_and_score_completions(rows)["advantages"].numpy()
    np.testing.assert_allclose([episode.turns[0].advantage for episode in episodes], expected, atol=1e-3)
    assert np.abs(expected).max() > 1


def test_a_prompt_has_the_ids_that_transformers_gives(model, tmp_path):
    chats = [[USER], [SYSTEM, USER], [USER, REPLY, USER], [SYSTEM, USER, REPLY, USER]]
    text = "<|im_start|>user\nHello"
    environments, tokenizer = environments_of(model, tmp_path, [*chats, text]), AutoTokenizer.from_pretrained(model)
    texts = [tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) for chat in chats]
    for task, expected in zip(environments.tasks("train"), [*texts, text], strict=True):
        ids, _ = environments.parts[""].dialogue.task_prompt(task, [], Observation("", "", ()), "")
        assert ids.tolist() == tokenizer(expected)["input_ids"]


def test_plain_text_gets_the_start_token_that_transformers_adds_but_never_two(tmp_path):
    file = str(write_llama_model(tmp_path) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(file)
    start = ("<|start|>", backend.token_to_id("<|start|>"))
    backend.post_processor = tokenizers.processors.TemplateProcessing("<|start|> $A", special_tokens=[start])
    backend.save(file)
    environments = environments_of(tmp_path, tmp_path, ["Hello", "<|start|>Hello"])
    for task in environments.tasks("train"):
        ids, _ = environments.parts[""].dialogue.task_prompt(task, [], Observation("", "", ()), "")
        assert ids.tolist() == AutoTokenizer.from_pretrained(tmp_path)("Hello")["input_ids"]


def test_a_long_prompt_is_refused_or_skipped_at_the_exact_limit(model, tmp_path):
    chats = [[USER | {"content": "é" * length}] for length in (20, 21, 1)]
    tokenizer = AutoTokenizer.from_pretrained(model)
    text = tokenizer.apply_chat_template(chats[0], tokenize=False, add_generation_prompt=True)
    limit = {"rollout.max_prompt_tokens": len(tokenizer(text)["input_ids"])}
    with pytest.raises(UserError, match=r"train/2 .*rollout\.too_long=skip"):
        environments_of(model, tmp_path, chats, **limit)
    skipping = environments_of(model, tmp_path, chats, **limit, **{"rollout.too_long": "skip"})
    assert [task.id for task in skipping.tasks("train")] == ["train/1", "train/3"]


def test_a_prompt_that_has_a_chat_template_already_is_refused(model, tmp_path):
    with pytest.raises(UserError, match=r"train/2 holds <\|im_start\|>"):
        environments_of(model, tmp_path, [[USER], [USER | {"content": "<|im_start|>user\nHi"}]])


def test_plain_text_has_no_message_for_the_teachers_text(model, tmp_path):
    with pytest.raises(UserError, match="train/2 is plain text"):
        environments_of(model, tmp_path, [[USER], "Hello"], teacher_place="earlier_turn")
    chat = environments_of(model, tmp_path, ["Hello"]).chat
    for context in (Context(in_message="Hint."), Context(earlier_reply="Hint.")):  # as a method of one's own may ask
        with pytest.raises(UserError, match="is plain text"):
            chat.in_context(chat.verbatim("Hello"), context)


class Bare:
    validation_splits, type_labels = ("valid",), {"door": "Door"}
    hint = "Pull."

    def tasks(self, split):
        return [Task(f"{split}/1", "door", privileged=self.hint), Task(f"{split}/2", "door", data=[2])]

    def open(self, task):
        raise NotImplementedError


def bare(**overrides):
    return Environments(load_config(str(ROOT / "configs/base.py"), {"env.name": f"{__name__}:Bare"} | overrides))


def test_the_teacher_reads_the_tasks_own_text_or_else_the_librarys_or_else_nothing(monkeypatch):
    without, with_library = bare(), bare(**{"env.skills_dir": str(ROOT / "envs/gym/skills")})
    assert [without.skills_for(task) for task in without.tasks("train")] == ["Pull.", ""]
    assert [with_library.skills_for(task) for task in with_library.tasks("train")] == [
        "Pull.",
        *with_library.skill_texts(),
    ]
    assert without.skill_texts() == []
    before = without.fingerprints()
    monkeypatch.setattr(Bare, "hint", "Push.")
    assert bare().fingerprints() != before


def test_without_a_template_the_agent_sees_everything(model):
    environments = bare(**{"model.path": str(model)})
    message = environments.parts[""].dialogue.prompt_format.message(
        1, [("A door.", "knock")], Observation("Enter.", "Ajar.", ("push",))
    )
    assert all(part in message for part in ("Enter.", "A door.", "knock", "Ajar.", "push", "<action>"))
