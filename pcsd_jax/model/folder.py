"""Finds a model's Hugging Face folder, on disk or on the hub, and works out what is in it."""

import dataclasses
import json
import logging
import re
import shlex
from pathlib import Path
from typing import Any

from huggingface_hub.utils import tqdm

from pcsd_jax.envs.text_files import read_text
from pcsd_jax.errors import UserError, command_line, gist, user_path
from pcsd_jax.model.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS, apply_adapter
from pcsd_jax.model.spec import STANDARD_SPECS, ModelSpec, text_config
from pcsd_jax.model.tensors import EMBEDDING, HEAD, Tensors, has_own_head, open_file, plain_name


class DownloadBar(tqdm):
    """The hub draws a bar that counts files, and bars of 0 bytes, even when every file is in its cache."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"leave": False})

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        has_bytes_to_fetch = self.unit == "B" and bool(self.total)
        return has_bytes_to_fetch and super().display(msg, pos)


_CONVERT = (
    'python -c "import sys, transformers; '
    'transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[1])"'
)


def advice_for_run(run: Path) -> str:
    return (
        f"{run} is the folder of a run, not of a model. Write its weights as a model with "
        f"`{command_line('export')} --workdir={shlex.quote(str(run))} --out=FOLDER`, and give that folder."
    )


def advice_for_missing(folder: Path, name: str) -> str:
    """For a folder that lacks the file `name`, which is its config or its weights."""
    # A run keeps its checkpoints in checkpoints/UPDATE/.
    for checkpoints in (folder.resolve(), *folder.resolve().parents):
        if checkpoints.name == "checkpoints" and (checkpoints.parent / "metrics.jsonl").is_file():
            return advice_for_run(checkpoints.parent)
    problem = f"The model folder {folder} has no {name}."
    verl_folders = (folder, folder / "actor", folder.parent)  # verl saves the config in actor/huggingface/.
    if any(any(place.glob("model_world_size_*.pt")) for place in verl_folders):
        return f"{problem} It belongs to a verl checkpoint: merge that first, with `python -m verl.model_merger merge`."
    if any(folder.glob("*.gguf")):
        return f"{problem} GGUF files cannot be trained. Give the model's original Hugging Face folder or name."
    if name != "config.json" and any(folder.glob("pytorch_model*.bin*")):
        return (
            f"{problem} Its weights are in PyTorch's .bin format. Convert them to safetensors, where PyTorch is "
            f"installed, with: {_CONVERT} {shlex.quote(str(folder))}"
        )
    inner = [
        *folder.glob("*/config.json"),
        *folder.glob("*/adapter_config.json"),
        *folder.glob("snapshots/*/config.json"),
    ]
    if inner:
        return f"{problem} Did you mean {max(inner).parent}?"
    return f"{problem} Copy the model again, whole. If it exists only as .bin files, convert those to safetensors."


# Finds a model's Hugging Face folder, on disk or on the hub, and works out what is in it.
#
# A folder holds a model, a PEFT adapter, or both. An adapter on its own takes whatever it lacks (the weights, the
# config, the tokenizer) from the base model that it names.


BUNDLED = {name: Path(__file__).parents[1] / name / "base" for name in ("quickstart", "alfworld_small")}
TOKENIZER_FILES = ["*.json", "*.jinja", "merges.txt"]
MODEL_FILES = [*TOKENIZER_FILES, "*.safetensors"]
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
VERL_ADAPTER_FOLDER = "lora_adapter"  # verl's model merger leaves the adapter here, beside the base weights.

log = logging.getLogger(__name__)


def find_folder(path: str, files: list[str] = MODEL_FILES, revision: str | None = None) -> Path:
    """`path` is a bundled model's name, a folder, or a hub's NAME or NAME@REVISION, whose `files` are downloaded."""
    if folder := _local_folder(path):
        return folder
    if user_path(path).is_file():
        raise UserError(f"{path} is a file. Set model.path to the folder that holds the model.")
    if "://" in path:
        raise UserError(f"There is no model folder {path!r} on this machine. Copy the model here, or export the run.")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", path):
        raise UserError(f"There is no model folder {path!r}. Set model.path to a folder or a hub name.")
    import huggingface_hub

    name, _, pinned = path.partition("@")
    try:
        snapshot = huggingface_hub.snapshot_download(
            name,
            revision=pinned or revision,
            allow_patterns=files,
            ignore_patterns=_subfolders_other_than(VERL_ADAPTER_FOLDER),
            tqdm_class=DownloadBar,
        )
    except Exception as error:  # The client's errors share no base class.
        raise UserError(
            f"{path!r} is not a folder, and downloading it failed: {gist(error)}. "
            "Check model.path and the network, or download the model and give its folder."
        ) from error
    return Path(snapshot)


def _subfolders_other_than(name: str) -> list[str]:
    """Wildcard patterns for the files in all other subfolders.

    The hub's patterns cannot say "except", so there is one for each letter at which a path can depart from `name`.
    """
    return [f"{name[:index]}[!{letter}]*/*" for index, letter in enumerate(f"{name}/")]


def _local_folder(path: str) -> Path | None:
    folder = BUNDLED.get(path, user_path(path))
    return folder if path and folder.is_dir() else None


def read_json(folder: Path, name: str) -> dict[str, Any]:
    if not (folder / name).is_file():
        raise UserError(advice_for_missing(folder, name))
    try:
        content = json.loads(read_text(folder / name, "model file"))
    except ValueError as error:
        raise UserError(f"{folder / name} is not valid JSON ({error}). Copy the model again, whole.") from error
    if not isinstance(content, dict):
        raise UserError(f"{folder / name} holds no JSON object. Copy the model again, whole.")
    return content


def read_config(folder: Path) -> dict[str, Any]:
    """The model's config.json."""
    folder = folder_with(folder, "config.json")
    config = read_json(folder, "config.json")
    if "model_type" not in config and {"format", "config"} <= config.keys():
        raise UserError(advice_for_run(folder))
    return config


def generation_settings(folder: Path) -> dict[str, Any]:
    folder = folder_with(folder, "generation_config.json", "config.json")
    return read_json(
        folder, "generation_config.json" if (folder / "generation_config.json").is_file() else "config.json"
    )


def says_tied(folder: Path) -> bool:
    return bool(text_config(read_config(folder)).get("tie_word_embeddings"))


def read_spec(path: str) -> ModelSpec:
    """The model's sizes. Weights are downloaded only if they can overrule config.json, and never for a standard Qwen.

    They can in two ways: a "tied" model may hold a head of its own, and an adapter may replace the embedding or head.
    """
    if path in STANDARD_SPECS and not _local_folder(path):
        return STANDARD_SPECS[path]
    folder = find_folder(path, ["config.json", f"*{ADAPTER_CONFIG}", WEIGHTS_INDEX])
    spec = ModelSpec.from_hf(read_config(folder))
    if _adapter_folder(folder):
        tensors = open_tensors(find_folder(path))
        vocab = tensors[EMBEDDING].shape[0] if EMBEDDING in tensors else spec.vocab
        return dataclasses.replace(spec, vocab=vocab, tied=spec.tied and not has_own_head(tensors))
    if spec.tied and _may_store_head(path, folder):
        return dataclasses.replace(spec, tied=not has_own_head(open_tensors(find_folder(path))))
    return spec


def _may_store_head(path: str, folder: Path) -> bool:
    if (folder / WEIGHTS).is_file():
        return HEAD in open_file(folder / WEIGHTS)
    if (folder / WEIGHTS_INDEX).is_file():
        return HEAD in map(plain_name, _weight_map(folder))
    if _local_folder(path):
        return False
    import huggingface_hub

    name, _, pinned = path.partition("@")
    try:
        metadata = huggingface_hub.get_safetensors_metadata(name, revision=pinned or None)
        return HEAD in map(plain_name, metadata.weight_map)
    except Exception:  # Not every mirror serves a file's header alone. The download then settles the question.
        return True


def open_tensors(folder: Path) -> Tensors:
    """All of the model's tensors by their Hugging Face names, with the folder's adapter applied if it has one."""
    adapter = _adapter_folder(folder)
    base = _named_base(adapter, MODEL_FILES) if adapter and not _has_weights(folder) else folder
    tensors = _open_weights(base)
    tied = says_tied(folder)
    if tied and EMBEDDING not in tensors and HEAD in tensors:  # Of two tied tensors, a trainer may save either.
        tensors[EMBEDDING] = tensors.pop(HEAD)
    if adapter:
        return apply_adapter(tensors, tied, adapter, read_json(adapter, ADAPTER_CONFIG))
    return tensors


def log_adapters(folder: Path) -> None:
    """Says which adapter is applied. One in any other subfolder may be an old checkpoint, so it is only a warning."""
    if adapter := _adapter_folder(folder):
        log.info("Applying the LoRA adapter in %s.", adapter)
    elif others := [*folder.glob(f"*/{ADAPTER_CONFIG}"), *folder.glob(f"*/*/{ADAPTER_CONFIG}")]:
        log.warning("The adapter in %s is not applied. To use it, give that folder as model.path.", max(others).parent)


def _has_weights(folder: Path) -> bool:
    """Weights that we cannot read count too, so that an adapter beside them is never put on other ones."""
    return any(folder.glob("model*.safetensors*")) or any(folder.glob("pytorch_model*.bin*"))


def _open_weights(folder: Path) -> Tensors:
    if (folder / WEIGHTS).is_file():
        return open_file(folder / WEIGHTS)
    if not (folder / WEIGHTS_INDEX).is_file():
        raise UserError(advice_for_missing(folder, WEIGHTS))
    tensors: Tensors = {}
    for shard in sorted(set(_weight_map(folder).values())):
        tensors |= open_file(folder / shard)
    return tensors


def _weight_map(folder: Path) -> dict[str, str]:
    """The file that holds each tensor of a sharded model."""
    return read_json(folder, WEIGHTS_INDEX).get("weight_map", {})


def tokenizer_folder(folder: Path) -> Path:
    return folder_with(folder, "tokenizer.json", "vocab.json", "tokenizer_config.json", "chat_template.jinja")


def folder_with(folder: Path, *names: str) -> Path:
    """`folder` itself, unless it is an adapter on its own and has none of these small files. Then its base's."""
    if any((folder / name).is_file() for name in names) or _has_weights(folder):
        return folder
    adapter = _adapter_folder(folder)
    return _named_base(adapter, TOKENIZER_FILES) if adapter else folder


def _adapter_folder(folder: Path) -> Path | None:
    """Where the folder's adapter is, if it has one. Half of an adapter counts too, so that it is never overlooked."""
    names = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin")
    places = [place for place in (folder, folder / VERL_ADAPTER_FOLDER) if any((place / x).is_file() for x in names)]
    if len(places) > 1:
        raise UserError(f"{folder} holds two adapters, one of them in {VERL_ADAPTER_FOLDER}/. Remove one.")
    return places[0] if places else None


def _named_base(adapter: Path, files: list[str]) -> Path:
    settings = read_json(adapter, ADAPTER_CONFIG)
    name, setting = settings.get("base_model_name_or_path"), f"base_model_name_or_path in {adapter / ADAPTER_CONFIG}"
    if not name or not isinstance(name, str):
        advice = f"Give {adapter.parent} as model.path" if _has_weights(adapter.parent) else f"Set {setting}"
        raise UserError(f"{adapter} holds an adapter that names no base model. {advice}.")
    try:
        base = find_folder(name, files, settings.get("revision"))
    except UserError as error:
        raise UserError(f"The adapter's base model cannot be found, so correct {setting}. {error}") from error
    if _adapter_folder(base):
        raise UserError(f"The adapter's base model {name} holds an adapter too. Merge that one, or correct {setting}.")
    return base
