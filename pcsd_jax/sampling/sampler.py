"""Runs the scheduler's work on the devices. Each host of a pod has its own scheduler and requests."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from pcsd_jax.hardware import pod
from pcsd_jax.hardware.compiling import Call, Program
from pcsd_jax.hardware.devices import compiler_options
from pcsd_jax.hardware.layout import SAME, Layout
from pcsd_jax.model.logprobs import LanguageModel, Variables
from pcsd_jax.model.spec import ModelSpec, byte_count
from pcsd_jax.model.weights import param_shapes, random_adapters
from pcsd_jax.sampling import programs as prefill_decode
from pcsd_jax.sampling.cache import Cache, choose_kernels, copy_slots, empty_cache
from pcsd_jax.sampling.draw import NO_TRUNCATION, Truncation
from pcsd_jax.sampling.programs import (
    ALL_DEVICES,
    BY_DEVICE,
    BY_HOST,
    in_step,
    outline,
    published_shapes,
    reshard,
    sampling_mesh,
    split_specs,
    spread,
)
from pcsd_jax.sampling.scheduler import Scheduler
from pcsd_jax.sampling.work import Copy, Decode, Prefill, Request, Response, Sampled, SamplerShape, Statistics, Work

__all__ = ["Request", "Response", "Sampler", "SamplerShape", "Stream"]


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
        compute = dataclasses.replace(model.compute, sharded=False, unrolled=True, split=devices > 1)
        model = dataclasses.replace(model, compute=compute)
        shape = dataclasses.replace(shape, recurrent=model.spec.is_recurrent)
        self.model, self.shape, self.local = model, shape, local
        self.slots = shape.slots * devices  # on this host
        self.mesh = mesh = sampling_mesh(layout, local)
        self.hosts = len(layout.devices) // devices
        prefill_kernel, decode_kernel = choose_kernels(compute, model.spec, shape, local.choices)

        def on_each_device(work: Callable, inputs: tuple, outputs: Any) -> Callable:
            return jax.shard_map(work, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

        def reshard_weights(variables: Variables) -> Variables:
            return reshard(layout, devices, compute.dtype, variables)

        def new_cache() -> Cache:
            return empty_cache(model.spec, self.hosts * self.slots, shape.capacity, compute.dtype)

        def prefill(weights: Variables, cache: Cache, work: Prefill) -> tuple[Cache, Array]:
            """Also returns a small array to wait on, because the cache is donated to the next call."""
            inputs = split_specs(weights, ALL_DEVICES), BY_DEVICE, BY_DEVICE
            mapped = on_each_device(functools.partial(prefill_decode.prefill, model, prefill_kernel), inputs, BY_DEVICE)
            return mapped(weights, cache, work), work.length + 1

        def decode(weights: Variables, cache: Cache, work: Decode, temperature: Array) -> tuple[Cache, Sampled]:
            steps = functools.partial(
                prefill_decode.decode, model, decode_kernel, end_ids, truncation, shape.sync_tokens
            )
            mapped = on_each_device(
                steps, (split_specs(weights, ALL_DEVICES), BY_DEVICE, BY_HOST, SAME), (BY_DEVICE, BY_HOST)
            )
            return mapped(weights, cache, work, temperature)

        self._publish_weights, self._new_cache = reshard_weights, new_cache
        self.reshard = Program(jax.jit(reshard_weights))
        self.new_cache = Program(jax.jit(new_cache, out_shardings=NamedSharding(mesh, BY_DEVICE)))
        self.copy = Program(jax.jit(on_each_device(copy_slots, (BY_DEVICE, BY_DEVICE), BY_DEVICE), donate_argnums=0))
        self.prefill = Program(jax.jit(prefill, donate_argnums=1), compiler_options(local.platform))
        self.decode = Program(jax.jit(decode, donate_argnums=1))

    def calls(self, variables: Variables) -> list[Call]:
        """Every program that a stream may run, for variables with these shapes and shardings."""
        choices, shape, devices = self.local.choices, self.shape, self.mesh.size

        def placed(x: Any, spec: P) -> Any:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(self.mesh, spec))

        def array(spec: P, *sizes: int, dtype: Any = jnp.int32) -> Any:
            return placed(jax.ShapeDtypeStruct(sizes, dtype), spec)

        weights = jax.eval_shape(self._publish_weights, variables)
        weights = jax.tree.map(placed, weights, split_specs(weights, ALL_DEVICES))
        cache = jax.tree.map(lambda x: placed(x, BY_DEVICE), jax.eval_shape(self._new_cache))
        calls = []
        for width in shape.decode_widths(choices):
            by_row = array(BY_HOST, devices * width)
            rows = Decode(by_row, by_row, by_row, by_row, key=array(BY_HOST, devices * width, 2, dtype=jnp.uint32))
            calls.append(Call("decode", self.decode, (weights, cache, rows, array(SAME, dtype=jnp.float32))))
        for size in shape.prefill_sizes(choices, len(self.local.devices)):
            count = devices * size // shape.chunk
            by_chunk = array(BY_DEVICE, count)
            chunks = Prefill(by_chunk, by_chunk, by_chunk, ids=array(BY_DEVICE, count, shape.chunk))
            calls.append(Call("prefill", self.prefill, (weights, cache, chunks)))
        by_slot = array(BY_DEVICE, devices * shape.slots)
        copies = Copy(by_slot, by_slot, by_slot)
        return [
            *calls,
            Call("reshard", self.reshard, (variables,), has_layers=False),
            Call("copy", self.copy, (cache, copies), has_layers=False),
            Call("new cache", self.new_cache, (), has_layers=False),
        ]

    @contextlib.contextmanager
    def open(self, variables: Variables, temperature: float) -> Iterator["Stream"]:
        """A stream that holds a copy of the weights and a cache, and frees both on leaving.

        All hosts must call this together, because they make the copy and run the programs together.
        """
        stream = Stream(self, self.reshard(variables), temperature)
        try:
            yield stream
            stream.wait_for_other_hosts()
        finally:
            stream.close()


class Stream:
    """Call `submit` at any time, and `launch` and `collect` in turn. The devices work between those two."""

    def __init__(self, sampler: Sampler, weights: Variables, temperature: float) -> None:
        self._sampler, self._weights, self._cache = sampler, weights, sampler.new_cache()
        self._temperature = np.float32(temperature)
        self._scheduler = Scheduler(sampler.shape, sampler.local.choices, len(sampler.local.devices))
        self.statistics = self._scheduler.statistics
        self._timer = ProgramTimer(self.statistics)
        self._sampled: Sampled | None = None

    def submit(self, request: Request) -> None:
        self._scheduler.submit(request)

    def launch(self) -> None:
        if self._sampler.hosts > 1:
            self._launch_in_step(list(self._scheduler.plan()))
            return
        for work in self._scheduler.plan():
            self._sampled = self._run(work)

    def collect(self) -> list[Response]:
        """The responses that ended since `launch`."""
        sampled, self._sampled = self._sampled, None
        if sampled is None:
            return []
        return self._scheduler.finish(jax.device_get(jax.tree.map(lambda x: x.addressable_data(0), sampled)))

    def wait_for_other_hosts(self) -> None:
        """Runs their programs with them, until they have finished too."""
        while self._sampler.hosts > 1 and self._launch_in_step(None):
            pass

    def _launch_in_step(self, own: list[Work] | None) -> bool:
        """`own` is None once this host has finished. Returns whether any host has not."""
        outlines = pod.exchange(None if own is None else [outline(work) for work in own])
        for work, is_own in in_step(own or [], [x or [] for x in outlines], jax.process_index()):
            sampled = self._run(spread(work, self._sampler.mesh))
            if is_own:
                self._sampled = sampled
        return any(x is not None for x in outlines)

    def _run(self, work: Work) -> Sampled | None:
        sampler, timed = self._sampler, self._timer.run
        if isinstance(work, Copy):
            self._cache = sampler.copy(self._cache, work)
            return None
        if isinstance(work, Prefill):
            self._cache, _ = timed("prefill_seconds", sampler.prefill, self._weights, self._cache, work)
            return None
        self._cache, sampled = timed(
            "decode_seconds", sampler.decode, self._weights, self._cache, work, self._temperature
        )
        return sampled

    def close(self) -> None:
        self._timer.close()
        del self._weights, self._cache


class ProgramTimer:
    """Times programs from a thread of its own, so that the host never waits for a device just to time it."""

    def __init__(self, statistics: Statistics) -> None:
        self._statistics, self._last_end = statistics, 0.0
        self._thread = concurrent.futures.ThreadPoolExecutor(1)

    def run(self, field: str, program: Program, *arguments: Any) -> tuple[Cache, Any]:
        """Launches a program that returns the cache and a result. Its seconds are added to `field` when it ends."""
        compiled = program.compile(*arguments)
        launched = time.perf_counter()
        cache, result = compiled(*arguments)
        self._thread.submit(self._record, field, launched, result)
        return cache, result

    def close(self) -> None:
        self._thread.shutdown()

    def _record(self, field: str, launched: float, result: Any) -> None:
        jax.block_until_ready(result)
        # Programs run one after another, so this one began no earlier than the last one ended.
        start, self._last_end = max(launched, self._last_end), time.perf_counter()
        setattr(self._statistics, field, getattr(self._statistics, field) + self._last_end - start)


LOGIT_COPIES = 3  # float32 arrays of the vocabulary's size that a draw may hold for each slot


@dataclasses.dataclass(frozen=True)
class SamplerBytes:
    weights: int  # a device's part of the sampler's copy
    slot: int  # one slot's keys, values and logits

    def total(self, slots: int) -> int:
        return self.weights + slots * self.slot

    def slots_within(self, free_bytes: float, wanted: int) -> int:
        """As many of the `wanted` slots as fit on a device, which may be 0."""
        return int(max(0, min(wanted, (free_bytes - self.weights) / self.slot)))


def sampler_bytes(
    spec: ModelSpec, dtype: Any, host_devices: int, max_prompt: int, max_response: int, lora_rank: int = 0
) -> SamplerBytes:
    """The programs' scratch space comes on top; `launch/fit.py` gives exact figures."""
    variables = {"params": param_shapes(spec)}
    if lora_rank:
        variables["lora"] = jax.eval_shape(lambda: random_adapters(spec, lora_rank, jax.random.key(0)))
    capacity = SamplerShape(1, max_prompt, max_response).capacity
    cache = jax.eval_shape(lambda: empty_cache(spec, 1, capacity, dtype))
    weights = published_shapes(variables, dtype, host_devices)
    return SamplerBytes(byte_count(weights), byte_count(cache) + LOGIT_COPIES * spec.vocab * 4)
