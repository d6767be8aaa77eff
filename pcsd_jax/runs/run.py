"""An open run. It takes each update's state, episodes and metrics, and decides what to save, keep and say."""

import contextlib
import dataclasses
import io
import logging
import math
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.episodes import Episode, TokenReport, Turn, groups_of
from pcsd_jax.errors import Stopped, UserError
from pcsd_jax.hardware import pod
from pcsd_jax.learning.step import Diverged
from pcsd_jax.model.chat import Chat
from pcsd_jax.runs import collapse, identity, progress
from pcsd_jax.runs.checkpoints import Checkpoints, Snapshot
from pcsd_jax.runs.episode_log import encode_episodes, episodes_file
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.logs import LogFile, find_logger, open_loggers
from pcsd_jax.runs.metrics import START_FILE, Metrics, Start, append_row, best_update, main_measure, rewind
from pcsd_jax.settings import differing_keys, flatten

log = logging.getLogger(__name__)

KEPT_FILE = "kept.json"
MAY_DIFFER_BETWEEN_HOSTS = ("env.data_dir", "env.actors")
OnUpdate = Callable[[dict[str, float]], object]


class Run:
    """Enter it before set-up, and call `resume` after. All hosts make the same calls, and only the leader writes."""

    def __init__(self, config: ConfigDict, workdir: str | Path, on_update: OnUpdate | None = None) -> None:
        """Makes the checks that need only the config, so that they come before any download."""
        self.config, self.workdir, self._on_update = config, Workdir(workdir), on_update
        self._checkpoints = Checkpoints(self.workdir)
        self._checkpoints.check_path()
        identity.check_unchanged(self.workdir, config, {})
        self._loggers = {name: find_logger(name) for name in config.log.loggers if pod.is_leader()}
        self._log_file, self._events_file = LogFile(), f"events.out.tfevents.{time.time_ns()}"
        self._exits = contextlib.ExitStack()

        self.stop = pod.StopRequest()
        self.update = 0  # the last finished update
        self.rows: list[dict[str, float]] = []
        self._unsaved: Snapshot | None = None  # the last finished update, unless it has a checkpoint
        self._send_to_loggers: Callable[[Metrics], None] = lambda row: None
        self._first_kl: float | None = 0.0
        self._warned: set[str] = set()
        self._has_had_enough = False

    def __enter__(self) -> Self:
        self._exits.enter_context(self._log_file.collecting())
        return self

    def __exit__(self, *exception: Any) -> None:
        self._exits.__exit__(*exception)

    def resume(
        self, shapes: Snapshot, fingerprints: Mapping[str, str], hardware: str, start: Start | None = None, **facts: Any
    ) -> Snapshot | None:
        """Claims the folder for this experiment. Returns the state in its newest checkpoint, or None if it has none."""
        config, workdir = self.config, self.workdir
        if pod.is_leader():
            self._exits.enter_context(workdir.claim())
            identity.check_unchanged(workdir, config, fingerprints)
        if jax.process_count() > 1:
            self._check_hosts_agree(fingerprints)
        if pod.is_leader():
            self._exits.enter_context(self._log_file.writing_to(workdir))
            self._keep_what_earlier_settings_kept()
            identity.record(workdir, config, fingerprints, hardware, **facts)
            if start:
                workdir.write_json(START_FILE, dataclasses.asdict(start))
        log.info("Training %s on %s, in %s", config.model.path, hardware, workdir.path)

        checkpoint = self._checkpoints.resume(shapes.trees(), list(shapes.records()))
        if checkpoint:
            self.update = checkpoint.update
            log.info("Resuming after update %d.", self.update)
        self.rows = pod.exchange(rewind(workdir, self.update) if pod.is_leader() else [])[0]
        self._first_kl = start.kl if start else 0.0
        self._delete_old_checkpoints()
        self._warn_of_small_disk(shapes)
        self._send_to_loggers = self._exits.enter_context(open_loggers(self._loggers, config, workdir, self.rows))
        return Snapshot.from_checkpoint(checkpoint) if checkpoint else None

    @property
    def is_finished(self) -> bool:
        return self.update >= self.config.train.updates or self._has_had_enough

    @property
    def lacks_row(self) -> bool:
        """Whether the last update has no row: the run is new, or it stopped between a save and its logging."""
        return not self.rows or self.rows[-1]["update"] < self.update

    def is_due(self, every: int) -> bool:
        """Periodic work is also done after the last update. With `every` at 0, it is done only then."""
        return self.update == self.config.train.updates or (every > 0 and self.update % every == 0)

    @contextlib.contextmanager
    def saving_at_the_end(self) -> Iterator[None]:
        """Listens for signals, and saves the last finished update however the block ends."""
        with self.stop.listening():
            try:
                yield
            except Exception as error:
                # A save needs all hosts, and only a signal is sure to have reached them all.
                can_save = (isinstance(error, Stopped) or jax.process_count() == 1) and not self._is_mid_step()
                # Ctrl-C also ends the `tee` that a run is piped into. That must not hide why the run stopped.
                with contextlib.suppress(BrokenPipeError):
                    if can_save:
                        self._save()
                self._finish_saving()
                with contextlib.suppress(BrokenPipeError):
                    saved = max(self._checkpoints.updates, default=0)
                    log.info("Stopped after update %d. The same command resumes.", saved)
                raise
            self._save()
            self._finish_saving()

    def check_stop(self) -> None:
        """Raises Stopped if a signal came. The step donates the old state, so do not stop in mid-update."""
        if not self._is_mid_step():
            self.stop.check()

    def add_state(self, snapshot: Snapshot) -> None:
        """Takes a finished update, and starts to save it if that is due. The files are written in the background."""
        self.update, self._unsaved = snapshot.update, snapshot
        if pod.exchange(self._checkpoints.has_finished())[0]:
            self._finish_saving()
        if self.is_due(self.config.checkpoint.every):
            self._save()

    def add_episodes(
        self, metrics: Metrics, episodes: Sequence[Episode], reports: Mapping[Turn, TokenReport], chat: Chat
    ) -> None:
        """Saves the episodes that are due, failed, unscored or part of a collapse, and gives any warning."""
        if not pod.is_leader():
            return
        update, settings = self.update, self.config.log
        signs = collapse.new_signs(self.rows, metrics, self._first_kl)
        groups = groups_of(episodes)[: settings.groups] if update == 1 or self.is_due(settings.episodes_every) else []
        due = {episode for group in groups for episode in group}
        if kept := [episode for episode in episodes if signs or episode in due or episode.failure or episode.unscored]:
            self.workdir.write(episodes_file(update), encode_episodes(kept, reports, chat))
        if signs:
            log.warning("%s", progress.collapse_warning(update, signs, self.workdir))

        warnings = [text for text in progress.obstacles(metrics, episodes, self.config) if text not in self._warned]
        self._warned.update(warnings)
        # These warnings blame the tasks or the template, which would mislead once the policy has collapsed.
        if warnings and not collapse.has_collapsed([*self.rows, metrics], self._first_kl):
            for warning in warnings:
                log.warning("%s", warning)

    def add_row(self, metrics: Metrics) -> None:
        """Logs the last update, and saves it if it has validated best."""
        row = {name: value for name, value in metrics.items() if math.isfinite(value)}
        self.rows.append(row)
        if pod.is_leader():
            append_row(self.workdir, row, self._events_file)
        self._send_to_loggers(row)
        log.info("%s", progress.line(self.rows, self.config.train.updates, main_measure(self.rows, self.config)))
        if self._unsaved and pod.exchange(self._best(range(1, self.update + 1)))[0] == self.update:
            self._save()
        if self._on_update:
            self._has_had_enough = any(pod.exchange(bool(self._on_update(dict(row)))))

    def profiling(self, phase: str) -> contextlib.AbstractContextManager:
        """Profiles a phase of the update that `log.profile_update` names. A whole update would overfill a profile."""
        if self.update + 1 != self.config.log.profile_update:
            return contextlib.nullcontext()
        options, folder = jax.profiler.ProfileOptions(), self.workdir.path / "profile" / phase
        options.python_tracer_level = 0  # With every Python call in it, the profile would be too large to open.
        log.info("Saving a profile in %s", folder)
        return jax.profiler.trace(str(folder), profiler_options=options)

    @contextlib.contextmanager
    def keeping_diverged(self, episodes: Sequence[Episode], chat: Chat) -> Iterator[None]:
        """If the steps diverge, saves what they trained on, and stops the run with a message."""
        try:
            yield
        except Diverged as error:
            update = self.update + 1
            name = f"diverged/{update:06d}"
            if pod.is_leader():
                self.workdir.write(f"{name}.npz", _as_npz(error, self.config.rollout.max_response_tokens))
                self.workdir.write(f"{name}.jsonl.gz", encode_episodes(episodes, {}, chat))
            raise UserError(
                f"{self.config.train.max_skipped_steps} steps in a row had a non-finite gradient in update {update}. "
                f"The batch is in {self.workdir.path / name}.*; check the loss on it, or lower train.learning_rate."
            ) from error

    def _check_hosts_agree(self, fingerprints: Mapping[str, str]) -> None:
        """All hosts must have the same settings and inputs, and must see a file that host 0 writes in the folder."""
        name = f".shared-{secrets.token_hex(8)}"
        if pod.is_leader():
            self.workdir.write(name, b"")
        file = self.workdir.path / pod.exchange(name)[0]
        seen = pod.exchange(file.exists())
        if pod.is_leader():
            file.unlink()
        if not all(seen):
            raise UserError(
                f"Host {seen.index(False)} does not see what host 0 writes in its workdir. Give all hosts one "
                "--workdir, in a bucket (gs://...) or on a shared disk."
            )
        settings = {key: value for key, value in flatten(self.config).items() if key not in MAY_DIFFER_BETWEEN_HOSTS}
        leaders, *others = pod.exchange((settings, dict(fingerprints)))
        for host, theirs in enumerate(others, 1):
            if differing := differing_keys([leaders[0], theirs[0]]) + differing_keys([leaders[1], theirs[1]]):
                names = ", ".join(sorted(set(differing)))
                raise UserError(f"Hosts 0 and {host} differ in: {names}. Give all the same command and files.")

    def _is_mid_step(self) -> bool:
        return self._unsaved is not None and self._unsaved.is_overwritten()

    def _save(self) -> None:
        snapshot, self._unsaved = self._unsaved, None
        if snapshot:
            self._finish_saving()
            self._checkpoints.save(snapshot.update, snapshot.trees(), snapshot.records())
            log.info("Checkpoint %d is being saved in %s", snapshot.update, self.workdir.path / "checkpoints")

    def _finish_saving(self) -> None:
        """An old checkpoint is deleted only once its successor is whole and has been read back."""
        if self._checkpoints.pending:
            self._checkpoints.wait()
            self._delete_old_checkpoints()

    def _best(self, among: Sequence[int]) -> int | None:
        return best_update(self.rows, self.config, among) if self.config.checkpoint.keep_best else None

    def _delete_old_checkpoints(self) -> None:
        if pod.is_leader():
            updates = self._checkpoints.updates
            newest = updates[-self.config.checkpoint.keep :]
            self._checkpoints.delete_all_but({*newest, self._best(updates) or 0, *self._kept_earlier()})

    def _kept_earlier(self) -> list[int]:
        return self.workdir.read_json(KEPT_FILE)["updates"] if (self.workdir.path / KEPT_FILE).exists() else []

    def _keep_what_earlier_settings_kept(self) -> None:
        """If a resume keeps fewer checkpoints than the run did before, that applies only to new ones."""
        now = self.config.checkpoint
        before = self.workdir.config().checkpoint if self.workdir.is_started else now
        if (now.keep < before.keep or now.keep_best < before.keep_best) and (updates := self._checkpoints.updates):
            self.workdir.write_json(KEPT_FILE, {"updates": updates})
            log.info("Earlier settings kept the checkpoints %s. They stay until you delete them.", updates)

    def _warn_of_small_disk(self, shapes: Snapshot) -> None:
        """Warns now, so that the user does not learn it from a save that fails hours later."""
        if self.workdir.is_remote or not pod.is_leader():
            return
        settings, updates = self.config.checkpoint, self.config.train.updates
        saves_left = math.ceil((updates - self.update) / (settings.every or updates))
        replaced = set(self._checkpoints.updates) - set(self._kept_earlier())
        more = min(saves_left + settings.keep_best, settings.keep + settings.keep_best + 1 - len(replaced))
        needed = more * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes.trees()))
        if saves_left > 0 and (free := shutil.disk_usage(self.workdir.path).free) < needed:
            advice = "Lower checkpoint.keep, or give a --workdir on a larger disk or in a bucket."
            log.warning("Checkpoints need %.1f GB more, and %.1f GB are free. %s", needed / 1e9, free / 1e9, advice)


def _as_npz(error: Diverged, width: int) -> bytes:
    """Holds each column as [turns, width] or [turns, 1], and as `rows` the numbers of the mini-batch's turns."""
    arrays, file = {"rows": error.rows}, io.BytesIO()
    for name in error.samples[0].columns:
        column = [sample.columns[name] for sample in error.samples]
        padded = 1 if all(len(values) == 1 for values in column) else width
        arrays[name] = np.stack([np.pad(values, (0, padded - len(values))) for values in column])
    np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
    return file.getvalue()
