"""Compiles programs, many of them side by side, and launches them without waiting."""

import concurrent.futures
import contextlib
import dataclasses
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from tqdm.auto import tqdm

MAX_COMPILERS = 8  # Each compilation of a 3B model takes a few GB of host memory.


class Program:
    """A function from `jax.jit` or `jax.pmap`, compiled once for each shape of its arguments.

    Compiling explicitly lets pmap take compiler options, and return arrays that span hosts as jit does.
    """

    def __init__(self, function: Any, options: dict[str, Any] | None = None) -> None:
        self.function, self._options = function, options or {}
        self._compiled: dict[Any, Any] = {}

    def compile(self, *args: Any) -> Any:
        """`args` may be arrays, or `jax.ShapeDtypeStruct`s with shardings."""
        key = _signature(args)
        if key not in self._compiled:
            with COMPILE_CLOCK.running():
                lowered = self.function.lower(*args)
                if any(map(_is_stack_split_over_cpus, jax.tree.leaves(args))):
                    self._compiled[key] = _compile_without_cache(lowered, self._options)
                else:
                    self._compiled[key] = lowered.compile(self._options)
        return self._compiled[key]

    def __call__(self, *args: Any) -> Any:
        return self.compile(*args)(*args)


def _signature(arguments: tuple) -> tuple:
    leaves, structure = jax.tree.flatten(arguments)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def _is_stack_split_over_cpus(x: Any) -> bool:
    """Says whether `x` is layers' matrices under fsdp on CPU devices, which a program gathers inside a loop."""
    sharding: Any = getattr(x, "sharding", None)
    is_split = sharding and x.ndim == 3 and sharding.shard_shape(x.shape)[1:] != x.shape[1:]
    return bool(is_split and all(device.platform == "cpu" for device in sharding.device_set))


def _compile_without_cache(lowered: Any, options: dict[str, Any]) -> Any:
    """Compiles a CPU program that has collectives both inside a loop and outside it.

    When XLA loads such a program from the compilation cache, it loses the order between the two. The devices then meet
    in different collectives, and hang or overwrite each other's memory.
    """
    from jax._src import config  # Only this form of the option is local to a thread.

    # The added option has its default value. It changes the cache's key, so no entry that exists already is found.
    with config.persistent_cache_min_compile_time_secs(math.inf):
        return lowered.compile(options | {"xla_embed_ir_in_executable": False})


@dataclasses.dataclass(frozen=True)
class Call:
    """A program with one of the shapes that a run will call it with."""

    name: str  # such as "decode"; the calls of one program share it
    program: Program
    arguments: tuple  # `jax.ShapeDtypeStruct`s with shardings
    has_layers: bool = True  # whether it contains the model's layers, which makes it slow to compile

    def compile(self) -> Any:
        return self.program.compile(*self.arguments)


def bytes_on_device(tree: Any) -> int:
    """Counts what one device holds of these arrays, or of shapes with shardings."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def compile_all(calls: Sequence[Call]) -> None:
    """Compiles in threads, with a progress line. XLA releases Python's lock while it compiles."""
    distinct = {(call.program, _signature(call.arguments)): call for call in calls}
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_COMPILERS)) as pool:
        futures = [pool.submit(call.compile) for call in distinct.values()]
        finished = concurrent.futures.as_completed(futures)
        try:
            for future in tqdm(finished, "compiling", len(futures), unit="program", leave=False, disable=None):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)


class Launcher(concurrent.futures.ThreadPoolExecutor):
    """Makes calls in order, and lets the host go on meanwhile.

    JAX usually returns before a program ends. Where it does not (`Choices.launch_blocks`), a thread makes the calls.
    """

    def __init__(self, launch_blocks: bool) -> None:
        super().__init__(max_workers=1)
        self._launch_blocks = launch_blocks

    def submit(self, call: Callable, /, *args: Any, **kwargs: Any) -> concurrent.futures.Future:
        if self._launch_blocks:
            return super().submit(call, *args, **kwargs)
        done: concurrent.futures.Future = concurrent.futures.Future()
        done.set_result(call(*args, **kwargs))
        return done


class CompileClock:
    """Counts the seconds during which at least one program was being compiled."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._lock, self._active, self._since = threading.Lock(), 0, 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._lock:
            if self._active == 0:
                self._since = time.perf_counter()
            self._active += 1
        try:
            yield
        finally:
            with self._lock:
                self._active -= 1
                if self._active == 0:
                    self.seconds += time.perf_counter() - self._since


COMPILE_CLOCK = CompileClock()
