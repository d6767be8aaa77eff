"""The ALFWorld experiment with Qwen3.5-2B, its thinking mode off.

    python launch/train.py --config=configs/alfworld_qwen35.py

Meant for one H100 or more. launch/fit.py checks whether it fits your devices.
"""

from ml_collections import ConfigDict

from pcsd_jax.configs import alfworld


def get_config() -> ConfigDict:
    config = alfworld.get_config()
    config.model.path = "Qwen/Qwen3.5-2B"
    return config
