"""A growing chat with tool calls, trained on a fractional score."""

from pathlib import Path

from ml_collections import ConfigDict

from pcsd_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.model.path = "Qwen/Qwen2.5-0.5B-Instruct"
    config.env.update(name=f"{Path(__file__).with_name('environment.py')}:Stock", dialogue="chat", max_turns=4)
    config.reward.signal = "score"
    config.rollout.update(tasks=4, group_size=4, max_prompt_tokens=1024, max_response_tokens=96)
    config.train.updates = 10
    config.eval.episodes = 32
    return config
