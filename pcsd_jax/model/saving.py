"""Writes weights as a Hugging Face folder."""

import json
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
from pcsd_jax.model.weights import tensor_names


def hf_config(spec: ModelSpec) -> dict[str, Any]:
    return {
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


def save_model(folder: Path, config: Mapping[str, Any], params: dict) -> None:
    """Writes `params` as model.safetensors, and config.json with the tying and the vocabulary that `params` have."""
    vocab_size = params["embed_tokens"]["weight"].shape[0]
    config = {**config, "tie_word_embeddings": "lm_head" not in params, "vocab_size": vocab_size}
    spec = ModelSpec.from_hf(config)
    tensors: dict[str, np.ndarray] = {}
    for path, value in flatten_dict(params).items():
        parts = np.asarray(value) if path[0] == STACK else [np.asarray(value)]
        tensors |= dict(zip(tensor_names(path, spec), map(np.ascontiguousarray, parts), strict=True))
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
