"""Reads the rows of a data file. Its name gives its format: Parquet, Arrow, CSV, TSV, or else JSON Lines or an array.

A name that ends in .gz is unpacked first.
"""

import contextlib
import csv
import gzip
import itertools
import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from pcsd_jax.envs.text_files import ENCODING, reading
from pcsd_jax.errors import UserError, gist, user_path

MAX_CELL_CHARACTERS = 1 << 26
MAX_DEPTH = 100  # of lists and objects inside one another
MAX_UNPACKED_RATIO, ALWAYS_UNPACKED = 200, 1 << 24  # A packed file may hold this many times its size, plus this much.
MAX_REPEATED = 1 << 30  # A columnar file may give this many more characters, as by repeating a long system prompt.
_ROWS_AT_A_TIME = 32
_UNPACKS_TOO_FAR = (
    f"unpacks to more than the limit of {MAX_UNPACKED_RATIO} times its size. If that is meant, unpack it."
)
_ARROW = (".arrow", ".feather")
_SEPARATORS = ",;\t"

PlacedRows = Iterator[tuple[str, dict[str, Any]]]


def read_rows(
    path: str | Path,
    what: str = "data file",
    columns: Collection[str] | None = None,
    parse_float: Callable[[str], Any] = float,
) -> PlacedRows:
    """Each row with its place in the file, such as "line 3". Only a JSON array is held in memory as a whole.

    `what` names the file in errors. Of a Parquet file only `columns` are read, if they are given. `parse_float` gets
    the text of JSON's decimal numbers. The cells of a CSV file stay text, so that 007 and NA are not lost.
    """
    path = user_path(path)
    if is_columnar(path):
        rows = _columnar_rows(path, columns)
    elif is_csv(path):
        rows = _csv_rows(path, _lines(path))
    else:
        rows = _json_rows(path, _lines(path), json.JSONDecoder(parse_float=parse_float))
    with reading(path, what):
        if (first := next(rows, None)) is None:
            raise UserError(f"The {what} {path} has no rows. Check that it was written completely.")
        yield first
        yield from rows


def is_columnar(path: str | Path) -> bool:
    return str(path).lower().endswith((".parquet", ".pq", *_ARROW))


def is_csv(path: str | Path) -> bool:
    return str(path).lower().removesuffix(".gz").endswith((".csv", ".tsv"))


def _lines(path: Path) -> Iterator[str]:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding=ENCODING) as file:
        room = _most_unpacked(path)
        for number in itertools.count(1):
            if not (line := file.readline(room + 1)):
                return
            if (room := room - len(line)) < 0:
                raise UserError(f"{path}, by line {number}, {_UNPACKS_TOO_FAR}")
            yield line


def _most_unpacked(path: Path) -> int:
    return MAX_UNPACKED_RATIO * path.stat().st_size + ALWAYS_UNPACKED


def decode_json(text: str, decoder: json.JSONDecoder = json.JSONDecoder()) -> Any:  # noqa: B008 - it has no state
    """Raises a ValueError also for a value that is nested so deeply that code which walks it would crash."""
    with contextlib.suppress(RecursionError):
        value = decoder.decode(text)
        level = [value] if isinstance(value, dict | list) else []
        for _ in range(MAX_DEPTH):
            level = [x for y in level for x in (y.values() if isinstance(y, dict) else y) if isinstance(x, dict | list)]
            if not level:
                return value
    raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")


def _json_rows(path: Path, lines: Iterator[str], decoder: json.JSONDecoder) -> PlacedRows:
    def decode(text: str, first_line: int) -> Any:
        try:
            return decode_json(text, decoder)
        except ValueError as error:
            line = first_line + getattr(error, "lineno", 1) - 1
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else gist(error)
            raise UserError(
                f"{path}, line {line}, is not valid JSON ({cause}). Write one whole object on each line, or make the "
                "file one JSON array. The name of a table must end in .csv, .tsv, .parquet or .arrow."
            ) from error

    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for index, (number, line) in enumerate(filled):
        if index == 0 and line.lstrip().startswith("["):
            array = decode(line + "".join(lines), number)
            values = [(f"row {position}", value) for position, value in enumerate(array, 1)]
        else:
            values = [(f"line {number}", decode(line.rstrip(), number))]
        for place, value in values:
            if not isinstance(value, dict):
                raise UserError(f"{path}, {place}: it is not a JSON object ({{...}}). Fix or remove that row.")
            yield place, value


def _csv_rows(path: Path, lines: Iterator[str]) -> PlacedRows:
    records = _csv_records(path, lines)
    header_line, names = next(records, (0, []))
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path}, line {header_line}, names the column {repeated[0]!r} twice. Rename one of them.")
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    # pandas and R write their row numbers in a first column without a name.
    unnamed = [index for index in range(1, width) if not names[index]]
    for number, cells in records:
        if len(cells) < width or any(cells[width:]) or any(cells[index] for index in unnamed):
            raise UserError(
                f"{path}, line {number}: its {len(cells)} cells do not match the columns that line {header_line} "
                f"names {list(filter(None, names))!r:.200}. Start the file with a name for every column, and put "
                "a cell that holds a separator or a line break in double quotes."
            )
        yield f"line {number}", {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _csv_records(path: Path, lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
    """The cells of each record that has any text, with the number of its first line."""
    top = []
    for line in lines:
        top.append(line)
        if line.strip():
            break
    header = top[-1] if top else ""
    # The header decides, since the texts below it are full of commas. Separators in quoted names do not count.
    separator = max(_SEPARATORS, key="".join(header.split('"')[::2]).count)
    if header.strip("\n") == f"sep={separator}":  # a line for Excel
        top[-1] = "\n"
    elif separator not in header and ".tsv" in path.name.lower():
        separator = "\t"
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    reader = csv.reader(itertools.chain(top, lines), delimiter=separator, skipinitialspace=True, strict=True)
    number = 1
    try:
        for record in reader:
            # In a cell of several lines, such as code, spaces at the ends may be meant.
            cells = [cell if "\n" in cell else cell.strip() for cell in record]
            if any(cells):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number}, is not valid CSV ({gist(error)}). A cell that starts with a double quote must "
            "end with one, and those inside it must be doubled."
        ) from error


def _columnar_rows(path: Path, columns: Collection[str] | None) -> PlacedRows:
    import pyarrow  # It is large, and only these files need it.

    try:
        with pyarrow.memory_map(str(path)) as file:
            # A value that rows repeat is stored once, so only the decoded rows show how much the file holds.
            number, room = 0, _most_unpacked(path) + MAX_REPEATED
            for batch in _batches(path, file, columns):
                kind = pyarrow.struct(batch.schema)
                has_json = "arrow.json" in str(kind)
                for start in range(0, len(batch), _ROWS_AT_A_TIME):
                    for row in batch.slice(start, _ROWS_AT_A_TIME).to_pylist(maps_as_pydicts="strict"):
                        number, room = number + 1, room - len(str(row))
                        if room < 0:
                            raise UserError(f"{path}, by row {number}, {_UNPACKS_TOO_FAR}")
                        yield f"row {number}", _with_json_decoded(row, kind) if has_json else row
    except (OSError, KeyError, ValueError, MemoryError, RecursionError, pyarrow.ArrowException) as error:
        raise UserError(
            f"Cannot read {path} as Parquet or Arrow ({gist(error)}). Download or write it again."
        ) from error


def _batches(path: Path, file: Any, columns: Collection[str] | None) -> Iterator[Any]:
    import pyarrow.parquet

    if path.suffix.lower() in _ARROW:
        # Feather writes Arrow's file format, and the `datasets` library its stream format, under the same names.
        if file.read_at(6, 0) == b"ARROW1":
            reader = pyarrow.ipc.open_file(file)
            return map(reader.get_batch, range(reader.num_record_batches))
        return pyarrow.ipc.open_stream(file)
    table = pyarrow.parquet.ParquetFile(file)
    names = [name for name in table.schema_arrow.names if columns is None or name in columns]
    if columns and not names:
        raise UserError(f"{path} has none of the columns {', '.join(sorted(columns))}. Rename its columns.")
    if sum(table.metadata.row_group(n).total_byte_size for n in range(table.num_row_groups)) > _most_unpacked(path):
        raise UserError(f"{path} {_UNPACKS_TOO_FAR}")
    return table.iter_batches(batch_size=_ROWS_AT_A_TIME, columns=names)


def _with_json_decoded(value: Any, kind: Any) -> Any:
    """The `datasets` library stores objects whose keys vary as JSON text, which their Arrow type `kind` shows."""
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    if isinstance(value, list):
        return [_with_json_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return {field.name: _with_json_decoded(value[field.name], field.type) for field in kind.fields}
    return value
