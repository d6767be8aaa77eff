"""Scoring on pages against the plain computation, one row at a time. tests/slow compares with transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from stand_ins import running_on_a_cpu
from tiny import noisy_params, plain_scores, tiny_spec

from pcsd_jax.learning.packing import Packer, Row, Shape, lay_out
from pcsd_jax.model.layers import Compute
from pcsd_jax.model.logprobs import LanguageModel

SHAPE = Shape(tokens=224, rows=8, length=80)  # Its attention tiles have 32 tokens.


def packed_rows():
    """A shared header, a repeated prompt, a repeated row, a chat's next turn, and a row that shares nothing."""
    random = np.random.default_rng(0)
    header, first, second, reply, *others = (random.integers(17, size=n) for n in (20, 17, 3, 16, 7, 1, 9, 5))
    prompt = np.r_[header, first]
    pairs = [(prompt, reply), (prompt, reply), (prompt, others[0]), (np.r_[header, second], others[1])]
    pairs += [(np.r_[prompt, reply, second], others[2]), (second, others[3])]
    (batch,) = Packer(1, (SHAPE,)).split([Row(*pair) for pair in pairs])
    return [(row.prompt_ids, row.response_ids) for row in batch.bins[0]], lay_out(batch.bins[0], SHAPE, 16)


ROWS, BATCH = packed_rows()


def model_and_variables(family, **compute):
    spec = tiny_spec(family, tied=False)
    model = LanguageModel(spec, Compute(logit_chunk=12, **compute), known_ids=17, temperature=0.7)
    return model, {"params": noisy_params(spec)}


@pytest.mark.parametrize(("family", "remat"), [("qwen2", "light"), ("qwen2", "full"), ("qwen3_5", "light")])
def test_scores_and_gradients_match_those_of_separate_rows(family, remat):
    model, variables = model_and_variables(family, remat=remat, wave=2)
    mix = np.random.default_rng(1).standard_normal((2, len(ROWS), 16))

    def with_gradient(score):
        def mixed(variables):
            scores = jnp.stack(score(variables))[:, : len(ROWS)]
            return (scores * mix).sum(), scores

        return jax.jit(jax.grad(mixed, has_aux=True))(variables)

    batch = jax.tree.map(jnp.asarray, BATCH)
    ours = with_gradient(lambda variables: model.score(model.forward(variables, batch[0]), *batch))
    plain = with_gradient(lambda variables: plain_scores(model, variables, ROWS))
    tolerance = {"qwen2": 2e-4, "qwen3_5": 1e-3}[family]  # The second has more layers, and gradients of over 30.
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance), ours, plain)


def test_cudnns_rows_are_gathered_from_small_pages_too():
    (model, variables), shape = model_and_variables("qwen2", kernel="cudnn"), Shape(256, 8, 128, page=4)
    (batch,) = Packer(1, (shape,)).split([Row(*pair) for pair in ROWS])
    pages, responses = jax.tree.map(jnp.asarray, lay_out(batch.bins[0], shape, 16))
    with running_on_a_cpu("cudnn"):
        logp, _ = jax.jit(lambda: model.score(model.forward(variables, pages), pages, responses))()
    plain, _ = plain_scores(model, variables, [(row.prompt_ids, row.response_ids) for row in batch.bins[0]])
    np.testing.assert_allclose(logp[: len(ROWS)], plain, atol=2e-4)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
def test_a_prefix_read_once_equals_reading_it_with_every_row(family):
    model, variables = model_and_variables(family)
    skills = np.random.default_rng(2).integers(17, size=37)

    @jax.jit
    def ours(variables, batch):
        prefix = model.read_prefix(variables, jnp.pad(skills, (0, 96 - 37)), jnp.array(37))
        return jnp.stack(model.score(model.forward(variables, batch[0], prefix), *batch))

    plain = plain_scores(model, variables, [(np.r_[skills, prompt], response) for prompt, response in ROWS])
    found = ours(variables, BATCH)
    np.testing.assert_allclose(found[:, : len(ROWS)], plain, atol=1e-5)
    assert not found[:, len(ROWS) :].any()
