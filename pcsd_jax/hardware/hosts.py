"""What the hosts of a pod tell each other. With one host, all of it is free."""

import contextlib
import pickle
import signal
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from pcsd_jax.errors import Stopped

T = TypeVar("T")


def is_leader() -> bool:
    return jax.process_index() == 0


def exchange(value: T) -> list[T]:
    """Every host's value, in the hosts' order. All hosts must call this at the same point."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    padded = np.pad(data, (0, (1 << longest.bit_length()) - len(data)))  # powers of two: few compilations
    return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


class StopRequest:
    """Turns SIGTERM and Ctrl-C into a flag, so that the run can stop where nothing is lost."""

    requested = 0

    def check(self) -> None:
        if signal_number := max(exchange(self.requested)):
            raise Stopped(signal_number)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        def note(number: int, frame: Any) -> None:
            if self.requested and number == signal.SIGINT:
                raise KeyboardInterrupt  # the user insists
            self.requested = number

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
