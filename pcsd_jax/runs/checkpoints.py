"""Orbax checkpoints: the trained weights, the optimiser, and the metrics of the update that made them."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp

from pcsd_jax.errors import UserError
from pcsd_jax.hardware import hosts
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.runs.workdir import Workdir
from pcsd_jax.training.step import State

log = logging.getLogger(__name__)


class Checkpoints:
    """Saves in the background. With `keep=None` it only reads, and is safe beside a live run."""

    def __init__(self, workdir: Workdir, keep: int | None = None) -> None:
        self.folder = workdir.path / "checkpoints"
        if keep is None and not self.folder.exists():
            raise UserError(f"{workdir.path} has no checkpoint yet. Train it further first.")
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep,
            read_only=keep is None,
            create=keep is not None,
            cleanup_tmp_directories=keep is not None,
        )
        self._manager = ocp.CheckpointManager(
            self.folder if workdir.is_remote else self.folder.resolve(), options=options
        )

    @property
    def updates(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def save(self, update: int, state: State, metrics: Mapping[str, float]) -> None:
        items = ocp.args.Composite(
            weights=ocp.args.StandardSave(state.trained),
            optimizer=ocp.args.StandardSave({"state": state.optimizer, "skipped": state.skipped_in_a_row}),
            metrics_row=ocp.args.JsonSave(dict(metrics)),
        )
        with self._saving():
            self._manager.save(update, args=items, force=True)

    def close(self) -> None:
        """Waits for the save in progress."""
        with self._saving():
            self._manager.close()

    def resume(self, targets: State) -> tuple[int, State, dict[str, float]] | None:
        """The newest checkpoint that can be read, in the shardings of `targets`. Damaged ones are set aside."""
        damaged = []
        for update in reversed(self.updates):
            optimizer = {"state": targets.optimizer, "skipped": targets.skipped_in_a_row}
            try:
                found = self._restore(
                    update,
                    weights=ocp.args.StandardRestore(targets.trained),
                    optimizer=ocp.args.StandardRestore(optimizer),
                    metrics_row=ocp.args.JsonRestore(),
                )
            except UserError as error:
                if update == self.updates[0]:
                    raise UserError(
                        f"{error} No other can be read either. Restore one, or move {self.folder} away to start again."
                    ) from error
                log.warning("%s Falling back to the checkpoint before it.", error)
                damaged.append(update)
                continue
            for number in damaged:
                self._set_aside(number)
            state = State(found.weights, found.optimizer["state"], found.optimizer["skipped"])
            return update, state, found.metrics_row
        return None

    def weights(self, targets: Variables, update: int | None = None) -> tuple[int, Variables]:
        """The trained weights alone, of the last checkpoint unless `update` is given."""
        if not self.updates or (update is not None and update not in self.updates):
            raise UserError(f"{self.folder} has no such checkpoint. It has those of updates {self.updates}.")
        update = self.updates[-1] if update is None else update
        return update, self._restore(update, weights=ocp.args.StandardRestore(targets)).weights

    def _restore(self, update: int, **items: Any) -> Any:
        try:
            return self._manager.restore(update, args=ocp.args.Composite(**items))
        except jax.errors.JaxRuntimeError:  # the device's fault, not the checkpoint's
            raise
        except Exception as error:  # Orbax and TensorStore raise bare Exceptions
            raise UserError(f"The checkpoint {self.folder / str(update)} is damaged ({_gist(error)}).") from error

    def _set_aside(self, update: int) -> None:
        if hosts.is_leader():
            (self.folder / str(update)).rename(self.folder / f"damaged-{update}-{int(time.time())}")
        hosts.exchange(None)
        self._manager.reload()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise UserError(
                f"Saving to {self.folder} failed ({_gist(error)}). Earlier checkpoints are kept: make room "
                "there, then run the same command to resume."
            ) from error


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
