"""Saves, checks, restores and deletes a run's checkpoints, with Orbax."""

import contextlib
import dataclasses
import errno
import functools
import json
import logging
import os
import re
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from etils import epath

from pcsd_jax.errors import UserError, as_user_error, gist
from pcsd_jax.learning.step import State
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import Choice, checkpoint_updates, find_update

log = logging.getLogger(__name__)

Tree = Any  # A pytree of arrays. Where shapes are asked for, it holds `jax.ShapeDtypeStruct`s with shardings.
# With these words Python and TensorStore report a fault in reaching the files, as opposed to a fault in the files.
OUT_OF_REACH = re.compile(
    "Permission denied|open files|PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED"
)


class Damaged(UserError):
    """A checkpoint's files are not as they were written."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    update: int
    trees: dict[str, Tree]
    records: dict[str, Any]  # JSON values


class Checkpoints:
    """The checkpoints in a run's folder. `read` and `weights` change nothing, so they work beside a live run."""

    def __init__(self, workdir: Workdir) -> None:
        self._workdir = workdir
        self.folder = (workdir.path if workdir.is_remote else workdir.path.resolve()) / "checkpoints"
        # On a GPU, Orbax would otherwise pin the whole checkpoint in host memory, of which XLA allows only 64 GiB.
        handlers = ocp.DefaultCheckpointHandlerRegistry()
        handlers.add(None, ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler(enable_pinned_host_transfer=False))
        self._writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(handler_registry=handlers))
        self.pending: Checkpoint | None = None  # The save that `wait` has not yet confirmed, with shapes for arrays.

    @property
    def updates(self) -> list[int]:
        return checkpoint_updates(self._workdir)

    def check_path(self) -> None:
        """Orbax reads the path as a pattern, and TensorStore reads a backslash as a slash."""
        if re.search(r"\[.+\]|\*\*|\\", str(self.folder)):
            raise UserError(
                f"Checkpoints do not work in {self.folder.parent}, because its path has square brackets, ** or a "
                "backslash. Rename that folder, or give a --workdir elsewhere."
            )

    def save(self, update: int, trees: Mapping[str, Tree], records: Mapping[str, Any]) -> None:
        """Returns once the arrays are copied from the devices. Every host must call this, and later `wait`."""
        self._workdir.check_claim()
        records = json.loads(json.dumps(dict(records)))  # The caller may change the originals during the save.
        items = ocp.args.Composite(
            **{name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()},
            **{name: ocp.args.JsonSave(record) for name, record in records.items()},
            checksums=ocp.args.JsonSave({name: int(_checksum(tree)) for name, tree in trees.items()}),
        )
        with self._saving():
            self._writer.save(self.folder / str(update), args=items, force=True)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), dict(trees))
        self.pending = Checkpoint(update, shapes, records)

    def has_finished(self) -> bool:
        """Returns whether the pending save's files are all written, and raises if writing them has failed."""
        with self._saving():
            self._writer.check_for_errors()
        return self.pending is not None and self.pending.update in self.updates

    def wait(self) -> None:
        """Waits for the pending save, and checks that every array in it can be opened."""
        saved, self.pending = self.pending, None
        if saved:
            with self._saving():
                self._writer.wait_until_finished()
        if saved and jax.process_index() == 0:
            try:
                with self._reading(saved.update):
                    self._check_structure(saved.update, saved.trees, list(saved.records))
            except Damaged as error:
                raise UserError(f"{error} It was only just saved, so check the disk. Earlier ones are kept.") from error

    def delete_all_but(self, kept: Collection[int]) -> None:
        """Also deletes what killed saves left, so no save may be pending. Only one host calls this."""
        self._workdir.check_claim()
        for folder in self._workdir.glob("checkpoints/[0-9]*"):
            if re.fullmatch(r"[0-9]+(\.orbax-checkpoint-tmp.*)?", folder.name) and folder.name not in map(str, kept):
                folder.rmtree()

    def resume(self, tree_shapes: Mapping[str, Tree], record_names: Sequence[str]) -> Checkpoint | None:
        """Returns the newest sound checkpoint, or None if there are none. Damaged newer ones are set aside."""
        updates = self.updates
        for update in reversed(updates):
            try:
                checkpoint = self._restore(update, tree_shapes, record_names)
            except Damaged as error:
                if jax.process_count() > 1:  # The other hosts may have read their shards, and gone on.
                    raise UserError(f"{error} Move it away, and the one before it will be used.") from error
                if update == updates[0]:
                    advice = f"No other can be read either. Restore one, or move {self.folder} away to start again."
                    raise UserError(f"{error} {advice}") from error
                log.warning("%s Falling back to the checkpoint before it.", error)
            else:
                for damaged in updates[updates.index(update) + 1 :]:
                    (self.folder / str(damaged)).rename(self.folder / f"damaged-{damaged}-{int(time.time())}")
                return checkpoint
        return None

    def read(
        self, tree_shapes: Mapping[str, Tree], record_names: Sequence[str] = (), update: Choice = None
    ) -> Checkpoint:
        """Reads only the named items, by default from the last checkpoint."""
        if not (updates := self.updates):
            raise UserError(f"{self._workdir.path} has no checkpoint yet. Train it further first.")
        if (number := find_update(self._workdir, update)) not in updates:
            raise UserError(f"{self.folder} has no such checkpoint. It has those of updates {updates}.")
        try:
            return self._restore(number, tree_shapes, record_names)
        except Damaged as error:
            raise UserError(f"{error} Choose another of {updates} with --update.") from error

    def weights(self, shapes: Tree, update: Choice = None) -> tuple[int, Tree]:
        """Returns a checkpoint's update and its trained weights, which are all that evaluation and export need."""
        checkpoint = self.read({"weights": shapes}, update=update)
        return checkpoint.update, checkpoint.trees["weights"]

    def _restore(self, update: int, tree_shapes: Mapping[str, Tree], record_names: Sequence[str]) -> Checkpoint:
        wanted = ocp.args.Composite(
            **{name: ocp.args.StandardRestore(shapes) for name, shapes in tree_shapes.items()},
            **{name: ocp.args.JsonRestore() for name in (*record_names, "checksums")},
        )
        with self._reading(update):
            self._check_structure(update, tree_shapes, record_names)
            found = ocp.Checkpointer(ocp.CompositeCheckpointHandler()).restore(self.folder / str(update), args=wanted)
            for name in tree_shapes:
                if int(_checksum(found[name])) != found["checksums"][name]:
                    raise ValueError(f"the checksum of its {name} does not match")
        return Checkpoint(update, {x: found[x] for x in tree_shapes}, {x: found[x] for x in record_names})

    def _check_structure(self, update: int, tree_shapes: Mapping[str, Tree], record_names: Sequence[str]) -> None:
        """Refuses a checkpoint that is whole but holds other arrays. Falling back to an older one would not help."""
        folder = self.folder / str(update)
        absent = [name for name in (*tree_shapes, *record_names) if not (folder / name).exists()]
        if absent and set(absent) & set(json.loads((folder / "_CHECKPOINT_METADATA").read_bytes())["item_handlers"]):
            raise FileNotFoundError(f"it has lost its {absent[0]}")
        present = {name: shapes for name, shapes in tree_shapes.items() if name not in absent}
        wanted = _describe(present)
        stored = _describe({name: ocp.StandardCheckpointHandler().metadata(folder / name).tree for name in present})
        differences = [f"it has no {name}" for name in absent] + [
            f"{path} is {stored.get(path, 'absent')} there and {wanted.get(path, 'absent')} here"
            for path in sorted(stored | wanted)
            if stored.get(path) != wanted.get(path)
        ]
        if differences:
            raise UserError(
                f"The checkpoint {folder} has another structure than this run needs: {'; '.join(differences[:3])}. "
                "Use the model, method and library versions that wrote it (see config.json), or give another --workdir."
            )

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
            self.check_path()
            obstacle = error if OUT_OF_REACH.search(f"{error} {error.__cause__}") else _obstacle_in(folder)
            if obstacle:
                raise UserError(f"Cannot reach {folder} ({gist(obstacle)}). Fix that, then run this again.") from error
            raise Damaged(f"The checkpoint {folder} is damaged ({gist(error)}).") from error

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore raises ValueError.
            self.pending = None
            advice = "check that this machine's credentials may write" if self._workdir.is_remote else "make room"
            disk_full = os.strerror(errno.ENOSPC)  # TensorStore says this only at the end of a long message.
            cause = disk_full if disk_full in str(error) else gist(error)
            raise UserError(
                f"Saving to {self.folder} failed ({cause}). Earlier checkpoints are kept: {advice} "
                "there, then run the same command to resume."
            ) from error


def _obstacle_in(path: epath.Path) -> OSError | None:
    """Returns the first error in opening the files under `path`. Orbax takes a forbidden file for a lost one."""
    try:
        if path.is_dir():
            return next(filter(None, map(_obstacle_in, path.iterdir())), None)
        with path.open("rb") as file:
            file.read(1)
    except OSError as error:
        return error
    return None


def _describe(trees: Tree) -> dict[str, str]:
    """Returns the type and shape of each array by its path, as in {"weights/params/norm": "float32[64]"}."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): f"{leaf.dtype}{list(leaf.shape)}"
        for path, leaf in jax.tree.leaves_with_path(trees)
    }


@jax.jit
def _checksum(tree: Tree) -> jax.Array:
    """Adds up the arrays' bits, read as unsigned integers, modulo 2**32. Orbax stores no checksum of its own.

    A sum of integers is exact, so it is the same however the arrays are sharded.
    """
    total = jnp.uint32(0)
    for leaf in jax.tree.leaves(tree):
        bits = min(8 * leaf.dtype.itemsize, 32)
        total += jnp.atleast_1d(leaf).view(f"uint{bits}").sum(dtype=jnp.uint32)
    return total


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """Everything that changes from one update to the next, as it is after `update` updates."""

    update: int
    state: State
    average: Variables | None  # The moving average of `state.trained`, for teacher=ema.
    method_state: str | None  # The method's host state, as JSON.
    metrics: dict[str, float]  # A checkpoint holds that update's metrics, so that a resume can log them.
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
        """Returns whether the next update's steps have begun to reuse this one's memory."""
        return any(array.is_deleted() for array in jax.tree.leaves(self.trees()))


@functools.partial(jax.jit, static_argnums=2, donate_argnums=0)
def moved_average(average: Variables, trained: Variables, decay: float) -> Variables:
    """Returns decay × average + (1 − decay) × trained."""
    return optax.incremental_update(trained, average, 1 - decay)
