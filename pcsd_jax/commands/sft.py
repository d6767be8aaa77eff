"""Trains a model to imitate demonstrations. Running the same command again resumes it.

Give them as --config.sft.data=PATH: chats in JSON Lines, or a run whose saved episodes are imitated.
"""

import argparse
import shlex

from pcsd_jax.commands.flags import add_config_flags, config_from
from pcsd_jax.paths import command_line


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    parser.add_argument("--workdir", metavar="DIR", help="a folder or gs:// path (default: one under runs/)")


def run(flags: argparse.Namespace) -> None:
    config = config_from(flags)

    from pcsd_jax.hardware.pod import failing_together
    from pcsd_jax.hardware.start import start_jax
    from pcsd_jax.runs.workdir import default_workdir
    from pcsd_jax.supervised.loop import train

    start_jax()
    workdir = flags.workdir or default_workdir(flags.config, config)
    with failing_together():
        train(config, workdir)
    print("To use the model, or to start RL from it with --config.model.path=DIR, export it:")
    print(f"  {command_line('export')} --workdir={shlex.quote(workdir)} --out=DIR")
