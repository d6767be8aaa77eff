"""How much does the quickstart raise held-out success, and how long does it take? Draws its learning curve.

python benchmarks/quickstart.py [--seeds=3] [--figure=docs/images/quickstart.png] [--keep_caches]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pcsd_jax import evaluate
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import read_metrics

ROOT = Path(__file__).resolve().parents[1]
REPEATS = 4  # of each of the 128 unseen games


def train(seed: int, folder: Path) -> float:
    """The seconds that the user's command takes, from start to exit."""
    command = [sys.executable, "launch/train.py", "--config=configs/quickstart.py", f"--config.seed={seed}"]
    start = time.perf_counter()
    subprocess.run([*command, f"--workdir={folder}"], cwd=ROOT, check=True)
    return time.perf_counter() - start


def measure(seed: int, folder: Path, seconds: float) -> dict[str, Any]:
    workdir = Workdir(str(folder))

    def success(update: int | None, skills: bool = False) -> float:
        (result,) = evaluate(folder, "valid_unseen", update=update, repeats=REPEATS, skills=skills)
        return result["summary"]["Overall"]["success"]

    curve = [(row["update"], row["val/success"]) for row in read_metrics(workdir) if "val/success" in row]
    run = {"seed": seed, "seconds": round(seconds, 1), "before": success(0), "after": success(None), "curve": curve}
    return run if seed else run | {"before_with_skills": success(0, skills=True)}


def draw(runs: list[dict[str, Any]], file: Path) -> None:
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes, curves = figure.subplots(), np.array([run["curve"] for run in runs])
    updates, successes = curves[0, :, 0], curves[:, :, 1]
    axes.plot(updates, successes.T, color="C0", alpha=0.35, linewidth=1)[0].set_label("one seed")
    axes.plot(updates, successes.mean(axis=0), "o-", color="C0", linewidth=2.5, label=f"mean of {len(runs)} seeds")
    axes.set(xlabel="update", ylabel="success on valid_seen", ylim=(0, 1), title="The quickstart, with PCSD")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(loc="lower right", frameon=False)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, choices=range(1, 11), default=3)
    parser.add_argument("--figure", type=Path, default=ROOT / "docs/images/quickstart.png")
    parser.add_argument("--keep_caches", action="store_true", help="otherwise the first seed starts with none")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not flags.keep_caches:
            os.environ["XDG_CACHE_HOME"] = scratch
            os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        folders = {seed: Path(scratch) / f"seed{seed}" for seed in range(flags.seeds)}
        seconds = {seed: train(seed, folder) for seed, folder in folders.items()}
        # Evaluating takes hold of an accelerator, so it comes after all the training.
        runs = [measure(seed, folder, seconds[seed]) for seed, folder in folders.items()]
    draw(runs, flags.figure)
    for run in runs:
        print("seed {seed}: {before:.1%} → {after:.1%} on unseen games, in {seconds:.0f} s".format(**run))
    gains = [run["after"] - run["before"] for run in runs]
    print(json.dumps({"mean_gain": np.mean(gains), "least_gain": min(gains), "runs": runs}))


if __name__ == "__main__":
    main()
