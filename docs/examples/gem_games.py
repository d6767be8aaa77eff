"""Two of GEM's games, played as chats and trained on their fractional scores."""

from ml_collections import ConfigDict

from pcsd_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.model.path = "Qwen/Qwen2.5-3B-Instruct"
    config.env.update(name="pcsd_jax.envs.gym:GymEnvironment", dialogue="chat", max_turns=20)
    with config.unlocked():
        config.env.make = "gem:make"
        config.env.games = ("game:GuessTheNumber-v0-hard", "game:Sudoku-v0-easy")
        config.env.max_return = 1.0
    config.reward.signal = "score"
    config.rollout.max_prompt_tokens = 4096
    return config
