"""One decoder for Qwen2, Qwen3, Qwen3.5 and Llama. Its weights have their Hugging Face names.

The decoder does not know which token follows which. Its caller passes in the two functions that mix tokens: `attend`,
and for Qwen3.5's recurrent layers `recur`. Scoring and training pass those that read packed pages (`logprobs.py`), and
the sampler passes those that read its cache. A layer's *memory* is what these functions keep of earlier tokens: a
prefix that all rows follow, or the sampler's cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from pcsd_jax.hardware.layout import AXIS, STACK
from pcsd_jax.model.attention import KEPT, keeps_cudnn_output
from pcsd_jax.model.delta_net import GatedDeltaNet, Recur
from pcsd_jax.model.layers import (
    Compute,
    Linear,
    RMSNorm,
    Rotation,
    Table,
    look_up,
    look_up_in_parts,
    rotate,
    rotation_at,
)
from pcsd_jax.model.spec import DELTA_NET, ModelSpec

# (queries, keys, values, a layer's memory) → (output, new memory)
Attend = Callable[[Array, Array, Array, Any], tuple[Array, Any]]

_policies = jax.checkpoint_policies
_keeps_attention = _policies.save_from_both_policies(_policies.save_only_these_names(KEPT), keeps_cudnn_output)
REMAT_POLICIES = {  # These say what the backward pass keeps of a layer. It computes the rest again.
    "full": _policies.nothing_saveable,
    "light": _policies.save_from_both_policies(_policies.dots_with_no_batch_dims_saveable, _keeps_attention),
}


class Output(NamedTuple):
    hidden: Array  # [tokens, width] when scoring, and [rows, tokens, width] when sampling
    head: Array  # [vocab, width], or this device's part under `Compute.split`; the caller computes the logits it needs
    memory: Any


class Decoder(nn.Module):
    """Runs the layers on `ids` and `positions` [..., tokens], by a scan over their stacked weights and memory.

    A scan copies each layer's weights out of their stack, and its activations into one. `Compute.unrolled` saves that,
    and takes longer to compile. Then each period has weights of its own, and the memory is a list.
    """

    spec: ModelSpec
    compute: Compute
    attend: Attend
    recur: Recur

    @nn.compact
    def __call__(self, ids: Array, positions: Array, memory: Any = None) -> Output:
        spec, compute = self.spec, self.compute
        embedding = Table(compute, name="embed_tokens")(spec.vocab, spec.width)
        x = look_up_in_parts(embedding, ids) if compute.split else look_up(embedding, ids)
        rotation = rotation_at(positions, spec)
        if compute.unrolled:
            memory = list(memory or [None] * spec.periods)
            for index in range(spec.periods):
                period = Period(spec, compute, self.attend, self.recur, name=f"{STACK}_{index}")
                x, memory[index] = period(x, memory[index], rotation)
        else:
            stack = nn.scan(
                Period,
                variable_axes={"params": 0, "lora": 0},
                split_rngs={"params": True},
                in_axes=(0, nn.broadcast),
                length=spec.periods,
                check_constancy_invariants=False,  # No weight is broadcast, and the check would trace twice.
            )
            x, memory = stack(spec, compute, self.attend, self.recur, name=STACK)(x, memory, rotation)
        head = embedding if spec.tied else Table(compute, name="lm_head")(spec.vocab, spec.width)
        return Output(_norm(spec, compute, "norm")(x), head, memory)


class Period(nn.Module):
    """The run of layers that the model repeats: four in Qwen3.5, and one in the other families.

    Where there are several, each has its weights under its number.
    """

    spec: ModelSpec
    compute: Compute
    attend: Attend
    recur: Recur

    @nn.compact
    def __call__(self, x: Array, memory: list | None, rotation: Rotation) -> tuple[Array, list]:
        kinds, compute = self.spec.period, self.compute
        memory = list(memory or [None] * len(kinds))
        # prevent_cse makes the backward pass compute one layer again at a time. For a lone layer, a scan does that.
        prevent_cse = compute.unrolled or len(kinds) > 1
        block = (
            nn.remat(Block, policy=REMAT_POLICIES[compute.remat], prevent_cse=prevent_cse) if compute.remat else Block
        )
        for place, kind in enumerate(kinds):
            layer = block(self.spec, compute, self.attend, self.recur, kind, name=str(place))
            if len(kinds) == 1:
                nn.share_scope(self, layer)
            x, memory[place] = layer(x, memory[place], rotation)
        return x, memory


class Block(nn.Module):
    """One layer. Its input and output are [..., tokens, width]."""

    spec: ModelSpec
    compute: Compute
    attend: Attend
    recur: Recur
    kind: str

    @nn.compact
    def __call__(self, x: Array, memory: Any, rotation: Rotation) -> tuple[Array, Any]:
        spec, compute = self.spec, self.compute
        normed = _norm(spec, compute, "input_layernorm")(x)
        if self.kind == DELTA_NET:
            mixed, memory = GatedDeltaNet(compute, spec, self.recur, name="linear_attn")(normed, memory)
        else:
            mixed, memory = Attention(spec, compute, self.attend, name="self_attn")(normed, memory, rotation)
        x += mixed
        return x + Mlp(spec, compute, name="mlp")(_norm(spec, compute, "post_attention_layernorm")(x)), memory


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

        q = heads("q_proj", spec.heads * (2 if spec.gates_attention else 1))
        k, v = heads("k_proj", spec.kv_heads), heads("v_proj", spec.kv_heads)
        if spec.gates_attention:  # Each head's query is followed by its gate.
            q, gate = jnp.split(q.reshape(*x.shape[:-1], spec.heads, -1), 2, axis=-1)
        if spec.qk_norm:
            q, k = _norm(spec, compute, "q_norm")(q), _norm(spec, compute, "k_norm")(k)
        mixed, memory = self.attend(rotate(q, rotation), rotate(k, rotation), v, memory)
        if spec.gates_attention:
            mixed *= nn.sigmoid(gate)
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


def _norm(spec: ModelSpec, compute: Compute, name: str) -> RMSNorm:
    return RMSNorm(compute, spec.norm_eps, spec.zero_centred_norms, name=name)
