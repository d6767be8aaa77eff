"""Writes files and folders so that nobody sees half of one, and makes text safe to print."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock


@contextlib.contextmanager
def staged(target: Path, wait: bool = True) -> Iterator[Path]:
    """Yields a free path. The file or folder that the block makes there is renamed to `target` if the block succeeds.

    One process at a time gets in for each target. The others wait, or with `wait=False` raise `filelock.Timeout`. A
    block that finds the work done by then can make nothing, and `target` stays as it is. The path's parent is a
    private folder for scratch files. A killed process leaves that folder behind, and the next one clears it.
    """
    scratch, lock = target.with_name(f"{target.name}.unfinished"), target.with_name(f".{target.name}.lock")
    target.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(lock, blocking=wait):
        try:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            draft = scratch / target.name
            yield draft
            if draft.exists():
                draft.replace(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            lock.unlink(missing_ok=True)


def printable(text: str, width: int | None = None) -> str:
    """Returns one line of at most `width` characters, with a space for each one that a terminal might obey."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if width is None or len(text) <= width else text[: width - 1] + "…"
