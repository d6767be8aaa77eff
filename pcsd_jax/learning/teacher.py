"""The teacher: it scores the student's responses after text that the student did not see."""

import collections
from collections.abc import Collection, Mapping

import numpy as np

from pcsd_jax.episodes import Context, Turn, View
from pcsd_jax.learning.packing import Row
from pcsd_jax.learning.scoring import Scorer
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.logprobs import Prefix, Variables


class Teacher:
    """Scores turns in contexts. It keeps its last `kept_prefixes` of `skills`, so give 0 if its weights change."""

    def __init__(self, scorer: Scorer, chat: Chat, skills: Collection[str], kept_prefixes: int) -> None:
        self._scorer, self._chat, self._skills, self._kept_prefixes = scorer, chat, frozenset(skills), kept_prefixes
        self._prefixes: collections.OrderedDict[str, Prefix | None] = collections.OrderedDict()

    def score(
        self, variables: Variables, contexts: Mapping[Turn, Mapping[str, Context]]
    ) -> dict[Turn, dict[str, View]]:
        weights = self._scorer.prepare(variables)
        views: dict[Turn, dict[str, View]] = {turn: {} for turn in contexts}
        for text, rows in self._by_prefix(contexts).items():
            scores = self._scorer.score(weights, list(rows), self._prefix(weights, text))
            for row, (turn, name) in rows.items():
                views[turn][name] = View(contexts[turn][name], *scores[row])
        return views

    def _by_prefix(self, contexts: Mapping[Turn, Mapping[str, Context]]) -> dict[str, dict[Row, tuple[Turn, str]]]:
        """The rows to score, by the text that is read once in front of them.

        Each such text takes calls of its own. That pays for the library's skills, and for a text whose copies would
        fill a micro-batch. Any other text becomes part of its rows, which are all scored together.
        """
        row_tokens = collections.Counter[str]()
        for turn, named in contexts.items():
            for context in named.values():
                row_tokens[context.before_template] += turn.length
        devices, bin_tokens = self._scorer.feeder.packer.devices, self._scorer.feeder.packer.shapes[0].tokens
        # The rows in a bin share their beginning, so a text is copied once for each bin.
        copied = {text: len(self._chat.prefix(text)) * tokens / bin_tokens for text, tokens in row_tokens.items()}
        shared = self._skills | {text for text, tokens in copied.items() if tokens >= devices * bin_tokens}

        by_prefix: dict[str, dict[Row, tuple[Turn, str]]] = collections.defaultdict(dict)
        for turn, named in contexts.items():
            for name, context in named.items():
                text = context.before_template
                prefix_ids, prompt_ids = self._chat.in_context(turn.prompt_ids, context)
                if text not in shared:
                    text, prompt_ids = "", np.concatenate([prefix_ids, prompt_ids])
                by_prefix[text][Row(prompt_ids, turn.response_ids)] = turn, name
        return by_prefix

    def _prefix(self, weights: Variables, text: str) -> Prefix | None:
        if text in self._prefixes:
            prefix = self._prefixes.pop(text)
        else:
            prefix = self._scorer.read_prefix(weights, self._chat.prefix(text))
        if text in self._skills:  # Another text may be of any length, and seldom comes again.
            self._prefixes[text] = prefix
        if len(self._prefixes) > self._kept_prefixes:
            self._prefixes.popitem(last=False)
        return prefix
