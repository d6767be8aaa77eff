"""The commands. Each has a function that adds its flags and one that runs it, and imports JAX only when it runs."""

import argparse
import functools
import gc
import inspect
import io
import logging
import signal
import sys
from collections.abc import Callable, Sequence

from pcsd_jax.commands import analysis, fit, tpu_pod, training
from pcsd_jax.console import Console, discard, show
from pcsd_jax.errors import Stopped, as_user_error, command_line

COMMANDS: dict[str, tuple[Callable, Callable]] = {
    "train": (training.train_flags, training.train),
    "sft": (training.train_flags, training.sft),
    "evaluate": (training.evaluate_flags, training.evaluate),
    "export": (training.export_flags, training.export),
    "prepare": (training.prepare_flags, training.prepare),
    "play": (training.play_flags, training.play),
    "probe": (analysis.probe_flags, analysis.probe),
    "sweep": (analysis.sweep_flags, analysis.sweep),
    "report": (analysis.report_flags, analysis.report),
    "view": (analysis.view_flags, analysis.view),
    "analyze": (analysis.analyze_flags, analysis.analyze),
    "fit": (fit.add_flags, fit.run),
    "tpu_pod": (tpu_pod.add_flags, tpu_pod.run),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Runs `pcsd COMMAND ...`."""
    argv = sys.argv[1:] if argv is None else argv
    lines = [f"  {name:10}{_description(name).splitlines()[0].partition('. ')[0].rstrip('.')}." for name in COMMANDS]
    epilog = "\n".join(["commands:", *lines, "", "`pcsd COMMAND --help` lists a command's flags."])
    parser = argparse.ArgumentParser("pcsd", epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    launch(parser.parse_args(argv[:1]).command, argv[1:])


def launch(name: str, argv: Sequence[str] | None = None) -> None:
    """Runs a command, and shows the user's mistakes without a traceback."""
    set_up_console()
    gc.set_threshold(20_000)  # Importing and tracing make so many objects that collecting them would slow the start.
    add_flags, run = COMMANDS[name]
    parser = argparse.ArgumentParser(
        command_line(name),
        description=_description(name),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add_flags(parser)
    flags, rest = parser.parse_known_args(argv)
    if rest and "overrides" not in flags:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    flags.overrides = rest
    try:
        run(flags)
    except Stopped as stop:
        sys.exit(128 + stop.signal_number)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if problem := as_user_error(error):
            show(f"error: {problem}", sys.stderr)
            sys.exit(problem.exit_status)
        if isinstance(error, BrokenPipeError):  # The reader has left, as `head` does.
            sys.exit(128 + signal.SIGPIPE)
        raise
    finally:
        try:
            sys.stdout.flush()
        except BrokenPipeError:
            discard(sys.stdout)


def set_up_console() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A character that the terminal lacks must not end a run.
    logger = logging.getLogger("pcsd_jax")
    logger.handlers, logger.propagate = [Console()], False
    logger.setLevel(logging.INFO)
    quieten_orbax()


@functools.cache  # The hook must be wrapped only once.
def quieten_orbax() -> None:
    """When a save fails, each of Orbax's threads prints a traceback. The command gives one message instead."""
    logging.getLogger("absl").addFilter(lambda record: not record.exc_info)
    show = sys.unraisablehook
    # After the failure Orbax closes its event loop, and TensorStore's remaining results have nowhere to go.
    sys.unraisablehook = lambda event: None if str(event.exc_value) == "Event loop is closed" else show(event)


def _description(name: str) -> str:
    run = COMMANDS[name][1]
    return inspect.getdoc(run) or inspect.getdoc(inspect.getmodule(run)) or ""
