"""Prefill and decode, each written as one device's work, and the copy of the weights that they read."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from pcsd_jax.hardware.layout import AXIS, SAME, STACK, TABLE, Layout, role_of
from pcsd_jax.model.decoder import Decoder, Output
from pcsd_jax.model.delta_net import Recur
from pcsd_jax.model.logprobs import LanguageModel, Variables
from pcsd_jax.sampling.cache import Cache, Kernel, LayerCache, Rows, decode_states, prefill_states
from pcsd_jax.sampling.draw import VOCAB_BLOCK, Truncation, draw
from pcsd_jax.sampling.work import Copy, Decode, Prefill, Sampled, Work

# Keeps the hosts of a pod in step.
#
# Each host has its own requests, slots and copy of the weights. But the TPU compiler refuses a program for only a
# part of a large slice. So every program spans all hosts, and a host that has nothing to do in it runs it on padding.


HOSTS = "hosts"
ALL_DEVICES = HOSTS, AXIS
BY_DEVICE, BY_HOST = P(ALL_DEVICES), P(HOSTS)

KINDS = Copy, Prefill, Decode
Outline = tuple[int, tuple[tuple[tuple[int, ...], str], ...]]  # an index into KINDS, and each field's shape and dtype


def sampling_mesh(layout: Layout, local: Layout) -> Mesh:
    """Here AXIS runs over the devices of one host, so a collective over it stays inside the host."""
    return Mesh(np.array(layout.devices).reshape(-1, len(local.devices)), ALL_DEVICES)


def outline(work: Work) -> Outline:
    """What decides which program does this work."""
    return KINDS.index(type(work)), tuple((field.shape, field.dtype.name) for field in work)


def in_step(own: Sequence[Work], outlines: Sequence[Sequence[Outline]], host: int) -> Iterator[tuple[Work, bool]]:
    """Yields the programs of all hosts, in one order for all, each with its work and whether that is `own`.

    `outlines` has the outlines of every host's work. Each host's order is kept, and decoding comes last.
    """
    queues, remaining = [collections.deque(x) for x in outlines], iter(own)
    while any(queues):
        first = min(queue[0] for queue in queues if queue)
        takers = [index for index, queue in enumerate(queues) if queue and queue[0] == first]
        for index in takers:
            queues[index].popleft()
        if host in takers:
            yield next(remaining), True
        else:
            kind, fields = first
            padding: list[Any] = [np.zeros(shape, dtype) for shape, dtype in fields]
            yield KINDS[kind](*padding), False


def spread(work: Work, mesh: Mesh) -> Work:
    """This host's work as its part of arrays that span the pod."""
    sharding = jax.NamedSharding(mesh, BY_HOST if isinstance(work, Decode) else BY_DEVICE)
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), work)


# The sampler's copy of the weights: in the compute dtype, layer by layer, and split over a host's devices.
#
# Adapters stay apart from the weights: merged into bfloat16, most of a small change would be rounded away.


Path = tuple[str, ...]


def part_shape(path: Path, shape: tuple[int, ...], devices: int) -> tuple[int, ...]:
    """The shape of a device's part of one layer's weight. Sizes that do not divide are padded with zeros."""
    axis = role_of(path).sampler_axis
    if axis is None:
        return shape
    unit = VOCAB_BLOCK if role_of(path) == TABLE else 1
    return *shape[:axis], math.ceil(shape[axis] / (devices * unit)) * unit, *shape[axis + 1 :]


def split_specs(weights: Variables, names: str | tuple[str, ...]) -> Variables:
    """How the copy lies on a mesh whose axes with these names run over all devices."""

    def spec(path: Path) -> P:
        axis = role_of(path).sampler_axis
        return SAME if axis is None else P(*[None] * axis, names)

    return unflatten_dict({path: spec(path) for path in flatten_dict(weights)})


def reshard(layout: Layout, host_devices: int, dtype: Any, variables: Variables) -> Variables:
    """Makes the copy on all hosts at once, from variables that are laid out for training.

    Each host gets the same parts, so along a split axis the result repeats once for each host.
    """
    specs = flatten_dict(layout.specs(variables))

    def own_part(path: Path, spec: tuple, stored: Array) -> Array:
        weight = stored.astype(dtype)
        if AXIS in spec:
            weight = lax.all_gather(weight, AXIS, axis=spec.index(AXIS), tiled=True)
        axis = role_of(path).sampler_axis
        if axis is None:
            return weight
        size = part_shape(path, weight.shape, host_devices)[axis]
        padding = [(0, size * host_devices - length if i == axis else 0) for i, length in enumerate(weight.shape)]
        start = lax.axis_index(AXIS) % host_devices * size
        return lax.dynamic_slice_in_dim(jnp.pad(weight, padding), start, size, axis)

    def on_each_device(variables: Variables) -> Variables:
        parts: dict[Path, Array] = {}
        for path, stored in flatten_dict(variables).items():
            # One weight at a time, and one layer of it: a TPU would gather them all first, and hold the whole model.
            parts, stored = lax.optimization_barrier((parts, stored))
            spec = tuple(specs[path])
            if path[1] == STACK:
                layers = lax.map(functools.partial(own_part, path, spec[1:]), stored)
                parts |= {_in_layer(path, index): layer for index, layer in enumerate(layers)}
            else:
                parts[path] = own_part(path, spec, stored)
        return unflatten_dict(parts)

    mapped = jax.shard_map(
        on_each_device,
        mesh=layout.mesh,
        in_specs=(unflatten_dict(specs),),
        out_specs=split_specs(published_shapes(variables, dtype, host_devices), AXIS),
        check_vma=False,
    )
    return mapped(variables)


def published_shapes(variables: Variables, dtype: Any, devices: int) -> Variables:
    """The shapes of one device's copy, for variables (or their shapes) with stacked layers."""
    parts: dict[tuple[str, ...], Any] = {}
    for path, leaf in flatten_dict(variables).items():
        if path[1] == STACK:
            part = jax.ShapeDtypeStruct(part_shape(path, leaf.shape[1:], devices), dtype)
            parts |= {_in_layer(path, index): part for index in range(leaf.shape[0])}
        else:
            parts[path] = jax.ShapeDtypeStruct(part_shape(path, leaf.shape, devices), dtype)
    return unflatten_dict(parts)


def _in_layer(path: Path, index: int) -> Path:
    return path[0], f"{STACK}_{index}", *path[2:]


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
