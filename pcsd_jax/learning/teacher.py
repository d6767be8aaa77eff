"""The teacher: it scores the student's responses after text that the student did not see."""

import collections
from collections.abc import Mapping

from pcsd_jax.episodes import Context, Turn, View
from pcsd_jax.learning.packing import Row
from pcsd_jax.learning.scoring import Scorer
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.logprobs import Prefix, Variables


class Teacher:
    """Scores turns in contexts. It keeps the last `kept_prefixes` that it has read, so give 0 if its weights change."""

    def __init__(self, scorer: Scorer, chat: Chat, kept_prefixes: int) -> None:
        self._scorer, self._chat, self._kept_prefixes = scorer, chat, kept_prefixes
        self._prefixes: collections.OrderedDict[str, Prefix | None] = collections.OrderedDict()

    def score(
        self, variables: Variables, contexts: Mapping[Turn, Mapping[str, Context]]
    ) -> dict[Turn, dict[str, View]]:
        by_prefix: dict[str, dict[Row, tuple[Turn, str]]] = collections.defaultdict(dict)
        for turn, named in contexts.items():
            for name, context in named.items():
                _, prompt_ids = self._chat.in_context(turn.prompt_ids, context)
                by_prefix[context.before_template][Row(prompt_ids, turn.response_ids)] = turn, name

        weights = self._scorer.prepare(variables)
        views: dict[Turn, dict[str, View]] = {turn: {} for turn in contexts}
        for text, rows in by_prefix.items():
            scores = self._scorer.score(weights, list(rows), self._prefix(weights, text))
            for row, (turn, name) in rows.items():
                views[turn][name] = View(contexts[turn][name], *scores[row])
        return views

    def _prefix(self, weights: Variables, text: str) -> Prefix | None:
        if text in self._prefixes:
            prefix = self._prefixes.pop(text)
        else:
            prefix = self._scorer.read_prefix(weights, self._chat.prefix(text))
        self._prefixes[text] = prefix
        if len(self._prefixes) > self._kept_prefixes:
            self._prefixes.popitem(last=False)
        return prefix
