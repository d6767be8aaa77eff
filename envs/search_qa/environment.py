"""Search-QA as the trainer sees it."""

import functools
import hashlib
import threading
from collections.abc import Sequence
from pathlib import Path

from pcsd_jax.envs.overlap import warn_of_shared_questions
from pcsd_jax.envs.protocol import Task
from pcsd_jax.envs.search_qa import actions
from pcsd_jax.envs.search_qa.data import SPLITS, corpus_file, questions_file
from pcsd_jax.envs.search_qa.game import SearchGame
from pcsd_jax.envs.search_qa.index import PassageIndex
from pcsd_jax.envs.search_qa.questions import Question, as_json_line, read_questions, warn_of_blank_answers
from pcsd_jax.envs.search_qa.server import RetrievalServer
from pcsd_jax.errors import UserError

MAX_PASSAGES = 10_000
PUBLISHED_SOURCES = {
    "nq": "NQ",
    "triviaqa": "TriviaQA",
    "popqa": "PopQA",
    "hotpotqa": "HotpotQA",
    "2wikimultihopqa": "2Wiki",
    "musique": "MuSiQue",
    "bamboogle": "Bamboogle",
}


class SearchQA:
    """A task is a question, and its type is the data set that the question comes from.

    Nothing is read until tasks are listed or played.
    """

    template = Path(__file__).with_name("prompt.txt")
    skills_dir = Path(__file__).with_name("skills")
    validation_splits: tuple[str, ...] = ("test",)

    parse = staticmethod(actions.parse_reply)
    format_history = staticmethod(actions.format_history)
    stop_strings = actions.STOP_STRINGS

    # These two are for check_environment. Nonsense is not forgiven, since it uses up one of the game's turns.
    sample_actions = ("<search>the first name in history</search>", "<answer>unknown</answer>")
    forgives_nonsense = False

    def __init__(
        self,
        data_dir: str = "",
        retriever_url: str = "",
        retriever_wait: float = 90.0,
        passages: int = 3,
        turn_limit: int = 4,
    ) -> None:
        for name, value in {"retriever_wait": retriever_wait, "passages": passages, "turn_limit": turn_limit}.items():
            if not value > 0:
                raise UserError(f"env.{name} is {value}. Make it positive.")
        if passages > MAX_PASSAGES:
            raise UserError(f"env.passages is {passages}. Make it at most {MAX_PASSAGES:,}.")
        self._data_dir, self._passages, self._turn_limit = data_dir, passages, turn_limit
        self._server = RetrievalServer(retriever_url, retriever_wait) if retriever_url else None
        # A server may rank near-ties differently from one request to the next.
        self.replayable = self._server is None
        # Any other source is added when its questions are read.
        self.type_labels = dict(PUBLISHED_SOURCES)
        self._questions = functools.cache(self._read_questions)
        self._reading = threading.Lock()  # Without it, every thread of an actor would read the file at first.
        self._tasks: dict[str, list[Task]] = {}

    def tasks(self, split: str) -> Sequence[Task]:
        """A task's id is its split and the number of its question in the file, counted from 1.

        The trainer calls this before it starts the actors. So the first call also builds the index, or checks that
        the server answers, while no actor's time-out is running.
        """
        if split not in SPLITS:
            raise UserError(f"Search-QA has no split {split!r}. Choose one of: {', '.join(SPLITS)}.")
        if not self._tasks:
            self._retriever.check()
        if split not in self._tasks:
            questions = self._questions(split)
            warn_of_blank_answers(questions_file(self._data_dir, split), questions)
            for source in sorted({question.source for question in questions}):
                self.type_labels.setdefault(source, source)
            self._tasks[split] = [
                Task(f"{split}-{number}", question.source, question.text)
                for number, question in enumerate(questions, 1)
            ]
        return self._tasks[split]

    def check_splits(self, splits: Sequence[str]) -> None:
        if {"train", "test"} <= set(splits):
            train, test = ([question.text for question in self._questions(split)] for split in ("train", "test"))
            warn_of_shared_questions(train, test)

    def fingerprint(self, split: str) -> str:
        """A digest of the split's questions and answers, and of the passages if they are local."""
        digest = hashlib.sha256()
        for question in self._questions(split):
            digest.update(as_json_line(question).encode())
        if isinstance(self._retriever, PassageIndex):
            digest.update(self._retriever.digest.encode())
        return digest.hexdigest()[:16]

    def open(self, task: Task) -> SearchGame:
        split, _, number = task.id.rpartition("-")
        with self._reading:
            questions = self._questions(split) if split in SPLITS else []
        if not number.isdecimal() or not 1 <= int(number) <= len(questions):
            raise UserError(f"Search-QA has no task {task.id!r}. Use the data folder that the task came from.")
        return SearchGame(questions[int(number) - 1], self._search, self._turn_limit)

    @functools.cached_property
    def _retriever(self) -> PassageIndex | RetrievalServer:
        return self._server or PassageIndex(corpus_file(self._data_dir))

    def _search(self, query: str) -> list[str]:
        return self._retriever.search(query, self._passages)

    def _read_questions(self, split: str) -> list[Question]:
        return read_questions(questions_file(self._data_dir, split))
