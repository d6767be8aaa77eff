"""A run's folder, on disk or in a bucket. Buckets cannot append, so every file is written whole."""

import contextlib
import importlib.metadata
import importlib.util
import json
import logging
import math
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import fsspec.config
from etils import epath
from ml_collections import ConfigDict

from pcsd_jax.errors import UserError, as_user_error, bucket_error, gist, is_disk_full, user_path
from pcsd_jax.settings import restore_config

log = logging.getLogger(__name__)

FORMAT = 1  # The version of the whole folder's layout, checkpoints included.
LEASE_SECONDS = 120.0


class Busy(UserError):
    """Another run holds the folder."""


def check_format(stored: Mapping[str, Any], file: epath.Path) -> None:
    if "format" not in stored:
        raise UserError(f"{file} was not written by a run. Check that this is a run's folder.")
    if stored["format"] != FORMAT:
        raise UserError(f"{file} has format {stored['format']}, and this release reads {FORMAT}. Upgrade pcsd-jax.")


class Workdir:
    def __init__(self, path: str | Path | epath.Path) -> None:
        self.is_remote = "://" in str(path)
        if self.is_remote:
            _prepare_for_bucket(str(path))
        self.path = epath.Path(path if self.is_remote else user_path(path))

    def write(self, name: str, content: bytes) -> None:
        """Leaves either the old file or the whole new one."""
        file = self.path / name
        try:
            if self.is_remote:
                # An upload is atomic. Buckets have no folders, and mkdir would need the right to see the bucket itself.
                file.write_bytes(content)
            else:
                _write_atomically(Path(file), content)
        except OSError as error:
            if self.is_remote:
                raise bucket_error(error) from error
            advice = "Make room there" if is_disk_full(error) else "Fix that"
            raise UserError(f"Cannot write {file}: {error}. {advice}, then run the command again.") from error

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        self.write(name, json.dumps({"format": FORMAT, **content}, indent=1).encode())

    def read_json(self, name: str) -> dict[str, Any]:
        file = self.path / name
        try:
            content = dict(json.loads(file.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            if as_user_error(error) and not isinstance(error, FileNotFoundError):  # The bucket refused.
                raise
            raise UserError(f"Cannot read {file}: {error}. Check that this is a run's folder.") from error
        check_format(content, file)
        return content

    @property
    def is_started(self) -> bool:
        return (self.path / "config.json").exists()

    def config(self) -> ConfigDict:
        """Returns the config as it is stored. `identity.located` finds its relative paths from another folder."""
        try:
            return restore_config(self.read_json("config.json")["config"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{self.path / 'config.json'} holds no valid config ({gist(error)}). Restore it."
            ) from error

    def claim(self) -> contextlib.AbstractContextManager:
        """Keeps a second run out of the folder."""
        return self._lease() if self.is_remote else self._lock()

    def _lock(self) -> contextlib.AbstractContextManager:
        """The operating system releases this lock when its process dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            return filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout as error:
            raise Busy(f"Another run is using {self.path}. Stop it, or give another --workdir.") from error
        except OSError as error:
            raise UserError(f"Cannot use {self.path} as a workdir: {error}. Give another --workdir.") from error

    @contextlib.contextmanager
    def _lease(self) -> Iterator[None]:
        """Buckets have no locks, so a live run keeps writing into a file until when it holds the folder."""
        file = self.path / ".lease"
        seconds_left = self.read_json(file.name)["until"] - time.time() if file.exists() else 0
        if seconds_left > 0:
            raise Busy(
                f"Another run is using {self.path}. Stop it, or give another --workdir. "
                f"If it was just killed, try again in {math.ceil(seconds_left)} s."
            )
        ended = threading.Event()

        def renew() -> None:
            self.write_json(file.name, {"until": time.time() + LEASE_SECONDS})

        def keep_renewing() -> None:
            while not ended.wait(LEASE_SECONDS / 4):
                with contextlib.suppress(Exception):  # A lasting fault will show in the run's own writes.
                    renew()

        renew()
        renewer = threading.Thread(target=keep_renewing, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            ended.set()
            renewer.join()
            with contextlib.suppress(Exception):  # The lease runs out anyway, and this must not hide the run's error.
                file.unlink()


def _write_atomically(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _prepare_for_bucket(path: str) -> None:
    if not path.startswith("gs://"):
        return
    if not importlib.util.find_spec("gcsfs"):
        raise UserError(f"{path} is in a bucket, which needs gcsfs. Install it with: pip install gcsfs")
    # Other hosts and other processes write there too, so a remembered listing would hide their files.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
