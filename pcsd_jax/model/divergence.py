"""A function of the student's and the teacher's whole distributions, computed one chunk of logits at a time.

The teacher's logits are never stored. They are computed again from its last hidden states and its head.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pcsd_jax.model.layers import matmul
from pcsd_jax.model.logprobs import LanguageModel, chunk_of, for_each_chunk
from pcsd_jax.model.pages import Responses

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


def _forward(model: LanguageModel, divergence: Divergence, *inputs: LastLayer | Array) -> tuple[Array, tuple]:
    return _in_chunks(model, divergence, *inputs), inputs


def _backward(model: LanguageModel, divergence: Divergence, saved: tuple, grads: Array) -> tuple:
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


_in_chunks.defvjp(_forward, _backward)
