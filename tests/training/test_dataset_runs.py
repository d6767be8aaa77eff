"""A data set from its config to a finished run, and environments with neither a template nor skills."""

import json

import jax
import pytest
import tokenizers
from chat_models import write_chat_model, write_llama_model
from tiny import ROOT
from transformers import AutoTokenizer

from pcsd_jax.envs.protocol import Observation, Task
from pcsd_jax.episodes import Context
from pcsd_jax.errors import UserError
from pcsd_jax.runs.episode_log import as_episode, read_records
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.settings import load_config
from pcsd_jax.training.experiment import Experiment, set_up
from pcsd_jax.training.loop import train

EXAMPLE = ROOT / "docs/examples/capitals.py"
SYSTEM, USER, REPLY = ({"role": role, "content": f"A {role} text."} for role in ("system", "user", "assistant"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"))


def experiment_of(model, folder, prompts, **overrides):
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps({"prompt": prompt, "capital": "Suva"}) + "\n" for prompt in prompts))
    fields = {"model.path": str(model), "env.train_data": str(path), "env.valid_data": str(path), "env.prompt": ""}
    return set_up(load_config(str(EXAMPLE), fields | overrides), jax.devices()[:1])


def test_the_readmes_example_trains_with_a_teacher_that_reads_each_rows_own_text(model, tmp_path):
    assert f"```python\n{EXAMPLE.read_text()}```" in (ROOT / "README.md").read_text()
    (tmp_path / "more.py").write_text("def odd(completion_ids): return [sum(ids) % 2 for ids in completion_ids]")
    config = load_config(str(EXAMPLE), {"model.path": str(model), "train.updates": 1, "eval.episodes": 4})
    config.rollout.update(tasks=2, group_size=4, max_prompt_tokens=128, max_response_tokens=8, slots=4)
    config.env.update(actors=1, reward=(config.env.reward, f"{tmp_path}/more.py:odd"))
    last = train(config, str(tmp_path / "run"), jax.devices()[:1])[-1]

    episodes = [as_episode(record) for record in read_records(Workdir(tmp_path / "run"), 1)]
    capitals = dict(line.split(",") for line in EXAMPLE.with_suffix(".csv").read_text("utf-8").splitlines())
    for episode in episodes:
        (turn,) = episode.turns
        country = episode.goal.removeprefix("Name the capital of ").removesuffix(".")
        assert f"It is {capitals[country]}." in vars(turn.contexts["teacher"]).values()
        assert episode.reward == turn.response_ids.sum() % 2 == episode.won
    assert 0 < last["train/env/reward/odd"] == last["train/reward"] < 1
    assert last["val/env/reward/correct"] == 0 and last["grad_norm"] > 0


def test_a_prompt_has_the_ids_that_transformers_gives(model, tmp_path):
    chats = [[USER], [SYSTEM, USER], [USER, REPLY, USER], [SYSTEM, USER, REPLY, USER]]
    text = "<|im_start|>user\nHello"
    experiment, tokenizer = experiment_of(model, tmp_path, [*chats, text]), AutoTokenizer.from_pretrained(model)
    texts = [tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) for chat in chats]
    for task, expected in zip(experiment.tasks("train"), [*texts, text], strict=True):
        ids, _ = experiment.dialogue.task_prompt(task, [], Observation("", "", ()), "")
        assert ids.tolist() == tokenizer(expected)["input_ids"]


def test_plain_text_gets_the_start_token_that_transformers_adds_but_never_two(tmp_path):
    file = str(write_llama_model(tmp_path) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(file)
    start = ("<|start|>", backend.token_to_id("<|start|>"))
    backend.post_processor = tokenizers.processors.TemplateProcessing("<|start|> $A", special_tokens=[start])
    backend.save(file)
    experiment = experiment_of(tmp_path, tmp_path, ["Hello", "<|start|>Hello"])
    for task in experiment.tasks("train"):
        ids, _ = experiment.dialogue.task_prompt(task, [], Observation("", "", ()), "")
        assert ids.tolist() == AutoTokenizer.from_pretrained(tmp_path)("Hello")["input_ids"]


def test_a_long_prompt_is_refused_or_skipped_at_the_exact_limit(model, tmp_path):
    chats = [[USER | {"content": "é" * length}] for length in (20, 21, 1)]
    tokenizer = AutoTokenizer.from_pretrained(model)
    text = tokenizer.apply_chat_template(chats[0], tokenize=False, add_generation_prompt=True)
    limit = {"rollout.max_prompt_tokens": len(tokenizer(text)["input_ids"])}
    with pytest.raises(UserError, match=r"train/2 .*rollout\.too_long=skip"):
        experiment_of(model, tmp_path, chats, **limit)
    skipping = experiment_of(model, tmp_path, chats, **limit, **{"rollout.too_long": "skip"})
    assert [task.id for task in skipping.tasks("train")] == ["train/1", "train/3"]


def test_plain_text_has_no_message_for_the_teachers_text(model, tmp_path):
    with pytest.raises(UserError, match="train/2 is plain text"):
        experiment_of(model, tmp_path, [[USER], "Hello"], teacher_place="earlier_turn")
    chat = experiment_of(model, tmp_path, ["Hello"]).chat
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
    return Experiment(load_config(str(ROOT / "configs/base.py"), {"env.name": f"{__name__}:Bare"} | overrides))


def test_the_teacher_reads_the_tasks_own_text_or_else_the_librarys_or_else_nothing(monkeypatch):
    without, with_library = bare(), bare(**{"env.skills_dir": str(ROOT / "envs/gym/skills")})
    assert [without.skills_for(task) for task in without.tasks("train")] == ["Pull.", ""]
    assert [with_library.skills_for(task) for task in with_library.tasks("train")] == [
        "Pull.",
        *with_library.skill_texts,
    ]
    assert without.skill_texts == []
    before = without.task_fingerprints()
    monkeypatch.setattr(Bare, "hint", "Push.")
    assert bare().task_fingerprints() != before


def test_without_a_template_the_agent_sees_everything(model):
    experiment = bare(**{"model.path": str(model)})
    experiment.load_tokenizer()
    message = experiment.dialogue.prompt_format.message(
        1, [("A door.", "knock")], Observation("Enter.", "Ajar.", ("push",))
    )
    assert all(part in message for part in ("Enter.", "A door.", "knock", "Ajar.", "push", "<action>"))
