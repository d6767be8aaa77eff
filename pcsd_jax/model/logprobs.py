"""The one definition of a log-prob, shared by sampler, student, teacher, reference and entropy."""

import dataclasses
import functools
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


class Prefix(NamedTuple):
    """Text that the model has already read, and that every row of a batch follows."""

    memory: Any  # see `memory_shapes`
    length: Array  # [] how many of the padded entries are real


@dataclasses.dataclass(frozen=True)
class LanguageModel:
    """The decoder together with the definition of its next-token distribution."""

    spec: ModelSpec
    compute: Compute
    known_ids: int  # The tokenizer's size. The embedding's spare rows get no probability.
    temperature: float = 1.0

    def logits(self, hidden: Array, head: Array, temperature: Array | float) -> Array:
        """[tokens, vocab] from hidden states [tokens, width] and the head [vocab, width]."""
        logits = project(hidden, head, jnp.float32) / temperature
        return jnp.where(jnp.arange(len(head)) < self.known_ids, logits, MASKED)

    def forward(
        self, variables: Variables, pages: Pages, prefix: Prefix | None = None, length: Array | None = None
    ) -> Output:
        """Hidden states [tokens, width], and the head. Of a single row, also the memory of `length` tokens."""
        offset, memory = (prefix.length, prefix.memory) if prefix else (0, None)
        tree = tree_of(pages, self.compute.wave)
        recur = functools.partial(
            recur_over_pages, self.spec.delta_net, tree, len(pages.ids) if length is None else length
        )
        decoder = Decoder(self.spec, self.compute, functools.partial(attend, self.compute, pages, offset), recur)
        return cast(Output, decoder.apply(variables, pages.ids, offset + pages.positions, memory))

    def read_prefix(self, variables: Variables, ids: Array, length: Array) -> Prefix:
        """The first `length` of `ids` [padded], whose length is a multiple of PAGE."""
        return Prefix(self.forward(variables, single_row(ids), length=length).memory, length)

    def score(self, output: Output, pages: Pages, responses: Responses) -> tuple[Array, Array]:
        """The responses' log-probs and entropies, both [rows, T] and 0 in the padding, from the result of `forward`."""
        hidden, head, _ = output
        padding = 0, -len(pages.ids) % self.compute.logit_chunk
        inputs, next_ids = hidden[jnp.pad(responses.previous, padding)], pages.ids[jnp.pad(responses.tokens, padding)]
        scores = _score_chunks(self, inputs, head, next_ids, responses.count)
        logp, entropy = (jnp.where(responses.mask, values[responses.place], 0) for values in scores)
        return logp, entropy


def chunk_of(model: LanguageModel, x: Array, chunk: Array) -> Array:
    return lax.dynamic_slice_in_dim(x, chunk * model.compute.logit_chunk, model.compute.logit_chunk)


def for_each_chunk(model: LanguageModel, count: Array, body: Callable[[Array, T], T], start: T) -> T:
    size = model.compute.logit_chunk
    with jax.named_scope("logit_chunks"):
        return lax.fori_loop(0, (count + size - 1) // size, body, start)


# The number of chunks is known only at run time, and JAX cannot differentiate such a loop by itself.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _score_chunks(
    model: LanguageModel, hidden: Array, head: Array, next_ids: Array, count: Array
) -> tuple[Array, Array]:
    """Log-probs and entropies [tokens] of the first `count` of `next_ids` [tokens], given `hidden` [tokens, width].

    Logits exist for one chunk of tokens at a time.
    """
    return _forward(model, hidden, head, next_ids, count)[0]


def _forward(model: LanguageModel, hidden: Array, head: Array, next_ids: Array, count: Array) -> tuple[tuple, tuple]:
    size = model.compute.logit_chunk

    def one_chunk(chunk: Array, scores: Array) -> Array:
        logits = model.logits(chunk_of(model, hidden, chunk), head, model.temperature)
        peak = logits.max(axis=1)
        shifted = logits - peak[:, None]
        total = jnp.exp(shifted).sum(axis=1)
        logp = shifted[jnp.arange(size), chunk_of(model, next_ids, chunk)] - jnp.log(total)
        entropy = jnp.log(total) - jnp.sum(jnp.exp(shifted) * shifted, axis=1) / total
        return lax.dynamic_update_slice(scores, jnp.stack([logp, entropy, peak + jnp.log(total)]), (0, chunk * size))

    logp, entropy, normaliser = for_each_chunk(model, count, one_chunk, jnp.zeros((3, len(next_ids))))
    return (logp, entropy), (hidden, head, count, next_ids, entropy, normaliser)


def _backward(model: LanguageModel, saved: tuple[Array, ...], grads: tuple[Array, Array]) -> tuple:
    """∂logp/∂z = onehot − p and ∂H/∂z = −p (log p + H), from logits z that are computed again."""
    hidden, head, count, *by_token = saved
    size = model.compute.logit_chunk

    def one_chunk(chunk: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        next_id, entropy, normaliser, d_logp, d_entropy = (
            chunk_of(model, x, chunk)[:, None] for x in (*by_token, *grads)
        )
        inputs = chunk_of(model, hidden, chunk)
        logp = model.logits(inputs, head, model.temperature) - normaliser
        d_logits = d_logp * (jnp.arange(len(head)) == next_id) - jnp.exp(logp) * (d_logp + d_entropy * (logp + entropy))
        d_logits = (d_logits / model.temperature).astype(head.dtype)
        return (
            lax.dynamic_update_slice_in_dim(sums[0], matmul("tv,vd->td", d_logits, head), chunk * size, 0),
            sums[1] + matmul("tv,td->vd", d_logits, inputs, jnp.float32),
        )

    zeros = jnp.zeros_like(hidden), jnp.zeros(head.shape, jnp.float32)
    d_hidden, d_head = for_each_chunk(model, count, one_chunk, zeros)
    return d_hidden, d_head.astype(head.dtype), None, None


_score_chunks.defvjp(_forward, _backward)


# A function of the student's and the teacher's whole distributions, computed one chunk of logits at a time.
#
# The teacher's logits are never stored. They are computed again from its last hidden states and its head.


Divergence = Callable[[Array, Array], Array]  # two log-probs [tokens, known ids] → [tokens]


class LastLayer(NamedTuple):
    """What a model's logits are computed from."""

    hidden: Array  # [tokens, width]
    head: Array  # [vocab, width]


def divergences(
    model: LanguageModel,
    divergence: Divergence,
    responses: Responses,
    mask: Array,
    student: LastLayer,
    teacher: LastLayer,
) -> Array:
    """[rows, T], and 0 outside `mask` [rows, T]. Only the student gets a gradient.

    The student's hidden states are those of the pages. The teacher's are those of the masked tokens, row after row,
    and then padding up to whole chunks: rows can share a token and yet have different teachers.
    """
    row, step = jnp.nonzero(mask, size=len(teacher.hidden))
    inputs = student.hidden[responses.previous[responses.place[row, step]]]
    values = _in_chunks(model, divergence, LastLayer(inputs, student.head), teacher, mask.sum())
    return jnp.where(mask, values[jnp.cumsum(mask).reshape(mask.shape) - 1], 0)


def _logits(model: LanguageModel, layer: LastLayer, chunk: Array) -> Array:
    return model.logits(chunk_of(model, layer.hidden, chunk), layer.head, model.temperature)


def _of_logits(model: LanguageModel, divergence: Divergence, student: Array, teacher: Array) -> Array:
    # The embeddings' spare rows are cut off: the two models may have different numbers of them, and all are masked.
    return divergence(*(jax.nn.log_softmax(logits[:, : model.known_ids]) for logits in (student, teacher)))


# The number of chunks is known only at run time, and JAX cannot differentiate such a loop by itself.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _in_chunks(
    model: LanguageModel, divergence: Divergence, student: LastLayer, teacher: LastLayer, count: Array
) -> Array:
    def one_chunk(chunk: Array, values: Array) -> Array:
        found = _of_logits(model, divergence, _logits(model, student, chunk), _logits(model, teacher, chunk))
        return lax.dynamic_update_slice_in_dim(values, found.astype(values.dtype), chunk * len(found), 0)

    return for_each_chunk(model, count, one_chunk, jnp.zeros(len(teacher.hidden)))


def _divergence_forward(
    model: LanguageModel, divergence: Divergence, *inputs: LastLayer | Array
) -> tuple[Array, tuple]:
    return _in_chunks(model, divergence, *inputs), inputs


def _divergence_backward(model: LanguageModel, divergence: Divergence, saved: tuple, grads: Array) -> tuple:
    student, teacher, count = saved

    def one_chunk(chunk: Array, sums: LastLayer) -> LastLayer:
        target = _logits(model, teacher, chunk)
        found, backward = jax.vjp(lambda x: _of_logits(model, divergence, x, target), _logits(model, student, chunk))
        (d_logits,) = backward(chunk_of(model, grads, chunk).astype(found.dtype))
        # A divergence may have no finite slope at the padding, where the teacher's distribution is flat.
        is_real = chunk * len(found) + jnp.arange(len(found)) < count
        d_logits = jnp.where(is_real[:, None], d_logits / model.temperature, 0).astype(student.head.dtype)
        d_hidden = matmul("tv,vd->td", d_logits, student.head)
        return LastLayer(
            lax.dynamic_update_slice_in_dim(sums.hidden, d_hidden, chunk * len(found), 0),
            sums.head + matmul("tv,td->vd", d_logits, chunk_of(model, student.hidden, chunk), jnp.float32),
        )

    zeros = LastLayer(jnp.zeros_like(student.hidden), jnp.zeros(student.head.shape, jnp.float32))
    d_hidden, d_head = for_each_chunk(model, count, one_chunk, zeros)
    return LastLayer(d_hidden, d_head.astype(student.head.dtype)), None, None


_in_chunks.defvjp(_divergence_forward, _divergence_backward)
