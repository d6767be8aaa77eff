"""The same rows in every format, as people save them."""

import csv
import gzip
import io
import json
import random
import subprocess
import sys

import pyarrow.feather
import pyarrow.parquet
import pytest
from chat_models import write_chat_model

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


def test_both_formats_of_arrow(tmp_path):
    table = pyarrow.Table.from_pylist(ROWS)
    pyarrow.feather.write_feather(table, tmp_path / "file.arrow", chunksize=2)
    with pyarrow.ipc.new_stream(tmp_path / "stream.arrow", table.schema) as stream:
        stream.write_table(table, max_chunksize=2)
    for name in ("file.arrow", "stream.arrow"):
        assert list(read_rows(tmp_path / name)) == [(f"row {number}", row) for number, row in enumerate(ROWS, 1)]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_repeated_value_counts_against_the_limit_each_time(tmp_path, monkeypatch, name):
    monkeypatch.setattr("pcsd_jax.envs.rows.MAX_REPEATED", 0)
    table = pyarrow.table({"text": pyarrow.DictionaryArray.from_arrays([0] * 4000, ["a" * 1_000_000])})
    (pyarrow.parquet.write_table if name == "a.parquet" else pyarrow.feather.write_feather)(table, tmp_path / name)
    with pytest.raises(UserError, match=rf"{name}, by row \d\d, unpacks"):
        list(read_rows(tmp_path / name))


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
    "line 3: its 2 cells .* line 1 names ..My quiz": ("a.csv", "My quiz,\n,\n" + table()),
    "line 2, is not valid CSV": ("a.csv", 'question,answer\n"One,1\nTwo,2\n'),
    "'a' twice": ("a.csv", "a,a\n1,2\n"),
    "not UTF-8 text": ("a.csv", table().encode("cp1252", "ignore")),
    "not a whole gzip file": ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12]),
    "a.parquet as Parquet": ("a.parquet", LINES),
    "a.arrow as Parquet or Arrow": ("a.arrow", LINES),
    "not UTF-8 text .* 0xff": ("a.csv", table().encode("utf-16")),
    "line 4, .* limit of 100 levels": ("a.jsonl", LINES + '{"a": ' + "[" * 100 + "]" * 100 + "}"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_place(tmp_path, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, *BAD_FILES[cause])


UNDER_CAPS = """
import resource, sys
from pathlib import Path
from pcsd_jax.envs.dataset import Dataset
from pcsd_jax.errors import UserError
from pcsd_jax.model.chat import Chat
from pcsd_jax.settings import load_config
from pcsd_jax.training.demonstrations import read_demonstrations

chat = Chat(Path(sys.argv[1]))
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (90,) * 2)
for file in sys.argv[2:]:
    for read in (
        lambda: Dataset(file, "pcsd_jax.envs.dataset.reading:correct", file).tasks("train"),
        lambda: read_demonstrations(load_config("sft", {"sft.data": (file,)}), chat),
    ):
        try:
            read()
            print("accepted")
        except UserError as error:
            print(error)
"""


@pytest.mark.slow
def test_files_beyond_the_limits_are_refused_within_caps_on_memory_and_time(tmp_path):
    def row(text="Hi", **more):
        reply = [{"role": "assistant", "content": "Hi"}]
        return {"prompt": [{"role": "user", "content": text}], "completion": reply, "answer": "x", **more}

    def nested(depth):
        return '{"a": ' * depth + "1" + "}" * depth

    files = {
        "one.jsonl.gz": ("by line 1, unpacks to more than the limit", json.dumps(row("a" * 50_000_000))),
        "many.jsonl.gz": ("unpacks to more than the limit", (json.dumps(row("a" * 1000)) + "\n") * 100_000),
        "long.jsonl": ("line 1: It has 10,000,", json.dumps(row("a" * 10_000_000))),
        "deep.jsonl": ("line 1, is not valid JSON (it is nested", json.dumps(row(x=0)).replace("0", nested(600))),
        "deeper.json": ("limit of 100 levels", "[" * 1_000_000),
        "inside.jsonl": ("limit of 100 levels", json.dumps(row(tools=f"[{nested(600)}]"))),
        "packed.parquet": ("unpacks to more than the limit", ""),
        "longest.jsonl": ("", json.dumps(row("é" * 1_999_000))),
    }
    for name, (_, text) in files.items():
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    table = pyarrow.Table.from_pylist([row("a" * 50_000_000)])
    pyarrow.parquet.write_table(table, tmp_path / "packed.parquet", compression="zstd")
    command = [sys.executable, "-c", UNDER_CAPS, write_chat_model(tmp_path), *(tmp_path / name for name in files)]
    *refusals, as_task, as_chat = subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True
    ).stdout.splitlines()
    assert as_task == "accepted" and "rollout.max_prompt_tokens" in as_chat  # The longest text can be tokenised.
    for refusal, name in zip(refusals, [name for name in list(files)[:-1] for _ in range(2)], strict=True):
        assert name in refusal and files[name][0] in refusal
