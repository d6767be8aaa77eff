"""Compiled programs, and compiling many of them side by side."""

import concurrent.futures
import contextlib
import dataclasses
import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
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
                self._compiled[key] = self.function.lower(*args).compile(self._options)
        return self._compiled[key]

    def __call__(self, *args: Any) -> Any:
        return self.compile(*args)(*args)


def _signature(arguments: tuple) -> tuple:
    leaves, structure = jax.tree.flatten(arguments)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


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
    """What one device holds of these arrays, or of shapes with shardings."""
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
