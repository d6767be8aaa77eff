"""The bundled models' builders share these: a script's demonstrations, training on them, and the command."""

import argparse
import contextlib
import dataclasses
import json
import math
import random
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import tokenizers

from pcsd_jax.commands import set_up_console
from pcsd_jax.commands.flags import positive
from pcsd_jax.configs import base
from pcsd_jax.envs.protocol import Observation
from pcsd_jax.errors import Stopped, UserError
from pcsd_jax.hardware.devices import start_jax
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.model.weights import hf_config, random_params, save_model
from pcsd_jax.runs.export import export
from pcsd_jax.training.environments import Environments
from pcsd_jax.training.sft import train

BATCH_ROWS = 32
MOST_UPDATES = 100  # Each is one line of progress, and one stair of the learning rate.
USER, ASSISTANT, END = "<|user|>", "<|assistant|>", "<|endoftext|>"

Demonstration = dict[str, Any]  # one turn, as a line of sft.py's data holds it
# A script gets what the agent sees and whether it has its task's skills. It returns its reasoning and its command.
Script = Callable[[Observation, bool, random.Random], tuple[str, str]]


def demonstrations(
    environments: Environments, script: Script, turns: int, detour_share: float
) -> Iterator[Demonstration]:
    """Yields the turns of episode after episode of the training games, each of at most `turns`.

    Only a task's own skills make the script careful; another type's do not. In `detour_share` of the turns, a random
    command is played in place of the script's, so that the script shows how to recover.
    """
    all_skills, dice = environments.skill_texts(), random.Random(0)
    while True:
        task = dice.choice(environments.tasks("train"))
        own = environments.skills_for(task)
        skills = dice.choices(["", own, dice.choice(all_skills)], [0.4, 0.4, 0.2])[0]
        with contextlib.closing(environments.parts[""].environment.open(task)) as game:
            seen = game.reset()
            for _ in range(turns):
                reasoning, command = script(seen, skills == own, dice)
                reply = f"<think> {reasoning}</think><action>{command}</action>"
                message = environments.parts[""].prompt_format.message(0, [], seen)
                if skills and dice.random() < 0.5:  # where a student reads skills
                    prefix, message = "", f"{skills.lstrip()}\n\n{message}"
                else:  # where a teacher does
                    prefix = skills
                messages = [{"role": "user", "content": message}, {"role": "assistant", "content": reply}]
                yield {"prefix": prefix, "messages": messages}
                seen = game.step(dice.choice(["", *seen.admissible]) if dice.random() < detour_share else command)
                if seen.done:
                    break


def train_from_scratch(
    spec: ModelSpec, words: Iterable[str], turns: Iterable[Demonstration], output: Path, steps: int, micro_tokens: int
) -> list[float]:
    """Trains a model from random weights, and then writes its Hugging Face folder. Returns each update's loss.

    The model's tokenizer has a token for each of `words`, and bytes for the rest.
    """
    with tempfile.TemporaryDirectory() as scratch:
        initial, data, run, trained = (Path(scratch, name) for name in ("initial", "turns.jsonl", "run", "trained"))
        initial.mkdir()
        _write_tokenizer(initial, words)
        _write_random_weights(initial, spec)
        with data.open("w") as file:
            file.writelines(json.dumps(turn) + "\n" for turn in turns)

        config = base.get_config()
        config.parallel = "pmap"
        config.model.path = str(initial)
        config.sft.update(data=(str(data),), steps=math.ceil(steps / MOST_UPDATES))
        updates = math.ceil(steps / config.sft.steps)
        config.train.update(updates=updates, minibatch_rows=BATCH_ROWS, micro_tokens=micro_tokens, length_step=64)
        config.train.update(optimizer="muon", learning_rate=0.015, weight_decay=0.02)
        config.train.update(decay="linear", decay_updates=updates)
        config.checkpoint.update(every=MOST_UPDATES, keep=1)
        metrics = train(config, str(run))

        export(run, str(trained))
        # Only the weights are new. An export's other files describe a run, and this is a base model.
        shutil.copytree(initial, output, copy_function=shutil.copyfile, dirs_exist_ok=True)
        shutil.copyfile(trained / "model.safetensors", output / "model.safetensors")
    return [row["loss/total"] for row in metrics]


def _write_tokenizer(folder: Path, words: Iterable[str]) -> None:
    """The words are added tokens of a byte-level BPE without merges, which transformers' Qwen class loads as it is."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([USER, ASSISTANT, END])
    tokenizer.add_tokens([tokenizers.AddedToken(word, normalized=False) for word in dict.fromkeys(words)])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "Qwen2Tokenizer",
        "eos_token": END,
        "pad_token": END,
        "chat_template": USER + "{{ messages[0].content }}{% if add_generation_prompt %}" + ASSISTANT + "{% endif %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1) + "\n")


def _write_random_weights(folder: Path, spec: ModelSpec) -> None:
    (folder / "config.json").write_text("{}")  # Chat reads it, and the real one needs Chat's size.
    chat = Chat(folder)
    spec = dataclasses.replace(spec, vocab=chat.size)
    params = jax.jit(random_params, static_argnums=0)(spec, jax.random.key(0))
    save_model(folder, hf_config(spec) | {"eos_token_id": chat.end_of_turn}, params)


def build_from_flags(name: str, build: Callable[[Path, int], object], steps: int) -> None:
    """Calls `build(output, steps)` for the bundled model `name`."""
    parser = argparse.ArgumentParser(description=f"Trains the bundled model {name} from random weights.")
    parser.add_argument("--output", type=Path, required=True, help="a new or empty folder")
    parser.add_argument("--steps", type=positive, default=steps)
    flags = parser.parse_args()
    set_up_console()
    try:
        flags.output.mkdir(parents=True, exist_ok=True)
        if any(flags.output.iterdir()):
            parser.error(f"{flags.output} is not empty. Give a new folder as --output.")
        start_jax()
        print("Writing the demonstrations, and then training on them.", flush=True)
        build(flags.output, flags.steps)
    except (Stopped, KeyboardInterrupt):
        parser.exit(1, "The build was stopped. The next one starts afresh.\n")
    except (UserError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
    print(f"The model is in {flags.output}")
