"""Reads and writes a file of questions."""

import dataclasses
import json
import logging
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pcsd_jax.envs.search_qa.records import DecimalText, first_field, read_records
from pcsd_jax.envs.text_files import clean_text

# The first name is that of the published files. The dotted ones are in the files that verl's scripts make from them.
QUESTION_FIELDS = ("question", "extra_info.question")
ANSWER_FIELDS = ("golden_answers", "reward_model.ground_truth.target", "answers", "answer")
SOURCE_FIELDS = ("data_source", "source")
NO_SOURCE = "unlabelled"
_VERL_SOURCE_PREFIX = "searchr1_"
_LIST_IN_A_STRING = re.compile(r"""\[\s*(['"]).*['"]\s*\]""", re.DOTALL)

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, slots=True)
class Question:
    text: str
    answers: tuple[str, ...]  # Any one of these is right.
    source: str  # The data set that the question comes from, in lower case.


def read_questions(path: Path) -> list[Question]:
    """The questions in the file's order."""
    return list(read_records(path, (*QUESTION_FIELDS, *ANSWER_FIELDS, *SOURCE_FIELDS), _question))


def warn_of_blank_answers(path: Path, questions: Iterable[Question]) -> None:
    """Such questions are kept, so that scores are averaged over the same questions as published ones."""
    if blank := [question.text for question in questions if not question.answers]:
        logger.warning(
            "%d of the questions in %s have only blank answers, and cannot be won. The first is %r.",
            len(blank),
            path,
            blank[0],
        )


def as_json_line(question: Question) -> str:
    record = {"question": question.text, "golden_answers": question.answers or [""], "data_source": question.source}
    return json.dumps(record) + "\n"


def _question(record: dict[str, Any]) -> Question:
    text = first_field(record, QUESTION_FIELDS)
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f'it has no text under "question" (its fields are {", ".join(record)})')
    answers = first_field(record, ANSWER_FIELDS)
    if answers in (None, "", []):
        raise ValueError(f'it has no answers under "golden_answers" (its fields are {", ".join(record)})')
    if not isinstance(answers, list):
        answers = [answers]
    if len(answers) == 1 and isinstance(answers[0], str) and _LIST_IN_A_STRING.fullmatch(answers[0].strip()):
        raise ValueError(f"its answer {answers[0]!r:.80} is a list written inside a string, and should be a JSON list")
    source = first_field(record, SOURCE_FIELDS) or NO_SOURCE
    if not isinstance(source, str):
        raise ValueError(f'its "data_source" is {source!r:.80}, which is not a name')
    return Question(
        text=clean_text(text).replace("\N{NO-BREAK SPACE}", " ").strip(),
        answers=tuple(spelling for answer in answers for spelling in _spellings(answer) if spelling),
        source=clean_text(source).strip().lower().removeprefix(_VERL_SOURCE_PREFIX) or NO_SOURCE,
    )


def _spellings(answer: Any) -> list[str]:
    """The texts that count as this answer."""
    if isinstance(answer, DecimalText | float) and math.isfinite(float(answer)):
        # Table libraries write the year 1984 as 1984.0, which would become 19840 once its punctuation is removed.
        number = float(answer)
        return [str(answer), str(int(number))] if number.is_integer() else [str(answer)]
    if isinstance(answer, int) and not isinstance(answer, bool):
        return [str(answer)]
    if not isinstance(answer, str):
        raise ValueError(f"its answer {answer!r:.80} is neither text nor a number")
    return [clean_text(answer).strip()]
