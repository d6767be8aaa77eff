"""Reads chat messages and tools, in OpenAI's form or in the variants that data sets use, such as ShareGPT's.

An error's message starts with "It" or "Its", so the caller puts the row or the request before it.
"""

import dataclasses
from collections.abc import Collection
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
_ROLE, _CONTENT, _CALLS = ("role", "from"), ("content", "value"), ("tool_calls", "function_call")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_ARGUMENTS = ("arguments", "args", "parameters", "input")


@dataclasses.dataclass(slots=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str
    tool_calls: tuple[Fields, ...] = ()  # as chat templates take them, with the arguments decoded and no id
    reasoning: str = ""  # if the reply has it apart from its content
    # The keys that were not understood. Those of a content part or a call are named content.KEY or tool_calls.KEY.
    unread: Fields = dataclasses.field(default_factory=dict, compare=False)


def read_messages(value: Any) -> list[Message]:
    """Reads a list of messages, or such a list as JSON text."""
    return [_message(record, f"Its message {n}") for n, record in enumerate(_objects(value, "messages"), 1)]


def read_tools(row: Fields) -> list[Fields]:
    """Returns the JSON schemas under `tools`, and under OpenAI's older `functions`."""
    tools, functions = (_objects(row.get(key) or [], key) for key in ("tools", "functions"))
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


def _message(record: Fields, subject: str) -> Message:
    speaker, content, calls = first(record, _ROLE), first(record, _CONTENT), first(record, _CALLS)
    if (role := ROLES.get(str(speaker).strip().lower())) is None:
        raise UserError(f"{subject} has the role {speaker!r:.40}. Use system, user, assistant or tool.")
    if speaker == "function_call":  # ShareGPT writes the calls in the place of the content.
        calls, content = content, ""
    if role != "assistant":
        if calls:
            raise UserError(f"{subject} has tool_calls, but is not the assistant's. Correct its role.")
        # A tool's result follows its call, so its id and name say nothing new.
        unread = other_keys(record, _ROLE + _CONTENT + (("tool_call_id", "name") if role == "tool" else ()))
        return Message(role, _content(content, subject, unread), unread=unread)
    unread = other_keys(record, _ROLE + _CONTENT + _CALLS + _REASONING)
    reasoning = as_string(first(record, _REASONING) or "", f"{subject}'s reasoning")
    calls = _decoded(calls or [], "tool calls")
    calls = _objects([calls] if isinstance(calls, dict) else calls, "tool calls")
    text = "" if content is None and (calls or reasoning) else _content(content, subject, unread)
    return Message(role, text, tuple(_call(call, unread) for call in calls), reasoning, unread)


def _content(content: Any, subject: str, unread: Fields) -> str:
    what, texts = f"{subject}'s content", []
    for part in content if isinstance(content, list) else [as_string(content, what)]:
        if isinstance(part, dict):
            if part.get("type") not in (None, "text", "input_text", "output_text"):
                raise UserError(f"{what} has a part of the type {part['type']!r:.40}. Only text is read, so remove it.")
            unread |= {f"content.{key}": x for key, x in other_keys(part, ("type", "text", *_CONTENT)).items()}
        texts.append(as_string(first(part, ("text", *_CONTENT)) if isinstance(part, dict) else part, what))
    return "".join(texts)


def _call(call: Fields, unread: Fields) -> Fields:
    fields = call | call["function"] if isinstance(call.get("function"), dict) else call
    name, arguments = fields.get("name"), _decoded(first(fields, _ARGUMENTS) or {}, "call's arguments")
    others = other_keys(fields, ("id", "type", "index", "function", "name", *_ARGUMENTS))
    if not name or not isinstance(name, str) or (others and not arguments):  # Another key may hold the arguments.
        raise UserError(f'It has the tool call {call!r:.100}. Write {{"name": ..., "arguments": {{...}}}}.')
    unread |= {f"tool_calls.{key}": value for key, value in others.items()}
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def first(fields: Fields, names: Collection[str]) -> Any:
    """Returns the value of the first of these keys that holds anything, or else of the first that is not null."""
    values = [fields[name] for name in names if fields.get(name) is not None]
    return max(values, key=bool, default=None)


def other_keys(fields: Fields, known: Collection[str]) -> Fields:
    return {key: value for key, value in fields.items() if key not in known and value not in (None, "", [], {})}


def as_string(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{what} is {value!r:.60}. Make it a string.")
    return value


def without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others. This removes that padding."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _objects(value: Any, what: str) -> list[Fields]:
    value = _decoded(value, what)
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UserError(f"Its {what} are {value!r:.60}. Make them a list of objects.")
    return value


def _decoded(value: Any, what: str) -> Any:
    """Data sets often store nested JSON as a string."""
    try:
        return decode_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UserError(f"Its {what} are not valid JSON ({error}). Fix them.") from error
