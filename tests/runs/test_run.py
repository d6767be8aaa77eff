"""What an open run saves, keeps and says. Small arrays and made-up metrics stand in for a trainer."""

import contextlib
import logging
import shutil
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import Episode, ScoredTurn
from pcsd_jax.errors import UserError
from pcsd_jax.learning.step import State
from pcsd_jax.runs.checkpoints import Checkpoints, Snapshot
from pcsd_jax.runs.episode_log import load_episodes
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import checkpoint_updates, find_update, read_metrics
from pcsd_jax.runs.run import Run
from pcsd_jax.settings import load_config

CHAT = SimpleNamespace(text=lambda ids, controls: "text", pieces=lambda ids: ["piece"] * len(ids))


def snapshot(update):
    state = State({"w": jnp.float32(update)}, {"count": jnp.int32(update)}, jnp.int32(0), None, None)
    return Snapshot(update, state, None, None, {"update": update, "time/total": 1.0})


@contextlib.contextmanager
def opened(folder, updates, on_update=None, **settings):
    fields = {"train.updates": updates, "checkpoint.every": 1} | {f"checkpoint.{x}": y for x, y in settings.items()}
    with Run(load_config("quickstart", fields), folder, on_update) as run:
        logging.getLogger("pcsd_jax.somewhere").warning("A warning during set-up.")
        run.resume(snapshot(0), {}, "a CPU")
        with run.saving_at_the_end():
            yield run


def train(folder, scores, **settings):
    """`scores` are the validations from update 1 on. Returns the checkpoints that are left."""
    with opened(folder, len(scores), **settings) as run:
        while not run.is_finished:
            run.add_state(after := snapshot(run.update + 1))
            run.add_row(after.metrics | {"val/score": scores[run.update - 1], "bad": float("nan")})
    return checkpoint_updates(Workdir(folder))


@pytest.mark.parametrize("every", [1, 5])
def test_by_default_the_best_checkpoint_outlives_a_collapse_and_is_found_by_name(tmp_path, every):
    assert train(tmp_path, [50, 95, 72, 5, 5, 5], every=every) == [2, 5, 6]
    run = Workdir(tmp_path)
    update, weights = Checkpoints(run).weights(snapshot(0).state.trained, "best")
    assert update == weights["w"] == 2 and [find_update(run, x) for x in (None, "best", "5")] == [6, 2, 5]
    assert "bad" not in read_metrics(run)[0]


def test_a_resume_deletes_no_checkpoint_that_earlier_settings_kept(tmp_path):
    scores = [9, 1, 1, 1, 1]
    assert train(tmp_path, scores, keep=3) == [1, 3, 4, 5]
    assert train(tmp_path, [*scores, 1, 1], keep=1, keep_best=False) == [1, 3, 4, 5, 7]
    assert train(tmp_path, [*scores, 1, 1, 1], keep=1, keep_best=False) == [1, 3, 4, 5, 8]


def test_a_resume_with_the_same_settings_goes_on_deleting(tmp_path):
    assert train(tmp_path, [1, 2]) == [1, 2]
    (tmp_path / "checkpoints/3.orbax-checkpoint-tmp").mkdir()
    assert train(tmp_path, [1, 2, 3, 4]) == [3, 4] and len(list((tmp_path / "checkpoints").iterdir())) == 2


def test_moving_the_checkpoints_away_destroys_no_result(tmp_path, warnings):
    train(tmp_path, [1, 2, 3])
    results = [tmp_path / "metrics.jsonl", *(tmp_path / "tensorboard").iterdir()]
    before = {file.relative_to(tmp_path): file.read_bytes() for file in results}
    shutil.move(tmp_path / "checkpoints", tmp_path / "moved")
    train(tmp_path, [7])
    (aside,) = (tmp_path / "set-aside").iterdir()
    assert {name: (aside / name).read_bytes() for name in before} == before and str(aside) in warnings.text
    assert [row["val/score"] for row in read_metrics(Workdir(tmp_path))] == [7]


def test_a_save_that_cannot_be_read_back_replaces_no_checkpoint(tmp_path):
    train(tmp_path, [1], keep=1, keep_best=False)
    with pytest.raises(UserError, match="only just saved"), opened(tmp_path, 3, keep=1, keep_best=False) as run:
        run.add_state(snapshot(2))
        run._checkpoints._writer.wait_until_finished()
        (tmp_path / "checkpoints/2/weights/manifest.ocdbt").unlink()
        run.add_row(snapshot(2).metrics)
    with opened(tmp_path, 3, keep=1, keep_best=False) as run:
        assert run.update == 1


@pytest.mark.parametrize("name", ["[2027] agents", "back\\slash", "a**b"])
def test_a_folder_where_checkpoints_would_be_unreadable_is_refused_at_the_start(tmp_path, monkeypatch, name):
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / name)
    with pytest.raises(UserError, match="Rename that folder"):
        Run(load_config("quickstart"), "runs/mine")
    assert not any((tmp_path / name).iterdir())


def test_on_update_ends_a_run_with_a_checkpoint_and_the_log_has_the_warnings_of_set_up(tmp_path):
    assert train(tmp_path, [3, 2, 1, 1], every=0, on_update=lambda row: row["val/score"] < 3) == [1, 2]
    assert "warning: A warning during set-up." in (tmp_path / "log.txt").read_text()


def episode(group, **fields):
    ids, logp = np.arange(3), np.zeros(3)
    turn = ScoredTurn("seen", ids, ids, logp, "reply", "action", True, old_logp=logp, ref_logp=None)
    return Episode(Task(f"task {group}", "kind"), group, **{"turns": (turn,)} | fields)


def test_failed_and_unscored_episodes_are_saved_in_any_update(tmp_path):
    episodes = [episode(0), episode(1, unscored=True), episode(5, turns=(), failure="The judge is away.")]
    with opened(tmp_path, 9) as run:
        run.add_state(snapshot(3))
        run.add_episodes({"update": 3}, episodes, {}, CHAT)
    saved = [(x.task.id, x.unscored, x.failure) for x in load_episodes(tmp_path)]
    assert saved == [("task 1", True, ""), ("task 5", False, "The judge is away.")]


def test_the_cause_of_no_gradient_is_named_once(tmp_path, warnings):
    row = {"update": 1, "grad_norm": 0.0, "steps/skipped": 0, "steps/counted_tokens": 0}
    with opened(tmp_path, 9) as run:
        for _ in range(2):
            run.add_episodes(row, [episode(0)], {}, CHAT)
    assert warnings.text.count("There was no gradient") == 1 and "the longest reply has 3" in warnings.text
