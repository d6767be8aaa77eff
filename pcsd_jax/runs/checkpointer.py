"""Saves a run when a checkpoint is due, and when the run is stopped or fails."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence

import jax
from ml_collections import ConfigDict

from pcsd_jax.errors import Stopped
from pcsd_jax.hardware.hosts import StopRequest, exchange
from pcsd_jax.runs.checkpoints import Checkpoints
from pcsd_jax.runs.metrics import Metrics, best_update
from pcsd_jax.runs.snapshot import Snapshot

log = logging.getLogger(__name__)


def is_due(update: int, every: int, config: ConfigDict) -> bool:
    """Periodic work is also done after the last update. With `every` at 0, it is done only then."""
    return update == config.train.updates or (every > 0 and update % every == 0)


class Checkpointer:
    def __init__(self, config: ConfigDict, checkpoints: Checkpoints) -> None:
        self.stop = StopRequest()
        self._config, self._checkpoints = config, checkpoints
        self._unsaved: Snapshot | None = None  # The last finished update, unless it has a checkpoint.
        self._best: int | None = None

    def resume(self, shapes: Snapshot) -> Snapshot | None:
        """The newest checkpoint, or None for a new run."""
        self._checkpoints.warn_of_small_disk(shapes.trees(), self._config)
        checkpoint = self._checkpoints.resume(shapes.trees(), list(shapes.records()))
        if checkpoint is None:
            return None
        log.info("Resuming after update %d.", checkpoint.update)
        return Snapshot.from_checkpoint(checkpoint)

    def note(self, snapshot: Snapshot) -> None:
        """Takes note of a finished update, which is saved from now on if the run ends early."""
        self._unsaved = snapshot

    def save_if_due(self) -> None:
        """Returns once the arrays are copied from the devices. The files are written in the background."""
        self._checkpoints.check()
        if self._unsaved and is_due(self._unsaved.update, self._config.checkpoint.every, self._config):
            self._save()

    def keep_best(self, rows: Sequence[Metrics]) -> None:
        """With `checkpoint.keep_best`, keeps the update that has validated best in `rows`, and saves it if need be."""
        if not self._config.checkpoint.keep_best:
            return
        unsaved = [self._unsaved.update] if self._unsaved else []
        best = exchange(best_update(rows, self._config, among=self._checkpoints.updates + unsaved))[0]
        if best in unsaved:
            self._save()
        self._checkpoints.protect(best)
        if best != self._best:
            log.info("Update %d has validated best so far, so its checkpoint is kept.", best)
        self._best = best

    def check_stop(self) -> None:
        """Raises Stopped if a signal came. While steps overwrite an unsaved update, they must finish first."""
        if not self._is_overwritten():
            self.stop.check()

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Listens for signals, and saves the last finished update if the run ends early."""
        with self.stop.listening():
            try:
                yield
            except Exception as error:
                # A save needs all hosts, and only a signal is sure to have reached them all.
                all_hosts_are_here = isinstance(error, Stopped) or jax.process_count() == 1
                if all_hosts_are_here and not self._is_overwritten():
                    self._save_and_say_so()
                raise
            self._checkpoints.wait()

    def _save_and_say_so(self) -> None:
        # Ctrl-C also ends the `tee` that a run is piped into. That must not hide why the run stopped.
        with contextlib.suppress(BrokenPipeError):
            self._save()
        self._checkpoints.wait()
        with contextlib.suppress(BrokenPipeError):
            log.info("Stopped after update %d. The same command resumes.", max(self._checkpoints.updates, default=0))

    def _is_overwritten(self) -> bool:
        return self._unsaved is not None and self._unsaved.is_overwritten()

    def _save(self) -> None:
        snapshot, self._unsaved = self._unsaved, None
        if snapshot:
            self._checkpoints.save(snapshot.update, snapshot.trees(), snapshot.records())
            folder = self._checkpoints.folder / str(snapshot.update)
            log.info("Checkpoint %d  %s  saving to %s", snapshot.update, time.strftime("%H:%M:%S"), folder)
