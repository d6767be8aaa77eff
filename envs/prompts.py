"""The message that the agent reads each turn, and the action in its answer."""

import dataclasses
import re
import string
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from pcsd_jax.envs.protocol import Observation, Step
from pcsd_jax.envs.text_files import read_text
from pcsd_jax.errors import UserError
from pcsd_jax.user_code import import_object

SLOTS = ("task", "steps", "history", "observation", "admissible")
# A word in braces is a slot. Doubled braces write such a word as text.
_BRACED_WORD = re.compile(r"\{(?P<literal>\{[^\W\d]\w*\})\}|\{[ \xa0]*(?P<slot>[^\W\d]\w*)[ \xa0]*\}")
_JINJA_SLOT = re.compile(r"\{\{ +(\w+) +\}\}")
_TAG = re.compile(r"</?(?:think|action)>", re.IGNORECASE | re.ASCII)


def observations_and_actions(steps: Sequence[Step]) -> str:
    """The default text of the {history} slot."""
    return "\n".join(f"Observation: {step.observation}\nAction: {step.action}" for step in steps) or "none"


@dataclasses.dataclass(frozen=True)
class Template:
    text: str
    format_history: Callable[[Sequence[Step]], str] = observations_and_actions

    @classmethod
    def load(cls, path: str | Path, required: Sequence[str] = ("task", "observation")) -> Self:
        template = cls(read_text(path, "prompt template").strip())
        if jinja := _JINJA_SLOT.search(template.text):
            raise UserError(f"The prompt template {path} has {jinja[0]}, but it is not Jinja. Write {{{jinja[1]}}}.")
        if "current_observation" in template.slots:
            raise UserError(
                f"The prompt template {path} has the unknown slot {{current_observation}}, as those of SDAR and "
                "verl-agent do. To use such a template, set dialogue.layout=reference; see docs/dialogue.md."
            )
        for slot in template.slots:
            if slot not in SLOTS:
                known = ", ".join(f"{{{name}}}" for name in SLOTS)
                raise UserError(
                    f"The prompt template {path} has the unknown slot {{{slot}}}. "
                    f"Use {known}, or write {{{{{slot}}}}} to keep it as text."
                )
        for slot in required:
            if slot not in template.slots:
                raise UserError(
                    f"The prompt template {path} has no {{{slot}}} slot, "
                    f"so the agent would never see its {slot}. Add one."
                )
        return template

    @classmethod
    def load_for(cls, environment: object, path: str | Path) -> Self:
        """With the environment's history format, if it has one. Such a history may stand in for {observation}."""
        if not hasattr(environment, "format_history"):
            return cls.load(path)
        template = cls.load(path, required=("task",))
        if not {"history", "observation"} & set(template.slots):
            raise UserError(
                f"The prompt template {path} has no {{observation}} or {{history}} slot, "
                "so the agent would never see what its actions did. Add one."
            )
        return cls(template.text, environment.format_history)

    @property
    def slots(self) -> list[str]:
        return [match["slot"] for match in _BRACED_WORD.finditer(self.text) if match["slot"]]

    def render(
        self,
        *,
        task: str,
        steps: int,
        history: Sequence[tuple[str, str]],
        observation: str,
        admissible: Sequence[str],
    ) -> str:
        """`steps` counts the actions so far; `history` holds the last (observation, action) pairs, to be shown."""
        values = {
            "task": task,
            "steps": str(steps),
            "history": self.format_history(numbered_steps(history, observation, steps)),
            "observation": observation,
            "admissible": "\n".join(admissible),
        }
        return _BRACED_WORD.sub(lambda match: match["literal"] or values[match["slot"]], self.text)

    def message(self, steps: int, history: Sequence[tuple[str, str]], now: Observation) -> str:
        """`render` for an Observation, without white space at either end."""
        text = self.render(task=now.goal, steps=steps, history=history, observation=now.text, admissible=now.admissible)
        return text.strip()


@dataclasses.dataclass(frozen=True)
class PlainMessage:
    """The message of an environment without a template: those parts that are not empty, between blank lines."""

    format_history: Callable[[Sequence[Step]], str]
    asks_for_tags: bool  # An environment with a parser of its own says in its goal how to reply.

    def message(self, steps: int, history: Sequence[tuple[str, str]], now: Observation) -> str:
        parts = [
            now.goal,
            history and f"Your last steps:\n{self.format_history(numbered_steps(history, now.text, steps))}",
            now.text,
            now.admissible and "\n".join(["Admissible actions:", *now.admissible]),
            self.asks_for_tags and "Reason inside <think></think>, then give one action inside <action></action>.",
        ]
        return "\n\n".join(part for part in parts if isinstance(part, str) and part).strip()


def numbered_steps(history: Sequence[tuple[str, str]], observation: str, steps: int) -> list[Step]:
    """The last (observation, action) pairs of an episode that has had `steps` actions and now shows `observation`."""
    texts = [*(seen for seen, _ in history), observation]
    first = steps - len(history) + 1
    return [Step(first + index, seen, action, texts[index + 1]) for index, (seen, action) in enumerate(history)]


def parse_response(text: str, think_in_prompt: bool = False) -> tuple[str, bool]:
    """The action ("" without action tags), and whether the response has a valid format.

    The action is the first one after the reasoning, or else one before it. One inside the reasoning is a draft,
    and is never played. With `think_in_prompt`, the response needs no think tags of its own.
    """
    text = _TAG.sub(lambda tag: tag[0].lower(), text)
    after_reasoning = text.partition("</think>")[2]
    action = _between_tags(_without_reasoning(after_reasoning), "action")
    if action is None:
        action = _between_tags(_without_reasoning(text), "action")
    if action is None:
        return "", False
    return action.strip().lower(), think_in_prompt or _between_tags(text, "think") is not None


def _without_reasoning(text: str) -> str:
    """Drops every closed think block."""
    *closed, rest = text.split("</think>")
    return "".join(part.partition("<think>")[0] for part in closed) + rest


def _between_tags(text: str, tag: str) -> str | None:
    inside, closing_tag, _ = text.partition(f"<{tag}>")[2].partition(f"</{tag}>")
    return inside if closing_tag else None


# The prompt layout and the parser that checkpoints trained with SDAR or verl-agent know.
#
# The rules follow the behaviour of https://github.com/ZJU-REAL/SDAR at 8b85c23, quirks included.


_HISTORY_SLOTS = ("step_count", "history_length", "action_history", "current_step")
_CHINESE = re.compile("[\u4e00-\u9fff]")


@dataclasses.dataclass(frozen=True)
class ReferenceLayout:
    """What differs between the benchmarks."""

    first_template: Path  # the defaults, which are in our own words
    later_template: Path
    actions_slot: str
    format_actions: Callable[[Sequence[str]], str]
    format_observation: Callable[[str, str, bool], str]  # (text, goal, whether it is the episode's first)
    tail_length: int  # a reply without action tags is played as its last so many characters
    max_characters: float = float("inf")  # a longer message falls back to the first template

    def parse(self, reply: str) -> tuple[str, bool]:
        lowered = reply.lower()
        start, end = lowered.find("<action>"), lowered.find("</action>")
        if start < 0 or end < 0:
            return lowered[-self.tail_length :], False
        valid = "<think>" in reply and "</think>" in reply and not _CHINESE.search(reply)
        return lowered[start + len("<action>") : end].strip(), valid

    def load_template(self, source: str | Path) -> str:
        """The text of a file, or of the string that `file.py:NAME` names, with one newline at each end."""
        text = import_object(str(source)) if ".py:" in str(source) else read_text(source, "prompt template")
        if not isinstance(text, str):
            raise UserError(f"The prompt template {source} is not a string. Name the template's text.")
        known = ("task_description", *_HISTORY_SLOTS, "current_observation", self.actions_slot)
        try:
            fields = [(name, spec) for _, name, spec, _ in string.Formatter().parse(text) if name is not None]
        except ValueError as error:
            raise UserError(f"The prompt template {source} has a stray brace ({error}). Double it.") from error
        slots = [f"{name}:{spec}" if spec else name for name, spec in fields]
        for slot in slots:
            if slot not in known:
                raise UserError(
                    f"The prompt template {source} has the unknown slot {{{slot}}}. With dialogue.layout=reference, "
                    f"the slots are {', '.join(known)}. Double any braces that are text."
                )
        if "current_observation" not in slots:
            raise UserError(f"The prompt template {source} has no {{current_observation}} slot. Add one.")
        # Copying a template out of Python source easily loses these newlines, or adds more.
        return "\n" + text.strip("\n") + "\n"


@dataclasses.dataclass(frozen=True)
class ReferenceTemplates:
    layout: ReferenceLayout
    first: str  # for any message without history
    later: str

    def message(self, steps: int, history: Sequence[tuple[str, str]], now: Observation) -> str:
        layout = self.layout
        entries = []
        for step in numbered_steps(history, now.text, steps):
            seen = layout.format_observation(step.observation, now.goal, step.number == 1)
            entries.append(f"[Observation {step.number}: '{seen}', Action {step.number}: '{step.action}']")
        values = {
            "task_description": now.goal,
            "step_count": steps,
            "history_length": len(entries),
            "action_history": "\n".join(entries),
            "current_step": steps + 1,
            "current_observation": layout.format_observation(now.text, now.goal, steps == 0),
            layout.actions_slot: layout.format_actions(now.admissible),
        }
        message = self.later.format(**values)
        if not history or len(message) > layout.max_characters:
            return self.first.format(**values)
        return message
