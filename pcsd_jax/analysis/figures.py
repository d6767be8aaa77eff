"""Figures, each as PNG and as PDF. A setting has the same colour in all the figures of a report."""

import collections
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from pcsd_jax.analysis.tables import SPREADS, Estimate
from pcsd_jax.files import printable
from pcsd_jax.runs.folder import Workdir

STYLE: Any = {
    "text.parse_math": False,  # A name may hold a $.
    "pdf.fonttype": 42,  # Journals refuse Type 3 fonts, which are the default.
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.alpha": 0.3,
}
CAPTIONS = {"interval": "95% t intervals over three or more seeds", "sd": "standard deviations over seeds"}
# What curves can be drawn against → its key in a row of metrics, and its label.
X_AXES = {"updates": ("update", "update"), "tokens": ("tokens", "tokens sampled"), "hours": ("hours", "hours")}
BARS_WIDTH = 0.84  # of all settings' bars for one task type
MOST_SEED_LINES = 5  # With more seeds than this, their thin lines would hide the means.


class Panel(NamedTuple):
    """One split's results."""

    title: str
    measure: str  # "success" or "score"
    types: Sequence[str]  # The last is the overall result.
    bars: Mapping[str, Sequence[tuple[Estimate, list[float]]]]  # by setting, each type's mean and its seeds' values


Log = Sequence[Mapping[str, float]]  # The rows of one run's metrics.


@matplotlib.rc_context(STYLE)
def save(pictures: Mapping[str, Figure | None], out: Workdir) -> str:
    """Writes each picture in both formats, and returns the Markdown that shows them."""
    drawn = {name: figure for name, figure in pictures.items() if figure}
    for name, figure in drawn.items():
        for kind, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
            content = io.BytesIO()
            figure.savefig(content, format=kind, dpi=110, bbox_inches="tight", metadata=metadata)
            out.write(f"{name}.{kind}", content.getvalue())
    return "".join(f"\n![{name}]({name}.png)\n" for name in drawn)


@matplotlib.rc_context(STYLE)
def curves(
    logs: Mapping[str, Sequence[Log]], titles: Mapping[str, str], spread: str = "interval", x_axis: str = "updates"
) -> Figure | None:
    """A panel for each metric in `titles`. `logs` holds each setting's seeds."""
    x_key, x_label = X_AXES[x_axis]
    lines = {(metric, name): _points(seeds, x_key, metric) for metric in titles for name, seeds in logs.items()}
    colours = {name: x for name, x in _colours(logs).items() if any(lines[metric, name] for metric in titles)}
    if not colours:
        return None
    figure, panels = _figure(len(titles), 2, (5, 3.6))
    for panel, (metric, title) in zip(panels, titles.items(), strict=True):
        for name, colour in colours.items():
            if lines[metric, name]:
                _curve(panel, np.array(lines[metric, name]), colour, spread)
        panel.set(title=printable(title), xlabel=x_label)
        if x_axis == "updates":
            panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        elif x_axis == "tokens":
            panel.xaxis.set_major_formatter(EngFormatter())
        if metric.endswith(("/success", "/gate_ratio")) and "/env/" not in metric:
            bottom, top = panel.get_ylim()
            panel.set_ylim(max(0, bottom), min(1.01, top))
            panel.yaxis.set_major_formatter(PercentFormatter(1))
    return _finish(figure, colours, f"Means, and any thin lines are single seeds. Bands are {CAPTIONS[spread]}.")


@matplotlib.rc_context(STYLE)
def bars(splits: Sequence[Panel], spread: str = "interval") -> Figure | None:
    if not (colours := _colours(name for split in splits for name in split.bars)):
        return None
    figure, panels = _figure(len(splits), 1, (10, 3))
    for panel, split in zip(panels, splits, strict=True):
        for index, (name, by_type) in enumerate(split.bars.items()):
            width = BARS_WIDTH / len(split.bars)
            for kind, ((mean, low, high), seeds) in enumerate(by_type):
                place = kind - BARS_WIDTH / 2 + (index + 0.5) * width
                panel.bar(place, mean, width, color=colours[name])
                if len(seeds) > 1:
                    panel.plot([place] * len(seeds), seeds, "ko", markerfacecolor="white", markersize=2.5, mew=0.5)
                if low is not None and _shows_spread(spread, len(seeds)):
                    panel.vlines(place, low, high, color="black", linewidth=0.7)
        panel.set_xticks(range(len(split.types)), map(printable, split.types))
        panel.grid(False, axis="x")
        panel.set_ylabel(split.measure)
        _label(panel, split)
    note = f"A point for each seed. Lines are {CAPTIONS[spread]}, or for one seed the 95% interval over tasks."
    return _finish(figure, colours, note)


@matplotlib.rc_context(STYLE)
def radar(splits: Sequence[Panel]) -> Figure | None:
    """The means by task type. A split with fewer than three types has no polygon, and is left out."""
    splits = [split for split in splits if len(split.types[:-1]) >= 3]
    if not (colours := _colours(name for split in splits for name in split.bars)):
        return None
    figure, panels = _figure(len(splits), len(splits), (5, 4.6), projection="polar")
    for panel, split in zip(panels, splits, strict=True):
        angles = np.linspace(0, 2 * np.pi, len(split.types))
        for name, by_type in split.bars.items():
            panel.plot(angles, [estimate.mean for estimate, _ in (*by_type[:-1], by_type[0])], color=colours[name])
        panel.set_xticks(angles[:-1], map(printable, split.types[:-1]))
        panel.set(theta_offset=np.pi / 2, theta_direction=-1)
        panel.tick_params(axis="x", pad=8)
        _label(panel, split)
    return _finish(figure, colours, f"Mean {' or '.join(dict.fromkeys(x.measure for x in splits))} by task type")


@matplotlib.rc_context(STYLE)
def spikes(correlations: Mapping[str, Mapping[str, Estimate]], note: str) -> Figure:
    """`correlations` is by weighting, then by the share of spiked tokens."""
    colours, (figure, (panel,)) = _colours(correlations), _figure(1, 1, (6, 3.6))
    for name, by_share in correlations.items():
        mean, low, high = np.array(list(by_share.values()), float).T
        panel.errorbar(list(by_share), mean, [mean - low, high - mean], fmt="o-", color=colours[name], capsize=3)
    panel.set(title="Weights before and after spikes", xlabel="tokens spiked", ylabel="Spearman correlation")
    return _finish(figure, colours, note)


@matplotlib.rc_context(STYLE)
def teacher_quality(changes: Mapping[str, Mapping[str, tuple[np.ndarray, np.ndarray]]]) -> Figure:
    """`changes` holds each turn's (ΔQ, ΔW), by what was done to the teacher, then by weighting."""
    figure, panels = _figure(len(changes), 2, (5, 3.8))
    for panel, (title, by_weighting) in zip(panels, changes.items(), strict=True):
        colours = _colours(by_weighting)
        for name, (quality, weight) in by_weighting.items():
            panel.scatter(quality, weight, s=7, color=colours[name], alpha=0.3, linewidths=0)
            if np.ptp(quality) > 0:
                ends = [quality.min(), quality.max()]
                panel.plot(ends, np.polyval(np.polyfit(quality, weight, 1), ends), color=colours[name])
        panel.set(title=title, xlabel="ΔQ: change in mean teacher log-prob", ylabel="ΔW: change in mean weight")
        panel.locator_params(nbins=6)
    return _finish(figure, colours, "A point for each turn, and least-squares lines through all runs' turns")


def _points(seeds: Sequence[Log], x_key: str, metric: str) -> list[list[tuple[float, float]]]:
    """Each seed's (x, value), only at the updates that every seed logged, so that a mean is of the same seeds."""
    points = collections.defaultdict(list)
    for rows in seeds:
        for row in rows:
            if metric in row:
                points[row["update"]].append((row[x_key], row[metric]))
    return [by_seed for _, by_seed in sorted(points.items()) if len(by_seed) == len(seeds)]


def _curve(panel: Any, points: np.ndarray, colour: Any, spread: str) -> None:
    """`points` is [updates, seeds, 2]. Seeds are averaged update by update, along both axes."""
    places, values = points[..., 0], points[..., 1]
    mean, low, high = np.array([SPREADS[spread](by_seed) for by_seed in values], float).T
    panel.plot(places.mean(axis=1), mean, color=colour, marker=".", markersize=4, zorder=3)
    if 1 < values.shape[1] <= MOST_SEED_LINES:
        panel.plot(places, values, color=colour, linewidth=0.5, alpha=0.35)
    if _shows_spread(spread, values.shape[1]):
        panel.fill_between(places.mean(axis=1), low, high, color=colour, alpha=0.06, linewidth=0)


def _label(panel: Any, split: Panel) -> None:
    panel.set_title(printable(split.title))
    if split.measure == "success":
        panel.set_ylim(0, 1.02)
        panel.yaxis.set_major_formatter(PercentFormatter(1))


def _shows_spread(spread: str, seeds: int) -> bool:
    """The t interval of two seeds is so wide that it would fill the panel."""
    return not (spread == "interval" and seeds == 2)


def _colours(names: Iterable[str]) -> dict[str, Any]:
    strong_then_pale = [*range(0, 20, 2), *range(1, 20, 2)]  # In tab20, each strong colour is followed by a pale one.
    palette = matplotlib.colormaps["tab20"]
    return {name: palette(strong_then_pale[index % 20]) for index, name in enumerate(dict.fromkeys(names))}


def _figure(panels: int, per_row: int, size: tuple[float, float], **options: Any) -> tuple[Figure, list[Any]]:
    """`size` is that of one panel, in inches."""
    rows, columns = math.ceil(panels / per_row), min(panels, per_row)
    figure = Figure((columns * size[0], rows * size[1]), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1, **options) for index in range(panels)]


def _finish(figure: Figure, colours: Mapping[str, Any], note: str) -> Figure:
    """The legend hangs below the panels, so that long names enlarge the picture instead of squeezing them."""
    columns_that_fit = 120 // (6 + max(map(len, colours)))  # A line holds about 120 letters, and a swatch takes 6.
    figure.legend(
        [Patch(color=colour) for colour in colours.values()],
        list(map(printable, colours)),
        title=note,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        ncols=max(1, min(5, columns_that_fit)),
        frameon=False,
    )
    return figure
