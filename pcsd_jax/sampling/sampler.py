"""Samples responses with continuous batching and a KV cache.

A `Sampler` holds the compiled programs. `Sampler.open` copies the weights and gives a `Stream`, to which the caller
submits requests. The stream asks `scheduler.py` for work, and runs it as `prefill` and `decode`, which are below.

Each host of a pod has its own requests, slots and copy of the weights. But the TPU compiler refuses a program for only
a part of a large slice. So every program spans all hosts, and a host with nothing to do in it runs it on padding.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pcsd_jax.hardware import pod
from pcsd_jax.hardware.compiling import Call, Launcher, Program
from pcsd_jax.hardware.devices import compiler_options, sampler_options
from pcsd_jax.hardware.layout import AXIS, SAME, Layout, placed
from pcsd_jax.model.decoder import Decoder, Output
from pcsd_jax.model.delta_net import Recur
from pcsd_jax.model.logprobs import LanguageModel, Variables
from pcsd_jax.model.spec import ModelSpec, byte_count
from pcsd_jax.model.weights import param_shapes, random_adapters
from pcsd_jax.sampling import cache as caches
from pcsd_jax.sampling.cache import Cache, Kernel, LayerCache, Rows, empty_cache
from pcsd_jax.sampling.draw import NO_TRUNCATION, Truncation, draw
from pcsd_jax.sampling.reshard import layer_by_layer, reshard, resharded_shapes, split_specs, stacks_and_rest
from pcsd_jax.sampling.scheduler import Scheduler
from pcsd_jax.sampling.work import Copy, Decode, Prefill, Request, Response, Sampled, SamplerShape, Work

__all__ = ["Request", "Response", "Sampler", "SamplerShape", "Stream"]

HOSTS = "hosts"  # In the sampler's mesh AXIS runs over one host's devices, so a collective over it stays in the host.
ALL_DEVICES = HOSTS, AXIS
BY_DEVICE, BY_HOST = P(ALL_DEVICES), P(HOSTS)
LOGIT_COPIES = 3  # A draw may hold this many float32 arrays of the vocabulary's size for each slot.


class Sampler:
    """The compiled programs. `layout` is how the variables are stored, and `local` is this host's part of it."""

    def __init__(
        self,
        model: LanguageModel,
        end_ids: tuple[int, ...],
        shape: SamplerShape,
        layout: Layout,
        local: Layout,
        truncation: Truncation = NO_TRUNCATION,
    ) -> None:
        devices = len(local.devices)
        compute = dataclasses.replace(model.compute, sharded=False, unrolled=True, remat=None, split=devices > 1)
        model = dataclasses.replace(model, compute=compute)
        shape = dataclasses.replace(shape, recurrent=model.spec.is_recurrent)
        self.model, self.shape, self.layout, self.local = model, shape, layout, local
        self.slots = shape.slots * devices  # on this host
        self.mesh = mesh = Mesh(np.array(layout.devices).reshape(-1, devices), ALL_DEVICES)
        self.hosts = len(layout.devices) // devices
        prefill_kernel, decode_kernel = caches.choose_kernels(compute, model.spec, shape, local.choices)

        def on_each_device(work: Callable, inputs: tuple, outputs: Any) -> Callable:
            return jax.shard_map(work, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

        def reshard_weights(variables: Variables, layer: Array) -> Variables:
            return reshard(layout, devices, compute.dtype, variables, layer)

        def new_cache() -> Cache:
            return empty_cache(model.spec, self.hosts * self.slots, shape.capacity, compute.dtype)

        def prefill_all(weights: Variables, cache: Cache, work: Prefill) -> tuple[Cache, Array]:
            """Also returns a small array to wait on, because the cache is donated to the next call."""
            one_device = functools.partial(prefill, model, prefill_kernel)
            inputs = split_specs(weights, ALL_DEVICES), BY_DEVICE, BY_DEVICE
            return on_each_device(one_device, inputs, BY_DEVICE)(weights, cache, work), work.length + 1

        def decode_all(weights: Variables, cache: Cache, work: Decode, temperature: Array) -> tuple[Cache, Sampled]:
            one_device = functools.partial(decode, model, decode_kernel, end_ids, truncation, shape.sync_tokens)
            inputs = split_specs(weights, ALL_DEVICES), BY_DEVICE, BY_HOST, SAME
            return on_each_device(one_device, inputs, (BY_DEVICE, BY_HOST))(weights, cache, work, temperature)

        copy_all = on_each_device(caches.copy_slots, (BY_DEVICE, BY_DEVICE), BY_DEVICE)
        options = sampler_options(local.platform)
        self.reshard = Program(jax.jit(reshard_weights))
        self.new_cache = Program(jax.jit(new_cache, out_shardings=NamedSharding(mesh, BY_DEVICE)))
        self.copy = Program(jax.jit(copy_all, donate_argnums=0))
        self.prefill = Program(jax.jit(prefill_all, donate_argnums=1), options | compiler_options(local.platform))
        self.decode = Program(jax.jit(decode_all, donate_argnums=1), options)

    @contextlib.contextmanager
    def open(self, variables: Variables, temperature: float) -> Iterator["Stream"]:
        """Gives a stream that holds a copy of the weights and a cache, and frees both on leaving.

        All hosts must call this together, because they make the copy and run the programs together.
        """
        stream = Stream(self, layer_by_layer(self.reshard, variables), temperature)
        try:
            yield stream
            stream.wait_for_other_hosts()
        finally:
            stream.close()

    def calls(self, variables: Variables) -> list[Call]:
        """Lists every program that a stream may run, for variables with these shapes and shardings."""
        choices, shape, devices = self.local.choices, self.shape, self.mesh.size

        def on_mesh(tree: Any, spec: P) -> Any:
            return placed(tree, NamedSharding(self.mesh, spec))

        def array(*sizes: int, dtype: Any = jnp.int32) -> Any:
            return jax.ShapeDtypeStruct(sizes, dtype)

        weights = layer_by_layer(self.reshard.function.eval_shape, variables)
        weights = jax.tree.map(on_mesh, weights, split_specs(weights, ALL_DEVICES))
        cache = on_mesh(jax.eval_shape(self.new_cache.function), BY_DEVICE)
        temperature, calls = on_mesh(array(dtype=jnp.float32), SAME), []
        for width in shape.decode_widths(choices):
            by_row, key = array(devices * width), array(devices * width, 2, dtype=jnp.uint32)
            rows = on_mesh(Decode(by_row, by_row, by_row, by_row, key), BY_HOST)
            calls.append(Call("decode", self.decode, (weights, cache, rows, temperature)))
        for size in shape.prefill_sizes(choices, len(self.local.devices)):
            by_chunk = array(devices * size // shape.chunk)
            chunks = on_mesh(Prefill(by_chunk, by_chunk, by_chunk, array(by_chunk.size, shape.chunk)), BY_DEVICE)
            calls.append(Call("prefill", self.prefill, (weights, cache, chunks)))
        by_slot = on_mesh(array(devices * shape.slots), BY_DEVICE)
        layer = placed(array(), self.layout.same)
        return [
            *calls,
            *(Call("reshard", self.reshard, (x, layer), has_layers=False) for x in stacks_and_rest(variables)),
            Call("copy", self.copy, (cache, Copy(by_slot, by_slot, by_slot)), has_layers=False),
            Call("new cache", self.new_cache, (), has_layers=False),
        ]


class Stream:
    """Call `submit` at any time, and `launch` and `collect` in turn. The devices work between those two."""

    def __init__(self, sampler: Sampler, weights: Variables, temperature: float) -> None:
        self._sampler, self._weights, self._cache = sampler, weights, sampler.new_cache()
        self._temperature = np.float32(temperature)
        self._scheduler = Scheduler(sampler.shape, sampler.local.choices, len(sampler.local.devices))
        self.statistics = self._scheduler.statistics
        self._sampled: Sampled | None = None
        self._launcher = Launcher(sampler.local.choices.launch_blocks)
        self._launches: collections.deque[concurrent.futures.Future] = collections.deque()
        # A thread of its own times the programs, so that the host never waits for a device just to time it.
        self._timer, self._last_end = concurrent.futures.ThreadPoolExecutor(1), 0.0

    def submit(self, request: Request) -> None:
        self._scheduler.submit(request)

    def launch(self) -> None:
        """Starts the prefills that are due, and then a few steps of decoding."""
        if self._sampler.hosts > 1:
            self._launch_on_pod(list(self._scheduler.plan()))
            return
        for work in self._scheduler.plan():
            self._launches.append(self._launcher.submit(self._run, work))

    def collect(self) -> list[Response]:
        """Waits for the devices, and returns the responses that have ended since `launch`."""
        self._finish_launching()
        sampled, self._sampled = self._sampled, None
        if sampled is None:
            return []
        return self._scheduler.finish(jax.device_get(jax.tree.map(lambda x: x.addressable_data(0), sampled)))

    def wait_for_other_hosts(self) -> None:
        """Runs the other hosts' programs with them, until they have finished too."""
        while self._sampler.hosts > 1 and self._launch_on_pod(None):
            pass

    def close(self) -> None:
        self._launcher.shutdown()
        self._timer.shutdown()
        del self._weights, self._cache

    def _finish_launching(self) -> None:
        while self._launches:
            self._launches.popleft().result()

    def _run(self, work: Work, is_own: bool = True) -> None:
        sampler = self._sampler
        if isinstance(work, Copy):
            self._cache = sampler.copy(self._cache, work)
        elif isinstance(work, Prefill):
            self._timed("prefill_seconds", sampler.prefill, work)
        else:
            sampled = self._timed("decode_seconds", sampler.decode, work, self._temperature)
            self._sampled = sampled if is_own else self._sampled

    def _timed(self, field: str, program: Program, *inputs: Any) -> Any:
        """Launches a program that returns the cache and a result. Its seconds are added to `field` when it ends."""
        compiled = program.compile(self._weights, self._cache, *inputs)
        launched = time.perf_counter()
        self._cache, result = compiled(self._weights, self._cache, *inputs)

        def record() -> None:
            jax.block_until_ready(result)
            # Programs run one after another, so this one began no earlier than the last one ended.
            start, self._last_end = max(launched, self._last_end), time.perf_counter()
            vars(self.statistics)[field] += self._last_end - start

        self._timer.submit(record)
        return result

    def _launch_on_pod(self, own: list[Work] | None) -> bool:
        """Runs the work of all hosts. `own` is None once this host has finished. Returns whether any host has not."""
        self._finish_launching()  # The exchange is a program too, and all hosts must launch theirs in one order.
        outlines = pod.exchange(None if own is None else [_outline(work) for work in own])
        for work, is_own in _in_one_order(own or [], [x or [] for x in outlines], jax.process_index()):
            sharding = NamedSharding(self._sampler.mesh, BY_HOST if isinstance(work, Decode) else BY_DEVICE)
            spread = jax.make_array_from_process_local_data(sharding, work)
            self._launches.append(self._launcher.submit(self._run, spread, is_own))
        return any(x is not None for x in outlines)


def prefill(model: LanguageModel, kernel: Kernel, weights: Variables, cache: Cache, work: Prefill) -> Cache:
    """Reads one device's chunks of prompts into its cache."""
    rows = Rows(work.slot, work.start, used=work.length > 0)
    recur = functools.partial(caches.prefill_states, model.spec.delta_net, work)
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
    """Samples up to `steps` tokens in each row. At temperature 0 it takes the likeliest ones.

    Every device is given the rows of the whole host. It runs the layers for its own rows, and computes its part
    of the logits for all of them. The scheduler has made each row's `work.key` from its request's seed.
    """
    width = len(work.slot) // lax.axis_size(AXIS)
    every_slot = width == len(jax.tree.leaves(cache)[0])

    def one_token(carry: tuple[Array, Cache, Decode, Sampled]) -> tuple[Array, Cache, Decode, Sampled]:
        step, cache, work, sampled = carry
        own = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, lax.axis_index(AXIS) * width, width), work)
        rows = Rows(None if every_slot else own.slot, own.position, used=own.budget > 0)
        recur = functools.partial(caches.decode_states, model.spec.delta_net, rows)
        hidden, head, cache = _forward(model, kernel, recur, weights, cache, rows, own.token[:, None])

        hidden = lax.all_gather(hidden[:, 0], AXIS, tiled=True)
        known_here = model.known_ids - lax.axis_index(AXIS) * len(head)  # This device has a slice of the vocabulary.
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
        if model.compute.kernel == "cudnn":  # To end early, a GPU would have to wait for the host after every token.
            return step < steps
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

    @jax.jit  # This traces it once, and not once for each layer.
    def attend(q: Array, k: Array, v: Array, layer: LayerCache) -> tuple[Array, LayerCache]:
        layer = layer.write(rows, k, v)
        return kernel(q, layer, rows), layer

    positions = rows.start[:, None] + jnp.arange(ids.shape[1])
    decoder = Decoder(model.spec, model.compute, attend, jax.jit(recur))
    return decoder.apply(weights, ids, positions, cache)  # type: ignore[return-value]


KINDS = Copy, Prefill, Decode


def _outline(work: Work) -> tuple:
    """Returns what decides the program for this work: its index in KINDS, and each field's shape and dtype."""
    return KINDS.index(type(work)), tuple((field.shape, field.dtype.name) for field in work)


def _in_one_order(own: Sequence[Work], outlines: Sequence[Sequence[tuple]], host: int) -> Iterator[tuple[Work, bool]]:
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


@dataclasses.dataclass(frozen=True)
class SamplerBytes:
    weights: int  # a device's part of the sampler's copy
    slot: int  # one slot's keys, values and logits

    def total(self, slots: int) -> int:
        return self.weights + slots * self.slot

    def slots_within(self, free_bytes: float, wanted: int) -> int:
        """Returns how many of the `wanted` slots fit on a device, which may be 0."""
        return int(max(0, min(wanted, (free_bytes - self.weights) / self.slot)))


def sampler_bytes(
    spec: ModelSpec, dtype: Any, host_devices: int, max_prompt: int, max_response: int, lora_rank: int = 0
) -> SamplerBytes:
    """Counts what a stream holds on a device. The programs' scratch space comes on top."""
    variables = {"params": param_shapes(spec)}
    if lora_rank:
        variables["lora"] = jax.eval_shape(lambda: random_adapters(spec, lora_rank, jax.random.key(0)))
    capacity = SamplerShape(1, max_prompt, max_response).capacity
    cache = jax.eval_shape(lambda: empty_cache(spec, 1, capacity, dtype))
    weights = resharded_shapes(variables, dtype, host_devices)
    return SamplerBytes(byte_count(weights), byte_count(cache) + LOGIT_COPIES * spec.vocab * 4)
