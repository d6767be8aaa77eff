"""Finds a model's Hugging Face folder, on disk or on the hub, and reads its small files."""

import json
import re
from pathlib import Path
from typing import Any

from pcsd_jax.envs.text_files import read_text
from pcsd_jax.errors import UserError, gist
from pcsd_jax.model.spec import STANDARD_SPECS, ModelSpec
from pcsd_jax.paths import user_path

BUNDLED = {"quickstart": Path(__file__).parents[1] / "quickstart" / "base"}
TOKENIZER_FILES = ["*.json", "*.jinja", "merges.txt"]
MODEL_FILES = [*TOKENIZER_FILES, "*.safetensors"]


def find_folder(path: str, files: list[str] = MODEL_FILES) -> Path:
    """`path` is a bundled model's name, a folder, or a hub name, whose `files` are then downloaded."""
    folder = BUNDLED.get(path, user_path(path))
    if folder.is_dir() and path:
        return folder
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", path):
        raise UserError(f"There is no model folder {path!r}. Set model.path to a folder or a hub name.")
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(path, allow_patterns=files, ignore_patterns=["*/*"]))
    except Exception as error:  # the client's errors share no base class
        raise UserError(
            f"{path!r} is not a folder, and downloading it failed: {gist(error)}. "
            "Check model.path and the network, or download the model and give its folder."
        ) from error


def read_json(folder: Path, name: str) -> dict[str, Any]:
    file = folder / name
    if not file.is_file():
        raise UserError(f"The model folder {folder} has no {name}. Copy the model again, whole.")
    try:
        content = json.loads(read_text(file, "model file"))
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON ({error}). Copy the model again, whole.") from error
    if not isinstance(content, dict):
        raise UserError(f"{file} holds no JSON object. Copy the model again, whole.")
    return content


def read_spec(path: str) -> ModelSpec:
    """Downloads config.json at most, and nothing for a standard Qwen."""
    if path in STANDARD_SPECS and not Path(path).is_dir():
        return STANDARD_SPECS[path]
    return ModelSpec.from_hf(read_json(find_folder(path, ["config.json"]), "config.json"))
