"""Reads the text and JSON files that a user saved."""

import contextlib
import gzip
import json
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pcsd_jax.envs.protocol import valid_unicode
from pcsd_jax.errors import UserError, user_path

MAX_BYTES = 1 << 20
ENCODING = "utf-8-sig"  # This is UTF-8, with or without the mark that Windows writes at the start.


@contextlib.contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Turns a failure to read the file into a UserError. `what` names the file, as in "prompt template"."""
    try:
        if not path.is_file():  # Opening a named pipe would wait for ever.
            problem = "is not a file" if path.exists() else "does not exist"
            raise UserError(f"The {what} {path} {problem}. Check the path.")
        yield
    except UnicodeDecodeError as error:
        raise UserError(f"The {what} {path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"The {what} {path} is not a whole gzip file ({error}). Download or pack it again.") from error
    except OSError as error:
        raise UserError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error


def read_text(path: str | Path, what: str, max_bytes: int = MAX_BYTES) -> str:
    path = user_path(path)
    with reading(path, what):
        if path.stat().st_size > max_bytes:
            raise UserError(f"The {what} {path} is over the limit of {max_bytes:,} bytes. Use a smaller file.")
        return clean_text(path.read_text(ENCODING))


def clean_text(text: str) -> str:
    """Returns valid Unicode with composed accents, which is how a model writes them."""
    return text if text.isascii() else unicodedata.normalize("NFC", valid_unicode(text))


def read_json_object(path: str | Path, what: str, max_bytes: int = MAX_BYTES) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for key, value in pairs:
            if key in content:
                raise UserError(f"The {what} {path} has the key {key!r} twice. Keep one of them.")
            content[key] = value
        return content

    try:
        content = json.loads(read_text(path, what, max_bytes), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise UserError(f"The {what} {path} is not valid JSON: {error}. Fix or replace it.") from error
    if not isinstance(content, dict):
        raise UserError(f"The {what} {path} holds no JSON object ({{...}}). Fix or replace it.")
    return content
