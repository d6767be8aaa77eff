"""Turns one row of demonstrations into ids: a prompt and a response for each reply that is to be learnt."""

import json
import re
from typing import Any

import numpy as np

from pcsd_jax.envs.messages import (
    Fields,
    Message,
    as_string,
    check_length,
    filled,
    keys_in_use,
    objects,
    read_messages,
    read_tools,
    take,
    with_system,
)
from pcsd_jax.episodes import Context
from pcsd_jax.errors import UserError
from pcsd_jax.learning.packing import Row
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.chat_template import ChatTemplate

# Other trainers do not learn a reply if one of these keys is false or 0.
MARKS = ("loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale", "weight", "train", "trainable", "training")
_MARK_WORDS = {"true": 1, "yes": 1, "1": 1, "1.0": 1, "false": 0, "no": 0, "0": 0, "0.0": 0}
_EMPTY_REASONING = re.compile(r"\A\s*<think>\s*</think>\s*")


class RecordReader:
    """`read_messages` explains `padded`."""

    def __init__(self, chat: Chat, padded: bool) -> None:
        self._chat, self._padded = chat, padded
        self._end_tokens = [chat.text(np.array([token]), controls=True) for token in chat.end_ids]
        self._end_of_turn = chat.text(np.array([chat.end_of_turn]), controls=True)

    def read(self, record: Fields) -> tuple[list[Row], list[str]]:
        """Returns the turns, and the keys that were not understood."""
        check_length(len(str(record)))
        fields = filled(record)  # Each key that is understood is removed from this copy.
        prefix = Context(as_string(fields.pop("prefix", "") or "", "Its prefix"))
        _check_thinking(fields, self._chat.template)
        _check_label(fields, "It")
        keys = ("messages",) if "completion" in fields else ("messages", "conversations", "conversation")
        match take(fields, *keys), take(fields, "prompt"), take(fields, "completion"):
            case list() | str() as messages, prompt, None:
                rows = self._read_chat(fields, prefix, [], objects(messages, "messages"))
                fields["prompt"] = prompt or ""
            case None, list() as prompt, list() as completion:
                rows = self._read_chat(fields, prefix, objects(prompt, "messages"), objects(completion, "messages"))
            case None, str() as prompt, str() as completion if not fields.get("system") and not read_tools(fields):
                (is_learnt,) = _row_marks(fields, ["assistant"])
                if is_learnt and not completion.strip():
                    _check_nothing_is_left(fields, "Its completion is empty")
                rows = [self._plain_row(prefix, prompt, completion)] if is_learnt else []
            case _:
                raise UserError(
                    f"It has the keys {list(record)!r:.100}. Give it either a list of messages, or a prompt and a "
                    "completion that are both lists of messages or, without tools and a system prompt, both strings."
                )
        return rows, keys_in_use(fields)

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

    def _read_chat(self, fields: Fields, prefix: Context, prompt: list[Fields], completion: list[Fields]) -> list[Row]:
        """Adds the messages' unread keys to `fields`."""
        records = prompt + completion
        # A JSON file that was written from an Arrow table keeps the table's padding.
        padded = self._padded or any(x.get("role") == "user" and x.get("tool_calls", ()) is None for x in records)
        messages = read_messages(records, padded)
        if not any(message.role == "assistant" for message in messages[len(prompt) :]):
            raise UserError("It has no assistant message to learn. Add one, or remove the row.")
        tools = read_tools({key: fields.pop(key, None) for key in ("tools", "functions")}, padded)
        marks, system = _row_marks(fields, [message.role for message in messages]), fields.pop("system", "")
        learnt = []  # for each reply
        for index, (message, source) in enumerate(zip(messages, records, strict=True)):
            is_learnt = _is_learnt_reply(message, source, f"Its message {index + 1}", self._chat.template)
            if message.role == "assistant":
                learnt.append(is_learnt and marks[index] and index >= len(prompt))
            fields |= {key: message.unread[key] for key in keys_in_use(message.unread)}
        rows = self._turns(prefix, with_system(messages, system), tools)
        return [row for row, is_learnt in zip(rows, learnt, strict=True) if is_learnt]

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


def _is_learnt_reply(message: Message, source: Fields, subject: str, template: ChatTemplate) -> bool:
    """Removes the marks from `message.unread`, and refuses a reply that would be learnt wrongly."""
    fields = message.unread
    marks = {key: fields.pop(key) for key in MARKS if key in fields}
    if message.role != "assistant":
        fields |= {key: mark for key, mark in marks.items() if mark}  # Only replies are learnt, whatever these say.
        return False
    _check_label(fields, subject)
    if not all(_mark(key, fields.pop(f"content.{key}", 1), subject) for key in MARKS):
        raise UserError(f"{subject} has a part that is marked as not to be learnt. Mark whole replies only.")
    if message.reasoning and not template.shows_reasoning:
        fields["reasoning"], message.reasoning = message.reasoning, ""
    is_learnt = all(_mark(key, mark, subject) for key, mark in marks.items())
    if is_learnt and not (message.content.strip() or message.tool_calls or message.reasoning):
        _check_nothing_is_left(fields, f"{subject} is empty")
        if source.get("content") is None and source.get("value") is None:
            raise UserError(f"{subject}'s content is None. Make it a string.")
    return is_learnt


def _row_marks(fields: Fields, roles: list[str]) -> list[bool]:
    """Says which messages the row's own marks allow. A mark is one value, or one for each message or each reply."""
    learnt = [True] * len(roles)
    replies = [number for number, role in enumerate(roles) if role == "assistant"]
    for key in MARKS:
        value = fields.get(key)
        is_measured_loss = key == "loss" and isinstance(value, int | float) and value not in (0, 1)
        is_word = isinstance(value, str) and value.strip().lower() not in _MARK_WORDS
        if value is None or is_measured_loss or is_word or isinstance(value, dict):
            continue
        del fields[key]
        values = value if isinstance(value, list) else [value] * len(replies)
        if len(values) == len(roles):
            values = [values[number] for number in replies]
        if len(values) != len(replies):
            raise UserError(f"Its {key} has {len(values)} entries. Give one for each message or for each reply.")
        for number, mark in zip(replies, values, strict=True):
            learnt[number] &= _mark(key, mark, "It")
    return learnt


def _mark(key: str, value: Any, subject: str) -> bool:
    number = _MARK_WORDS.get(value.strip().lower()) if isinstance(value, str) else value
    if number not in (0, 1):
        raise UserError(f"{subject} has {key}={value!r:.40}, but a reply is learnt whole or not at all. Use 1 or 0.")
    return bool(number)


def _check_label(fields: Fields, subject: str) -> None:
    """In preference data, a false label marks a reply that the model should avoid."""
    if isinstance(fields.get("label"), int | float) and (label := fields.pop("label")) != 1:
        raise UserError(f"{subject} has label={json.dumps(label)}, but it would be imitated. Remove it, or the label.")


def _check_thinking(fields: Fields, template: ChatTemplate) -> None:
    if isinstance(fields.get("chat_template_kwargs"), dict):
        options = filled(fields.pop("chat_template_kwargs"))
        if (wanted := options.pop("enable_thinking", template.thinking)) != template.thinking:
            raise UserError(
                f"Its chat_template_kwargs have enable_thinking={wanted!r:.20}, but dialogue.thinking is "
                f"{template.thinking}. Make them agree."
            )
        fields |= {f"chat_template_kwargs.{key}": value for key, value in options.items()}


def _check_nothing_is_left(fields: Fields, problem: str) -> None:
    """If a reply is empty, its text may be under a key that is not understood."""
    if keys := [key for key in keys_in_use(fields) if key not in ("id", "name")]:
        raise UserError(f"{problem}, and the keys {keys!r:.100} beside it are not understood. Rename or remove them.")
