"""Whole runs of the corridor game: what they write, and how they survive faults."""

import errno
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import numpy as np
import psutil
import pytest
from corridor_runs import UPDATES, train
from etils import epath
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import ROOT, launch, reproducible, tiny_config, write_model

from pcsd_jax.episodes import turns_of
from pcsd_jax.errors import Stopped, UserError
from pcsd_jax.learning.step import Learner
from pcsd_jax.runs.checkpoints import Checkpoints
from pcsd_jax.runs.episode_log import load_episodes, read_records, saved_updates
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.identity import default_workdir
from pcsd_jax.runs.metrics import checkpoint_updates, read_metrics
from pcsd_jax.training.evaluation import evaluate
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.state import initial_snapshot, trained_shapes
from pcsd_jax.training.trainer import Trainer
from pcsd_jax.weighting import pcsd_weights


def flags(model, workdir):
    config = ROOT / "tests/corridor/config.py"
    return [
        f"--config={config}",
        f"--config.model.path={model}",
        f"--config.train.updates={UPDATES}",
        f"--workdir={workdir}",
    ]


def weights(workdir, update=None):
    folder = Workdir(workdir)
    experiment = set_up(folder.config(), jax.devices()[:1], folder)
    if update == 0:
        first = initial_snapshot(experiment.plan, experiment.method, experiment.tensors, experiment.start)
        return jax.device_get(first.state.trained)
    return jax.device_get(Checkpoints(folder).weights(trained_shapes(experiment.plan), update)[1])


def assert_same_run(workdir, reference):
    def untimed(path):
        return list(map(reproducible, read_metrics(Workdir(path))))

    assert untimed(workdir) == untimed(reference)
    jax.tree.map(np.testing.assert_array_equal, weights(workdir), weights(reference))


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("runs") / "my run"
    result = launch("train", *flags(tiny_model, workdir))
    assert result.returncode == 0, result.stderr
    return workdir, result.stdout


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")


def test_a_run_logs_saves_and_says_how_to_evaluate_it(finished):
    workdir, printed = finished
    rows = read_metrics(Workdir(workdir))
    assert [row["update"] for row in rows] == list(range(UPDATES + 1))
    assert [row["update"] for row in rows if "val/success" in row] == [0, 2, 4, 6, 8]
    assert {"train/success", "loss/total", "grad_norm", "distill/gate_ratio", "time/rollout"} < set(rows[1])
    assert rows[1]["distill/gap_mean"] != 0 and rows[1]["policy/sampler_mismatch"] < 1e-5
    events = EventAccumulator(str(workdir / "tensorboard")).Reload().Scalars("loss/total")
    assert [(x.step, x.value) for x in events] == [(x["update"], pytest.approx(x["loss/total"])) for x in rows[1:]]
    assert {"versions", "commit", "fingerprints"} < set(json.loads((workdir / "config.json").read_text()))
    # Weight decay alone would move a weight by under 0.0002 in these steps, and one AdamW step moves it by 0.001.
    moved = jax.tree.map(lambda a, b: np.abs(a - b).max(), weights(workdir), weights(workdir, 0))
    assert min(jax.tree.leaves(moved)) > 1e-3
    assert "ETA" in printed and printed.splitlines()[-1].endswith(f"evaluate.py --workdir='{workdir}'")

    assert saved_updates(Workdir(workdir)) == [1, UPDATES]
    record = read_records(Workdir(workdir), 1)[0]
    turn = load_episodes(workdir, 1)[0].turns[0]
    assert len(record["turns"][0]["tokens"]) == len(turn.response_ids) and "task" in record["turns"][0]["prompt"]
    np.testing.assert_allclose(turn.weight, pcsd_weights(turn.gap, np.ones_like(turn.gap)), atol=1e-3)
    # In the first update the policy is still the reference, and its first steps use gaps to the old log-probs.
    turns = turns_of(load_episodes(workdir, 1))
    np.testing.assert_allclose(turn.ref_logp, turn.old_logp, atol=1e-4)
    assert any(np.allclose(x.teacher_logp - x.old_logp, x.gap, atol=1e-4) and x.gap.any() for x in turns)
    assert max(len(line) for line in printed.splitlines() if line.startswith("update")) <= 120


def test_evaluation_plays_every_task_and_ignores_the_batch_size(copy):
    result = launch("evaluate", f"--workdir={copy}", "--repeats=3")
    assert result.returncode == 0 and "95% interval" in result.stdout, result.stderr
    saved = json.loads((copy / f"evaluations/valid-update{UPDATES}-x3.json").read_text())
    assert sorted(x["task"] for x in saved["episodes"]) == sorted([f"valid/{n}" for n in range(6)] * 3)
    assert list(saved["summary"]) == ["Near", "Far", "Overall"] and 0 < saved["summary"]["Overall"]["success"] < 1
    config = Workdir(copy).config()
    config.rollout.slots = 1
    assert evaluate(copy, "valid", repeats=3, config=config)[0]["episodes"] == saved["episodes"]


def interrupt(model, workdir, when, number):
    """Signals a run once `when()` holds, and checks that it leaves no actor behind."""
    command = [sys.executable, ROOT / "launch/train.py", *flags(model, workdir)]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    with psutil.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
        while not when():
            assert run.poll() is None, run.stderr.read()
            time.sleep(0.002)
        run.suspend()
        actors = run.children(recursive=True)
        run.send_signal(number)
        run.resume()
        errors = run.stderr.read()  # ends once no actor holds the pipe
        status = run.wait(120)
    alive = psutil.wait_procs(actors, timeout=1)[1]
    assert actors and all(actor.status() == psutil.STATUS_ZOMBIE for actor in alive) and "Traceback" not in errors
    return status


@pytest.mark.slow
def test_killed_during_a_save_then_terminated_a_run_ends_exactly_as_if_left_alone(tiny_model, finished, tmp_path):
    def saving():
        return any((tmp_path / "checkpoints").glob("[2-9].*tmp*"))

    def logged_more():
        return len(read_metrics(Workdir(tmp_path))) > 4

    assert interrupt(tiny_model, tmp_path, saving, signal.SIGKILL) == -signal.SIGKILL
    assert interrupt(tiny_model, tmp_path, logged_more, signal.SIGTERM) == 128 + signal.SIGTERM
    assert len(read_metrics(Workdir(tmp_path))) <= UPDATES
    train(tiny_model, tmp_path)
    assert_same_run(tmp_path, finished[0])


@pytest.fixture
def without_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.slow
def test_a_signal_in_any_phase_keeps_the_last_finished_update(
    tiny_model, finished, tmp_path, monkeypatch, without_nohup
):
    """Once steps have overwritten weights that are not saved, as in the last case, their update is finished first."""
    minibatches = itertools.count()
    moments = [
        (Trainer, "play", lambda trainer: trainer.snapshot.update == 1, 1, signal.SIGINT),
        (Trainer, "score", lambda trainer, _: trainer.snapshot.update == 2, 2, signal.SIGHUP),
        (Trainer, "validate", lambda trainer: trainer.snapshot.update == 4, 4, signal.SIGINT),
        (
            Learner,
            "accumulate",
            lambda learner, state, samples, update, *_: update == 6 and next(minibatches) == 1,
            6,
            signal.SIGINT,
        ),
    ]
    for owner, name, is_the_moment, kept, number in moments:
        original = getattr(owner, name)

        def signalling(self, *args, original=original, is_the_moment=is_the_moment, number=number):
            if is_the_moment(self, *args):
                signal.raise_signal(number)
            return original(self, *args)

        with monkeypatch.context() as patch, pytest.raises(Stopped):
            patch.setattr(owner, name, signalling)
            train(tiny_model, tmp_path, checkpoint__every=0)
        assert max(int(folder.name) for folder in (tmp_path / "checkpoints").iterdir()) == kept
    train(tiny_model, tmp_path)
    assert_same_run(tmp_path, finished[0])


FAILING_ADVANTAGE = """
import itertools
from pcsd_jax.objective.advantages import ADVANTAGES

calls = itertools.count()

def advantage(group, config):
    if next(calls) == 2 * config.rollout.tasks:  # The first group of the third update.
        raise ValueError("a bug of the user's")
    return ADVANTAGES["episode"](group, config)
"""


def test_an_error_between_checkpoints_keeps_the_last_finished_update(tiny_model, finished, tmp_path):
    (tmp_path / "mine.py").write_text(FAILING_ADVANTAGE)
    settings = {"advantage": f"{tmp_path}/mine.py:advantage", "checkpoint__every": 0}
    with pytest.raises(ValueError, match="a bug"):
        train(tiny_model, tmp_path, **settings)
    assert checkpoint_updates(Workdir(tmp_path)) == [2] and "a bug of the user's" in (tmp_path / "log.txt").read_text()
    train(tiny_model, tmp_path, **settings)
    assert_same_run(tmp_path, finished[0])


@pytest.mark.slow
def test_slow_and_crashing_actors_change_nothing(tiny_model, finished, tmp_path, monkeypatch, warnings):
    monkeypatch.setenv("CORRIDOR_CRASH_MARKER", str(tmp_path / "crashed"))
    train(tiny_model, tmp_path, env__actors=3)
    assert "'train/7' crashed" in warnings.text
    assert_same_run(tmp_path, finished[0])


@pytest.mark.parametrize("damage", ["truncated", "a flipped byte"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tiny_model, finished, copy, warnings, damage):
    files = [file for file in (copy / f"checkpoints/{UPDATES}/weights").rglob("*") if file.is_file()]
    file = max(files, key=lambda file: file.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content[:100] if damage == "truncated" else content)
    train(tiny_model, copy)
    assert "is damaged" in warnings.text and f"checkpoints/{UPDATES}" in warnings.text
    assert_same_run(copy, finished[0])


def test_a_full_disk_keeps_the_last_good_checkpoint(tiny_model, finished, copy, monkeypatch):
    path_type = type(epath.Path("."))
    write_text = path_type.write_text

    def full(path, *args, **kwargs):
        if "metrics_row" in str(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_text(path, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"No space left.*Earlier checkpoints are kept"):
        patch.setattr(path_type, "write_text", full)
        train(tiny_model, copy, train__updates=UPDATES + 3, checkpoint__keep=1)
    jax.tree.map(np.testing.assert_array_equal, weights(copy), weights(finished[0]))
    assert [row["update"] for row in train(tiny_model, copy, train__updates=UPDATES + 1)] == list(range(UPDATES + 2))


def test_a_checkpoint_that_is_out_of_reach_is_not_called_damaged(tiny_model, copy, monkeypatch):
    monkeypatch.setattr("orbax.checkpoint.Checkpointer.restore", Mock(side_effect=ValueError("UNAVAILABLE: 503")))
    with pytest.raises(UserError, match="Cannot reach"):
        train(tiny_model, copy)
    assert (copy / f"checkpoints/{UPDATES}").is_dir()


def test_a_resume_warns_of_a_small_disk_and_remembers_the_earlier_commit(tiny_model, copy, monkeypatch, warnings):
    first = Workdir(copy).read_json("config.json")["commit"]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setenv("PCSD_COMMIT", "abc")
    train(tiny_model, copy, train__updates=UPDATES + 1)
    stored = Workdir(copy).read_json("config.json")
    assert stored["commit"] == "abc" and [x["commit"] for x in stored["earlier"]] == [first]
    assert "Lower checkpoint.keep" in warnings.text


def test_a_second_run_on_a_live_workdir_is_refused(tiny_model, copy):
    with Workdir(copy).claim(), pytest.raises(UserError, match="Another run"):
        train(tiny_model, copy)


def test_a_changed_experiment_is_refused_with_the_difference(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    skills = shutil.copytree(ROOT / "tests/corridor/skills", tmp_path / "skills")
    settings = {"env__skills_dir": str(skills), "train__updates": 1}
    train(model, tmp_path / "run", **settings)
    with pytest.raises(UserError, match=r"config\.pcsd\.coef: 0\.01 → 0\.5"):
        train(model, tmp_path / "run", **settings, pcsd__coef=0.5)
    (skills / "far.md").write_text("wait")
    write_model(model, seed=1)
    with pytest.raises(UserError, match=r"(?s)contents of the skills.*contents of the model"):
        train(model, tmp_path / "run", **settings)


def test_the_default_workdir_changes_only_with_what_a_resume_may_not_change(tiny_model):
    def name(**overrides):
        return default_workdir("configs/corridor.py", tiny_config(tiny_model, **overrides))

    assert name().startswith("runs/corridor-pcsd-seed0-")
    assert name() == name(train__updates=99, parallel="pmap") != name(pcsd__coef=0.5)


def test_the_console_and_the_log_file_show_each_update_and_checkpoint(finished):
    workdir, printed = finished
    row, lines = read_metrics(Workdir(workdir))[3], printed.splitlines()
    (line,) = (line for line in lines if line.startswith("update 3/8  "))
    shown = [
        f"KL {row['policy/kl']:.3f}",
        f"entropy {row['policy/entropy']:.2f}",
        f"format {row['train/valid_format']:.0%}",
        f"length {row['train/response_tokens']:.0f}",
    ]
    assert [part for part in shown if part not in line] == []
    assert printed.index("Compiling") < printed.index("update 0/8")
    assert [line.split()[1] for line in lines if line.startswith("Checkpoint")] == list("12345678")
    logged = [line.split("  ", 1)[1] for line in (workdir / "log.txt").read_text().splitlines()]
    assert [line for line in logged if not line.startswith("warning: ")] == [line for line in lines if line]


def test_the_docs_name_every_metric(finished):
    page = (ROOT / "docs/runs.md").read_text()
    names = {name for row in read_metrics(Workdir(finished[0])) for name in row if "/success/" not in name}
    short = {name: re.sub("^(train|val|time|speed)/", "", name) for name in names}
    assert [name for name in names if f"`{name}`" not in page and f"`{short[name]}`" not in page] == []


def test_a_branch_takes_the_weights_and_keeps_the_original_teacher(tiny_model, finished, copy, tmp_path, monkeypatch):
    seen, score = {}, Trainer.score

    def spying(self, episodes):
        seen[self.snapshot.update] = jax.device_get((self.teacher_weights(), self.snapshot.state.optimizer))
        return score(self, episodes)

    monkeypatch.setattr(Trainer, "score", spying)
    settings = {"start_from": f"{copy}/checkpoints/{UPDATES - 1}", "train__learning_rate": 0.0}
    train(tiny_model, tmp_path / "branch", train__updates=1, **settings)
    start = weights(copy, UPDATES - 1)
    jax.tree.map(np.testing.assert_array_equal, weights(tmp_path / "branch", 0), start)
    shutil.rmtree(copy)  # A branch that has a checkpoint of its own needs the other run no more.
    rows = train(tiny_model, tmp_path / "branch", train__updates=2, **settings)

    teacher, optimizer = seen[0]
    jax.tree.map(np.testing.assert_array_equal, weights(tmp_path / "branch"), start)
    jax.tree.map(np.testing.assert_array_equal, teacher, weights(finished[0], 0))
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(optimizer))
    # The weights never move here, so the KL would be 0 if the reference were the checkpoint.
    assert [row["update"] for row in rows] == [0, 1, 2] and rows[1]["policy/kl"] > 1e-4


@pytest.mark.parametrize(
    ("suffix", "settings", "message"),
    [
        ("/episodes", {}, "no run's folder"),
        ("/checkpoints/1", {}, r"has the checkpoints \[.*7, 8\]"),
        ("", {"model__lora_rank": 2}, "model.lora_rank=0"),
    ],
)
def test_a_start_that_does_not_suit_is_refused_at_once(tiny_model, finished, tmp_path, suffix, settings, message):
    with pytest.raises(UserError, match=message):
        train(tiny_model, tmp_path / "branch", start_from=f"{finished[0]}{suffix}", **settings)
    assert not (tmp_path / "branch").exists()
