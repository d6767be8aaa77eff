"""Finds the runs in a folder, and reads what a report needs of each."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from pcsd_jax.analysis.spending import with_spending
from pcsd_jax.errors import UserError
from pcsd_jax.runs.episode_log import saved_updates
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import METRICS_FILE, Choice, best_checkpoint, last_update, read_metrics, read_start
from pcsd_jax.settings import fixed_fields

SWEEP_FILE = "sweep.json"


@dataclasses.dataclass(frozen=True, eq=False)
class StoredRun:
    """A run's folder, as of one checkpoint."""

    workdir: Workdir
    stored: dict[str, Any]  # config.json
    fields: dict[str, Any]  # The config's fields that define the experiment, without the seed.
    seed: int
    sweep: dict[str, Any]  # sweep.json, or empty for a run that no sweep made.
    trains: bool  # False for a sweep's untrained rows.
    start_update: int | None  # For a branch, the update of the checkpoint that it started from.
    update: int
    metrics: list[dict[str, float]]  # The rows up to `update`, with what had been spent. Some may be missing.
    evaluations: list[dict[str, Any]]  # Those of `update`.

    @property
    def validation(self) -> dict[str, float] | None:
        """The row of `update`, if the run validated then."""
        return next((row for row in self.metrics if row["update"] == self.update and "val/success" in row), None)

    @property
    def learning_curve(self) -> dict[float, float]:
        """Validation success, by update."""
        return {row["update"]: row["val/success"] for row in self.metrics if "val/success" in row}


def fingerprint_values(runs: Sequence[StoredRun], name: str) -> set[str]:
    """The distinct hashes of one input, such as the model, among the runs that have recorded it."""
    return {run.stored["fingerprints"][name] for run in runs if name in run.stored["fingerprints"]}


def read_run(workdir: Workdir, choice: Choice = None) -> StoredRun:
    fields = fixed_fields(workdir.config())
    seed = fields.pop("seed")
    sweep = workdir.read_json(SWEEP_FILE) if (workdir.path / SWEEP_FILE).exists() else {}
    trains, start = sweep.get("trains", True), read_start(workdir)
    if not trains:
        update = 0
    elif choice == "best":
        update = best_checkpoint(workdir)
    else:
        update = last_update(workdir) if choice is None else int(choice)
    files = sorted((workdir.path / "evaluations").glob(f"*-update{update}-x*.json"))
    rows = [row for row in read_metrics(workdir) if row["update"] <= update]
    return StoredRun(
        workdir=workdir,
        stored=workdir.read_json("config.json"),
        fields=fields,
        seed=seed,
        sweep=sweep,
        trains=trains,
        start_update=start.update if start else None,
        update=update,
        metrics=with_spending(rows, fields["rollout.tasks"] * fields["rollout.group_size"]),
        evaluations=[workdir.read_json(f"evaluations/{file.name}") for file in files],
    )


def find_runs(paths: Sequence[str]) -> list[Workdir]:
    """A run that several paths reach is given once."""
    found: dict[str, Workdir] = {}
    for path in paths:
        if not (runs := runs_in(path)):
            raise UserError(f"There is no run in {path}. Give a folder that train or sweep has written.")
        for run in runs:
            found[str(run.path if run.is_remote else run.path.resolve())] = run
    return list(found.values())


def runs_in(path: str) -> list[Workdir]:
    """The folder itself if it is a run, and the runs up to two folders below it."""
    patterns = ("config.json", "*/config.json", "*/*/config.json")
    candidates = [file.parent for pattern in patterns for file in sorted(Workdir(path).path.glob(pattern))]
    # A model's folder has a config.json too.
    runs = [Workdir(run) for run in candidates if (run / METRICS_FILE).exists() or (run / SWEEP_FILE).exists()]
    return [run for run in runs if not run.config().sft.data]  # A supervised run has no results to compare.


def updates_to_read(workdir: Workdir, update: int | None) -> list[int]:
    """`update`, or else all that have saved episodes."""
    if not (saved := saved_updates(workdir)):
        raise UserError(f"{workdir.path} has no saved episodes. Train for an update, with log.groups above 0.")
    return saved if update is None else [update]


def output_folder(paths: Sequence[str], out: str | None) -> Workdir:
    """`out`, or else report/ inside the only path or beside the first of several."""
    if out:
        return Workdir(out)
    first = Workdir(paths[0]).path
    return Workdir((first if len(paths) == 1 else first.parent) / "report")
