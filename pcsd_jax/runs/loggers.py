"""Sends each row of metrics to the loggers that `log.loggers` names, in a way that can never stop or slow training."""

import contextlib
import importlib.util
import itertools
import logging
import queue
import secrets
import threading
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

from ml_collections import ConfigDict

from pcsd_jax.errors import UserError, gist
from pcsd_jax.import_paths import import_object
from pcsd_jax.runs.metrics import read_metrics
from pcsd_jax.runs.wandb_logger import WandbLogger
from pcsd_jax.runs.workdir import Workdir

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
