"""Learns what a checkpoint's chat template writes around messages, by rendering it around placeholders."""

import datetime
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pcsd_jax.errors import UserError, gist

# The placeholders are private-use characters, which no template contains and none escapes.
_SYSTEM, _USER, _REPLY, _NEXT = "\ue000\ue001", "\ue000\ue002", "\ue000\ue003", "\ue000\ue004"
_CHAT = [("user", _USER), ("assistant", _REPLY), ("user", _NEXT)]
_TOOL = {"name": "tool"}
# Some templates write today's date, which would change a run's prompts overnight. This is Llama 3's own default.
DATE = datetime.datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")

Tools = Sequence[Mapping[str, Any]]
Messages = Sequence[tuple[Any, ...]]  # Each is a role, its text, and then any tool calls.


class ChatTemplate:
    def __init__(self, tokenizer: Any, folder: Path, thinking: bool) -> None:
        self._tokenizer, self._folder, self.thinking = tokenizer, folder, thinking
        self.source = str(tokenizer.chat_template)
        self._frame = functools.lru_cache(256)(self._learn_frame)  # Most prompts share their system prompt and tools.
        self.check_role = functools.cache(self._check_role)
        self.before_message, _, self.after_message = self.opening([("user", _USER)]).partition(_USER)
        self._message_end = self._render([("user", _USER)], ask_for_reply=False).partition(_USER)[2]
        # This is the final assistant marker, with any think tags that follow it.
        self.generation_prompt = self.after_message.removeprefix(self._message_end)
        self.think_tags = "".join(re.findall(r"</?think>.*", self.generation_prompt, re.DOTALL))
        # Some templates, such as the quickstart's, show only a chat's first message.
        self._before_reply, self._shown_reply, self.after_reply = self._sample(_CHAT[:2]).partition(_REPLY)
        self.sample_chat = self._sample(_CHAT)
        self._shows_later_messages = _NEXT in self.sample_chat
        self._tool_sample = self._sample([("user", _USER)], [_TOOL]).partition(_USER)[0]
        self.markup = self.opening([("user", "")]) + self.sample_chat + self._sample([("system", _SYSTEM), *_CHAT])

    def opening(self, messages: Messages, tools: Tools = ()) -> str:
        """Returns a chat's text up to where the first reply begins. It raises if the template leaves a part out."""
        system = messages[0][1] if messages[0][0] == "system" else ""
        frame = self._frame(system, json.dumps(tools))
        if [message[0] for message in messages] == (["system", "user"] if system else ["user"]):
            return frame(messages[-1][1])
        self._check_later(messages[1:])
        return self._render(messages, tools)

    def follow_up(self, messages: Messages, end_of_turn: str) -> str:
        """Returns the text from the end of a reply, through more messages, to where the next reply begins.

        A template that shows only a chat's first message is repeated, after `end_of_turn`.
        """
        if len(messages) == 1 and not self._shows_later_messages:
            return end_of_turn + self.opening([("user", messages[0][1])])
        self._check_later(messages)
        return self._after_reply(messages)

    def before_later_message(self, end_of_turn: str) -> str:
        """Returns the text between a reply and the user's next words."""
        return self.follow_up([("user", _NEXT)], end_of_turn).partition(_NEXT)[0]

    def turns(self, messages: Messages, user_header: str, end_of_turn: str) -> str:
        """Returns the text of messages in the middle of a chat. The first is the user's, and has `user_header`."""
        if not self._shows_later_messages:
            forms = {"user": (user_header, self._message_end), "assistant": (self.generation_prompt, end_of_turn)}
            return "".join(forms[role][0] + text + forms[role][1] for role, text in messages)
        if messages[-1][0] == "user":
            text = self._after_reply(messages).removesuffix(self.generation_prompt)
        else:  # Some templates write the last reply in another way than earlier ones.
            text = self._after_reply([*messages, ("user", _NEXT)]).rpartition(user_header + _NEXT)[0]
        return text[text.index(user_header) :]

    def tools_in_message(self, text: str, user_header: str) -> str:
        """Returns the start of a first user message, if the template wrote the tools there, as Llama 3.1's does."""
        lead, tool, gap = self._tool_sample.rpartition(user_header)[2].partition(json.dumps(_TOOL, indent=4))
        written = tool and re.match(rf"{re.escape(lead)}(\{{\n.*?\n\}}{re.escape(gap)})+", text, re.DOTALL)
        return written[0] if written else ""

    def reply(self, message: dict[str, Any], end_of_turn: str) -> str:
        """Returns the text of a chat's last reply, with any think tags, and without what closes it."""
        text, calls = message["content"], message.get("tool_calls", ())
        if self._shown_reply:
            chat = self._render([("user", _USER), message], ask_for_reply=False)
            asked = self.opening([("user", _USER)]).removesuffix(self.think_tags)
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
        return _NEXT in self._render([("user", _USER), message], ask_for_reply=False)

    def _learn_frame(self, system_prompt: str, tools_json: str) -> Callable[[str], str]:
        """Returns a function that frames one user message as the template does, but much faster."""
        system, tools = [("system", system_prompt)] if system_prompt else [], json.loads(tools_json)
        padded = self._render([*system, ("user", f"{_USER}\n")], tools)
        if system and _SYSTEM not in self._sample([("system", _SYSTEM), ("user", _USER)]):
            raise self._cannot("show a system prompt", "Use another model, or no system prompt")
        if padded.count(_USER) != 1:
            what = "a user message after a system prompt" if system else "a lone user message once"
            raise self._cannot(f"show {what}", "Fix it, or use another model")
        if tools and padded == self._render([*system, ("user", f"{_USER}\n")]):
            raise self._cannot("show tools", "Use a model that was trained with tools, or describe them in the prompt")
        before, _, after = self._render([*system, ("user", _USER)], tools).partition(_USER)
        strips = padded == before + _USER + after
        return lambda message: before + (message.strip() if strips else message) + after

    def _check_later(self, messages: Messages) -> None:
        if not self._shows_later_messages:
            raise self._cannot("show more than one message", "Let the user and the assistant take turns")
        for role, _, *calls in messages:
            self.check_role(role)
            if calls and self._tool_sample == self._sample([("user", _USER)]).partition(_USER)[0]:
                raise self._cannot("show tool calls", "Use a model that was trained with tools")

    def _check_role(self, role: str) -> None:
        if self._shows_later_messages and role != "assistant":
            text = self._after_reply([(role, _NEXT)])
            if _NEXT not in text and json.dumps(_NEXT) not in text:
                raise self._cannot(f"show a {role} message after a reply", "Use env.dialogue=rebuilt, or another model")

    def _after_reply(self, messages: Messages) -> str:
        _, reply, text = self._render([*_CHAT[:2], *messages]).partition(_REPLY)
        if not reply:
            raise self._cannot("show earlier replies", "Use env.dialogue=rebuilt")
        return text

    def _sample(self, messages: Messages, tools: Tools = ()) -> str:
        """Renders a chat, or returns "" if the template refuses it, as some refuse any system message."""
        try:
            return self._render(messages, tools, ask_for_reply=False)
        except UserError:
            return ""

    def _render(self, messages: Sequence[Any], tools: Tools = (), ask_for_reply: bool = True) -> str:
        """A message is as in `Messages`, or else a dict."""
        chat = [x if isinstance(x, dict) else _as_dict(*x) for x in messages]
        try:
            return self._tokenizer.apply_chat_template(
                chat,
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=ask_for_reply,
                enable_thinking=self.thinking,
                chat_template=_with_fixed_date(self._tokenizer.get_chat_template(tools=list(tools) or None)),
            )
        except Exception as error:  # A template can raise anything.
            roles = ", ".join(message["role"] for message in chat)
            raise self._cannot(f"render the messages [{roles}] ({gist(error)})", "Fix it") from error

    def _cannot(self, what: str, fix: str) -> UserError:
        return UserError(f"The chat template in {self._folder} does not {what}. {fix}.")


def _as_dict(role: str, text: str, *calls: Any) -> dict[str, Any]:
    return {"role": role, "content": text} | ({"tool_calls": list(calls)} if calls else {})


@functools.cache
def _with_fixed_date(source: str) -> str:
    """transformers hands a template only plain data, so its clock is replaced in its source."""
    return _TODAY.sub(lambda call: json.dumps(DATE.strftime(call["format"])), source)
