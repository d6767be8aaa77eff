"""Finds the method and the advantage estimator that a config names."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.errors import UserError
from pcsd_jax.import_paths import import_object
from pcsd_jax.objective.advantages import ADVANTAGES, Advantage
from pcsd_jax.objective.methods import BUILT_IN, METHODS, Method, pcsd_config
from pcsd_jax.settings.checks import check_config, suggestion


def load_method(config: ConfigDict) -> Method:
    """Checks the config too. Needs no environment."""
    check_config(config)
    try:
        pcsd_config(config)
    except ValueError as error:
        raise UserError(f"{error}. Change those config.pcsd fields.") from error
    method = choose("method", config.method, METHODS)
    if not isinstance(method, Method):
        raise UserError(f"{config.method} is not a Method. Define it as pcsd_jax.objective.methods.Method(...).")
    # This is said here and not in METHODS, so that a user's variant of a built-in method does not inherit the promise.
    return dataclasses.replace(method, reads_reference=False) if config.method in BUILT_IN else method


def load_advantage(config: ConfigDict) -> Advantage:
    advantage = choose("advantage", config.advantage, ADVANTAGES)
    if not callable(advantage):
        raise UserError(f"{config.advantage} is not a function. Define it to take (group, config).")
    return advantage


def choose(field: str, name: str, known: Mapping[str, Any]) -> Any:
    if ":" in name:
        return import_object(name)
    if name not in known:
        raise UserError(
            f"There is no {field} {name!r}.{suggestion(name, known)} Choose from {', '.join(known)}, "
            "or name your own as file.py:name."
        )
    return known[name]
