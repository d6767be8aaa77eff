"""The one place that reads text which a user saved."""

import gzip
import json
import math
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pcsd_jax.envs.protocol import valid_unicode
from pcsd_jax.errors import UserError, user_path

MAX_BYTES = 1 << 20
# A zero byte marks a binary file. The surrogates are what "surrogateescape" makes of bytes that it cannot decode.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def read_text(path: str | Path, what: str, max_bytes: int = MAX_BYTES) -> str:
    """A file's text, the same whatever its Unicode encoding, line ends and form of accents.

    `what` names the file in errors, as in "prompt template".
    """
    text = "".join(read_lines(path, what, max_bytes))
    if text.startswith("{\\rtf"):
        raise UserError(f"The {what} {path} was saved as rich text (RTF). Save it as plain text.")
    return unicodedata.normalize("NFC", text)


def read_lines(
    path: str | Path, what: str, max_bytes: float = math.inf, open_file: Callable[..., Any] = open
) -> Iterator[str]:
    """A file's lines, one at a time, the same whatever its Unicode encoding and line ends."""
    path = user_path(path)
    try:
        # Opening a named pipe would wait for ever, so anything but a regular file is refused.
        if not path.is_file():
            problem = "is not a file" if path.exists() else "does not exist"
            raise UserError(f"The {what} {path} {problem}. Check the path.")
        if path.stat().st_size > max_bytes:
            raise UserError(f"The {what} {path} is over the limit of {max_bytes:,} bytes. Use a smaller file.")
        with open_file(path, "rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with open_file(path, "rt", encoding=encoding, errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                if _NOT_TEXT.search(line):
                    raise UserError(f"The {what} {path} is not UTF-8 text (see line {number}). Save it as UTF-8.")
                # Files that were joined together can have a byte order mark on any line.
                yield line.lstrip("\ufeff")
    except UnicodeDecodeError as error:
        raise UserError(f"The {what} {path} is not {encoding.upper()} text. Save it as UTF-8.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"The {what} {path} is not a whole gzip file ({error}). Download or pack it again.") from error
    except OSError as error:
        raise UserError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error


def clean_text(text: str) -> str:
    """The text in valid Unicode with composed accents, which is how a model writes them."""
    return text if text.isascii() else unicodedata.normalize("NFC", valid_unicode(text))


def read_json_object(path: str | Path, what: str, max_bytes: int = MAX_BYTES) -> dict[str, Any]:
    """The JSON object in a file that `read_text` can read."""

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
