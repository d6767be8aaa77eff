"""Finds the runs and evaluations in a folder, and reads what a report needs of each. It imports none of their code."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from pcsd_jax.errors import UserError
from pcsd_jax.runs.episode_log import saved_updates
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.identity import is_old, stored_fingerprints
from pcsd_jax.runs.metrics import METRICS_FILE, Choice, find_update, read_metrics, read_start
from pcsd_jax.settings import fixed_fields

SWEEP_FILE = "sweep.json"
Result = dict[str, Any]  # the content of an evaluation's file


class StoredRun:
    """A run's folder, as of one checkpoint."""

    def __init__(self, workdir: Workdir, choice: Choice = None) -> None:
        self.workdir, self.stored = workdir, workdir.read_json("config.json")
        self.fingerprints = stored_fingerprints(workdir)
        self.fields = fixed_fields(workdir.config())  # those that define the experiment, without the seed
        self.seed = self.fields.pop("seed")
        self.sweep = workdir.read_json(SWEEP_FILE) if (workdir.path / SWEEP_FILE).exists() else {}
        self.trains = self.sweep.get("trains", True)  # A sweep's untrained rows do not.
        self.start_update = start.update if (start := read_start(workdir)) else None  # A branch has one.
        self.update = find_update(workdir, choice) if self.trains else 0
        episodes = self.fields["rollout.tasks"] * self.fields["rollout.group_size"]
        self.logged = _with_spending(read_metrics(workdir), episodes)
        self.metrics = [row for row in self.logged if row["update"] <= self.update]
        self.evaluations = read_results(workdir, self.update)

    def curve(self, metric: str) -> dict[float, float]:
        return {row["update"]: row[metric] for row in self.metrics if metric in row}

    def curve_names(self) -> list[str]:
        """The names of the validation sets and of a mixture's parts. The whole run has the name ""."""
        keys = {key: None for row in self.logged for key in row}
        names = [match[1] for key in keys if (match := re.fullmatch(r"(?:train|val)/(.+)/score", key))]
        # A game's own metric or a task type may be called "score" too.
        return ["", *(name for name in dict.fromkeys(names) if not {"env", "success", "score"} & {*name.split("/")})]

    def has_success(self, name: str = "") -> bool:
        """Whether every row with a score has a success, in the mixture's part that `name` is of, or in the whole run.

        A lone reward stops giving wins once it has passed 1, and its earlier wins then mean nothing.
        """
        if self._has_undefined_wins:
            return False
        part = name.partition("/")[0]
        is_part = any(f"train/{part}/score" in row for row in self.logged)
        scopes = [f"train/{part}", f"val/{part}", f"val/{name}"] if is_part else ["train", "val"]
        return all(f"{x}/success" in row for row in self.logged for x in scopes if f"{x}/score" in row)

    @functools.cached_property
    def _has_undefined_wins(self) -> bool:
        """Earlier releases let any total of 1 win a data set's row, even from several rewards or on another scale."""
        if self.fields["env.name"] != "pcsd_jax.envs.dataset:Dataset" or not is_old(self.workdir):
            return False
        rewards = self.fields["env.reward"]
        scores = [row.get(f"{stage}/score", 0) for row in self.logged for stage in ("train", "val")]
        scores += [episode["score"] or 0 for result in self.evaluations for episode in result["episodes"]]
        are_several = "," in rewards if isinstance(rewards, str) else len(rewards) > 1
        return are_several or any(not 0 <= round(score, 6) <= 1 for score in scores)


def read_results(workdir: Workdir, update: int | str = "*") -> list[Result]:
    # Earlier releases made a folder for each slash in a split's name. Those come first, so that a newer result wins.
    files = _find(Workdir(workdir.path / "evaluations"), f"*-update{update}-x*.json", depths=range(5, -1, -1))
    return [Workdir(file.parent).read_json(file.name) for file in files]


def loose_results(path: str) -> list[tuple[str, Result]]:
    """The evaluations that are no run's own, such as those of a plain model, each with its folder's name."""
    folders = [Workdir(found.parent) for found in _find(Workdir(path), "evaluations")]
    return [(x.path.name, result) for x in folders if not x.is_started for result in read_results(x)]


def runs_in(path: str) -> list[Workdir]:
    """The folder itself if it is a run, and the runs up to two folders below it."""
    candidates = [file.parent for file in _find(Workdir(path), "config.json")]
    # A model's folder has a config.json too.
    runs = [Workdir(run) for run in candidates if (run / METRICS_FILE).exists() or (run / SWEEP_FILE).exists()]
    return [run for run in runs if not run.config().sft.data]  # A supervised run has no results to compare.


def find_runs(paths: Sequence[str]) -> list[Workdir]:
    """A run that several paths reach is given once."""
    found: dict[str, Workdir] = {}
    for path in paths:
        if not (runs := runs_in(path)):
            raise UserError(f"There is no run in {path}. Give a folder that train or sweep has written.")
        found |= {str(run.path if run.is_remote else run.path.resolve()): run for run in runs}
    return list(found.values())


def updates_to_read(workdir: Workdir, update: int | None) -> list[int]:
    """`update`, or else all that have saved episodes."""
    if not (saved := saved_updates(workdir)):
        raise UserError(f"{workdir.path} has no saved episodes. Train for an update, with log.groups above 0.")
    return saved if update is None else [update]


def output_folder(paths: Sequence[str], out: str | None) -> Workdir:
    """`out`, or else report/ inside the only path or beside the first of several."""
    first = Workdir(paths[0]).path
    return Workdir(out or (first if len(paths) == 1 else first.parent) / "report")


def _find(folder: Workdir, pattern: str, depths: Sequence[int] = range(3)) -> list[epath.Path]:
    return [file for depth in depths for file in sorted(folder.glob("*/" * depth + pattern))]


def _with_spending(rows: Sequence[dict[str, float]], episodes: int) -> list[dict[str, float]]:
    """Adds running totals to the rows of a run with `episodes` in an update: `tokens` sampled to train, and `hours`."""
    spent = {0: (0.0, 0.0)}
    for row in rows:
        first_draw = episodes * row.get("train/turns", 0) * row.get("train/response_tokens", 0)
        spent[int(row["update"])] = first_draw + row.get("refill/extra_tokens", 0), row.get("time/total", 0) / 3600
    # An update whose row was lost counts like its neighbours.
    tokens, hours = (np.interp(range(max(spent) + 1), list(spent), x).cumsum() for x in np.transpose([*spent.values()]))
    return [row | {"tokens": tokens[int(row["update"])], "hours": hours[int(row["update"])]} for row in rows]
