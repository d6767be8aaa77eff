"""Each attention implementation against one plain softmax for each row, gradients included."""

import dataclasses
import functools
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from stand_ins import running_on_a_cpu
from tiny import tiny_config, tiny_spec

from pcsd_jax.errors import UserError
from pcsd_jax.hardware.devices import CHOICES, choices_for
from pcsd_jax.model import attention
from pcsd_jax.model.layers import Compute
from pcsd_jax.model.logprobs import LanguageModel
from pcsd_jax.model.pages import NO_PAGE, PAGE
from pcsd_jax.training import kernel_check
from pcsd_jax.training.plan import make_plan

PAGES = kernel_check.shared_rows(np.random.default_rng(0), 4)
TOKENS, PADDED, PREFIX_LENGTH = len(PAGES.ids), 512, 237  # The prefix's second tile is all padding.


def visible_by_row():
    """[tokens, tokens], from the table of rows and not from `ends`."""
    visible = np.eye(TOKENS, dtype=bool)
    for pages in PAGES.table:
        tokens = (pages[pages != NO_PAGE, None] * PAGE + np.arange(PAGE)).ravel()
        visible[np.ix_(tokens, tokens)] = np.tri(len(tokens), dtype=bool)
    return visible


def plain(q, k, v, prefix):
    visible = visible_by_row()
    if prefix:
        k, v = (jnp.concatenate([before[:PREFIX_LENGTH], own]) for before, own in zip(prefix, (k, v), strict=True))
        visible = np.hstack([np.ones((TOKENS, PREFIX_LENGTH), bool), visible])
    scores = jnp.einsum("qhd,khd->hqk", q, k.repeat(2, 1)) / np.sqrt(q.shape[-1])
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores, where=visible), v.repeat(2, 1))


@pytest.mark.parametrize("has_prefix", [False, True])
@pytest.mark.parametrize(("kernel", "rows"), [("xla", 4), ("pallas", 4), ("cudnn", 4), ("cudnn", 16)])
def test_attention_matches_plain_rows(kernel, rows, has_prefix, monkeypatch):
    monkeypatch.setattr("pcsd_jax.model.attention.MOST_MASKED_TOKENS", 320)  # Blocks then begin inside rows.

    def draw(length, heads):
        return random.standard_normal((length, heads, 64), np.float32)

    def ours(q, k, v, prefix):
        pages = jax.tree.map(jnp.asarray, kernel_check.shared_rows(np.random.default_rng(0), rows))
        return attention.attend(Compute(kernel=kernel), pages, PREFIX_LENGTH, q, k, v, prefix)[0]

    @functools.partial(jax.jit, static_argnums=0)
    def output_and_gradients(function, inputs, prefix, cotangent):
        is_real = (PAGES.owner != NO_PAGE).repeat(PAGE)[:, None, None]
        output, pull_back = jax.vjp(lambda *qkv: is_real * function(*qkv, prefix), *inputs)
        return output, pull_back(cotangent)

    random = np.random.default_rng(0)
    prefix = (draw(PADDED, 2), draw(PADDED, 2)) if has_prefix else None
    arguments = (draw(TOKENS, 4), draw(TOKENS, 2), draw(TOKENS, 2)), prefix, draw(TOKENS, 4)
    with running_on_a_cpu(kernel):
        found = output_and_gradients(ours, *arguments)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=5e-5), found, output_and_gradients(plain, *arguments)
    )


def test_the_check_at_start_up_passes_a_right_kernel_and_stops_on_a_wrong_gradient(monkeypatch):
    model = LanguageModel(tiny_spec(), Compute(jnp.bfloat16, "pallas"), 20)
    with running_on_a_cpu("pallas"):
        errors = kernel_check.check_kernels(model, jax.devices()[0])
    assert 0 < max(errors.values()) < 0.01

    def forgetting_a_token(q, k, v, ends):
        return attention.xla_attention(q, k.at[300].set(jax.lax.stop_gradient(k[300])), v, ends, 128)

    monkeypatch.setattr("pcsd_jax.model.attention_tpu.tpu_attention", forgetting_a_token)
    with pytest.raises(UserError, match=r"gradient of the keys.*model\.attention=xla"):
        kernel_check.check_kernels(model, jax.devices()[0])


def test_the_check_at_start_up_finds_a_kernel_that_fails_only_on_very_low_scores(monkeypatch):
    def without_subtracting_the_peak(q, k, v, ends):
        lowest = jnp.min(jnp.einsum("qd,kd->qk", q[:, 0], k[:, 0]))
        return attention.xla_attention(q, k, v, ends, 128) / (jnp.exp(lowest.astype(jnp.float32)) > 0)

    monkeypatch.setattr("pcsd_jax.model.attention_tpu.tpu_attention", without_subtracting_the_peak)
    with pytest.raises(UserError, match=r"relative error of (nan|inf)"):
        kernel_check.check_kernels(LanguageModel(tiny_spec(), Compute(jnp.bfloat16, "pallas"), 20), jax.devices()[0])


def test_the_check_at_start_up_passes_what_cudnn_should_compute():
    model = LanguageModel(tiny_spec(), Compute(jnp.bfloat16, "cudnn"), 20)
    with running_on_a_cpu("cudnn"):
        errors = kernel_check.check_kernels(model, jax.devices()[0])
    assert errors["prefill"] > 0 and max(errors.values()) < 0.02


def test_a_kernel_that_cannot_run_names_the_way_out(monkeypatch):
    monkeypatch.setattr(jax.nn, "dot_product_attention", Mock(side_effect=RuntimeError("no engine")))
    with pytest.raises(UserError, match=r"does not run here \(no engine\).*model\.attention=xla"):
        kernel_check.check_kernels(LanguageModel(tiny_spec(), Compute(jnp.bfloat16, "cudnn"), 20), jax.devices()[0])


@pytest.mark.parametrize(
    ("platform", "kind", "capability", "kernel"),
    [
        ("cpu", "cpu", None, "xla"),
        ("tpu", "TPU v5 lite", None, "pallas"),
        ("gpu", "NVIDIA A100", "8.0", "cudnn"),
        ("gpu", "NVIDIA TITAN RTX", "7.5", "xla"),
        ("gpu", "AMD Instinct MI300X", "gfx942", "xla"),
    ],
)
def test_the_kernel_follows_the_device(platform, kind, capability, kernel):
    device = SimpleNamespace(platform=platform, device_kind=kind, compute_capability=capability)
    assert choices_for(device).kernel == kernel


@pytest.mark.parametrize(
    ("dtype", "head_size", "kernel"),
    [("auto", 128, "cudnn"), ("auto", 256, "xla"), ("auto", 12, "xla"), ("float32", 128, "xla")],
)
def test_cudnn_is_used_only_for_what_it_supports(monkeypatch, tiny_model, dtype, head_size, kernel):
    monkeypatch.setitem(CHOICES, "cpu", CHOICES["gpu"])
    plan = make_plan(tiny_config(tiny_model, model__dtype=dtype))
    assert plan.model(20, dataclasses.replace(tiny_spec(), head_size=head_size)).compute.kernel == kernel


@pytest.mark.parametrize(("capability", "widest"), [("8.0", 128), ("9.0", 256), ("10.0", 128)])
def test_cudnn_takes_wider_heads_on_hopper(capability, widest):
    device = SimpleNamespace(platform="gpu", device_kind="NVIDIA", compute_capability=capability)
    assert choices_for(device).cudnn_head_size == widest
