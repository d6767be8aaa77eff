"""Writes a run's checkpoint as a Hugging Face folder."""

import contextlib
import json
import logging
import shutil
from collections.abc import Iterator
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
from pcsd_jax.hardware.layout import Layout, role_of
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.chat_template import DATE, ChatTemplate
from pcsd_jax.model.folder import find_folder, read_config, read_json, read_spec
from pcsd_jax.model.weights import TensorFiles, copy_tokenizer, param_shapes, random_adapters, save_model
from pcsd_jax.rollout.dialogue import load_prompt_format
from pcsd_jax.rollout.environments import Environments
from pcsd_jax.runs import identity
from pcsd_jax.runs.checkpoints import Checkpoints
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.settings import override, restore_config

DIALOGUE_FILE = "dialogue.json"
FORMAT = 1

log = logging.getLogger(__name__)


def write_settings(folder: Path, workdir: Workdir) -> None:
    """Adds the two files to a folder that already holds the model and its tokenizer."""
    config = workdir.config()
    chat = Chat(folder, config.dialogue.thinking)
    files = {
        "generation_config.json": _generation_settings(folder, config, chat),
        DIALOGUE_FILE: _dialogue_settings(workdir) | _template_settings(chat.template),
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1) + "\n")


def read_settings(folder: Path, scratch: Path) -> tuple[ConfigDict, bool]:
    """The config with which an export plays, and whether it is shown skills. Its templates are written to `scratch`."""
    file = folder / DIALOGUE_FILE
    settings = read_json_object(file, "export's settings file")
    if settings.get("format") != FORMAT or "config" not in settings:
        raise UserError(f"{file} was not written by this version of pcsd-jax. Upgrade it, or export the run again.")
    config = restore_config(settings["config"])
    config.model.path = str(folder)
    for number, (field, text) in enumerate(settings.get("templates", {}).items()):
        template = scratch / f"template{number}.txt"
        template.write_text(text, encoding="utf-8")
        override(config, {field: str(template)})
    return config, settings.get("student_sees_skills", False)


def _generation_settings(folder: Path, config: ConfigDict, chat: Chat) -> dict[str, Any]:
    """Training samples from the whole distribution, so the base model's top-k, top-p and penalties are turned off."""
    name = "generation_config.json" if (folder / "generation_config.json").is_file() else "config.json"
    base = read_json(folder, name)
    return {
        **{key: base[key] for key in ("bos_token_id", "pad_token_id") if base.get(key) is not None},
        "eos_token_id": list(chat.end_ids),
        "do_sample": True,
        "temperature": config.rollout.temperature,
        "top_k": 0,
        "top_p": 1.0,
        "repetition_penalty": 1.0,
        "max_new_tokens": config.rollout.max_response_tokens,
    }


def _template_settings(template: ChatTemplate) -> dict[str, Any]:
    """The template is exported as it is, so its own defaults may differ from what training gave it."""
    settings: dict[str, Any] = {}
    if "enable_thinking" in template.source:
        settings["chat_template_kwargs"] = {"enable_thinking": template.thinking}
        log.info(
            "The model was trained with thinking %s. Give its chat template enable_thinking=%s, as %s records.",
            "on" if template.thinking else "off",
            template.thinking,
            DIALOGUE_FILE,
        )
    if "strftime_now" in template.source:
        settings["date_in_prompts"] = DATE.date().isoformat()
    return settings


def _dialogue_settings(workdir: Workdir) -> dict[str, Any]:
    config = workdir.config()
    fields = {name: config[name].to_dict() for name in ("env", "dialogue", "reward")}
    fields["rollout"] = {x: config.rollout[x] for x in ("max_prompt_tokens", "max_response_tokens", "temperature")}
    fields["eval"] = {"temperature": config.eval.temperature}
    settings = {"format": FORMAT, "config": fields}
    if not config.env.name:  # A supervised run needs no environment.
        return settings
    try:
        environments = Environments(identity.located(workdir, config))
    except UserError as error:  # The weights can be exported on a machine that lacks the environment or its data.
        log.warning("%s will name the run's templates, but not hold their texts. %s", DIALOGUE_FILE, error)
        return settings
    prompt_format = load_prompt_format(environments.config, environments.environment)
    if identity.differing_fingerprints(identity.stored_fingerprints(workdir), {"template": prompt_format.fingerprint}):
        log.warning("The prompt texts have changed since training, and %s will hold the new ones.", DIALOGUE_FILE)
    if not workdir.read_json("config.json").get("student_sees_skills", config.method == "skill_grpo"):
        fields["env"]["skills_dir"] = ""  # Only the teacher read them, so the export must not need that folder.
    fields["dialogue"].update(system_prompt=prompt_format.system_prompt, stop_strings=prompt_format.stop_strings)
    return settings | {
        "templates": prompt_format.templates,
        "tools": prompt_format.tools,
        "student_sees_skills": workdir.read_json("config.json").get(
            "student_sees_skills", config.method == "skill_grpo"
        ),
    }


def export(workdir: Workdir, out: str, update: int | None = None, dtype: str = "float32", base: str = "") -> int:
    """Writes the folder whole or not at all, and returns the update. `base` is where the first model is now."""
    target = user_path(out).resolve()
    if "://" in out or target.is_file() or any(target.glob("*")):
        raise UserError(f"{out} is not a new or empty folder on this machine. Give one as --out.")
    model, checkpoints = workdir.config().model, Checkpoints(workdir)
    try:
        source, spec = find_folder(base or model.path), read_spec(base or model.path)
    except UserError as error:  # The run may have been trained on another machine.
        raise UserError(f"{error} For an export, --base takes the place of model.path.") from error
    tensors, layout = TensorFiles(source, spec), Layout(jax.local_devices(backend="cpu")[:1])
    identity.check_base(workdir, tensors.fingerprint(), source, "--base")

    shapes = layout.sharded_shapes(param_shapes(spec))
    if model.lora_rank:
        adapters = jax.eval_shape(lambda: random_adapters(spec, model.lora_rank, jax.random.key(0)))
        update, trained = checkpoints.weights({"lora": layout.sharded_shapes(adapters)}, update)
        params = merged(tensors, shapes, trained["lora"], model.lora_alpha / model.lora_rank, dtype)
    else:
        update, trained = checkpoints.weights({"params": shapes}, update)
        params = jax.tree.map(lambda x: np.asarray(x, jnp.dtype(dtype)), trained["params"])

    try:
        with _unfinished(target) as folder:
            save_model(folder, read_config(source), params, tensors.spare)
            copy_tokenizer(source, folder)
            write_settings(folder, workdir)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot write {target}: {error}. Make room there, or give another --out.") from error
    return update


@contextlib.contextmanager
def _unfinished(target: Path) -> Iterator[Path]:
    """A folder that becomes `target` at the end. What kill -9 leaves is visible, and the next export clears it."""
    scratch = target.with_name(f"{target.name}.unfinished-export")
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(scratch / "lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise UserError(f"Another export is writing {target}. Wait for it, or give another --out.") from error
    with lock:
        try:
            shutil.rmtree(scratch / "model", ignore_errors=True)
            yield scratch / "model"
            (scratch / "model").replace(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def merged(tensors: TensorFiles, shapes: dict, adapters: dict, scale: float, dtype: str) -> dict:
    """W + scale · B A in float32, then rounded. One weight at a time, so that the model is in memory only once."""
    weights, factors = {}, flatten_dict(adapters)
    for path, shape in flatten_dict(shapes).items():
        weight = np.asarray(flatten_dict(tensors.load(unflatten_dict({path: shape})))[path])
        if role_of(path).lora:
            a, b = (np.asarray(factors[*path[:-1], name]) for name in "ab")
            weight = weight + scale * b @ a
        weights[path] = np.asarray(weight, jnp.dtype(dtype))
    return unflatten_dict(weights)
