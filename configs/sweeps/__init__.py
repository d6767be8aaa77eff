"""The bundled sweeps, and the type that describes one. `--sweep=table2` names `table2.py` in this folder."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from pcsd_jax.errors import UserError

MAX_SEEDS = 10_000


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

    def __post_init__(self) -> None:
        def holds(mapping: Any, kind: type) -> bool:
            return isinstance(mapping, Mapping) and all(
                name and isinstance(name, str) and isinstance(value, kind) for name, value in mapping.items()
            )

        def is_in(number: Any, low: int, high: int) -> bool:
            return isinstance(number, int) and low <= number <= high

        rules = {
            "configs": (self.configs and not isinstance(self.configs, str), 'a list, such as ["alfworld"]'),
            "settings": (
                holds(self.settings, Mapping) and (self.settings or self.untrained),
                'fields by name, such as {"grpo": {"method": "grpo"}}',
            ),
            "untrained": (holds(self.untrained, bool), 'say if each row is shown skills, as in {"vanilla": False}'),
            "by_environment": (holds(self.by_environment, Mapping), "fields by a config's env.name"),
            "against": (not isinstance(self.against, str), 'a list of names, such as ["grpo"]'),
            "splits": (not isinstance(self.splits, str), 'a list of names, such as ["valid_unseen"]'),
            "analyze": (isinstance(self.analyze, str | None), "one name"),
            "comparisons": (
                all(isinstance(pair, tuple | list) and len(pair) == len(set(pair)) == 2 for pair in self.comparisons),
                'a list of pairs of rows, such as [("pcsd", "grpo")]',
            ),
            "seeds": (is_in(self.seeds, 1, MAX_SEEDS), f"a whole number from 1 to {MAX_SEEDS:,}"),
            "repeats": (is_in(self.repeats, 1, 2**31), "a whole number above 0"),
            "first_seed": (is_in(self.first_seed, 0, 2**31 - 1), "a whole number from 0 to 2**31 - 1"),
        }
        for name, (is_right, wanted) in rules.items():
            if not is_right:
                raise UserError(f"The sweep has {name}={getattr(self, name)!r:.200}. Make it {wanted}.")

    @property
    def rows(self) -> list[str]:
        return [*self.untrained, *self.settings]

    @property
    def seed_range(self) -> range:
        return range(self.first_seed, self.first_seed + self.seeds)
