"""Search-QA's data folder: fetching the published questions, and reading questions and passages from their files."""

import dataclasses
import json
import math
import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pcsd_jax.envs.downloads import hub_file
from pcsd_jax.envs.rows import is_csv, read_rows
from pcsd_jax.envs.text_files import clean_text
from pcsd_jax.errors import UserError, cache_folder, command_line, user_path
from pcsd_jax.files import staged

DATASET = "PeterJinGo/nq_hotpotqa_train"
REVISION = "b7d80abfee334a7a91cb377544f09180d58b34f6"
# Each split's Parquet file has this hash at that revision.
SHA256 = {
    "train": "c3cc21e862a8469105de666101578cbff23cdc77e91a803cef102622c89cc4f6",
    "test": "30aa887b6d47e06e8c0f6f5307c88fe4e13461ac25a20ec0a5433ad7a4fe25dc",
}
SPLITS = tuple(SHA256)
# The second group counts only where the first has no file, since people keep an archive or a table beside its copy.
_SUFFIX_GROUPS = ((".jsonl", ".json", ".parquet"), (".jsonl.gz", ".json.gz", ".csv", ".tsv"))
# The first name is that of the published files. The dotted ones are in the files that verl's scripts make from them.
QUESTION_FIELDS = ("question", "extra_info.question")
ANSWER_FIELDS = ("golden_answers", "reward_model.ground_truth.target", "answers", "answer")
SOURCE_FIELDS = ("data_source", "source")
NO_SOURCE = "unlabelled"
_VERL_SOURCE_PREFIX = "searchr1_"
_LIST_IN_A_STRING = re.compile(r"""\[\s*(['"]).*['"]\s*\]""", re.DOTALL)
_DECIMAL = re.compile(r"-?\d+\.\d+")

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, slots=True)
class Question:
    text: str
    answers: tuple[str, ...]  # Any one of these is right.
    source: str  # The data set that the question comes from, in lower case.

    def json_line(self) -> str:
        record = {"question": self.text, "golden_answers": self.answers or [""], "data_source": self.source}
        return json.dumps(record) + "\n"


class DecimalText(str):
    """A number with a fraction or an exponent, as it was written. A float would turn 3.10 into 3.1."""


def data_folder(data_dir: str | Path) -> Path:
    return user_path(data_dir or cache_folder("search_qa"))


def find_file(folder: Path, stem: str) -> Path | None:
    """Returns the folder's file of this name, in whichever format it has, or None if there is none."""
    for suffixes in _SUFFIX_GROUPS:
        found = [stem + suffix for suffix in suffixes if os.path.exists(folder / (stem + suffix))]
        if len(found) > 1:
            raise UserError(f"{folder} has both {found[0]} and {found[1]}. Move away the one that is not meant.")
        if found:
            return folder / found[0]
    return None


def questions_file(data_dir: str | Path, split: str) -> Path:
    """Only the default folder is filled unasked. A named folder that lacks a file is likely mistyped."""
    folder = data_folder(data_dir)
    if not data_dir:
        fetch_missing_questions(folder)
    if path := find_file(folder, split):
        return path
    raise UserError(
        f"{folder} has no {split}.jsonl or {split}.parquet. Check env.data_dir, or fetch the published questions with "
        f"`{command_line('prepare')} search_qa --data_dir={shlex.quote(str(folder))}`."
    )


def corpus_file(data_dir: str | Path) -> Path:
    folder = data_folder(data_dir)
    if path := find_file(folder, "corpus"):
        return path
    raise UserError(
        f"{folder} has no corpus.jsonl to search. Put one there, name another folder with --config.env.data_dir, or "
        "name a retrieval server with --config.env.retriever_url. See docs/search-qa.md."
    )


def fetch_missing_questions(folder: Path) -> None:
    """Keeps only the questions, answers and sources. Most of a published file is passages that we do not use."""
    for split in SPLITS:
        if not find_file(folder, split):
            try:
                with staged(folder / f"{split}.jsonl") as draft:
                    questions = read_questions(hub_file(DATASET, REVISION, f"{split}.parquet", SHA256[split]))
                    draft.write_text("".join(map(Question.json_line, questions)), encoding="utf-8")
            except OSError as error:
                raise UserError(f"Cannot write to {folder}: {error}. Give another --data_dir.") from error


def read_questions(path: Path) -> list[Question]:
    return list(_read_records(path, (*QUESTION_FIELDS, *ANSWER_FIELDS, *SOURCE_FIELDS), _question))


def read_passages(path: Path) -> Iterator[str]:
    return _read_records(path, ("contents", "title", "text"), passage_text)


def passage_text(record: dict[str, Any]) -> str:
    """Writes a passage as the agent sees it: its title in quotes, a newline, and its text."""
    contents = record.get("contents")
    if contents is None and isinstance(record.get("text"), str):
        contents = f'"{record["title"]}"\n{record["text"]}' if record.get("title") else record["text"]
    if not isinstance(contents, str):
        raise ValueError(f'it has no text under "contents" or "text" (its fields are {", ".join(record)})')
    return clean_text(contents).strip()


def _read_records(path: Path, fields: Sequence[str], convert: Callable[[dict[str, Any]], T]) -> Iterator[T]:
    """Converts each row. `convert` may read `fields`, and refuses a row with a ValueError, which the user is shown."""
    columns, is_table = {field.partition(".")[0] for field in fields}, is_csv(path)
    for place, row in read_rows(path, columns=columns, parse_float=DecimalText):
        if is_table:  # A spreadsheet has headings such as "Data Source", and its numbers are text like any other.
            row = {
                "_".join(heading.lower().split()): DecimalText(cell) if _DECIMAL.fullmatch(cell) else cell
                for heading, cell in row.items()
            }
        try:
            yield convert(row)
        except ValueError as error:
            raise UserError(f"{path}, {place}: {error}. Fix or remove that row.") from error


def _question(record: dict[str, Any]) -> Question:
    text = _first_field(record, QUESTION_FIELDS)
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f'it has no text under "question" (its fields are {", ".join(record)})')
    answers = _first_field(record, ANSWER_FIELDS)
    if answers in (None, "", []):
        raise ValueError(f'it has no answers under "golden_answers" (its fields are {", ".join(record)})')
    if not isinstance(answers, list):
        answers = [answers]
    if len(answers) == 1 and isinstance(answers[0], str) and _LIST_IN_A_STRING.fullmatch(answers[0].strip()):
        raise ValueError(f"its answer {answers[0]!r:.80} is a list written inside a string, and should be a JSON list")
    source = str(_first_field(record, SOURCE_FIELDS) or "")
    return Question(
        text=clean_text(text).replace("\N{NO-BREAK SPACE}", " ").strip(),
        answers=tuple(spelling for answer in answers for spelling in _spellings(answer) if spelling),
        source=clean_text(source).strip().lower().removeprefix(_VERL_SOURCE_PREFIX) or NO_SOURCE,
    )


def _spellings(answer: Any) -> list[str]:
    """Returns the texts that count as this answer."""
    if isinstance(answer, DecimalText | float) and math.isfinite(float(answer)):
        # Table libraries write the year 1984 as 1984.0, which would become 19840 once its punctuation is removed.
        number = float(answer)
        return [str(answer), str(int(number))] if number.is_integer() else [str(answer)]
    if isinstance(answer, int) and not isinstance(answer, bool):
        return [str(answer)]
    if not isinstance(answer, str):
        raise ValueError(f"its answer {answer!r:.80} is neither text nor a number")
    return [clean_text(answer).strip()]


def _first_field(record: dict[str, Any], names: Sequence[str]) -> Any:
    """Returns the first of these fields that the record has, or None. A dot steps into a nested object."""
    for name in names:
        value: Any = record
        for key in name.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            return value
    return None
