"""The paper's ALFWorld experiment: Qwen2.5-3B-Instruct, 16 tasks × 8 episodes, 150 updates.

    python launch/train.py --config=configs/alfworld.py

Fits one H100, by the compiler's count, and is meant for a TPU v5e-8 too. launch/fit.py checks whether it fits yours.
"""

from ml_collections import ConfigDict

from pcsd_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.model.path = "Qwen/Qwen2.5-3B-Instruct"
    config.env.name = "pcsd_jax.envs.alfworld:AlfWorld"
    with config.unlocked():
        config.env.data_dir = ""  # empty for $ALFWORLD_DATA or ~/.cache/alfworld, downloaded if need be
        config.env.engine = "fast"  # or official
    return config
