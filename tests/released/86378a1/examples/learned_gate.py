"""Experimental: PCSD with a learned gate. The paper names this as future work, and gives no algorithm for it.

    python launch/train.py --config=quickstart --config.method=docs/examples/learned_gate.py:method

A logistic regression predicts, from each token's statistics, whether its turn had a positive advantage. PCSD's weight
is raised where a token looks like those of good turns, and lowered elsewhere. The coefficients start at zero, where the
weight is exactly PCSD's. The gate needs this objective of its own: trained on the distillation loss, it would collapse.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from pcsd_jax.episodes import Group, turns_of
from pcsd_jax.objective.losses import Tokens
from pcsd_jax.objective.methods import Credit, Learned, Method, Update, persistent_gate, response_gate, token_gate

WINDOWS = (token_gate, persistent_gate, response_gate)  # They look at one token, a few, and the whole response.
LEARNING_RATE = 0.01


def teacher_entropy(groups: Sequence[Group], update: Update) -> Credit:
    """Hands the teacher's uncertainty to the step."""
    turns = [turn for group in groups for turn in turns_of(group)]
    return Credit(values={"teacher_entropy": {turn: turn.views["teacher"].entropy for turn in turns}})


def init(key: Array, config: ConfigDict) -> dict[str, Array]:
    return {"coefficients": jnp.zeros(len(WINDOWS) + 2), "base_rate": jnp.zeros(())}


def evidence(tokens: Tokens, config: ConfigDict) -> Array:
    """[rows, T] by how much each token raises the log-odds that its turn's advantage is positive."""
    gap = jnp.where(tokens.mask, tokens.gap, 0)
    gates = [gate(gap, tokens.mask, config) - 0.5 for gate in WINDOWS]
    features = jnp.stack([*gates, tokens.entropy, tokens.values["teacher_entropy"]], axis=-1)
    return (features * tokens.params["coefficients"]).sum(-1)


def weighting(gap: Array, mask: Array, config: ConfigDict, tokens: Tokens) -> Array:
    """The base rate is left out, so that the gate does not close merely because most turns are bad."""
    return jnp.minimum(persistent_gate(gap, mask, config) * 2 * jax.nn.sigmoid(evidence(tokens, config)), 1)


def prediction_loss(tokens: Tokens, config: ConfigDict) -> Array:
    """A turn whose advantage is 0 has no sign to predict."""
    log_odds = evidence(tokens, config) + tokens.params["base_rate"]
    return (tokens.advantage != 0) * optax.sigmoid_binary_cross_entropy(log_odds, tokens.advantage > 0)


method = Method(
    weighting=weighting,
    credit=teacher_entropy,
    value_names=("teacher_entropy",),
    learned=Learned(init, prediction_loss, optimizer=lambda config: optax.adam(LEARNING_RATE)),
    metrics=lambda tokens, config: {"gate_evidence": jnp.abs(evidence(tokens, config))},
)
