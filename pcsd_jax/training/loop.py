"""The training loop. `trainer.py` has the stages, `checkpointer.py` stops and saves, and `build.py` makes the parts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.episodes import turns_of
from pcsd_jax.runs.checkpointer import is_due
from pcsd_jax.runs.snapshot import Snapshot
from pcsd_jax.runs.workdir import Workdir
from pcsd_jax.settings.loading import with_all_fields
from pcsd_jax.training.build import Run, open_run
from pcsd_jax.training.speed import speed_metrics


def train(config: ConfigDict, workdir: str, devices: Sequence[Any] | None = None) -> list[dict[str, float]]:
    """Trains in `workdir`, or resumes the run there. Returns the rows of its metrics.jsonl."""
    config = with_all_fields(config)
    with open_run(config, Workdir(workdir), devices) as (run, snapshot):
        if run.run_log.lacks(snapshot.update):
            validate_and_log(run, snapshot)
        while snapshot.update < config.train.updates:
            with run.run_log.profiling(snapshot.update + 1):
                snapshot = one_update(run, snapshot)
            validate_and_log(run, snapshot)
    return run.run_log.rows


def one_update(run: Run, snapshot: Snapshot) -> Snapshot:
    """Play, score, weigh, step and save."""
    trainer, timed = run.trainer, run.stopwatch.phase
    update = trainer.begin(snapshot)

    with timed("rollout"):
        episodes, rollout_metrics = trainer.play(snapshot)
    with timed("scoring"):
        scored = trainer.score(snapshot, episodes, update)
        weighed = trainer.weigh(scored, update)  # The method's `credit`, if any. Its weighting runs in the step.
    with timed("optimising"), run.run_log.keeping_diverged(update.number, scored, weighed.samples):
        after, report = trainer.step(snapshot, weighed)

    metrics = run.stopwatch.read({"update": update.number} | rollout_metrics | after.metrics)
    after = dataclasses.replace(after, metrics=metrics | speed_metrics(run.plan, turns_of(scored), metrics))
    run.checkpointer.note(after)
    run.run_log.note_training(after.metrics, scored, report)
    with timed("checkpoint"):
        run.checkpointer.save_if_due()  # Before validation, so that the files are written while that plays.
    return after


def validate_and_log(run: Run, snapshot: Snapshot) -> None:
    config = run.plan.config
    validated: dict[str, float] = {}
    if snapshot.update == 0 or is_due(snapshot.update, config.eval.every, config):
        with run.stopwatch.phase("validation"):
            episodes, validated = run.trainer.validate(snapshot)
        run.run_log.note_validation(episodes)
    run.run_log.add_row(run.stopwatch.read(snapshot.metrics | validated))
    run.checkpointer.keep_best(run.run_log.rows)
