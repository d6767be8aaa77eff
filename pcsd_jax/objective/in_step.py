"""Calls the parts of a method that run inside the compiled step, and checks the shapes that they return."""

import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from ml_collections import ConfigDict

from pcsd_jax.errors import UserError
from pcsd_jax.objective import losses
from pcsd_jax.objective.losses import Tokens
from pcsd_jax.objective.methods import Method


def tokens_of(mask: Array, logp: Array, entropy: Array, columns: Mapping[str, Any], params: Any) -> Tokens:
    """What a loss sees, before the weighting. A column named values/NAME is one of a method's own."""
    values = {name.removeprefix("values/"): x for name, x in columns.items() if name.startswith("values/")}
    fields = {name: x for name, x in columns.items() if not name.startswith("values/")}
    return Tokens(mask, logp, entropy, weight=jnp.zeros_like(logp), values=values, params=params, **fields)


def with_weights(method: Method, tokens: Tokens, config: ConfigDict) -> Tokens:
    """`tokens`, with `weight` set by the method's weighting. No gradient flows through a weight."""
    fixed = lax.stop_gradient(tokens)
    gap = teacher_gap(fixed)
    if method.weighting_reads_tokens:
        weight, used = method.weighting(gap, tokens.mask, config, tokens=fixed), tokens.mask
    else:
        # Turns without a teacher get zero distillation weight.
        weight, used = method.weighting(gap, tokens.mask, config), tokens.mask & tokens.has_teacher
    is_one_for_each_row = getattr(weight, "shape", None) == (len(gap), 1)
    if not (isinstance(weight, numbers.Real) or is_one_for_each_row):
        _check_shape(weight, tokens, f"The weighting of {config.method}")
    return tokens._replace(weight=lax.stop_gradient(jnp.where(used, weight, 0.0)))


def teacher_gap(tokens: Tokens) -> Array:
    """δ [rows, T], with zeros in the padding and in turns without a teacher."""
    return jnp.zeros_like(tokens.logp) if tokens.teacher_logp is None else jnp.where(tokens.mask, tokens.gap, 0)


def token_values(method: Method, tokens: Tokens, config: ConfigDict) -> dict[str, Array]:
    """The loss ("loss/total") and everything that is logged. Each is [rows, T], and 0 in the padding."""
    name = config.method
    values = {"logp": tokens.logp, "gap": teacher_gap(tokens), "policy/entropy": tokens.entropy}
    if tokens.ref_logp is not None:
        values["policy/kl"] = losses.kl(tokens)
    if isinstance(method.loss, losses.Sum):
        for term, loss in method.loss.terms.items():
            values[f"loss/{term}"] = _check_shape(loss(tokens, config), tokens, f"The loss term {term!r} of {name}")
    values["loss/total"] = _check_shape(method.loss(tokens, config), tokens, f"The loss of {name}")
    if tokens.old_logp is not None and _reads("advantage", method.loss, tokens, config):
        values["policy/clip_share"] = losses.is_clipped(tokens, config)
    # A weighting that takes `tokens` may report a factor which the loss applies by itself, so it is always logged.
    if method.weighting_reads_tokens or _reads("weight", method.loss, tokens, config):
        values["weight"] = tokens.weight
    if method.metrics:
        metrics = method.metrics(tokens, config)
        if not isinstance(metrics, Mapping):
            raise UserError(
                f"The metrics of {name} returned a {type(metrics).__name__}. Return a dictionary of arrays."
            )
        for key, value in metrics.items():
            values[f"method/{key}"] = _check_shape(value, tokens, f"The metric {key!r} of {name}")
    return {key: jnp.where(tokens.mask, value, 0.0) for key, value in values.items()}


def checked_divergence(method: Method, config: ConfigDict, student: Array, teacher: Array) -> Array:
    assert method.divergence
    divergence = method.divergence(student, teacher, config)
    if (shape := getattr(divergence, "shape", None)) != student.shape[:1]:
        raise UserError(
            f"The divergence of {config.method} must have the shape [tokens], which is {student.shape[:1]} here, but "
            f"it has {shape}. Sum over the vocabulary, which is the last axis."
        )
    return divergence


def learned_loss(method: Method, tokens: Tokens, params: Any, config: ConfigDict) -> Array:
    """The objective [rows, T] of the method's own parameters, which alone get its gradient."""
    assert method.learned
    loss = method.learned.loss(lax.stop_gradient(tokens)._replace(params=params), config)
    return jnp.where(tokens.mask, _check_shape(loss, tokens, f"The learned loss of {config.method}"), 0.0)


def _reads(field: str, loss: losses.Loss, tokens: Tokens, config: ConfigDict) -> bool:
    """Whether any operation of the loss takes this field of `tokens`. It only traces the loss, and computes nothing."""
    traced = jax.make_jaxpr(lambda x: loss(tokens._replace(**{field: x}), config))(getattr(tokens, field)).jaxpr
    used = [*traced.outvars, *(operand for operation in traced.eqns for operand in operation.invars)]
    return any(operand is traced.invars[0] for operand in used)


def _check_shape(value: Any, tokens: Tokens, what: str) -> Array:
    shape = getattr(value, "shape", None)
    if shape != tokens.mask.shape:
        came = f"a {type(value).__name__}" if shape is None else f"the shape {shape}"
        raise UserError(
            f"{what} must have the shape [rows, T], which is {tokens.mask.shape} here, but it returned {came}. "
            "Return one number for each token: the step applies the mask and takes the mean."
        )
    return value


# The ways to average per-token losses over a mini-batch.
#
# Each is Σ factor × loss / Σ count. Both sums run over tokens, so they can be added up over micro-batches and devices.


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
