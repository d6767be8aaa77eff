"""metrics.jsonl, with one flat object for each update, and the same numbers for TensorBoard."""

import json
import logging
import math
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from pcsd_jax.errors import UserError
from pcsd_jax.runs.workdir import Workdir

log = logging.getLogger(__name__)


def read_metrics(workdir: Workdir) -> list[dict[str, float]]:
    file = workdir.path / "metrics.jsonl"
    try:
        return [json.loads(line) for line in file.read_text().splitlines() if line] if file.exists() else []
    except ValueError as error:
        raise UserError(f"{file} has a line that is not JSON ({error}). Remove that line.") from error


class MetricsLog:
    """Opens a run's log as it was after `update`: later rows are about to be computed again."""

    def __init__(self, workdir: Workdir, update: int, writes: bool) -> None:
        self.workdir, self.writes = workdir, writes
        logged = read_metrics(workdir)
        self.rows = [row for row in logged if row["update"] <= update]
        if len(self.rows) < len(logged):
            log.warning("Updates %d to %d have no checkpoint, and will be run again.", update + 1, logged[-1]["update"])

    def add(self, row: Mapping[str, float]) -> None:
        self.rows.append({name: value for name, value in row.items() if math.isfinite(value)})
        if not self.writes:
            return
        # One event file for each update, so that a repeated update replaces its own.
        name = f"events.out.tfevents.{int(row['update']):010d}.pcsd"
        for stale in (self.workdir.path / "tensorboard").glob("events.out.tfevents.*.pcsd"):
            if stale.name > name:
                stale.unlink()
        self.workdir.write(f"tensorboard/{name}", _event_file(self.rows[-1]))
        self.workdir.write("metrics.jsonl", "".join(json.dumps(row) + "\n" for row in self.rows).encode())


def _event_file(row: Mapping[str, float]) -> bytes:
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
