"""Writes and reads a run's metrics, and finds from them the update that a user names. This module imports no JAX."""

import dataclasses
import json
import logging
import os
import re
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal

from ml_collections import ConfigDict

from pcsd_jax.errors import UserError
from pcsd_jax.runs.folder import Workdir

log = logging.getLogger(__name__)

METRICS_FILE, START_FILE = "metrics.jsonl", "start.json"
Metrics = Mapping[str, float]
Choice = int | Literal["best"] | None  # An update, the one that validated best, or the last.
# These files belong to the update that is in their name. Earlier releases wrote an event file for each update.
UPDATE_FILES = {
    "episodes/[0-9]*": r"^([0-9]+)\.",
    "episodes/evaluation-*": r".*-update([0-9]+)-",
    "evaluations/*": r".*-update([0-9]+)-",
    "other-evaluations/*/*/*": r".*-update([0-9]+)-",
    "diverged/*": r"^([0-9]+)\.",
    "tensorboard/*.pcsd": r"\.([0-9]+)\.pcsd$",
}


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


def rewind(workdir: Workdir, update: int) -> list[dict[str, float]]:
    """Prepares the folder to go on after `update`, and returns the rows so far. Later results are set aside."""
    file, logged = workdir.path / METRICS_FILE, read_metrics(workdir)
    rows = [row for row in logged if row["update"] <= update]
    later = [
        found
        for pattern, numbered in UPDATE_FILES.items()
        for found in workdir.glob(pattern)
        if (match := re.search(numbered, found.name)) and int(match[1]) > update
    ]
    if later or len(rows) < len(logged):
        aside = f"set-aside/{time.strftime('%Y-%m-%d-%H%M%S')}-{os.urandom(2).hex()}"
        curves = workdir.glob("tensorboard/events.*") if update == 0 else []  # The whole run is about to be replaced.
        for found in (*workdir.glob(METRICS_FILE), *curves, *later):
            workdir.write(f"{aside}/{found.relative_to(workdir.path)}", found.read_bytes())
        for found in later:
            found.unlink()
        message = "Updates after %d have no checkpoint, and will be run again. Their old results are in %s."
        log.warning(message, update, workdir.path / aside)

    content, stored = b"".join(map(_as_line, rows)), file.read_bytes() if file.exists() else b""
    if stored != content and stored.startswith(content) and not workdir.is_remote:
        os.truncate(file, len(content))  # A file that is replaced would lose a reader such as `tail -f`.
    elif stored != content:
        workdir.write(METRICS_FILE, content)
    return rows


def append_row(workdir: Workdir, row: Metrics, events_file: str) -> None:
    """Adds a row to TensorBoard's events and to metrics.jsonl. Each start of a run has its own `events_file`."""
    from tensorboardX import SummaryWriter
    from tensorboardX.summary import Summary

    update, name = int(row["update"]), f"tensorboard/{events_file}"
    # A file's first event makes TensorBoard forget what earlier files hold from this update on.
    purge_step = None if (workdir.path / name).exists() else update
    # The writer works in a thread, and only closing it waits for that. So each row has its own, in a local folder.
    with tempfile.TemporaryDirectory() as folder:
        with SummaryWriter(folder, purge_step=purge_step) as writer:
            # add_scalar would rename a task type that has a space or a colon.
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in row.items() if tag != "update"]
            writer.file_writer.add_summary(Summary(value=values), update)
        workdir.append(name, next(Path(folder).iterdir()).read_bytes())
    workdir.append(METRICS_FILE, _as_line(row))


def _as_line(row: Metrics) -> bytes:
    return json.dumps(row).encode() + b"\n"


def run_has_success(rows: Sequence[Metrics], part: str = "") -> bool:
    """A run, or that part of its mixture, has a success only if it logged one with every score."""
    names = [f"{phase}/{part}/" if part else f"{phase}/" for phase in ("train", "val")]
    return all(f"{name}success" in row for row in rows for name in names if f"{name}score" in row)


def main_measure(rows: Sequence[Metrics], config: ConfigDict) -> str:
    """Returns "success" or "score": the metric under `train/` and `val/` by which the run is shown and ranked."""
    return "success" if config.reward.signal == "won" and run_has_success(rows) else "score"


def best_update(rows: Sequence[Metrics], config: ConfigDict, among: Collection[int]) -> int | None:
    """Returns the earliest of these updates that validated best, or None if none of them was validated."""
    name = f"val/{main_measure(rows, config)}"
    validated = [row for row in rows if name in row and row["update"] in among]
    return int(max(validated, key=lambda row: row[name])["update"]) if validated else None


def checkpoint_updates(workdir: Workdir) -> list[int]:
    """Lists the finished checkpoints. On a disk Orbax renames a folder when it is whole, and in a bucket marks it."""
    folders = [folder for folder in workdir.glob("checkpoints/*") if folder.name.isdecimal()]
    return sorted(int(x.name) for x in folders if not workdir.is_remote or (x / "commit_success.txt").exists())


def last_update(workdir: Workdir) -> int:
    """Returns the update of the last checkpoint or, if the checkpoints were deleted, of the last metrics."""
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
    """Returns the update that validated best. It is an error if the run has checkpoints, but not that one."""
    best = best_update(read_metrics(workdir), workdir.config(), among=range(1, last_update(workdir) + 1))
    if best is None:
        raise UserError(f"{workdir.path} has no validation after any update. Train it further first.")
    kept = checkpoint_updates(workdir)
    if kept and best not in kept:
        raise UserError(
            f"{workdir.path} validated best after update {best}, but has only the checkpoints of updates {kept}. "
            "Choose one of those with --update."
        )
    return best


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
