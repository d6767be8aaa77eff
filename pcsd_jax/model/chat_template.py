"""What a checkpoint's chat template writes around messages, learnt by rendering it around markers."""

import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pcsd_jax.errors import UserError, gist

# Private-use characters, which no template contains and none escapes.
_SYSTEM, _USER, _REPLY, _NEXT = "\ue000\ue001", "\ue000\ue002", "\ue000\ue003", "\ue000\ue004"
# Some templates write today's date, which would change a run's prompts overnight. This is Llama 3's own default.
DATE = datetime.datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")

Tools = Sequence[Mapping[str, Any]]
Messages = Sequence[tuple[str, str]]  # each a role and its text


@dataclasses.dataclass(frozen=True)
class Frame:
    """The text around a chat's first user message, up to where the reply begins."""

    before: str
    after: str
    trims: bool  # whether the template strips white space from the message

    def around(self, message: str) -> str:
        return self.before + (message.strip() if self.trims else message) + self.after


class ChatTemplate:
    def __init__(self, tokenizer: Any, folder: Path, thinking: bool) -> None:
        self._tokenizer, self._folder, self.thinking = tokenizer, folder, thinking
        self.plain = self.frame()
        # The final assistant marker, with any think tags that follow it.
        self._after_message = self._render([("user", _USER)], ask_for_reply=False).partition(_USER)[2]
        self.generation_prompt = self.plain.after.removeprefix(self._after_message)
        self.think_tags = "".join(re.findall(r"</?think>.*", self.generation_prompt, re.DOTALL))
        # What the template writes after a reply, and a sample of all its markers. Some show no replies at all.
        answered = self._sample([("user", _USER), ("assistant", _REPLY)])
        self._before_reply, self._shown_reply, self.after_reply = answered.partition(_REPLY)
        chat = [("user", _USER), ("assistant", _REPLY), ("user", _NEXT)]
        self._shows_later_messages = _NEXT in self._sample(chat)
        self.markup = self.plain.around("") + self._sample(chat) + self._sample([("system", _SYSTEM), *chat])

    @property
    def has_thinking_switch(self) -> bool:
        return "enable_thinking" in str(self._tokenizer.chat_template)

    @property
    def shows_date(self) -> bool:
        return "strftime_now" in str(self._tokenizer.chat_template)

    def frame(self, system_prompt: str = "", tools: Tools = ()) -> Frame:
        system = [("system", system_prompt)] if system_prompt else []
        messages = [*system, ("user", f"{_USER}\n")]
        text = self._render(messages, tools)
        if system and _SYSTEM not in self._sample([("system", _SYSTEM), ("user", _USER)]):
            raise self._cannot("show a system prompt", "Use another model, or no system prompt")
        if text.count(_USER) != 1:
            what = "a user message after a system prompt" if system else "a lone user message once"
            raise self._cannot(f"show {what}", "Fix it, or use another model")
        if tools and text == self._render(messages):
            raise self._cannot("show tools", "Use a model that was trained with tools, or describe them in the prompt")
        before, _, after = self._render([*system, ("user", _USER)], tools).partition(_USER)
        return Frame(before, after, trims=text == before + _USER + after)

    def opening(self, messages: Messages, tools: Tools) -> str:
        """The text up to where the first reply begins, for a chat that does not open as a Frame does."""
        self._check_shows_later_messages()
        return self._render(messages, tools)

    def follow_up(self, messages: Messages, end_of_turn: str) -> str:
        """The text from the end of a reply, through more messages, to where the next reply begins.

        A template that shows only a chat's first message is repeated, after `end_of_turn`.
        """
        if len(messages) == 1 and not self._shows_later_messages:
            return end_of_turn + self.plain.around(messages[0][1])
        self._check_shows_later_messages()
        _, reply, text = self._render([("user", _USER), ("assistant", _REPLY), *messages]).partition(_REPLY)
        if not reply:
            raise self._cannot("show earlier replies", "Use env.dialogue=rebuilt")
        return text

    def before_later_message(self, end_of_turn: str) -> str:
        """The text between a reply and the user's next words."""
        return self.follow_up([("user", _NEXT)], end_of_turn).partition(_NEXT)[0]

    def turns(self, messages: Messages, user_header: str, end_of_turn: str) -> str:
        """The text of messages in the middle of a chat. The first is the user's, and starts with `user_header`."""
        if not self._shows_later_messages:
            forms = {"user": (user_header, self._after_message), "assistant": (self.generation_prompt, end_of_turn)}
            return "".join(forms[role][0] + text + forms[role][1] for role, text in messages)
        if messages[-1][0] == "user":
            text = self.follow_up(messages, end_of_turn).removesuffix(self.generation_prompt)
        else:  # Some templates write the last reply in another way than earlier ones.
            text = self.follow_up([*messages, ("user", _NEXT)], end_of_turn).rpartition(user_header + _NEXT)[0]
        return text[text.index(user_header) :]

    def starts_once_with(self, token: str) -> bool:
        """Whether a chat starts with `token`, and does not have it again."""
        chat = self._sample([("user", _USER), ("assistant", _REPLY), ("user", _NEXT)])
        return chat.startswith(token) and chat.count(token) == 1

    def reply(self, message: dict[str, Any], end_of_turn: str) -> str:
        """The text of a chat's last reply, with any think tags, and without what closes it."""
        text, calls = message["content"], message.get("tool_calls", ())
        if self._shown_reply:
            chat = self._apply([{"role": "user", "content": _USER}, message], (), ask_for_reply=False)
            asked = self.plain.around(_USER).removesuffix(self.think_tags)
            before = asked if chat.startswith(asked) else self._before_reply
            if not chat.startswith(before):
                raise self._cannot("open this reply as it opens others", "Write all of it into the reply's content")
            text = chat.removeprefix(before)
            text = text.rpartition(end_of_turn)[0] if end_of_turn in text else text.removesuffix(self.after_reply)
        parts = [message["content"].rpartition("</think>")[2].strip(), *(call["function"]["name"] for call in calls)]
        if calls and not all(part in text for part in parts):
            raise self._cannot("show this reply with its tool calls", "Write the calls into the reply's content")
        return text

    @functools.cached_property
    def shows_reasoning(self) -> bool:
        """Whether the template writes the reasoning that a reply has apart from its content."""
        message = {"role": "assistant", "content": _REPLY, "reasoning_content": _NEXT}
        return _NEXT in self._apply([{"role": "user", "content": _USER}, message], (), ask_for_reply=False)

    def check_role(self, role: str) -> None:
        text = self.follow_up([(role, _NEXT)], "")
        if _NEXT not in text and json.dumps(_NEXT) not in text:
            raise self._cannot(f"show a {role} message after a reply", "Use env.dialogue=rebuilt, or another model")

    def _check_shows_later_messages(self) -> None:
        if not self._shows_later_messages:
            raise self._cannot("show more than one message", "Let the user and the assistant take turns")

    def _sample(self, messages: Messages) -> str:
        """The rendered chat, or "" if the template refuses it, as some refuse any system message."""
        try:
            return self._render(messages, ask_for_reply=False)
        except UserError:
            return ""

    def _render(self, messages: Messages, tools: Tools = (), ask_for_reply: bool = True) -> str:
        return self._apply([{"role": role, "content": content} for role, content in messages], tools, ask_for_reply)

    def _apply(self, messages: list[dict[str, Any]], tools: Tools, ask_for_reply: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=ask_for_reply,
                enable_thinking=self.thinking,
                chat_template=_with_fixed_date(self._tokenizer.get_chat_template(tools=list(tools) or None)),
            )
        except Exception as error:  # A template can raise anything.
            roles = ", ".join(message["role"] for message in messages)
            raise self._cannot(f"render the messages [{roles}] ({gist(error)})", "Fix it") from error

    def _cannot(self, what: str, fix: str) -> UserError:
        return UserError(f"The chat template in {self._folder} does not {what}. {fix}.")


@functools.cache
def _with_fixed_date(source: str) -> str:
    """transformers hands a template only plain data, so its clock is replaced in its source."""
    return _TODAY.sub(lambda call: json.dumps(DATE.strftime(call["format"])), source)
