"""Trains settings × seeds, evaluates each run in full, and writes the report.

Running the same command again skips finished runs and resumes broken ones. Running it twice at once shares the work.
"""

import argparse
import dataclasses
from pathlib import Path

from pcsd_jax.commands.flags import add_config_flags, positive
from pcsd_jax.errors import UserError


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sweep", required=True, metavar="FILE", help="a sweep file, or a bundled one such as study")
    add_config_flags(parser, required=False)
    parser.add_argument("--workdir", metavar="DIR", help="the folder of all its runs (default: runs/SWEEP)")
    parser.add_argument("--seeds", type=positive, metavar="N", help="how many seeds (default: the sweep's number)")
    parser.add_argument("--only", action="append", default=[], metavar="NAME", help="a setting; may be repeated")
    parser.add_argument(
        "--only-seed", type=int, action="append", default=[], metavar="N", help="this process's share; may be repeated"
    )
    parser.add_argument("--dry-run", action="store_true", help="check the settings, list the runs and write nothing")


def run(flags: argparse.Namespace) -> None:
    from pcsd_jax.analysis.sweeps import is_bundled_sweep, load_sweep, plan
    from pcsd_jax.settings import parse_overrides

    sweep = load_sweep(flags.sweep)
    configs = [flags.config] if flags.config else sweep.configs
    sweep = dataclasses.replace(sweep, configs=configs, seeds=flags.seeds or sweep.seeds)
    folder = flags.workdir or f"runs/{Path(flags.sweep).stem}"
    by_config = plan(sweep, folder, parse_overrides(flags.overrides), flags.only, is_bundled_sweep(flags.sweep))
    for seed in flags.only_seed:
        if seed not in sweep.seed_range:
            first, last = sweep.seed_range[0], sweep.seed_range[-1]
            raise UserError(f"The sweep has seeds {first} to {last}, not {seed}. Choose one, or raise --seeds.")

    from pcsd_jax.analysis import sweep_runner
    from pcsd_jax.hardware.devices import running_jax

    if flags.dry_run:
        for runs in by_config:
            sweep_runner.check(runs, in_full=False)
        for runs in by_config:
            for run in sweep_runner.of_seeds(runs, flags.only_seed):
                print(sweep_runner.describe(run, sweep.settings.get(run.name, {})))
        return
    with running_jax():
        failures = sweep_runner.run_all(by_config, flags.only_seed)
    if failures:
        raise UserError("These runs failed. The others are kept, and can be reported:\n  " + "\n  ".join(failures))
