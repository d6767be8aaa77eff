"""Checks a config against the rules that configs/base.py declares."""

import difflib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.configs import base
from pcsd_jax.errors import UserError

# The bundled environments add these fields themselves. They say where the games are and what runs them.
FREE_ENVIRONMENT_OPTIONS = ("env.data_dir", "env.engine", "env.retriever_url", "env.retriever_wait")
FREE_ON_RESUME = frozenset(field.name for field in base.fields() if field.free_on_resume).union(
    FREE_ENVIRONMENT_OPTIONS
)
MAX_UPDATE_SIZE = 1_000_000  # Episodes in RL, and turns in supervised training.


def flatten(config: Mapping[str, Any] | ConfigDict, prefix: str = "") -> dict[str, Any]:
    """Turns {"a": {"b": 1}} into {"a.b": 1}."""
    fields: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, Mapping | ConfigDict):
            fields |= flatten(value, f"{prefix}{name}.")
        else:
            fields[prefix + name] = value
    return fields


def fixed_fields(config: Mapping[str, Any] | ConfigDict) -> dict[str, Any]:
    """The fields that define the experiment, and so may not change when it resumes."""
    return {name: value for name, value in flatten(config).items() if name not in FREE_ON_RESUME}


def differing_keys(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Values are compared as JSON stores them, since a stored config has lists where the original had tuples."""
    stored = json.loads(json.dumps(list(mappings)))
    keys = sorted({key for mapping in stored for key in mapping})
    return [key for key in keys if any(mapping.get(key) != stored[0].get(key) for mapping in stored)]


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name closest to a misspelt one, or "" if none is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def check_config(config: ConfigDict) -> None:
    values = flatten(config)
    for name, value in values.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"config.{name} is {value!r}. Make it a finite number.")
    defaults = flatten(base.get_config())
    for field in base.fields():
        if field.name not in values:
            raise UserError(f"The config lacks {field.name}. Build it from pcsd_jax.configs.base.get_config().")
        value = values[field.name]
        if value is None:
            if defaults[field.name] is not None:
                raise UserError(f"config.{field.name} is None. Give it a value, such as {defaults[field.name]!r}.")
        elif field.rule and not field.rule.holds(value):
            raise UserError(f"config.{field.name} is {value!r}. Make it {field.rule.wanted}.")
        elif field.limit and value > field.limit:
            raise UserError(f"config.{field.name} is {value:,}, over its limit of {field.limit:,}. Lower it.")
    check_update_size({f"config.{name}": values[name] for name in ("rollout.tasks", "rollout.group_size")})
    if config.sft.data:  # In RL a huge train.minibatch_rows costs nothing: it means one step for the whole update.
        check_update_size({f"config.{name}": values[name] for name in ("sft.steps", "train.minibatch_rows")})
    _check_combinations(config)


def check_update_size(sizes: Mapping[str, int]) -> None:
    """`sizes` multiply to an update's episodes or turns. Each stands under the name by which a user sets it."""
    if (size := math.prod(sizes.values())) > MAX_UPDATE_SIZE:
        raise UserError(f"{' × '.join(sizes)} is {size:,}, over an update's limit of {MAX_UPDATE_SIZE:,}. Lower one.")


def _check_combinations(config: ConfigDict) -> None:
    train = config.train
    if train.decay != "constant" and train.decay_updates <= train.warmup_updates:
        raise UserError(
            f"config.train.decay is {train.decay!r}, so train.decay_updates must say at which update the decay ends. "
            f"Make it more than train.warmup_updates, which is {train.warmup_updates}."
        )
    if train.decay == "constant" and train.decay_updates:
        raise UserError("config.train.decay_updates is set, but nothing decays. Make train.decay linear or cosine.")
    if config.sft.data and train.epochs > 1:
        raise UserError("config.train.epochs counts passes over an RL update. For demonstrations, set sft.epochs.")
    if config.loss.sampler_cap and train.old_logp != "recompute":
        raise UserError(
            "config.loss.sampler_cap corrects for the difference between the sampler's log-probs and recomputed ones, "
            "and this run recomputes none. Set train.old_logp to recompute."
        )
    if config.rollout.refill_rounds and config.rollout.group_size == 1:
        raise UserError("config.rollout.refill_rounds would replace every group of one. Raise rollout.group_size.")
    if config.teacher_path and config.teacher != "frozen":
        raise UserError(
            f"config.teacher_path names a frozen teacher, but config.teacher is {config.teacher!r}. Drop one of them."
        )
