"""For which gaps do spikes disturb PCSD's weights less than SDAR's? Draws a map of synthetic gaps.

    python benchmarks/spike_grid.py [RESULT.json ...] [--figure=docs/images/study-spike-grid.png]

The gaps are Gaussian with mean 0, and follow an AR(1) process within each response. Each RESULT.json comes from
real_gaps.py, and puts a model's point on the map.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure

from pcsd_jax.analysis.gaps import DIFFERENCE, SHARES, Weigh, spike_correlations, weigher
from pcsd_jax.configs import base

ROOT = Path(__file__).resolve().parents[1]
DEVIATIONS = (0.1, 0.15, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3)
AUTOCORRELATIONS = (-0.2, 0, 0.2, 0.4, 0.6, 0.7, 0.8, 0.9)
RESPONSES, TOKENS = 64, 130  # The paper's responses are about this long.
DRAWS = 10


def synthetic_gaps(deviation: float, autocorrelation: float) -> np.ndarray:
    """[RESPONSES, TOKENS]. Every point of the map is made from the same noise."""
    gap = np.random.default_rng(0).normal(size=(RESPONSES, TOKENS))
    for token in range(1, TOKENS):
        gap[:, token] = autocorrelation * gap[:, token - 1] + np.sqrt(1 - autocorrelation**2) * gap[:, token]
    return (deviation * gap).astype(np.float32)


def pcsd_lead(deviation: float, autocorrelation: float, weigh: Weigh) -> np.ndarray:
    """PCSD's rank correlation minus SDAR's, [shares]."""
    gap = synthetic_gaps(deviation, autocorrelation)
    correlations = spike_correlations(gap, np.ones(gap.shape, bool), weigh, DRAWS)
    return (correlations["PCSD"] - correlations["SDAR"]).mean(axis=1)


def point_of(model: dict[str, Any]) -> tuple[float, float]:
    return model["gaps"]["standard deviation"], model["gaps"]["lag-1 autocorrelation"]


def draw(leads: np.ndarray, models: list[dict[str, Any]], file: Path) -> None:
    """`leads` is [shares, autocorrelations, deviations]."""
    figure = Figure(figsize=(11, 3.9), layout="constrained")
    panels = figure.subplots(1, len(SHARES), sharey=True)
    levels = [-0.6, -0.4, -0.2, -0.1, -0.05, -0.02, 0, 0.02, 0.05, 0.1]
    colours = {"cmap": "RdBu", "norm": TwoSlopeNorm(0, -0.5, 0.15), "extend": "both"}
    for panel, share, lead in zip(panels, SHARES, leads, strict=True):
        filled = panel.contourf(DEVIATIONS, AUTOCORRELATIONS, lead, levels, **colours)
        panel.contour(DEVIATIONS, AUTOCORRELATIONS, lead, [0], colors="black")
        for index, model in enumerate(models):
            marker = "os^Dv"[index % 5]
            panel.plot(*point_of(model), marker, color="white", markeredgecolor="black", label=model["model"])
        panel.set(title=f"Spikes on {share:.0%} of the tokens", xlabel="standard deviation of the gaps", xscale="log")
        panel.set_xticks([0.1, 0.3, 1, 3], ["0.1", "0.3", "1", "3"])
        panel.minorticks_off()
    panels[0].set_ylabel("lag-1 autocorrelation")
    if models:
        panels[0].legend(loc="lower right", fontsize=7)
    figure.colorbar(filled, ax=panels, ticks=levels, label=f"rank correlation, {DIFFERENCE}")
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", nargs="*", type=Path, metavar="RESULT.json")
    parser.add_argument("--figure", type=Path, default=ROOT / "docs/images/study-spike-grid.png")
    flags = parser.parse_args()
    try:
        models = [json.loads(file.read_text()) for file in flags.results]
    except (OSError, ValueError) as error:
        parser.error(f"{error}. Give files that real_gaps.py wrote.")
    weigh = weigher(base.get_config())

    leads = np.zeros((len(SHARES), len(AUTOCORRELATIONS), len(DEVIATIONS)))
    for row, autocorrelation in enumerate(AUTOCORRELATIONS):
        for column, deviation in enumerate(DEVIATIONS):
            leads[:, row, column] = pcsd_lead(deviation, autocorrelation, weigh)
    draw(leads, models, flags.figure)

    for share, lead in zip(SHARES, leads, strict=True):
        print(f"\n{DIFFERENCE} at {share:.0%}, by autocorrelation (down) and deviation (across)")
        print(" " * 5, *(f"{deviation:6}" for deviation in DEVIATIONS))
        for autocorrelation, values in zip(AUTOCORRELATIONS, lead, strict=True):
            print(f"{autocorrelation:5}", *(f"{value:+6.3f}" for value in values))
    for model in models:
        print(f"\n{model['model']}: {DIFFERENCE} at", *(f"{share:.0%}" for share in SHARES))
        print("  on its own gaps:", *(f"{value['mean']:+.3f}" for value in model["spikes"][DIFFERENCE].values()))
        print("  on synthetic gaps at its point:", *(f"{value:+.3f}" for value in pcsd_lead(*point_of(model), weigh)))


if __name__ == "__main__":
    main()
