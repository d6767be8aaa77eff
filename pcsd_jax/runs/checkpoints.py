"""Saves and restores the training state with Orbax."""

import contextlib
import dataclasses
import errno
import functools
import json
import logging
import math
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from etils import epath
from ml_collections import ConfigDict

from pcsd_jax.errors import Stopped, UserError, as_user_error, gist
from pcsd_jax.hardware.pod import StopRequest, exchange
from pcsd_jax.learning.step import State
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import Choice, Metrics, best_update, find_update

# Keeps Orbax and TensorStore from printing what `Checkpoints` reports itself.
#
# When a save fails, each of their threads prints a traceback, which makes two dozen for one full disk. The error still
# reaches the main thread, where it becomes one message.


@functools.cache  # Once is enough.
def quieten_orbax() -> None:
    logging.getLogger("absl").addFilter(_is_worth_logging)
    show_unraisable = sys.unraisablehook

    def show_unless_late_result(unraisable: Any) -> None:
        # After a failure Orbax closes its event loop, and TensorStore's remaining results have nowhere to go.
        if str(unraisable.exc_value) != "Event loop is closed":
            show_unraisable(unraisable)

    sys.unraisablehook = show_unless_late_result


def _is_worth_logging(record: logging.LogRecord) -> bool:
    has_traceback = bool(record.exc_info)
    warns_of_reading_only = bool(re.search("read.only", str(record.msg)))  # Orbax does so whenever it is asked to read.
    return not has_traceback and not warns_of_reading_only


Tree = Any  # A pytree of arrays. Where shapes are asked for, it holds `jax.ShapeDtypeStruct`s with shardings.

log = logging.getLogger(__name__)
# How Python and TensorStore word a fault in reaching the files, as opposed to a fault in the files.
OUT_OF_REACH = re.compile(
    "Permission denied|open files|PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED"
)


class Damaged(UserError):
    """A checkpoint's files are not as they were written."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    update: int
    trees: dict[str, Tree]
    records: dict[str, Any]


@dataclasses.dataclass
class _NewestAndProtected:
    """Tells Orbax which checkpoints to keep after a save."""

    newest: int | None  # None keeps all.
    protected: int | None = None

    def keeps(self, update: int, updates: Sequence[int]) -> bool:
        return self.newest is None or update == self.protected or update in sorted(updates)[-self.newest :]

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        updates = [checkpoint.step for checkpoint in checkpoints]
        return [self.keeps(update, updates) for update in updates]


class Checkpoints:
    """A run's checkpoints. Saving happens in the background. With `keep=None` it only reads, even beside a live run."""

    def __init__(self, workdir: Workdir, keep: int | None = None) -> None:
        quieten_orbax()
        self._workdir, self.folder = workdir, workdir.path / "checkpoints"
        writes = keep is not None
        if not writes and not self.folder.exists():
            raise UserError(f"{workdir.path} has no checkpoint yet. Train it further first.")
        self._policy = _NewestAndProtected(keep)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._policy, read_only=not writes, create=writes, cleanup_tmp_directories=writes
        )
        self._is_remote = workdir.is_remote
        self._manager = ocp.CheckpointManager(
            self.folder if workdir.is_remote else self.folder.resolve(), options=options
        )

    @property
    def updates(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def warn_of_small_disk(self, trees: Tree, config: ConfigDict) -> None:
        """Warns at the start of a run, so that the user does not learn it from a save that fails hours later."""
        if self._is_remote:
            return
        updates_left = config.train.updates - max(self.updates, default=0)
        saves_left = math.ceil(updates_left / (config.checkpoint.every or config.train.updates))
        # An old checkpoint is deleted only once a new one is whole, so one more than `keep` exist for a while.
        most_at_once = config.checkpoint.keep + (2 if config.checkpoint.keep_best else 1)
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(trees))
        needed = size * min(saves_left, most_at_once - len(self.updates))
        free = shutil.disk_usage(self.folder).free
        if free < needed:
            advice = "Lower checkpoint.keep, or give a --workdir on a larger disk or in a bucket."
            log.warning("Checkpoints need %.1f GB more, and %.1f GB are free. %s", needed / 1e9, free / 1e9, advice)

    def save(self, update: int, trees: Mapping[str, Tree], records: Mapping[str, Any]) -> None:
        """Returns once the arrays are copied from the devices. Every host must call it. A tree may not be empty."""
        checksums = {name: int(_checksum(tree)) for name, tree in trees.items()}
        records = json.loads(json.dumps(dict(records)))  # A copy, because the caller may change them meanwhile.
        items = ocp.args.Composite(
            **{name: ocp.args.StandardSave(tree) for name, tree in trees.items()},
            **{name: ocp.args.JsonSave(record) for name, record in records.items()},
            checksums=ocp.args.JsonSave(checksums),
        )
        with self._saving():
            self._manager.save(update, args=items, force=True)

    def protect(self, update: int | None) -> None:
        """Keeps this checkpoint besides the newest, in place of the one protected before. Every host must call it."""
        before, self._policy.protected = self._policy.protected, update
        if before in self.updates and not self._policy.keeps(before, self.updates):
            self.wait()  # Its successor must be whole first.
            with self._saving():
                self._manager.delete(before)

    def check(self) -> None:
        """Raises if a save has failed in the background."""
        with self._saving():
            self._manager.check_for_errors()

    def wait(self) -> None:
        with self._saving():
            self._manager.wait_until_finished()

    def close(self) -> None:
        with self._saving():
            self._manager.close()

    def resume(self, tree_shapes: Mapping[str, Tree], record_names: Sequence[str]) -> Checkpoint | None:
        """The newest checkpoint that is not damaged, or None if there are none. Damaged newer ones are set aside."""
        damaged: list[int] = []
        for update in reversed(self.updates):
            try:
                checkpoint = self._restore(update, tree_shapes, record_names)
            except Damaged as error:
                if jax.process_count() > 1:  # The other hosts may have read their shards, and gone on.
                    raise UserError(f"{error} Move it away, and the one before it will be used.") from error
                if update == self.updates[0]:
                    raise UserError(
                        f"{error} No other can be read either. Restore one, or move {self.folder} away to start again."
                    ) from error
                log.warning("%s Falling back to the checkpoint before it.", error)
                damaged.append(update)
            else:
                for newer in damaged:
                    self._set_aside(newer)
                return checkpoint
        return None

    def read(
        self, tree_shapes: Mapping[str, Tree], record_names: Sequence[str] = (), update: int | None = None
    ) -> Checkpoint:
        """Only the named items, from the last checkpoint unless `update` is given. Nothing in the folder changes."""
        if not self.updates or (update is not None and update not in self.updates):
            raise UserError(f"{self.folder} has no such checkpoint. It has those of updates {self.updates}.")
        try:
            return self._restore(self.updates[-1] if update is None else update, tree_shapes, record_names)
        except Damaged as error:
            raise UserError(f"{error} Choose another of {self.updates} with --update.") from error

    def weights(self, shapes: Tree, update: Choice = None) -> tuple[int, Tree]:
        """The update and the trained weights of a checkpoint, which is all that evaluation and export need."""
        checkpoint = self.read(
            {"weights": shapes}, update=None if update is None else find_update(self._workdir, update)
        )
        return checkpoint.update, checkpoint.trees["weights"]

    def _restore(self, update: int, tree_shapes: Mapping[str, Tree], record_names: Sequence[str]) -> Checkpoint:
        with self._reading(update):
            self._check_structure(update, tree_shapes, record_names)
            wanted = ocp.args.Composite(
                **{name: ocp.args.StandardRestore(shapes) for name, shapes in tree_shapes.items()},
                **{name: ocp.args.JsonRestore() for name in (*record_names, "checksums")},
            )
            found = self._manager.restore(update, args=wanted)
            for name in tree_shapes:
                if int(_checksum(found[name])) != found["checksums"][name]:
                    raise ValueError(f"the checksum of its {name} does not match")
        trees = {name: found[name] for name in tree_shapes}
        return Checkpoint(update, trees, {name: found[name] for name in record_names})

    def _check_structure(self, update: int, tree_shapes: Mapping[str, Tree], record_names: Sequence[str]) -> None:
        """Refuses a checkpoint that is whole but holds other arrays. Falling back to an older one would not help."""
        folder = self.folder / str(update)
        absent = [name for name in (*tree_shapes, *record_names) if not (folder / name).exists()]
        if absent:
            saved = json.loads((folder / "_CHECKPOINT_METADATA").read_bytes())["item_handlers"]
            if lost := [name for name in absent if name in saved]:
                raise FileNotFoundError(f"it has lost its {lost[0]}")
        absolute = self._manager.directory / str(update)  # Orbax refuses a relative path.
        differences = [f"it has no {name}" for name in absent]
        for name, shapes in tree_shapes.items():
            if name not in absent:
                stored = _describe(name, ocp.StandardCheckpointHandler().metadata(absolute / name).tree)
                wanted = _describe(name, shapes)
                differences += [
                    f"{path} is {stored.get(path, 'absent')} there and {wanted.get(path, 'absent')} here"
                    for path in sorted(stored | wanted)
                    if stored.get(path) != wanted.get(path)
                ]
        if differences:
            raise UserError(
                f"The checkpoint {folder} has another structure than this run needs: {'; '.join(differences[:3])}. "
                "Use the model, method and library versions that wrote it (see config.json), or give another --workdir."
            )

    def _set_aside(self, update: int) -> None:
        (self.folder / str(update)).rename(self.folder / f"damaged-{update}-{int(time.time())}")
        self._manager.reload()

    @contextlib.contextmanager
    def _reading(self, update: int) -> Iterator[None]:
        """Tells damage in the files from every other reason why they cannot be read."""
        folder = self.folder / str(update)
        try:
            yield
        except (jax.errors.JaxRuntimeError, MemoryError):
            raise
        except Exception as error:  # Orbax and TensorStore raise bare Exceptions.
            if as_user_error(error) and not isinstance(error, FileNotFoundError):
                raise
            obstacle = error if OUT_OF_REACH.search(f"{error} {error.__cause__}") else _obstacle_in(folder)
            if obstacle:
                raise UserError(f"Cannot reach {folder} ({gist(obstacle)}). Fix that, then run this again.") from error
            raise Damaged(f"The checkpoint {folder} is damaged ({gist(error)}).") from error

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore raises ValueError.
            advice = "check that this machine's credentials may write" if self._is_remote else "make room"
            # TensorStore names a full disk only at the end of a long message.
            disk_full = os.strerror(errno.ENOSPC)
            cause = disk_full if disk_full in str(error) else gist(error)
            raise UserError(
                f"Saving to {self.folder} failed ({cause}). Earlier checkpoints are kept: {advice} "
                "there, then run the same command to resume."
            ) from error


def _obstacle_in(path: epath.Path) -> OSError | None:
    """The first error in opening the files under `path`. Orbax takes a file that it may not read for a lost one."""
    try:
        if path.is_dir():
            for child in path.iterdir():
                if obstacle := _obstacle_in(child):
                    return obstacle
        else:
            with path.open("rb") as file:
                file.read(1)
    except OSError as error:
        return error
    return None


def _describe(name: str, tree: Tree) -> dict[str, str]:
    """The type and shape of each array by its path, as in {"weights/params/norm": "float32[64]"}."""
    descriptions = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        key = jax.tree_util.keystr(path, simple=True, separator="/")
        descriptions[f"{name}/{key}"] = f"{leaf.dtype}{list(leaf.shape)}"
    return descriptions


@jax.jit
def _checksum(tree: Tree) -> jax.Array:
    """The sum of the arrays' bits, read as unsigned integers, modulo 2**32. Orbax stores no checksum of its own.

    A sum of integers is exact, so it is the same however the arrays are sharded.
    """
    total = jnp.uint32(0)
    for leaf in jax.tree.leaves(tree):
        bits = min(8 * leaf.dtype.itemsize, 32)
        total += jnp.atleast_1d(leaf).view(f"uint{bits}").sum(dtype=jnp.uint32)
    return total


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The run after `update` updates."""

    update: int
    state: State
    average: Variables | None  # The moving average of `state.trained`, for teacher=ema.
    method_state: str | None  # The method's host state, as JSON.
    metrics: dict[str, float]  # Of that update. A checkpoint has them, so that a resume can log them if need be.
    task_state: str | None = None  # The task source's state, as JSON. It is "" before the first update.

    def trees(self) -> dict[str, Any]:
        state = self.state
        trees = {"weights": state.trained, "optimizer": {"state": state.optimizer, "skipped": state.skipped_in_a_row}}
        if self.average is not None:
            trees["teacher"] = self.average
        if state.learned is not None:
            trees["method"] = {"params": state.learned, "optimizer": state.learned_optimizer}
        return trees

    def records(self) -> dict[str, Any]:
        records: dict[str, Any] = {"metrics_row": self.metrics}
        if self.method_state is not None:
            records["method_state"] = {"json": self.method_state}
        if self.task_state is not None:
            records["task_state"] = {"json": self.task_state}
        return records

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        trees, records = checkpoint.trees, checkpoint.records
        optimizer, method = trees["optimizer"], trees.get("method", {})
        state = State(
            trees["weights"], optimizer["state"], optimizer["skipped"], method.get("params"), method.get("optimizer")
        )
        method_state, task_state = (records.get(name, {}).get("json") for name in ("method_state", "task_state"))
        return cls(checkpoint.update, state, trees.get("teacher"), method_state, records["metrics_row"], task_state)

    def is_overwritten(self) -> bool:
        """Whether the next update's steps have begun to reuse this one's memory."""
        return any(array.is_deleted() for array in jax.tree.leaves(self.trees()))


@functools.partial(jax.jit, static_argnums=2, donate_argnums=0)
def moved_average(average: Variables, trained: Variables, decay: float) -> Variables:
    """decay × average + (1 − decay) × trained"""
    return optax.incremental_update(trained, average, 1 - decay)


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
