"""How an episode's turns become a prompt, and a reply an action. docs/dialogue.md describes the two dialogues."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.envs.prompts import parse_response
from pcsd_jax.envs.protocol import Environment, Observation
from pcsd_jax.episodes import Turn
from pcsd_jax.errors import UserError
from pcsd_jax.import_paths import import_object
from pcsd_jax.model.chat import Chat
from pcsd_jax.rollout.wording import Wording, load_wording

ELLIPSIS = " ... "
_SPARE_TOKENS = 8  # Tokens may split differently where two texts meet.


class Dialogue:
    """The `rebuilt` dialogue: each prompt is one user message, written afresh. Other dialogues subclass it."""

    extends_prompts = False  # whether a prompt usually starts with the last one and its reply

    def __init__(self, chat: Chat, wording: Wording, history: int, max_tokens: int) -> None:
        self.chat, self.wording = chat, wording
        self.history = history  # the most (observation, action) pairs in a message
        self.max_tokens = max_tokens  # of a prompt, not counting skills, which are never cut
        self._frame = chat.frame(wording.system_prompt, wording.tools)
        if (least := len(chat.opening(self._frame, "")) + _SPARE_TOKENS) > max_tokens:
            raise UserError(
                f"The chat template alone, with any system prompt and tools, needs {least} tokens, and "
                f"rollout.max_prompt_tokens is {max_tokens}. Raise that."
            )

    def prompt(self, turns: Sequence[Turn], now: Observation, skills: str = "") -> tuple[np.ndarray, bool]:
        """The ids of the prompt that follows `turns`, and whether anything was cut to keep it within the limit."""
        history = [(turn.observation, turn.action) for turn in turns[max(len(turns) - self.history, 0) :]]
        message = self.wording.message(len(turns), history, now)
        ids = self.chat.opening(self._frame, message)
        cut = len(ids) > self.max_tokens
        if cut:
            message = self._shortened(len(turns), history, now)
        if skills.strip():
            message = f"{skills.lstrip()}\n\n{message}"
        if cut or skills:
            ids = self.chat.opening(self._frame, message)
        return ids, cut

    def read(self, response_ids: np.ndarray) -> tuple[str, str, bool]:
        """The reply's text, its action, and whether its format is valid."""
        text = self.chat.text(response_ids)
        if (answer := self._answer(text)) is None:
            return text, "", False
        whole = f"<think>{text}" if self.chat.opens_think else text
        if self.wording.parser is None:
            return text, *parse_response(whole, self.chat.think_in_prompt and not self.chat.opens_think)
        reads_whole = self.chat.thinking and self.wording.parser_reads_reasoning
        return text, *_checked(self.wording.parser(whole if reads_whole else answer))

    def stop_length(self, response_ids: np.ndarray) -> int | None:
        """The response's length if it contains a stop string, else None. This is the sampler's stop rule."""
        if not self.wording.stop_strings:
            return None
        text = self._answer(self.chat.text(response_ids)) or ""
        return len(response_ids) if any(string in text for string in self.wording.stop_strings) else None

    def room_for(self, skills: str) -> int:
        """The length of the longest prompt with these skills in it."""
        return self.max_tokens + (len(self.chat.paragraph(skills)) + _SPARE_TOKENS if skills else 0)

    def _answer(self, reply: str) -> str | None:
        """What follows a thinking model's reasoning, or None until that ends. Actions in the reasoning are drafts."""
        if not (self.chat.thinking and (self.chat.opens_think or reply.lstrip().startswith("<think>"))):
            return reply
        _, closing_tag, answer = reply.partition("</think>")
        return answer.lstrip() if closing_tag else None

    def _shortened(self, steps: int, history: Sequence[tuple[str, str]], now: Observation) -> str:
        """Drops the oldest history first, and then the middle of the observation."""
        while len(history) > self.wording.least_history:
            history = history[1:]
            if self._fits(message := self.wording.message(steps, history, now)):
                return message

        def message_with(observation: str) -> str:
            return self.wording.message(steps, history, dataclasses.replace(now, text=observation))

        message = message_with(_without_middle(now.text, lambda text: self._fits(message_with(text))))
        if self._fits(message):
            return message
        # Something else is too long, such as the list of actions. Losing its middle is better than ending the run.
        return _without_middle(message, self._fits)

    def _fits(self, message: str) -> bool:
        return len(self.chat.opening(self._frame, message)) <= self.max_tokens


class ChatDialogue(Dialogue):
    """The `chat` dialogue: each prompt is the last prompt, the ids sampled for it, and one more message."""

    extends_prompts = True

    def __init__(self, chat: Chat, wording: Wording, history: int, max_tokens: int) -> None:
        super().__init__(chat, wording, max(history, wording.least_history), max_tokens)
        chat.template.check_role("user")
        if wording.tools:
            chat.template.check_role("tool")

    def prompt(self, turns: Sequence[Turn], now: Observation, skills: str = "") -> tuple[np.ndarray, bool]:
        if not turns:
            return super().prompt(turns, now, skills)
        last = turns[-1]
        if self.wording.tools and last.valid_format:
            role, message = "tool", now.text
        else:
            role, message = "user", self.wording.follow_up(len(turns), [], now)
        new_ids = self.chat.follow_up(last.response_ids, role, message)
        ids = np.concatenate([last.prompt_ids, last.response_ids, new_ids])
        if len(ids) <= self.room_for(skills):
            return ids, False
        # The chat is full. A new one starts from a rebuilt message, which repeats the task and the latest steps.
        return super().prompt(turns, now, skills)[0], True


def build_dialogue(config: ConfigDict, environment: Environment, chat: Chat) -> Dialogue:
    name = config.env.dialogue
    kind = import_object(name) if ":" in name else {"rebuilt": Dialogue, "chat": ChatDialogue}.get(name)
    if not (isinstance(kind, type) and issubclass(kind, Dialogue)):
        raise UserError(
            f"{name} is not a dialogue. Set env.dialogue to rebuilt, chat, or file.py:name of a subclass of "
            "pcsd_jax.rollout.dialogue.Dialogue."
        )
    return kind(chat, load_wording(config, environment), config.env.history, config.rollout.max_prompt_tokens)


def _checked(parsed: object) -> tuple[str, bool]:
    match parsed:
        case (str(action), valid):
            return action, bool(valid)
    raise UserError(f"The parser returned {parsed!r:.200}. Make it return (action, valid), the action a string.")


def _without_middle(text: str, fits: Callable[[str], bool]) -> str:
    """As much of both ends of `text` as fits, found by bisection."""

    def ends(length: int) -> str:
        return text[:length] + ELLIPSIS + text[len(text) - length :]

    low, high = 0, len(text) // 2
    while low < high:
        middle = (low + high + 1) // 2
        if fits(ends(middle)):
            low = middle
        else:
            high = middle - 1
    return ends(low)
