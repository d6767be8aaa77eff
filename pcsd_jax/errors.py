"""The errors that end a command without a traceback, and paths as users write them."""

import errno
import os
import sys
from pathlib import Path

from pcsd_jax.files import printable


class UserError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""

    exit_status = 2


class DoesNotFit(UserError):
    """The run needs more memory than the hardware has."""

    exit_status = 3
    advice = (
        "Use more devices with --config.parallel=fsdp, train adapters with --config.model.lora_rank=32, or choose a "
        "smaller model.path. For a small excess while sampling, lower rollout.slots; while learning, lower "
        "train.micro_tokens or rollout.max_prompt_tokens, or set train.remat=full."
    )


class Stopped(Exception):
    """All hosts raise this at the same point, after a signal to any of them."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def as_user_error(error: BaseException) -> UserError | None:
    """Returns the message for an error that the user can fix, or None for a bug.

    Besides a UserError, these can come from almost any line: a full memory, a full disk, and a bucket that refuses.
    """
    if isinstance(error, UserError):
        return error
    if is_disk_full(error):
        return UserError(f"The disk is full ({gist(error)}). Make room, then run the same command again.")
    if str(error).startswith("RESOURCE_EXHAUSTED") and "memory" in str(error).lower():
        return DoesNotFit(f"A device ran out of memory ({gist(error)}). {DoesNotFit.advice}")
    if isinstance(error, MemoryError):
        return DoesNotFit(
            f"The host ran out of memory ({gist(error)}). Lower the token limits or the episodes in `rollout`."
        )
    is_forbidden = type(error) is OSError and str(error).startswith("Forbidden: ")  # This is how gcsfs reports a 403.
    if is_forbidden or type(error).__module__.startswith(("gcsfs.", "google.auth.", "google.api_core.")):
        return bucket_error(error)
    return None


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def bucket_error(error: BaseException) -> UserError:
    return UserError(
        f"A request to the bucket failed ({gist(error)}). Check its name, and that this machine's credentials "
        "may list, read, create and delete objects there. Then run the same command again."
    )


def gist(error: BaseException) -> str:
    """Returns someone else's message as one short line, without control characters."""
    return printable(" ".join(str(error).split()), 200)


def user_path(path: str | os.PathLike) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise UserError(f"{path} starts with an unknown home folder. Give the full path.") from error


def cache_folder(name: str) -> Path:
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "pcsd-jax" / name


def command_line(name: str) -> str:
    """Returns the command `name` as a script in launch/ if this process began as one, and else as `pcsd NAME`."""
    script = Path(sys.argv[0])
    return f"python {script.with_name(name + '.py')}" if script.parent.name == "launch" else f"pcsd {name}"
