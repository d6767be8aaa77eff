"""The one place that reads text which a user saved."""

import codecs
import json
import unicodedata
from pathlib import Path
from typing import Any

from pcsd_jax.errors import UserError
from pcsd_jax.paths import user_path

MAX_BYTES = 1 << 20

# The marks of UTF-32 come first, because one of them starts with a mark of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: str | Path, what: str, max_bytes: int = MAX_BYTES) -> str:
    """A file's text, the same whatever its Unicode encoding, line ends and form of accents.

    `what` names the file in errors, as in "prompt template".
    """
    path = user_path(path)
    try:
        if not path.is_file():  # also keeps us from waiting on a pipe
            problem = "is not a file" if path.exists() else "does not exist"
            raise UserError(f"The {what} {path} {problem}. Check the path.")
        with path.open("rb") as file:
            data = file.read(min(path.stat().st_size, max_bytes) + 1)
    except OSError as error:
        raise UserError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error
    if len(data) > max_bytes:
        raise UserError(f"The {what} {path} is over the limit of {max_bytes:,} bytes. Use a smaller file.")
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"The {what} {path} is not {encoding.upper()} text (see line {line}). Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise UserError(f"The {what} {path} is binary, or UTF-16 without a byte order mark. Save it as UTF-8.")
    return unicodedata.normalize("NFC", text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))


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
        raise UserError(f"The {what} {path} is not valid JSON: {error}. Mend or replace it.") from error
    if not isinstance(content, dict):
        raise UserError(f"The {what} {path} holds no JSON object ({{...}}). Mend or replace it.")
    return content
