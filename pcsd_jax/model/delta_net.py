"""Gated DeltaNet, the recurrent layer of Qwen3.5: a short convolution, then the gated delta rule.

The rule is from Yang et al., arXiv 2412.06464. Each head has a state S [key size, value size]. With a log-decay g ≤ 0
and a rate β in (0, 1), a token does

    S ← exp(g) S,    u = β (v − Sᵀk),    S ← S + k uᵀ,    output = Sᵀq.

The rule runs in float32, whatever the model's dtype, because a state sums rounding errors over the whole text.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pcsd_jax.model.layers import Linear, RMSNorm, Weighted, matmul
from pcsd_jax.model.pages import PAGE, Tree, tree_scan
from pcsd_jax.model.spec import DeltaNetSpec, ModelSpec, Recurrent, delta_net_memory


class Projected(NamedTuple):
    """What the layer computes of each token by itself."""

    qkv: Array  # [..., tokens, channels] before the convolution
    log_decay: Array  # [..., tokens, heads]
    rate: Array  # [..., tokens, heads]

    def keeping(self, is_real: Array) -> "Projected":
        """Keeps the tokens that are not real, by `is_real` [..., tokens], from changing a state."""
        return Projected(self.qkv, *(jnp.where(is_real[..., None], x, 0) for x in (self.log_decay, self.rate)))


# (tokens, the convolution's filters, a layer's memory) → (output [..., tokens, heads, value size], new memory).
# As with `Attend`, the caller knows which token follows which, and what the memory is.
Recur = Callable[[Projected, Array, Any], tuple[Array, Any]]


class Filters(Weighted):
    @nn.compact
    def __call__(self, channels: int, taps: int) -> Array:
        """Returns [taps, channels], with the newest token's tap last. They are stored as in PyTorch's Conv1d."""
        return self.weight("weight", (channels, 1, taps), nn.initializers.normal(taps**-0.5))[:, 0].T


class GatedDeltaNet(Weighted):
    """Its input and output are [..., tokens, width]."""

    spec: ModelSpec
    recur: Recur

    @nn.compact
    def __call__(self, x: Array, memory: Any) -> tuple[Array, Any]:
        compute, sizes, heads = self.compute, self.spec.delta_net, self.spec.delta_net.num_value_heads
        qkv = Linear(compute, sizes.channels, name="in_proj_qkv")(x)
        gate = Linear(compute, heads * sizes.value_head_dim, name="in_proj_z")(x)
        a, b = (Linear(compute, heads, name=name)(x).astype(jnp.float32) for name in ("in_proj_a", "in_proj_b"))
        # A new model's heads remember from about one token to a thousand, as Mamba's do.
        log_speed = self.weight("A_log", (heads,), lambda key, shape: jnp.log(jax.random.uniform(key, shape) * 15 + 1))
        bias = self.weight("dt_bias", (heads,), lambda key, shape: jax.random.uniform(key, shape) * 4.6 - 6.9)
        log_decay = -jnp.exp(log_speed.astype(jnp.float32)) * nn.softplus(a + bias)

        filters = Filters(compute, name="conv1d")(sizes.channels, sizes.conv_kernel_dim)
        mixed, memory = self.recur(Projected(qkv, log_decay, nn.sigmoid(b)), filters, memory)
        mixed = RMSNorm(compute, self.spec.norm_eps, name="norm")(mixed).reshape(gate.shape)
        return Linear(compute, self.spec.width, name="out_proj")(mixed * nn.silu(gate)), memory


class Heads(NamedTuple):
    """The rule's inputs. A token with g = 0 and β = 0 leaves the state as it is."""

    q: Array  # [..., heads, tokens, key size]
    k: Array  # [..., heads, tokens, key size]
    v: Array  # [..., heads, tokens, value size]
    log_decay: Array  # [..., heads, tokens]
    rate: Array  # [..., heads, tokens]


def convolve(sizes: DeltaNetSpec, window: Array, tokens: Projected, filters: Array) -> Heads:
    """Computes the rule's inputs for runs [runs, tokens, ...], each after its `window` [runs, taps − 1, channels]."""
    runs, count, _ = tokens.qkv.shape
    text = jnp.concatenate([window, tokens.qkv], axis=1).astype(jnp.float32)
    mixed = nn.silu(sum(text[:, tap : tap + count] * filters[tap] for tap in range(len(filters))))
    key_width = sizes.num_key_heads * sizes.key_head_dim
    q, k, v = jnp.split(mixed, [key_width, 2 * key_width], axis=-1)

    def unit_heads(x: Array) -> Array:
        x = x.reshape(runs, count, sizes.num_key_heads, -1)
        x *= lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)
        return x.repeat(sizes.num_value_heads // sizes.num_key_heads, axis=2)

    q, k, v = unit_heads(q) * sizes.key_head_dim**-0.5, unit_heads(k), v.reshape(runs, count, sizes.num_value_heads, -1)
    return Heads(*(x.swapaxes(1, 2) for x in (q, k, v, tokens.log_decay, tokens.rate)))


def window_after(window: Array, qkv: Array, length: Array | int) -> Array:
    """Returns the window [taps − 1, channels] after the first `length` tokens of `qkv` [tokens, channels]."""
    return lax.dynamic_slice_in_dim(jnp.concatenate([window, qkv]), length, len(window))


def recur_over_pages(
    sizes: DeltaNetSpec, tree: Tree, length: Array | int, tokens: Projected, filters: Array, prefix: Recurrent | None
) -> tuple[Array, Recurrent]:
    """This is the `Recur` for the flat tokens of `Pages`, after a prefix if there is one. That gets no gradient.

    Where the pages are a single row, the memory returned is that of its first `length` tokens.
    """
    first = lax.stop_gradient(prefix) or jax.tree.map(jnp.zeros_like, delta_net_memory(sizes, tokens.qkv.dtype))
    tokens = tokens.keeping(jnp.arange(len(tokens.qkv)) < length)
    paged = jax.tree.map(lambda x: x.reshape(-1, PAGE, x.shape[-1]), tokens)
    # In float32, so that the gradients of a page's many children are summed in it.
    windows = jnp.concatenate([paged.qkv[:, -len(first.window) :], first.window[None]], dtype=jnp.float32)
    chunks = prepare_chunks(convolve(sizes, windows[tree.parent], paged, filters))
    state, outputs = tree_scan(chunk_step, tree, first.state, chunks)
    outputs = outputs.swapaxes(1, 2).reshape(len(tokens.qkv), sizes.num_value_heads, -1)
    return outputs, Recurrent(state, window_after(first.window, tokens.qkv, length))


class Chunk(NamedTuple):
    """What can be computed of a chunk without its first state, and so for all chunks at once."""

    q: Array
    k: Array
    v: Array
    log_decay: Array  # [..., heads, tokens] γ: the sum of g from the chunk's first token to this one
    solver: Array  # [..., heads, tokens, tokens] turns the first state's errors into the tokens' u
    scores: Array  # [..., heads, tokens, tokens] how much of each u reaches each output


def token_step(state: Array, token: Heads) -> tuple[Array, Array]:
    """Returns the next state, and the output [..., heads, 1, value size], for a single token."""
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
    """Returns the state after the chunk, and the outputs [..., heads, tokens, value size]."""
    log_decay, total = chunk.log_decay[..., None], chunk.log_decay[..., -1:, None]
    read = _product(jnp.concatenate([chunk.k, chunk.q], axis=-2), state)
    recalled, output = (jnp.exp(log_decay) * x for x in jnp.split(read, 2, axis=-2))
    written = _product(chunk.solver, chunk.v - recalled)
    added = _product((jnp.exp(total - log_decay) * chunk.k).mT, written)
    return jnp.exp(total) * state + added, output + _product(chunk.scores, written)


@jax.custom_jvp
def unit_lower_inverse(lower: Array) -> Array:
    """Computes (I + L)⁻¹ for a strictly lower-triangular L [..., n, n], by joining blocks on the diagonal in pairs.

    The shorter product (I − L)(I + L²)(I + L⁴)... cancels in float32 when keys are alike.
    """
    index = np.arange(lower.shape[-1])

    def between_halves(half: int) -> Array:
        """Returns L's entries that join two blocks of size `half` into one."""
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
