"""The ways to average per-token losses over a mini-batch.

Each is Σ factor × loss / Σ count. Both sums run over tokens, so they can be added up over micro-batches and devices.
"""

import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from pcsd_jax.objective.interface import Method
from pcsd_jax.objective.losses import Tokens


def mean_of(method: Method, tokens: Tokens, config: ConfigDict) -> tuple[Array, Array]:
    """The factor and the count, both [rows, T]."""
    counted = (tokens.mask & method.counted(tokens) if method.counted else tokens.mask).astype(jnp.float32)
    share_of_response = counted / jnp.maximum(counted.sum(-1, keepdims=True), 1)
    kind = config.loss.mean
    if kind == "auto":
        kind = "responses" if config.loss.policy == "gspo" else method.mean
    return {
        "tokens": (counted, counted),
        "responses": (share_of_response, share_of_response),
        "constant": (counted, share_of_response * config.rollout.max_response_tokens),  # Dr. GRPO's
    }[kind]
