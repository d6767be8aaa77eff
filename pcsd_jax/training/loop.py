"""Trains in a run's folder: it is the Trainer's loop, with checkpoints, logs and validation round it."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.console import show_progress
from pcsd_jax.episodes import Episode
from pcsd_jax.errors import UserError, command_line
from pcsd_jax.files import printable
from pcsd_jax.hardware.devices import running_jax
from pcsd_jax.runs import progress
from pcsd_jax.runs.run import OnUpdate, Run
from pcsd_jax.settings import resolved
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.programs import compile_ahead
from pcsd_jax.training.state import keep_warm_start, snapshot_shapes
from pcsd_jax.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(
    config: ConfigDict, workdir: str | Path, devices: Sequence[Any] | None = None, *, on_update: OnUpdate | None = None
) -> list[dict[str, float]]:
    """Trains in `workdir`, or resumes the run there. Returns the rows of its metrics.jsonl.

    `on_update` is called with each new row. If it returns True, the run saves a checkpoint and ends.
    """
    show_progress()
    config = resolved(config)
    if config.sft.data:
        raise UserError(f"sft.data is set, but RL reads no demonstrations. Drop it, or use `{command_line('sft')}`.")

    with running_jax(), Run(config, workdir, on_update) as run, _set_up_trainer(run, devices) as trainer:
        chat = trainer.environments.chat
        if not run.is_finished:
            compile_ahead(trainer.programs.calls, trainer.experiment.plan)

        with run.saving_at_the_end():
            validated = _validate_and_log(run, trainer) if run.lacks_row else []
            while not run.is_finished:
                with run.profiling("rollout"):
                    episodes = trainer.play()
                with run.profiling("learning"):
                    episodes = trainer.score(episodes)
                    with run.keeping_diverged(episodes, chat):
                        metrics = trainer.step(episodes)

                with trainer.stopwatch.phase("checkpoint"):
                    run.add_state(trainer.snapshot)
                run.add_episodes(metrics, episodes, trainer.token_reports, chat)
                validated = _validate_and_log(run, trainer)
        log.info("%s", progress.summary(run.rows, validated, config, run.workdir))
    return run.rows


def _set_up_trainer(run: Run, devices: Sequence[Any] | None) -> Trainer:
    """Builds the trainer from the run's newest checkpoint, or from the initial weights if there is none."""
    experiment = set_up(run.config, devices, run.workdir)
    plan, method, environments = experiment.plan, experiment.method, experiment.environments
    facts = {"student_sees_skills": method.student_sees_skills, "prompts": environments.prompt_records()}
    shapes = snapshot_shapes(plan, method)
    snapshot = run.resume(shapes, experiment.fingerprints(), plan.describe(), experiment.start, **facts)
    experiment = dataclasses.replace(experiment, start=keep_warm_start(plan, experiment.start, run.workdir))
    log.info("The method is %s.", run.config.method)
    for part in environments.parts.values():
        if part.library:
            served = part.library.tasks_per_skill(part.tasks("train"))
            counts = ", ".join(f"{part.prefix}{printable(skill)} {count:,}" for skill, count in served.items())
            log.info("Training tasks for each skill: %s", counts)
    return Trainer(experiment, snapshot=snapshot, stop=run.stop, check_stop=run.check_stop)


def _validate_and_log(run: Run, trainer: Trainer) -> list[Episode]:
    """Logs the last update's row, after a validation if one is due. Returns the validation's episodes."""
    episodes, metrics = trainer.validate() if run.update == 0 or run.is_due(run.config.eval.every) else ([], {})
    run.add_row(trainer.stopwatch.read(trainer.snapshot.metrics | metrics))
    return episodes
