"""Rotary position embeddings, and the two ways of stretching them over longer texts."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pcsd_jax.errors import UserError

Rotation = tuple[Array, Array]


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Both kinds slow the slow rotations down by `factor`, keep the fast ones, and blend those in between.

    The fields have their names in config.json, or in the case of llama3 those of their counterparts in yarn.
    """

    rope_type: str  # "llama3" or "yarn"
    factor: float
    original_max_position_embeddings: int  # the length that the model was first trained on
    beta_slow: float  # A rotation that makes fewer turns than this within that length is slow,
    beta_fast: float  # and one that makes more than this is fast.
    attention_factor: float = 1.0  # multiplies what is rotated
    truncate: bool = True  # whether yarn's blend starts and ends at whole dimensions

    @classmethod
    def from_hf(cls, rope: Mapping[str, Any], config: Mapping[str, Any]) -> "RopeScaling | None":
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind == "default":
            return None
        if kind not in ("llama3", "yarn"):
            raise UserError(f"RoPE scaling {kind!r} is not supported. Use a model with llama3, yarn or no scaling.")
        length = rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
        if kind == "llama3":
            return cls(kind, rope["factor"], length, rope["low_freq_factor"], rope["high_freq_factor"])
        factor = rope.get("factor") or config["max_position_embeddings"] / length

        def gain(weight: float = 1) -> float:
            return 1 + 0.1 * weight * math.log(max(factor, 1))

        has_weights = rope.get("mscale") and rope.get("mscale_all_dim")
        usual_gain = gain(rope["mscale"]) / gain(rope["mscale_all_dim"]) if has_weights else gain()
        slow, fast = rope.get("beta_slow") or 1, rope.get("beta_fast") or 32
        gain_used = rope.get("attention_factor") or usual_gain
        return cls(kind, factor, length, slow, fast, gain_used, rope.get("truncate", True))

    def to_hf(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        if self.rope_type == "yarn":
            return fields
        shared = {name: fields[name] for name in ("rope_type", "factor", "original_max_position_embeddings")}
        return shared | {"low_freq_factor": self.beta_slow, "high_freq_factor": self.beta_fast}

    def slowed_share(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        """[pairs]: 1 for a slow rotation and 0 for a fast one. llama3 blends by turns, and yarn by dimension."""
        turns, pairs = frequencies * self.original_max_position_embeddings / (2 * math.pi), len(frequencies)
        if self.rope_type == "llama3":
            return np.clip((self.beta_fast - turns) / (self.beta_fast - self.beta_slow), 0, 1)
        first, last = (pairs * math.log(turns[0] / count, base) for count in (self.beta_fast, self.beta_slow))
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)


def rotation_at(positions: Array, size: int, base: float, scaling: RopeScaling | None) -> Rotation:
    """Positions [..., tokens] → the cosines and sines of their angles, each [..., tokens, 1, size / 2]."""
    frequencies = 1 / np.float32(base) ** (np.arange(0, size, 2, dtype=np.float32) / size)
    if scaling:
        slowed = scaling.slowed_share(frequencies, base)
        frequencies = frequencies * (1 - slowed + slowed / scaling.factor)
    angles = positions[..., None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return (scaling.attention_factor * cos, scaling.attention_factor * sin) if scaling else (cos, sin)


def rotate(x: Array, rotation: Rotation) -> Array:
    """`x` and the result are [..., tokens, heads, head_size]. What lies beyond the rotation's size stays as it is."""
    cos, sin = rotation
    size = 2 * cos.shape[-1]
    first, second = jnp.split(x[..., :size].astype(jnp.float32), 2, axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
    return rotated if size == x.shape[-1] else jnp.concatenate([rotated, x[..., size:]], axis=-1)
