"""Finds Search-QA's files, and turns their rows into questions and passages."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pcsd_jax.envs.rows import is_csv, read_rows
from pcsd_jax.errors import UserError

# The second group counts only where the first has no file, since people keep an archive or a table beside its copy.
_SUFFIX_GROUPS = ((".jsonl", ".json", ".parquet"), (".jsonl.gz", ".json.gz", ".csv", ".tsv"))
_DECIMAL = re.compile(r"-?\d+\.\d+")

T = TypeVar("T")


class DecimalText(str):
    """A number with a fraction or an exponent, as it was written. A float would turn 3.10 into 3.1."""


def find_file(folder: Path, stem: str) -> Path | None:
    """The folder's file of this name, in whichever format it has, or None if there is none."""
    for suffixes in _SUFFIX_GROUPS:
        try:
            found = [stem + suffix for suffix in suffixes if (folder / (stem + suffix)).exists()]
        except OSError as error:
            raise UserError(f"Cannot read {folder}: {error.strerror}. Check the path and its permissions.") from error
        if len(found) > 1:
            raise UserError(f"{folder} has both {found[0]} and {found[1]}. Move away the one that is not meant.")
        if found:
            return folder / found[0]
    return None


def read_records(path: Path, fields: Sequence[str], convert: Callable[[dict[str, Any]], T]) -> Iterator[T]:
    """`convert(row)` for each row. It refuses one by raising a ValueError, whose message the user gets with the place.

    `fields` are the ones that `convert` may read, with dots for nested ones.
    """
    columns, is_table = {field.partition(".")[0] for field in fields}, is_csv(path)
    for place, row in read_rows(path, columns=columns, parse_float=DecimalText):
        try:
            yield convert(_as_json_would_be(row) if is_table else row)
        except ValueError as error:
            raise UserError(f"{path}, {place}: {error}. Fix or remove that row.") from error


def first_field(record: dict[str, Any], names: Sequence[str]) -> Any:
    """The value of the first of these fields that the record has, or None. A dot steps into a nested object."""
    for name in names:
        value: Any = record
        for key in name.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            return value
    return None


def _as_json_would_be(row: dict[str, str]) -> dict[str, str]:
    """A spreadsheet has headings such as "Data Source", and its numbers are text like any other."""
    return {
        "_".join(heading.lower().split()): DecimalText(cell) if _DECIMAL.fullmatch(cell) else cell
        for heading, cell in row.items()
    }
