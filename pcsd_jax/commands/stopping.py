"""Lets a command that writes large temporary files remove them when it is told to stop."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def cleaning_up_on_signals() -> Iterator[None]:
    """Python's default is to die at once, without leaving its `with` blocks. A signal that nohup ignores stays so."""

    def stop(number: int, frame: Any) -> None:
        raise SystemExit(128 + number)

    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
