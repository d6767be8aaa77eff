"""Downloads a benchmark's data."""

import argparse
import importlib

from pcsd_jax.commands.stopping import cleaning_up_on_signals


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", choices=("alfworld", "webshop", "search_qa"))
    parser.add_argument("--data_dir", default="", metavar="DIR", help="where it goes (default: under ~/.cache)")


@cleaning_up_on_signals()
def run(flags: argparse.Namespace) -> None:
    # Only the chosen benchmark is imported, because another's libraries may be slow to load or not installed.
    folder = importlib.import_module(f"pcsd_jax.envs.{flags.benchmark}").prepare(flags.data_dir)
    print(f"The {flags.benchmark} data is ready in {folder}")
