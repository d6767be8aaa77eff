"""Fills prompt templates, and finds the action in a reply."""

import dataclasses
import functools
import math
import re
import string
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pcsd_jax.envs.protocol import Observation, Step
from pcsd_jax.envs.text_files import read_text
from pcsd_jax.errors import UserError

History = Sequence[tuple[str, str]]  # The last observations of an episode, each with the action that followed it.

SLOTS = ("task", "steps", "history", "observation", "admissible")
_BRACES = re.compile(r"(?P<escaped>\{\{[^\W\d]\w*\}\})|\{[ \xa0]*(?P<slot>[^\W\d]\w*)[ \xa0]*\}|[{}]")
_DOUBLED_WORD = re.compile(r"\{\{ *(\w+) *\}\}")
_TAG = re.compile(r"</?(?:think|action)>", re.IGNORECASE | re.ASCII)
_CHINESE = re.compile("[\u4e00-\u9fff]")


def observations_and_actions(steps: Sequence[Step]) -> str:
    """Returns the default text of the {history} slot."""
    return "\n".join(f"Observation: {step.observation}\nAction: {step.action}" for step in steps) or "none"


@dataclasses.dataclass(frozen=True)
class Template:
    """A text with slots. A word in braces is a slot, `{{word}}` writes `{word}`, and other braces are text.

    SDAR's templates and a data set's are Python format strings instead, in which every brace that is text is doubled.
    """

    text: str
    format_history: Callable[[Sequence[Step]], str] = observations_and_actions
    is_format_string: bool = False

    @classmethod
    def load(cls, path: str | Path, required: Sequence[str] = ("task", "observation")) -> Self:
        template = cls(read_text(path, "prompt template").strip())
        if "current_observation" in template.slots:
            raise UserError(f"The prompt template {path} has SDAR's slots. To use it, set dialogue.layout=reference.")
        return template.check(f"The prompt template {path}", SLOTS, required)

    @classmethod
    def load_for(cls, environment: object, path: str | Path) -> Self:
        """Loads it with the environment's history format, if there is one. That may stand in for {observation}."""
        if not hasattr(environment, "format_history"):
            return cls.load(path)
        template = cls.load(path, required=("task",))
        if "history" not in template.slots:
            template.check(f"The prompt template {path}", required=("observation",))
        return cls(template.text, environment.format_history)

    @functools.cached_property
    def _format_string(self) -> str:
        if self.is_format_string:
            return self.text
        return _BRACES.sub(lambda x: x["escaped"] or (f"{{{x['slot']}}}" if x["slot"] else x[0] * 2), self.text)

    @functools.cached_property
    def slots(self) -> list[str]:
        return [slot for _, slot, _, _ in string.Formatter().parse(self._format_string) if slot is not None]

    def check(self, name: str, known: Sequence[str] = (), required: Sequence[str] = ()) -> Self:
        """Raises if the template, which the user knows as `name`, is malformed or has the wrong slots."""
        advice = "Double any braces that are text"
        try:
            slots = self.slots
        except ValueError as error:
            raise UserError(f"{name} has a stray brace ({error}). {advice}.") from error
        for doubled in _DOUBLED_WORD.finditer(self.text):
            is_escape = self.is_format_string or " " not in doubled[0]
            if not (slots and is_escape):
                raise UserError(f"{name} has {doubled[0]}, but it is not Jinja. Write {{{doubled[1]}}}.")
        for slot in slots:
            if (known and slot not in known) or re.match(r"\d*($|[.\[])", slot):
                choices = f", or use one of {', '.join(known)}" if known else ""
                raise UserError(f"{name} has the unknown slot {{{slot}}}. {advice}{choices}.")
        for slot in required:
            if slot not in slots:
                raise UserError(f"{name} has no {{{slot}}} slot, so the agent would never see that. Add one.")
        return self

    def fill(self, values: Mapping[str, Any]) -> str:
        return self._format_string.format_map(values)

    def render(self, *, task: str, steps: int, history: History, observation: str, admissible: Sequence[str]) -> str:
        """Fills the standard slots. `steps` counts the actions so far."""
        shown = self.format_history(numbered_steps(history, observation, steps))
        return self.fill(dict(zip(SLOTS, (task, steps, shown, observation, "\n".join(admissible)), strict=True)))


def numbered_steps(history: History, observation: str, steps: int) -> list[Step]:
    """Numbers the history of an episode that has had `steps` actions and now shows `observation`."""
    texts = [*(seen for seen, _ in history), observation]
    first = steps - len(history) + 1
    return [Step(first + index, seen, action, texts[index + 1]) for index, (seen, action) in enumerate(history)]


def parse_response(text: str, think_in_prompt: bool = False) -> tuple[str, bool]:
    """Returns the action ("" without action tags), and whether the response has a valid format.

    The action is the first one after the reasoning, or else one before it. One inside the reasoning is a draft,
    and is never played. With `think_in_prompt`, the response needs no think tags of its own.
    """
    text = _TAG.sub(lambda tag: tag[0].lower(), text)
    for part in (text.partition("</think>")[2], text):
        *closed, rest = part.split("</think>")
        action = _between_tags("".join(x.partition("<think>")[0] for x in closed) + rest, "action")
        if action is not None:
            return action.strip().lower(), think_in_prompt or _between_tags(text, "think") is not None
    return "", False


def ends_in_reasoning(reply: str) -> bool:
    """Whether the reply opens with a think tag and never closes it, so that all it says is a draft."""
    return reply.lstrip().startswith("<think>") and "</think>" not in reply


def _between_tags(text: str, tag: str) -> str | None:
    inside, closing_tag, _ = text.partition(f"<{tag}>")[2].partition(f"</{tag}>")
    return inside if closing_tag else None


@dataclasses.dataclass(frozen=True)
class ReferenceLayout:
    """The slots and the parser that checkpoints trained with SDAR or verl-agent know, for one benchmark.

    The rules follow the behaviour of https://github.com/ZJU-REAL/SDAR at 8b85c23, quirks included.
    """

    first_template: Path  # The two default templates are in our own words.
    later_template: Path
    actions_slot: str
    format_actions: Callable[[Sequence[str]], str]
    format_observation: Callable[[str, str, bool], str]  # It takes the text, the goal, and whether this is the first.
    tail_length: int  # A reply without action tags is played as its last so many characters.
    max_characters: float = math.inf  # A longer message falls back to the first template.

    def values(self, steps: int, history: History, now: Observation) -> dict[str, Any]:
        """Returns the value of each slot."""
        entries = []
        for step in numbered_steps(history, now.text, steps):
            seen = self.format_observation(step.observation, now.goal, step.number == 1)
            entries.append(f"[Observation {step.number}: '{seen}', Action {step.number}: '{step.action}']")
        return {
            "task_description": now.goal,
            "step_count": steps,
            "history_length": len(entries),
            "action_history": "\n".join(entries),
            "current_step": steps + 1,
            "current_observation": self.format_observation(now.text, now.goal, steps == 0),
            self.actions_slot: self.format_actions(now.admissible),
        }

    def parse(self, reply: str) -> tuple[str, bool]:
        lowered = reply.lower()
        start, end = lowered.find("<action>"), lowered.find("</action>")
        if start < 0 or end < 0:
            return lowered[-self.tail_length :], False
        valid = "<think>" in reply and "</think>" in reply and not _CHINESE.search(reply)
        return lowered[start + len("<action>") : end].strip(), valid
