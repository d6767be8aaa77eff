"""Paths as users write them, and where this package keeps what it can make again."""

import os
from pathlib import Path

from pcsd_jax.errors import UserError


def user_path(path: str | os.PathLike) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise UserError(f"{path} starts with an unknown home folder. Give the full path.") from error


def cache_folder(name: str) -> Path:
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "pcsd-jax" / name
