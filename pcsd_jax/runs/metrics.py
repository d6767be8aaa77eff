"""metrics.jsonl, with one flat object for each update, and the same numbers for TensorBoard."""

import dataclasses
import json
import logging
import math
import os
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal

from ml_collections import ConfigDict

from pcsd_jax.errors import UserError
from pcsd_jax.runs.folder import Workdir

log = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"
Metrics = Mapping[str, float]


def read_metrics(workdir: Workdir) -> list[dict[str, float]]:
    """A last line that is cut short is left out: it is being written, or the run was killed while it was."""
    file = workdir.path / METRICS_FILE
    lines = file.read_bytes().split(b"\n") if file.exists() else []
    rows = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            rows.append(row | {"update": int(row["update"])})
        except (KeyError, TypeError, ValueError) as error:
            if number < len(lines):  # Only the last piece has no newline after it.
                raise UserError(f"Line {number} of {file} is not JSON with an update. Remove that line.") from error
    return rows


def run_has_success(rows: Sequence[Metrics]) -> bool:
    """A run has a success only if it logged one with every score."""
    return all(f"{part}/success" in row for row in rows for part in ("train", "val") if f"{part}/score" in row)


def main_measure(rows: Sequence[Metrics], config: ConfigDict) -> str:
    """Returns "success" or "score": the metric under `train/` and `val/` by which the run is shown and ranked."""
    return "success" if config.reward.signal == "won" and run_has_success(rows) else "score"


def best_update(rows: Sequence[Metrics], config: ConfigDict, among: Collection[int]) -> int | None:
    """The earliest of these updates that validated best, or None if none of them was validated."""
    name = f"val/{main_measure(rows, config)}"
    validated = [row for row in rows if name in row and row["update"] in among]
    return int(max(validated, key=lambda row: row[name])["update"]) if validated else None


class MetricsLog:
    """Opens a run's log as it was after `update`: later rows are about to be computed again."""

    def __init__(self, workdir: Workdir, update: int, writes: bool) -> None:
        self._workdir, self._writes = workdir, writes
        logged = read_metrics(workdir)
        self.rows = [row for row in logged if row["update"] <= update]
        if len(self.rows) < len(logged):
            log.warning("Updates %d to %d have no checkpoint, and will be run again.", update + 1, logged[-1]["update"])

    def add(self, row: Metrics) -> None:
        self.rows.append({name: value for name, value in row.items() if math.isfinite(value)})
        if self._writes:
            self._write_events(self.rows[-1])
            self._write_last_row()

    def _write_last_row(self) -> None:
        """A local file is appended to and never replaced, so that `tail -f` can follow it."""
        file = self._workdir.path / METRICS_FILE
        earlier, last = _as_lines(self.rows[:-1]), _as_lines(self.rows[-1:])
        if self._workdir.is_remote or not file.exists() or not file.read_bytes().startswith(earlier):
            self._workdir.write(METRICS_FILE, earlier + last)  # Buckets cannot append. An edited file is tidied.
            return
        if file.stat().length > len(earlier):  # It ends with a torn line, or with updates that are run again.
            os.truncate(file, len(earlier))
        with Path(file).open("ab") as stream:
            stream.write(last)

    def _write_events(self, row: Metrics) -> None:
        """There is one event file for each update, so that an update that is run again replaces its own."""
        name = f"events.out.tfevents.{int(row['update']):010d}.pcsd"
        for file in (self._workdir.path / "tensorboard").glob("events.out.tfevents.*.pcsd"):
            if file.name > name:
                file.unlink()
        self._workdir.write(f"tensorboard/{name}", _event_file(row))


def _as_lines(rows: Sequence[Metrics]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _event_file(row: Metrics) -> bytes:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary
    from tensorboardX.record_writer import RecordWriter

    values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items() if name != "update"]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "events"
        writer = RecordWriter(str(file))
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        event = Event(wall_time=time.time(), step=int(row["update"]), summary=Summary(value=values))
        writer.write(event.SerializeToString())
        writer.close()
        return file.read_bytes()


START_FILE = "start.json"
Choice = int | Literal["best"] | None  # An update, the one that validated best, or the last.


@dataclasses.dataclass(frozen=True)
class Start:
    """The checkpoint that a branch starts from."""

    run: str
    update: int
    kl: float | None  # How far that checkpoint already was from the original model, if its run measured that.
    warm_start: str = ""  # The supervised checkpoint that takes the original model's place as reference and teacher.


def read_start(workdir: Workdir) -> Start | None:
    if not (workdir.path / START_FILE).exists():
        return None
    stored = workdir.read_json(START_FILE)
    return Start(stored["run"], stored["update"], stored["kl"], stored.get("warm_start", ""))


def checkpoint_updates(workdir: Workdir) -> list[int]:
    return sorted(int(folder.name) for folder in (workdir.path / "checkpoints").glob("*") if folder.name.isdecimal())


def last_update(workdir: Workdir) -> int:
    """The update of the last checkpoint or, if the checkpoints were deleted, of the last metrics."""
    return max(checkpoint_updates(workdir) or [int(row["update"]) for row in read_metrics(workdir)], default=0)


def find_update(workdir: Workdir, choice: Choice) -> int:
    """Returns the number of the update that a user means by a number, by "best", or by None for the last."""
    if choice is None:
        return last_update(workdir)
    if choice == "best":
        return best_checkpoint(workdir)
    if not str(choice).isdecimal():
        raise UserError(f"The update is {choice!r}. Give a whole number from 0, or best.")
    return int(choice)


def best_checkpoint(workdir: Workdir) -> int:
    """The update that validated best. It is an error if its checkpoint was not kept."""
    rows = read_metrics(workdir)
    best = best_update(rows, workdir.config(), among=range(1, last_update(workdir) + 1))
    if best is None:
        raise UserError(f"{workdir.path} has no validation after any update. Train it further first.")
    kept = checkpoint_updates(workdir)
    if kept and best not in kept:
        raise UserError(
            f"{workdir.path} validated best after update {best}, but has only the checkpoints of updates {kept}. "
            "Choose one of those with --update, and train later runs with checkpoint.keep_best=true."
        )
    return best
