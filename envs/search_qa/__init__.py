"""Search-QA (Jin et al., 2025): the agent answers a question after a few searches of a corpus. The rules are SDAR's."""

import functools
import hashlib
import json
import logging
import re
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from pcsd_jax.envs.overlap import without_held_out
from pcsd_jax.envs.protocol import Observation, Step, Task, valid_unicode
from pcsd_jax.envs.search_qa import data
from pcsd_jax.envs.search_qa.data import SPLITS
from pcsd_jax.envs.search_qa.index import PassageIndex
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
_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")

logger = logging.getLogger(__name__)


class SearchQA:
    """A task is a question, and its type is the data set that the question comes from.

    Nothing is read until tasks are listed or played.
    """

    template = Path(__file__).with_name("prompt.txt")
    skills_dir = Path(__file__).with_name("skills")
    validation_splits: tuple[str, ...] = ("test",)
    stop_strings = ("</search>", "</answer>")
    sample_actions = ("<search>the first name in history</search>", "<answer>unknown</answer>")

    def __init__(
        self, data_dir: str = "", retriever_url: str = "", retriever_wait: float = 90.0, passages: int = 3
    ) -> None:
        if not retriever_wait > 0:
            raise UserError(f"env.retriever_wait is {retriever_wait}. Make it positive.")
        if not 1 <= passages <= MAX_PASSAGES:
            raise UserError(f"env.passages is {passages}. Make it from 1 to {MAX_PASSAGES:,}.")
        self._data_dir, self._passages = data_dir, passages
        self._server = RetrievalServer(retriever_url, retriever_wait) if retriever_url else None
        # A server may rank near-ties differently from one request to the next.
        self.replayable = self._server is None
        # Any other source is added when its questions are read.
        self.type_labels = dict(PUBLISHED_SOURCES)
        self._questions = functools.cache(lambda split: data.read_questions(data.questions_file(data_dir, split)))
        self._keeps_shared_questions = False
        self._tasks: dict[str, list[Task]] = {}

    @classmethod
    def parse(cls, reply: str) -> tuple[str, bool]:
        """Returns the action (`<search>query</search>`, `<answer>text</answer>` or "") and whether its format is valid.

        A search wins over an answer. The format is valid if there is an action and the reply has just one opening tag.
        """
        end = next((reply.index(tag) + len(tag) for tag in cls.stop_strings if tag in reply), len(reply))
        kind, argument = _find_action(reply[:end])
        if not kind:
            return "", False
        return f"<{kind}>{argument}</{kind}>", len(re.findall("<search>|<answer>", reply, re.IGNORECASE)) == 1

    @staticmethod
    def format_history(steps: Sequence[Step]) -> str:
        return "\n\n".join(f"Step {step.number}:{step.action} {step.result}" for step in steps) or "none"

    def tasks(self, split: str) -> Sequence[Task]:
        """A task's id is its split and its question's number in the file, and its data is the right answers.

        The trainer calls this before it starts the actors. So the first call also builds the index, or checks that
        the server answers, while no actor's time-out is running.
        """
        if split not in SPLITS:
            raise UserError(f"Search-QA has no split {split!r}. Choose one of: {', '.join(SPLITS)}.")
        if not self._tasks:
            self._retriever.check()
        if split not in self._tasks:
            questions = self._questions(split)
            # Such questions are kept, so that scores are averaged over the same questions as published ones.
            if blank := [question.text for question in questions if not question.answers]:
                message = "%d %s questions have only blank answers, and cannot be won. The first is %r."
                logger.warning(message, len(blank), split, blank[0])
            for source in sorted({question.source for question in questions}):
                self.type_labels.setdefault(source, source)
            tasks = [
                Task(f"{split}-{number}", question.source, question.text, data=question.answers)
                for number, question in enumerate(questions, 1)
            ]
            if split == "train" and not self._keeps_shared_questions:
                tasks = without_held_out(tasks, (x.text for x in self._questions("test")), lambda task: task.text)
            self._tasks[split] = tasks
        return self._tasks[split]

    def split_as_in(self, options: Mapping[str, object], is_old: bool) -> None:
        """Earlier releases trained on test questions too, and a run that they started must resume on the same tasks."""
        self._keeps_shared_questions = is_old

    def fingerprint(self, split: str) -> str:
        """Hashes the split's questions and answers, and the passages if they are local."""
        digest = hashlib.sha256()
        for question in self._questions(split):
            digest.update(question.json_line().encode())
        if isinstance(self._retriever, PassageIndex):
            digest.update(self._retriever.digest.encode())
        return digest.hexdigest()[:16]

    def open(self, task: Task) -> "SearchGame":
        return SearchGame(task.text, task.data, self._search)

    def _search(self, query: str) -> list[str]:
        """A server that is down stops the run. One that fails only on this query must cost no more than the episode."""
        try:
            return self._retriever.search(query, self._passages)
        except UserError as error:
            self._retriever.check()
            raise RuntimeError(str(error)) from error

    @functools.cached_property
    def _retriever(self) -> PassageIndex | RetrievalServer:
        return self._server or PassageIndex(data.corpus_file(self._data_dir))


class SearchGame:
    """Ends on an answer, unless env.max_turns ends it first. `search` maps a query to the best passages."""

    def __init__(self, question: str, answers: Sequence[str], search: Callable[[str], Sequence[str]]) -> None:
        self._question, self._answers, self._search = question, answers, search

    def reset(self) -> Observation:
        return Observation(self._question, "", ())

    def step(self, action: str) -> Observation:
        kind, argument = _find_action(action)
        if kind == "answer":
            score = exact_match(argument, self._answers)
            return Observation(self._question, "", (), done=True, won=score == 1, score=score)
        return Observation(self._question, self._information(argument) if kind else "", (), accepted=bool(kind))

    def close(self) -> None:
        pass

    def _information(self, query: str) -> str:
        # Some servers fail on an empty query, and a model's reply must not make its episode fail.
        passages = self._search(valid_unicode(query)) if query else []
        lines = "".join(f"Doc {number}: {passage.strip()}\n" for number, passage in enumerate(passages, 1))
        # An answer that is copied from an escape such as \u00eb would score 0.
        return f"<information>{json.dumps({'result': lines}, ensure_ascii=False)}</information>"


def exact_match(prediction: str, targets: str | Iterable[str]) -> float:
    """Returns 1.0 if the prediction equals any target, and 0.0 if not.

    Both are first lower-cased, and lose their ASCII punctuation, the articles a, an and the, and extra white space.
    """
    if isinstance(targets, str):
        targets = [targets]
    return float(normalised(prediction) in map(normalised, targets))


def normalised(text: str) -> str:
    text = text.lower().translate(_WITHOUT_PUNCTUATION)
    return " ".join(_ARTICLE.sub(" ", text).split())


def _find_action(text: str) -> tuple[str, str]:
    """Returns the kind and the content of the first search, or else the first answer, or else two empty strings."""
    for kind in ("search", "answer"):
        if block := re.search(f"<{kind}>(.*?)</{kind}>", text, re.IGNORECASE | re.DOTALL):
            return kind, block[1].strip()
    return "", ""


def prepare(data_dir: str | Path = "") -> Path:
    """Fetches the splits that the folder lacks, checks both, indexes any corpus, and returns the folder."""
    folder = data.data_folder(data_dir)
    data.fetch_missing_questions(folder)
    for split in SPLITS:
        data.read_questions(data.questions_file(folder, split))
    if corpus := data.find_file(folder, "corpus"):
        PassageIndex(corpus)
    return folder
