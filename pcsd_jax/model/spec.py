"""A model's sizes, read from a Hugging Face config.json, and the shapes of what its layers remember of a text."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pcsd_jax.errors import UserError
from pcsd_jax.model.pages import PAGE

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_5")
ATTENTION, DELTA_NET = "full_attention", "linear_attention"  # The kinds of layer, as `layer_types` calls them.


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Stretches rotary position embeddings over longer texts.

    Both kinds slow the slow rotations down by `factor`, keep the fast ones, and blend those in between. The fields
    are named as in config.json, and those of llama3 after their counterparts in yarn.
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
        """Returns 1 for each slow rotation and 0 for each fast one. llama3 blends by turns, and yarn by dimension."""
        turns, pairs = frequencies * self.original_max_position_embeddings / (2 * math.pi), len(frequencies)
        if self.rope_type == "llama3":
            return np.clip((self.beta_fast - turns) / (self.beta_fast - self.beta_slow), 0, 1)
        first, last = (pairs * math.log(turns[0] / count, base) for count in (self.beta_fast, self.beta_slow))
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)


@dataclasses.dataclass(frozen=True)
class DeltaNetSpec:
    """The sizes of a Gated DeltaNet layer. In config.json, "linear_" comes before these names."""

    num_key_heads: int = 16
    num_value_heads: int = 32
    key_head_dim: int = 128
    value_head_dim: int = 128
    conv_kernel_dim: int = 4

    @property
    def channels(self) -> int:
        """The width of the convolution, which takes the queries, keys and values side by side."""
        return 2 * self.num_key_heads * self.key_head_dim + self.num_value_heads * self.value_head_dim


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    family: str  # One of FAMILIES.
    layers: int
    width: int  # Hugging Face calls this hidden_size.
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int = 151_936  # The embedding's rows, which can be more than the tokenizer has tokens.
    tied: bool = True  # Whether the output layer shares the embedding's weights.
    rope_base: float = 1e6
    norm_eps: float = 1e-6
    rope_scaling: RopeScaling | None = None
    rope_share: float = 1.0  # How much of a head is rotated.
    period: tuple[str, ...] = (ATTENTION,)  # The kinds of the first layers, which the later ones repeat.
    delta_net: DeltaNetSpec = dataclasses.field(default_factory=DeltaNetSpec)

    def __post_init__(self) -> None:
        if self.layers % len(self.period):
            raise ValueError(f"{self.layers} layers are no whole number of periods of {len(self.period)}")

    @property
    def periods(self) -> int:
        return self.layers // len(self.period)

    @property
    def attention_layers(self) -> int:
        return self.periods * self.period.count(ATTENTION)

    @property
    def is_recurrent(self) -> bool:
        """Whether some layers keep a state, which unlike a KV cache cannot be rewound to an earlier token."""
        return DELTA_NET in self.period

    @property
    def qkv_bias(self) -> bool:
        return self.family == "qwen2"

    @property
    def qk_norm(self) -> bool:
        return self.family in ("qwen3", "qwen3_5")

    @property
    def gates_attention(self) -> bool:
        return self.family == "qwen3_5"

    @property
    def zero_centred_norms(self) -> bool:
        return self.family == "qwen3_5"

    @classmethod
    def from_hf(cls, whole_config: Mapping[str, Any]) -> "ModelSpec":
        """Reads a config.json. Any setting that our decoder does not implement is refused by its name."""
        family, config = _family(whole_config), text_config(whole_config)
        for option in ("attention_bias", "mlp_bias", "use_sliding_window", "quantization_config"):
            if config.get(option):
                raise UserError(f"The model sets {option}, which is not supported. Use a model without it.")
        if config.get("hidden_act", "silu") != "silu":
            raise UserError(f"The activation {config['hidden_act']!r} is not supported. Use a SiLU model.")
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        try:
            width, heads = config["hidden_size"], config["num_attention_heads"]
            spec = cls(
                family=family,
                layers=config["num_hidden_layers"],
                width=width,
                mlp_width=config["intermediate_size"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_size=config.get("head_dim") or {"qwen3": 128, "qwen3_5": 256}.get(family, width // heads),
                vocab=config["vocab_size"],
                tied=config.get("tie_word_embeddings", False),
                rope_base=float(rope.get("rope_theta", config.get("rope_theta", 1e4))),
                norm_eps=config.get("rms_norm_eps", 1e-6),
                rope_scaling=RopeScaling.from_hf(rope, config),
            )
        except KeyError as error:
            raise UserError(f"The model's config.json lacks {error}. Copy the model again, whole.") from error
        if family != "qwen3_5":
            return spec
        share = rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 0.25))
        return dataclasses.replace(spec, rope_share=share, period=_period(config), delta_net=_delta_net(config))


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the language model's settings. A model that also reads images nests all but two in `text_config`."""
    outer = {name: config[name] for name in ("tie_word_embeddings", "quantization_config") if name in config}
    return {**(config.get("text_config") or config), **outer}


def _family(config: Mapping[str, Any]) -> str:
    kind = config.get("model_type")
    family = "qwen3_5" if kind == "qwen3_5_text" else kind
    if family in FAMILIES:
        return family
    has_experts = any(name.endswith("_experts") and value for name, value in text_config(config).items())
    reason = ": it is a mixture of experts" if has_experts else ""
    raise UserError(
        f"The architecture {kind!r} is not supported{reason}. Use a dense model of one of: {', '.join(FAMILIES)}."
    )


def _period(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the shortest run of layers that the model repeats."""
    layers, interval = config["num_hidden_layers"], config.get("full_attention_interval", 4)
    kinds = config.get("layer_types") or [DELTA_NET if (index + 1) % interval else ATTENTION for index in range(layers)]
    if len(kinds) != layers or not {*kinds} <= {ATTENTION, DELTA_NET}:
        raise UserError(f"The model's layer_types must name {layers} layers, each {ATTENTION} or {DELTA_NET}.")
    return next(tuple(kinds[:size]) for size in range(1, layers + 1) if kinds[:size] * (layers // size) == kinds)


def _delta_net(config: Mapping[str, Any]) -> DeltaNetSpec:
    defaults = dataclasses.asdict(DeltaNetSpec())
    sizes = DeltaNetSpec(**{name: config.get(f"linear_{name}", size) for name, size in defaults.items()})
    if not 2 <= sizes.conv_kernel_dim <= PAGE:  # A page's convolution reads no further back than its parent page.
        raise UserError(f"linear_conv_kernel_dim={sizes.conv_kernel_dim} is not supported. It must be 2 to {PAGE}.")
    return sizes


def _qwen35(*sizes: int, value_heads: int, tied: bool = True) -> ModelSpec:
    layers, width, mlp_width, heads, kv_heads = sizes
    spec = ModelSpec("qwen3_5", layers, width, mlp_width, heads, kv_heads, 256, 248_320, tied, rope_base=1e7)
    period = DELTA_NET, DELTA_NET, DELTA_NET, ATTENTION
    return dataclasses.replace(spec, rope_share=0.25, period=period, delta_net=DeltaNetSpec(16, value_heads))


# These sizes are known without a download, so a run can check its memory before it fetches gigabytes.
STANDARD_SPECS = {
    "Qwen/Qwen2.5-0.5B-Instruct": ModelSpec("qwen2", 24, 896, 4864, 14, 2, 64),
    "Qwen/Qwen2.5-1.5B-Instruct": ModelSpec("qwen2", 28, 1536, 8960, 12, 2, 128),
    "Qwen/Qwen2.5-3B-Instruct": ModelSpec("qwen2", 36, 2048, 11008, 16, 2, 128),
    "Qwen/Qwen2.5-7B-Instruct": ModelSpec("qwen2", 28, 3584, 18944, 28, 4, 128, vocab=152_064, tied=False),
    "Qwen/Qwen3-1.7B": ModelSpec("qwen3", 28, 2048, 6144, 16, 8, 128),
    "Qwen/Qwen3.5-0.8B": _qwen35(24, 1024, 3584, 8, 2, value_heads=16),
    "Qwen/Qwen3.5-2B": _qwen35(24, 2048, 6144, 8, 2, value_heads=16),
    "Qwen/Qwen3.5-4B": _qwen35(32, 2560, 9216, 16, 4, value_heads=32),
    "Qwen/Qwen3.5-9B": _qwen35(32, 4096, 12288, 16, 4, value_heads=32, tied=False),
}


class Recurrent(NamedTuple):
    """A Gated DeltaNet layer's memory, which does not grow with the text. It is all zeros before the first token."""

    state: Any  # [heads, key size, value size] in float32
    window: Any  # [taps − 1, channels] the convolution's latest inputs


def delta_net_memory(sizes: DeltaNetSpec, dtype: Any) -> Recurrent:
    return Recurrent(
        jax.ShapeDtypeStruct((sizes.num_value_heads, sizes.key_head_dim, sizes.value_head_dim), jnp.float32),
        jax.ShapeDtypeStruct((sizes.conv_kernel_dim - 1, sizes.channels), dtype),
    )


def layer_memory(spec: ModelSpec, kind: str, positions: int, dtype: Any) -> tuple[Any, Any]:
    """Returns the shapes of what one layer remembers of one sequence. Attention remembers its keys and values."""
    if kind == DELTA_NET:
        return delta_net_memory(spec.delta_net, dtype)
    keys = jax.ShapeDtypeStruct((positions, spec.kv_heads, spec.head_size), dtype)
    return keys, keys


def memory_shapes(spec: ModelSpec, positions: int, dtype: Any) -> list:
    """Returns all layers' memory of one sequence as the decoder's scan takes it, stacked over the periods."""
    period = [layer_memory(spec, kind, positions, dtype) for kind in spec.period]
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((spec.periods, *x.shape), x.dtype), period)


def byte_count(shapes: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))
