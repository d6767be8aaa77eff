"""Plays every task of the validation splits, prints success with 95% intervals, and saves the episodes.

--workdir=RUN                                   a run's last checkpoint
--config=alfworld --config.model.path=MODEL     any Hugging Face model
"""

import argparse
import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pcsd_jax.commands.flags import add_config_flags, config_from, positive, update_or_best
from pcsd_jax.errors import UserError, command_line

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from pcsd_jax.runs.folder import Workdir


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, required=False)
    parser.add_argument("--workdir", metavar="RUN", help="the run; results are saved in its evaluations/")
    parser.add_argument(
        "--update", type=update_or_best, help="which checkpoint: a number, or best (default: the last; 0: untrained)"
    )
    parser.add_argument("--split", action="append", default=[], help="may be repeated (default: all but train)")
    parser.add_argument("--repeats", type=positive, default=1, metavar="K", help="episodes of each task, for pass@k")
    parser.add_argument("--top-k", type=int, default=0, metavar="K", help="sample from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="and from the fewest with a share of P")
    parser.add_argument("--skills", action=argparse.BooleanOptionalAction, help="show the agent its skills")


def run(flags: argparse.Namespace) -> None:
    if not flags.workdir and not flags.config:
        raise UserError("Say what to evaluate: --workdir=RUN for a checkpoint, or --config=FILE for a model.")
    if flags.update and not flags.workdir:
        raise UserError("--update chooses one of a run's checkpoints. Give that run as --workdir=RUN.")
    config = config_from(flags)

    from pcsd_jax.hardware.devices import running_jax
    from pcsd_jax.runs.folder import Workdir
    from pcsd_jax.runs.metrics import best_checkpoint
    from pcsd_jax.training.agent import episode_log_file, evaluate, format_result, save_result

    skills = () if flags.skills is None else (flags.skills,)
    with running_jax():
        workdir = Workdir(flags.workdir) if flags.workdir else None
        update = best_checkpoint(workdir) if workdir and flags.update == "best" else flags.update
        results = evaluate(config, workdir, flags.split, flags.repeats, skills, update, flags.top_k, flags.top_p)
    folders = [_folder_for(result, config, workdir) for result in results]
    try:
        for folder, result in zip(folders, results, strict=True):
            save_result(folder, result)
    except UserError:  # The numbers are shown even if the folder cannot be written.
        print("\n\n".join(map(format_result, results)))
        raise
    for folder, result in zip(folders, results, strict=True):
        print(f"\n{format_result(result)}")
        if result["changes"]:
            print(f"Not saved as the run's result, since these differ from the run's: {', '.join(result['changes'])}.")
        print(f"Read the episodes: {command_line('view')} {shlex.quote(str(folder.path / episode_log_file(result)))}")


def _folder_for(result: Mapping[str, Any], config: "ConfigDict", workdir: "Workdir | None") -> "Workdir":
    """The run's folder for its own results. Any other goes into a folder that is named for its settings and data."""
    from pcsd_jax.runs.folder import Workdir
    from pcsd_jax.training.agent import digest

    if workdir and not result["changes"]:
        return workdir
    name = digest([config.to_dict(), result["fingerprints"], *result["truncation"].items()])[:6]
    return Workdir(workdir.path / "other-evaluations" / name if workdir else f"runs/evaluations/{name}")
