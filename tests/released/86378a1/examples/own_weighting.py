"""A token weighting: learn only from tokens that the teacher favours more than their response's average."""

import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from pcsd_jax.objective.methods import Method


def above_average(gap: Array, mask: Array, config: ConfigDict) -> Array:
    mean = (gap * mask).sum(-1, keepdims=True) / jnp.maximum(mask.sum(-1, keepdims=True), 1)
    return jnp.where(gap > mean, 1.0, 0.0)


method = Method(weighting=above_average)
