"""Which checkpoints a run has, and which one it branched from. Reports use this, so it imports no JAX."""

import dataclasses
from typing import Literal

from pcsd_jax.errors import UserError
from pcsd_jax.runs.metrics import best_update, read_metrics
from pcsd_jax.runs.workdir import Workdir

START_FILE = "start.json"
Choice = int | Literal["best"] | None  # An update, the one that validated best, or the last.


@dataclasses.dataclass(frozen=True)
class Start:
    """The checkpoint that a branch starts from."""

    run: str
    update: int
    kl: float | None  # How far that checkpoint already was from the original model, if its run measured that.


def read_start(workdir: Workdir) -> Start | None:
    if not (workdir.path / START_FILE).exists():
        return None
    stored = workdir.read_json(START_FILE)
    return Start(stored["run"], stored["update"], stored["kl"])


def checkpoint_updates(workdir: Workdir) -> list[int]:
    return sorted(int(folder.name) for folder in (workdir.path / "checkpoints").glob("*") if folder.name.isdecimal())


def last_update(workdir: Workdir) -> int:
    """The update of the last checkpoint or, if the checkpoints were deleted, of the last metrics."""
    return max(checkpoint_updates(workdir) or [int(row["update"]) for row in read_metrics(workdir)], default=0)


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
