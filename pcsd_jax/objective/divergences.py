"""Divergences between the student's distribution S and the teacher's T, for `Method.divergence`.

Both are given as log-probs [tokens, vocabulary], and a divergence is [tokens].
"""

import jax
import jax.numpy as jnp
from jax import Array, lax


def forward_kl(student: Array, teacher: Array) -> Array:
    """KL(T‖S) = Σ T (log T − log S)"""
    return jnp.sum(jnp.exp(teacher) * (teacher - student), axis=-1)


def reverse_kl(student: Array, teacher: Array) -> Array:
    """KL(S‖T)"""
    return forward_kl(teacher, student)


def jensen_shannon(student: Array, teacher: Array, beta: float = 0.5) -> Array:
    """β KL(T‖M) + (1 − β) KL(S‖M), with M = β T + (1 − β) S and 0 < β < 1."""
    mixture = jnp.logaddexp(teacher + jnp.log(beta), student + jnp.log1p(-beta))
    return beta * forward_kl(mixture, teacher) + (1 - beta) * forward_kl(mixture, student)


def top_k(logp: Array, chosen_by: Array, k: int) -> Array:
    """[tokens, k]: the entries of `logp` at the k largest of `chosen_by`."""
    _, ids = lax.top_k(lax.stop_gradient(chosen_by), min(k, logp.shape[-1]))
    return jnp.take_along_axis(logp, ids, axis=-1)


def with_tail(logp: Array) -> Array:
    """[tokens, k] → [tokens, k + 1], whose last entry holds all the probability that the others leave."""
    kept = jnp.minimum(jax.nn.logsumexp(logp, axis=-1, keepdims=True), -1e-7)
    return jnp.concatenate([logp, jnp.log(-jnp.expm1(kept))], axis=-1)
