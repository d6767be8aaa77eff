"""Turns the decoder's hidden states into log-probs, entropies and divergences.

The sampler, the student, the teacher and the reference all get their distribution from `LanguageModel.logits`. A whole
micro-batch's logits would not fit in memory, so they exist for one chunk of tokens at a time, and the backward pass
computes them again.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from pcsd_jax.model.attention import MASKED, attend
from pcsd_jax.model.decoder import Decoder, Output
from pcsd_jax.model.delta_net import recur_over_pages
from pcsd_jax.model.layers import Compute, matmul, project
from pcsd_jax.model.pages import Pages, Responses, single_row, tree_of
from pcsd_jax.model.spec import ModelSpec

T = TypeVar("T")
Variables = dict[str, dict]  # {"params": ...}, and {"lora": ...} beside it where there are adapters
Divergence = Callable[[Array, Array], Array]  # two log-probs [tokens, known ids] → [tokens]


class Prefix(NamedTuple):
    """Text that the model has already read, and that every row of a batch follows."""

    memory: Any  # see `memory_shapes`
    length: Array  # [] how many of the padded entries are real


class LastLayer(NamedTuple):
    """What a model's logits are computed from."""

    hidden: Array  # [tokens, width]
    head: Array  # [vocab, width]


@dataclasses.dataclass(frozen=True)
class LanguageModel:
    """The decoder together with the definition of its next-token distribution."""

    spec: ModelSpec
    compute: Compute
    known_ids: int  # The tokenizer's size. The embedding's spare rows get no probability.
    temperature: float = 1.0

    def logits(self, hidden: Array, head: Array, temperature: Array | float) -> Array:
        """Returns logits [tokens, vocab] from hidden states [tokens, width] and the head [vocab, width]."""
        logits = project(hidden, head, jnp.float32) / temperature
        return jnp.where(jnp.arange(len(head)) < self.known_ids, logits, MASKED)

    def forward(
        self, variables: Variables, pages: Pages, prefix: Prefix | None = None, length: Array | None = None
    ) -> Output:
        """Runs the decoder on the pages, after the prefix if there is one.

        If the pages are a single row, the output's memory is that of its first `length` tokens.
        """
        offset, memory = (prefix.length, prefix.memory) if prefix else (0, None)
        if prefix and self.compute.unrolled:
            memory = [jax.tree.map(operator.itemgetter(index), memory) for index in range(self.spec.periods)]
        tree = tree_of(pages, self.compute.wave)
        recur = functools.partial(
            recur_over_pages, self.spec.delta_net, tree, len(pages.ids) if length is None else length
        )
        decoder = Decoder(self.spec, self.compute, functools.partial(attend, self.compute, pages, offset), recur)
        return cast(Output, decoder.apply(variables, pages.ids, offset + pages.positions, memory))

    def read_prefix(self, variables: Variables, ids: Array, length: Array) -> Prefix:
        """Reads the first `length` of `ids`, which are padded to a multiple of PAGE."""
        memory = self.forward(variables, single_row(ids), length=length).memory
        return Prefix(jax.tree.map(lambda *x: jnp.stack(x), *memory) if self.compute.unrolled else memory, length)

    def score(self, output: Output, pages: Pages, responses: Responses) -> tuple[Array, Array]:
        """Returns the responses' log-probs and entropies from `forward`'s output. Both are [rows, T], padded with 0."""
        hidden, head, _ = output
        padding = 0, -len(pages.ids) % self.compute.logit_chunk
        inputs, next_ids = hidden[jnp.pad(responses.previous, padding)], pages.ids[jnp.pad(responses.tokens, padding)]
        scores = _score_chunks(self, LastLayer(inputs, head), next_ids, responses.count)
        logp, entropy = (jnp.where(responses.mask, values[responses.place], 0) for values in scores)
        return logp, entropy


def divergences(
    model: LanguageModel,
    divergence: Divergence,
    responses: Responses,
    mask: Array,
    student: LastLayer,
    teacher: LastLayer,
) -> Array:
    """Compares the two whole distributions at each token of `mask` [rows, T]. Only the student gets a gradient.

    The student's hidden states are those of the pages. The teacher's are those of the masked tokens, row after row,
    and then padding up to whole chunks: rows can share a token and yet have different teachers.
    """
    row, step = jnp.nonzero(mask, size=len(teacher.hidden))
    inputs = student.hidden[responses.previous[responses.place[row, step]]]
    values = _divergence_chunks(model, divergence, LastLayer(inputs, student.head), teacher, mask.sum())
    return jnp.where(mask, values[jnp.cumsum(mask).reshape(mask.shape) - 1], 0)


# The number of chunks is known only at run time, and JAX cannot differentiate such a loop. So both of the functions
# below have their own backward pass.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _score_chunks(model: LanguageModel, layer: LastLayer, next_ids: Array, count: Array) -> tuple[Array, Array]:
    """Returns the log-probs of the first `count` of `next_ids` [tokens], and the entropies there."""
    return _score_forward(model, layer, next_ids, count)[0]


def _score_forward(model: LanguageModel, layer: LastLayer, next_ids: Array, count: Array) -> tuple[tuple, tuple]:
    size = model.compute.logit_chunk

    def one_chunk(chunk: Array, scores: Array) -> Array:
        logits = _logits(model, layer, chunk)
        peak = logits.max(axis=1)
        shifted = logits - peak[:, None]
        total = jnp.exp(shifted).sum(axis=1)
        logp = shifted[jnp.arange(size), _chunk_of(model, next_ids, chunk)] - jnp.log(total)
        entropy = jnp.log(total) - jnp.sum(jnp.exp(shifted) * shifted, axis=1) / total
        return lax.dynamic_update_slice(scores, jnp.stack([logp, entropy, peak + jnp.log(total)]), (0, chunk * size))

    logp, entropy, normaliser = _for_each_chunk(model, count, one_chunk, jnp.zeros((3, len(next_ids))))
    return (logp, entropy), (layer, count, next_ids, entropy, normaliser)


def _score_backward(model: LanguageModel, saved: tuple, grads: tuple[Array, Array]) -> tuple:
    """For logits z, ∂logp/∂z = onehot − p and ∂H/∂z = −p (log p + H)."""
    layer, count, *by_token = saved

    def d_logits(chunk: Array) -> Array:
        next_id, entropy, normaliser, d_logp, d_entropy = (
            _chunk_of(model, x, chunk)[:, None] for x in (*by_token, *grads)
        )
        logp = _logits(model, layer, chunk) - normaliser
        is_next = jnp.arange(len(layer.head)) == next_id
        return d_logp * is_next - jnp.exp(logp) * (d_logp + d_entropy * (logp + entropy))

    return _layer_gradient(model, layer, count, d_logits), None, None


_score_chunks.defvjp(_score_forward, _score_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _divergence_chunks(
    model: LanguageModel, divergence: Divergence, student: LastLayer, teacher: LastLayer, count: Array
) -> Array:
    def one_chunk(chunk: Array, values: Array) -> Array:
        found = _compare(model, divergence, _logits(model, student, chunk), _logits(model, teacher, chunk))
        return lax.dynamic_update_slice_in_dim(values, found.astype(values.dtype), chunk * len(found), 0)

    return _for_each_chunk(model, count, one_chunk, jnp.zeros(len(teacher.hidden)))


def _divergence_backward(model: LanguageModel, divergence: Divergence, saved: tuple, grads: Array) -> tuple:
    student, teacher, count = saved

    def d_logits(chunk: Array) -> Array:
        target = _logits(model, teacher, chunk)
        found, backward = jax.vjp(lambda x: _compare(model, divergence, x, target), _logits(model, student, chunk))
        # A divergence may have no finite slope at the padding, where the teacher's distribution is flat.
        is_real = chunk * len(found) + jnp.arange(len(found)) < count
        return jnp.where(is_real[:, None], backward(_chunk_of(model, grads, chunk).astype(found.dtype))[0], 0)

    return _layer_gradient(model, student, count, d_logits), None, None


_divergence_chunks.defvjp(lambda *inputs: (_divergence_chunks(*inputs), inputs[2:]), _divergence_backward)


def _compare(model: LanguageModel, divergence: Divergence, student: Array, teacher: Array) -> Array:
    # The embeddings' spare rows are cut off: the two models may have different numbers of them, and all are masked.
    return divergence(*(jax.nn.log_softmax(logits[:, : model.known_ids]) for logits in (student, teacher)))


def _layer_gradient(model: LanguageModel, layer: LastLayer, count: Array, d_logits: Callable) -> LastLayer:
    """Returns the gradients of the hidden states and the head. `d_logits(chunk)` gives that of a chunk's logits."""

    def one_chunk(chunk: Array, sums: LastLayer) -> LastLayer:
        grad = (d_logits(chunk) / model.temperature).astype(layer.head.dtype)
        return LastLayer(
            lax.dynamic_update_slice_in_dim(sums.hidden, matmul("tv,vd->td", grad, layer.head), chunk * len(grad), 0),
            sums.head + matmul("tv,td->vd", grad, _chunk_of(model, layer.hidden, chunk), jnp.float32),
        )

    zeros = LastLayer(jnp.zeros_like(layer.hidden), jnp.zeros(layer.head.shape, jnp.float32))
    d_hidden, d_head = _for_each_chunk(model, count, one_chunk, zeros)
    return LastLayer(d_hidden, d_head.astype(layer.head.dtype))


def _logits(model: LanguageModel, layer: LastLayer, chunk: Array) -> Array:
    return model.logits(_chunk_of(model, layer.hidden, chunk), layer.head, model.temperature)


def _chunk_of(model: LanguageModel, x: Array, chunk: Array) -> Array:
    return lax.dynamic_slice_in_dim(x, chunk * model.compute.logit_chunk, model.compute.logit_chunk)


def _for_each_chunk(model: LanguageModel, count: Array, body: Callable[[Array, T], T], start: T) -> T:
    size = model.compute.logit_chunk
    with jax.named_scope("logit_chunks"):
        return lax.fori_loop(0, (count + size - 1) // size, body, start)
