"""The chunked delta rule where float32 is at its limits, against the plain recurrence in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import tiny_spec

from pcsd_jax.model.delta_net import Heads, chunk_step, prepare_chunks
from pcsd_jax.sampling.cache import empty_cache
from pcsd_jax.sampling.work import SamplerShape

TOKENS, SIZE = SamplerShape(1, 2048, 512).chunk, 8  # A prefill's chunks are the longest.


def token_by_token(state, tokens):
    outputs = []
    for q, k, v, log_decay, rate in zip(*tokens, strict=True):
        state = np.exp(log_decay) * state
        state = state + np.outer(k, rate * (v - k @ state))
        outputs.append(q @ state)
    return state, np.array(outputs)


@jax.jit
def chunked_with_gradient(state, tokens):
    results, backward = jax.vjp(lambda state, tokens: chunk_step(state, prepare_chunks(tokens)), state, tokens)
    return results, backward(jax.tree.map(jnp.ones_like, results))


@pytest.mark.parametrize("log_decay", [0.0, -20.0], ids=["nothing fades", "all fades at once"])
def test_a_chunk_of_nearly_equal_keys_has_the_right_results_and_finite_gradients(log_decay):
    random = np.random.default_rng(0)
    state, (q, noise, v) = random.standard_normal((SIZE, SIZE)), random.standard_normal((3, TOKENS, SIZE))
    k = (1 + 0.01 * noise) / np.linalg.norm(1 + 0.01 * noise, axis=1, keepdims=True)
    tokens = Heads(q, k, v, np.full(TOKENS, log_decay), np.full(TOKENS, 0.99))
    found, gradients = chunked_with_gradient(state, tokens)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, token_by_token(state, tokens))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))


def test_the_sampler_keeps_its_states_in_float32_for_a_model_in_bfloat16():
    live, saved = jax.eval_shape(lambda: empty_cache(tiny_spec("qwen3_5"), 2, 16, jnp.bfloat16))[0][0]
    assert live.state.dtype == saved.state.dtype == jnp.float32
