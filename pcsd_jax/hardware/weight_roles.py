"""The role of each weight: how it is laid over the devices, and how it is trained."""

from collections.abc import Sequence
from typing import NamedTuple

STACK = "layers"  # The weights under this name are stacked for a scan, along a first axis that is never split.


class Role(NamedTuple):
    """Axes are those of one layer's weight. A matrix is [outputs, inputs], and a table [vocab, width]."""

    fsdp_axes: tuple[int, ...] = ()  # Under fsdp it is split along the first of these that the devices divide.
    sampler_axis: int | None = None  # The sampler splits it along this one, over a host's devices.
    lora: bool = False  # whether it gets an adapter
    muon: bool = False  # whether Muon trains it, where the optimiser is Muon; Adam trains the rest

    def fsdp_axis(self, shape: Sequence[int], devices: int) -> int | None:
        return next((axis for axis in self.fsdp_axes if shape[axis] % devices == 0), None)


SMALL = Role()
TABLE = Role(fsdp_axes=(0, 1), sampler_axis=0)
FACTOR = Role(fsdp_axes=(0, 1), muon=True)  # of an adapter: "a" is [rank, inputs], and "b" is [outputs, rank]


def _projection(sampler_axis: int | None = None) -> dict[str, Role]:
    """The sampler splits the adapter's factor that has the split axis."""
    return {
        "weight": Role(fsdp_axes=(0, 1), sampler_axis=sampler_axis, lora=True, muon=True),
        "bias": SMALL,
        "a": FACTOR._replace(sampler_axis=1 if sampler_axis == 1 else None),
        "b": FACTOR._replace(sampler_axis=0 if sampler_axis == 0 else None),
    }


# By the last two names of a weight's path, which are Hugging Face's.
ROLES = {
    **{name: {"weight": TABLE} for name in ("embed_tokens", "lm_head")},
    **{name: _projection() for name in ("q_proj", "k_proj", "v_proj", "o_proj")},
    **{name: _projection() for name in ("in_proj_qkv", "in_proj_z", "out_proj")},
    **{name: _projection(sampler_axis=0) for name in ("gate_proj", "up_proj")},
    "down_proj": _projection(sampler_axis=1),
    **{name: {"weight": SMALL} for name in ("input_layernorm", "post_attention_layernorm", "q_norm", "k_norm", "norm")},
    **{name: {"weight": SMALL} for name in ("in_proj_a", "in_proj_b", "conv1d")},
    "linear_attn": {"A_log": SMALL, "dt_bias": SMALL},
}


def role_of(path: Sequence[str]) -> Role:
    try:
        return ROLES[path[-2]][path[-1]]
    except KeyError:
        raise KeyError(f"The weight {'.'.join(path)} has no role. Add it to ROLES in {__name__}.") from None
