"""Builds the parts of a training run, top to bottom."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.errors import UserError
from pcsd_jax.hardware import hosts
from pcsd_jax.learning.episode_scoring import EpisodeScorer, Teacher
from pcsd_jax.paths import command_line
from pcsd_jax.runs.checkpointer import Checkpointer
from pcsd_jax.runs.history import Start
from pcsd_jax.runs.opening import check_folder, claim_folder, open_records
from pcsd_jax.runs.progress import printable
from pcsd_jax.runs.run_log import RunLog
from pcsd_jax.runs.snapshot import Snapshot
from pcsd_jax.runs.stopwatch import Stopwatch
from pcsd_jax.runs.workdir import Workdir
from pcsd_jax.setup.branching import branched, find_start
from pcsd_jax.setup.experiment import Setup, set_up
from pcsd_jax.setup.initial_state import initial_snapshot, snapshot_shapes
from pcsd_jax.setup.plan import Plan
from pcsd_jax.setup.programs import Programs, build_programs, compile_ahead
from pcsd_jax.training.generation import Writer
from pcsd_jax.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    plan: Plan
    trainer: Trainer
    checkpointer: Checkpointer
    run_log: RunLog
    stopwatch: Stopwatch


@contextlib.contextmanager
def open_run(config: ConfigDict, workdir: Workdir, devices: Sequence[Any] | None) -> Iterator[tuple[Run, Snapshot]]:
    """A run's parts, and the snapshot that it starts or resumes from. It holds the folder until the block ends."""
    if config.sft.data:
        raise UserError(f"sft.data is set, but RL reads no demonstrations. Drop it, or use `{command_line('sft')}`.")
    stopwatch = Stopwatch()
    check_folder(config, workdir)
    setup = set_up(config, devices)
    plan, method, start = setup.plan, setup.inputs.method, find_start(setup, workdir)
    with contextlib.ExitStack() as stack:
        stack.enter_context(claim_folder(config, workdir, setup.fingerprints(), plan.describe(), start))
        log.info("Training %s with %s on %s, in %s", config.model.path, config.method, plan.describe(), workdir.path)
        served = setup.inputs.library.tasks_per_skill(setup.inputs.tasks("train"))
        log.info("Training tasks for each skill: %s", ", ".join(f"{printable(x)} {n:,}" for x, n in served.items()))
        shapes = snapshot_shapes(plan, method)
        checkpointer, run_log, resumed = stack.enter_context(open_records(config, workdir, setup.chat, shapes, start))
        snapshot = resumed or _first_snapshot(setup, start)
        checkpointer.keep_best(run_log.rows)
        trainer, programs = stack.enter_context(open_trainer(setup, checkpointer.stop, checkpointer.check_stop))
        if snapshot.update < config.train.updates:
            compile_ahead(programs.calls, plan)
        with checkpointer.guarding():
            yield Run(plan, trainer, checkpointer, run_log, stopwatch), snapshot
        run_log.conclude()


@contextlib.contextmanager
def open_trainer(
    setup: Setup, stop: hosts.StopRequest, check_stop: Callable[[], None]
) -> Iterator[tuple[Trainer, Programs]]:
    """Loads the frozen weights and starts the actors. Nothing here touches a run's folder."""
    config, inputs, plan, chat = setup.config, setup.inputs, setup.plan, setup.chat
    setup.check_kernels()
    frozen = setup.load_frozen()
    programs = build_programs(plan, inputs.method, setup.text_sizes(), frozen, check_stop)
    # A frozen teacher reads each text of the skill library once in a run. Any other reads it once in each update.
    teacher = Teacher(programs.teacher, chat, len(inputs.skill_texts) if config.teacher == "frozen" else 0)
    scorer = EpisodeScorer(inputs.method, inputs.advantage, frozen, programs.reference, programs.old_policy, teacher)
    base = frozen if config.model.lora_rank else {}
    with setup.player(programs.sampler, stop) as player:
        writer = Writer(plan, chat, stop)
        trainer = Trainer(config, inputs, player, scorer, programs.learner, writer, base, setup.load_teacher(frozen))
        yield trainer, programs


def _first_snapshot(setup: Setup, start: Start | None) -> Snapshot:
    snapshot = initial_snapshot(setup.plan, setup.inputs.method, setup.tensors)
    return branched(snapshot, setup, start) if start else snapshot
