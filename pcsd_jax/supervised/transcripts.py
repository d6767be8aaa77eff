"""Turns a chat, written as TRL takes it, into the ids that RL's chat dialogue would have for it."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pcsd_jax.episodes import Context
from pcsd_jax.errors import UserError
from pcsd_jax.learning.packing import Row
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.chat_template import Messages

ROLES = ("system", "user", "assistant", "tool")
# These change what other trainers learn, so they must not be dropped unnoticed. Each has the fix to suggest.
UNSUPPORTED_LINE_KEYS = {
    "chat_template_kwargs": "Remove it.",
    "system": "Make it the first message, with the role system.",
    "functions": "Give them as tools.",
}
UNSUPPORTED_MESSAGE_KEYS = {
    "reasoning_content": "Put it into the content.",
    "reasoning": "Put it into the content.",
    "thinking": "Put it into the content.",
    "function_call": "Give it in tool_calls.",
}
# Other trainers learn a line or message only if these are 1 or true. Here all are learnt.
SELECTING_KEYS = ("label", "weight", "train", "training")
_EMPTY_REASONING = re.compile(r"\s*<think>\s*</think>\s*")


class Message(NamedTuple):
    role: str
    content: str
    tool_calls: list[dict[str, Any]]


class Transcriber:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        # Most of a file's lines have the same system prompt, tools and prefixes.
        self._frame = functools.lru_cache(256)(lambda system, tools: chat.frame(system, json.loads(tools)))
        self._check_role = functools.cache(chat.template.check_role)

    def rows(self, record: Any) -> list[Row]:
        """One row for each reply that is to be learnt. `record` is the JSON value of one line."""
        if not isinstance(record, dict):
            raise UserError("It holds no JSON object. Write one {...} on each line.")
        _check_keys(record, "It", UNSUPPORTED_LINE_KEYS)
        prefix = Context(_text(record.get("prefix") or "", "prefix"))
        tools = _objects(_decoded(record.get("tools") or [], "tools"), "tools")
        match record.get("messages"), record.get("prompt"), record.get("completion"):
            case list(messages), _, None:  # Some datasets repeat the first message as `prompt`.
                return self._chat_rows(prefix, _messages(messages), tools, first_learnt=0)
            case None, list(prompt), list(completion):
                return self._chat_rows(prefix, _messages(prompt + completion), tools, first_learnt=len(prompt))
            case None, str(prompt), str(completion) if not tools:
                return [self._plain_row(prefix, prompt, completion)]
        raise UserError(
            f"It has the keys {list(record)!r:.100}. Give it either a list of messages, or a prompt and a completion "
            "that are both lists of messages or, without tools, both strings."
        )

    def _plain_row(self, prefix: Context, prompt: str, completion: str) -> Row:
        chat = self._chat
        prompt_ids, response_ids = (
            np.concatenate(chat.in_context(chat.verbatim(prompt), prefix)),
            chat.verbatim(completion),
        )
        if not len(prompt_ids):
            raise UserError("Its prompt is empty. Give it at least one token.")
        if not len(response_ids) or response_ids[-1] not in chat.end_ids:
            response_ids = np.append(response_ids, np.int32(chat.end_of_turn))
        return Row(prompt_ids, response_ids)

    def _chat_rows(self, prefix: Context, messages: Sequence[Message], tools: list, first_learnt: int) -> list[Row]:
        """The replies from message number `first_learnt` on are learnt."""
        parts, learnt = list[np.ndarray](), []  # the chat's ids in parts, and which of the parts are learnt
        before: list[tuple[str, str]] = []  # the messages since the last reply
        for number, message in enumerate(messages):
            if message.role != "assistant":
                before.append((message.role, message.content))
                continue
            if parts:
                parts.append(self._follow_up(parts[-1], before))
            else:
                parts += self._chat.in_context(self._opening(before, tools), prefix)
            if number >= first_learnt:
                learnt.append(len(parts))
            parts.append(self._reply(message))
            before = []
        if not learnt:
            raise UserError("It has no assistant message to learn. Add one, or remove the line.")
        # The rows are views of one array, so a chat's memory grows only with its length.
        ids, ends = np.concatenate(parts), np.cumsum([len(part) for part in parts])
        return [Row(ids[: ends[part - 1]], ids[ends[part - 1] : ends[part]]) for part in learnt]

    def _opening(self, messages: Messages, tools: list) -> np.ndarray:
        system = messages[0][1] if messages and messages[0][0] == "system" else ""
        frame = self._frame(system, json.dumps(tools))  # It raises if the template would leave either out.
        if [role for role, _ in messages] == (["system", "user"] if system else ["user"]):
            return self._chat.opening(frame, messages[-1][1])
        if not messages:
            raise UserError("It starts with a reply. Put a system or user message before that.")
        for role, _ in messages[1:]:
            self._check_role(role)
        return self._chat.opening_of(messages, tools)

    def _follow_up(self, reply_ids: np.ndarray, messages: Messages) -> np.ndarray:
        for role, _ in messages:
            self._check_role(role)
        return self._chat.follow_up_of(reply_ids, messages)

    def _reply(self, message: Message) -> np.ndarray:
        text = self._after_the_prompts_think_tags(message.content)
        end_token = self._chat.text(np.array([self._chat.end_of_turn]), controls=True)
        if text.rstrip().endswith(end_token):  # Some datasets spell it out, and `reply_ids` adds it.
            text = text.rstrip().removesuffix(end_token)
        if message.tool_calls:
            text = self._chat.template.reply_with_calls(text, message.tool_calls)
        return self._chat.reply_ids(text)

    def _after_the_prompts_think_tags(self, reply: str) -> str:
        """A template may end the prompt with <think>, or with a whole empty block. A reply must not repeat that."""
        if not self._chat.think_in_prompt or not reply.lstrip().startswith("<think>"):
            return reply
        if self._chat.opens_think:
            return reply.lstrip().removeprefix("<think>").lstrip("\n")
        if empty := _EMPTY_REASONING.match(reply):
            return reply[empty.end() :]
        raise UserError(
            "A reply in it reasons in <think> tags, but this model's prompts already end with an empty <think> block, "
            "as they do in RL. Remove the reasoning or its tags."
        )


def _messages(records: list) -> list[Message]:
    messages = []
    for number, record in enumerate(_objects(records, "messages"), 1):
        role, content = record.get("role"), record.get("content")
        if role not in ROLES:
            raise UserError(f"Its message {number} has the role {role!r:.40}. Use one of: {', '.join(ROLES)}.")
        if role == "assistant":
            _check_keys(record, f"Its message {number}", UNSUPPORTED_MESSAGE_KEYS)
        calls = [_tool_call(call) for call in _objects(record.get("tool_calls") or [], "tool_calls")]
        if calls and role != "assistant":
            raise UserError(f"Its message {number} has tool_calls, but is not the assistant's. Correct its role.")
        content = "" if calls and content is None else _text(content, f"message {number}'s content")
        messages.append(Message(role, content, calls))
    return messages


def _check_keys(record: Mapping[str, Any], subject: str, unsupported: Mapping[str, str]) -> None:
    for key, fix in unsupported.items():
        if record.get(key):
            raise UserError(f"{subject} has the key {key}, which is not supported. {fix}")
    for key in SELECTING_KEYS:
        if isinstance(record.get(key), int | float) and record[key] != 1:
            raise UserError(
                f"{subject} has {key}={json.dumps(record[key])}, but every reply is learnt alike. Remove the line, "
                "move the reply into a prompt before a completion, or remove the key."
            )


def _tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError('A tool call in it has no name. Write {"function": {"name": ..., "arguments": {...}}}.')
    arguments = _decoded(function.get("arguments") or {}, "tool call's arguments")
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _decoded(value: Any, what: str) -> Any:
    """Datasets often store nested JSON as a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UserError(f"Its {what} are not valid JSON ({error}). Mend them.") from error


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UserError(f"Its {what} are {value!r:.60}. Make them a list of objects.")
    return value


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"Its {what} is {value!r:.60}. Make it a string.")
    return value
