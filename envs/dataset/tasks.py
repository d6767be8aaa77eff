"""Turns a table's rows into tasks: what the student and the teacher read, and the columns that rewards get."""

import json
import logging
import re
import string
import sys
from collections.abc import Mapping
from typing import Any

from pcsd_jax.envs.messages import Fields, Message, check_length, read_messages, read_tools, with_system, without_nulls
from pcsd_jax.envs.prompts import Template
from pcsd_jax.envs.protocol import Prompt, Task
from pcsd_jax.envs.rows import PlacedRows
from pcsd_jax.envs.text_files import clean_text
from pcsd_jax.errors import UserError

_MESSAGES_IN_A_STRING = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]""")
_UNSHOWN = ("image", "images", "videos", "chat_template_kwargs")  # TRL and verl put these columns in the prompt.

log = logging.getLogger(__name__)


class RowTemplate:
    """A format string over a row's columns. `field` is the config field that it comes from."""

    def __init__(self, text: str, field: str) -> None:
        self.text, self.field, self._template = text, field, Template(text, is_format_string=True).check(field)
        self.columns = [re.split(r"[.\[]", slot)[0] for slot in self._template.slots]

    def values(self, row: Fields) -> list[Any]:
        return [_value(row, slot) for slot in self._template.slots]

    def fill(self, row: Fields) -> str:
        """Returns "" if the row lacks a value for it."""
        try:
            values = self.values(row)
            is_missing = any(map(_is_null, values)) or (values and all(map(is_blank, values)))
            return "" if is_missing else self._template.fill(row)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            if any(is_blank(row[column]) or not row[column] for column in self.columns):
                return ""
            raise UserError(
                f"It does not fit {self.field} ({error!r}). Write a part of a column as {{name[key]}} or "
                "{name[0]}. That needs a JSON list or object, and a CSV cell is always text."
            ) from error


def _value(row: Fields, slot: str) -> Any:
    if slot.endswith("]") and isinstance(whole := _value(row, slot.rpartition("[")[0]), str):
        raise TypeError(f"{{{slot}}} would take one letter of the text {whole!r:.60}")
    return string.Formatter().get_field(slot, (), row)[0]


class TaskMaker:
    """`needed` maps each further column that must exist to what needs it. With no `prompt`, the tasks have none."""

    def __init__(self, prompt: str | None, privileged: str, needed: Mapping[str, str]) -> None:
        self._prompt = RowTemplate(prompt or "", "env.prompt")
        self._privileged, self._has_prompt = RowTemplate(privileged, "env.privileged"), prompt is not None
        self._needed = {**needed, **{x: y.field for y in (self._privileged, self._prompt) for x in y.columns}}
        if prompt == "":
            self._needed["prompt"] = "Without a template in env.prompt, such as {question}, a data set"

    def tasks(self, rows: PlacedRows, split: str, name: str, padded: bool, extras: bool) -> list[Task]:
        """`name` stands for the rows in messages. With `extras`, the columns system and tools reach the prompt."""
        # The rows share their keys, to save memory.
        table = [(place, {sys.intern(key): _cell(key, x) for key, x in row.items()}) for place, row in rows]
        if len(table) == 1 and all(isinstance(x, list | dict) and not _is_chat(x) for x in table[0][1].values()):
            raise UserError(f"{name} is one object of columns. Save a list of rows, as with pandas' orient='records'.")
        empty_row = dict.fromkeys(key for _, row in table for key in row)
        headings = self._headings(list(empty_row), name)
        for column in self._needed:
            if gaps := [place for place, row in table if is_blank(row.get(headings[column]))]:
                log.warning("%d rows have no value for %r. The first is %s.", len(gaps), column, gaps[0])
        # A column that a template shows is ordinary text, whatever its name.
        shown = [x for x in ("system", "tools", *_UNSHOWN) if extras and x not in self._prompt.columns]
        shown = [x for x in shown if x in headings and any(not is_blank(row.get(headings[x])) for _, row in table)]
        tasks = list[Task]()
        for place, row in table:
            row = empty_row | row
            row |= {column: row[heading] for column, heading in headings.items()}
            try:
                given = {column: None if is_blank(row[column]) else row[column] for column in shown}
                tasks.append(self._task(f"{split}/{len(tasks) + 1}", row, given, padded))
            except UserError as error:
                raise UserError(f"{place}: {error}") from error
        return tasks

    def question(self, task: Task) -> str:
        """Returns what a row asks, without the system prompt and the template's words, which only dress it."""
        if self._prompt.columns and not _is_chat(task.data[self._prompt.columns[0]]):
            return "\n".join(str(value) for value in self._prompt.values(task.data) if value is not None)
        return "\n".join(text for role, text in messages_of(task) if role != "system") or task.text

    def _headings(self, headings: list[str], name: str) -> dict[str, str]:
        """Finds each column's heading, which a spreadsheet may have in another case, such as Answer."""
        found = {}
        for column in (*self._needed, "system", "tools", *_UNSHOWN):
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

    def _task(self, task_id: str, row: Fields, extras: Fields, padded: bool) -> Task:
        # An empty answer would be found in every reply, so a reward gets None for it.
        data = {column: None if is_blank(value) else value for column, value in row.items()}
        privileged = self._privileged.fill(row)
        if not self._has_prompt:
            text = data.get("prompt") or data.get("question") or data
            text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False, default=str)
            return Task(task_id, "row", text, data=data, privileged=privileged)
        for column in _UNSHOWN:
            if (value := extras.get(column)) and not isinstance(value, str):
                raise UserError(f"Its {column} cannot reach the prompt, which is text. Remove that column.")
        opening, tools = self._opening(row), tuple(read_tools(without_nulls(extras) if padded else extras))
        if "system" in extras or "tools" in extras:
            opening = [Message("user", opening)] if isinstance(opening, str) else opening
            opening = with_system(opening, extras.get("system"))
        prompt: Prompt = opening if isinstance(opening, str) else tuple((x.role, x.content) for x in opening)
        text = prompt if isinstance(prompt, str) else prompt[-1][1]
        task = Task(task_id, "row", text, data=data, prompt=prompt, privileged=privileged, tools=tools)
        check_length(sum(len(text) for _, text in messages_of(task)) + len(privileged) + len(str(tools)))
        return task

    def _opening(self, row: Fields) -> list[Message] | str:
        template = self._prompt
        if not template.text:
            value = row["prompt"]
            return value if isinstance(value, str) and value.strip() and not _is_chat(value) else _messages(value)
        for column in template.columns:
            if template.text.strip() == f"{{{column}}}" and _is_chat(row[column]):
                return _messages(row[column])
        if not (text := template.fill(row)):
            raise UserError(f"It lacks a value for env.prompt, {template.text!r:.100}. Fix or remove it.")
        if any(isinstance(value, list) and _is_chat(value) for value in template.values(row)):
            raise UserError("It has a list of messages where env.prompt needs text. Write {COLUMN} alone.")
        return [Message("user", text)]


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
    if any(x.tool_calls or x.reasoning or any(x.unread[key] for key in x.unread if "." not in key) for x in messages):
        raise UserError('Its prompt has a message with more than a "role" and a "content". Only those can be shown.')
    return messages


def messages_of(task: Task) -> tuple[tuple[str, str], ...]:
    return (("user", task.prompt),) if isinstance(task.prompt, str) else task.prompt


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
    value = value.tolist() if hasattr(value, "tolist") else value  # pandas gives NumPy's arrays and numbers.
    if isinstance(value, str):
        return clean_text(value).replace("\N{NO-BREAK SPACE}", " ")
    if isinstance(value, dict):
        return {key: _cleaned(part) for key, part in value.items()}
    return [_cleaned(part) for part in value] if isinstance(value, list) else value
