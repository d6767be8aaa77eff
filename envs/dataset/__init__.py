"""One-turn tasks from a file of rows, scored by reward functions with the signature of TRL's."""

from pcsd_jax.envs.dataset.environment import Dataset

__all__ = ["Dataset"]
