"""log.txt, and the metric loggers that `log.loggers` names."""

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
from pathlib import Path, PurePath
from typing import Protocol

from ml_collections import ConfigDict

from pcsd_jax.errors import Stopped, UserError, as_user_error, gist
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import read_metrics
from pcsd_jax.user_code import import_object

LOG_FILE = "log.txt"
UPLOAD_SECONDS = 10.0  # A bucket takes only about one write a second to an object.


@contextlib.contextmanager
def logging_to(workdir: Workdir) -> Iterator[None]:
    """Adds the package's messages to the run's log, and also the error that ends the block."""
    logger, file = logging.getLogger("pcsd_jax"), _LogFile(workdir)
    handlers, level = logger.handlers, logger.level
    # A program that has not set up logging sees warnings through Python's last resort, which any handler turns off.
    last_resort = [logging.lastResort] if logging.lastResort and not logger.hasHandlers() else []
    logger.handlers = [file, *handlers, *last_resort]  # The file is first, so it gets a line that the console refuses.
    logger.setLevel(level or logging.INFO)
    try:
        yield
    except Stopped:
        raise
    except Exception as error:
        file.add(f"error: {as_user_error(error) or traceback.format_exc()}")
        raise
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
        file.close()


class _LogFile(logging.Handler):
    """A failed write is ignored: the log must not stop a run, and a lasting fault shows in the run's other writes."""

    def __init__(self, workdir: Workdir) -> None:
        super().__init__()
        self._workdir, self._file = workdir, workdir.path / LOG_FILE
        # Buckets cannot append, so there the whole text is kept here and uploaded from time to time.
        self._content = self._file.read_bytes() if workdir.is_remote and self._file.exists() else b""
        self._uploaded = len(self._content)
        self._closing = threading.Event()
        self._uploader = threading.Thread(target=self._keep_uploading, daemon=True)
        if workdir.is_remote:
            self._uploader.start()

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        self.add(prefix + record.getMessage())

    def add(self, message: str) -> None:
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        lines = "".join(f"{now}  {line}\n" for line in message.splitlines() if line).encode(errors="backslashreplace")
        if self._workdir.is_remote:
            self._content += lines
            return
        with contextlib.suppress(OSError), Path(self._file).open("ab") as file:
            file.write(lines)

    def close(self) -> None:
        self._closing.set()
        if self._uploader.is_alive():
            self._uploader.join()
        self._upload()
        super().close()

    def _keep_uploading(self) -> None:
        while not self._closing.wait(UPLOAD_SECONDS):
            self._upload()

    def _upload(self) -> None:
        content = self._content
        if len(content) > self._uploaded:
            with contextlib.suppress(Exception):  # The bucket's client raises errors of many classes.
                self._workdir.write(LOG_FILE, content)
                self._uploaded = len(content)


class WandbLogger:
    def __init__(self, config: ConfigDict, workdir: str, run_id: str) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "pcsd-jax"),
            name=os.environ.get("WANDB_NAME", PurePath(workdir).name),
            dir=os.environ.get("WANDB_DIR", None if "://" in workdir else workdir),
            id=os.environ.get("WANDB_RUN_ID", run_id),
            resume="allow",
            reinit="create_new",  # A sweep trains many runs in one process.
            config=config.to_dict(),
            allow_val_change=True,  # A resume may change some fields.
            settings=wandb.Settings(console="off"),  # Otherwise W&B would replace the process's output streams.
        )

    def log(self, metrics: dict[str, float], update: int) -> None:
        self._run.log(metrics, step=update, commit=True)

    def close(self) -> None:
        self._run.finish()


log = logging.getLogger(__name__)

ID_FILE = "run_id.json"
CLOSING_SECONDS = 60.0  # How long the end of a run waits for a logger.


class Logger(Protocol):
    """A logger may also have a `close()`, which is called when the run ends or stops.

    Such a logger may be holding rows back, so it gets them again on a resume unless `close()` has returned.
    """

    def log(self, metrics: dict[str, float], update: int) -> None: ...


MakeLogger = Callable[[ConfigDict, str, str], Logger]  # from the config, the run's folder and the run's id


def find_loggers(config: ConfigDict) -> dict[str, MakeLogger]:
    """Imports the loggers, so that a wrong name is refused before any work."""
    return {name: _find(name) for name in config.log.loggers}


def _find(name: str) -> MakeLogger:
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
    makers: Mapping[str, MakeLogger], config: ConfigDict, workdir: Workdir, update: int = 0
) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Yields a function that hands a row to every logger, and returns at once.

    Each logger first gets the run's rows up to `update` that it has missed.
    """
    arguments = (config, str(workdir.path), _run_id(workdir) if makers else "")
    earlier = [row for row in read_metrics(workdir) if row["update"] <= update] if makers else []
    threads = [_LoggerThread(name, make, arguments, _Receipts(workdir, name, earlier)) for name, make in makers.items()]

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
                log.warning("The logger %s did not finish in %.0f s, and may lack rows.", thread.name, CLOSING_SECONDS)


def _run_id(workdir: Workdir) -> str:
    """It is drawn once and kept in the folder, so that a resumed run continues the same logged run."""
    if not (workdir.path / ID_FILE).exists():
        workdir.write_json(ID_FILE, {"id": secrets.token_hex(8)})
    return workdir.read_json(ID_FILE)["id"]


class _Receipts:
    """The updates that one logger is known to have, as a file in the run's folder."""

    def __init__(self, workdir: Workdir, logger: str, earlier: Sequence[dict[str, float]]) -> None:
        self._workdir, self._name = workdir, f"loggers/{urllib.parse.quote(logger, safe='')[-200:]}.json"
        stored = set(workdir.read_json(self._name)["updates"] if (workdir.path / self._name).exists() else ())
        self.missed = [row for row in earlier if row["update"] not in stored]
        # Later updates are run again, so the logger needs their new rows.
        self.updates = stored.intersection(row["update"] for row in earlier)

    def save(self) -> None:
        with contextlib.suppress(UserError):  # At worst a row is sent twice.
            self._workdir.write_json(self._name, {"updates": sorted(self.updates)})


class _LoggerThread(threading.Thread):
    """Makes, calls and closes one logger. If it hangs, only this thread waits."""

    def __init__(
        self, name: str, make: MakeLogger, arguments: tuple[ConfigDict, str, str], receipts: _Receipts
    ) -> None:
        super().__init__(name=name, daemon=True)
        self.rows: queue.SimpleQueue[dict[str, float] | None] = queue.SimpleQueue()  # None ends them.
        self._make, self._arguments, self._receipts = make, arguments, receipts
        self._has_failed = False

    def run(self) -> None:
        self._receipts.save()
        with self._surviving("to start, so it gets no rows until a resume"):
            logger = self._make(*self._arguments)
        if self._has_failed:
            return
        missed = self._catch_up(logger, self._receipts.missed)
        while (row := self.rows.get()) is not None:
            missed = self._catch_up(logger, missed)
            if not self._send(logger, row):
                missed.append(row)
        for row in missed:
            self._send(logger, row)
        if hasattr(logger, "close"):
            with self._surviving("to close"):
                logger.close()
                self._receipts.save()

    def _catch_up(self, logger: Logger, rows: list[dict[str, float]]) -> list[dict[str, float]]:
        """Sends the rows in order until one fails, and returns those that are left."""
        return list(itertools.dropwhile(lambda row: self._send(logger, row), rows))

    def _send(self, logger: Logger, row: dict[str, float]) -> bool:
        with self._surviving(f"in update {row['update']}"):
            logger.log(dict(row), int(row["update"]))
            self._receipts.updates.add(row["update"])
            if not hasattr(logger, "close"):
                self._receipts.save()
            return True
        return False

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
