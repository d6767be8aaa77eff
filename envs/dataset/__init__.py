"""One-turn tasks from a data set, scored by reward functions that were written for TRL or for verl."""

from pcsd_jax.envs.dataset.environment import Dataset

__all__ = ["Dataset"]
