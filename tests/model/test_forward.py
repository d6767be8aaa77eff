"""The fast paths of scoring against the plain computation. tests/slow compares with transformers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import noisy_params, tiny_spec

from pcsd_jax.model.attention import attend
from pcsd_jax.model.buckets import bucket
from pcsd_jax.model.layers import Compute
from pcsd_jax.model.logprobs import Model, Prefix

SPEC = tiny_spec("qwen2", tied=False)
MODEL = Model(SPEC, Compute(logit_chunk=4), known_ids=17, temperature=0.7)
VARIABLES = {"params": noisy_params(SPEC)}
IDS = np.random.default_rng(0).integers(17, size=(3, 16))
START, LENGTH = np.array([5, 9, 0]), np.array([7, 2, 0])
MASK = np.arange(7) < LENGTH[:, None]


def plain_scores(variables, ids, start):
    hidden, head, _ = MODEL.decoder().apply(variables, ids, jnp.arange(ids.shape[1]))
    logp = jax.nn.log_softmax(hidden @ head[:17].T / 0.7)
    rows, positions = np.arange(3)[:, None], start[:, None] + np.arange(7)
    entropy = -(jnp.exp(logp) * logp).sum(-1)
    return logp[rows, positions - 1, ids[rows, positions]] * MASK, entropy[rows, positions - 1] * MASK


@pytest.mark.parametrize("remat", ["light", "full"])
def test_chunked_scores_and_gradients_match_whole_logits(remat):
    model = dataclasses.replace(MODEL, compute=Compute(logit_chunk=4, remat=remat))
    mix = np.random.default_rng(1).standard_normal((2, *MASK.shape))

    def with_gradient(score):
        def mixed(variables):
            return (jnp.stack(scores := score(variables)) * mix).sum(), scores

        return jax.jit(jax.grad(mixed, has_aux=True))(VARIABLES)

    ours = with_gradient(lambda variables: model.score(variables, jnp.array(IDS), jnp.array(START), MASK))
    plain = with_gradient(lambda variables: plain_scores(variables, IDS, START))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), ours, plain)


def test_a_prefix_read_once_equals_reading_it_with_every_row():
    skills = np.array([3, 1, 4, 1, 5])

    @jax.jit
    def ours(variables):
        prefix = Prefix(MODEL.read(variables, jnp.pad(skills, (0, 3))[None]), jnp.array(5))
        return MODEL.score(variables, jnp.array(IDS), jnp.array(START), MASK, prefix)

    plain = jax.jit(lambda x: plain_scores(x, np.hstack([np.tile(skills, (3, 1)), IDS]), START + 5))(VARIABLES)
    np.testing.assert_allclose(ours(VARIABLES), plain, atol=1e-5)


@pytest.mark.parametrize("prefix_length", [0, 20])
def test_blocked_attention_matches_jax(prefix_length):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((2, 400, heads, 8), np.float32) for heads in (6, 2, 2))
    prefix = tuple(rng.standard_normal((2, 1, 32, 2, 8), np.float32)) if prefix_length else None

    def plain(q, k, v):
        if prefix:
            k, v = (jnp.hstack([x[:, :20].repeat(2, 0), own]) for x, own in zip(prefix, (k, v), strict=True))
        return jax.nn.dot_product_attention(q, k, v, mask=jnp.tri(400, k.shape[1], prefix_length, bool)[None, None])

    def ours(q, k, v):
        return attend(q, k, v, prefix, kernel="xla", prefix_length=prefix_length)[0]

    def with_gradient(function, q, k, v):
        output, backward = jax.vjp(function, q, k, v)
        return output, *backward(q)

    for a, b in zip(*(jax.jit(with_gradient, static_argnums=0)(f, q, k, v) for f in (ours, plain)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


def test_buckets_are_few_and_tight():
    lengths = np.arange(1, 4609)
    padded = np.array([bucket(length, 64) for length in lengths])
    assert (padded >= lengths).all() and (padded <= np.maximum(lengths + 63, lengths * 1.0625)).all()
    assert len(set(padded)) <= 50
