"""The decoding kernels against XLA. The TPU kernel runs in Pallas's interpreter."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from scipy import special

from pcsd_jax.model.layers import Compute
from pcsd_jax.model.logprobs import LanguageModel
from pcsd_jax.model.spec import STANDARD_SPECS
from pcsd_jax.sampling import cache as kernels
from pcsd_jax.sampling.cache import LayerCache, Rows
from pcsd_jax.training.kernel_check import cache_error

QWEN_3B, QWEN_7B, QWEN_HALF_B = (STANDARD_SPECS[f"Qwen/Qwen2.5-{size}-Instruct"] for size in ("3B", "7B", "0.5B"))


@pytest.mark.parametrize("spec", [QWEN_3B, pytest.param(QWEN_7B, marks=pytest.mark.slow)])
def test_the_tpu_kernel_matches_xla(spec):
    with pltpu.force_tpu_interpret_mode():
        assert 0 < cache_error(LanguageModel(spec, Compute(jnp.bfloat16), 1), kernels.paged_attention) < 0.01


def test_the_arguments_given_to_cudnn_mean_the_same_attention():
    """JAX's own XLA implementation stands in for cuDNN, which needs a GPU."""
    stand_in = functools.partial(kernels.cudnn_attention, implementation="xla")
    assert 0 < cache_error(LanguageModel(QWEN_HALF_B, Compute(), 1), stand_in) < 1e-5


def test_a_kernel_that_reads_one_position_too_many_is_caught():
    def faulty(q, cache, rows):
        return kernels.cudnn_attention(q, cache, rows._replace(start=rows.start + 1), "xla")

    assert cache_error(LanguageModel(QWEN_HALF_B, Compute(), 1), faulty) > 0.3


def test_narrow_heads_float32_and_the_xla_setting_turn_the_kernel_off():
    tpu = Compute(jnp.bfloat16, "pallas")
    assert kernels.decoding_kernel(tpu, QWEN_3B) is kernels.paged_attention
    assert kernels.decoding_kernel(tpu, QWEN_HALF_B) is kernels.xla_attention
    assert kernels.decoding_kernel(dataclasses.replace(tpu, dtype=jnp.float32), QWEN_3B) is kernels.xla_attention
    assert kernels.decoding_kernel(dataclasses.replace(tpu, kernel="xla"), QWEN_3B) is kernels.xla_attention


@pytest.mark.parametrize(
    "attend",
    [
        kernels.xla_attention,
        kernels.row_by_row_attention,
        functools.partial(kernels.cudnn_prefill, implementation="xla"),
    ],
)
def test_chunks_attend_to_their_own_slots_up_to_their_own_positions(attend):
    rng = np.random.default_rng(0)
    q, (keys, values) = (
        rng.standard_normal((4, 5, 6, 8), np.float32),
        rng.standard_normal((2, 3, 2, 512, 8), np.float32),
    )
    rows = Rows(slot=np.array([2, 0, 2, 0]), start=np.array([253, 0, 400, 0]), used=np.array([True, True, True, False]))
    output = np.asarray(jax.jit(attend)(q, LayerCache(keys, values), rows))
    for row, token, head in np.ndindex(3, 5, 6):
        visible = rows.slot[row], head // 3, slice(rows.start[row] + token + 1)
        expected = special.softmax(keys[visible] @ q[row, token, head] / 8**0.5) @ values[visible]
        np.testing.assert_allclose(output[row, token, head], expected, atol=1e-5)


def test_a_chunk_is_written_as_one_window_and_padding_not_at_all():
    old, new = np.zeros((3, 2, 16, 4), np.float32), np.random.default_rng(0).standard_normal((3, 5, 2, 4), np.float32)
    rows = Rows(slot=np.array([2, 2, 0]), start=np.array([6, 11, 0]), used=np.array([True, True, False]))
    write, expected = jax.jit(LayerCache.write), old.copy()
    expected[2, :, 6:] = np.concatenate(new[:2]).swapaxes(0, 1)
    np.testing.assert_array_equal(write(LayerCache(old, old), rows, new, new).values, expected)
    assert "update_window_dims = [2, 3]" in write.lower(LayerCache(old, old), rows, new, new).as_text()


@pytest.mark.parametrize("capacity, waits", [(192, False), (512, True)])
def test_only_slots_of_several_blocks_are_read_in_a_loop_of_varying_length(capacity, waits):
    cache, rows = LayerCache(*jnp.zeros((2, 3, 1, capacity, 8))), Rows(None, jnp.arange(3), jnp.ones(3, bool))
    assert ("while" in str(jax.make_jaxpr(kernels.xla_attention)(jnp.zeros((3, 1, 2, 8)), cache, rows))) == waits
