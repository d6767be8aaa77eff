"""Supervised training. Demonstrations become samples, which RL's own packer and step then train on."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.console import show_progress
from pcsd_jax.errors import UserError
from pcsd_jax.hardware.devices import running_jax
from pcsd_jax.learning.packing import Collator, Row
from pcsd_jax.learning.samples import Sample
from pcsd_jax.learning.step import Diverged, Learner, TrainStep
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.folder import TOKENIZER_FILES, find_folder
from pcsd_jax.model.weights import TensorFiles
from pcsd_jax.objective.methods import Method, constant_gate
from pcsd_jax.runs.checkpoints import Snapshot
from pcsd_jax.runs.run import OnUpdate, Run
from pcsd_jax.settings import resolved
from pcsd_jax.training.demonstrations import Demonstrations, read_demonstrations
from pcsd_jax.training.kernel_check import check_kernels
from pcsd_jax.training.plan import Plan, make_plan
from pcsd_jax.training.programs import compile_ahead
from pcsd_jax.training.speed import Stopwatch
from pcsd_jax.training.state import initial_snapshot, snapshot_shapes

log = logging.getLogger(__name__)

IMITATION = Method(loss=lambda tokens, config: -tokens.logp, weighting=constant_gate, context=None)


def train(
    config: ConfigDict, workdir: str | Path, devices: Sequence[Any] | None = None, *, on_update: OnUpdate | None = None
) -> list[dict[str, float]]:
    """Imitates `sft.data` in `workdir`, or resumes the run there. Returns the rows of its metrics.jsonl."""
    show_progress()
    config = _supervised(config)
    with running_jax(), Run(config, workdir, on_update) as run:
        plan = make_plan(config, devices, method=IMITATION)
        chat = Chat(find_folder(config.model.path, TOKENIZER_FILES), config.dialogue.thinking)
        data = read_demonstrations(config, chat)
        tensors = TensorFiles(find_folder(config.model.path), plan.spec)
        updates_in_epoch = len(data.rows) / (config.sft.steps * config.train.minibatch_rows)
        if config.sft.epochs:
            config.train.updates = math.ceil(round(config.sft.epochs * updates_in_epoch, 9)) or 1
        updates, turns = config.train.updates, len(data.rows)
        log.info("There are %d turns, so %d updates are %.2f epochs.", turns, updates, updates / updates_in_epoch)

        fingerprints = {"model": tensors.fingerprint(), "demonstrations": data.fingerprint()}
        resumed = run.resume(snapshot_shapes(plan, IMITATION), fingerprints, plan.describe())
        snapshot = resumed or initial_snapshot(plan, IMITATION, tensors)
        learner = build_learner(plan, chat, tensors, data.rows, run.check_stop)
        if not run.is_finished:
            compile_ahead(learner.calls(), plan)

        stopwatch = Stopwatch()
        with run.saving_at_the_end():
            if resumed and run.lacks_row:
                run.add_row(snapshot.metrics)
            while not run.is_finished:
                with run.profiling("learning"):
                    snapshot = one_update(learner, data, stopwatch, snapshot)
                run.add_state(snapshot)
                run.add_row(snapshot.metrics)
    return run.rows


def one_update(learner: Learner, data: Demonstrations, stopwatch: Stopwatch, snapshot: Snapshot) -> Snapshot:
    """Takes `sft.steps` optimiser steps."""
    config, update = learner.step.config, snapshot.update + 1
    steps, size = config.sft.steps, config.train.minibatch_rows
    with stopwatch.phase("optimising"):
        rows = [row for step in range(snapshot.update * steps, update * steps) for row in data.minibatch(step, size)]
        samples = [Sample(row.prompt_ids, row.response_ids) for row in rows]
        try:
            state, taken = learner.take_steps(snapshot.state, samples, np.split(np.arange(len(rows)), steps), update)
        except Diverged as error:
            raise UserError(
                f"{config.train.max_skipped_steps} steps in a row had a non-finite gradient in update {update}. "
                "Lower train.learning_rate."
            ) from error

    metrics = stopwatch.read({"update": update, "epoch": update * steps * size / len(data.rows)} | taken.metrics)
    metrics["speed/tokens_per_second"] = sum(row.length for row in rows) / metrics["time/optimising"]
    return Snapshot(update, state, None, None, metrics)


def build_learner(
    plan: Plan, chat: Chat, tensors: TensorFiles, rows: Sequence[Row], check_stop: Callable[[], None] = lambda: None
) -> Learner:
    """Builds the step, with shapes that are just large enough for `rows`."""
    model = dataclasses.replace(plan.model(chat.size), temperature=1.0)
    check_kernels(model, plan.local.devices[0])
    base = {"params": tensors.load(plan.frozen_shapes()["params"])} if plan.config.model.lora_rank else {}
    packer = plan.packer(max(row.length for row in rows))
    collator = Collator(plan.layout, packer, max(len(row.response_ids) for row in rows), check_stop)
    return Learner(TrainStep(model, IMITATION, plan.config), collator, snapshot_shapes(plan, IMITATION).state, base, {})


def _supervised(config: ConfigDict) -> ConfigDict:
    """Returns a checked copy of the config, without the teacher that an RL config may name."""
    config = resolved(config)
    if not config.sft.data:
        raise UserError("There is nothing to imitate. Give a JSON Lines file or a run as --config.sft.data=PATH.")
    if config.start_from:
        raise UserError("Supervised training takes no start_from. Export that run, and give the export as model.path.")
    config.update(teacher="frozen", teacher_path="")
    return config
