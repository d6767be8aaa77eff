"""The methods that followed PCSD and the two experimental examples, each chosen by `method` alone."""

import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from checkpoint_contents import assert_identical, contents
from tiny import ROOT, launch

from pcsd_jax.analysis.viewer import episode_page
from pcsd_jax.episodes import turns_of
from pcsd_jax.runs.episode_log import as_episode, read_records
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.settings import load_config
from pcsd_jax.training.loop import train

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """Keeps the quickstart's games out of the user's home."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


def run(method, workdir, updates):
    """Few groups have both a win and a loss at first, so this draws twice the usual number of tasks."""
    small = {"train.updates": updates, "rollout.tasks": 16, "eval.episodes": 2, "checkpoint.every": 1, "log.groups": 16}
    return train(load_config("quickstart", small | {"method": method}), str(workdir), jax.devices()[:1])


def test_distillation_alone_teaches(tmp_path):
    """A win is worth nothing, and there is no KL penalty or entropy bonus, so PCSD's own term is the whole loss."""
    fields = {"reward.win": 0.0, "loss.kl_coef": 0.0, "loss.entropy_coef": 0.0, "pcsd.coef": 1.0}
    fields |= {"train.updates": 4, "train.learning_rate": 1e-4, "eval.episodes": 64}
    first, *rows = train(load_config("quickstart", fields), str(tmp_path), jax.devices()[:1])
    assert all(row["loss/policy"] == 0 and row["loss/total"] == row["loss/distillation"] for row in rows)
    assert rows[-1]["val/success"] > first["val/success"] + 0.3


@pytest.mark.parametrize("method", ["agent_opsd", "grsd", "ocsd"])
def test_a_followup_trains_and_saves_the_factors_that_it_used(method, tmp_path):
    row = run(method, tmp_path, 1)[-1]
    assert row["grad_norm"] > 0 and row["method/scaled_turns"] > 0 and "loss/distillation" not in row
    turns = turns_of([as_episode(record) for record in read_records(Workdir(tmp_path), 1)])
    scaled = [turn for turn in turns if turn.token_advantages is not None]
    assert scaled and all(turn.contexts for turn in scaled)
    for turn in scaled:
        np.testing.assert_allclose(turn.token_advantages, turn.advantage * turn.weight, atol=1e-4)
    assert "token advantage" in episode_page(str(tmp_path))


@pytest.mark.parametrize(("example", "metric"), [("learned_gate", "gate_evidence"), ("evolving_skills", "proposed")])
def test_an_example_trains_and_repeats_an_update_whose_checkpoint_is_lost(example, metric, tmp_path):
    method = f"{ROOT}/docs/examples/{example}.py:method"
    assert run(method, tmp_path, 2)[1][f"method/{metric}"] > 0
    uninterrupted = contents(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/2")
    run(method, tmp_path, 2)
    assert_identical(contents(tmp_path), uninterrupted)


@pytest.mark.parametrize("method", ["opd", "gkd", "opsd_full", "sdpo", "sdft", "pcsd_full"])
def test_a_distillation_method_trains(method, tmp_path):
    small = {"train.updates": 1, "rollout.tasks": 2, "eval.episodes": 2, "method": method}
    teacher = {"teacher_path": "quickstart"} if method == "gkd" else {}
    row = train(load_config("quickstart", small | teacher), str(tmp_path), jax.devices()[:1])[-1]
    assert row["grad_norm"] > 0 and row["loss/distillation"] != 0 and row["steps/skipped"] == 0
    assert ("policy/clip_share" in row) == (method in ("opd", "pcsd_full"))


def test_a_divergence_and_several_epochs_resume_exactly_after_a_kill(tiny_model, tmp_path):
    flags = [f"--config={ROOT}/tests/corridor/config.py", f"--config.model.path={tiny_model}"]
    flags += ["--config.method=sdpo", "--config.teacher=ema", "--config.train.epochs=2", "--config.train.updates=3"]
    assert launch("train", *flags, f"--workdir={tmp_path}/whole").returncode == 0

    command = [sys.executable, ROOT / "launch/train.py", *flags, f"--workdir={tmp_path}/killed"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    ) as run:
        next(line for line in run.stdout if line.startswith("update 2/"))
        run.kill()
    assert "Resuming" in launch("train", *flags, f"--workdir={tmp_path}/killed").stdout
    assert_identical(contents(tmp_path / "killed"), contents(tmp_path / "whole"))
