"""Times the phases of an update."""

import contextlib
import time
from collections.abc import Iterator, Mapping

from pcsd_jax.hardware.compiling import COMPILE_CLOCK


class Stopwatch:
    """Adds up seconds by phase. Compiling counts as a phase of its own, wherever it happens."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._compiled_before = COMPILE_CLOCK.seconds

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter() - COMPILE_CLOCK.seconds
        yield
        self._seconds[name] = self._seconds.get(name, 0) + time.perf_counter() - COMPILE_CLOCK.seconds - start

    def read(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """`metrics`, with the seconds since the last reading added to its `time/…` entries."""
        seconds = self._seconds | {"compile": COMPILE_CLOCK.seconds - self._compiled_before}
        self._seconds, self._compiled_before = {}, COMPILE_CLOCK.seconds
        seconds["total"] = sum(seconds.values())
        return {**metrics, **{f"time/{name}": metrics.get(f"time/{name}", 0) + x for name, x in seconds.items()}}
