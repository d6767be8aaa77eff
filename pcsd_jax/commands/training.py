"""The commands that train a model and use it. Each is a thin call of the library."""

import argparse
import importlib
import shlex

import pcsd_jax
from pcsd_jax.commands.flags import add_config_flags, config_from, positive, update_or_best
from pcsd_jax.errors import UserError, command_line
from pcsd_jax.hardware.signals import on_stop_signals


def train_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    parser.add_argument("--workdir", metavar="DIR", help="a folder or gs:// path (default: one under runs/)")


def train(flags: argparse.Namespace) -> None:
    """Trains an agent. Running the same command again resumes it."""
    from pcsd_jax.runs.identity import default_workdir

    config = config_from(flags)
    pcsd_jax.train(config, flags.workdir or default_workdir(flags.config, config))


def sft(flags: argparse.Namespace) -> None:
    """Trains a model to imitate demonstrations. Running the same command again resumes it.

    Give them as --config.sft.data=PATH: chats in JSON Lines, or a run whose saved episodes are imitated.
    """
    from pcsd_jax.runs.identity import default_workdir

    config = config_from(flags)
    workdir = flags.workdir or default_workdir(flags.config, config)
    importlib.import_module("pcsd_jax.training.sft").train(config, workdir)
    print(f"To start RL from this model, give --config.start_from={shlex.quote(workdir)}. To use it, export it:")
    print(f"  {command_line('export')} --workdir={shlex.quote(workdir)} --out=DIR")


def evaluate_flags(parser: argparse.ArgumentParser) -> None:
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


def evaluate(flags: argparse.Namespace) -> None:
    """Plays every task of the validation splits, prints the results with 95% intervals, and saves the episodes.

    --workdir=RUN                                   a run's last checkpoint
    --config=alfworld --config.model.path=MODEL     any Hugging Face model
    """
    config, skills = config_from(flags), () if flags.skills is None else flags.skills
    options = {name: getattr(flags, name) for name in ("update", "repeats", "top_k", "top_p")}
    pcsd_jax.evaluate(flags.workdir, flags.split, config=config, skills=skills, **options)


def export_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, metavar="RUN", help="the run, which may still be training")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--update", type=update_or_best, help="a checkpoint's number, or best (default: the last)")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="(default: float32)")
    parser.add_argument("--base", default="", metavar="MODEL", help="the run's model.path, if that has moved")


@on_stop_signals()
def export(flags: argparse.Namespace) -> None:
    """Writes a run's checkpoint as a Hugging Face folder, with LoRA merged, the tokenizer and the chat template."""
    import jax

    jax.config.update("jax_platforms", "cpu")  # The run may still hold the accelerator.
    update = pcsd_jax.export(flags.workdir, flags.out, flags.update, flags.dtype, flags.base)
    print(f"The model after update {update} is in {flags.out}")


def play_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, required=False)
    parser.add_argument("--workdir", metavar="RUN", help="use this run's config, in place of --config")
    parser.add_argument("--split", default="train")
    parser.add_argument("--task", default="0", help="its number in the split, or a part of its id")


def play(flags: argparse.Namespace) -> None:
    """Lets you play a task. Type an action, /student or /teacher to see that model's prompt, or /quit."""
    if flags.config and flags.workdir:
        raise UserError("Give either --config or --workdir.")
    config = config_from(flags)

    from pcsd_jax.analysis.play import play_by_hand
    from pcsd_jax.runs.folder import Workdir
    from pcsd_jax.runs.identity import located
    from pcsd_jax.training.environments import Environments

    workdir = Workdir(flags.workdir) if flags.workdir else None
    environments = Environments(located(workdir, config) if workdir else config, workdir)
    tasks = environments.tasks(flags.split)
    matches = tasks[int(flags.task) :] if flags.task.isdecimal() else [x for x in tasks if flags.task in x.id]
    if not matches:
        raise UserError(f"{flags.split} has no task {flags.task!r}. Give a number below {len(tasks)}.")
    print(f"{play.__doc__}\n")
    play_by_hand(environments, matches[0], workdir)


def prepare_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", choices=("alfworld", "webshop", "search_qa"))
    parser.add_argument("--data_dir", default="", metavar="DIR", help="where it goes (default: under ~/.cache)")


@on_stop_signals()
def prepare(flags: argparse.Namespace) -> None:
    """Downloads a benchmark's data."""
    # Only the chosen benchmark is imported, because another's libraries may be slow to load or not installed.
    folder = importlib.import_module(f"pcsd_jax.envs.{flags.benchmark}").prepare(flags.data_dir)
    print(f"The {flags.benchmark} data is ready in {folder}")
