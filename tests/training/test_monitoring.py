"""What watches a run: the stop on divergence, the warning of a collapse, the best checkpoint and the loggers."""

import numpy as np
import pytest
from corridor_runs import train

from pcsd_jax.errors import UserError
from pcsd_jax.runs.episode_log import read_records
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import best_checkpoint, checkpoint_updates, read_metrics
from pcsd_jax.training.trainer import Trainer


def test_divergence_stops_the_run_and_keeps_the_batch(tiny_model, tmp_path, warnings):
    (tmp_path / "mine.py").write_text(
        "def broken(group, config): return [[float('nan')] * len(x.turns) for x in group]"
    )
    with pytest.raises(UserError, match="3 steps in a row"):
        train(tiny_model, tmp_path, advantage=f"{tmp_path}/mine.py:broken")
    assert read_metrics(Workdir(tmp_path))[1]["steps/skipped"] == 2
    assert np.isnan(np.load(tmp_path / "diverged/000002.npz")["advantage"]).all()
    assert "valid format" in warnings.text and "difference in reward" in warnings.text


def test_a_collapse_is_named_in_its_update_and_all_of_its_episodes_are_kept(tiny_model, tmp_path, warnings):
    train(tiny_model, tmp_path, train__updates=1, train__learning_rate=1.0, train__minibatch_rows=6, log__groups=0)
    assert "Signs of a collapse in update 1: the KL" in warnings.text and "too hard" not in warnings.text
    assert len(read_records(Workdir(tmp_path), 1)) == 3 * 4


LOGGER = """
class ToFile:
    def __init__(self, config, workdir, run_id):
        self.file, self.run_id = open(f"{workdir}/logged.txt", "a"), run_id

    def log(self, metrics, update):
        print(self.run_id, update, metrics["val/success"], file=self.file)

    def close(self):
        self.file.close()
"""


def test_the_best_checkpoint_a_logger_and_a_profile_across_a_resume(tiny_model, tmp_path, monkeypatch):
    successes, validate = [1.0, 0.2, 0.6, 0.6, 0.4, 0.9], Trainer.validate

    def scripted(self):
        episodes, metrics = validate(self)
        return episodes, metrics | {"val/success": successes[self.snapshot.update]}

    monkeypatch.setattr(Trainer, "validate", scripted)
    (tmp_path / "mine.py").write_text(LOGGER)
    run = Workdir(tmp_path / "run")
    settings = {"eval__every": 1, "checkpoint__every": 0, "checkpoint__keep": 1}
    settings |= {"log__loggers": f"{tmp_path}/mine.py:ToFile", "log__profile_update": 2}
    for updates, kept in ((3, [2, 3]), (4, [2, 4]), (5, [5])):
        train(tiny_model, run.path, train__updates=updates, **settings)
        assert checkpoint_updates(run) == kept and best_checkpoint(run) == kept[0]
    run_id = run.read_json("run_id.json")["id"]
    assert (run.path / "logged.txt").read_text().splitlines() == [f"{run_id} {n} {x}" for n, x in enumerate(successes)]
    for phase in ("rollout", "learning"):
        (profile,) = (tmp_path / "run/profile" / phase).rglob("*.xplane.pb")
        assert profile.stat().st_size > 0
