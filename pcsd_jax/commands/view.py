"""Writes a page that shows a run's saved episodes side by side, each token coloured by its weight or gap."""

import argparse


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    parser.add_argument("--update", type=int, help="whose episodes (default: the last that were saved)")
    parser.add_argument("--out", metavar="FILE", help="the page (default: RUN/episodes.html)")


def run(flags: argparse.Namespace) -> None:
    import jax

    from pcsd_jax.analysis.viewer import episode_page
    from pcsd_jax.runs.workdir import Workdir

    jax.config.update("jax_platforms", "cpu")  # the run may still hold the accelerator
    page = episode_page(flags.run, flags.update)
    file = Workdir(flags.out).path if flags.out else Workdir(flags.run).path / "episodes.html"
    Workdir(file.parent).write(file.name, page.encode())
    print(f"Open {file} in a browser.")
