"""Trains an agent. Running the same command again resumes it."""

import argparse

from pcsd_jax.commands.flags import add_config_flags, config_from


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    parser.add_argument("--workdir", metavar="DIR", help="a folder or gs:// path (default: one under runs/)")


def run(flags: argparse.Namespace) -> None:
    config = config_from(flags)

    from pcsd_jax.hardware.devices import running_jax
    from pcsd_jax.runs.folder import default_workdir
    from pcsd_jax.training.loop import train

    with running_jax():
        train(config, flags.workdir or default_workdir(flags.config, config))
