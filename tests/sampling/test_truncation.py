"""Top-k and top-p against a sort."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from scipy import special
from tiny import noisy_params, plain_forward, sample, tiny_spec

from pcsd_jax.errors import UserError
from pcsd_jax.hardware.layout import AXIS, Layout
from pcsd_jax.model.attention import MASKED
from pcsd_jax.model.layers import Compute
from pcsd_jax.model.logprobs import LanguageModel
from pcsd_jax.sampling.draw import NO_TRUNCATION, Truncation
from pcsd_jax.sampling.sampler import Request, Sampler, SamplerShape


def kept_by_sorting(logits, truncation):
    best = np.argsort(-logits)[: truncation.top_k or None]
    shares = special.softmax(logits[best].astype(float))
    kept = best[np.cumsum(shares) - shares < truncation.top_p] if truncation.top_p < 1 else best
    return np.isin(np.arange(len(logits)), kept) & (logits > MASKED)


@pytest.mark.parametrize("truncation", [Truncation(1), Truncation(5000), Truncation(0, 0.9), Truncation(40, 0.7)])
def test_devices_keep_the_tokens_that_a_sort_keeps(truncation):
    logits = np.random.default_rng(0).normal([[-30], [-1], [0], [9]], [[1], [3], [9], [0.1]], (4, 768)).astype("f4")
    logits[:, 500:] = MASKED  # The last device has no token at all.
    mesh, parts = Layout(jax.devices()[:3]).mesh, P(None, AXIS)
    cut = jax.jit(jax.shard_map(truncation.apply, mesh=mesh, in_specs=parts, out_specs=parts, check_vma=False))(logits)
    kept = [kept_by_sorting(row, truncation) for row in logits]
    np.testing.assert_array_equal(cut, np.where(kept, logits, np.float32(MASKED)))


def test_the_sampler_draws_from_what_is_kept_at_its_temperature():
    spec, layout, truncation = tiny_spec(), Layout(jax.devices()[:2], "fsdp"), Truncation(6, 0.8)
    model, variables = LanguageModel(spec, Compute(), spec.vocab), {"params": noisy_params(spec)}
    sampler = Sampler(model, (), SamplerShape(32, 8, 1), layout, layout, truncation)
    prompt = np.arange(3, dtype=np.int32)
    responses, _ = sample(sampler, variables, [Request(tag, prompt, (tag,), 1) for tag in range(200)], 0.7)
    hidden, head, _ = jax.jit(lambda: plain_forward(model, variables, prompt[None]))()
    logits = np.asarray(hidden[0, -1] @ head.T) / 0.7
    kept = kept_by_sorting(logits, truncation)
    tokens, logp = np.concatenate([x.ids for x in responses]), np.concatenate([x.logp for x in responses])
    assert set(tokens) == set(np.flatnonzero(kept)) and 1 < kept.sum() < 6
    np.testing.assert_allclose(logp, logits[tokens] - special.logsumexp(logits[kept]), atol=1e-5)


def test_without_truncation_a_program_gains_nothing():
    assert not jax.make_jaxpr(NO_TRUNCATION.apply)(np.zeros((2, 256))).eqns


@pytest.mark.parametrize("settings", [(-1, 1.0), (0, 0.0), (0, 95.0), (0, float("nan"))])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(UserError, match="Cannot sample with"):
        Truncation(*settings)
