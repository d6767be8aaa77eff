"""A method with every optional part and an EMA teacher, through a kill, an export, several devices and a pod."""

import os
import signal

import jax
import numpy as np
import pytest
from checkpoint_contents import assert_identical, contents
from hardware.test_pod import finish, start_pod
from safetensors.numpy import load_file
from tiny import ROOT, launch, tiny_config

from pcsd_jax.runs.export import export
from pcsd_jax.training.loop import train

SETTINGS = {"method": f"{ROOT}/tests/every_part.py:method", "teacher": "ema", "teacher_decay": 0.5, "train.updates": 4}


def flags(model, workdir):
    fields = [f"--config.{name}={value}" for name, value in (SETTINGS | {"model.path": model}).items()]
    return [f"--config={ROOT}/tests/corridor/config.py", f"--workdir={workdir}", *fields]


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    train(tiny_config(tiny_model, **SETTINGS), str(workdir), jax.devices()[:1])
    return workdir


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(tiny_model, finished, tmp_path):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "KILL_IN_UPDATE": "4"}
    killed = launch("train", *flags(tiny_model, tmp_path), env=environment, timeout=900)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    at_the_kill = contents(tmp_path)
    assert at_the_kill["host state"]["proposed"] and at_the_kill["method"]["params"]["coefficients"].all()

    train(tiny_config(tiny_model, **SETTINGS), str(tmp_path), jax.devices()[:1])
    resumed = contents(tmp_path)
    assert set(resumed) == {"weights", "optimizer", "teacher", "method", "host state", "metrics"}
    assert_identical(resumed, contents(finished))


def test_the_export_holds_the_policy_and_nothing_else(tiny_model, finished, tmp_path):
    export(finished, str(tmp_path / "model"))
    exported, saved = load_file(tmp_path / "model/model.safetensors"), contents(finished)
    assert exported.keys() == load_file(tiny_model / "model.safetensors").keys()

    def has_the_embedding(tree):
        return any(np.array_equal(exported["model.embed_tokens.weight"], x) for x in jax.tree.leaves(saved[tree]))

    assert has_the_embedding("weights") and not has_the_embedding("teacher")


def assert_close(workdir, reference):
    ours, theirs = contents(workdir), contents(reference)
    assert ours["host state"] == theirs["host state"]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5), ours["method"], theirs["method"])
    for row, expected in zip(ours["metrics"], theirs["metrics"], strict=True):
        names = [name for name in row | expected if not name.startswith("hardware/")]
        assert {x: row[x] for x in names} == pytest.approx({x: expected[x] for x in names}, rel=1e-3, abs=1e-5)


@pytest.mark.slow
def test_pmap_gives_what_one_device_does(tiny_model, finished, tmp_path):
    train(tiny_config(tiny_model, parallel="pmap", **SETTINGS), str(tmp_path), jax.devices()[:2])
    assert_close(tmp_path, finished)


@pytest.mark.slow
def test_fsdp_over_two_processes_gives_what_one_device_does(tiny_model, finished, tmp_path):
    command = [ROOT / "launch/train.py", *flags(tiny_model, tmp_path), "--config.parallel=fsdp"]
    leader, other = finish(start_pod([command] * 2), timeout=900)
    assert (leader.returncode, other.returncode) == (0, 0), leader.stderr + other.stderr
    assert "4 × cpu" in leader.stdout
    assert_close(tmp_path, finished)
