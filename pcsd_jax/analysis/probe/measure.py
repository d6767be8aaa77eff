"""Plays, scores and takes gradients as a run's first update would, but changes no weights and writes nothing."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.analysis.probe import gradients
from pcsd_jax.analysis.probe.contexts import contexts_ahead, mismatched_contexts
from pcsd_jax.analysis.probe.findings import MISMATCHED, STUDENT, Findings, Reading
from pcsd_jax.analysis.probe.teacher_play import play_as_teacher, teacher_sampler
from pcsd_jax.episodes import TEACHER, Episode, groups_of
from pcsd_jax.rollout.task_source import Job, training_jobs
from pcsd_jax.runs.checkpoints import Snapshot
from pcsd_jax.settings import check_update_size
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.state import initial_snapshot
from pcsd_jax.training.trainer import Trainer

LEAST_EPISODES, LEAST_TASKS = 128, 16  # of the default sample

log = logging.getLogger(__name__)


def probe(config: ConfigDict, tasks: int | None = None, devices: Sequence[Any] | None = None) -> Findings:
    """Plays a group of episodes on each of the first `tasks` tasks that training would draw."""
    check_update_size({"--tasks": tasks or 1, "config.rollout.group_size": config.rollout.group_size})
    experiment, rollout = set_up(config, devices), config.rollout
    tasks = tasks or max(rollout.tasks, LEAST_TASKS, math.ceil(LEAST_EPISODES / rollout.group_size))
    jobs = training_jobs(experiment.environments.tasks("train"), config.seed, 1, tasks, rollout.group_size)
    snapshot = initial_snapshot(experiment.plan, experiment.method, experiment.tensors, experiment.start)
    # No step is taken, so the optimiser's memory is free for gradients and for the teacher's longer prompts.
    snapshot = dataclasses.replace(snapshot, state=snapshot.state._replace(optimizer=None))

    with Trainer(experiment, snapshot=snapshot) as trainer:
        log.info("Compiling, then playing %d episodes as the student, on %s.", len(jobs), experiment.plan.describe())
        skills = experiment.environments.skills_for if experiment.method.student_sees_skills else None
        played, _ = trainer.player.play(trainer.policy(), jobs, rollout.temperature, skills)
        scored = trainer.score(played)
        reading, taught = _play_with_contexts(trainer, snapshot, jobs, scored)

        log.info("Taking the gradient of each term of the loss.")
        batches = gradients.first_minibatches(trainer, snapshot, scored)
        by_term = gradients.term_gradients(trainer, snapshot, batches)
        term = gradients.distillation_term(experiment.method.loss)
        follows_coef = term is not None and gradients.is_proportional_to_coef(trainer, snapshot, scored, term)
    return Findings(config, reading, {STUDENT: scored} | taught, by_term, len(batches), term, follows_coef)


def _play_with_contexts(
    trainer: Trainer, snapshot: Snapshot, jobs: Sequence[Job], scored: Sequence[Episode]
) -> tuple[Reading, dict[str, list[Episode]]]:
    if not trainer.experiment.method.has_teacher:
        return "no teacher", {}
    own = contexts_ahead(trainer, snapshot, groups_of(scored))
    if own is None:
        return "after the episode", {}
    others = mismatched_contexts(trainer, snapshot, own)
    sampler = teacher_sampler(trainer, own + (others or []))

    log.info("Playing them as the teacher.")
    taught = play_as_teacher(trainer, snapshot, sampler, jobs, own)
    if others is None:  # Another task's context is then the task's own, and would play the same episodes.
        return "nothing" if own[0].is_empty else "the same for every task", {TEACHER: taught, MISMATCHED: taught}
    log.info("Playing them with another task's context.")
    return "by task", {TEACHER: taught, MISMATCHED: play_as_teacher(trainer, snapshot, sampler, jobs, others)}
