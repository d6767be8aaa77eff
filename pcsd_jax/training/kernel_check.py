"""Checks an accelerator's attention kernels against plain XLA, on a small input, before a run relies on them."""

import dataclasses
import functools
from collections.abc import Iterator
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
from pcsd_jax.sampling import cache
from pcsd_jax.sampling.work import CACHE_BLOCK

TOLERANCE = 0.05  # Rounding to bfloat16 gives about 0.005, and one wrong tile far more than this.
MEAN_SCORES = 0, -120  # Qwen2.5 has scores near the second, and some versions of cuDNN give NaN there.
ADVICE = "Run with --config.model.attention=xla, which is slower but uses no kernel, and please report this."


def check_kernels(model: LanguageModel, device: Any) -> dict[str, float]:
    """Returns each check's relative error, or raises if one is too large."""
    kernel = model.compute.kernel
    if kernel == "xla":
        return {}
    errors: dict[str, float] = {}
    try:
        with jax.default_device(device):
            for name, size in _errors(model):
                errors[name] = float(np.maximum(size, errors.get(name, 0)))  # Unlike max, this keeps a NaN.
    except Exception as error:  # Kernels refuse devices and library versions with errors of many kinds.
        raise UserError(f"The {kernel} attention kernel does not run here ({gist(error)}). {ADVICE}") from error
    for name, size in errors.items():
        if not size < TOLERANCE:
            raise UserError(
                f"The {kernel} attention kernel differs from XLA in {name}, by a relative error of {size:.2g}. {ADVICE}"
            )
    return errors


def _errors(model: LanguageModel) -> Iterator[tuple[str, float]]:
    yield from attention_errors(model, rows=4)
    yield "decoding", cache_error(model, cache.decoding_kernel(model.compute, model.spec))
    if model.compute.kernel == "cudnn":
        yield from attention_errors(model, rows=16)  # With room for this many rows, cuDNN takes its other layout.
        yield "prefill", cache_error(model, cache.cudnn_prefill, tokens=32)


def attention_errors(model: LanguageModel, rows: int) -> Iterator[tuple[str, float]]:
    """Yields the largest relative error of any token, for rows that share pages, with and without a prefix."""
    spec, random = model.spec, np.random.default_rng(0)
    pages = shared_rows(random, rows)
    tokens = len(pages.ids)
    is_real = (pages.owner < pages.owned.size).repeat(tokens // len(pages.owner))[:, None, None]

    @functools.partial(jax.jit, static_argnums=0)
    def results(
        compute: Compute, pages: Pages, qkv: tuple[Any, Any, Any], prefix: Any, d_output: Any
    ) -> dict[str, jax.Array]:
        output, backward = jax.vjp(lambda q, k, v: is_real * attend(compute, pages, 0, q, k, v, None)[0], *qkv)
        gradients = zip(("queries", "keys", "values"), backward(d_output), strict=True)
        return {
            "its output": output,
            "its output after a prefix": is_real * attend(compute, pages, 100, *qkv, prefix)[0],
            **{f"the gradient of the {name}": gradient for name, gradient in gradients},
        }

    plain = dataclasses.replace(model.compute, kernel="xla")
    for score in MEAN_SCORES:
        q, k, v = _inputs(model, random, score, (tokens, spec.heads), (TILE + tokens, spec.kv_heads))
        inputs = (q, k[TILE:], v[TILE:]), (k[:TILE], v[:TILE]), random.standard_normal(q.shape).astype(q.dtype)
        found, expected = (results(compute, pages, *inputs) for compute in (model.compute, plain))
        yield from ((name, _relative_error(found[name], expected[name])) for name in expected)


def cache_error(model: LanguageModel, kernel: cache.Kernel, tokens: int = 1) -> float:
    """Returns the largest relative error of any slot. The slots' lengths lie on both sides of a block's end."""
    if kernel is cache.xla_attention:
        return 0.0
    spec, capacity, random, errors = model.spec, 4 * CACHE_BLOCK, np.random.default_rng(0), []
    lengths = np.array([0, tokens, 37, 0, 2 * CACHE_BLOCK, 2 * CACHE_BLOCK + 1, capacity, 0], np.int32)  # 0 is unused
    slots, used = len(lengths), lengths > 0
    rows: Any = cache.Rows(None if tokens == 1 else jnp.arange(slots)[::-1], used * (lengths - tokens), used)  # type: ignore[arg-type]
    for score in MEAN_SCORES:
        q, *layer = _inputs(model, random, score, (slots, tokens, spec.heads), (slots, spec.kv_heads, capacity))
        found, expected = (jax.jit(x)(q, cache.LayerCache(*layer), rows) for x in (kernel, cache.xla_attention))
        errors.append(_relative_error(np.asarray(found)[used], np.asarray(expected)[used]))
    return float(np.max(errors))


def _inputs(model: LanguageModel, random: np.random.Generator, score: float, queries: tuple, keys: tuple) -> list[Any]:
    """Draws queries, keys and values. The first number of each head moves every score to around `score`."""
    size = model.spec.head_size
    q, k, v = (random.standard_normal((*shape, size), np.float32) for shape in (queries, keys, keys))
    q[..., 0], k[..., 0] = 16, score * size**0.5 / 16
    return [x.astype(model.compute.dtype) for x in (q, k, v)]


def shared_rows(random: np.random.Generator, rows: int) -> Pages:
    """Packs three rows with a common header, of which two also share their prompt. Some rows and pages stay unused."""
    header, first, second, *responses = (random.integers(1, 1000, size) for size in (40, 230, 100, 50, 17, 120))
    prompts = [np.concatenate([header, rest]) for rest in (first, first, second)]
    shape = Shape(3 * TILE, rows, 2 * TILE)
    (batch,) = Packer(1, (shape,)).split([Row(*pair) for pair in zip(prompts, responses, strict=True)])
    return lay_out(batch.bins[0], shape, 120)[0]


def _relative_error(found: Any, expected: Any) -> float:
    """Both are [tokens, ...]. A token's error is relative to its own size plus the typical one.

    The first number of each head is left out, because the large inputs there magnify the rounding of its gradient.
    """
    ours, theirs = (np.asarray(x, np.float32)[..., 1:].reshape(len(x), -1) for x in (found, expected))
    sizes = np.linalg.norm(theirs, axis=1)
    return float(np.max(np.linalg.norm(ours - theirs, axis=1) / (sizes + sizes.mean())))
