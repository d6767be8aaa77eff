"""A loss: distil only where the reward does not already favour the turn."""

from jax import Array
from ml_collections import ConfigDict

from pcsd_jax.objective.losses import Tokens, base_loss, distillation
from pcsd_jax.objective.methods import Method


def distil_failures(tokens: Tokens, config: ConfigDict) -> Array:
    return base_loss(tokens, config) + (tokens.advantage <= 0) * distillation(tokens, config)


method = Method(loss=distil_failures)
