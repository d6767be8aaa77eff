"""The quickstart: a tiny bundled model learns small generated households, with no download.

    python launch/train.py --config=configs/quickstart.py

Runs on 2 CPU cores; see docs/quickstart.md.
"""

from ml_collections import ConfigDict

from pcsd_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.parallel = "pmap"
    config.model.path = "quickstart"
    config.env.update(name="pcsd_jax.quickstart.environment:Quickstart", max_turns=12, history=0, actors=1)
    with config.unlocked():
        config.env.data_dir = ""  # where the games are generated; empty for a folder in ~/.cache/pcsd-jax
        config.env.engine = "fast"  # or official
    # A turn is at most 48 tokens and a mini-batch is one micro-batch, so few shapes are compiled.
    config.rollout.update(tasks=8, group_size=4, max_prompt_tokens=37, max_response_tokens=11, sync_tokens=11)
    config.train.update(updates=15, minibatch_rows=32, micro_tokens=32 * 48, length_step=48, learning_rate=5e-4)
    return config
