"""Trains the quickstart's base model from random weights, on scripted demonstrations of the training games.

python -m pcsd_jax.quickstart.build
"""

import itertools
import random
import tempfile
from pathlib import Path

from pcsd_jax.configs.quickstart import get_config
from pcsd_jax.envs.protocol import Observation
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.quickstart.demonstrator import WITH_SKILLS, next_moves
from pcsd_jax.quickstart.from_scratch import train_from_scratch
from pcsd_jax.quickstart.imitation import build_from_flags, demonstrations
from pcsd_jax.quickstart.vocabulary import write_tokenizer
from pcsd_jax.training.experiment import Experiment

SPEC = ModelSpec("qwen3", layers=2, width=64, mlp_width=128, heads=4, kv_heads=2, head_size=16, rope_base=1e4)
STEPS = 800
BATCH_ROWS = 32
TURNS = 10  # the most in one demonstration
DETOUR_SHARE = 0.08  # The share of turns that play a random command, so that the script shows how to recover.


def build(output: Path, steps: int = STEPS, spec: ModelSpec = SPEC) -> list[float]:
    """Writes a Hugging Face folder, once training has ended. Returns each update's loss."""
    experiment = Experiment(get_config())
    turns = itertools.islice(demonstrations(experiment, _script, TURNS, DETOUR_SHARE), steps * BATCH_ROWS)
    with tempfile.TemporaryDirectory() as tokenizer:
        write_tokenizer(Path(tokenizer), experiment.skill_texts)
        return train_from_scratch(spec, Path(tokenizer), turns, output, steps=steps, rows=BATCH_ROWS, micro_tokens=512)


def _script(seen: Observation, has_skills: bool, dice: random.Random) -> tuple[str, str]:
    moves = next_moves(seen, WITH_SKILLS if has_skills else 1)
    move = dice.choices(list(moves), list(moves.values()))[0]
    return move.response, move.command


if __name__ == "__main__":
    build_from_flags("quickstart", build, STEPS)
