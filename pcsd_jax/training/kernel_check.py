"""Checks an accelerator's attention kernels against plain XLA, on a small input, before a run relies on them."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pcsd_jax.errors import UserError, gist
from pcsd_jax.learning.packing import Packer, Row, Shape, lay_out
from pcsd_jax.model.attention import TILE, attend
from pcsd_jax.model.layers import Compute
from pcsd_jax.model.logprobs import LanguageModel
from pcsd_jax.model.pages import Pages
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.sampling import cache
from pcsd_jax.sampling.work import CACHE_BLOCK

TOLERANCE = 0.05  # Rounding to bfloat16 gives about 0.005, and one wrong tile far more than this.
ADVICE = "Run with --config.model.attention=xla, which is slower but uses no kernel, and please report this."


def check_kernels(model: LanguageModel, device: Any) -> dict[str, float]:
    """Returns each check's relative error, or raises if one is too large."""
    kernel = model.compute.kernel
    if kernel == "xla":
        return {}
    try:
        with jax.default_device(device):
            by_rows = [attention_errors(model, rows) for rows in ((4, 16) if kernel == "cudnn" else (4,))]
            errors = {name: float(np.max([x[name] for x in by_rows])) for name in by_rows[0]}
            errors["decoding"] = decoding_error(model.compute, model.spec)
    except Exception as error:  # Kernels refuse devices and library versions with errors of many kinds.
        raise UserError(f"The {kernel} attention kernel does not run here ({gist(error)}). {ADVICE}") from error
    for name, error_size in errors.items():
        if not error_size < TOLERANCE:
            raise UserError(
                f"The {kernel} attention kernel differs from XLA in {name}, by a relative error of {error_size:.2g}. "
                f"{ADVICE}"
            )
    return errors


def attention_errors(model: LanguageModel, rows: int) -> dict[str, float]:
    """Returns the largest relative error of any token, for rows that share pages, with and without a prefix.

    The bin has room for `rows`, by which cuDNN chooses between its two layouts.
    """
    spec, random = model.spec, np.random.default_rng(0)
    pages = shared_rows(random, rows)
    is_real = (pages.owner < pages.owned.size).repeat(len(pages.ids) // len(pages.owner))[:, None, None]

    def draw(length: int, heads: int) -> jax.Array:
        return jnp.asarray(random.standard_normal((length, heads, spec.head_size)), model.compute.dtype)

    q, k, v, d_output = (draw(len(pages.ids), x) for x in (spec.heads, spec.kv_heads, spec.kv_heads, spec.heads))
    prefix = draw(TILE, spec.kv_heads), draw(TILE, spec.kv_heads)

    @functools.partial(jax.jit, static_argnums=0)
    def results(
        compute: Compute, pages: Pages, q: Any, k: Any, v: Any, prefix: Any, d_output: Any
    ) -> dict[str, jax.Array]:
        output, backward = jax.vjp(lambda q, k, v: is_real * attend(compute, pages, 0, q, k, v, None)[0], q, k, v)
        gradients = zip(("queries", "keys", "values"), backward(d_output), strict=True)
        return {
            "its output": output,
            "its output after a prefix": is_real * attend(compute, pages, 100, q, k, v, prefix)[0],
            **{f"the gradient of the {name}": gradient for name, gradient in gradients},
        }

    plain = dataclasses.replace(model.compute, kernel="xla")
    found, expected = (results(compute, pages, q, k, v, prefix, d_output) for compute in (model.compute, plain))
    return {name: _relative_error(found[name], expected[name]) for name in expected}


def decoding_error(compute: Compute, spec: ModelSpec, kernel: cache.Kernel | None = None) -> float:
    """Returns the largest relative error of any slot. The slots' lengths lie on both sides of a block's end."""
    kernel = kernel or cache.decoding_kernel(compute, spec)
    if kernel is cache.xla_attention:
        return 0.0
    capacity, random = 4 * CACHE_BLOCK, np.random.default_rng(0)
    lengths = np.array([0, 1, 37, 0, 2 * CACHE_BLOCK, 2 * CACHE_BLOCK + 1, capacity, 0], np.int32)  # 0 is unused
    rows = cache.Rows(None, jnp.asarray(np.maximum(lengths - 1, 0)), jnp.asarray(lengths > 0))
    q = jnp.asarray(random.standard_normal((len(lengths), 1, spec.heads, spec.head_size)), compute.dtype)
    keys, values = random.standard_normal((2, len(lengths), spec.kv_heads, capacity, spec.head_size))
    layer = cache.LayerCache(jnp.asarray(keys, compute.dtype), jnp.asarray(values, compute.dtype))
    found, expected = (np.asarray(jax.jit(x)(q, layer, rows))[lengths > 0] for x in (kernel, cache.xla_attention))
    return _relative_error(found, expected)


def shared_rows(random: np.random.Generator, rows: int) -> Pages:
    """Packs three rows with a common header, of which two also share their prompt. Some rows and pages stay unused."""
    header, first, second, *responses = (random.integers(1, 1000, size) for size in (40, 230, 100, 50, 17, 120))
    prompts = [np.concatenate([header, rest]) for rest in (first, first, second)]
    shape = Shape(3 * TILE, rows, 2 * TILE)
    (batch,) = Packer(1, (shape,)).split([Row(*pair) for pair in zip(prompts, responses, strict=True)])
    return lay_out(batch.bins[0], shape, 120)[0]


def _relative_error(found: Any, expected: Any) -> float:
    """Both are [tokens, ...]. A token's error is relative to its own size plus the typical one."""
    ours, theirs = (np.asarray(x, np.float32).reshape(len(x), -1) for x in (found, expected))
    sizes = np.linalg.norm(theirs, axis=1)
    return float(np.max(np.linalg.norm(ours - theirs, axis=1) / (sizes + sizes.mean())))
