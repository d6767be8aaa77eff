"""Finds a model's Hugging Face folder, on disk or on the hub, and works out what is in it.

A folder holds a model, a PEFT adapter, or both. An adapter on its own takes whatever it lacks (the weights, the
config, the tokenizer) from the base model that it names.
"""

import dataclasses
import json
import logging
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils import tqdm

from pcsd_jax.envs.text_files import read_text
from pcsd_jax.errors import UserError, gist, user_path
from pcsd_jax.model.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS, apply_adapter
from pcsd_jax.model.spec import STANDARD_SPECS, ModelSpec, text_config
from pcsd_jax.model.tensors import EMBEDDING, HEAD, Tensors, has_own_head, open_file, plain_name

BUNDLED = {name: Path(__file__).parents[1] / name / "base" for name in ("quickstart", "alfworld_small")}
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
VERL_ADAPTER = "lora_adapter"  # verl's model merger leaves the adapter in this folder, beside the base weights.
# A download and an export take only files that are named here, since anything else may lie beside a model.
_TOKENIZER = ["tokenizer.json", "vocab.json", "tokenizer_config.json", "chat_template.jinja"]
_EXTRAS = ["merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.json"]
_EXTRAS += ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]
_CONFIGS = ["config.json", ADAPTER_CONFIG, f"{VERL_ADAPTER}/{ADAPTER_CONFIG}"]
TOKENIZER_FILES = [*_TOKENIZER, *_EXTRAS, *_CONFIGS, "generation_config.json"]
MODEL_FILES = [*TOKENIZER_FILES, WEIGHTS_INDEX, "model*.safetensors", "pytorch_model*.safetensors", ADAPTER_WEIGHTS]
MODEL_FILES += [f"{VERL_ADAPTER}/{ADAPTER_WEIGHTS}"]
# transformers records in a model's settings where it was loaded from, and some versions with which key.
_PRIVATE_KEY = re.compile(r".*(name_or_path|_file|_dir)|(use_auth_)?token")
_PATH_OR_URL = re.compile(r"~?/\S+/|\w+://")

log = logging.getLogger(__name__)


class DownloadBar(tqdm):
    """The hub draws a bar that counts files, and bars of 0 bytes, even when every file is in its cache."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"leave": False})

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        return self.unit == "B" and bool(self.total) and super().display(msg, pos)


def find_folder(path: str, files: list[str] = MODEL_FILES, revision: str | None = None) -> Path:
    """`path` is a bundled model's name, a folder, or a hub's NAME or NAME@REVISION, whose `files` are downloaded."""
    if folder := _local_folder(path):
        return folder
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", path) or user_path(path).exists():
        raise UserError(f"There is no model folder {path!r} on this machine. Set model.path to one, or to a hub name.")
    name, _, pinned = path.partition("@")
    try:
        options: dict[str, Any] = {"revision": pinned or revision, "allow_patterns": files, "tqdm_class": DownloadBar}
        return Path(huggingface_hub.snapshot_download(name, **options))
    except Exception as error:  # The client's errors share no base class.
        raise UserError(
            f"{path!r} is not a folder, and downloading it failed: {gist(error)}. "
            "Check model.path and the network, or download the model and give its folder."
        ) from error


def _local_folder(path: str) -> Path | None:
    folder = BUNDLED.get(path, user_path(path))
    return folder if path and folder.is_dir() else None


def read_config(folder: Path) -> dict[str, Any]:
    """Returns the model's config.json."""
    config = _read_json(_folder_with(folder, "config.json"), "config.json")
    if "model_type" not in config:
        raise _lacks(folder, "model_type in its config.json")
    return config


def generation_settings(folder: Path) -> dict[str, Any]:
    names = ("generation_config.json", "config.json")
    folder = _folder_with(folder, *names)
    return _read_json(folder, names[0] if (folder / names[0]).is_file() else names[1])


def says_tied(folder: Path) -> bool:
    return bool(text_config(read_config(folder)).get("tie_word_embeddings"))


def read_spec(path: str) -> ModelSpec:
    """Returns the model's sizes. It downloads the weights only if they can overrule config.json.

    They can in two ways: a "tied" model may hold a head of its own, and an adapter may replace the embedding or head.
    """
    if path in STANDARD_SPECS and not _local_folder(path):
        return STANDARD_SPECS[path]
    folder = find_folder(path, _CONFIGS)
    spec = ModelSpec.from_hf(read_config(folder))
    if not (_adapter_folder(folder) or (spec.tied and _may_store_head(path, folder))):
        return spec
    tensors = open_tensors(find_folder(path))
    vocab = tensors[EMBEDDING].shape[0] if _adapter_folder(folder) and EMBEDDING in tensors else spec.vocab
    return dataclasses.replace(spec, vocab=vocab, tied=spec.tied and not has_own_head(tensors))


def _may_store_head(path: str, folder: Path) -> bool:
    if _has_weights(folder) or _local_folder(path):
        return _has_weights(folder)
    name, _, pinned = path.partition("@")
    try:
        names = huggingface_hub.get_safetensors_metadata(name, revision=pinned or None).weight_map
    except Exception:  # Not every mirror serves a file's header alone. The download then settles the question.
        return True
    return HEAD in map(plain_name, names)


def open_tensors(folder: Path) -> Tensors:
    """Returns the model's tensors by their Hugging Face names, with the folder's adapter applied if it has one."""
    adapter, tied = _adapter_folder(folder), says_tied(folder)
    base = _named_base(adapter, MODEL_FILES) if adapter and not _has_weights(folder) else folder
    if not (base / WEIGHTS).is_file() and not (base / WEIGHTS_INDEX).is_file():
        raise _lacks(base, WEIGHTS)
    files = [WEIGHTS] if (base / WEIGHTS).is_file() else _read_json(base, WEIGHTS_INDEX).get("weight_map", {}).values()
    tensors = {name: tensor for file in sorted(set(files)) for name, tensor in open_file(base / file).items()}
    if tied and EMBEDDING not in tensors and HEAD in tensors:  # Of two tied tensors, a trainer may save either.
        tensors[EMBEDDING] = tensors.pop(HEAD)
    return apply_adapter(tensors, tied, adapter, _read_json(adapter, ADAPTER_CONFIG)) if adapter else tensors


def log_adapters(folder: Path) -> None:
    """Says which adapter is applied. One in any other subfolder may be an old checkpoint, so it is only a warning."""
    if adapter := _adapter_folder(folder):
        log.info("Applying the LoRA adapter in %s.", adapter)
    elif others := [*folder.glob(f"*/{ADAPTER_CONFIG}"), *folder.glob(f"*/*/{ADAPTER_CONFIG}")]:
        log.warning("The adapter in %s is not applied. To use it, give that folder as model.path.", max(others).parent)


def tokenizer_folder(folder: Path) -> Path:
    return _folder_with(folder, *_TOKENIZER)


def copy_tokenizer(source: Path, folder: Path) -> None:
    """Copies the tokenizer, chat template and generation settings of the model in `source` into `folder`."""
    generation = _folder_with(source, "generation_config.json", "config.json") / "generation_config.json"
    tokenizer = tokenizer_folder(source)
    for file in filter(Path.is_file, [generation, *(tokenizer / name for name in _TOKENIZER + _EXTRAS)]):
        settings = _read_json(file.parent, file.name) if file.name.endswith("_config.json") else {}
        if (public := without_private_keys(settings)) != settings:
            (folder / file.name).write_text(json.dumps(public, indent=1) + "\n")
        else:
            shutil.copyfile(file, folder / file.name)


def without_private_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: without_private_keys(value) if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if not (isinstance(value, str) and (_PRIVATE_KEY.fullmatch(key) or _PATH_OR_URL.match(value)))
    }


def _read_json(folder: Path, name: str) -> dict[str, Any]:
    if not (folder / name).is_file():
        raise _lacks(folder, name)
    try:
        return {**json.loads(read_text(folder / name, "model file", max_bytes=2**26))}
    except (TypeError, ValueError) as error:
        raise UserError(f"{folder / name} holds no JSON object ({error}). Copy the model again, whole.") from error


def _lacks(folder: Path, name: str) -> UserError:
    return UserError(
        f"The model folder {folder} has no {name}. Give a whole Hugging Face folder with safetensors weights. The "
        "command `export` writes one from a run, verl's model_merger from its checkpoint, and transformers' "
        "save_pretrained() from .bin files."
    )


def _has_weights(folder: Path) -> bool:
    """Weights that we cannot read count too, so that an adapter beside them is never put on other ones."""
    return any(folder.glob("model*.safetensors*")) or any(folder.glob("pytorch_model*.bin*"))


def _folder_with(folder: Path, *names: str) -> Path:
    """Returns `folder`, unless it is an adapter on its own and has none of these files. Then it returns the base's."""
    if any((folder / name).is_file() for name in names) or _has_weights(folder):
        return folder
    adapter = _adapter_folder(folder)
    return _named_base(adapter, TOKENIZER_FILES) if adapter else folder


def _adapter_folder(folder: Path) -> Path | None:
    """Finds the folder's adapter, if it has one. Half of an adapter counts too, so that it is never overlooked."""
    names = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin")
    places = [place for place in (folder, folder / VERL_ADAPTER) if any((place / x).is_file() for x in names)]
    if len(places) > 1:
        raise UserError(f"{folder} holds two adapters, one of them in {VERL_ADAPTER}/. Remove one.")
    return places[0] if places else None


def _named_base(adapter: Path, files: list[str]) -> Path:
    settings = _read_json(adapter, ADAPTER_CONFIG)
    try:
        base = find_folder(str(settings.get("base_model_name_or_path")), files, settings.get("revision"))
        if _adapter_folder(base):
            raise UserError(f"{base} holds an adapter too.")
    except UserError as error:
        raise UserError(f"Correct base_model_name_or_path in {adapter / ADAPTER_CONFIG}. {error}") from error
    return base
