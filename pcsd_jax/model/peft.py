"""Applies a LoRA adapter that the PEFT library saved to a base model's tensors.

This is for adapters that come with `model.path`. The adapters that a run trains itself are in weights.py.
"""

import dataclasses
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pcsd_jax.errors import UserError
from pcsd_jax.model.tensors import EMBEDDING, HEAD, NESTED_MODEL, LowRankUpdate, Tensors, has_own_head, open_file

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?[AB](?:\.weight)?")
# PEFT switches a variant of LoRA on by one of these settings.
_VARIANT = re.compile(
    r"use_(?!rslora).*|(?!eva_|megatron_|runtime_).*_config|"
    r"alora_invocation_tokens|layer_replication|lora_bias|target_parameters|trainable_token_indices"
)
# PiSSA, OLoRA, LoftQ and other initialisations also change the base model, so their adapters do not fit the original.
_PLAIN_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal")


def apply_adapter(base: Tensors, tied: bool, folder: Path, settings: Mapping[str, Any]) -> Tensors:
    """Returns the tensors of a model that computes what PEFT does. `settings` is the folder's adapter_config.json.

    If the adapter changes the embedding or the head of a `tied` model, the result has both.
    """
    _refuse_variants(settings, folder)
    adapter = _open_adapter(folder)
    tensors = dict(base)
    shares_head = tied and not has_own_head(base)
    if shares_head:
        tensors.pop(HEAD, None)

    # PEFT saves a wrapped layer's own tensors if it has trained or resized them. A tied head goes with its embedding.
    for name in [name for name in adapter if ".base_layer." in name]:
        target = name.replace(".base_layer.", ".")
        tensors[EMBEDDING if shares_head and target == HEAD else target] = adapter.pop(name)
    if shares_head and EMBEDDING in tensors:
        tensors[HEAD] = tensors[EMBEDDING]

    # Whatever is not a LoRA factor replaces the base's tensor, as with modules_to_save. Unknown names are refused
    # later, together with any in the base.
    factors = [match for name in adapter if (match := _FACTOR.fullmatch(name))]
    tensors |= {name: tensor for name, tensor in adapter.items() if not _FACTOR.fullmatch(name)}
    for module, is_embedding in {(match["module"], bool(match["embedding"])) for match in factors}:
        rank, alpha = _setting(settings, "r", module, folder), _setting(settings, "lora_alpha", module, folder)
        names = [f"{module}.lora_embedding_{x}" if is_embedding else f"{module}.lora_{x}.weight" for x in "AB"]
        # A is [rank, inputs] and B is [outputs, rank]. Only an embedding is stored as [inputs, outputs].
        a, b = (adapter[x].read().astype(np.float32) if x in adapter else np.empty(0) for x in names)
        left, right = (a.T, b.T) if is_embedding else (b, a)
        weight = tensors.get(f"{module}.weight")
        if weight is None or (left.shape, right.shape) != ((weight.shape[0], rank), (rank, weight.shape[-1])):
            raise UserError(
                f"The adapter in {folder} has no matrices of rank {rank} that fit its base model at {module}. Check "
                f"`r` in its {ADAPTER_CONFIG}, and use it with the model that it was trained on."
            )
        scale = alpha / math.sqrt(rank) if settings.get("use_rslora") else alpha / rank
        tensors[f"{module}.weight"] = dataclasses.replace(weight, update=LowRankUpdate(left, right, scale))

    if shares_head and tensors.get(HEAD) is tensors.get(EMBEDDING):
        tensors.pop(HEAD, None)
    return tensors


def _refuse_variants(settings: Mapping[str, Any], folder: Path) -> None:
    supported = {"peft_type": ("LORA", "lora"), "init_lora_weights": _PLAIN_INITIALISATIONS}
    for name, value in settings.items():
        if (name in supported and value not in supported[name]) or (value and _VARIANT.fullmatch(name)):
            raise UserError(
                f"The adapter in {folder} sets {name}={value!r}, which is not supported. Merge it with PEFT's "
                "merge_and_unload(), and give the folder that save_pretrained() then writes."
            )


def _open_adapter(folder: Path) -> Tensors:
    """Returns the adapter's tensors, under the names that the base model uses."""
    if not (stored := open_file(folder / ADAPTER_WEIGHTS)):
        raise UserError(f"{folder / ADAPTER_WEIGHTS} holds no tensors. Save the adapter again.")
    # A raw state dict also has the adapter's name, and that of the wrapper around a saved module, in its keys.
    wrappers = re.compile(r"^base_model\.model\.|\.default\b|\.modules_to_save\b")
    return {wrappers.sub("", name): tensor for name, tensor in stored.items()}


def _setting(settings: Mapping[str, Any], name: str, module: str, folder: Path) -> float:
    """Returns a module's `r` or `lora_alpha`, from the first pattern that matches its name if one does."""
    patterns = settings.get("rank_pattern" if name == "r" else "alpha_pattern") or {}
    names = module, re.sub(r"^model\.", NESTED_MODEL, module)
    matching = [value for key, value in patterns.items() if any(re.fullmatch(rf"(.*\.)?({key})", x) for x in names)]
    value = matching[0] if matching else settings.get(name)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        reason = ", so the adapter would change nothing (verl's merger writes this)" if value == 0 else ""
        raise UserError(
            f"{folder / ADAPTER_CONFIG} has {name}={value!r}{reason}. Set it to the value that was used in training."
        )
    return value
