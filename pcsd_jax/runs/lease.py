"""Keeps a second run out of a folder in a bucket, where the operating system's locks do not reach."""

import contextlib
import json
import math
import secrets
import threading
import time
from typing import Any, Self

import fsspec

from pcsd_jax.errors import UserError

SECONDS = 120.0


class Busy(UserError):
    """Another run holds the folder."""


class Lease:
    """A file that says who holds the folder, and until when. The holder renews it, and a killed run's runs out.

    The bucket accepts a write only if the file is still the version that the writer read. So of two runs that find it
    free, one gets it.
    """

    def __init__(self, folder: str) -> None:
        self._folder, self._file = folder, f"{folder}/.lease"
        self._bucket = fsspec.url_to_fs(folder)[0]
        self._owner = secrets.token_hex(8)
        self._until = 0.0
        self._renewing, self._ended = threading.Lock(), threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Self:
        generation, lease = self._read()
        if lease["until"] > time.time() or not self._write(generation):
            seconds = math.ceil(max(lease["until"] - time.time(), 0) or SECONDS)
            raise Busy(
                f"Another run is using {self._folder}. Stop it, or give another --workdir. "
                f"If it was just killed, try again in {seconds} s."
            )
        self._renewer.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        self._renewer.join()
        with contextlib.suppress(Exception):  # The lease runs out anyway, and this must not hide the run's error.
            self._renew()
            self._bucket.rm_file(self._file)

    def check(self) -> None:
        """Raises Busy if the lease is lost, as it can be after the machine slept or the network was down."""
        if time.time() > self._until - SECONDS / 2:
            self._renew()

    def _keep_renewing(self) -> None:
        while not self._ended.wait(SECONDS / 4):
            with contextlib.suppress(Exception):  # A lasting fault shows in `check`.
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            generation, lease = self._read()
            if lease.get("owner") != self._owner or not self._write(generation):
                self._until = 0.0
                raise Busy(f"Another run has taken over {self._folder}, so this one has stopped writing there.")

    def _read(self) -> tuple[int, dict[str, Any]]:
        """The content may be newer than the generation. A write is then refused, which is safe."""
        try:
            generation = int(self._bucket.info(self._file)["generation"])
            return generation, json.loads(self._bucket.cat_file(self._file))
        except FileNotFoundError:
            return 0, {"until": 0.0}

    def _write(self, generation: int) -> bool:
        from gcsfs.retry import GenerationMismatchError

        until = time.time() + SECONDS
        content = json.dumps({"format": 1, "until": until, "owner": self._owner}).encode()
        try:
            self._bucket.pipe_file(self._file, content, if_generation_match=generation)
        except (FileExistsError, GenerationMismatchError):
            if self._read()[1].get("owner") != self._owner:  # A request that was sent twice clashes with itself.
                return False
        self._until = until
        return True
