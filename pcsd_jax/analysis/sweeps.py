"""What a sweep is, and the runs that it stands for."""

import copy
import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from pcsd_jax.analysis.started_sweeps import RowConfig, as_started
from pcsd_jax.configs.sweeps import Sweep as Sweep  # sweep files may import it from here
from pcsd_jax.errors import UserError
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.settings import (
    BUNDLED,
    check_config,
    find_file,
    flatten,
    is_bundled_file,
    load_config,
    override,
    suggestion,
)
from pcsd_jax.user_code import import_file

MAX_SEEDS = 10_000


@dataclasses.dataclass(frozen=True)
class PlannedRun:
    """One seed of one row of a sweep, on one config."""

    name: str  # of its row in the report
    config: ConfigDict
    workdir: Workdir
    trains: bool
    skills: tuple[bool, ...]  # whether its evaluations show skills; empty to evaluate it as it was trained
    splits: tuple[str, ...]  # to evaluate it on; empty for every validation split
    repeats: int  # of each task in that evaluation
    place: int  # of its row in the report
    is_baseline: bool  # whether the report subtracts its row from all others
    compared_with: tuple[str, ...]  # the rows that the sweep's `comparisons` subtract from its row
    is_analyzed: bool  # whether its episodes get the robustness analyses

    @property
    def update(self) -> int:
        """The update after which it is evaluated."""
        return self.config.train.updates if self.trains else 0


def load_sweep(name: str) -> Sweep:
    """`name` is a Python file that defines `sweep`, or a bundled one such as "table2"."""
    file = find_file(name, BUNDLED / "sweeps", "sweep")
    try:
        sweep = getattr(import_file(file.resolve()), "sweep", None)
    except TypeError as error:  # how the dataclass rejects a field
        raise UserError(f"Fix {file}: {error}") from error
    if not isinstance(sweep, Sweep):
        raise UserError(f"{file} does not define sweep = Sweep(...). See {BUNDLED / 'sweeps/table2.py'} for one.")
    return sweep


def is_bundled_sweep(name: str) -> bool:
    return is_bundled_file(find_file(name, BUNDLED / "sweeps", "sweep"))


def plan(
    sweep: Sweep, folder: str, overrides: Mapping[str, Any], only: Sequence[str] = (), is_bundled: bool = False
) -> list[list[PlannedRun]]:
    """Each config's runs. They go seed by seed, so that an unfinished sweep is balanced.

    `overrides` are the user's flags, and `is_bundled` says that the sweep is one of ours and not the user's own file.
    """
    _check_types(sweep)
    _check_names(sweep, only)
    _check_overrides(sweep, overrides)
    by_config = []
    for base in sweep.configs:
        runs_folder = Workdir(folder).path / Path(base).stem
        settings = {name: _setting(sweep, is_bundled, base, name, overrides, runs_folder) for name in _rows(sweep)}
        configs = as_started(settings)
        runs = []
        for seed in sweep.seed_range:
            for place, name in enumerate(_rows(sweep)):
                if only and name not in only:
                    continue
                run = PlannedRun(
                    name=name,
                    config=override(copy.deepcopy(configs[name]), {"seed": seed}),
                    workdir=Workdir(runs_folder / f"{_folder_name(name)}-seed{seed}"),
                    trains=name in sweep.settings,
                    skills=(sweep.untrained[name],) if name in sweep.untrained else (),
                    splits=tuple(sweep.splits),
                    repeats=sweep.repeats,
                    place=place,
                    is_baseline=name in sweep.against,
                    compared_with=tuple(second for first, second in sweep.comparisons if first == name),
                    is_analyzed=name == sweep.analyze,
                )
                runs.append(run)
        by_config.append(runs)
    return by_config


def _rows(sweep: Sweep) -> list[str]:
    return [*sweep.untrained, *sweep.settings]


def _setting(
    sweep: Sweep, is_bundled: bool, base: str, name: str, overrides: Mapping[str, Any], folder: epath.Path
) -> RowConfig:
    """Applies to the config `base` the sweep's fields for its environment, then the flags, then the row's fields."""
    own_fields = sweep.settings.get(name, {})
    try:
        config = load_config(base)
        shared_fields = sweep.by_environment.get(config.env.name, {})
        check_config(override(config, {**shared_fields, **overrides, **own_fields}))
    except UserError as error:
        raise UserError(f"In the setting {name!r}: {error}") from error

    # An upgrade can change only the values that come from bundled files.
    from_sweep = {*shared_fields, *own_fields}
    bundled_fields = set()
    if is_bundled:
        bundled_fields |= from_sweep
    if is_bundled_file(find_file(base, BUNDLED, "config")):
        bundled_fields |= flatten(config).keys() - from_sweep
    started = sorted(folder.glob(f"{_folder_name(name)}-seed*/config.json"))
    stored = Workdir(started[0].parent).config() if started else None
    return RowConfig(config, stored, bundled_fields - overrides.keys())


def _check_types(sweep: Sweep) -> None:
    def is_mapping_of(value: Any, kind: type) -> bool:
        return isinstance(value, Mapping) and all(isinstance(item, kind) for item in value.values())

    if isinstance(sweep.configs, str) or not sweep.configs:
        raise UserError('The sweep needs a list of configs. Write configs=["alfworld"].')
    if not is_mapping_of(sweep.settings, Mapping):
        raise UserError('The sweep needs settings by name. Write settings={"grpo": {"method": "grpo"}, ...}.')
    if not is_mapping_of(sweep.by_environment, Mapping):
        raise UserError('The sweep needs fields by env.name. Write by_environment={ENV_NAME: {"env.history": 4}}.')
    if not is_mapping_of(sweep.untrained, bool):
        raise UserError('Each untrained row must say if it is shown skills. Write untrained={"vanilla": False}.')
    if isinstance(sweep.against, str) or not isinstance(sweep.analyze, str | None):
        raise UserError('`against` is a list of names, and `analyze` one name. Write against=["grpo"], analyze="pcsd".')
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 and pair[0] != pair[1] for pair in sweep.comparisons):
        raise UserError('Each comparison is a pair of two rows. Write comparisons=[("pcsd", "grpo")].')
    if isinstance(sweep.splits, str):
        raise UserError('`splits` is a list of names. Write splits=["valid_unseen"].')
    if not isinstance(sweep.repeats, int) or sweep.repeats < 1:
        raise UserError(f"The sweep has repeats={sweep.repeats!r}. Make it a whole number above 0.")
    if not _rows(sweep) or not isinstance(sweep.seeds, int) or sweep.seeds < 1:
        raise UserError("The sweep has no runs. Give it a setting, and a number of seeds above 0.")
    if not isinstance(sweep.first_seed, int) or not 0 <= sweep.first_seed < 2**31:
        raise UserError(f"The sweep has first_seed={sweep.first_seed!r}. Make it a whole number from 0 to 2**31 - 1.")
    if sweep.seeds > MAX_SEEDS:
        raise UserError(f"The sweep has {sweep.seeds:,} seeds, over the limit of {MAX_SEEDS:,}. Give fewer.")


def _check_names(sweep: Sweep, only: Sequence[str]) -> None:
    names = _rows(sweep)
    for name in names:
        if not isinstance(name, str) or not name:
            raise UserError(f'The sweep has a setting named {name!r}. Name each with text, such as "coef=0.05".')
    for folders in ([_folder_name(name) for name in names], [Path(base).stem for base in sweep.configs]):
        for folder in folders:
            if folders.count(folder) > 1:
                raise UserError(f"Two of the sweep's settings or configs would share the folder {folder}. Rename one.")
    mentioned = [*sweep.against, *only, *itertools.chain(*sweep.comparisons)]
    if sweep.analyze:
        mentioned.append(sweep.analyze)
    for name in mentioned:
        if name not in names:
            raise UserError(
                f"The sweep has no setting {name!r}.{suggestion(name, names)} Choose from {', '.join(names)}."
            )


def _check_overrides(sweep: Sweep, overrides: Mapping[str, Any]) -> None:
    if any("seed" in fields for fields in [overrides, *sweep.settings.values(), *sweep.by_environment.values()]):
        raise UserError("The sweep sets each run's seed. Give their number as --seeds=N instead.")
    for name, fields in sweep.settings.items():
        for field in fields:
            if field in overrides:
                raise UserError(f"The setting {name!r} sets {field} itself. Drop --config.{field}, or edit the sweep.")


def _folder_name(name: str) -> str:
    """A row's name, with everything replaced that a path or a shell would read as more than a name."""
    return re.sub(r"[^\w.=+]+", "_", name).lstrip(".").lower()
