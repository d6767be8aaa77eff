"""Reads chat messages and tools, in OpenAI's form or in the variants that data sets use, such as ShareGPT's.

An error's message starts with "It" or "Its", so the caller puts the row or the request before it.
"""

import dataclasses
from typing import Any

from pcsd_jax.envs.rows import decode_json
from pcsd_jax.errors import UserError

Fields = dict[str, Any]

MAX_CHARACTERS = 2_000_000  # A tokenizer needs hundreds of bytes of memory for each.
ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"developer": "system", "human": "user", "gpt": "assistant", "function_call": "assistant"},
    **{"observation": "tool", "function": "tool"},
}


@dataclasses.dataclass(slots=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str
    tool_calls: tuple[Fields, ...] = ()  # as chat templates take them, with the arguments decoded and no id
    reasoning: str = ""  # if the reply has it apart from its content
    # The keys that were not understood. Those of a content part or a call are named content.KEY or tool_calls.KEY.
    unread: Fields = dataclasses.field(default_factory=dict, compare=False)


def read_messages(value: Any, padded: bool = False) -> list[Message]:
    """Reads a list of messages, or such a list as JSON text.

    Arrow gives each object in a column the keys of all the others. `padded` says that nulls are only that padding.
    """
    return [_message(record, f"Its message {n}", padded) for n, record in enumerate(objects(value, "messages"), 1)]


def read_tools(row: Fields, padded: bool = False) -> list[Fields]:
    """Returns the JSON schemas under `tools`, and under OpenAI's older `functions`."""
    tools, functions = (objects(_nested(row.get(key) or [], key, padded), key) for key in ("tools", "functions"))
    return tools + [{"type": "function", "function": function} for function in functions]


def with_system(messages: list[Message], system: Any) -> list[Message]:
    """Puts a row's `system` column before its messages."""
    if not as_string(system or "", "Its system prompt").strip():
        return messages
    if messages[0].role != "system":
        return [Message("system", system), *messages]
    if messages[0].content.strip() != system.strip():
        raise UserError("It has the key system, and another system message too. Remove one of them.")
    return messages


def check_length(characters: int) -> None:
    """Call this before a chat's text is tokenised."""
    if characters > MAX_CHARACTERS:
        raise UserError(f"It has {characters:,} characters of text, over the limit of {MAX_CHARACTERS:,}. Shorten it.")


def _message(record: Fields, subject: str, padded: bool) -> Message:
    fields = filled(record)
    speaker, content = take(fields, "role", "from"), take(fields, "content", "value")
    if (role := ROLES.get(str(speaker).strip().lower())) is None:
        raise UserError(f"{subject} has the role {speaker!r:.40}. Use system, user, assistant or tool.")
    calls = take(fields, "tool_calls", "function_call") if fields else None
    if speaker == "function_call":  # ShareGPT writes the calls in the place of the content.
        calls, content = content, ""
    if role != "assistant":
        if calls:
            raise UserError(f"{subject} has tool_calls, but is not the assistant's. Correct its role.")
        if role == "tool":  # A result follows its call, so these keys say nothing new.
            fields = {key: value for key, value in fields.items() if key not in ("tool_call_id", "name")}
        return Message(role, _content(content, subject, fields), unread=fields)
    reasoning = as_string(take(fields, "reasoning_content", "reasoning", "thinking") or "", f"{subject}'s reasoning")
    calls = _decoded(calls or [], "tool calls")
    calls = objects([calls] if isinstance(calls, dict) else calls, "tool calls")
    text = "" if content is None else _content(content, subject, fields)
    return Message(role, text, tuple(_call(call, padded, fields) for call in calls), reasoning, fields)


def _content(content: Any, subject: str, unread: Fields) -> str:
    what = f"{subject}'s content"
    if not isinstance(content, list):
        return as_string(content, what)
    texts = []
    for part in content:
        fields = filled(part) if isinstance(part, dict) else {"text": part}
        if (kind := fields.pop("type", "text")) not in ("text", "input_text", "output_text"):
            raise UserError(f"{what} has a part of the type {kind!r:.40}. Only text is read, so remove it.")
        texts.append(as_string(take(fields, "text", "value", "content"), what))
        unread |= {f"content.{key}": value for key, value in fields.items()}
    return "".join(texts)


def _call(call: Fields, padded: bool, unread: Fields) -> Fields:
    fields = filled(call)
    if isinstance(fields.get("function"), dict):
        fields |= filled(fields.pop("function"))
    if not isinstance(name := fields.pop("name", None), str) or not name:
        raise UserError('It has a tool call that has no name. Write {"function": {"name": ..., "arguments": {...}}}.')
    arguments = _nested(take(fields, "arguments", "args", "parameters", "input") or {}, "call's arguments", padded)
    others = [key for key in keys_in_use(fields) if key not in ("id", "type", "index")]
    if others and not arguments:
        raise UserError(
            f"Its call of {name!r:.40} has no arguments, and the keys {others!r:.100} beside it are not understood. "
            "Give them as arguments."
        )
    unread |= {f"tool_calls.{key}": fields[key] for key in others}
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def take(fields: Fields, *names: str) -> Any:
    """Removes and returns the first of these keys that holds anything, or else the first that is there."""
    for name in names:
        if fields.get(name):
            return fields.pop(name)
    return next((fields.pop(name) for name in names if name in fields), None)


def filled(record: Fields) -> Fields:
    return {key: value for key, value in record.items() if value is not None}


def keys_in_use(fields: Fields) -> list[str]:
    return [key for key, value in fields.items() if value not in ("", [], {})]


def objects(value: Any, what: str) -> list[Fields]:
    value = _decoded(value, what)
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UserError(f"Its {what} are {value!r:.60}. Make them a list of objects.")
    return value


def as_string(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{what} is {value!r:.60}. Make it a string.")
    return value


def _nested(value: Any, what: str, padded: bool) -> Any:
    """JSON that is stored as text was not padded, so its nulls are meant."""
    return _without_nulls(value) if padded and not isinstance(value, str) else _decoded(value, what)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in filled(value).items()}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _decoded(value: Any, what: str) -> Any:
    """Data sets often store nested JSON as a string."""
    try:
        return decode_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UserError(f"Its {what} are not valid JSON ({error}). Fix them.") from error
