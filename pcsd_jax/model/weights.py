"""Makes a model's weights and LoRA adapters, and loads and saves the weights as safetensors."""

import dataclasses
import functools
import hashlib
import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from pcsd_jax.errors import UserError
from pcsd_jax.hardware.layout import STACK, role_of
from pcsd_jax.model.decoder import Decoder
from pcsd_jax.model.folder import log_adapters, open_tensors, says_tied, without_private_keys
from pcsd_jax.model.layers import Compute
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.model.tensors import HEAD, NESTED_MODEL, Tensors, has_own_head

# Some trainers save these, but they are computed from the config and never trained.
_BUFFERS = ("inv_freq", ".cos_cached", ".sin_cached", ".position_ids", ".causal_mask", ".masked_bias", "._extra_state")
# Text uses neither Qwen3.5's vision tower nor its multi-token predictor.
_SPARE_PARTS = ("model.visual.", "mtp.")
_FLOAT_TYPES = ("F16", "BF16", "F32", "F64")


def random_params(spec: ModelSpec, key: Array) -> dict:
    ids, sizes = jnp.zeros((1, 1), jnp.int32), spec.delta_net
    # Mixing the tokens takes no weights, so here it only has to give outputs of the right shapes.
    recalled = jnp.zeros((1, 1, sizes.num_value_heads, sizes.value_head_dim))
    decoder = Decoder(spec, Compute(), lambda q, *_: (q, None), lambda *_: (recalled, None))
    return decoder.init(key, ids, ids)["params"]


@functools.cache
def param_shapes(spec: ModelSpec) -> dict:
    return jax.eval_shape(lambda: random_params(spec, jax.random.key(0)))


def tensor_names(path: tuple[str, ...], spec: ModelSpec) -> list[str]:
    """Returns a weight's Hugging Face names. We stack the layers' weights, so those have one name for each layer."""
    if path[0] == STACK:
        size = len(spec.period)
        place, names = (int(path[1]), path[2:]) if size > 1 else (0, path[1:])
        return [".".join(("model.layers", str(index), *names)) for index in range(place, spec.layers, size)]
    return [".".join(path if path[0] == "lm_head" else ("model", *path))]


class TensorFiles:
    """A model folder's tensors. They are checked against the spec when opened, and read only where asked."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self.folder, self.spec = folder, spec
        self.tensors = open_tensors(folder)
        spare = [name for name in self.tensors if spec.family == "qwen3_5" and name.startswith(_SPARE_PARTS)]
        self.spare = {name: self.tensors.pop(name) for name in spare}  # An export carries these along.
        self._check(folder)
        self._overrules_config = not spec.tied and says_tied(folder)
        log_adapters(folder)

    def _check(self, folder: Path) -> None:
        """Every tensor that the model needs must be there, and no trained tensor may go unused."""
        needed: dict[str, tuple[int, ...]] = {}
        for path, leaf in flatten_dict(param_shapes(self.spec)).items():
            shape = leaf.shape[1:] if path[0] == STACK else leaf.shape
            needed |= dict.fromkeys(tensor_names(path, self.spec), shape)
        unused = [name for name in sorted(self.tensors) if name not in needed and not name.endswith(_BUFFERS)]
        if HEAD in unused and not has_own_head(self.tensors):
            unused.remove(HEAD)
        missing = [name for name in needed if name not in self.tensors]
        for name in missing:
            tail = name.removeprefix("model.")
            if stored := next((self.tensors[x].stored_name for x in unused if f".{x}".endswith(f".{tail}")), None):
                raise UserError(
                    f"The model in {folder} stores {name} as {stored}. Its tensors' names have the wrong prefix "
                    f"{stored.removesuffix(tail)!r}, so save it again with {name.removesuffix(tail)!r} in its place."
                )
        if unused:
            listed = ", ".join(unused[:3]) + (f" and {len(unused) - 3} more" if len(unused) > 3 else "")
            raise UserError(
                f"The model in {folder} holds tensors that its config.json has no place for: {listed}. Without them it "
                "would not be the model that was trained. Correct the config, or save the model without them."
            )
        for name, shape in needed.items():
            if name not in self.tensors or self.tensors[name].shape != shape:
                raise UserError(
                    f"The model in {folder} has no tensor {name} of shape {list(shape)}, which its config.json "
                    "calls for. Copy the model again, whole."
                )
            if (dtype := self.tensors[name].source.get_dtype()) not in _FLOAT_TYPES:
                raise UserError(f"The model in {folder} stores {name} as {dtype}. Use a model that is not quantised.")

    def fingerprint(self) -> str:
        """Tells checkpoints apart by the first row of every tensor, without reading gigabytes."""
        digest = hashlib.sha256()
        for name in sorted(self.tensors):
            digest.update(self.tensors[name].sample())
        if self._overrules_config:  # A run that was trained with this head dropped must not resume with it.
            digest.update(HEAD.encode())
        return digest.hexdigest()[:16]

    def load(self, shapes: dict) -> dict:
        """Loads weights with these shapes, dtypes and shardings. Each host reads only its own shards."""
        weights = {}
        for path, wanted in flatten_dict(shapes).items():
            read_shard = functools.partial(self._read_shard, path, wanted.dtype)
            weights[path] = jax.make_array_from_callback(wanted.shape, wanted.sharding, read_shard)
        return unflatten_dict(weights)

    def _read_shard(self, path: tuple[str, ...], dtype: Any, index: Any) -> np.ndarray:
        """`index` has a slice for each axis of our weight. Under "layers", the first axis chooses the layers."""
        names = tensor_names(path, self.spec)
        if path[0] == STACK:
            return np.stack([self._read(name, index[1:], dtype) for name in names[index[0]]])
        return self._read(names[0], index, dtype)

    def _read(self, name: str, index: Any, dtype: Any) -> np.ndarray:
        values = self.tensors[name].read(index).astype(dtype)
        if not np.isfinite(values).all():
            raise UserError(
                f"The model in {self.folder} has an infinity or a NaN in {self.tensors[name].stored_name}, so it "
                "cannot be trained. Make that tensor finite, or use an earlier checkpoint."
            )
        return values


def random_adapters(spec: ModelSpec, rank: int, key: Array) -> dict:
    """Draws LoRA factors for every projection. "a" is [layers, rank, inputs] and "b" is [layers, outputs, rank].

    "b" is zero, so the policy starts as the base model.
    """
    adapters = {}
    for index, (path, leaf) in enumerate(sorted(flatten_dict(param_shapes(spec)).items())):
        if role_of(path).lora:
            layers, outputs, inputs = leaf.shape
            a = jax.random.uniform(jax.random.fold_in(key, index), (layers, rank, inputs), minval=-1)
            adapters[*path[:-1], "a"] = a * inputs**-0.5
            adapters[*path[:-1], "b"] = jnp.zeros((layers, outputs, rank))
    return unflatten_dict(adapters)


def hf_config(spec: ModelSpec) -> dict[str, Any]:
    config = {
        "architectures": [f"{spec.family.capitalize()}ForCausalLM"],
        "model_type": spec.family,
        "num_hidden_layers": spec.layers,
        "hidden_size": spec.width,
        "intermediate_size": spec.mlp_width,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_size,
        "vocab_size": spec.vocab,
        "tie_word_embeddings": spec.tied,
        "rope_theta": spec.rope_base,
        "rms_norm_eps": spec.norm_eps,
    }
    if spec.rope_scaling:
        config["rope_scaling"] = spec.rope_scaling.to_hf()
    if spec.family == "qwen3_5":
        config |= {"model_type": "qwen3_5_text", "layer_types": list(spec.period * spec.periods)}
        config |= {f"linear_{name}": size for name, size in dataclasses.asdict(spec.delta_net).items()}
        config["partial_rotary_factor"] = spec.rope_share
    return config


def save_model(folder: Path, config: Mapping[str, Any], params: dict, spare: Tensors | None = None) -> None:
    """Writes `params` as model.safetensors, and config.json with their dtype, tying and vocabulary.

    `spare` is what the original holds beside them, which is written unchanged.
    """
    embedding = params["embed_tokens"]["weight"]
    facts: dict[str, Any] = {"tie_word_embeddings": "lm_head" not in params, "vocab_size": len(embedding)}
    # Older versions of transformers read torch_dtype, and newer ones dtype.
    facts |= dict.fromkeys(("dtype", "torch_dtype"), embedding.dtype.name)
    config = without_private_keys(config) | facts
    spec = ModelSpec.from_hf(config)
    tensors: dict[str, np.ndarray] = {}
    for path, value in flatten_dict(params).items():
        parts = np.asarray(value) if path[0] == STACK else [np.asarray(value)]
        tensors |= dict(zip(tensor_names(path, spec), map(np.ascontiguousarray, parts), strict=True))
    if config.get("text_config"):
        config["text_config"] = config["text_config"] | facts
        tensors = {re.sub(r"^model\.", NESTED_MODEL, name): value for name, value in tensors.items()}
    tensors |= {name: tensor.read() for name, tensor in (spare or {}).items()}
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # safetensors makes its file private.
