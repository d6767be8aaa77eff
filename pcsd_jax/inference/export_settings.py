"""The files that tell an exported model's user how it was prompted and sampled in training."""

import json
import logging
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.envs.text_files import read_json_object
from pcsd_jax.errors import UserError
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.chat_template import DATE, ChatTemplate
from pcsd_jax.model.folder import read_json
from pcsd_jax.rollout.wording import load_wording
from pcsd_jax.runs.workdir import Workdir
from pcsd_jax.settings.loading import override, restore_config
from pcsd_jax.setup.experiment import Experiment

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
    if template.has_thinking_switch:
        settings["chat_template_kwargs"] = {"enable_thinking": template.thinking}
        log.info(
            "The model was trained with thinking %s. Give its chat template enable_thinking=%s, as %s records.",
            "on" if template.thinking else "off",
            template.thinking,
            DIALOGUE_FILE,
        )
    if template.shows_date:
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
        experiment = Experiment(workdir.with_stored_code(config))
    except UserError as error:  # The weights can be exported on a machine that lacks the environment or its data.
        log.warning("%s will name the run's templates, but not hold their texts. %s", DIALOGUE_FILE, error)
        return settings
    wording = load_wording(experiment.config, experiment.environment)
    if workdir.had_other_template(wording.fingerprint):
        log.warning("The prompt texts have changed since training, and %s will hold the new ones.", DIALOGUE_FILE)
    if not experiment.method.student_sees_skills:
        fields["env"]["skills_dir"] = ""  # Only the teacher read them, so the export must not need that folder.
    fields["dialogue"].update(system_prompt=wording.system_prompt, stop_strings=wording.stop_strings)
    return settings | {
        "templates": wording.templates,
        "tools": wording.tools,
        "student_sees_skills": experiment.method.student_sees_skills,
    }
