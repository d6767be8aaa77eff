"""The real ALFWorld on a laptop: a small bundled model learns the official games, shown in a compact prompt.

    python launch/train.py --config=configs/alfworld_small.py

Runs on a CPU; see docs/quickstart.md.
"""

from ml_collections import ConfigDict

from pcsd_jax.configs import alfworld


def get_config() -> ConfigDict:
    config = alfworld.get_config()
    config.parallel = "pmap"
    config.model.path = "alfworld_small"
    config.env.update(name="pcsd_jax.alfworld_small.environment:AlfWorldSmall", history=0, actors=1)
    config.rollout.update(tasks=8, group_size=4, max_prompt_tokens=96, max_response_tokens=44, slots=32)
    config.train.update(updates=15, minibatch_rows=128, micro_tokens=1024, learning_rate=5e-4)
    # The paper's temperature of 0.4 would exaggerate the base model's careless habits, and so the gain from training.
    config.eval.update(episodes=64, temperature=0.7)
    return config
