"""Writes a page that shows saved episodes side by side, each token coloured by its weight or gap."""

import argparse

from pcsd_jax.errors import UserError

SUFFIX = ".jsonl.gz"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=f"a run's folder, or a {SUFFIX} file such as evaluate saves")
    parser.add_argument("--update", type=int, help="whose episodes (default: the last that were saved)")
    parser.add_argument("--out", metavar="FILE", help="the page (default: RUN/episodes.html, or beside the file)")


def run(flags: argparse.Namespace) -> None:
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
