"""Turns a sweep into the runs that it stands for. Sweep files import `Sweep` from here, so this imports no JAX."""

import copy
import dataclasses
import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.configs.sweeps import Sweep as Sweep
from pcsd_jax.errors import UserError
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.identity import code_fingerprints
from pcsd_jax.settings import BUNDLED, find_file, fixed_fields, load_config, override, resolved, suggestion
from pcsd_jax.user_code import import_file

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PlannedRun:
    """One seed of one row of a sweep, on one config."""

    sweep: Sweep
    name: str  # of its row
    config: ConfigDict
    workdir: Workdir
    code: Mapping[str, str]  # the fingerprints of the user's code when the sweep began

    @property
    def trains(self) -> bool:
        return self.name in self.sweep.settings

    @property
    def update(self) -> int:
        """The update after which it is evaluated."""
        return self.config.train.updates if self.trains else 0


def load_sweep(name: str) -> Sweep:
    """`name` is a Python file that defines `sweep`, or a bundled one such as "table2"."""
    file = find_file(name, BUNDLED / "sweeps", "sweep")
    try:
        sweep = getattr(import_file(file.resolve()), "sweep", None)
    except TypeError as error:  # This is how the dataclass rejects a field.
        raise UserError(f"Fix {file}: {error}") from error
    if not isinstance(sweep, Sweep):
        raise UserError(f"{file} does not define sweep = Sweep(...). See {BUNDLED / 'sweeps/table2.py'} for one.")
    return sweep


def is_bundled_sweep(name: str) -> bool:
    return find_file(name, BUNDLED / "sweeps", "sweep").resolve().is_relative_to(BUNDLED.resolve())


def plan(
    sweep: Sweep, folder: str, overrides: Mapping[str, Any], only: Sequence[str] = (), is_bundled: bool = False
) -> list[list[PlannedRun]]:
    """Each config's runs. They go seed by seed, so that an unfinished sweep is balanced.

    A run's config is the base with the sweep's fields for its environment, the flags in `overrides`, and its row's.
    """
    _check(sweep, overrides, only)
    by_config = []
    for base in sweep.configs:
        parent, configs = Workdir(folder).path / Path(base).stem, {}
        for name in sweep.rows:
            try:
                config = load_config(base)
                shared = sweep.by_environment.get(config.env.name, {})
                configs[name] = resolved(override(config, {**shared, **overrides, **sweep.settings.get(name, {})}))
            except UserError as error:
                raise UserError(f"In the setting {name!r}: {error}") from error
        if is_bundled:
            fields = {*shared, *itertools.chain(*sweep.settings.values())} - {*overrides}
            _keep_as_started(configs, Workdir(parent), fields)
        runs = []
        for seed, name in itertools.product(sweep.seed_range, [x for x in sweep.rows if x in only or not only]):
            config = override(copy.deepcopy(configs[name]), {"seed": seed})
            workdir = Workdir(parent / f"{_folder_name(name)}-seed{seed}")
            runs.append(PlannedRun(sweep, name, config, workdir, code_fingerprints(config)))
        by_config.append(runs)
    return by_config


def _keep_as_started(configs: Mapping[str, ConfigDict], folder: Workdir, fields: set[str]) -> None:
    """If an upgrade has changed one of a bundled sweep's `fields`, all rows go on with the value that runs began with.

    Otherwise its finished runs would be refused, or compared with new ones that differ in more than their setting.
    """
    today = {name: fixed_fields(config) for name, config in configs.items()}
    stored, kept = {}, set()
    for name in configs:
        if started := sorted(folder.glob(f"{_folder_name(name)}-seed*/config.json")):
            stored[name] = fixed_fields(Workdir(started[0].parent).config())
    for name, config in configs.items():
        for field in fields & today[name].keys():
            # A row without a run follows a started row that has the same value today.
            earlier = [
                stored[x][field] for x in (name, *stored) if x in stored and today[x][field] == today[name][field]
            ]
            if earlier and earlier[0] != today[name][field]:
                override(config, {field: earlier[0]})
                kept.add(f"{field}={earlier[0]!r}")
    if kept:
        log.warning("The sweep goes on with the settings that it was started with: %s.", ", ".join(sorted(kept)))


def _check(sweep: Sweep, overrides: Mapping[str, Any], only: Sequence[str]) -> None:
    for folders in ([_folder_name(name) for name in sweep.rows], [Path(base).stem for base in sweep.configs]):
        if twins := [folder for folder in folders if folders.count(folder) > 1]:
            raise UserError(f"Two of the sweep's settings or configs would share the folder {twins[0]}. Rename one.")
    for name in [*sweep.against, *only, *itertools.chain(*sweep.comparisons), *filter(None, [sweep.analyze])]:
        if name not in sweep.rows:
            raise UserError(f"The sweep has no setting {name!r}.{suggestion(name, sweep.rows)} It has {sweep.rows}.")
    if any("seed" in fields for fields in [overrides, *sweep.settings.values(), *sweep.by_environment.values()]):
        raise UserError("The sweep sets each run's seed. Give their number as --seeds=N instead.")
    for name, fields in sweep.settings.items():
        if both := sorted(fields.keys() & overrides.keys()):
            raise UserError(f"The setting {name!r} sets {both[0]} itself. Drop --config.{both[0]}, or edit the sweep.")


def _folder_name(name: str) -> str:
    """A row's name, with everything replaced that a path or a shell would read as more than a name."""
    return re.sub(r"[^\w.=+]+", "_", name).lstrip(".").lower()
