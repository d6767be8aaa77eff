"""Compares runs: tables in Markdown, CSV and LaTeX, with 95% intervals and paired differences, and figures."""

import argparse

from pcsd_jax.commands.flags import update_or_best


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, or a folder of runs or evaluations")
    parser.add_argument("--out", metavar="DIR", help="default: report/ in the one RUN, or beside the first of many")
    parser.add_argument("--update", type=update_or_best, help="a checkpoint's number, or best (default: the last)")
    parser.add_argument("--against", action="append", default=[], metavar="NAME", help="a row to subtract; repeatable")
    parser.add_argument(
        "--spread",
        choices=("interval", "sd"),
        default="interval",
        help="what ± is over seeds: the 95%% t interval (default), or the standard deviation",
    )
    parser.add_argument("--each-seed", action="store_true", help="add a row for each seed to the tables")
    parser.add_argument("--metric", action="append", default=[], metavar="NAME", help="one to draw too; repeatable")
    parser.add_argument(
        "--x-axis", choices=("updates", "tokens", "hours"), default="updates", help="what curves are drawn against"
    )


def run(flags: argparse.Namespace) -> None:
    from pcsd_jax.analysis.report import write_report
    from pcsd_jax.analysis.stored_runs import output_folder

    out = output_folder(flags.runs, flags.out)
    options = flags.update, flags.against, flags.spread, flags.each_seed, flags.metric, flags.x_axis
    print(write_report(flags.runs, out, *options))
    print(f"The tables and figures are in {out.path}")
