"""Supervised training against a plain cross-entropy over whole chats, and its runs from start to export."""

import json
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from chat_models import write_chat_model
from tiny import ROOT, plain_forward, reproducible, tiny_config

from pcsd_jax.commands import main
from pcsd_jax.errors import Stopped, UserError
from pcsd_jax.learning.step import Learner
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.weights import TensorFiles
from pcsd_jax.runs.export import export
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import checkpoint_updates
from pcsd_jax.training import loop, sft
from pcsd_jax.training.demonstrations import read_demonstrations
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.plan import make_plan
from pcsd_jax.training.state import initial_snapshot

CHATS = [["Hi", "Hello", "Left?", "No", "Right?", "Yes, go"], ["Hi", "Good day"], ["Count", "1 2 3", "On", "4"]]
TURNS = 6


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"))


def write_chats(file, chats):
    roles = ["user", "assistant"] * 3
    records = [{"messages": [{"role": roles[i], "content": text} for i, text in enumerate(chat)]} for chat in chats]
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return (str(file),)


@pytest.fixture(scope="module")
def make_config(model, tmp_path_factory):
    data = write_chats(tmp_path_factory.mktemp("data") / "chats.jsonl", CHATS)

    def make(**overrides):
        # The sampling temperature must not reach the loss.
        fields = {"sft__data": data, "rollout__max_prompt_tokens": 128, "rollout__temperature": 0.5}
        return tiny_config(model, **fields | {"train__minibatch_rows": TURNS} | overrides)

    return make


def whole_chats(model):
    """Ids [chats, length] of ChatML that is written out by hand, and a mask of the assistant's tokens."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    ids, mask = np.zeros((2, len(CHATS), 128), int)
    for row, chat in enumerate(CHATS):
        parts = [("<|im_start|>system\nBe of use.<|im_end|>", 0)]
        for question, answer in zip(chat[::2], chat[1::2], strict=True):
            parts += [(f"\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n", 0)]
            parts += [(f"{answer}<|im_end|>", 1)]
        tokens = [(token, learnt) for text, learnt in parts for token in tokenizer.encode(text).ids]
        ids[row, : len(tokens)], mask[row, : len(tokens)] = np.transpose(tokens)
    return ids, mask.astype(bool)


@pytest.mark.parametrize(
    ("family", "parallel", "devices", "lora_rank"),
    [
        ("llama", "pmap", 2, 0),
        ("llama", "fsdp", 4, 0),
        ("llama", "fsdp", 2, 2),
        pytest.param("qwen3_5", "fsdp", 2, 2, marks=pytest.mark.slow),
    ],
)
def test_loss_and_gradient_are_a_plain_cross_entropys(tmp_path, make_config, family, parallel, devices, lora_rank):
    model = write_chat_model(tmp_path, family=family)
    config = make_config(model__path=str(model), parallel=parallel, model__lora_rank=lora_rank, train__micro_tokens=128)
    plan, chat = make_plan(config, jax.devices()[:devices]), Chat(model)
    tensors, rows = TensorFiles(model, plan.spec), read_demonstrations(config, chat).rows
    learner, trained = (
        sft.build_learner(plan, chat, tensors, rows),
        initial_snapshot(plan, sft.IMITATION, tensors).state,
    )
    state = trained._replace(trained=jax.tree.map(lambda x: x + 0.01, trained.trained))  # LoRA's B starts at zero.
    frozen, (ids, mask) = {"params": jax.device_get(tensors.load(plan.frozen_shapes()["params"]))}, whole_chats(model)

    def cross_entropy(trained):
        hidden, head, _ = plain_forward(plan.model(chat.size), frozen | trained, ids)
        losses = optax.softmax_cross_entropy_with_integer_labels(hidden[:, :-1] @ head[: chat.size].T, ids[:, 1:])
        return losses.mean(where=mask[:, 1:])

    loss, grads = jax.jit(jax.value_and_grad(cross_entropy))(jax.device_get(state.trained))
    found, _, values = learner.gradient(state, [sft.Sample(row.prompt_ids, row.response_ids) for row in rows], 1)
    assert np.concatenate([x["loss/total"] for x in values.values()]).mean() == pytest.approx(float(loss), rel=1e-5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5), found, grads)


RUN = {"train__optimizer": "muon", "train__learning_rate": 0.01, "sft__steps": 2, "train__minibatch_rows": 4}
RUN |= {"sft__epochs": 5.0, "checkpoint__every": 0, "env__name": ""}


def train(config, folder):
    return sft.train(config, str(folder), jax.devices()[:1])


@pytest.fixture(scope="module")
def finished(make_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, train(make_config(**RUN), folder)


def exported(run, out):
    export(run, str(out))
    return safetensors.numpy.load_file(out / "model.safetensors")


def test_a_run_learns_for_its_epochs_and_computes_a_chats_history_once(finished):
    rows = finished[1]
    assert [row["epoch"] for row in rows] == pytest.approx([update * 8 / TURNS for update in (1, 2, 3, 4)])
    assert rows[-1]["loss/total"] < rows[0]["loss/total"] - 0.5
    assert all(row["hardware/computed_per_token"] * (1 - row["hardware/padding"]) < 0.8 for row in rows)


def test_a_terminated_run_resumes_exactly(make_config, finished, tmp_path, monkeypatch):
    take_steps, run = Learner.take_steps, tmp_path / "run"

    def terminated_in_update_3(self, state, samples, batches, update):
        if update == 3:
            signal.raise_signal(signal.SIGTERM)
        return take_steps(self, state, samples, batches, update)

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Learner, "take_steps", terminated_in_update_3)
        train(make_config(**RUN), run)
    assert checkpoint_updates(Workdir(run)) == [2]
    assert list(map(reproducible, train(make_config(**RUN), run))) == list(map(reproducible, finished[1]))
    np.testing.assert_equal(exported(run, tmp_path / "resumed"), exported(finished[0], tmp_path / "straight"))


def test_the_command_trains_adapters_whose_export_is_a_model_for_rl(model, make_config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_chats(tmp_path / "chats.jsonl", CHATS)
    fields = {"model.path": model, "sft.data": data[0], "model.lora_rank": 2, "train.updates": 1}
    command = ["sft", "--config=quickstart", "--config.rollout.max_prompt_tokens=128", "--config.train.micro_tokens=64"]
    command += ["--config.env.name=", *(f"--config.{name}={value}" for name, value in fields.items())]
    main(command)
    (run,) = (tmp_path / "runs").glob("quickstart-sft-seed0-*")
    exported(run, tmp_path / "warm")
    warm, cold = (set_up(tiny_config(folder)).tensors.fingerprint() for folder in (tmp_path / "warm", model))
    assert warm != cold

    write_chats(tmp_path / "chats.jsonl", CHATS[:2])
    with pytest.raises(UserError, match="contents of the demonstrations"):
        train(Workdir(run).config(), run)


@pytest.mark.parametrize(
    ("start", "fields", "cause"),
    [
        (sft.train, {"sft__data": ()}, "nothing to imitate"),
        (sft.train, {"start_from": "other"}, "Export that run"),
        (sft.train, {"train__epochs": 3}, "set sft.epochs"),
        (sft.train, {"train__optimizer": "muon"}, "Muon needs whole matrices"),
        (loop.train, {}, "RL reads no demonstrations"),
    ],
)
def test_a_config_that_cannot_work_leaves_no_folder(make_config, tmp_path, start, fields, cause):
    with pytest.raises(UserError, match=cause):
        start(make_config(**fields), str(tmp_path / "run"), jax.devices()[:2])
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_released_run_whose_ids_are_now_corrected_cannot_resume(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/86378a1", tmp_path / "released"))
    stored = json.loads(Path("resumed.json").read_text())["supervised"]
    resume, chats = [*stored["command"], "--config.train.updates=2"], Path("chats.jsonl").read_text()
    # That release ignored this mark, so with it the run would have been the same.
    Path("chats.jsonl").write_text(chats.replace('"wait"', '"wait", "loss": false'))
    with pytest.raises(SystemExit) as refusal:
        main(resume)
    assert "contents of the demonstrations" in f"{refusal.value} {capsys.readouterr().err}"
    main(["evaluate", "--workdir=runs/supervised"])
    main(["export", "--workdir=runs/supervised", "--out=exported"])
    assert any(Path("runs/supervised/evaluations").glob("*.json")) and Path("exported/model.safetensors").is_file()

    Path("chats.jsonl").write_text(chats)
    main(resume)
    row = json.loads(Path("runs/supervised/metrics.jsonl").read_text().splitlines()[-1])
    assert row["update"] == 2 and row["loss/total"] == pytest.approx(stored["update2"]["loss/total"], rel=1e-4)
