"""The message that the agent reads each turn, and the action in its answer."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pcsd_jax.envs.text_files import read_text
from pcsd_jax.errors import UserError

SLOTS = ("task", "steps", "history", "observation", "admissible")
_REQUIRED_SLOTS = ("task", "observation")
# A word in braces is a slot. Doubled braces write such a word as text.
_BRACED_WORD = re.compile(r"\{(?P<literal>\{[^\W\d]\w*\})\}|\{ *(?P<slot>[^\W\d]\w*) *\}")


@dataclasses.dataclass(frozen=True)
class Template:
    text: str

    @classmethod
    def load(cls, path: str | Path) -> Self:
        text = read_text(path, "prompt template").strip()
        used = [match["slot"] for match in _BRACED_WORD.finditer(text) if match["slot"]]
        for slot in used:
            if slot not in SLOTS:
                known = ", ".join(f"{{{name}}}" for name in SLOTS)
                raise UserError(
                    f"The prompt template {path} has the unknown slot {{{slot}}}. "
                    f"Use {known}, or write {{{{{slot}}}}} to keep it as text."
                )
        for slot in _REQUIRED_SLOTS:
            if slot not in used:
                raise UserError(
                    f"The prompt template {path} has no {{{slot}}} slot, "
                    f"so the agent would never see its {slot}. Add one."
                )
        return cls(text)

    def render(
        self,
        *,
        task: str,
        steps: int,
        history: Sequence[tuple[str, str]],
        observation: str,
        admissible: Sequence[str],
    ) -> str:
        """`steps` counts the actions so far; `history` holds the (observation, action) pairs to show."""
        values = {
            "task": task,
            "steps": str(steps),
            "history": "\n".join(f"Observation: {seen}\nAction: {did}" for seen, did in history) or "none",
            "observation": observation,
            "admissible": "\n".join(admissible),
        }
        return _BRACED_WORD.sub(lambda match: match["literal"] or values[match["slot"]], self.text)


def parse_response(text: str, think_in_prompt: bool = False) -> tuple[str, bool]:
    """The action ("" without action tags), and whether the response has a valid format."""
    action = _between_tags(text, "action")
    if action is None:
        return "", False
    return action.strip().lower(), think_in_prompt or _between_tags(text, "think") is not None


def _between_tags(text: str, tag: str) -> str | None:
    inside, closing_tag, _ = text.partition(f"<{tag}>")[2].partition(f"</{tag}>")
    return inside if closing_tag else None
