"""The commands. Each module has `add_flags` and `run`, and imports JAX only once its flags are read."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

from pcsd_jax.commands.console import flush_or_discard, set_up_console
from pcsd_jax.errors import Stopped, as_user_error, command_line

COMMANDS = (
    "train",
    "sft",
    "evaluate",
    "prepare",
    "play",
    "probe",
    "export",
    "fit",
    "sweep",
    "report",
    "analyze",
    "view",
    "tpu_pod",
)


def main(argv: Sequence[str] | None = None) -> None:
    """`pcsd COMMAND ...`"""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="pcsd", epilog="`pcsd COMMAND --help` lists a command's flags.")
    parser.add_argument("command", choices=COMMANDS)
    launch(parser.parse_args(argv[:1]).command, argv[1:])


def launch(name: str, argv: Sequence[str] | None = None) -> None:
    """Runs a command, and shows the user's mistakes without a traceback."""
    set_up_console()
    command = importlib.import_module(f"{__name__}.{name}")
    parser = argparse.ArgumentParser(
        command_line(name),
        description=command.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_flags(parser)
    flags, rest = parser.parse_known_args(argv)
    if rest and "overrides" not in flags:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    flags.overrides = rest
    try:
        command.run(flags)
    except Stopped as stop:
        sys.exit(128 + stop.signal_number)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if problem := as_user_error(error):
            print(f"error: {problem}", file=sys.stderr)
            sys.exit(problem.exit_status)
        if isinstance(error, BrokenPipeError):  # The reader has left, as `head` does.
            sys.exit(128 + signal.SIGPIPE)
        raise
    finally:
        flush_or_discard(sys.stdout)
