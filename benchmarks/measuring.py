"""What the benchmarks share."""

import argparse
import collections
import concurrent.futures
import contextlib
import math
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from pcsd_jax.errors import UserError

T = TypeVar("T")
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"


def flag_parser(description: str | None) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=description, formatter_class=formatter, allow_abbrev=False)


def run_script(main: Callable[[], None]) -> None:
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")


class Clock:
    """Seconds by phase. An inner phase's time is not its outer phase's.

    `wait` returns once the device is idle. It is called at every change of phase, so that work which was
    started in one phase is never charged to another.
    """

    def __init__(self, wait: Callable[[], Any]) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self._wait, self._since = wait, 0.0
        self._open: list[str] = []

    def enter(self, name: str) -> None:
        if self._open[-1:] != [name]:
            self._charge()
        self._open.append(name)

    def leave(self) -> None:
        if self._open[-2:-1] != self._open[-1:]:
            self._charge()
        self._open.pop()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.enter(name)
        yield
        self.leave()

    def _charge(self) -> None:
        self._wait()
        now = time.perf_counter()
        if self._open:
            self.seconds[self._open[-1]] += now - self._since
        self._since = now


def jax_clock() -> Clock:
    """A clock on which JAX's tracing, lowering and compiling are the phase "compile", so no warm-up is needed."""
    import jax

    clock = Clock(lambda: jax.block_until_ready(jax.live_arrays()))

    def listener(action: Callable[[], None]) -> Callable[..., None]:
        return lambda event, *_, **__: action() if event.startswith("/jax/core/compile/") else None

    # Each such event reports a scalar as it begins, and a duration as it ends.
    jax.monitoring.register_scalar_listener(listener(lambda: clock.enter("compile")))
    jax.monitoring.register_event_duration_secs_listener(listener(clock.leave))
    return clock


def in_new_process(function: Callable[..., T], *args: Any) -> T:
    """Calls `function` where it inherits no other contender's heap, threads or hold on an accelerator."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def warm_heap() -> None:
    """Touches memory that the allocator then keeps, as it has after a run's first update. Every side does this."""
    np.ones(min(4 * 2**30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4), np.uint8)


def peak_host_bytes() -> int:
    """The largest resident size of this process so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def matmul_rate(multiplier: Callable[[int], Callable[[], Any]], on_cpu: bool) -> float:
    """The best FLOP/s seen. `multiplier(n)` gives a function that multiplies two n × n matrices, and waits."""
    rates = []
    for size in (1024, 2048) if on_cpu else (4096, 8192):
        multiply = multiplier(size)
        for _ in range(8):
            start = time.perf_counter()
            multiply()
            rates.append(2 * size**3 / (time.perf_counter() - start))
    return max(rates)


def jax_matmul_rate(plan: Any) -> float:
    """Measures `matmul_rate` on one of a plan's devices."""
    import jax

    from pcsd_jax.hardware.devices import compiler_options

    product = jax.jit(jax.numpy.matmul, compiler_options=compiler_options(plan.layout.platform))

    def multiplier(size: int) -> Callable[[], Any]:
        x = jax.random.normal(jax.random.key(0), (size, size), plan.compute.dtype)
        return lambda: product(x, x).block_until_ready()

    return matmul_rate(multiplier, plan.layout.platform == "cpu")


def response_lengths(count: int, mean: float, most: int) -> np.ndarray:
    """Log-normal, and the same in every run. A mean of 130 has a standard deviation of 40."""
    variance = math.log(1 + (40 / 130) ** 2)
    drawn = np.random.RandomState(0).lognormal(math.log(mean) - variance / 2, math.sqrt(variance), count)
    return drawn.round().clip(1, most).astype(int)
