"""An open run folder: it takes the metrics, episodes and checkpoints of each update."""

import contextlib
import dataclasses
import io
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.episodes import Episode, TokenReport, Turn, groups_of
from pcsd_jax.errors import UserError
from pcsd_jax.hardware import pod
from pcsd_jax.hardware.compiling import COMPILE_CLOCK
from pcsd_jax.learning.step import Diverged
from pcsd_jax.model.chat import Chat
from pcsd_jax.runs import collapse, identity, progress
from pcsd_jax.runs.agreement import check_hosts_agree
from pcsd_jax.runs.checkpoints import Checkpointer, Checkpoints, Snapshot, is_due
from pcsd_jax.runs.episode_log import encode_episodes, episodes_file
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.logs import find_loggers, logging_to, open_loggers
from pcsd_jax.runs.metrics import START_FILE, Metrics, MetricsLog, Start, main_measure


class Stopwatch:
    """Adds up seconds by phase. Compiling counts as a phase of its own, wherever it happens."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._compiled_before = COMPILE_CLOCK.seconds

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter() - COMPILE_CLOCK.seconds
        yield
        self._seconds[name] = self._seconds.get(name, 0) + time.perf_counter() - COMPILE_CLOCK.seconds - start

    def read(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """`metrics`, with the seconds since the last reading added to its `time/…` entries."""
        seconds = self._seconds | {"compile": COMPILE_CLOCK.seconds - self._compiled_before}
        self._seconds, self._compiled_before = {}, COMPILE_CLOCK.seconds
        seconds["total"] = sum(seconds.values())
        return {**metrics, **{f"time/{name}": metrics.get(f"time/{name}", 0) + x for name, x in seconds.items()}}


log = logging.getLogger(__name__)


class RunLog:
    """Opens a run's log as it was after `update`. All hosts call it alike, and only the leader writes."""

    def __init__(
        self,
        config: ConfigDict,
        workdir: Workdir,
        chat: Chat,
        update: int,
        start: Start | None = None,
        send_to_loggers: Callable[[Metrics], None] = lambda row: None,
    ) -> None:
        self._config, self._workdir, self._chat, self._send_to_loggers = config, workdir, chat, send_to_loggers
        self._first_kl = start.kl if start else 0.0
        self._metrics = MetricsLog(workdir, update, writes=pod.is_leader())
        self.rows, self.stopwatch = self._metrics.rows, Stopwatch()
        self._example: Episode | None = None
        self._warned: set[str] = set()

    def lacks(self, update: int) -> bool:
        """Whether the log has no row for `update`: the run is new, or it stopped between a save and its logging."""
        return pod.exchange(not self.rows or self.rows[-1]["update"] < update)[0]

    def note_training(self, metrics: Metrics, episodes: Sequence[Episode], reports: Mapping[Turn, TokenReport]) -> None:
        """Saves the update's episodes if they are due or show a collapse, and gives any warning."""
        if not pod.is_leader():
            return
        update, settings = int(metrics["update"]), self._config.log
        if signs := collapse.new_signs(self.rows, metrics, self._first_kl):
            self._write(episodes_file(update), encode_episodes(episodes, reports, self._chat))
            log.warning("%s", progress.collapse_warning(update, signs, self._workdir))
        elif settings.groups and (update == 1 or is_due(update, settings.episodes_every, self._config)):
            kept = [episode for group in groups_of(episodes)[: settings.groups] for episode in group]
            self._write(episodes_file(update), encode_episodes(kept, reports, self._chat))

        warnings = progress.obstacles(metrics, episodes, self._config)
        warnings = [text for text in warnings if text not in self._warned]
        # These warnings blame the tasks or the template, which would mislead once the policy has collapsed.
        if warnings and not collapse.has_collapsed([*self.rows, metrics], self._first_kl):
            self._warned.update(warnings)
            for warning in warnings:
                log.warning("%s", warning)

    def note_validation(self, episodes: Sequence[Episode]) -> None:
        """The closing summary shows the first of the best episodes."""
        self._example = max(episodes, key=lambda episode: episode.reward)

    def add_row(self, metrics: Mapping[str, float]) -> None:
        self._metrics.add(metrics)
        self._send_to_loggers(self.rows[-1])
        log.info("%s", progress.line(self.rows, self._config.train.updates, main_measure(self.rows, self._config)))

    def conclude(self) -> None:
        log.info("%s", progress.summary(self.rows, self._example, self._config, self._workdir))

    def profiling(self, update: int) -> contextlib.AbstractContextManager:
        """Saves a JAX profile of the update that `log.profile_update` names, for TensorBoard or XProf."""
        if update != self._config.log.profile_update:
            return contextlib.nullcontext()
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # Every Python call of a whole update would make the profile too large to open.
        log.info("Saving a profile of update %d in %s", update, self._workdir.path / "profile")
        return jax.profiler.trace(str(self._workdir.path / "profile"), profiler_options=options)

    @contextlib.contextmanager
    def keeping_diverged(self, update: int, episodes: Sequence[Episode]) -> Iterator[None]:
        """If the steps diverge, saves what they trained on, and stops the run with a message."""
        try:
            yield
        except Diverged as error:
            name = f"diverged/{update:06d}"
            self._write(f"{name}.npz", _as_npz(error, self._config.rollout.max_response_tokens))
            self._write(f"{name}.jsonl.gz", encode_episodes(episodes, {}, self._chat))
            raise UserError(
                f"{self._config.train.max_skipped_steps} steps in a row had a non-finite gradient in update {update}. "
                f"The batch is in {self._workdir.path / name}.*; check the loss on it, or lower train.learning_rate."
            ) from error

    def _write(self, name: str, content: bytes) -> None:
        if pod.is_leader():
            self._workdir.write(name, content)


def _as_npz(error: Diverged, width: int) -> bytes:
    """Every turn's columns as [turns, width] or [turns, 1], and as `rows` the numbers of those in the mini-batch."""
    arrays, file = {"rows": error.rows}, io.BytesIO()
    for name in error.samples[0].columns:
        column = [sample.columns[name] for sample in error.samples]
        padded = 1 if all(len(values) == 1 for values in column) else width
        arrays[name] = np.stack([np.pad(values, (0, padded - len(values))) for values in column])
    np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
    return file.getvalue()


def check_folder(config: ConfigDict, workdir: Workdir) -> None:
    """The checks that need only the config, so that they come before any download."""
    identity.check_unchanged(workdir, config, {})
    if pod.is_leader():
        find_loggers(config)


@contextlib.contextmanager
def claim_folder(
    config: ConfigDict,
    workdir: Workdir,
    fingerprints: Mapping[str, str],
    hardware: str,
    start: Start | None = None,
    **facts: object,
) -> Iterator[None]:
    """Locks the folder, checks that it holds this experiment or none, records the experiment, and opens log.txt."""
    with contextlib.ExitStack() as stack:
        if pod.is_leader():
            stack.enter_context(workdir.claim())
            identity.check_unchanged(workdir, config, fingerprints)
        check_hosts_agree(workdir, config, fingerprints)
        if pod.is_leader():
            identity.record(workdir, config, fingerprints, hardware, **facts)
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
        update, loggers = resumed.update if resumed else 0, find_loggers(config) if pod.is_leader() else {}
        with open_loggers(loggers, config, workdir, update) as send_to_loggers:
            run_log = RunLog(config, workdir, chat, update, start, send_to_loggers)
            yield checkpointer, run_log, resumed
