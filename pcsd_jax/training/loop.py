"""Trains in a run's folder: it is the Trainer's loop, with checkpoints, logs and validation round it."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.console import show_progress
from pcsd_jax.errors import Stopped, UserError, command_line
from pcsd_jax.files import printable
from pcsd_jax.hardware import pod
from pcsd_jax.hardware.devices import running_jax
from pcsd_jax.runs.checkpoints import Checkpointer, is_due
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.run_log import RunLog, check_folder, claim_folder, open_records
from pcsd_jax.settings import resolved
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.programs import compile_ahead
from pcsd_jax.training.state import snapshot_shapes
from pcsd_jax.training.trainer import Trainer

log = logging.getLogger(__name__)


class _Enough(Stopped):
    """`on_update` has asked to stop."""


def train(
    config: ConfigDict,
    workdir: str | Path,
    devices: Sequence[Any] | None = None,
    *,
    on_update: Callable[[dict[str, float]], object] = lambda row: False,
) -> list[dict[str, float]]:
    """Trains in `workdir`, or resumes the run there. Returns the rows of its metrics.jsonl.

    `on_update` is called with each new row. If it returns True, the run saves a checkpoint and ends.
    """
    show_progress()
    config, folder = resolved(config), Workdir(workdir)
    if config.sft.data:
        raise UserError(f"sft.data is set, but RL reads no demonstrations. Drop it, or use `{command_line('sft')}`.")

    with running_jax(), contextlib.ExitStack() as stack:
        check_folder(config, folder)
        experiment = set_up(config, devices, folder)
        plan, start, environments = experiment.plan, experiment.start, experiment.environments
        facts = {
            "student_sees_skills": experiment.method.student_sees_skills,
            "prompts": environments.prompt_format.record(),
        }
        stack.enter_context(claim_folder(config, folder, experiment.fingerprints(), plan.describe(), start, **facts))
        log.info("Training %s with %s on %s, in %s", config.model.path, config.method, plan.describe(), folder.path)
        if environments.library:
            served = environments.library.tasks_per_skill(environments.tasks("train"))
            log.info("Training tasks for each skill: %s", ", ".join(f"{printable(x)} {n:,}" for x, n in served.items()))

        records = open_records(config, folder, environments.chat, snapshot_shapes(plan, experiment.method), start)
        checkpointer, run_log, resumed = stack.enter_context(records)
        checkpointer.keep_best(run_log.rows)
        trainer = Trainer(experiment, snapshot=resumed, stop=checkpointer.stop, check_stop=checkpointer.check_stop)
        stack.enter_context(trainer)
        if trainer.snapshot.update < config.train.updates:
            compile_ahead(trainer.programs.calls, plan)

        with contextlib.suppress(_Enough), checkpointer.guarding():
            if run_log.lacks(trainer.snapshot.update):
                _validate_and_log(trainer, checkpointer, run_log, on_update)
            for update in range(trainer.snapshot.update + 1, config.train.updates + 1):
                with run_log.profiling(update):
                    episodes = trainer.score(trainer.play())
                    with run_log.keeping_diverged(update, episodes):
                        metrics = trainer.step(episodes)
                checkpointer.note(trainer.snapshot)
                run_log.note_training(metrics, episodes, trainer.token_reports)
                with trainer.stopwatch.phase("checkpoint"):
                    checkpointer.save_if_due()  # The files are written while validation plays.
                _validate_and_log(trainer, checkpointer, run_log, on_update)
        run_log.conclude()
    return run_log.rows


def _validate_and_log(trainer: Trainer, checkpointer: Checkpointer, run_log: RunLog, on_update: Callable) -> None:
    update, validated = trainer.snapshot.update, dict[str, float]()
    if update == 0 or is_due(update, trainer.config.eval.every, trainer.config):
        episodes, validated = trainer.validate()
        run_log.note_validation(episodes)
    run_log.add_row(trainer.stopwatch.read(trainer.snapshot.metrics | validated))
    checkpointer.keep_best(run_log.rows)
    if any(pod.exchange(bool(on_update(dict(run_log.rows[-1]))))):
        raise _Enough(0)
