"""Turns one row of demonstrations into ids: a prompt and a response for each reply that is to be learnt."""

import itertools
import json
import re
from typing import Any

import numpy as np

from pcsd_jax.envs.messages import (
    Fields,
    Message,
    as_string,
    check_length,
    first,
    other_keys,
    read_messages,
    read_tools,
    with_system,
    without_nulls,
)
from pcsd_jax.episodes import Context
from pcsd_jax.errors import UserError
from pcsd_jax.learning.packing import Row
from pcsd_jax.model.chat import Chat

# Other trainers do not learn a reply if one of these keys is false or 0.
MARKS = ("loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale", "weight", "train", "trainable", "training")
# A label of 0 marks a reply to avoid, and a part of a reply cannot be left out, so these must not be switched off.
_ALWAYS_ON = ("label", *(f"content.{key}" for key in MARKS))
_CHAT = ("messages", "conversations", "conversation")
_ROW_KEYS = (*_CHAT, "prompt", "completion", "prefix", "system", "tools", "functions")
_EMPTY_REASONING = re.compile(r"\A\s*<think>\s*</think>\s*")


class RecordReader:
    """`padded` says that the rows come from Arrow, so that their nulls mean nothing."""

    def __init__(self, chat: Chat, padded: bool) -> None:
        self._chat, self._padded = chat, padded
        self._end_tokens = [chat.text(np.array([token]), controls=True) for token in chat.end_ids]
        self._end_of_turn = chat.text(np.array([chat.end_of_turn]), controls=True)

    def read(self, record: Fields) -> tuple[list[Row], list[str]]:
        """Returns the turns, and the keys that were not understood."""
        check_length(len(str(record)))
        record = without_nulls(record) if self._padded or _was_written_from_arrow(record) else record
        prefix, tools = Context(as_string(record.get("prefix") or "", "Its prefix")), read_tools(record)
        options, thinking = record.get("chat_template_kwargs"), self._chat.template.thinking
        if isinstance(options, dict) and options.get("enable_thinking") not in (None, thinking):
            raise UserError(f"Its chat_template_kwargs are {options!r:.60}, but dialogue.thinking is {thinking}.")
        match first(record, _CHAT), record.get("prompt"), record.get("completion"):
            case list() | str() as chat, _, None:
                given, messages = 0, read_messages(chat)
            case None, list() as prompt, list() as completion:
                given, messages = len(prompt), read_messages(prompt + completion)
            case None, str() as prompt, str() as completion if not record.get("system") and not tools:
                reply = Message("assistant", completion, unread=other_keys(record, _ROW_KEYS))
                rows = [self._plain_row(prefix, prompt, completion)] if _is_learnt(reply, "Its completion") else []
                return rows, _ignored(reply.unread)
            case _:
                raise UserError(
                    f"It has the keys {list(record)!r:.100}. Give it either a list of messages, or a prompt and a "
                    "completion that are both lists of messages or, without tools and a system prompt, both strings."
                )

        replies = {number: message for number, message in enumerate(messages, 1) if message.role == "assistant"}
        if max(replies, default=0) <= given:
            raise UserError("It has no assistant message to learn. Add one, or remove the row.")
        for reply in replies.values():
            if reply.reasoning and not self._chat.template.shows_reasoning:
                reply.unread["reasoning"], reply.reasoning = reply.reasoning, ""
        learnt = [_is_learnt(reply, f"Its message {number}") and number > given for number, reply in replies.items()]
        turns = self._turns(prefix, with_system(messages, record.get("system")), tools)
        unread = other_keys(record, _ROW_KEYS)
        rows = list(itertools.compress(turns, learnt)) if _marks_allow(unread, "It") else []
        return rows, _ignored(unread) + [key for message in messages for key in _ignored(message.unread)]

    def _plain_row(self, prefix: Context, prompt: str, completion: str) -> Row:
        chat = self._chat
        prompt_ids = np.concatenate(chat.in_context(chat.verbatim(prompt), prefix))
        if not len(prompt_ids):
            raise UserError("Its prompt is empty. Give it at least one token.")
        is_ended = completion.rstrip().endswith(tuple(self._end_tokens))
        response_ids = chat.verbatim(completion.rstrip() if is_ended else completion)
        if not len(response_ids) or response_ids[-1] not in chat.end_ids:
            response_ids = np.append(response_ids, np.int32(chat.end_of_turn))
        return Row(prompt_ids, response_ids)

    def _turns(self, prefix: Context, messages: list[Message], tools: list[Fields]) -> list[Row]:
        parts = list[np.ndarray]()  # what stands before each reply, and then the reply
        before: list[tuple[str, str]] = []  # the messages since the last reply
        for message in messages:
            if message.role != "assistant":
                before.append((message.role, message.content))
                continue
            if parts:
                asking = self._chat.follow_up(parts[-1], before)
            elif before:
                asking = np.concatenate(self._chat.in_context(self._chat.opening(before, tools), prefix))
            else:
                raise UserError("It starts with a reply. Put a system or user message before that.")
            parts += self._chat.written_reply(asking, self._reply(message))
            before = []
        # The rows are views of one array, so a chat's memory grows only with its length.
        ids, ends = np.concatenate(parts), np.cumsum([len(part) for part in parts])
        return [Row(ids[:start], ids[start:end]) for start, end in ends.reshape(-1, 2)]

    def _reply(self, message: Message) -> str:
        """Returns the reply as the template writes a chat's last one, with its think tags and no end token."""
        chat, content = self._chat, message.content
        for token in self._end_tokens:  # Some datasets spell one out.
            if content.rstrip().endswith(token) and chat.as_text(token) != token:
                content = content.rstrip().removesuffix(token)
        content = chat.as_text(content)
        fields: dict[str, Any] = {"role": "assistant", "content": content}
        if message.tool_calls:
            fields["tool_calls"] = json.loads(chat.as_text(json.dumps(message.tool_calls, ensure_ascii=False)))
        if message.reasoning:
            fields["reasoning_content"] = chat.as_text(message.reasoning)
        text = chat.template.reply(fields, self._end_of_turn)

        reasoning, closing_tag, _ = content.rpartition("</think>")
        if closing_tag not in text:  # Some templates hide even the last reply's reasoning.
            text = reasoning + closing_tag + text
        return self._following_the_prompts_think_tags(text)

    def _following_the_prompts_think_tags(self, text: str) -> str:
        """A prompt may end with <think>, or with a whole empty block, which not every template writes in a reply."""
        tags = self._chat.template.think_tags
        if text.startswith(tags):
            return text
        if self._chat.opens_think:
            began_in_prompt = "</think>" in text and not text.lstrip().startswith("<think>")
            return tags + text if began_in_prompt else text
        text = _EMPTY_REASONING.sub("", text)
        if text.lstrip().startswith("<think>"):
            raise UserError(
                "A reply in it has reasoning, but this model's prompts already end with an empty <think> block. "
                "Set dialogue.thinking=True, or remove the reasoning."
            )
        return tags + text


def _was_written_from_arrow(record: Fields) -> bool:
    """Such a JSON file keeps the table's padding, which gives even the user's messages a null for tool_calls."""
    messages = [x for value in record.values() if isinstance(value, list) for x in value if isinstance(x, dict)]
    return any(x.get("role") == "user" and x.get("tool_calls", ()) is None for x in messages)


def _is_learnt(reply: Message, subject: str) -> bool:
    if not _marks_allow(reply.unread, subject):
        return False
    # The text of an empty reply may be under a key that is not understood.
    keys = [key for key in _ignored(reply.unread) if key not in ("id", "name")]
    if keys and not (reply.content.strip() or reply.tool_calls or reply.reasoning):
        raise UserError(f"{subject} is empty, and the keys {keys!r:.100} are not understood. Rename or remove them.")
    return True


def _marks_allow(fields: Fields, subject: str) -> bool:
    for key, value in fields.items():
        is_switched_off = key in _ALWAYS_ON and isinstance(value, int | float) and value != 1
        is_measured_loss = key == "loss" and isinstance(value, int | float)  # Data sets note one, to filter by.
        if is_switched_off or (key in MARKS and value not in (0, 1) and not is_measured_loss):
            raise UserError(
                f"{subject} has {key}={value!r:.40}, but a reply is imitated whole or not at all. Remove that key, "
                "and give each reply that is not to be learnt a loss of 0."
            )
    return all(fields.get(key, 1) for key in MARKS)


def _ignored(unread: Fields) -> list[str]:
    return [key for key, value in unread.items() if not (key in MARKS + _ALWAYS_ON and value in (0, 1))]
