"""A method that shares its file with the config, and imports a module beside it."""

from scale import SCALE

from pcsd_jax.configs import base
from pcsd_jax.objective.methods import Method

method = Method(weighting=lambda gap, mask, config: SCALE)


def get_config():
    config = base.get_config()
    config.method = "mine.py:method"
    config.model.update(path="../../model", lora_rank=1)
    config.env.update(name="../../corridor/environment.py:Corridor", max_turns=2, actors=1)
    config.rollout.update(tasks=2, group_size=2, max_prompt_tokens=48, max_response_tokens=8)
    config.train.update(updates=1, micro_tokens=256, length_step=64, learning_rate=1e-3)
    config.eval.episodes = 2
    return config
