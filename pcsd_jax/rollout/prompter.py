"""Builds a turn's prompt ids within the cap."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from pcsd_jax.envs.prompts import Template
from pcsd_jax.envs.protocol import Observation
from pcsd_jax.model.chat import Chat

ELLIPSIS = " ... "


@dataclasses.dataclass(frozen=True)
class Prompter:
    chat: Chat
    template: Template
    history: int  # (observation, action) pairs shown
    max_tokens: int  # not counting skills, which are never cut

    def build(self, past: Sequence[tuple[str, str]], now: Observation, skills: str = "") -> tuple[np.ndarray, bool]:
        """The ids, and whether anything was cut: first history, then the middle of the observation."""

        def render(pairs: int, observation: str) -> str:
            return self.template.render(
                task=now.goal,
                steps=len(past),
                history=past[len(past) - pairs :],
                observation=observation,
                admissible=now.admissible,
            )

        pairs = min(self.history, len(past))
        message = render(pairs, now.text)
        ids = self.chat.prompt(message)
        cut = len(ids) > self.max_tokens
        if cut:
            shorter = (render(fewer, now.text) for fewer in reversed(range(pairs)))
            message = next(filter(self._fits, shorter), "") or self._squeeze(now.text, lambda text: render(0, text))
            if not self._fits(message):  # say, a huge list of actions: losing its middle beats ending the run
                message = self._squeeze(message, str)
        if cut or skills:
            ids = self.chat.prompt(f"{skills}\n\n{message}")
        return ids, cut

    def room_for(self, skills: str) -> int:
        """The longest prompt with these skills in it. Tokens may split differently where the two meet."""
        return self.max_tokens + (len(self.chat.prefix(skills)) + 8 if skills else 0)

    def _fits(self, message: str) -> bool:
        return len(self.chat.prompt(message)) <= self.max_tokens

    def _squeeze(self, text: str, into: Callable[[str], str]) -> str:
        """`into(text)`, with as much of both ends of `text` as fits."""

        def message(keep: int) -> str:
            return into(text[:keep] + ELLIPSIS + text[len(text) - keep :])

        low, high = 0, len(text) // 2
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self._fits(message(middle)) else (low, middle - 1)
        return message(low)
