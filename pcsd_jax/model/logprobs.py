"""The one definition of a log-prob, shared by sampler, student, teacher, reference and entropy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from pcsd_jax.model.attention import MASKED, KeysValues, attend
from pcsd_jax.model.decoder import Decoder
from pcsd_jax.model.layers import Compute, matmul, project
from pcsd_jax.model.spec import ModelSpec

Variables = dict[str, dict]  # {"params": ...}, and {"lora": ...} beside it where there are adapters


@dataclasses.dataclass(frozen=True)
class Prefix:
    """Text that the model has already read, and that every row of a batch follows."""

    keys_values: KeysValues  # [layers, 1, padded, kv_heads, size]
    length: Array


jax.tree_util.register_dataclass(Prefix)


@dataclasses.dataclass(frozen=True)
class Model:
    spec: ModelSpec
    compute: Compute
    known_ids: int  # the tokenizer's size; the embedding's spare rows get no probability
    temperature: float = 1.0

    def decoder(self, prefix_length: Array | int = 0) -> Decoder:
        causal = functools.partial(attend, kernel=self.compute.kernel, prefix_length=prefix_length)
        return Decoder(self.spec, self.compute, causal)

    def logits(self, hidden: Array, head: Array, temperature: Array | float) -> Array:
        logits = project(hidden, head, jnp.float32) / temperature
        return jnp.where(jnp.arange(len(head)) < self.known_ids, logits, MASKED)

    def read(self, variables: Variables, ids: Array) -> KeysValues:
        """Every layer's keys and values for rows of ids."""
        return self.decoder().apply(variables, ids, jnp.arange(ids.shape[1])).memory  # type: ignore[union-attr]

    def score(
        self, variables: Variables, ids: Array, start: Array, mask: Array, prefix: Prefix | None = None
    ) -> tuple[Array, Array]:
        """Log-probs and entropies, [rows, T] and 0 outside `mask`, of the responses at `ids[row, start:]`."""
        offset, memory = (prefix.length, prefix.keys_values) if prefix else (0, None)
        hidden, head, _ = self.decoder(offset).apply(variables, ids, offset + jnp.arange(ids.shape[1]), memory)  # type: ignore[misc]
        # Response tokens are packed to the front, so that only their chunks are computed.
        size = mask.size + -mask.size % self.compute.logit_chunk
        row, step = jnp.nonzero(mask, size=size, fill_value=0)
        position = start[row] + step
        packed = _score_chunks(self, hidden[row, position - 1], head, ids[row, position], mask.sum())
        place = jnp.cumsum(mask).reshape(mask.shape) - 1
        logp, entropy = (jnp.where(mask, values[place], 0) for values in packed)
        return logp, entropy


def _chunk_of(model: Model, x: Array, chunk: Array) -> Array:
    return lax.dynamic_slice_in_dim(x, chunk * model.compute.logit_chunk, model.compute.logit_chunk)


# The number of chunks is known only at run time, and JAX cannot differentiate such a loop by itself.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _score_chunks(model: Model, hidden: Array, head: Array, targets: Array, count: Array) -> tuple[Array, Array]:
    return _forward(model, hidden, head, targets, count)[0]


def _forward(model: Model, hidden: Array, head: Array, targets: Array, count: Array) -> tuple[tuple, tuple]:
    size = model.compute.logit_chunk

    def one_chunk(chunk: Array, scores: Array) -> Array:
        logits = model.logits(_chunk_of(model, hidden, chunk), head, model.temperature)
        peak = logits.max(axis=1)
        shifted = logits - peak[:, None]
        total = jnp.exp(shifted).sum(axis=1)
        logp = shifted[jnp.arange(size), _chunk_of(model, targets, chunk)] - jnp.log(total)
        entropy = jnp.log(total) - jnp.sum(jnp.exp(shifted) * shifted, axis=1) / total
        return lax.dynamic_update_slice(scores, jnp.stack([logp, entropy, peak + jnp.log(total)]), (0, chunk * size))

    logp, entropy, normaliser = lax.fori_loop(0, -(-count // size), one_chunk, jnp.zeros((3, len(targets))))
    return (logp, entropy), (hidden, head, count, targets, entropy, normaliser)


def _backward(model: Model, saved: tuple[Array, ...], grads: tuple[Array, Array]) -> tuple:
    """∂logp/∂z = onehot − p and ∂H/∂z = −p (log p + H), from logits z that are computed again."""
    hidden, head, count, *by_token = saved
    size = model.compute.logit_chunk

    def one_chunk(chunk: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        target, entropy, normaliser, d_logp, d_entropy = (
            _chunk_of(model, x, chunk)[:, None] for x in (*by_token, *grads)
        )
        inputs = _chunk_of(model, hidden, chunk)
        logp = model.logits(inputs, head, model.temperature) - normaliser
        d_logits = d_logp * (jnp.arange(len(head)) == target) - jnp.exp(logp) * (d_logp + d_entropy * (logp + entropy))
        d_logits = (d_logits / model.temperature).astype(head.dtype)
        return (
            lax.dynamic_update_slice_in_dim(sums[0], matmul("tv,vd->td", d_logits, head), chunk * size, 0),
            sums[1] + matmul("tv,td->vd", d_logits, inputs, jnp.float32),
        )

    zeros = jnp.zeros_like(hidden), jnp.zeros(head.shape, jnp.float32)
    d_hidden, d_head = lax.fori_loop(0, -(-count // size), one_chunk, zeros)
    return d_hidden, d_head.astype(head.dtype), None, None


_score_chunks.defvjp(_forward, _backward)
