"""Prefill and decode, each written as one device's work. The devices of a host run them together."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from pcsd_jax.hardware.layout import AXIS
from pcsd_jax.model.decoder import Decoder, Output
from pcsd_jax.model.delta_net import Recur
from pcsd_jax.model.logprobs import LanguageModel, Variables
from pcsd_jax.sampling.cache import Cache, LayerCache, Rows
from pcsd_jax.sampling.draw import draw
from pcsd_jax.sampling.kernels import Kernel
from pcsd_jax.sampling.pod import HOSTS
from pcsd_jax.sampling.states import decode_states, prefill_states
from pcsd_jax.sampling.truncation import Truncation
from pcsd_jax.sampling.work import Decode, Prefill, Sampled


def prefill(model: LanguageModel, kernel: Kernel, weights: Variables, cache: Cache, work: Prefill) -> Cache:
    """`work` is this device's part."""
    rows = Rows(work.slot, work.start, used=work.length > 0)
    recur = functools.partial(prefill_states, model.spec.delta_net, work.slot, work.start, work.length)
    return _forward(model, kernel, recur, weights, cache, rows, work.ids).memory


def decode(
    model: LanguageModel,
    kernel: Kernel,
    end_ids: tuple[int, ...],
    truncation: Truncation,
    steps: int,
    weights: Variables,
    cache: Cache,
    work: Decode,
    temperature: Array,
) -> tuple[Cache, Sampled]:
    """Samples up to `steps` tokens in each row; the likeliest ones at temperature 0.

    Every device is given the rows of the whole host. It runs the layers for its own rows, and computes its part
    of the logits for all of them.
    """
    width = len(work.slot) // lax.axis_size(AXIS)
    every_slot = width == len(jax.tree.leaves(cache)[0])

    def one_token(carry: tuple[Array, Cache, Decode, Sampled]) -> tuple[Array, Cache, Decode, Sampled]:
        step, cache, work, sampled = carry
        own = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, lax.axis_index(AXIS) * width, width), work)
        rows = Rows(None if every_slot else own.slot, own.position, used=own.budget > 0)
        recur = functools.partial(decode_states, model.spec.delta_net, *rows)
        hidden, head, cache = _forward(model, kernel, recur, weights, cache, rows, own.token[:, None])

        hidden = lax.all_gather(hidden[:, 0], AXIS, tiled=True)
        known_here = model.known_ids - lax.axis_index(AXIS) * len(head)
        part = dataclasses.replace(model, known_ids=known_here)  # type: ignore[arg-type]
        logits = truncation.apply(part.logits(hidden, head, jnp.where(temperature > 0, temperature, 1)))
        draw_row = functools.partial(draw, greedy=temperature == 0, vocab=model.spec.vocab)
        token, logp, entropy = jax.vmap(draw_row)(logits, work.key, work.position)

        busy = work.budget > 0
        goes_on = busy & ~jnp.isin(token, jnp.array(end_ids, jnp.int32))
        work = work._replace(token=token, position=work.position + busy, budget=jnp.where(goes_on, work.budget - 1, 0))
        sampled = Sampled(
            sampled.ids.at[:, step].set(jnp.where(busy, token, -1)),
            sampled.logp.at[:, step].set(logp),
            sampled.entropy.at[:, step].set(entropy),
            ended=work.budget == 0,
        )
        return step + 1, cache, work, sampled

    def unfinished(carry: tuple[Array, Cache, Decode, Sampled]) -> Array:
        step, _, _, sampled = carry
        # All hosts take the same number of steps, because a TPU's collectives may wait for the whole slice.
        return (step < steps) & (lax.psum(jnp.sum(~sampled.ended), HOSTS) > 0)

    shape = len(work.slot), steps
    nothing = Sampled(jnp.full(shape, -1, jnp.int32), jnp.zeros(shape), jnp.zeros(shape), ended=work.budget == 0)
    with jax.named_scope("decode_steps"):
        _, cache, _, sampled = lax.while_loop(unfinished, one_token, (jnp.int32(0), cache, work, nothing))
    return cache, sampled


def _forward(
    model: LanguageModel, kernel: Kernel, recur: Recur, weights: Variables, cache: Cache, rows: Rows, ids: Array
) -> Output:
    """Runs the decoder on ids [rows, tokens] that follow what the cache holds, and adds them to it."""

    @jax.jit  # traced once, and not once for each layer
    def attend(q: Array, k: Array, v: Array, layer: LayerCache) -> tuple[Array, LayerCache]:
        layer = layer.write(rows, k, v)
        return kernel(q, layer, rows), layer

    positions = rows.start[:, None] + jnp.arange(ids.shape[1])
    decoder = Decoder(model.spec, model.compute, attend, jax.jit(recur))
    return decoder.apply(weights, ids, positions, cache)  # type: ignore[return-value]
