"""Writes weights as a Hugging Face folder."""

import dataclasses
import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from pcsd_jax.hardware.weight_roles import STACK
from pcsd_jax.model.folder import TOKENIZER_FILES, folder_with, tokenizer_folder
from pcsd_jax.model.peft import ADAPTER_CONFIG
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.model.tensors import NESTED_MODEL, Tensors
from pcsd_jax.model.weights import tensor_names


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
    facts = {"tie_word_embeddings": "lm_head" not in params, "vocab_size": len(embedding)}
    # Older versions of transformers read torch_dtype, and newer ones dtype.
    facts |= dict.fromkeys(("dtype", "torch_dtype"), embedding.dtype.name)
    config = {**config, **facts}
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


def copy_tokenizer(source: Path, folder: Path) -> None:
    """Copies the tokenizer, chat template and generation settings of the model in `source` into `folder`."""
    tokenizer = tokenizer_folder(source)
    files = {file for pattern in TOKENIZER_FILES for file in tokenizer.glob(pattern)}
    for file in files:
        # These describe the old weights. An adapter's config would make a merged model look unmerged.
        if file.name not in ("config.json", ADAPTER_CONFIG) and not file.name.endswith(".index.json"):
            shutil.copyfile(file, folder / file.name)
    generation = folder_with(source, "generation_config.json", "config.json") / "generation_config.json"
    if generation.is_file():
        shutil.copyfile(generation, folder / generation.name)
