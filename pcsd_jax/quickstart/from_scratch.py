"""Makes a small model out of random weights and demonstrations. The bundled models are built with it."""

import dataclasses
import json
import math
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

from pcsd_jax.configs import base
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.model.weights import copy_tokenizer, hf_config, random_params, save_model
from pcsd_jax.runs.export import export
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.training.sft import train

MOST_UPDATES = 100  # Each is one line of progress, and one stair of the learning rate.


def train_from_scratch(
    spec: ModelSpec,
    tokenizer: Path,
    demonstrations: Iterable[Mapping[str, Any]],
    output: Path,
    *,
    steps: int,
    rows: int = 32,
    learning_rate: float = 0.015,
    micro_tokens: int = 1024,
    seed: int = 0,
    scratch: Path | None = None,
) -> list[float]:
    """Writes a Hugging Face folder into `output`, once training has ended. Returns each update's loss.

    `tokenizer` is a folder with a tokenizer and its chat template. A demonstration is what a line of sft.py's JSON
    Lines holds. The run is kept in `scratch` if that is given, and the same call then resumes it.
    """
    with tempfile.TemporaryDirectory() as temporary:
        folder = scratch or Path(temporary)
        initial, data, run = folder / "initial", folder / "demonstrations.jsonl", folder / "run"
        write_random_model(initial, spec, tokenizer, seed)
        with data.open("w") as file:
            file.writelines(json.dumps(record) + "\n" for record in demonstrations)

        config = base.get_config()
        config.update(seed=seed, parallel="pmap")
        config.model.path = str(initial)
        config.sft.update(data=(str(data),), steps=math.ceil(steps / MOST_UPDATES))
        updates = math.ceil(steps / config.sft.steps)
        config.train.update(updates=updates, minibatch_rows=rows, micro_tokens=micro_tokens, length_step=64)
        config.train.update(optimizer="muon", learning_rate=learning_rate, weight_decay=0.02)
        config.train.update(decay="linear", decay_updates=updates)
        config.checkpoint.update(every=20, keep=1)
        metrics = train(config, str(run))

        trained = Path(temporary) / "trained"
        export(Workdir(run), str(trained))
        # Only the weights are new. An export's other files describe a run, and this is a base model.
        shutil.copytree(initial, output, copy_function=shutil.copyfile, dirs_exist_ok=True)
        shutil.copyfile(trained / "model.safetensors", output / "model.safetensors")
    return [row["loss/total"] for row in metrics]


def write_random_model(folder: Path, spec: ModelSpec, tokenizer: Path, seed: int = 0) -> None:
    """A Hugging Face folder whose vocabulary has the tokenizer's size."""
    folder.mkdir(parents=True, exist_ok=True)
    copy_tokenizer(tokenizer, folder)
    (folder / "config.json").write_text("{}")  # Chat reads it, and the real one needs Chat's size.
    chat = Chat(folder)
    spec = dataclasses.replace(spec, vocab=chat.size)
    params = jax.jit(random_params, static_argnums=0)(spec, jax.random.key(seed))
    save_model(folder, hf_config(spec) | {"eos_token_id": chat.end_of_turn}, params)
