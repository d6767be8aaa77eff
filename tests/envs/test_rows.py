"""The same rows in every format, as people save them."""

import csv
import gzip
import io
import json
import random

import pyarrow.parquet
import pytest

from pcsd_jax.envs.rows import read_rows
from pcsd_jax.errors import UserError

ROWS = [
    {"question": "One, two; three?", "answer": "007"},
    {"question": 'Who is "Zoë"?\u2028Say.', "answer": "NA"},
    {"question": "def f():\n\n    ", "answer": ""},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def read(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(folder / name, **options))


SAME_ROWS = {
    "lines.jsonl": LINES,
    "lines.json": "\n" + LINES.replace("}\n", "}\r\n \r\n"),
    "lines.txt": LINES.encode("utf-8-sig"),
    "array.json": "\n" + json.dumps(ROWS, indent=2),
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
    "table.csv.gz": gzip.compress(table().encode()),
    "excel.CSV": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons.csv": table(delimiter=";") + ";\n;\n",
    "tabs.csv": table(delimiter="\t"),
    "tabs.tsv": table(delimiter="\t"),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "spaces.csv": "\n" + table(quoting=csv.QUOTE_ALL).replace('","', '", "').replace("question", "question "),
    "index.csv": table([{"": index} | row for index, row in enumerate(ROWS)]),
    "trailing.csv": table([row | {"": ""} for row in ROWS]),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_the_same_rows_in_another_form(tmp_path, name):
    assert [row for _, row in read(tmp_path, name, SAME_ROWS[name])] == ROWS


def test_parquet(tmp_path):
    path = tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path)
    assert list(read_rows(path)) == [(f"row {number}", row) for number, row in enumerate(ROWS, 1)]
    assert [row for _, row in read_rows(path, columns={"answer", "x"})] == [{"answer": r["answer"]} for r in ROWS]


def test_any_text_survives_any_separator(tmp_path):
    rng = random.Random(0)
    for separator in ",;\t" * 20:
        texts = ("".join(["a", *rng.choices(',;\t\n" x', k=6), "z"]) for _ in range(8))
        rows = [{name: next(texts) for name in ("a,b;c", "d")} for _ in range(4)]
        content = table(rows, delimiter=separator, quoting=csv.QUOTE_ALL)
        assert [row for _, row in read(tmp_path, "rows.csv", content)] == rows


def test_a_row_is_placed_by_its_first_line(tmp_path):
    assert [place for place, _ in read(tmp_path, "a.csv", table(ROWS[::-1]))] == ["line 2", "line 5", "line 6"]


def test_a_cell_may_hold_a_whole_document(tmp_path):
    assert read(tmp_path, "a.csv", "text\n" + "x" * 200_000) == [("line 2", {"text": "x" * 200_000})]


BAD_FILES = {
    "has no rows": ("a.csv", "question,answer\n"),
    "a.jsonl has no rows": ("a.jsonl", ""),
    "line 3, is not valid JSON": ("a.jsonl", LINES[:-4]),
    "line 4, is not valid JSON": ("a.json", "\n[\n{},\n}"),
    "row 2: it is not a JSON object": ("a.json", "[{}, 1]"),
    "must end in .csv": ("a.txt", table()),
    "line 2: its 3 cells": ("a.csv", "question,answer\nOne, two,3\n"),
    "line 3: its 1 cells": ("a.csv", "question,answer\nOne,1\nTwo\n"),
    "line 3: its 2 cells .* line 1 names .My quiz": ("a.csv", "My quiz,\n,\n" + table()),
    "line 2, is not valid CSV": ("a.csv", 'question,answer\n"One,1\nTwo,2\n'),
    "'a' twice": ("a.csv", "a,a\n1,2\n"),
    "not UTF-8 text": ("a.csv", table().encode("cp1252", "ignore")),
    "not a whole gzip file": ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12]),
    "as Parquet": ("a.parquet", LINES),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_place(tmp_path, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, *BAD_FILES[cause])
