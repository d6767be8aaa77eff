"""Trains a model to imitate demonstrations. Running the same command again resumes it.

Give them as --config.sft.data=PATH: chats in JSON Lines, or a run whose saved episodes are imitated.
"""

import argparse
import shlex

from pcsd_jax.commands.flags import config_from
from pcsd_jax.commands.train import add_flags as add_flags
from pcsd_jax.errors import command_line


def run(flags: argparse.Namespace) -> None:
    config = config_from(flags)

    from pcsd_jax.hardware.devices import running_jax
    from pcsd_jax.runs.folder import default_workdir
    from pcsd_jax.training.sft import train

    workdir = flags.workdir or default_workdir(flags.config, config)
    with running_jax():
        train(config, workdir)
    print("To use the model, or to start RL from it with --config.model.path=DIR, export it:")
    print(f"  {command_line('export')} --workdir={shlex.quote(workdir)} --out=DIR")
