"""The bundled sweeps, and the type that describes one. `--sweep=table2` names `table2.py` in this folder."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Every setting with every seed on every config. Each config gets a folder and a report of its own."""

    configs: Sequence[str]  # files, or bundled names
    settings: Mapping[str, Mapping[str, Any]]  # for each row of the report, the config fields that it sets
    seeds: int = 5  # how many
    # Rows that evaluate the untrained model, and for each whether that model is shown skills.
    untrained: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    against: Sequence[str] = ()  # the rows that the others are compared with
    analyze: str | None = None  # the setting whose episodes get the robustness analyses
    # For a config's env.name, fields that every row sets on that config. A row's own settings come after them.
    by_environment: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    comparisons: Sequence[tuple[str, str]] = ()  # pairs of rows; the report gives the first minus the second
    splits: Sequence[str] = ()  # what each run is evaluated on at its end; empty for every validation split
    repeats: int = 1  # how often that evaluation plays each task
    first_seed: int = 0  # A search for settings starts elsewhere than the sweep that then compares them.

    @property
    def seed_range(self) -> range:
        return range(self.first_seed, self.first_seed + self.seeds)
