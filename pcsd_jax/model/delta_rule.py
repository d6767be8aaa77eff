"""The gated delta rule (Yang et al., arXiv 2412.06464), a token or a chunk of tokens at a time.

Each head has a state S [key size, value size]. With a log-decay g ≤ 0 and a rate β in (0, 1), a token does

    S ← exp(g) S,    u = β (v − Sᵀk),    S ← S + k uᵀ,    output = Sᵀq.

All of it is in float32, whatever the model's dtype, because a state sums rounding errors over the whole text.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pcsd_jax.model.layers import matmul


class Heads(NamedTuple):
    """The rule's inputs. A token with g = 0 and β = 0 leaves the state as it is."""

    q: Array  # [..., heads, tokens, key size]
    k: Array  # [..., heads, tokens, key size]
    v: Array  # [..., heads, tokens, value size]
    log_decay: Array  # [..., heads, tokens]
    rate: Array  # [..., heads, tokens]


class Chunk(NamedTuple):
    """What can be computed of a chunk without its first state, and so for all chunks at once."""

    q: Array
    k: Array
    v: Array
    log_decay: Array  # [..., heads, tokens] γ: the sum of g from the chunk's first token to this one
    solver: Array  # [..., heads, tokens, tokens] turns the first state's errors into the tokens' u
    scores: Array  # [..., heads, tokens, tokens] how much of each u reaches each output


def token_step(state: Array, token: Heads) -> tuple[Array, Array]:
    """The next state, and the output [..., heads, 1, value size], for a single token."""
    decay = jnp.exp(token.log_decay)[..., None]
    # Both products read the old state, so that it is read once for them and once for its update.
    recalled, output = jnp.split(decay * _product(jnp.concatenate([token.k, token.q], axis=-2), state), 2, axis=-2)
    written = token.rate[..., None] * (token.v - recalled)
    output += jnp.sum(token.q * token.k, axis=-1, keepdims=True) * written
    return decay * state + token.k.mT * written, output


def prepare_chunks(tokens: Heads) -> Chunk:
    """Unrolling the rule gives uᵢ = βᵢ (vᵢ − exp(γᵢ) Sᵀkᵢ − Σ_{j<i} exp(γᵢ − γⱼ) (kᵢ·kⱼ) uⱼ): a triangular system."""
    q, k, v, log_decay, rate = tokens
    count, log_decay = rate.shape[-1], jnp.cumsum(log_decay, axis=-1)
    # The mask comes before exp. Above the diagonal exp would overflow, and the gradient would not be finite.
    fades = jnp.exp(jnp.where(np.tri(count, dtype=bool), log_decay[..., None] - log_decay[..., None, :], -jnp.inf))
    overlaps, scores = (fades * matmul("...id,...jd->...ij", x, k) for x in (k, q))
    solver = unit_lower_inverse(rate[..., None] * overlaps * np.tri(count, k=-1, dtype=np.float32))
    return Chunk(q, k, v, log_decay, solver * rate[..., None, :], scores)


def chunk_step(state: Array, chunk: Chunk) -> tuple[Array, Array]:
    """The state after the chunk, and the outputs [..., heads, tokens, value size]."""
    log_decay, total = chunk.log_decay[..., None], chunk.log_decay[..., -1:, None]
    read = _product(jnp.concatenate([chunk.k, chunk.q], axis=-2), state)
    recalled, output = (jnp.exp(log_decay) * x for x in jnp.split(read, 2, axis=-2))
    written = _product(chunk.solver, chunk.v - recalled)
    added = _product((jnp.exp(total - log_decay) * chunk.k).mT, written)
    return jnp.exp(total) * state + added, output + _product(chunk.scores, written)


@jax.custom_jvp
def unit_lower_inverse(lower: Array) -> Array:
    """(I + L)⁻¹ for a strictly lower-triangular L [..., n, n], by joining blocks on the diagonal in pairs.

    The shorter product (I − L)(I + L²)(I + L⁴)... cancels in float32 when keys are alike.
    """
    index = np.arange(lower.shape[-1])

    def between_halves(half: int) -> Array:
        """L's entries that join two blocks of size `half` into one."""
        block = index // half
        return jnp.where((block[:, None] == block + 1) & (block % 2 == 0), lower, 0)

    inverse, half = jnp.eye(len(index)) - between_halves(1), 2
    while half < len(index):
        inverse -= _product(_product(inverse, between_halves(half)), inverse)
        half *= 2
    return inverse


@unit_lower_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = unit_lower_inverse(*primals)
    return inverse, -_product(_product(inverse, tangents[0]), inverse)


def _product(left: Array, right: Array) -> Array:
    return matmul("...ij,...jk->...ik", left, right)
