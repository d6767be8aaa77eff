"""Gated DeltaNet, the recurrent layer of Qwen3.5: a short convolution, and then the rule in `delta_rule.py`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from pcsd_jax.model.delta_rule import Heads, chunk_step, prepare_chunks
from pcsd_jax.model.layers import Linear, RMSNorm, Weighted
from pcsd_jax.model.memory import Recurrent, delta_net_memory
from pcsd_jax.model.pages import PAGE
from pcsd_jax.model.spec import DeltaNetSpec, ModelSpec
from pcsd_jax.model.tree_scan import Tree, tree_scan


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
        """[taps, channels], the newest token's last. They are stored as PyTorch's Conv1d has them."""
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


def convolve(sizes: DeltaNetSpec, window: Array, tokens: Projected, filters: Array) -> Heads:
    """The rule's inputs for runs of tokens [runs, tokens, ...], each after its `window` [runs, taps − 1, channels]."""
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
    """The window [taps − 1, channels] once the first `length` tokens of `qkv` [tokens, channels] have passed."""
    return lax.dynamic_slice_in_dim(jnp.concatenate([window, qkv]), length, len(window))


def recur_over_pages(
    sizes: DeltaNetSpec, tree: Tree, length: Array | int, tokens: Projected, filters: Array, prefix: Recurrent | None
) -> tuple[Array, Recurrent]:
    """A `Recur` for the flat tokens of `Pages`, after a prefix if there is one. The prefix gets no gradient.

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
