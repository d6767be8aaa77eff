"""Shows the package's progress lines and warnings, in a terminal or a notebook."""

import contextlib
import io
import logging
import os
import sys
from typing import TextIO

from pcsd_jax.files import printable


def show_progress() -> None:
    """Prints the messages of the logger "pcsd_jax", unless the program has given that logger a handler of its own."""
    logger = logging.getLogger("pcsd_jax")
    if not logger.handlers:
        logger.handlers, logger.propagate = [Console()], False
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


class Console(logging.Handler):
    """Progress goes to standard output, and warnings to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_warning else sys.stdout
        try:
            show(f"warning: {record.getMessage()}" if is_warning else record.getMessage(), stream)
        except OSError as error:
            discard(stream)
            # A closed pipe ends the command. A terminal that hangs up sends SIGHUP, which decides that instead.
            if isinstance(error, BrokenPipeError):
                raise


def show(text: str, stream: TextIO) -> None:
    """A message may quote a model, a reward's error or a column's name, so the terminal gets no control character."""
    print("\n".join(map(printable, text.split("\n"))), file=stream, flush=True)


def discard(stream: TextIO) -> None:
    """Sends a stream that nobody reads any more to /dev/null, so that later writes and Python's exit succeed."""
    with contextlib.suppress(io.UnsupportedOperation), open(os.devnull, "wb") as nowhere:  # A notebook's has no file.
        os.dup2(nowhere.fileno(), stream.fileno())
