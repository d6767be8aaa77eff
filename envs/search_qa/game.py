"""One question's episode, and the rule by which its answer is scored."""

import json
import re
import string
from collections.abc import Callable, Iterable, Sequence

from pcsd_jax.envs.protocol import Observation, valid_unicode
from pcsd_jax.envs.search_qa.actions import ANSWER, SEARCH, find_action
from pcsd_jax.envs.search_qa.questions import Question

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")


class SearchGame:
    """Ends on an answer, or after `turn_limit` actions. `search` maps a query to the best passages."""

    def __init__(self, question: Question, search: Callable[[str], Sequence[str]], turn_limit: int) -> None:
        self._question, self._search, self._turn_limit = question, search, turn_limit
        self._turns = 0

    def reset(self) -> Observation:
        self._turns = 0
        return Observation(self._question.text, "", ())

    def step(self, action: str) -> Observation:
        self._turns += 1
        goal = self._question.text
        kind, argument = find_action(action)
        if kind == ANSWER:
            score = exact_match(argument, self._question.answers)
            return Observation(goal, "", (), done=True, won=score == 1, score=score)
        # The agent could not use the results of a search on its last turn, so that search is not run.
        is_last_turn = self._turns >= self._turn_limit
        text = self._information(argument) if kind == SEARCH and not is_last_turn else ""
        return Observation(goal, text, (), accepted=kind == SEARCH, done=is_last_turn)

    def close(self) -> None:
        pass

    def _information(self, query: str) -> str:
        # Some servers fail on an empty query, and a model's reply must never stop the run.
        passages = self._search(valid_unicode(query)) if query else []
        lines = "".join(f"Doc {number}: {passage.strip()}\n" for number, passage in enumerate(passages, 1))
        # An answer that is copied from an escape such as \u00eb would score 0.
        return f"<information>{json.dumps({'result': lines}, ensure_ascii=False)}</information>"


def exact_match(prediction: str, targets: str | Iterable[str]) -> float:
    """1.0 if the prediction equals any target, and 0.0 if not.

    Both are first lower-cased, and lose their ASCII punctuation, the articles a, an and the, and extra white space.
    """
    if isinstance(targets, str):
        targets = [targets]
    return float(normalised(prediction) in map(normalised, targets))


def normalised(text: str) -> str:
    text = text.lower().translate(_WITHOUT_PUNCTUATION)
    return " ".join(_ARTICLE.sub(" ", text).split())
