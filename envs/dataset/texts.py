"""Turns a row into what the student and the teacher read."""

import re
import string
from collections.abc import Mapping
from typing import Any

from pcsd_jax.envs.messages import read_messages
from pcsd_jax.envs.protocol import Prompt
from pcsd_jax.errors import UserError

_FORMATTER = string.Formatter()


class RowTemplate:
    """A text that `str.format` fills with a row's columns. `field` is the config field that it comes from."""

    def __init__(self, text: str, field: str) -> None:
        self._text, self._field = text, field
        advice = "Write a column as {name}, and double any other brace, as in {{}}."
        try:
            self._slots = [slot for _, slot, _, _ in _FORMATTER.parse(text) if slot is not None]
        except ValueError as error:
            raise UserError(f"{field} is no valid template ({error}). {advice}") from error
        self.columns = [re.split(r"[.\[]", slot)[0] for slot in self._slots]
        if any(not column or column.isdecimal() for column in self.columns):
            raise UserError(f"{field} has braces without a column's name. {advice}")
        if not self._slots and (jinja := re.search(r"\{\{ *(\w+) *\}\}", text)):
            raise UserError(f"{field} has {jinja[0]} and names no column, but it is not Jinja. Write {{{jinja[1]}}}.")

    def fill(self, row: Mapping[str, Any], optional: bool = False) -> str:
        """Raises a ValueError if the row lacks a value. An `optional` text is then empty instead."""
        try:
            values = [row[slot] if slot in row else _FORMATTER.get_field(slot, (), row)[0] for slot in self._slots]
            # A table's missing number is NaN, which differs from itself.
            missing = [x for x, value in zip(self._slots, values, strict=True) if value is None or value != value]
            if not missing and (not values or any(str(value).strip() for value in values)):
                return self._text.format_map(row)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            if not optional or all(row[column] for column in self.columns):
                raise ValueError(
                    f"it does not fit {self._field} ({error!r}), where a part of a column is written as "
                    "{name[key]} or {name[0]}"
                ) from error
        if optional:
            return ""
        raise ValueError(f"it has no value for {{{(missing or self._slots)[0]}}} in {self._field}")


def prompt_in_column(value: Any) -> Prompt:
    """TRL's `prompt` column, which holds text or messages. Raises a ValueError for anything else."""
    if isinstance(value, str) and value.strip():
        if re.match(r"""\s*\[\s*\{\s*['"](role|content)['"]""", value):
            raise ValueError('its "prompt" is a list of messages written inside a string; JSON Lines can hold a list')
        return value
    if not isinstance(value, list) or not value:
        raise ValueError(f'its "prompt" is {value!r:.80}, which is neither text nor a list of messages')
    chat = read_messages(value)
    if any(message.tool_calls for message in chat):
        raise ValueError('its "prompt" has tool calls, and only text can be shown')
    messages = tuple((message.role, message.content) for message in chat)
    if not messages[-1][1].strip():
        raise ValueError('the last message of its "prompt" is empty')
    if messages[-1][0] != "user":
        raise ValueError(f'its "prompt" ends with a message of the {messages[-1][0]}, and not with the user\'s')
    return messages
