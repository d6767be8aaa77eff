"""Opens a run's folder for training, in three steps that RL and supervised training share."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

from ml_collections import ConfigDict

from pcsd_jax.hardware import hosts
from pcsd_jax.model.chat import Chat
from pcsd_jax.runs.agreement import check_hosts_agree
from pcsd_jax.runs.checkpointer import Checkpointer
from pcsd_jax.runs.checkpoints import Checkpoints
from pcsd_jax.runs.history import START_FILE, Start
from pcsd_jax.runs.log_file import logging_to
from pcsd_jax.runs.loggers import find_loggers, open_loggers
from pcsd_jax.runs.run_log import RunLog
from pcsd_jax.runs.snapshot import Snapshot
from pcsd_jax.runs.workdir import Workdir


def check_folder(config: ConfigDict, workdir: Workdir) -> None:
    """The checks that need only the config, so that they come before any download."""
    workdir.check_unchanged(config, {})
    if hosts.is_leader():
        find_loggers(config)


@contextlib.contextmanager
def claim_folder(
    config: ConfigDict, workdir: Workdir, fingerprints: Mapping[str, str], hardware: str, start: Start | None = None
) -> Iterator[None]:
    """Locks the folder, checks that it holds this experiment or none, records the experiment, and opens log.txt."""
    with contextlib.ExitStack() as stack:
        if hosts.is_leader():
            stack.enter_context(workdir.claim())
            workdir.check_unchanged(config, fingerprints)
        check_hosts_agree(workdir, config, fingerprints)
        if hosts.is_leader():
            workdir.record(config, fingerprints, hardware)
            if start:
                workdir.write_json(START_FILE, dataclasses.asdict(start))
            stack.enter_context(logging_to(workdir))
        yield


@contextlib.contextmanager
def open_records(
    config: ConfigDict, workdir: Workdir, chat: Chat, shapes: Snapshot, start: Start | None = None
) -> Iterator[tuple[Checkpointer, RunLog, Snapshot | None]]:
    """The checkpoints and the logs of a claimed folder, and the snapshot to resume from if there is one."""
    with contextlib.closing(Checkpoints(workdir, config.checkpoint.keep)) as checkpoints:
        checkpointer = Checkpointer(config, checkpoints)
        resumed = checkpointer.resume(shapes)
        update, loggers = resumed.update if resumed else 0, find_loggers(config) if hosts.is_leader() else {}
        with open_loggers(loggers, config, workdir, update) as send_to_loggers:
            run_log = RunLog(config, workdir, chat, update, start, send_to_loggers)
            yield checkpointer, run_log, resumed
