"""Lets a sweep go on with the settings that it was started with, after an upgrade has changed the bundled files.

Otherwise its finished runs would be refused, or compared with new runs that differ in more than their setting. A change
that the user made, by a flag or in a file of their own, is left as it is: it is checked as on any resume.
"""

import copy
import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.settings import FREE_ON_RESUME, override

log = logging.getLogger(__name__)

# A single run may change its engine when it resumes, but a new default must not change it in the middle of a sweep.
MAY_FOLLOW_THE_FILES = (FREE_ON_RESUME - {"env.engine"}) | {"seed"}


@dataclasses.dataclass(frozen=True)
class RowConfig:
    """One row of a sweep, on one config."""

    config: ConfigDict  # from today's files and flags
    stored: ConfigDict | None  # that of one of its runs; None if none has started
    bundled_fields: set[str]  # the fields whose values in `config` come from bundled files


def as_started(settings: Mapping[str, RowConfig]) -> dict[str, ConfigDict]:
    """Each setting's config, with the values that the sweep started with wherever a bundled file has changed since."""
    configs, notes = {}, set()
    for name, setting in settings.items():
        config = copy.deepcopy(setting.config)
        for field in setting.bundled_fields - MAY_FOLLOW_THE_FILES:
            today = _value(config, field)
            earlier = _earlier_value(field, setting, settings.values())
            if earlier != today:
                override(config, {field: earlier})
                notes.add(f"{field}={earlier!r} (and not {today!r})")
        configs[name] = config
    if notes:
        log.warning(
            "The sweep goes on with the settings that it was started with: %s. To change them, give another --workdir.",
            ", ".join(sorted(notes)),
        )
    return configs


def _earlier_value(field: str, setting: RowConfig, all_settings: Iterable[RowConfig]) -> Any:
    """The value of `field` that the setting's runs have, or would have had at the start of the sweep."""
    today = _value(setting.config, field)
    if setting.stored is not None:
        return _value(setting.stored, field, default=today)
    # The setting has no run yet. It follows the started settings that have the same value today, if they all agree.
    earlier = [
        _value(other.stored, field, default=today)
        for other in all_settings
        if other.stored is not None and _value(other.config, field) == today
    ]
    return earlier[0] if earlier and all(value == earlier[0] for value in earlier) else today


def _value(config: ConfigDict, field: str, default: Any = None) -> Any:
    """A field's value as JSON would store it."""
    value = config.get(field, default)
    return list(value) if isinstance(value, tuple) else value
