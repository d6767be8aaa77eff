"""Reads one row of a file of demonstrations, in any of the common forms.

Each function takes the keys that it understands out of a copy of its object. What remains is reported as ignored.
"""

import dataclasses
import json
from typing import Any

from pcsd_jax.errors import UserError
from pcsd_jax.model.chat_template import ChatTemplate

ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool", "function": "tool"},
}
# With any of these false or 0, other trainers do not learn a reply.
MARKS = ("loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale", "weight", "train", "trainable", "training")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MARK_WORDS = {"true": 1, "yes": 1, "1": 1, "1.0": 1, "false": 0, "no": 0, "0": 0, "0.0": 0}

Fields = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Message:
    role: str
    content: str
    tool_calls: tuple[Fields, ...] = ()
    reasoning: str = ""  # if it is given apart from the content
    learnt: bool = False


@dataclasses.dataclass(frozen=True)
class Conversation:
    prefix: str
    messages: list[Message]
    tools: list[Fields]


@dataclasses.dataclass(frozen=True)
class Completion:
    """A prompt and what follows it, to which no chat template is applied."""

    prefix: str
    prompt: str
    completion: str
    learnt: bool


class RecordReader:
    def __init__(self, template: ChatTemplate, from_arrow: bool) -> None:
        self._template, self._from_arrow = template, from_arrow
        self._padded = from_arrow  # whether the row's nulls only stand for missing keys
        self.ignored: dict[str, str] = {}  # the last row's keys that were not understood, and what held each

    def read(self, record: Fields) -> Conversation | Completion:
        fields, self.ignored = _filled(record), {}
        prefix = _text(fields.pop("prefix", "") or "", "prefix")
        self._check_template_options(fields)
        _check_label(fields, "It")
        result: Conversation | Completion
        keys = ("messages",) if "completion" in fields else ("messages", "conversations", "conversation")
        match _take(fields, *keys), fields.get("prompt"), fields.get("completion"):
            case list() | str() as messages, _, None:
                result = self._conversation(fields, prefix, [], _decoded(messages, "messages"))
            case None, list(), list():
                result = self._conversation(fields, prefix, fields.pop("prompt"), fields.pop("completion"))
            case None, str(), str() if not _decoded(fields.pop("tools", None) or [], "tools"):
                (learnt,) = _row_marks(fields, ["assistant"])
                result = Completion(prefix, fields.pop("prompt"), fields.pop("completion"), learnt)
                if fields.get("system"):
                    raise UserError("It has a system prompt, but its prompt is a string. Make that a list of messages.")
                if learnt and not result.completion.strip():
                    _check_nothing_is_left(fields, "Its completion is empty", "Put the reply into the completion.")
            case _:
                raise UserError(
                    f"It has the keys {list(record)!r:.100}. Give it either a list of messages, or a prompt and a "
                    "completion that are both lists of messages or, without tools, both strings."
                )
        self._ignore(fields, "a row")
        return result

    def _conversation(self, fields: Fields, prefix: str, prompt: Any, completion: Any) -> Conversation:
        records = _objects(prompt, "messages") + _objects(completion, "messages")
        # Arrow gives each object in a column the keys of all the others, and a JSON file written from it keeps them.
        self._padded = self._from_arrow or any(
            record.get("role") == "user" and record.get("tool_calls", ()) is None for record in records
        )
        messages = [self._message(record, number) for number, record in enumerate(records, 1)]
        if not any(message.role == "assistant" for message in messages[len(prompt) :]):
            raise UserError("It has no assistant message to learn. Add one, or remove the row.")
        marks = _row_marks(fields, [message.role for message in messages])
        messages = [
            dataclasses.replace(message, learnt=message.learnt and mark and number >= len(prompt))
            for number, (message, mark) in enumerate(zip(messages, marks, strict=True))
        ]
        if system := _text(fields.pop("system", "") or "", "system prompt"):
            if messages[0].role != "system":
                messages.insert(0, Message("system", system))
            elif messages[0].content != system:
                raise UserError("It has the key system, and another system message too. Remove one of them.")
        tools = self._nested(fields.pop("tools", None) or [], "tools")
        functions = self._nested(fields.pop("functions", None) or [], "functions")
        functions = [{"type": "function", "function": function} for function in _objects(functions, "functions")]
        return Conversation(prefix, messages, _objects(tools, "tools") + functions)

    def _message(self, record: Fields, number: int) -> Message:
        fields, subject = _filled(record), f"Its message {number}"
        speaker, content = _take(fields, "role", "from"), _take(fields, "content", "value")
        speaker = speaker.strip().lower() if isinstance(speaker, str) else speaker
        if not isinstance(speaker, str) or speaker not in ROLES:
            raise UserError(f"{subject} has the role {speaker!r:.40}. Use system, user, assistant or tool.")
        role, calls = ROLES[speaker], self._calls(fields)
        if speaker == "function_call":  # ShareGPT's content is then one call, or a list of them.
            called = _decoded(content, "tool calls")
            calls, content = calls + self._calls({"tool_calls": called if isinstance(called, list) else [called]}), ""
        if role != "assistant":
            if calls:
                raise UserError(f"{subject} has tool_calls, but is not the assistant's. Correct its role.")
            # Only replies are learnt, and a tool's result follows its call, so these keys say nothing new.
            needless = [key for key in MARKS if not fields.get(key)] + ["tool_call_id", "name"] * (role == "tool")
            self._ignore({key: x for key, x in fields.items() if key not in needless}, f"a {role} message")
            return Message(role, self._content(content, number))

        _check_label(fields, subject)
        marks = [_is_learnt(key, fields.pop(key), subject) for key in MARKS if key in fields]
        reasoning = ""
        if fields.keys() & set(REASONING_KEYS) and self._template.shows_reasoning:
            reasoning = _text(_take(fields, *REASONING_KEYS) or "", "reasoning")
        text = "" if content is None else self._content(content, number)
        if all(marks) and not (text.strip() or calls or reasoning):
            _check_nothing_is_left(fields, f"{subject} is empty", "Put the reply into its content or its tool_calls.")
            if content is None:
                raise UserError(f"{subject}'s content is None. Make it a string.")
        self._ignore(fields, "a reply")
        return Message(role, text, tuple(calls), reasoning, all(marks))

    def _content(self, content: Any, number: int) -> str:
        what = f"message {number}'s content"
        if not isinstance(content, list):
            return _text(content, what)
        texts = []
        for part in content:
            fields = _filled(part) if isinstance(part, dict) else {"text": part}
            if (kind := fields.pop("type", "text")) not in ("text", "input_text", "output_text"):
                raise UserError(f"Its {what} has a part of the type {kind!r:.40}. Only text is read, so remove it.")
            if not all(_is_learnt(key, fields.pop(key), f"Its {what}") for key in MARKS if key in fields):
                raise UserError(f"A part of its {what} is marked as not to be learnt. Mark whole replies only.")
            texts.append(_text(fields.pop("text", None), what))
            self._ignore(fields, "a part of a message")
        return "".join(texts)

    def _calls(self, fields: Fields) -> list[Fields]:
        calls = _decoded(fields.pop("tool_calls", None) or [], "tool_calls")
        single = _decoded(fields.pop("function_call", None) or None, "tool calls")  # OpenAI's older form
        return [self._call(call) for call in _objects(calls or ([single] if single else []), "tool_calls")]

    def _call(self, call: Fields) -> Fields:
        fields = _filled(call)
        if isinstance(fields.get("function"), dict):
            fields |= _filled(fields.pop("function"))
        if not isinstance(name := fields.pop("name", None), str) or not name:
            raise UserError('A tool call in it has no name. Write {"function": {"name": ..., "arguments": {...}}}.')
        arguments = self._nested(_take(fields, "arguments", "args", "parameters", "input") or {}, "call's arguments")
        fields = {key: value for key, value in fields.items() if key not in ("id", "type", "index")}
        if not arguments:
            _check_nothing_is_left(fields, f"Its call of {name:.40} has no arguments", "Give them as arguments.")
        self._ignore(fields, "a tool call")
        return {"type": "function", "function": {"name": name, "arguments": arguments}}

    def _nested(self, value: Any, what: str) -> Any:
        """JSON that is stored as text was not padded, so its nulls are meant."""
        return _without_nulls(value) if self._padded and not isinstance(value, str) else _decoded(value, what)

    def _check_template_options(self, fields: Fields) -> None:
        if isinstance(fields.get("chat_template_kwargs"), dict):
            options = _filled(fields.pop("chat_template_kwargs"))
            if (wanted := options.pop("enable_thinking", self._template.thinking)) != self._template.thinking:
                raise UserError(
                    f"Its chat_template_kwargs have enable_thinking={wanted!r:.20}, but dialogue.thinking is "
                    f"{self._template.thinking}. Make them agree."
                )
            self._ignore(options, "chat_template_kwargs")

    def _ignore(self, fields: Fields, place: str) -> None:
        self.ignored = dict.fromkeys(_telling(fields), place) | self.ignored


def _row_marks(fields: Fields, roles: list[str]) -> list[bool]:
    """Whether the row's own marks let each message be learnt. A mark is one value, or one for each message or reply."""
    learnt = [True] * len(roles)
    replies = [number for number, role in enumerate(roles) if role == "assistant"]
    for key in MARKS:
        value = fields.get(key)
        is_measured_loss = key == "loss" and isinstance(value, int | float) and value not in (0, 1)
        is_word = isinstance(value, str) and value.strip().lower() not in _MARK_WORDS
        is_description = is_word or isinstance(value, dict)
        if value is None or is_measured_loss or is_description:
            continue
        del fields[key]
        values = value if isinstance(value, list) else [value] * len(replies)
        if len(values) == len(roles):
            values = [values[number] for number in replies]
        if len(values) != len(replies):
            raise UserError(f"Its {key} has {len(values)} entries. Give one for each message or for each reply.")
        for number, mark in zip(replies, values, strict=True):
            learnt[number] &= _is_learnt(key, mark, "It")
    return learnt


def _is_learnt(key: str, value: Any, subject: str) -> bool:
    number = _MARK_WORDS.get(value.strip().lower()) if isinstance(value, str) else value
    if number not in (0, 1):
        raise UserError(
            f"{subject} has {key}={value!r:.40}, but a reply is learnt whole or not at all. Make it 1 or 0."
        )
    return bool(number)


def _check_label(fields: Fields, subject: str) -> None:
    """In preference data, a false label marks a reply that the model should avoid."""
    if isinstance(fields.get("label"), int | float) and (label := fields.pop("label")) != 1:
        raise UserError(f"{subject} has label={json.dumps(label)}, but it would be imitated. Remove it, or the label.")


def _check_nothing_is_left(fields: Fields, problem: str, fix: str) -> None:
    if keys := [key for key in _telling(fields) if key not in ("id", "name")]:
        raise UserError(f"{problem}, and the keys {keys!r:.100} beside it are not understood. {fix}")


def _telling(fields: Fields) -> list[str]:
    """The keys that hold anything."""
    return [key for key, value in fields.items() if value not in ("", [], {})]


def _take(fields: Fields, *names: str) -> Any:
    """Takes out the first of these keys that holds anything, or else the first that is there."""
    present = [name for name in names if name in fields]
    return fields.pop(next((name for name in present if fields[name]), present[0])) if present else None


def _filled(record: Fields) -> Fields:
    return {key: value for key, value in record.items() if value is not None}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in _filled(value).items()}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _decoded(value: Any, what: str) -> Any:
    """Datasets often store nested JSON as a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UserError(f"Its {what} are not valid JSON ({error}). Fix them.") from error


def _objects(value: Any, what: str) -> list[Fields]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UserError(f"Its {what} are {value!r:.60}. Make them a list of objects.")
    return value


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"Its {what} is {value!r:.60}. Make it a string.")
    return value
