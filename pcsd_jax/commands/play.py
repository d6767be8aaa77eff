"""Lets you play a task. Type an action, /student or /teacher to see that model's prompt, or /quit."""

import argparse

from pcsd_jax.commands.flags import add_config_flags, config_from
from pcsd_jax.errors import UserError


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, required=False)
    parser.add_argument("--workdir", metavar="RUN", help="use this run's config, in place of --config")
    parser.add_argument("--split", default="train")
    parser.add_argument("--task", default="0", help="its number in the split, or a part of its id")


def run(flags: argparse.Namespace) -> None:
    if bool(flags.config) == bool(flags.workdir):
        raise UserError("Give either --config or --workdir.")
    config = config_from(flags)

    from pcsd_jax.analysis.play import play_by_hand
    from pcsd_jax.runs.folder import Workdir
    from pcsd_jax.training.experiment import Experiment

    workdir = Workdir(flags.workdir) if flags.workdir else None
    experiment = Experiment(workdir.with_stored_code(config) if workdir else config)
    tasks = experiment.tasks(flags.split)
    matches = tasks[int(flags.task) :] if flags.task.isdecimal() else [x for x in tasks if flags.task in x.id]
    if not matches:
        raise UserError(f"{flags.split} has no task {flags.task!r}. Give a number below {len(tasks)}.")
    print(f"{__doc__}\n")
    play_by_hand(experiment, matches[0], workdir)
