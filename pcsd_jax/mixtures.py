"""Configs that train on several environments or data sets at once.

A mixture's config has a section `parts.NAME` for each, with its weight and its own `env`, `dialogue` and `reward`
fields. Any other config counts as a mixture of one part, whose name is "".
"""

import copy
import math
import re
from collections.abc import Mapping

from ml_collections import ConfigDict

from pcsd_jax.configs import base
from pcsd_jax.errors import UserError

_SHARED = ("env.actors", "env.timeout", "dialogue.thinking")  # All parts have the same actors and chat template.


def mix(parts: Mapping[str, ConfigDict], weights: Mapping[str, float] | None = None) -> ConfigDict:
    """Returns a config that draws its tasks from the environments of these configs, in proportion to `weights`.

    A weight is 1 unless given. The token limits are the largest of any part, and all else comes from the first config.
    """
    weights = weights or {}
    if not parts or any("parts" in part for part in parts.values()) or set(weights) - set(parts):
        raise UserError("mix takes names with a config each, none of them a mixture, and weights under the same names.")
    if len({part.dialogue.thinking for part in parts.values()}) > 1:
        raise UserError("The parts of a mixture share one chat template. Give them all the same dialogue.thinking.")
    config, defaults = _copy(next(iter(parts.values()))), base.get_config()
    with config.unlocked():
        config.parts = ConfigDict()
        for name, part in parts.items():
            if not re.fullmatch(r"[A-Za-z][\w-]*", name):
                raise UserError(f"A part cannot be named {name!r}. Use a letter, then letters, digits, _ and -.")
            config.parts[name] = _own_fields(part)
            config.parts[name].weight = float(weights.get(name, 1))
        for section, fields in _own_fields(config).items():
            for field in fields:
                if field in defaults[section]:
                    config[section][field] = defaults[section][field]
                else:
                    del config[section][field]
    for field in ("max_prompt_tokens", "max_response_tokens"):
        config.rollout[field] = max(part.rollout[field] for part in parts.values())
    return config.lock()


def part_configs(config: ConfigDict) -> dict[str, ConfigDict]:
    """Returns each part's name, with the config of a run on that part alone."""
    if "parts" not in config:
        return {"": config}
    defaults = _own_fields(base.get_config())
    for section, fields in _own_fields(config).items():
        for field, value in fields.items():
            if field not in defaults[section] or value != defaults[section][field]:
                raise UserError(
                    f"Each part of a mixture has its own {section}.{field}. Set parts.NAME.{section}.{field}."
                )
    alone = {}
    for name, part in config.parts.items():
        alone[name] = _copy(config)
        with alone[name].unlocked():
            del alone[name].parts
            for section in defaults:
                for field, value in part[section].items():
                    alone[name][section][field] = value
    return alone


def part_weights(config: ConfigDict) -> dict[str, float]:
    weights = {name: part.weight for name, part in config.parts.items()} if "parts" in config else {"": 1.0}
    for name, weight in weights.items():
        if not 0 < weight < math.inf:
            raise UserError(f"config.parts.{name}.weight is {weight}. Make it above 0.")
    return weights


def has_chats(config: ConfigDict) -> bool:
    return any(own.env.dialogue != "rebuilt" for own in part_configs(config).values())


def plain_name(field: str) -> str:
    """Turns "parts.webshop.env.data_dir" into "env.data_dir". Any other field's name stays as it is."""
    return re.sub(r"^parts\.[^.]+\.", "", field)


def _own_fields(config: ConfigDict) -> ConfigDict:
    """Returns a copy of the fields that a part keeps for itself."""
    own = ConfigDict({section: _copy(config[section]).unlock() for section in ("env", "dialogue")})
    own.reward = ConfigDict({"signal": config.reward.signal, "win": config.reward.win})
    for field in _SHARED:
        del own[field]
    return own


def _copy(config: ConfigDict) -> ConfigDict:
    """Copies the sections and their fields, but not an object that a field holds, such as a data set or a reward."""

    def values(section: ConfigDict) -> list:
        return [x for value in section.values() for x in (values(value) if isinstance(value, ConfigDict) else [value])]

    return copy.deepcopy(config, memo={id(value): value for value in values(config)})
