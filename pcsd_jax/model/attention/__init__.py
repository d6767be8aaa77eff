"""Causal attention over pages (see `model/pages.py`), after an optional prefix that all rows follow.

Queries are [tokens, heads, size]. Keys and values are [tokens, kv_heads, size]. There is one implementation for each
kind of device, and the other two are checked against `xla.py`.
"""

from jax import Array, lax

from pcsd_jax.model.attention.cudnn import cudnn_attention
from pcsd_jax.model.attention.tiles import KEPT, MASKED, TILE, KeysValues, after_prefix
from pcsd_jax.model.attention.xla import xla_attention
from pcsd_jax.model.layers import Compute
from pcsd_jax.model.pages import Pages

__all__ = ["KEPT", "MASKED", "TILE", "KeysValues", "attend"]


def attend(
    compute: Compute, pages: Pages, prefix_length: Array | int, q: Array, k: Array, v: Array, prefix: KeysValues | None
) -> tuple[Array, KeysValues]:
    """Returns the output [tokens, heads, size], and the pages' own keys and values.

    `prefix` holds two arrays [padded, kv_heads, size], of which the first `prefix_length` entries are real. It gets no
    gradient.
    """
    prefix = lax.stop_gradient(prefix)
    if compute.kernel == "cudnn":
        return cudnn_attention(q, k, v, pages, prefix, prefix_length), (k, v)

    keys, values, ends = after_prefix(k, v, pages.ends, prefix, prefix_length)
    q = q * q.shape[-1] ** -0.5
    if compute.kernel == "pallas":
        from pcsd_jax.model.attention.tpu import tpu_attention  # Pallas is slow to import.

        return tpu_attention(q, keys, values, ends), (k, v)
    return xla_attention(q, keys, values, ends, compute.xla_tile), (k, v)
