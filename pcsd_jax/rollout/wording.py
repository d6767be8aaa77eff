"""The text side of a dialogue: templates, system prompt, tools and parser. It needs no tokenizer.

Each part comes from the config if that sets it, else from the environment, else from our defaults.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.envs.prompts import PlainMessage, Template, observations_and_actions
from pcsd_jax.envs.protocol import Environment, Observation
from pcsd_jax.envs.reference_prompts import ReferenceTemplates
from pcsd_jax.envs.text_files import read_text
from pcsd_jax.errors import UserError
from pcsd_jax.import_paths import import_object

# (actions taken so far, the last (observation, action) pairs to show, the current observation) → a user message
Message = Callable[[int, Sequence[tuple[str, str]], Observation], str]
Parser = Callable[[str], tuple[str, bool]]


@dataclasses.dataclass(frozen=True)
class Wording:
    message: Message  # a whole prompt's message: every one in `rebuilt`, and the first in `chat`
    follow_up: Message  # a later message in `chat`
    least_history: int  # 1 if only the history shows the current observation, else 0
    system_prompt: str
    tools: Sequence[Mapping[str, Any]]
    stop_strings: tuple[str, ...]
    parser: Parser | None  # None for our own, `parse_response`
    templates: Mapping[str, str]  # the config field that can name a template → the text that is in use
    parser_reads_reasoning: bool  # SDAR's parser checks the think tags itself.

    @property
    def fingerprint(self) -> str:
        """Changes when a text that the model reads does."""
        extras = [part for part in (self.system_prompt, self.tools, self.stop_strings) if part]
        parts = [*self.templates.values(), *extras]
        content = parts[0] if len(parts) == 1 else parts  # Run folders of format 1 hold a lone template's digest.
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def load_wording(config: ConfigDict, environment: Environment) -> Wording:
    settings = config.dialogue
    parser = getattr(environment, "parse", None)
    if settings.layout == "reference":
        reference = _reference_templates(config, environment)
        templates = {"env.template": reference.later, "dialogue.first_template": reference.first}
        message: Message = reference.message
        parser, least_history, lists_actions = reference.layout.parse, 0, True
    else:
        later_path = config.env.template or getattr(environment, "template", "")
        paths = {"env.template": later_path, "dialogue.first_template": settings.first_template}
        format_history = getattr(environment, "format_history", observations_and_actions)
        message = PlainMessage(format_history, asks_for_tags=not (parser or settings.parser)).message
        least_history, lists_actions = 0, True
        if later_path:
            later = Template.load_for(environment, later_path)
            message = later.message
            least_history, lists_actions = int("observation" not in later.slots), "admissible" in later.slots
        if settings.first_template:
            message = _first_then_later(Template.load_for(environment, settings.first_template).message, message)
        templates = {field: read_text(path, "prompt template") for field, path in paths.items() if path}
    if config.env.history < least_history and config.env.dialogue == "rebuilt":
        raise UserError("The prompt template shows observations only in its {history}. Set env.history to 1 or more.")

    follow_up: Message = _observation_and_actions if lists_actions else _observation_alone
    if path := settings.follow_up_template or getattr(environment, "follow_up_template", ""):
        follow_up = Template.load(path, required=("observation",)).message
        templates["dialogue.follow_up_template"] = read_text(path, "prompt template")
    if settings.parser:
        parser = import_object(settings.parser)
    if parser is not None and not callable(parser):
        raise UserError(f"The parser {parser!r} is not a function. Define it to take a reply and give (action, valid).")
    return Wording(
        message=message,
        follow_up=follow_up,
        least_history=least_history,
        system_prompt=settings.system_prompt or getattr(environment, "system_prompt", None) or "",
        tools=_tools(environment),
        stop_strings=_stop_strings(settings.stop_strings or getattr(environment, "stop_strings", ())),
        parser=parser,
        templates=templates,
        parser_reads_reasoning=settings.layout == "reference" and not settings.parser,
    )


def _reference_templates(config: ConfigDict, environment: Environment) -> ReferenceTemplates:
    layout = getattr(environment, "reference_layout", None)
    if layout is None:
        raise UserError(
            f"{config.env.name} has no reference layout, as ALFWorld and WebShop do. Set dialogue.layout=standard."
        )
    first: str | Path = config.dialogue.first_template
    later: str | Path = config.env.template
    if bool(first) != bool(later):
        raise UserError(
            "The reference layout has two templates, and only one was given. Set both dialogue.first_template and "
            "env.template, or neither."
        )
    first, later = first or layout.first_template, later or layout.later_template
    templates = ReferenceTemplates(layout, layout.load_template(first), layout.load_template(later))
    if "{action_history}" in templates.first:
        raise UserError(
            f"{first} has an {{action_history}} slot, but the first turn has no history. "
            "Give the first turn's template as dialogue.first_template, and the other as env.template."
        )
    return templates


def _first_then_later(first: Message, later: Message) -> Message:
    def message(steps: int, history: Sequence[tuple[str, str]], now: Observation) -> str:
        return (later if steps else first)(steps, history, now)

    return message


def _observation_alone(steps: int, history: Sequence[tuple[str, str]], now: Observation) -> str:
    return now.text


def _observation_and_actions(steps: int, history: Sequence[tuple[str, str]], now: Observation) -> str:
    if not now.admissible:
        return now.text
    return "\n".join([now.text, "", "Admissible actions:", *now.admissible])


def _tools(environment: Environment) -> list[Mapping[str, Any]]:
    tools = getattr(environment, "tools", ())
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, dict) for tool in tools):
        raise UserError("The environment's `tools` must be a list of JSON schemas, each a dict. See docs/dialogue.md.")
    return list(tools)


def _stop_strings(strings: Sequence[str]) -> tuple[str, ...]:
    if isinstance(strings, str) or not all(isinstance(string, str) and string for string in strings):
        raise UserError(f"The stop strings are {strings!r}. Give a tuple of strings, none empty, such as ('</a>',).")
    return tuple(strings)
