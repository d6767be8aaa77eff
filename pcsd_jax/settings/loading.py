"""Reads a config file and applies `--config.a.b=VALUE` flags. Imports no JAX, so mistakes show at once."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax import configs
from pcsd_jax.configs import base
from pcsd_jax.errors import UserError
from pcsd_jax.import_paths import import_file
from pcsd_jax.paths import user_path
from pcsd_jax.settings.checks import flatten, suggestion

BUNDLED = Path(configs.__file__).parent
KINDS = {bool: "true or false", int: "a whole number", float: "a number"}


def find_file(name: str, folder: Path, kind: str) -> Path:
    """`name` is a Python file, or the stem of one in `folder`."""
    bundled = {file.stem: file for file in sorted(folder.glob("[!_]*.py")) if file.stem != "base"}
    file = bundled.get(name) or user_path(name)
    if not file.is_file():
        raise UserError(
            f"There is no {kind} {name!r}.{suggestion(Path(name).stem, bundled)} Give a file, or one of: "
            f"{', '.join(bundled)}."
        )
    return file


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """`name` is a Python file with a `get_config()`, or a bundled config such as "alfworld"."""
    file = find_file(name, BUNDLED, "config")
    module = import_file(file.resolve())
    if not hasattr(module, "get_config"):
        raise UserError(f"{file} defines no get_config(). See {BUNDLED / 'alfworld.py'} for one.")
    try:
        config = module.get_config()
    except (AttributeError, KeyError, TypeError) as error:  # how a locked config rejects a field or a value
        raise UserError(f"Mend get_config() in {file}: {' '.join(str(error).split())}") from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config() in {file} returned no ConfigDict. End it with `return config`.")
    return override(config.lock(), overrides or {})


def restore_config(stored: Mapping[str, Any]) -> ConfigDict:
    """A stored config. Fields that were added since it was written take their defaults."""
    config = base.get_config()
    with config.unlocked():
        config.update(ConfigDict(stored))
    return config.lock()


def override(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Sets fields by their dotted names. Text is converted to the field's type."""
    fields = flatten(config)
    for name, value in overrides.items():
        if name not in fields:
            raise UserError(
                f"The config has no field {name!r}.{suggestion(name, fields)} docs/configuration.md lists them."
            )
        *sections, field = name.split(".")
        section = config[".".join(sections)] if sections else config
        kind = section.get_type(field)
        try:
            section[field] = _parse(value, kind) if isinstance(value, str) else value
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"config.{name} cannot be {value!r}. Make it {KINDS.get(kind, 'text')}.") from error
    return config


def parse_overrides(flags: Sequence[str]) -> dict[str, str]:
    """["--config.a=1", "--config.b", "2"] → {"a": "1", "b": "2"}"""
    overrides, rest = {}, list(flags)
    while rest:
        flag, equals, value = rest.pop(0).partition("=")
        if not flag.startswith("--config."):
            raise UserError(f"Unknown argument {flag!r}. Set a field as --config.a.b=VALUE, or see --help.")
        if not equals and (not rest or rest[0].startswith("--")):
            raise UserError(f"{flag} has no value. Write {flag}=VALUE.")
        overrides[flag.removeprefix("--config.")] = value if equals else rest.pop(0)
    return overrides


def _parse(text: str, kind: type) -> Any:
    if kind is bool:
        return {"true": True, "false": False, "1": True, "0": False}[text.lower()]
    return kind(text) if kind in KINDS else text
