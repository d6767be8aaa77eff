"""Trains the base model of configs/alfworld_small.py from random weights, on a script's play of the training games.

python -m pcsd_jax.alfworld_small.build
"""

import itertools
import random
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from pcsd_jax.alfworld_small.demonstrator import WITH_SKILLS, WITHOUT_SKILLS, next_move
from pcsd_jax.configs.alfworld_small import get_config
from pcsd_jax.envs.protocol import Observation
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.quickstart.from_scratch import train_from_scratch
from pcsd_jax.quickstart.imitation import Demonstration, build_from_flags, demonstrations
from pcsd_jax.quickstart.vocabulary import write_word_tokenizer
from pcsd_jax.training.experiment import Experiment

SPEC = ModelSpec("qwen3", layers=3, width=64, mlp_width=128, heads=4, kv_heads=2, head_size=16, rope_base=1e5)
STEPS = 3000
BATCH_ROWS = 32
DETOUR_SHARE = 0.05
# A token is a tag, the label of a line, a blank line, or a word or number with the space before it.
_TOKEN = re.compile(r"</?\w+>|\n[\w ]+:|\n\n| ?\w+")


def build(output: Path, steps: int = STEPS) -> list[float]:
    """Writes a Hugging Face folder, once training has ended. Returns each update's loss."""
    config = get_config()
    endless = demonstrations(Experiment(config), _script, config.env.max_turns, DETOUR_SHARE)
    turns = list(itertools.islice(endless, steps * BATCH_ROWS))
    with tempfile.TemporaryDirectory() as tokenizer:
        write_word_tokenizer(Path(tokenizer), _words(turns))
        return train_from_scratch(SPEC, Path(tokenizer), turns, output, steps=steps, rows=BATCH_ROWS)


def _script(seen: Observation, has_skills: bool, dice: random.Random) -> tuple[str, str]:
    move = next_move(seen.goal, seen.text, WITH_SKILLS if has_skills else WITHOUT_SKILLS, dice)
    return move.response, move.command


def _words(turns: Iterable[Demonstration]) -> list[str]:
    """The vocabulary comes from the demonstrations, so it owes nothing to the validation games."""
    words = {word for turn in turns for message in turn["messages"] for word in _TOKEN.findall(message["content"])}
    return sorted(word for word in words if len(word) > 1)  # Single characters are tokens already.


if __name__ == "__main__":
    build_from_flags("alfworld_small", build, STEPS)
