"""The bundled experiments, and the types with which `base.py` declares the config's fields.

`--config=alfworld` names `alfworld.py` in this folder.
"""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Rule:
    """The values that a field may hold."""

    holds: Callable[[Any], bool]
    wanted: str  # completes the advice "Make it ..."


@dataclasses.dataclass(frozen=True)
class Field:
    name: str  # with its section, as in "train.updates"
    default: Any  # It gives the field's type. A placeholder makes it optional, and a reference to `object` allows any.
    description: str  # one line of Markdown, for docs/configuration.md
    rule: Rule | None = None
    # Such a field changes only what is logged, how long the run goes on, or how its results are rounded.
    free_on_resume: bool = False
    # For a size that costs time or memory. It is far above real use, and catches a slip before the machine is full.
    limit: int | None = None


def one_of(*choices: str) -> Rule:
    return Rule(lambda value: value in choices, " or ".join(choices))


POSITIVE = Rule(lambda value: value > 0, "above 0")
NOT_NEGATIVE = Rule(lambda value: value >= 0, "0 or more")
FRACTION = Rule(lambda value: 0 <= value <= 1, "from 0 to 1")
BELOW_ONE = Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")
ABOVE_ONE = Rule(lambda value: value > 1, "above 1")
SEED = Rule(lambda value: 0 <= value < 2**31, "from 0 to 2**31 - 1")
NAMES = Rule(lambda value: all(isinstance(name, str) and name for name in value), "a tuple of names")
