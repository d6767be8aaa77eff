"""Writes log.txt, and hands the metrics to the loggers that `log.loggers` names."""

import contextlib
import importlib.util
import itertools
import logging
import os
import queue
import secrets
import threading
import time
import traceback
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Protocol

from ml_collections import ConfigDict

from pcsd_jax.errors import Stopped, UserError, as_user_error, gist
from pcsd_jax.files import printable
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.sharing import shareable
from pcsd_jax.user_code import import_object

log = logging.getLogger(__name__)

LOG_FILE, ID_FILE = "log.txt", "run_id.json"
UPLOAD_SECONDS = 10.0  # A bucket takes only about one write a second to an object.
CLOSING_SECONDS = 60.0  # The end of a run waits this long for a logger.


class LogFile(logging.Handler):
    """Collects the package's messages from the start of set-up, and writes them once the run has its folder."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: list[bytes] = []
        self._write_at_once: Workdir | None = None
        self._writing = threading.Lock()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        logger = logging.getLogger("pcsd_jax")
        handlers, level = logger.handlers, logger.level
        # A program that has not set up logging sees warnings through Python's last resort, which any handler turns off.
        last_resort = [logging.lastResort] if logging.lastResort and not logger.hasHandlers() else []
        logger.handlers = [self, *handlers, *last_resort]  # This is first, so it gets a line that the console refuses.
        logger.setLevel(level or logging.INFO)
        try:
            yield
        finally:
            logger.handlers = handlers
            logger.setLevel(level)

    @contextlib.contextmanager
    def writing_to(self, workdir: Workdir) -> Iterator[None]:
        """The error that ends the block is written too."""
        ended = threading.Event()

        def keep_uploading() -> None:
            while not ended.wait(UPLOAD_SECONDS):
                self._write(workdir)

        uploader = threading.Thread(target=keep_uploading, daemon=True)
        uploader.start()
        self._write_at_once = None if workdir.is_remote else workdir
        try:
            yield
        except Exception as error:
            if not isinstance(error, Stopped):
                self._add(f"error: {as_user_error(error) or traceback.format_exc()}")
            raise
        finally:
            ended.set()
            uploader.join()
            self._write_at_once = None
            self._write(workdir)

    def emit(self, record: logging.LogRecord) -> None:
        self._add(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())
        if self._write_at_once:
            self._write(self._write_at_once)

    def _add(self, message: str) -> None:
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        self._lines += [f"{now}  {printable(line)}\n".encode() for line in message.split("\n") if line]

    def _write(self, workdir: Workdir) -> None:
        """The log must not stop a run, and a lasting fault shows in the run's other writes."""
        with self._writing, contextlib.suppress(Exception):
            if count := len(self._lines):
                workdir.append(LOG_FILE, b"".join(self._lines[:count]))
                del self._lines[:count]


class Logger(Protocol):
    """A logger may also have a `close()`, which is called when the run ends or stops.

    Such a logger may be holding rows back, so it gets them again on a resume unless `close()` has returned.
    """

    def log(self, metrics: dict[str, float], update: int) -> None: ...


MakeLogger = Callable[[ConfigDict, str, str], Logger]  # It takes the config, the run's folder and the run's id.


class WandbLogger:
    """Sends W&B the metrics and the shareable settings, and nothing about the machine, the command or the code."""

    def __init__(self, config: ConfigDict, workdir: str, run_id: str) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "pcsd-jax"),
            name=os.environ.get("WANDB_NAME", PurePath(workdir).name),
            dir=os.environ.get("WANDB_DIR", None if "://" in workdir else workdir),
            id=os.environ.get("WANDB_RUN_ID", run_id),
            resume="allow",
            reinit="create_new",  # A sweep trains many runs in one process.
            config=shareable(config.to_dict()),
            allow_val_change=True,  # A resume may change some fields.
            settings=wandb.Settings(
                console="off", x_disable_meta=True, x_save_requirements=False, disable_git=True, save_code=False
            ),
        )

    def log(self, metrics: dict[str, float], update: int) -> None:
        self._run.log(metrics, step=update, commit=True)

    def close(self) -> None:
        self._run.finish()


def find_logger(name: str) -> MakeLogger:
    if name == "wandb":
        if not importlib.util.find_spec("wandb"):
            raise UserError("log.loggers names wandb, which is not installed. Install it with: pip install wandb")
        return WandbLogger
    if ":" not in name:
        raise UserError(
            f"There is no logger {name!r}. Give wandb, or your own as file.py:name. The console, metrics.jsonl and "
            "TensorBoard are always written."
        )
    make = import_object(name)
    if not callable(make):
        raise UserError(f"The logger {name} is not a class or function. Define it to take (config, workdir, run_id).")
    return make


@contextlib.contextmanager
def open_loggers(
    makers: Mapping[str, MakeLogger], config: ConfigDict, workdir: Workdir, rows: Sequence[dict[str, float]] = ()
) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Yields a function that queues a row for every logger. Each first gets those earlier `rows` that it lacks."""
    if makers and not (workdir.path / ID_FILE).exists():
        workdir.write_json(ID_FILE, {"id": secrets.token_hex(8)})
    threads = [_LoggerThread(name, make, config, workdir, rows) for name, make in makers.items()]

    def send(row: Mapping[str, float]) -> None:
        for thread in threads:
            thread.rows.put(dict(row))

    for thread in threads:
        thread.start()
    try:
        yield send
    finally:
        for thread in threads:
            thread.rows.put(None)
        for thread in threads:
            thread.join(CLOSING_SECONDS)
            if thread.is_alive():
                log.warning(
                    "The logger %s is stuck. The same command will send it any rows that it lacks.", thread.name
                )


class _LoggerThread(threading.Thread):
    """Makes, calls and closes one logger, and notes in a file which updates it has. If it hangs, only this waits."""

    def __init__(
        self, name: str, make: MakeLogger, config: ConfigDict, workdir: Workdir, rows: Sequence[dict[str, float]]
    ) -> None:
        super().__init__(name=name, daemon=True)
        self.rows: queue.SimpleQueue[dict[str, float] | None] = queue.SimpleQueue()  # None ends them.
        self._make, self._arguments = make, (config, str(workdir.path), workdir.read_json(ID_FILE)["id"])
        self._workdir, self._file = workdir, f"loggers/{urllib.parse.quote(name, safe='')[-200:]}.json"
        stored = set(workdir.read_json(self._file)["updates"] if (workdir.path / self._file).exists() else ())
        self._missed = [row for row in rows if row["update"] not in stored]
        self._received = stored.intersection(row["update"] for row in rows)  # Later updates are run again.
        self._has_failed = False

    def run(self) -> None:
        self._note_received()
        with self._surviving("to start, so it gets no rows until a resume"):
            logger = self._make(*self._arguments)
        if self._has_failed:
            return
        self._catch_up(logger)
        while (row := self.rows.get()) is not None:
            self._catch_up(logger)
            if not self._send(logger, row):
                self._missed.append(row)
        for row in self._missed:
            self._send(logger, row)
        if hasattr(logger, "close"):
            with self._surviving("to close"):
                logger.close()
                self._note_received()

    def _catch_up(self, logger: Logger) -> None:
        """Sends the missed rows in order, until one fails."""
        self._missed = list(itertools.dropwhile(lambda row: self._send(logger, row), self._missed))

    def _send(self, logger: Logger, row: dict[str, float]) -> bool:
        with self._surviving(f"in update {row['update']}"):
            logger.log(dict(row), int(row["update"]))
            self._received.add(row["update"])
            if not hasattr(logger, "close"):
                self._note_received()
            return True
        return False

    def _note_received(self) -> None:
        with contextlib.suppress(UserError):  # At worst a row is sent twice.
            self._workdir.write_json(self._file, {"updates": sorted(self._received)})

    @contextlib.contextmanager
    def _surviving(self, when: str) -> Iterator[None]:
        """Warns only of a logger's first failure, since a service that is down would fail in every update."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if not self._has_failed:
                self._has_failed = True
                cause = f"{type(error).__name__}: {gist(error)}"
                log.warning("The logger %s failed %s (%s). It will be offered the rows again.", self.name, when, cause)
