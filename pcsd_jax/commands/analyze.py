"""Tests how the token weights answer to spikes in the gaps and to a worse teacher, on saved episodes."""

import argparse

from pcsd_jax.commands.flags import positive


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run, or several seeds of one setting")
    parser.add_argument("--out", metavar="DIR", help="default: report/ in the one RUN, or beside the first of many")
    parser.add_argument("--update", type=positive, help="whose episodes (default: all that were saved)")
    parser.set_defaults(overrides=[])  # --config.a.b=VALUE, for a model or data that has moved


def run(flags: argparse.Namespace) -> None:
    from pcsd_jax.analysis.stored_runs import find_runs, output_folder
    from pcsd_jax.settings import parse_overrides

    overrides, runs, out = parse_overrides(flags.overrides), find_runs(flags.runs), output_folder(flags.runs, flags.out)

    from pcsd_jax.analysis.robustness import write_analyses
    from pcsd_jax.hardware.devices import running_jax

    with running_jax():
        print(write_analyses(runs, out, flags.update, overrides))
    print(f"The numbers and figures are in {out.path}")
