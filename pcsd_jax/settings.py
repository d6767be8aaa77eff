"""Loads a config, applies flags to it, and checks it. It imports no JAX, so mistakes show at once."""

import ast
import difflib
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict, FieldReference

from pcsd_jax import configs
from pcsd_jax.configs import base
from pcsd_jax.errors import UserError, user_path
from pcsd_jax.mixtures import part_configs, part_weights, plain_name
from pcsd_jax.user_code import import_file, name_object, share_with_actors, split_paths

# The bundled environments add these fields themselves. They say where the games are and what runs them.
FREE_ENVIRONMENT_OPTIONS = ("env.data_dir", "env.engine", "env.retriever_url", "env.retriever_wait")
FREE_ON_RESUME = frozenset(field.name for field in base.fields() if field.free_on_resume).union(
    FREE_ENVIRONMENT_OPTIONS
)
# Runs that were stored before these options existed lack them, so an empty one counts as absent.
LATER_ENV_OPTIONS = ("env.won_by", "env.won_at", "env.reward_weights")
# The fields that name code, data, and other files. From Python, the first two kinds may hold the object itself.
ACTOR_FIELDS = ("env.name", "env.reward", "env.make", "env.agent")
CODE_FIELDS = ("method", "advantage", "rollout.task_source", "env.dialogue", "dialogue.parser", *ACTOR_FIELDS)
DATA_FIELDS = ("env.train_data", "env.valid_data", "sft.data")
FILE_FIELDS = ("model.path", "teacher_path", "env.data_dir", "env.skills_dir", "template")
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
    """Returns the fields that define the experiment, and so may not change when it resumes."""
    return {
        name: value
        for name, value in flatten(config).items()
        if plain_name(name) not in FREE_ON_RESUME and not (name in LATER_ENV_OPTIONS and value in ("", None, (), []))
    }


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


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


BUNDLED = Path(configs.__file__).parent
# How an error message describes each type of field.
KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    tuple: "a list such as a,b or (1, 2)",
    list: "a list such as a,b or [1, 2]",
}
TRUTH = {"true": True, "false": False, "1": True, "0": False}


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
        raise UserError(f"Fix get_config() in {file}: {' '.join(str(error).split())}") from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config() in {file} returned no ConfigDict. End it with `return config`.")
    return override(config.lock(), overrides or {})


def resolved(config: ConfigDict) -> ConfigDict:
    """Returns the checked copy of a config that a run uses and stores. It has a name in place of each object."""
    copy = _with_values(config, _named)
    for name in part_weights(copy):
        check_config(part_configs(copy)[name])
    return copy


def code_paths(config: ConfigDict) -> dict[str, str]:
    """Returns the import paths in a resolved config by their fields. Rewards count as env.reward.1 and so on."""
    paths: dict[str, str] = {}
    for name, value in flatten(config).items():
        if name.endswith("env.reward"):
            rewards = split_paths(value) if isinstance(value, str) else value
            paths |= {f"{name}.{number}": path for number, path in enumerate(rewards, 1)}
        elif name.endswith(CODE_FIELDS) or (name.endswith("template") and ".py:" in value):
            paths[name] = value
    return {name: path for name, path in paths.items() if ":" in str(path)}


def map_paths(config: ConfigDict, change: Callable[[str], str]) -> ConfigDict:
    """Returns a copy of a resolved config with `change(path)` in place of each path to code, data or a model."""

    def changed(name: str, value: Any) -> Any:
        if not name.endswith((*CODE_FIELDS, *DATA_FIELDS, *FILE_FIELDS)) or not value:
            return value
        if not isinstance(value, str):
            return tuple(map(change, value))
        if name.endswith("env.reward"):
            return ",".join(map(change, split_paths(value)))
        return ",".join(map(change, value.split(","))) if name.endswith(DATA_FIELDS) else change(value)

    return _with_values(config, changed)


def restore_config(stored: Mapping[str, Any]) -> ConfigDict:
    """Makes a config of what was stored as JSON. Fields that were added since it was written take their defaults."""
    env = dict(stored.get("env", {}))
    if env.get("name") == "pcsd_jax.envs.search_qa:SearchQA" and "turn_limit" in env:  # It once had its own limit.
        env["max_turns"] = min(env["max_turns"], env.pop("turn_limit"))
    return _with_values({**stored, "env": env}, lambda name, value: value)


def _with_values(fields: Mapping[str, Any] | ConfigDict, change: Callable[[str, Any], Any]) -> ConfigDict:
    """Builds a new config from the defaults, with `change(name, value)` for each of `fields`."""

    def fill(section: ConfigDict, given: Mapping[str, Any] | ConfigDict, prefix: str) -> None:
        for name, value in given.items():
            if isinstance(value, Mapping | ConfigDict):
                if (prefix + name).endswith(DATA_FIELDS):
                    raise UserError(f"config.{prefix}{name} is a dictionary. Give one split, or a list of data sets.")
                if name not in section:
                    section[name] = ConfigDict()
                fill(section[name], value, f"{prefix}{name}.")
                continue
            value = change(prefix + name, value)
            if isinstance(section.get(name), tuple):  # JSON stores a tuple as a list.
                value = tuple(value)
            is_new_path = name not in section and (prefix + name).endswith((*CODE_FIELDS, *DATA_FIELDS))
            section[name] = FieldReference(value, object) if is_new_path else value

    config = base.get_config().unlock()
    fill(config, fields, "")
    return config.lock()


def _named(field: str, value: Any, place: int = 0) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str | int | float | None):
        return value
    is_data = field.endswith(DATA_FIELDS)
    if isinstance(value, list | tuple) and not (is_data and any(isinstance(row, Mapping) for row in value[:1])):
        return type(value)(_named(field, member, place) for place, member in enumerate(value))
    if is_data or field.endswith((*CODE_FIELDS, "log.loggers")):
        path = name_object(value, f"{field}[{place}]", is_data)
        if field.endswith(ACTOR_FIELDS):
            share_with_actors(path)
        return path
    try:
        return json.loads(json.dumps(value))
    except TypeError as error:
        raise UserError(f"config.{field} cannot be stored with the run ({error}). Make it text or a number.") from error


def override(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Sets fields by their dotted names, in place. Text is converted to the field's type."""
    fields = flatten(config)
    for name, value in overrides.items():
        if name not in fields:
            raise UserError(
                f"The config has no field {name!r}.{suggestion(name, fields)} The flag --fields lists them."
            )
        section_name, _, field = name.rpartition(".")
        section = config[section_name] if section_name else config
        kind = section.get_type(field)
        try:
            section[field] = _convert(value, kind, current=fields[name])
        except (KeyError, SyntaxError, TypeError, ValueError) as error:
            raise UserError(f"config.{name} cannot be {value!r}. Make it {KINDS.get(kind, 'text')}.") from error
    return config


def parse_overrides(flags: Sequence[str]) -> dict[str, str]:
    """Turns ["--config.a=1", "--config.b", "2"] into {"a": "1", "b": "2"}."""
    overrides, rest = {}, list(flags)
    while rest:
        flag, equals, value = rest.pop(0).partition("=")
        if not flag.startswith("--config."):
            raise UserError(f"Unknown argument {flag!r}. Set a field as --config.a.b=VALUE, or see --help.")
        if not equals:
            if not rest or rest[0].startswith("--"):
                raise UserError(f"{flag} has no value. Write {flag}=VALUE.")
            value = rest.pop(0)
        overrides[flag.removeprefix("--config.")] = value
    return overrides


def _convert(value: Any, kind: type, current: Any = None) -> Any:
    """`value` as a field of type `kind` holds it. `current` is what the field holds now."""
    if kind in (tuple, list):
        return kind(_parse_items(value, current) if isinstance(value, str) else value)
    if not isinstance(value, str):
        return value
    if kind is bool:
        return TRUTH[value.lower()]
    if kind in (int, float):
        return kind(value)
    return value


def _parse_items(text: str, current: Sequence[Any] | None) -> Sequence[Any]:
    """Reads a Python literal, or items between commas. Those take the type of the items that the field holds now."""
    if text.strip().startswith(("(", "[")):
        items = ast.literal_eval(text.strip())
        return items if isinstance(items, tuple | list) else [items]  # Python reads ("a") as "a".
    kind = type(current[0]) if current else str
    return [_convert(item.strip(), kind) for item in text.split(",") if item.strip()]
