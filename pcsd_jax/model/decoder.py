"""One decoder for Qwen2, Qwen3 and Llama. Its weights have their Hugging Face names."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pcsd_jax.hardware.layout import AXIS
from pcsd_jax.hardware.weight_roles import STACK
from pcsd_jax.model.attention import KEPT
from pcsd_jax.model.attention.cudnn import keeps_cudnn_output
from pcsd_jax.model.layers import Compute, Linear, RMSNorm, Table, look_up, look_up_in_parts
from pcsd_jax.model.spec import ModelSpec

# (queries, keys, values, a layer's memory) → (output, new memory). The memory is the caller's
# business: a skills prefix when scoring, the KV cache when decoding.
Attend = Callable[[Array, Array, Array, Any], tuple[Array, Any]]
Rotation = tuple[Array, Array]

REMAT_POLICIES = {
    "full": jax.checkpoint_policies.nothing_saveable,
    "light": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        jax.checkpoint_policies.save_from_both_policies(
            jax.checkpoint_policies.save_only_these_names(KEPT), keeps_cudnn_output
        ),
    ),
}


def rotation_at(positions: Array, spec: ModelSpec) -> Rotation:
    """Positions [..., tokens] → the cosines and sines of their angles, each [..., tokens, 1, head_size / 2]."""
    exponents = np.arange(0, spec.head_size, 2, dtype=np.float32) / spec.head_size
    angles = positions[..., None, None] * (1 / np.float32(spec.rope_base) ** exponents)
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: Array, rotation: Rotation) -> Array:
    """`x` and the result are [..., tokens, heads, head_size]."""
    cos, sin = rotation
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


class Attention(nn.Module):
    """Its input and output are [..., tokens, width]. `memory` is whatever `attend` keeps, such as a KV cache."""

    spec: ModelSpec
    compute: Compute
    attend: Attend

    @nn.compact
    def __call__(self, x: Array, memory: Any, rotation: Rotation) -> tuple[Array, Any]:
        spec, compute = self.spec, self.compute

        def heads(name: str, count: int) -> Array:
            projected = Linear(compute, count * spec.head_size, spec.qkv_bias, name=name)(x)
            return projected.reshape(*x.shape[:-1], count, spec.head_size)

        q, k, v = heads("q_proj", spec.heads), heads("k_proj", spec.kv_heads), heads("v_proj", spec.kv_heads)
        if spec.qk_norm:
            q = RMSNorm(compute, spec.norm_eps, name="q_norm")(q)
            k = RMSNorm(compute, spec.norm_eps, name="k_norm")(k)
        mixed, memory = self.attend(rotate(q, rotation), rotate(k, rotation), v, memory)
        return Linear(compute, spec.width, name="o_proj")(mixed.reshape(*x.shape[:-1], -1)), memory


class Mlp(nn.Module):
    """Its input and output are [..., tokens, width].

    Under `Compute.split` a device has some of the hidden units, and the devices' outputs are summed.
    """

    spec: ModelSpec
    compute: Compute

    @nn.compact
    def __call__(self, x: Array) -> Array:
        tokens = x.reshape(-1, x.shape[-1])
        if self.compute.split:
            tokens = lax.all_gather(tokens, AXIS, tiled=True)
        gate = Linear(self.compute, self.spec.mlp_width, name="gate_proj")(tokens)
        up = Linear(self.compute, self.spec.mlp_width, name="up_proj")(tokens)
        output = Linear(self.compute, self.spec.width, name="down_proj")(nn.silu(gate) * up)
        if self.compute.split:
            output = lax.psum_scatter(output, AXIS, tiled=True)
        return output.reshape(x.shape)


class Block(nn.Module):
    """One layer. Its input and output are [..., tokens, width]."""

    spec: ModelSpec
    compute: Compute
    attend: Attend

    @nn.compact
    def __call__(self, x: Array, memory: Any, rotation: Rotation) -> tuple[Array, Any]:
        spec, compute = self.spec, self.compute
        normed = RMSNorm(compute, spec.norm_eps, name="input_layernorm")(x)
        mixed, memory = Attention(spec, compute, self.attend, name="self_attn")(normed, memory, rotation)
        x += mixed
        normed = RMSNorm(compute, spec.norm_eps, name="post_attention_layernorm")(x)
        return x + Mlp(spec, compute, name="mlp")(normed), memory


class Output(NamedTuple):
    hidden: Array  # [tokens, width] when scoring, and [rows, tokens, width] when sampling
    head: Array  # [vocab, width], or this device's part under `Compute.split`; the caller computes the logits it needs
    memory: Any


class Decoder(nn.Module):
    """Scans over stacked layers and their stacked memory. `ids` and `positions` are [..., tokens].

    Under `Compute.unrolled` the layers' weights are apart and the memory is a list. The sampler runs that way,
    because a scan would copy every weight for every token.
    """

    spec: ModelSpec
    compute: Compute
    attend: Attend

    @nn.compact
    def __call__(self, ids: Array, positions: Array, memory: Any = None) -> Output:
        spec, compute = self.spec, self.compute
        embedding = Table(compute, name="embed_tokens")(spec.vocab, spec.width)
        x = look_up_in_parts(embedding, ids) if compute.split else look_up(embedding, ids)
        rotation = rotation_at(positions, spec)
        if compute.unrolled:
            memory = list(memory or [None] * spec.layers)
            for index in range(spec.layers):
                block = Block(spec, compute, self.attend, name=f"layers_{index}")
                x, memory[index] = block(x, memory[index], rotation)
        else:
            stack = nn.scan(
                nn.remat(Block, policy=REMAT_POLICIES[compute.remat], prevent_cse=False),
                variable_axes={"params": 0, "lora": 0},
                split_rngs={"params": True},
                in_axes=(0, nn.broadcast),
                length=spec.layers,
                check_constancy_invariants=False,  # nothing is broadcast, and the check traces twice
            )
            x, memory = stack(spec, compute, self.attend, name=STACK)(x, memory, rotation)
        head = embedding if spec.tied else Table(compute, name="lm_head")(spec.vocab, spec.width)
        return Output(RMSNorm(compute, spec.norm_eps, name="norm")(x), head, memory)
