"""The ALFWorld experiment with Qwen2.5-7B-Instruct.

    python launch/train.py --config=configs/alfworld_7b.py

Meant for a TPU v5e-32, or for several 80 GB GPUs. launch/fit.py checks whether it fits yours.
"""

from ml_collections import ConfigDict

from pcsd_jax.configs import alfworld


def get_config() -> ConfigDict:
    config = alfworld.get_config()
    config.model.path = "Qwen/Qwen2.5-7B-Instruct"
    return config
