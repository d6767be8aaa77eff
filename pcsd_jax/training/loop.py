"""Sets up a run, from top to bottom, and trains. `trainer.py` has the stages of an update."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.episodes import turns_of
from pcsd_jax.errors import UserError, command_line
from pcsd_jax.runs.checkpoints import Checkpointer, Snapshot, is_due
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.progress import printable
from pcsd_jax.runs.run_log import RunLog, check_folder, claim_folder, open_records
from pcsd_jax.settings import with_all_fields
from pcsd_jax.training.branching import find_start, first_snapshot
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.programs import compile_ahead, snapshot_shapes
from pcsd_jax.training.speed import speed_metrics
from pcsd_jax.training.trainer import Trainer, open_trainer

log = logging.getLogger(__name__)


def train(config: ConfigDict, workdir: str, devices: Sequence[Any] | None = None) -> list[dict[str, float]]:
    """Trains in `workdir`, or resumes the run there. Returns the rows of its metrics.jsonl."""
    config, folder = with_all_fields(config), Workdir(workdir)
    if config.sft.data:
        raise UserError(f"sft.data is set, but RL reads no demonstrations. Drop it, or use `{command_line('sft')}`.")
    check_folder(config, folder)
    experiment = set_up(config, devices)
    plan, start = experiment.plan, find_start(experiment, folder)

    with contextlib.ExitStack() as stack:
        stack.enter_context(claim_folder(config, folder, experiment.fingerprints(), plan.describe(), start))
        log.info("Training %s with %s on %s, in %s", config.model.path, config.method, plan.describe(), folder.path)
        if experiment.library:
            served = experiment.library.tasks_per_skill(experiment.tasks("train"))
            log.info("Training tasks for each skill: %s", ", ".join(f"{printable(x)} {n:,}" for x, n in served.items()))

        records = open_records(config, folder, experiment.chat, snapshot_shapes(plan, experiment.method), start)
        checkpointer, run_log, resumed = stack.enter_context(records)
        snapshot = resumed or first_snapshot(experiment, start)
        checkpointer.keep_best(run_log.rows)
        trainer = stack.enter_context(open_trainer(experiment, checkpointer.stop, checkpointer.check_stop))
        if snapshot.update < config.train.updates:
            compile_ahead(trainer.programs.calls, plan)

        with checkpointer.guarding():
            if run_log.lacks(snapshot.update):
                validate_and_log(trainer, checkpointer, run_log, snapshot)
            while snapshot.update < config.train.updates:
                with run_log.profiling(snapshot.update + 1):
                    snapshot = one_update(trainer, checkpointer, run_log, snapshot)
                validate_and_log(trainer, checkpointer, run_log, snapshot)
        run_log.conclude()
    return run_log.rows


def one_update(trainer: Trainer, checkpointer: Checkpointer, run_log: RunLog, snapshot: Snapshot) -> Snapshot:
    """Play, score, credit, step and save."""
    update, timed = trainer.begin(snapshot), run_log.stopwatch.phase

    with timed("rollout"):
        episodes, rollout_metrics, task_state = trainer.play(snapshot)
    with timed("scoring"):
        scored = trainer.score(snapshot, episodes, update)
        credit = trainer.credit(scored, update)
    with timed("optimising"), run_log.keeping_diverged(update.number, scored):
        after, token_reports = trainer.step(snapshot, scored, credit)

    metrics = run_log.stopwatch.read({"update": update.number} | rollout_metrics | after.metrics)
    metrics |= speed_metrics(trainer.experiment.plan, turns_of(scored), metrics)
    after = dataclasses.replace(after, metrics=metrics, task_state=task_state)
    checkpointer.note(after)
    run_log.note_training(metrics, scored, token_reports)
    with timed("checkpoint"):
        checkpointer.save_if_due()  # Before validation, so that the files are written while that plays.
    return after


def validate_and_log(trainer: Trainer, checkpointer: Checkpointer, run_log: RunLog, snapshot: Snapshot) -> None:
    validated: dict[str, float] = {}
    if snapshot.update == 0 or is_due(snapshot.update, trainer.config.eval.every, trainer.config):
        with run_log.stopwatch.phase("validation"):
            episodes, validated = trainer.validate(snapshot)
        run_log.note_validation(episodes)
    run_log.add_row(run_log.stopwatch.read(snapshot.metrics | validated))
    checkpointer.keep_best(run_log.rows)
