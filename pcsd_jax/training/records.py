"""Reads one row of a file of demonstrations, and decides which of its replies are learnt."""

import dataclasses
import json
from typing import Any

from pcsd_jax.envs.messages import (
    Fields,
    Message,
    as_string,
    filled,
    keys_in_use,
    objects,
    read_messages,
    read_tools,
    take,
    with_system,
)
from pcsd_jax.errors import UserError
from pcsd_jax.model.chat_template import ChatTemplate

# Other trainers do not learn a reply if one of these keys is false or 0.
MARKS = ("loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale", "weight", "train", "trainable", "training")
_MARK_WORDS = {"true": 1, "yes": 1, "1": 1, "1.0": 1, "false": 0, "no": 0, "0": 0, "0.0": 0}


@dataclasses.dataclass(frozen=True)
class Conversation:
    prefix: str
    messages: list[Message]
    learnt: list[bool]  # for each message
    tools: list[Fields]


@dataclasses.dataclass(frozen=True)
class Completion:
    """A prompt and what follows it, to which no chat template is applied."""

    prefix: str
    prompt: str
    completion: str
    learnt: bool


def read_record(record: Fields, template: ChatTemplate, padded: bool) -> tuple[Conversation | Completion, list[str]]:
    """Returns the demonstration, and the keys that were not understood. `read_messages` explains `padded`."""
    fields = filled(record)  # Each key that is understood is removed from this copy.
    prefix = as_string(fields.pop("prefix", "") or "", "Its prefix")
    _check_thinking(fields, template)
    _check_label(fields, "It")
    keys = ("messages",) if "completion" in fields else ("messages", "conversations", "conversation")
    match take(fields, *keys), fields.get("prompt"), fields.get("completion"):
        case list() | str() as chat, _, None:
            prompt, completion = [], objects(chat, "messages")
        case None, list(), list():
            prompt, completion = (
                objects(fields.pop("prompt"), "messages"),
                objects(fields.pop("completion"), "messages"),
            )
        case None, str(), str() if not fields.get("system") and not read_tools(fields):
            (is_learnt,) = _row_marks(fields, ["assistant"])
            plain = Completion(prefix, fields.pop("prompt"), fields.pop("completion"), is_learnt)
            if is_learnt and not plain.completion.strip():
                _check_nothing_is_left(fields, "Its completion is empty")
            return plain, keys_in_use(fields)
        case _:
            raise UserError(
                f"It has the keys {list(record)!r:.100}. Give it either a list of messages, or a prompt and a "
                "completion that are both lists of messages or, without tools and a system prompt, both strings."
            )

    records = prompt + completion
    # A JSON file that was written from an Arrow table keeps the table's padding.
    padded = padded or any(x.get("role") == "user" and x.get("tool_calls", ()) is None for x in records)
    messages, tools = read_messages(records, padded), read_tools(fields, padded)
    if not any(message.role == "assistant" for message in messages[len(prompt) :]):
        raise UserError("It has no assistant message to learn. Add one, or remove the row.")
    learnt = _row_marks(fields, [message.role for message in messages])
    for index, (message, source) in enumerate(zip(messages, records, strict=True)):
        learnt[index] &= _is_learnt_reply(message, source, f"Its message {index + 1}", template) and index >= len(
            prompt
        )
    messages = with_system(messages, fields.pop("system", ""))
    learnt = [False] * (len(messages) - len(learnt)) + learnt
    ignored = [key for key in keys_in_use(fields) if key not in ("tools", "functions")]
    ignored += [key for message in messages for key in keys_in_use(message.unread)]
    return Conversation(prefix, messages, learnt, tools), ignored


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
