"""The commands that compare runs and look into them."""

import argparse
import dataclasses
import json
from pathlib import Path

from pcsd_jax.commands.flags import add_config_flags, config_from, positive, update_or_best
from pcsd_jax.errors import UserError

SUFFIX = ".jsonl.gz"


def probe_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    parser.add_argument(
        "--tasks",
        type=positive,
        metavar="N",
        help="tasks to play a group of episodes on (default: an update's, and at least 16 tasks and 128 episodes)",
    )
    parser.add_argument("--json", action="store_true", help="end with the figures as one line of JSON")


def probe(flags: argparse.Namespace) -> None:
    """Says whether a config's teacher is worth a run. It trains nothing, and writes no run folder.

    It plays training tasks as the student, as the teacher, and as the teacher with another task's context. It then
    shows the teacher's gap on the student's episodes, and the gradient of each term of the loss.
    """
    config = config_from(flags)

    from pcsd_jax.analysis.probe import probe
    from pcsd_jax.analysis.probe_findings import format_summary, summarise
    from pcsd_jax.analysis.tables import as_json
    from pcsd_jax.hardware.devices import running_jax

    with running_jax():
        summary = summarise(probe(config, flags.tasks))
    print(f"\n{format_summary(summary)}")
    if flags.json:
        print(json.dumps(as_json(summary)))


def sweep_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sweep", required=True, metavar="FILE", help="a sweep file, or a bundled one such as study")
    add_config_flags(parser, required=False)
    parser.add_argument("--workdir", metavar="DIR", help="the folder of all its runs (default: runs/SWEEP)")
    parser.add_argument("--seeds", type=positive, metavar="N", help="how many seeds (default: the sweep's number)")
    parser.add_argument("--only", action="append", default=[], metavar="NAME", help="a setting; may be repeated")
    parser.add_argument(
        "--only-seed", type=int, action="append", default=[], metavar="N", help="this process's share; may be repeated"
    )
    parser.add_argument("--dry-run", action="store_true", help="check the settings, list the runs and write nothing")


def sweep(flags: argparse.Namespace) -> None:
    """Trains settings × seeds, evaluates each run in full, and writes the report.

    Running the same command again skips finished runs and resumes broken ones. Several at once share the work.
    """
    from pcsd_jax.analysis.sweeps import is_bundled_sweep, load_sweep, plan
    from pcsd_jax.settings import parse_overrides

    sweep = load_sweep(flags.sweep)
    configs = [flags.config] if flags.config else sweep.configs
    sweep = dataclasses.replace(sweep, configs=configs, seeds=flags.seeds or sweep.seeds)
    folder = flags.workdir or f"runs/{Path(flags.sweep).stem}"
    by_config = plan(sweep, folder, parse_overrides(flags.overrides), flags.only, is_bundled_sweep(flags.sweep))
    if unknown := set(flags.only_seed) - set(sweep.seed_range):
        raise UserError(f"The sweep has seeds {sweep.seed_range[0]} to {sweep.seed_range[-1]}, not {min(unknown)}.")

    from pcsd_jax.analysis import sweep_runner
    from pcsd_jax.hardware.devices import running_jax

    if flags.dry_run:
        for runs in by_config:
            sweep_runner.check(runs, in_full=False)
            for run in runs:
                if run.config.seed in (flags.only_seed or sweep.seed_range):
                    print(sweep_runner.describe(run))
        return
    with running_jax():
        failures = sweep_runner.run_all(by_config, flags.only_seed)
    if failures:
        raise UserError("These runs failed. The others are kept, and can be reported:\n  " + "\n  ".join(failures))


def report_flags(parser: argparse.ArgumentParser) -> None:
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


def report(flags: argparse.Namespace) -> None:
    """Compares runs: tables in Markdown, CSV and LaTeX, with 95% intervals and paired differences, and figures."""
    from pcsd_jax.analysis.report import write_report
    from pcsd_jax.analysis.stored_runs import output_folder

    out = output_folder(flags.runs, flags.out)
    options = flags.update, flags.against, flags.spread, flags.each_seed, flags.metric, flags.x_axis
    print(write_report(flags.runs, out, *options))
    print(f"The tables and figures are in {out.path}")


def view_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=f"a run's folder, or a {SUFFIX} file such as evaluate saves")
    parser.add_argument("--update", type=int, help="whose episodes (default: the last that were saved)")
    parser.add_argument("--out", metavar="FILE", help="the page (default: RUN/episodes.html, or beside the file)")


def view(flags: argparse.Namespace) -> None:
    """Writes a page that shows saved episodes side by side, each token coloured by its weight or gap."""
    import jax

    from pcsd_jax.analysis.viewer import episode_page, records_page
    from pcsd_jax.runs.episode_log import read_episode_file
    from pcsd_jax.runs.folder import Workdir

    jax.config.update("jax_platforms", "cpu")  # The run may still hold the accelerator.
    path = Workdir(flags.run).path
    if path.name.endswith(SUFFIX):
        if flags.update is not None:
            raise UserError("--update chooses among a run's episodes. Give the run's folder, or drop the flag.")
        name, workdir = path.name.removesuffix(SUFFIX), Workdir(path.parent.parent)
        page = records_page(read_episode_file(path), name, workdir.config() if workdir.is_started else None)
        file = path.with_name(f"{name}.html")
    else:
        page, file = episode_page(flags.run, flags.update), path / "episodes.html"
    if flags.out:
        file = Workdir(flags.out).path
    Workdir(file.parent).write(file.name, page.encode())
    print(f"Open {file} in a browser.")


def analyze_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run, or several seeds of one setting")
    parser.add_argument("--out", metavar="DIR", help="default: report/ in the one RUN, or beside the first of many")
    parser.add_argument("--update", type=positive, help="whose episodes (default: all that were saved)")
    parser.set_defaults(overrides=[])  # --config.a.b=VALUE, for a model or data that has moved


def analyze(flags: argparse.Namespace) -> None:
    """Tests how the token weights answer to spikes in the gaps and to a worse teacher, on saved episodes."""
    from pcsd_jax.analysis.stored_runs import find_runs, output_folder
    from pcsd_jax.settings import parse_overrides

    overrides, runs, out = parse_overrides(flags.overrides), find_runs(flags.runs), output_folder(flags.runs, flags.out)

    from pcsd_jax.analysis.robustness import write_analyses
    from pcsd_jax.hardware.devices import running_jax

    with running_jax():
        print(write_analyses(runs, out, flags.update, overrides))
    print(f"The numbers and figures are in {out.path}")
