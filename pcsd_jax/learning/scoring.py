"""Scores the sampled responses without gradients, as the KL reference, the old policy or the teacher."""

import collections
import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pcsd_jax.episodes import Context, Turn, View
from pcsd_jax.hardware.compiling import Call, Program
from pcsd_jax.hardware.layout import AXIS, EACH, SAME, STACK, placed, role_of, unstacked, weight_path
from pcsd_jax.learning.packing import Collator, Row
from pcsd_jax.learning.samples import TeacherTargets
from pcsd_jax.learning.step import map_over_devices
from pcsd_jax.model.attention import TILE
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.logprobs import LanguageModel, Prefix, Variables
from pcsd_jax.model.pages import Pages, Responses
from pcsd_jax.model.spec import memory_shapes


@dataclasses.dataclass(frozen=True)
class HiddenStates:
    """A micro-batch's last hidden states. Rows share tokens, but index them as if they were [devices, rows, T]."""

    distinct: np.ndarray  # [devices, tokens, width]
    place: np.ndarray  # [devices, rows, T] as in `Responses`

    def __getitem__(self, index: tuple) -> np.ndarray:
        return self.distinct[index[0], self.place[index]]


class Scores(NamedTuple):
    logp: np.ndarray  # [response]
    entropy: np.ndarray  # [response]
    hidden: Any = None  # [response, width] the last layer's, if they were asked for


class Scorer:
    """Computes log-probs with any weights that have the structure of `variables`.

    Under fsdp every micro-batch gathers all the weights again. With `whole_weights`, each device holds a whole copy
    while it scores, which takes more memory and leaves the links idle. Unrolled layers need that copy too.
    `longest_skills` counts tokens. With `keeps_hidden`, it also returns what a method's `divergence` needs.
    """

    def __init__(
        self,
        model: LanguageModel,
        collator: Collator,
        variables: Variables,
        whole_weights: bool,
        longest_skills: int,
        keeps_hidden: bool = False,
    ) -> None:
        layout, dtype = collator.layout, model.compute.dtype
        self.model, self.collator, self._longest_skills = model, collator, longest_skills
        self.targets = TeacherTargets(model, layout, collator.max_response) if keeps_hidden else None
        self.weight_shapes = layout.sharded_shapes(variables, dtype)
        unrolled, sharded = model.compute.unrolled and whole_weights, model.compute.sharded and not whole_weights
        compute = dataclasses.replace(model.compute, unrolled=unrolled, sharded=sharded, remat=None)
        model = dataclasses.replace(model, compute=compute)
        if whole_weights:
            shapes = jax.eval_shape(unstacked, self.weight_shapes) if unrolled else self.weight_shapes
            self.weight_shapes = placed(shapes, layout.same)

        def score(weights: Variables, pages: Pages, responses: Responses, prefix: Prefix | None) -> tuple[Scores]:
            output = model.forward(weights, pages, prefix)
            hidden = (output.hidden[responses.previous], responses.place) if keeps_hidden else None
            return (lax.all_gather(Scores(*model.score(output, pages, responses), hidden), AXIS),)  # type: ignore[arg-type]

        def read_prefix(weights: Variables, ids: Array, length: Array) -> tuple[Prefix]:
            return (model.read_prefix(weights, ids, length),)

        def gathered(weight: Array) -> Array:
            return lax.with_sharding_constraint(weight.astype(dtype), layout.same)

        def converted(keys: jax.tree_util.KeyPath, weight: Array) -> Array:
            if not whole_weights:
                return weight.astype(dtype)
            # Stacked matrices go layer by layer. A TPU would otherwise gather into a second whole copy first.
            path = weight_path(keys)
            return lax.map(gathered, weight) if STACK in path and role_of(path).fsdp_axes else gathered(weight)

        def convert(variables: Variables) -> Variables:
            return jax.tree.map_with_path(converted, unstacked(variables) if unrolled else variables)

        specs = jax.tree.map(lambda x: x.sharding.spec, self.weight_shapes)
        self._score = map_over_devices(layout, score, (specs, EACH, EACH, SAME), (SAME,))
        self._read_prefix = map_over_devices(layout, read_prefix, (specs, EACH, EACH), (SAME,))
        self._convert = Program(jax.jit(convert, out_shardings=jax.tree.map(lambda x: x.sharding, self.weight_shapes)))

    def logp(self, variables: Variables, turns: Sequence[Turn]) -> dict[Turn, np.ndarray]:
        """Returns the log-probs [response] of each turn's response after its own prompt."""
        rows = {Row(turn.prompt_ids, turn.response_ids): turn for turn in turns}
        scores = self.score(self.prepare(variables), list(rows))
        return {turn: scores[row].logp for row, turn in rows.items()}

    def prepare(self, variables: Variables) -> Variables:
        """Returns the weights in the dtype and the sharding that `score` takes. It copies them only if it must."""
        return self._convert(variables) if self._needs_copy(variables) else variables

    def read_prefix(self, weights: Variables, ids: np.ndarray) -> Prefix | None:
        """Computes the keys and values of `ids` [length] once, for all the rows that follow them."""
        if not len(ids):
            return None
        padded = np.pad(ids, (0, self._padded_length(len(ids)) - len(ids))).astype(np.int32)
        inputs = self.collator.distribute([(padded, np.int32(len(ids)))] * len(self.collator.layout.devices))
        return self._read_prefix(weights, *inputs)[0]

    def score(self, weights: Variables, rows: Sequence[Row], prefix: Prefix | None = None) -> dict[Row, Scores]:
        def by_row(scores: Scores) -> Scores:
            return scores._replace(hidden=HiddenStates(*scores.hidden)) if scores.hidden else scores

        return self.collator.run(rows, lambda _, *batch: self._score(weights, *batch, prefix)[0], by_row)

    def prefix_shapes(self) -> Prefix:
        memory = memory_shapes(self.model.spec, self._padded_length(self._longest_skills), self.model.compute.dtype)
        return placed(Prefix(memory, jax.ShapeDtypeStruct((), jnp.int32)), self.collator.layout.same)  # type: ignore[arg-type]

    def calls(self, name: str, variables: Variables, with_prefix: bool) -> list[Call]:
        """Lists the programs to compile ahead. Those named `name` are in the order of `packer.shapes`."""
        prefix = self.prefix_shapes() if with_prefix else None
        calls = [
            Call(name, self._score, (self.weight_shapes, *self.collator.abstract_batch(shape), prefix))
            for shape in self.collator.packer.shapes
        ]
        if with_prefix:
            ids = self.collator.abstract((np.zeros(self._padded_length(self._longest_skills), np.int32), np.int32(0)))
            calls.append(Call("read prefix", self._read_prefix, (self.weight_shapes, *ids)))
        if self._needs_copy(variables):
            calls.append(Call("copy weights", self._convert, (variables,), has_layers=False))
        return calls

    def _needs_copy(self, variables: Variables) -> bool:
        if STACK not in self.weight_shapes["params"]:  # The layers are unrolled.
            return True
        pairs = zip(jax.tree.leaves(variables), jax.tree.leaves(self.weight_shapes), strict=True)
        return any(x.dtype != to.dtype or not x.sharding.is_equivalent_to(to.sharding, x.ndim) for x, to in pairs)

    def _padded_length(self, length: int) -> int:
        """Doubles the usual length until the prefix fits, because each padded length needs programs of its own."""
        padded = TILE * max(math.ceil(self._longest_skills / TILE), 1)
        while padded < length:
            padded *= 2
        return padded


class Teacher:
    """Scores each turn's response after the student's prompt, to which `Chat.in_context` has added a context.

    It caches the keys and values of up to `kept_prefixes` texts of `skills`, so that must be 0 if its weights change.
    """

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
        """Groups the rows to score by the text that is read once in front of them.

        Each such text takes calls of its own. That is worth it for skill texts, which many rows share, and for a text
        whose copies would fill a micro-batch. Any other text becomes part of its rows, which are scored together.
        """
        row_tokens = collections.Counter[str]()
        for turn, named in contexts.items():
            for context in named.values():
                row_tokens[context.before_template] += turn.length
        devices, bin_tokens = self._scorer.collator.packer.devices, self._scorer.collator.packer.shapes[0].tokens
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
