"""Gives a file's rows the same columns, and tidies texts so that a model's reply can equal them."""

import logging
import math
import sys
from collections.abc import Mapping
from typing import Any

from pcsd_jax.envs.rows import PlacedRows
from pcsd_jax.envs.text_files import clean_text
from pcsd_jax.errors import UserError

log = logging.getLogger(__name__)


def as_table(rows: PlacedRows, needed: Mapping[str, str], path: str) -> PlacedRows:
    """A row that lacks a column gets None there. `needed` maps each column that must exist to what needs it."""
    # The rows share their keys, to save memory.
    table = [(place, {sys.intern(name): _cell(name, x) for name, x in row.items()}) for place, row in rows]
    empty_row = dict.fromkeys(name for _, row in table for name in row)
    sources = {name: _find_column(name, list(empty_row), user, path) for name, user in needed.items()}
    for name, source in sources.items():
        if gaps := [place for place, row in table if _is_missing(row.get(source))]:
            log.warning("%s has no value for %r in %d of its rows. The first is %s.", path, name, len(gaps), gaps[0])
    for place, row in table:
        full_row = row if len(row) == len(empty_row) else empty_row | row
        for name, source in sources.items():
            full_row[name] = full_row[source]
        yield place, full_row


def _is_missing(value: Any) -> bool:
    """pandas writes NaN in the place of a missing text or number."""
    return value in (None, "") or (isinstance(value, float) and math.isnan(value))


def _find_column(name: str, columns: list[str], user: str, path: str) -> str:
    """A spreadsheet's heading may be in another case, such as Answer."""
    matches = [name] if name in columns else [x for x in columns if x.strip().casefold() == name.casefold()]
    if len(matches) != 1:
        raise UserError(
            f"{user} needs the column {name!r}, but {path} has only {', '.join(columns):.300}. Make the names agree."
        )
    return matches[0]


def _cell(column: str, value: Any) -> Any:
    """Spaces at the ends may be meant in a text of several lines, such as code, and in a prompt to be continued."""
    value = _cleaned(value)
    is_short_text = isinstance(value, str) and "\n" not in value and column != "prompt"
    return (value.strip() or value) if is_short_text else value


def _cleaned(value: Any) -> Any:
    if isinstance(value, str):
        return clean_text(value).replace("\N{NO-BREAK SPACE}", " ")
    if isinstance(value, dict):
        return {key: _cleaned(part) for key, part in value.items()}
    return [_cleaned(part) for part in value] if isinstance(value, list) else value
