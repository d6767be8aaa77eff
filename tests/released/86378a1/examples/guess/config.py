"""A short run of the guessing game, small enough for a CPU."""

from pathlib import Path

from ml_collections import ConfigDict

from pcsd_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.model.path = "quickstart"
    config.env.update(name=f"{Path(__file__).with_name('environment.py')}:Guess", max_turns=4, actors=1)
    config.rollout.update(tasks=2, group_size=4, max_prompt_tokens=512, max_response_tokens=32)
    config.train.updates = 2
    config.eval.episodes = 8
    return config
