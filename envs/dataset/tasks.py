"""Turns a table's rows into tasks: what the student and the teacher read, and the columns that rewards get."""

import logging
import re
import string
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from pcsd_jax.envs.messages import Fields, Message, check_length, read_messages, read_tools, with_system
from pcsd_jax.envs.prompts import Template
from pcsd_jax.envs.protocol import Prompt, Task
from pcsd_jax.envs.rows import PlacedRows
from pcsd_jax.envs.text_files import clean_text
from pcsd_jax.errors import UserError

_MESSAGES_IN_A_STRING = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]""")

log = logging.getLogger(__name__)


class RowTemplate:
    """A format string over a row's columns. `field` is the config field that it comes from."""

    def __init__(self, text: str, field: str) -> None:
        self.text, self.field, self._template = text, field, Template(text, is_format_string=True)
        self._template.check(field)
        self._slots = self._template.slots
        self.columns = [re.split(r"[.\[]", slot)[0] for slot in self._slots]

    def fill(self, row: Fields, optional: bool = False) -> str:
        """Refuses a row that lacks a value, unless the text is `optional`: it is then empty."""
        try:
            values = [_value(row, slot) for slot in self._slots]
            if not optional and any(isinstance(value, list) and _is_chat(value) for value in values):
                raise UserError(f"It has a list of messages where {self.field} needs text. Write {{COLUMN}} alone.")
            missing = [slot for slot, value in zip(self._slots, values, strict=True) if _is_null(value)]
            if not missing and not (values and all(map(is_blank, values))):
                return self._template.fill(row)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            if not optional or not any(is_blank(row[x]) or not row[x] for x in self.columns):
                raise UserError(
                    f"It does not fit {self.field} ({error!r}). Write a part of a column as {{name[key]}} or "
                    "{name[0]}. That needs a JSON list or object, and a CSV cell is always text."
                ) from error
        if optional:
            return ""
        raise UserError(f"It has no value for {{{(missing or self._slots)[0]}}} in {self.field}. Fix or remove it.")


def _value(row: Fields, slot: str) -> Any:
    if slot in row:
        return row[slot]
    if slot.endswith("]") and isinstance(whole := _value(row, slot.rpartition("[")[0]), str):
        raise TypeError(f"{{{slot}}} would take one letter of the text {whole!r:.60}")
    return string.Formatter().get_field(slot, (), row)[0]


class TaskMaker:
    """`needed` maps each further column that must exist to what needs it."""

    def __init__(self, prompt: str, privileged: str, needed: Mapping[str, str]) -> None:
        self._prompt, self._privileged = RowTemplate(prompt, "env.prompt"), RowTemplate(privileged, "env.privileged")
        self._needed = {**needed, **{x: y.field for y in (self._privileged, self._prompt) for x in y.columns}}
        if not prompt:
            self._needed["prompt"] = "Without a template in env.prompt, such as {question}, a data set"

    def tasks(self, rows: PlacedRows, split: str, name: str, padded: bool, extras: bool) -> list[Task]:
        """`name` stands for the rows in messages. With `extras`, the columns system and tools reach the prompt."""
        # The rows share their keys, to save memory.
        table = [(place, {sys.intern(key): _cell(key, x) for key, x in row.items()}) for place, row in rows]
        empty_row = dict.fromkeys(key for _, row in table for key in row)
        headings = self._headings(list(empty_row), name)
        for column in self._needed:
            if gaps := [place for place, row in table if is_blank(row.get(headings[column]))]:
                log.warning("%d rows have no value for %r. The first is %s.", len(gaps), column, gaps[0])
        # A column that a template shows is ordinary text, whatever its name.
        shown = [x for x in ("system", "tools") if extras and x in headings and x not in self._prompt.columns]
        shown = [x for x in shown if any(not is_blank(row.get(headings[x])) for _, row in table)]
        tasks = list[Task]()
        for place, row in table:
            row = row if len(row) == len(empty_row) else empty_row | row
            row |= {column: row[heading] for column, heading in headings.items()}
            try:
                tasks.append(self._task(f"{split}/{len(tasks) + 1}", row, shown, padded))
            except UserError as error:
                raise UserError(f"{place}: {error}") from error
        return tasks

    def _headings(self, headings: list[str], name: str) -> dict[str, str]:
        """Finds each column's heading, which a spreadsheet may have in another case, such as Answer."""
        found = {}
        for column in (*self._needed, "system", "tools"):
            matches = [column] if column in headings else [x for x in headings if _is_named(x, column)]
            if len(matches) == 1:
                found[column] = matches[0]
            elif column in self._needed:
                raise UserError(
                    f"{self._needed[column]} needs the column {column!r}, but {name} has only {headings!r:.300}. "
                    "Make the names agree."
                )
        for template in (self._prompt, self._privileged):
            if template.text and any(_is_named(heading, template.text) for heading in headings):
                raise UserError(
                    f"{template.field} is the word {template.text!r}, which is a column's name. For the column's "
                    f"values, write {{{template.text.strip()}}}."
                )
        return found

    def _task(self, task_id: str, row: Fields, extras: Sequence[str], padded: bool) -> Task:
        opening, tools = self._opening(row), tuple[Fields, ...]()
        if extras:
            given = {column: row[column] for column in extras if not is_blank(row[column])}
            opening = [Message("user", opening)] if isinstance(opening, str) else opening
            opening, tools = with_system(opening, given.get("system")), tuple(read_tools(given, padded))
        prompt: Prompt = opening if isinstance(opening, str) else tuple((x.role, x.content) for x in opening)
        privileged = self._privileged.fill(row, optional=True)
        check_length(len(whole_text(prompt)) + len(privileged) + len(str(tools)))
        # An empty answer would be found in every reply, so a reward gets None for it.
        row |= {column: None for column, value in row.items() if is_blank(value)}
        text = prompt if isinstance(prompt, str) else prompt[-1][1]
        return Task(task_id, "row", text, data=row, prompt=prompt, privileged=privileged, tools=tools)

    def _opening(self, row: Fields) -> list[Message] | str:
        if not self._prompt.text:
            value = row["prompt"]
            return value if isinstance(value, str) and value.strip() and not _is_chat(value) else _messages(value)
        for column in self._prompt.columns[:1]:
            if self._prompt.text.strip() == f"{{{column}}}" and _is_chat(row[column]):
                return _messages(row[column])
        return [Message("user", self._prompt.fill(row))]


def _is_chat(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict) and ("role" in value[0] or "from" in value[0])
    return isinstance(value, str) and bool(_MESSAGES_IN_A_STRING.match(value))


def _messages(value: Any) -> list[Message]:
    if is_blank(value) or not value:
        raise UserError("Its prompt is empty. Fix or remove it.")
    messages = [x for x in read_messages(value) if x.role != "system" or x.content.strip()]
    if not messages or messages[-1].role != "user" or not messages[-1].content.strip():
        raise UserError("Its prompt does not end with a message from the user that has text. Fix or remove it.")
    for message in messages:
        if message.tool_calls or message.reasoning or any(x for key, x in message.unread.items() if "." not in key):
            raise UserError(
                'Its prompt has a message with more than a "role" and a "content". Only those can be shown.'
            )
    return messages


def whole_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "\n".join([text for _, text in prompt])


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else _is_null(value)


def _is_null(value: Any) -> bool:
    """pandas writes NaN, which differs from itself, in the place of a missing text or number."""
    return value is None or (isinstance(value, float) and value != value)


def _is_named(heading: str, name: str) -> bool:
    return heading.strip().casefold() == name.strip().casefold()


def _cell(column: str, value: Any) -> Any:
    """Tidies a value so that a model's reply can equal it."""
    value = _cleaned(value)
    # Spaces at the ends may be meant in a text of several lines, such as code, and in a prompt to be continued.
    is_short_text = isinstance(value, str) and "\n" not in value and column != "prompt"
    return (value.strip() or value) if is_short_text else value


def _cleaned(value: Any) -> Any:
    if isinstance(value, str):
        return clean_text(value).replace("\N{NO-BREAK SPACE}", " ")
    if isinstance(value, dict):
        return {key: _cleaned(part) for key, part in value.items()}
    return [_cleaned(part) for part in value] if isinstance(value, list) else value
