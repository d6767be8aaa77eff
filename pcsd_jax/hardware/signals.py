"""Handles the signals that ask a process to stop: SIGTERM, SIGHUP and Ctrl-C. This module does not import JAX."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


@contextlib.contextmanager
def on_stop_signals(handle: Callable[[int], None] = lambda number: sys.exit(128 + number)) -> Iterator[None]:
    """Calls `handle` with the number of each stop signal that comes during the block.

    By default it exits through the open `with` blocks, so that they can remove their temporary files.
    """
    numbers = list(STOP_SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup, a closed terminal must not stop the work.
        numbers.remove(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():  # Python lets only that thread handle signals.
        numbers = []
    with contextlib.ExitStack() as restore:
        for number in numbers:
            restore.callback(signal.signal, number, signal.signal(number, lambda number, _: handle(number)))
        yield
