"""Reads, writes and locks a run's folder, on a disk or in a bucket."""

import contextlib
import glob
import importlib.util
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import fsspec.config
from etils import epath
from ml_collections import ConfigDict

from pcsd_jax.errors import UserError, as_user_error, bucket_error, gist, is_disk_full, user_path
from pcsd_jax.files import staged
from pcsd_jax.runs.lease import Busy, Lease
from pcsd_jax.settings import restore_config

FORMAT = 1  # The version of the whole folder's layout, checkpoints included.


def check_format(stored: Mapping[str, Any], file: epath.Path) -> None:
    if "format" not in stored:
        raise UserError(f"{file} was not written by a run. Check that this is a run's folder.")
    if stored["format"] != FORMAT:
        raise UserError(f"{file} has format {stored['format']}, and this release reads {FORMAT}. Upgrade pcsd-jax.")


class Workdir:
    def __init__(self, path: str | Path | epath.Path) -> None:
        self.is_remote = "://" in str(path)
        self.path = epath.Path(path if self.is_remote else user_path(path))
        self._lease: Lease | None = None
        if str(path).startswith("gs://"):
            if not importlib.util.find_spec("gcsfs"):
                raise UserError(f"{path} is in a bucket, which needs gcsfs. Install it with: pip install gcsfs")
            # Other hosts and other processes write there too, so a remembered listing would hide their files.
            fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)

    @property
    def is_started(self) -> bool:
        return (self.path / "config.json").exists()

    def config(self) -> ConfigDict:
        """Returns the config as it is stored. `identity.located` finds its relative paths from another folder."""
        try:
            return restore_config(self.read_json("config.json")["config"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{self.path}/config.json holds no valid config ({gist(error)}). Restore it.") from error

    def glob(self, pattern: str) -> list[epath.Path]:
        """Unlike `path.glob`, this does not read brackets in the folder's own name as a pattern."""
        try:
            return list(epath.Path(glob.escape(str(self.path))).glob(pattern))
        except FileNotFoundError as error:  # Only a bucket that does not exist gives this.
            raise bucket_error(error) from error

    def read_json(self, name: str) -> dict[str, Any]:
        file = self.path / name
        try:
            content = dict(json.loads(file.read_bytes()))
        except (OSError, RecursionError, TypeError, ValueError) as error:
            problem = UserError(f"Cannot read {file}: {error}. Check that this is a run's folder.")
            raise as_user_error(error) or problem from error
        check_format(content, file)
        return content

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        self.write(name, json.dumps({"format": FORMAT, **content}, indent=1).encode())

    def write(self, name: str, content: bytes) -> None:
        """Leaves either the old file or the whole new one."""
        with self._writing(name) as file:
            if self.is_remote:
                file.write_bytes(content)  # An upload is atomic.
            else:
                with staged(Path(file)) as draft:
                    draft.write_bytes(content)

    def append(self, name: str, content: bytes) -> None:
        with self._writing(name) as file:
            if self.is_remote:  # Buckets cannot append.
                file.write_bytes((file.read_bytes() if file.exists() else b"") + content)
            else:
                file.parent.mkdir(parents=True, exist_ok=True)
                with Path(file).open("ab") as stream:
                    stream.write(content)

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Keeps a second run out of the folder. On a disk, the operating system frees it when the process dies."""
        with contextlib.ExitStack() as stack:
            try:
                if self.is_remote:
                    self._lease = stack.enter_context(Lease(str(self.path)))
                    stack.callback(setattr, self, "_lease", None)
                else:
                    self.path.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(filelock.FileLock(self.path / ".lock", blocking=False))
            except filelock.Timeout as error:
                raise Busy(f"Another run is using {self.path}. Stop it, or give another --workdir.") from error
            except OSError as error:
                problem = UserError(f"Cannot use {self.path} as a workdir: {error}. Give another --workdir.")
                raise (bucket_error(error) if self.is_remote else problem) from error
            yield

    def check_claim(self) -> None:
        """Raises Busy if this run has claimed the folder, and lost it to another."""
        if self._lease:
            self._lease.check()

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[epath.Path]:
        file = self.path / name
        try:
            self.check_claim()
            yield file
        except OSError as error:
            if self.is_remote:
                raise bucket_error(error) from error
            advice = "Make room there" if is_disk_full(error) else "Fix that"
            raise UserError(f"Cannot write {file}: {error}. {advice}, then run the command again.") from error
