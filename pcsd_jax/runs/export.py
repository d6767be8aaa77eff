"""Writes a run's checkpoint as a Hugging Face folder. It runs no code that the run names."""

import contextlib
import copy
import importlib
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from pcsd_jax.envs.text_files import read_json_object
from pcsd_jax.errors import UserError, user_path
from pcsd_jax.files import staged
from pcsd_jax.hardware.layout import Layout, role_of
from pcsd_jax.mixtures import plain_name
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.chat_template import DATE
from pcsd_jax.model.folder import copy_tokenizer, find_folder, generation_settings, read_config, read_spec
from pcsd_jax.model.weights import TensorFiles, param_shapes, random_adapters, save_model
from pcsd_jax.rollout.dialogue import load_prompt_format
from pcsd_jax.runs import identity
from pcsd_jax.runs.checkpoints import Checkpoints
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import Choice
from pcsd_jax.runs.sharing import shareable
from pcsd_jax.settings import flatten, override, resolved, restore_config

DIALOGUE_FILE = "dialogue.json"
FORMAT = 1
_PLAYING_FIELDS = re.compile(
    r"(env|dialogue|reward|parts)\..*|rollout\.(max_prompt_tokens|max_response_tokens|temperature)|eval\.temperature"
)
_OUR_ENVIRONMENTS = re.compile(r"pcsd_jax\.(envs|quickstart|alfworld_small)(\.\w+)*")

log = logging.getLogger(__name__)


def export(
    run: str | Path, out: str | Path, update: Choice = None, dtype: str = "float32", base: str | Path = ""
) -> int:
    """Writes the model of a run's checkpoint into the folder `out`, whole or not at all, and returns its update.

    `update` is a number, "best", or None for the last. `dtype` is "float32" or "bfloat16". `base` says where the
    model that the run started from is now, if it has moved.
    """
    _check_request(out, dtype)
    workdir = Workdir(run)
    config, stored = workdir.config(), workdir.read_json("config.json")
    # A relative path starts from where the run began, unless it leads somewhere from here.
    path, there = str(base or config.model.path), Path(stored.get("began_in", "."), config.model.path)
    path = str(there) if not base and not user_path(path).is_dir() and there.is_dir() else path
    try:
        source, spec = find_folder(path), read_spec(path)
    except UserError as error:  # The run may have been trained on another machine.
        raise UserError(f"{error} For an export, --base takes the place of model.path.") from error
    tensors = TensorFiles(source, spec)
    identity.check_base(workdir, tensors.fingerprint(), source, "--base")

    shapes = {"params": param_shapes(spec)}
    if rank := config.model.lora_rank:
        shapes = {"lora": jax.eval_shape(lambda: random_adapters(spec, rank, jax.random.key(0)))}
    number, trained = Checkpoints(workdir).weights({name: _on_cpu(x) for name, x in shapes.items()}, update)
    prompts = stored.get("prompts") or _recovered_prompts(config, stored)
    sees_skills = stored.get("student_sees_skills", config.method == "skill_grpo")
    write_export(out, config, tensors, trained, prompts, sees_skills, dtype, workdir)
    return number


def write_export(
    out: str | Path,
    config: ConfigDict,
    base: TensorFiles,
    trained: Mapping[str, Any],
    prompts: Mapping[str, Any],
    student_sees_skills: bool,
    dtype: str = "float32",
    run: Workdir | None = None,
) -> None:
    """`trained` holds "params" or "lora". `prompts` is a `PromptFormat.record()`, or a mixture's by part, or empty."""
    _check_request(out, dtype)
    if "lora" in trained:
        params = _merged(base, trained["lora"], config.model.lora_alpha / config.model.lora_rank, dtype)
    else:
        params = jax.tree.map(lambda x: np.asarray(x, jnp.dtype(dtype)), trained["params"])
    try:
        with staged(user_path(out).resolve(), wait=False) as folder:
            save_model(folder, read_config(base.folder), params, base.spare)
            copy_tokenizer(base.folder, folder)
            _write_settings(folder, config, _dialogue_settings(config, prompts, student_sees_skills, run))
    except filelock.Timeout as error:
        raise UserError(f"Another export is writing {out}. Wait for it, or give another --out.") from error
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot write {out}: {error}. Make room there, or give another --out.") from error


def _check_request(out: str | Path, dtype: str) -> None:
    if "://" in str(out) or user_path(out).is_file() or any(user_path(out).glob("*")):
        raise UserError(f"{out} is not a new or empty folder on this machine. Give one as --out.")
    if dtype not in ("float32", "bfloat16"):
        raise UserError(f"An export's dtype cannot be {dtype!r}. Give 'float32' or 'bfloat16'.")


def _on_cpu(shapes: dict) -> dict:
    return Layout(jax.local_devices(backend="cpu")[:1]).sharded_shapes(shapes)


def _merged(base: TensorFiles, adapters: dict, scale: float, dtype: str) -> dict:
    """Computes W + scale · B A in float32, one weight at a time, so that the model is in memory only once."""
    weights, factors = {}, flatten_dict(adapters)
    for path, shape in flatten_dict(_on_cpu(param_shapes(base.spec))).items():
        weight = np.asarray(flatten_dict(base.load(unflatten_dict({path: shape})))[path])
        if role_of(path).lora:
            a, b = (np.asarray(factors[*path[:-1], name]) for name in "ab")
            weight = weight + scale * b @ a
        weights[path] = np.asarray(weight, jnp.dtype(dtype))
    return unflatten_dict(weights)


def _write_settings(folder: Path, config: ConfigDict, dialogue: dict[str, Any]) -> None:
    """Adds generation_config.json and DIALOGUE_FILE to a folder that already holds the model and its tokenizer."""
    chat, base = Chat(folder, config.dialogue.thinking), generation_settings(folder)
    # Training samples from the whole distribution, so the base model's top-k, top-p and penalties are turned off.
    generation = {
        **{key: base[key] for key in ("bos_token_id", "pad_token_id") if base.get(key) is not None},
        "eos_token_id": list(chat.end_ids),
        "do_sample": True,
        "temperature": config.rollout.temperature,
        "top_k": 0,
        "top_p": 1.0,
        "repetition_penalty": 1.0,
        "max_new_tokens": config.rollout.max_response_tokens,
    }
    # The chat template is exported as it is, so its own defaults may differ from what training gave it.
    if "enable_thinking" in chat.template.source:
        dialogue["chat_template_kwargs"] = {"enable_thinking": chat.thinking}
        log.info("Give the model's chat template enable_thinking=%s, as it had in training.", chat.thinking)
    if "strftime_now" in chat.template.source:
        dialogue["date_in_prompts"] = DATE.date().isoformat()
    for name, content in (("generation_config.json", generation), (DIALOGUE_FILE, dialogue)):
        (folder / name).write_text(json.dumps(content, indent=1) + "\n")


def _dialogue_settings(
    config: ConfigDict, prompts: Mapping[str, Any], sees_skills: bool, run: Workdir | None
) -> dict[str, Any]:
    fields = {name: value for name, value in flatten(config).items() if _PLAYING_FIELDS.fullmatch(name)}
    settings: dict[str, Any] = {"format": FORMAT, "student_sees_skills": sees_skills, "templates": {}}
    parts = {f"parts.{name}.": record for name, record in prompts.items()} if "parts" in config else {"": prompts}
    for prefix, record in parts.items():
        if record:
            fields |= {f"{prefix}dialogue.{name}": record[name] for name in ("system_prompt", "stop_strings")}
            settings["templates"] |= {prefix + field: text for field, text in record["templates"].items()}
            settings[f"{prefix}tools"] = record["tools"]
    for name in fields:
        # The export holds the templates' texts, and needs no skills that only the teacher read.
        if name in settings["templates"] or (plain_name(name) == "env.skills_dir" and not sees_skills):
            fields[name] = ""
    first, settings["is_old"] = identity.first_trained(config, run) or (config, False)
    templates = {name: text for name, text in flatten(first).items() if plain_name(name) == "env.prompt"}
    settings["held_out_by"] = {name: text for name, text in templates.items() if name in fields}
    shared = shareable(fields)
    withheld = [name for name in fields if shared[name] is None and fields[name] is not None]
    return settings | {"config": unflatten_dict(shared, sep="."), "withheld": withheld}


def _recovered_prompts(config: ConfigDict, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Rebuilds the texts of a run that stored none, if our own environments and its template files still give them."""
    if config.sft.data:
        return {}
    if ":" in config.method and "student_sees_skills" not in stored:
        log.warning("The run does not say if its student saw skills. If so, load the export with method=skill_grpo.")
    without_code = override(copy.deepcopy(config), {"dialogue.parser": ""})
    module, _, name = config.env.name.partition(":")
    if ".py:" not in config.env.template + config.dialogue.first_template:
        with contextlib.suppress(UserError, ImportError, AttributeError):
            ours = getattr(importlib.import_module(module), name) if _OUR_ENVIRONMENTS.fullmatch(module) else None
            prompt_format = load_prompt_format(without_code, ours)
            if stored["fingerprints"].get("template") == prompt_format.fingerprint:
                return prompt_format.record()
    log.info("The run did not store its prompts' texts, so load_agent will take them from the environment.")
    return {}


def read_settings(folder: Path, scratch: Path, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Returns the config with which an export plays. Its templates are written to the folder `scratch`."""
    file, overrides = folder / DIALOGUE_FILE, overrides or {}
    settings = read_json_object(file, "export's settings file")
    if settings.get("format") != FORMAT or "config" not in settings:
        raise UserError(f"{file} was not written by this version of pcsd-jax. Upgrade it, or export the run again.")
    if missing := [name for name in settings.get("withheld", ()) if name not in overrides]:
        wanted = ", ".join(f"{name!r}: ..." for name in missing)
        raise UserError(f"An export holds no path or credential, so {folder} needs overrides={{{wanted}}}.")
    config = restore_config(settings["config"])
    # The run's own method may not be at hand, and playing needs only to know whether the student is shown skills.
    fields = {"model.path": str(folder), "method": "skill_grpo" if settings.get("student_sees_skills") else "grpo"}
    for number, (field, text) in enumerate(settings.get("templates", {}).items()):
        fields[field] = str(scratch / f"template{number}.txt")
        Path(fields[field]).write_text(text, encoding="utf-8")
    return override(config, fields | dict(overrides))


def read_training(folder: Path, scratch: Path, overrides: Mapping[str, Any] | None = None) -> tuple[ConfigDict, bool]:
    """Returns what `identity.first_trained` did for the export's run, which decides the rows that it held out."""
    settings = read_json_object(folder / DIALOGUE_FILE, "export's settings file")
    withheld = {name: value for name, value in (overrides or {}).items() if name in settings.get("withheld", ())}
    config = read_settings(folder, scratch, withheld | settings.get("held_out_by", {}))
    return resolved(config), settings.get("is_old", True)
