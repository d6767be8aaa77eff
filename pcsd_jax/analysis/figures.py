"""Figures, as PNG bytes. A setting has the same colour in all of a report's."""

import collections
import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pcsd_jax.analysis.intervals import Estimate, mean_interval
from pcsd_jax.analysis.tables import one_line

STYLE: Any = {
    "text.parse_math": False,  # a name may hold a $
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.alpha": 0.3,
}
BySplit = Mapping[str, Mapping[str, Mapping[str, Estimate]]]  # title → setting → task type → success


def curves(logs: Mapping[str, Sequence[Sequence[Mapping[str, float]]]], titles: Mapping[str, str]) -> bytes | None:
    """A panel for each metric in `titles`. `logs` holds each setting's metrics, seed by seed."""
    lines = {(metric, name): _over_seeds(seeds, metric) for metric in titles for name, seeds in logs.items()}
    if not any(lines.values()):
        return None
    colours = _colours(list(logs))
    with _figure(1, len(titles), (5, 3.6)) as (figure, panels):
        for panel, (metric, title) in zip(panels, titles.items(), strict=True):
            for name, colour in colours.items():
                if line := lines[metric, name]:
                    mean, low, high = np.array(list(line.values()), float).T
                    panel.plot(list(line), mean, color=colour, marker=".", markersize=4)
                    panel.fill_between(list(line), low, high, color=colour, alpha=0.06, linewidth=0)
            panel.set(title=title, xlabel="update")
            panel.xaxis.set_major_locator(MaxNLocator(integer=True))
            if metric != "distill/gap_mean":
                panel.set_ylim(max(0, panel.get_ylim()[0]), min(1.01, panel.get_ylim()[1]))
                panel.yaxis.set_major_formatter(PercentFormatter(1))
        drawn = {name: x for name, x in colours.items() if any(lines[metric, name] for metric in titles)}
        return _finish(figure, drawn, "Means over seeds, with 95% t intervals where there are several")


def bars(by_split: BySplit) -> bytes:
    colours = _colours(list(next(iter(by_split.values()))))
    with _figure(len(by_split), 1, (10, 3)) as (figure, panels):
        for panel, (title, settings) in zip(panels, by_split.items(), strict=True):
            _grouped_bars(panel, settings, colours)
            panel.set(title=one_line(title), ylabel="success", ylim=(0, 1.02))
            panel.yaxis.set_major_formatter(PercentFormatter(1))
        return _finish(figure, colours, "95% intervals over seeds, or over tasks for one seed")


def radar(by_split: BySplit) -> bytes | None:
    """The task types, without the last, overall column. Fewer than three make no polygon."""
    by_split = {title: x for title, x in by_split.items() if len(next(iter(x.values()))) > 3}
    if not by_split:
        return None
    colours = _colours(list(next(iter(by_split.values()))))
    with _figure(1, len(by_split), (5, 4.6), projection="polar") as (figure, panels):
        for panel, (title, settings) in zip(panels, by_split.items(), strict=True):
            for name, by_type in settings.items():
                types = list(by_type)[:-1]
                angles = np.linspace(0, 2 * np.pi, len(types) + 1)
                panel.plot(angles, [by_type[kind].mean for kind in [*types, types[0]]], color=colours[name])
            panel.set_xticks(angles[:-1], map(one_line, types))
            panel.set(title=one_line(title), ylim=(0, 1), theta_offset=np.pi / 2, theta_direction=-1)
            panel.tick_params(axis="x", pad=8)
            panel.yaxis.set_major_formatter(PercentFormatter(1))
        return _finish(figure, colours, "Mean success by task type")


def spikes(correlations: Mapping[str, Mapping[str, Estimate]], note: str) -> bytes:
    """`correlations` is by weighting, then by the share of spiked tokens."""
    colours = _colours(list(correlations))
    with _figure(1, 1, (6, 3.6)) as (figure, (panel,)):
        for name, by_share in correlations.items():
            mean, low, high = np.array(list(by_share.values()), float).T
            panel.errorbar(list(by_share), mean, [mean - low, high - mean], fmt="o-", color=colours[name], capsize=3)
        panel.set(title="Weights before and after spikes", xlabel="tokens spiked", ylabel="Spearman correlation")
        return _finish(figure, colours, note)


def teacher_quality(changes: Mapping[str, Mapping[str, tuple[np.ndarray, np.ndarray]]]) -> bytes:
    """`changes` holds each turn's (ΔQ, ΔW), by what was done to the teacher, then by weighting."""
    with _figure(1, len(changes), (5, 3.8)) as (figure, panels):
        for panel, (title, by_weighting) in zip(panels, changes.items(), strict=True):
            colours = _colours(list(by_weighting))
            for name, (quality, weight) in by_weighting.items():
                panel.scatter(quality, weight, s=7, color=colours[name], alpha=0.3, linewidths=0)
                if np.ptp(quality) > 0:
                    ends = [quality.min(), quality.max()]
                    panel.plot(ends, np.polyval(np.polyfit(quality, weight, 1), ends), color=colours[name])
            panel.set(title=title, xlabel="ΔQ: change in mean teacher log-prob", ylabel="ΔW: change in mean weight")
            panel.locator_params(nbins=6)
        return _finish(figure, colours, "A point for each turn, and least-squares lines through all runs' turns")


def _over_seeds(seeds: Sequence[Sequence[Mapping[str, float]]], metric: str) -> dict[float, Estimate]:
    """Only at updates that every seed logged, so that the line never changes its seeds."""
    values = collections.defaultdict(list)
    for row in (row for rows in seeds for row in rows if metric in row):
        values[row["update"]].append(row[metric])
    return {update: mean_interval(x) for update, x in sorted(values.items()) if len(x) == len(seeds)}


def _grouped_bars(panel: Any, groups: Mapping[str, Mapping[str, Estimate]], colours: Mapping[str, Any]) -> None:
    width = 0.84 / len(groups)
    for index, (name, values) in enumerate(groups.items()):
        mean, low, high = np.array(list(values.values()), float).T
        places = np.arange(len(values)) + (index + 0.5) * width - 0.42
        panel.bar(places, mean, width, color=colours[name])
        panel.vlines(places, low, high, color="black", linewidth=0.7)
    panel.set_xticks(range(len(values)), map(one_line, values))
    panel.grid(False, axis="x")


def _colours(names: Sequence[str]) -> dict[str, Any]:
    strong_then_pale = [*range(0, 20, 2), *range(1, 20, 2)]
    return {name: matplotlib.colormaps["tab20"](strong_then_pale[index % 20]) for index, name in enumerate(names)}


@contextlib.contextmanager
def _figure(rows: int, columns: int, panel: tuple[float, float], **options: Any) -> Iterator[tuple[Figure, Any]]:
    with matplotlib.rc_context(STYLE):
        figure = Figure((columns * panel[0], rows * panel[1]), layout="constrained")
        yield figure, figure.subplots(rows, columns, squeeze=False, subplot_kw=options).ravel()


def _finish(figure: Figure, colours: Mapping[str, Any], note: str) -> bytes:
    """The legend hangs below the panels, so that long names enlarge the picture instead of squeezing them."""
    figure.legend(
        [Patch(color=colour) for colour in colours.values()],
        list(map(one_line, colours)),
        title=note,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        ncols=max(1, min(5, 120 // (6 + max(map(len, colours))))),
        frameon=False,
    )
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110, bbox_inches="tight")
    return file.getvalue()
