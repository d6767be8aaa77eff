"""Lets a CPU run an accelerator's kernels."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import tpu as pltpu


@contextlib.contextmanager
def running_on_a_cpu(kernel):
    """Pallas is interpreted. cuDNN needs a GPU, so JAX's XLA implementation of the same function answers for it."""
    real = jax.nn.dot_product_attention

    def stand_in(q, k, v, *, implementation, mask=None, is_causal=False, **lengths):
        assert implementation == "cudnn" and k.shape[1] % 64 == 0
        assert not is_causal or q.shape[1] == k.shape[1]  # Its causal mask has no offset.
        assert mask is None or (mask.dtype == bool and mask.shape[1:] == (1, q.shape[1], k.shape[1]))
        output = real(q, k, v, mask=mask, is_causal=is_causal, implementation="xla", **lengths)
        is_within = jnp.arange(q.shape[1]) < lengths.get("query_seq_lengths", jnp.array([q.shape[1]]))[:, None]
        return jnp.where(is_within[..., None, None], output, jnp.nan)  # cuDNN may leave anything beyond a length.

    pltpu.set_tpu_interpret_mode(True)  # for all threads, since a run compiles in several
    try:
        with pytest.MonkeyPatch.context() as patch:
            if kernel == "cudnn":
                patch.setattr(jax.nn, "dot_product_attention", stand_in)
            yield
    finally:
        pltpu.set_tpu_interpret_mode(None)
