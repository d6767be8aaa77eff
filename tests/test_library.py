"""The names at the package's root: a loop of one's own, `on_update`, and what a run starts from."""

import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from tiny import reproducible, tiny_config

import pcsd_jax as pcsd
from pcsd_jax.episodes import turns_of
from pcsd_jax.training import sft

ONE_DEVICE = jax.devices()[:1]


def test_the_root_offers_every_name_and_imports_jax_only_for_those_that_need_it():
    assert all(getattr(pcsd, name) for name in pcsd.__all__)
    script = "import sys, pcsd_jax as p; p.load_config('quickstart'), p.Task, p.load_episodes, p.check_environment\n"
    subprocess.run([sys.executable, "-c", script + "assert 'jax' not in sys.modules"], check=True)


def test_a_loop_of_ones_own_gives_the_rows_of_train_which_on_update_can_stop(tiny_model, tmp_path):
    config = tiny_config(tiny_model, train__updates=9, eval__every=0, checkpoint__every=0)
    config.method = pcsd.Method(weighting=lambda gap, mask, config: 0.25)
    rows = pcsd.train(config, tmp_path, ONE_DEVICE, on_update=lambda row: row["update"] == 2)
    assert len(rows) == 3 and [folder.name for folder in (tmp_path / "checkpoints").iterdir()] == ["2"]

    with pcsd.Trainer(config, ONE_DEVICE) as trainer:
        before = trainer.weights()
        with pytest.raises(pcsd.UserError, match="scored"):
            trainer.step(trainer.play())
        own = [trainer.step(trainer.score(trainer.play())) for _ in range(2)]
    assert [reproducible(row) for row in own] == [reproducible(row) for row in rows[1:]]
    assert own[0]["distill/weight_mean"] == 0.25 and rows[1].keys() - own[0].keys() <= {"time/checkpoint"}
    assert any(jax.tree.leaves(jax.tree.map(lambda a, b: (a != b).any(), before, trainer.weights())))

    config.method = pcsd.Method(weighting=lambda gap, mask, config: 0.5)
    with pytest.raises(pcsd.UserError, match=r"config\.method: its code"):
        pcsd.train(config, tmp_path, ONE_DEVICE)


def test_a_teacher_that_would_read_nothing_is_refused_before_any_download(tmp_path):
    fields = {"env.train_data": [{"prompt": "One"}, {"prompt": "Two"}], "env.reward": lambda completions: [0.0]}
    with pytest.raises(pcsd.UserError, match=r"env\.privileged.*method=grpo"):
        pcsd.train(pcsd.load_config("dataset", fields | {"model.path": "/no such model"}), tmp_path / "run")


@pytest.mark.parametrize(("rank", "teacher"), [(0, "frozen"), (2, "ema")])
def test_a_warm_start_is_the_reference_and_the_teacher(tiny_model, tmp_path, rank, teacher):
    chat = {"messages": [{"role": "user", "content": "task"}, {"role": "assistant", "content": "left left"}]}
    (tmp_path / "chats.jsonl").write_text(json.dumps(chat))
    fields = {"model.path": str(tiny_model), "model.lora_rank": rank, "sft.data": str(tmp_path / "chats.jsonl")}
    fields |= {"train.updates": 2, "train.learning_rate": 0.05, "train.minibatch_rows": 1}
    sft.train(pcsd.load_config("sft", fields), str(tmp_path / "sft"), ONE_DEVICE)

    config = tiny_config(tiny_model, start_from=str(tmp_path / "sft"), model__lora_rank=rank, teacher=teacher)
    config.method = pcsd.Method(context=lambda episode, group, skills: "")
    with pcsd.Trainer(config, ONE_DEVICE) as trainer:
        turns = turns_of(trainer.score(trainer.play()))
    for turn in turns:
        np.testing.assert_allclose([turn.ref_logp, turn.teacher_logp], [turn.sampler_logp] * 2, atol=1e-4)
    if rank:
        return
    # The run has its own copy, so it goes on alike after the supervised run is gone.
    whole = pcsd.train(config, tmp_path / "whole", ONE_DEVICE)
    pcsd.train(config, tmp_path / "resumed", ONE_DEVICE, on_update=lambda row: row["update"] == 1)
    shutil.rmtree(tmp_path / "sft")
    assert reproducible(pcsd.train(config, tmp_path / "resumed", ONE_DEVICE)[-1]) == reproducible(whole[-1])


def test_a_branch_holds_out_its_parents_rows_and_a_reward_may_lie_in_the_workdir(tiny_model, tmp_path):
    (tmp_path / "parent").mkdir()
    (tmp_path / "parent/reward.py").write_text("def one(completions): return [1.0 for _ in completions]")
    fields = {"model.path": str(tiny_model), "method": "grpo", "train.updates": 1, "eval.episodes": 2, "env.actors": 1}
    fields |= {"rollout.tasks": 1, "rollout.group_size": 2, "rollout.max_prompt_tokens": 64, "env.prompt": "{q}"}
    fields |= {"env.train_data": [{"q": "left " * n} for n in range(1, 41)], "rollout.max_response_tokens": 4}
    fields |= {"env.reward": f"{tmp_path}/parent/reward.py:one"}
    for _ in range(2):
        pcsd.train(pcsd.load_config("dataset", fields), tmp_path / "parent", ONE_DEVICE)
    with pytest.raises(pcsd.UserError, match="in its own folder") as refusal:
        pcsd.evaluate(tmp_path / "parent")
    trusted = str(refusal.value).partition("--config.env.reward=")[2].removesuffix(".")
    (parent,) = pcsd.evaluate(tmp_path / "parent", overrides={"env.reward": trusted})
    assert parent["changes"] == []

    branch = pcsd.load_config("dataset", fields | {"env.prompt": "task {q}", "start_from": str(tmp_path / "parent")})
    pcsd.train(branch, tmp_path / "branch", ONE_DEVICE)
    shutil.rmtree(tmp_path / "parent/checkpoints")
    (tmp_path / "parent/config.json").unlink()
    with pcsd.load_agent(tmp_path / "branch") as agent:
        assert {task.id for task in agent.tasks("valid")} == {x["task"] for x in parent["episodes"]}
