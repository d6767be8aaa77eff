"""Tables and figures that compare settings. Where a split has no success, its score takes that place."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pcsd_jax.analysis import figures
from pcsd_jax.analysis.results import AREAS, Column, Comparison, Setting, compare, metric_name
from pcsd_jax.analysis.tables import SPREADS, Estimate, Table, cell, csv_text, latex_text, markdown_text, mean_interval
from pcsd_jax.errors import UserError
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import Choice
from pcsd_jax.runs.scores import OVERALL, TYPE_MEAN, success_interval
from pcsd_jax.settings import suggestion

Line = tuple[Setting, Setting | None]  # A row of a table gives the first setting, minus the second if there is one.
GATES = {"distill/gap_mean": "Mean gap, teacher minus student", "distill/gate_ratio": "Share of weights > 0.5"}


def write_report(
    paths: Sequence[str],
    out: Workdir,
    update: Choice = None,
    against: Sequence[str] = (),
    spread: str = "interval",
    each_seed: bool = False,
    metrics: Sequence[str] = (),
    x_axis: str = "updates",
) -> str:
    """Writes report.md, .tex and .csv and the figures, and returns the Markdown. The options are the command's."""
    report = Report(compare(paths, update), update, against, spread, each_seed)
    tables, pictures = report.tables(), report.pictures(metrics, x_axis)
    text = "\n".join([*(x.markdown() for x in tables), *(f"Note: {markdown_text(x)}\n" for x in report.notes)])
    latex = "\n".join([*(x.latex() for x in tables), *(f"Note: {latex_text(x)}\n" for x in report.notes)])
    out.write("report.tex", latex.encode())
    out.write("report.csv", csv_text(list(report.csv_lines())).encode())
    out.write("report.md", (text + figures.save(pictures, out)).encode())
    return text


def values(column: Column, setting: Setting, minus: Setting | None = None) -> dict[int, np.ndarray]:
    """The column's outcomes by seed. With `minus`, they are differences task by task, for the seeds that both have."""
    own = {seed: outcomes[column] for seed, outcomes in setting.outcomes.items() if column in outcomes}
    if minus:
        other = values(column, minus)
        own = {seed: own[seed] - other[seed] for seed in own if seed in other}
    return {seed: outcomes for seed, outcomes in own.items() if np.ma.count(outcomes)}


def seed_means(column: Column, setting: Setting, minus: Setting | None = None) -> dict[int, float]:
    return {seed: float(outcomes.mean()) for seed, outcomes in values(column, setting, minus).items()}


def estimate(column: Column, setting: Setting, minus: Setting | None = None, spread: str = "interval") -> Estimate:
    """The mean and its spread over the seeds. One seed gets an interval over its tasks instead."""
    seeds = list(values(column, setting, minus).values())
    if len(seeds) != 1 or (first := seeds[0]).ndim == 0:
        return SPREADS[spread]([outcomes.mean() for outcomes in seeds])
    if column.measure == "success" and not minus:
        return Estimate(float(first.mean()), *success_interval(first))
    return mean_interval(np.ma.compressed(first.mean(axis=1)))


def shared_seeds(setting: Setting, minus: Setting | None) -> list[int]:
    return [seed for seed in setting.outcomes if not minus or seed in minus.outcomes]


class Report:
    def __init__(
        self,
        comparison: Comparison,
        update: Choice,
        against: Sequence[str],
        spread: str = "interval",
        each_seed: bool = False,
    ) -> None:
        self.spread, self.each_seed = spread, each_seed
        self.comparison, self.settings, self.notes = comparison, comparison.settings, list(comparison.notes)
        checkpoints: dict[Choice, str] = {None: "each run's last checkpoint", "best": "each run's best checkpoint"}
        self.checkpoint = checkpoints.get(update, "the checkpoint asked for")
        if update == "best":
            self.notes.append("Each checkpoint was chosen by its validation, so results on that split are too high.")

        self._runs = [outcomes for setting in self.settings for outcomes in setting.outcomes.values()]
        found = list(dict.fromkeys(column for run in self._runs for column in run))
        self.areas = [column for column in found if column.measure in AREAS.values()]
        self.splits = list(dict.fromkeys(column.split for column in found if column not in self.areas))
        self.columns = [column for split in self.splits for column in self._columns_of(split, found)]
        self.overall_columns = [column for column in self.columns if column.type == OVERALL] + self.areas
        # Scores from 0 to 1 are given out of 100 beside a success, as WebShop's papers give them.
        self._scores_are_shares = all(
            Column(x.split, OVERALL, "success") in self.columns and np.all(np.ma.compressed(abs(run[x] - 0.5)) <= 0.5)
            for run in self._runs
            for x in self.overall_columns
            if x in run and x.measure.startswith("score")
        )

        self.planned: list[Line] = [
            (setting, other)
            for setting in self.settings
            for name in setting.sweep.get("compared_with", ())
            for other in self.settings
            if other.sweep.get("name") == name and shared_seeds(setting, other)
        ]
        self.differences: dict[Setting, list[Line]] = {}  # by the baseline that they subtract
        for baseline in self._baselines(against):
            others = [setting for setting in self.settings if setting is not baseline]
            if paired := [x for x in others if any(values(column, x, baseline) for column in self.overall_columns)]:
                self.differences[baseline] = [(setting, baseline) for setting in paired]
            if unpaired := ", ".join(setting.name for setting in others if not shared_seeds(setting, baseline)):
                self.notes.append(f"These share no seed with {baseline.name}, so no difference is given: {unpaired}.")

    def tables(self) -> list[Table]:
        tables = [self.split_table(split) for split in self.splits]
        if self.areas:
            caption = (
                "A curve area is the area under the validation curve, from update 0 to that checkpoint, divided by "
                "the number of updates."
            )
            tables.append(self._table("Overall results and curve area", caption, [(x, None) for x in self.settings]))
        pairing = "Differences are paired by the seeds that both have. Nothing is corrected for their number."
        if self.planned:
            tables.append(self._table("Planned comparisons", pairing, self.planned, names_both=True))
        for baseline, lines in self.differences.items():
            caption = f"Each setting minus {baseline.name} (update {baseline.update}). {pairing}"
            tables.append(self._table(f"Differences from {baseline.name}", caption, lines))
        return tables

    def split_table(self, split: str) -> Table:
        """One split's results by task type."""
        shared, columns = self.comparison.fields, [column for column in self.columns if column.split == split]
        title = f"{split}, from {shared['model.path']}" if "model.path" in shared else split
        caption = f"The table gives the {columns[0].measure} by task type."
        if "eval.temperature" in shared:
            caption += f" Replies are sampled at temperature {shared['eval.temperature']}."
        labels = {x: x.type if x.measure == columns[0].measure else "Score" for x in columns}
        lines: list[Line] = [(x, None) for x in self.settings if any(values(column, x) for column in columns)]
        return self._table(title, caption, lines, labels)

    def csv_lines(self) -> Iterator[dict[str, Any]]:
        """One unscaled mean on each line, with its 95% interval, its standard deviation and its seeds' values."""
        lines: list[Line] = [(setting, None) for setting in self.settings]
        lines += [line for differences in self.differences.values() for line in differences] + self.planned
        for column in self.columns + self.areas:
            for setting, minus in dict.fromkeys(lines):
                if not (means := seed_means(column, setting, minus)):
                    continue
                value = estimate(column, setting, minus)
                yield {
                    "setting": setting.name,
                    "minus": minus.name if minus else "",
                    "update": setting.update,
                    "seeds": len(means),
                    **column._asdict(),
                    "episodes": self._episodes(column),
                    **value._asdict(),
                    "interval_over": "seeds" if len(means) > 1 else "" if value.low is None else "tasks",
                    "sd": float(np.std(list(means.values()), ddof=1)) if len(means) > 1 else None,
                    "by_seed": " ".join(f"{seed}:{mean:.6g}" for seed, mean in means.items()),
                }

    def pictures(self, metrics: Sequence[str] = (), x_axis: str = "updates") -> dict[str, Figure | None]:
        """`metrics` are the names of any further ones to draw."""
        logs = {setting.name: list(setting.metrics.values()) for setting in self.settings}
        logged = sorted({name for seeds in logs.values() for rows in seeds for row in rows for name in row})
        for metric in metrics:
            if metric not in logged:
                raise UserError(f"No run logged {metric!r}.{suggestion(metric, logged)} metrics.jsonl has the names.")

        has_both = any(x.measure == "score" and x._replace(measure="success") in self.columns for x in self.columns)
        outcomes = {
            metric_name(stage, name, measure): f"{label} {measure}" + f": {name}" * bool(name)
            for name, main_measure in self.comparison.curves.items()
            for measure in (main_measure, *["score"] * has_both)
            for stage, label in (("train", "Training"), ("val", "Validation"))
            if metric_name(stage, name, measure) in logged
        }
        panels = list(map(self._panel, self.splits))
        return {
            "curves": figures.curves(logs, outcomes, self.spread, x_axis),
            "distillation": figures.curves(logs, GATES, self.spread, x_axis),
            "metrics": figures.curves(logs, {name: name for name in metrics}, self.spread, x_axis),
            "bars": figures.bars(panels, self.spread),
            "radar": figures.radar(panels),
        }

    def _columns_of(self, split: str, found: Sequence[Column]) -> list[Column]:
        """Success by type, and the overall score if it says more. If a run has no success, the score by type."""
        success, score = (Column(split, OVERALL, measure) for measure in ("success", "score"))
        runs = [run for run in self._runs if score in run]
        if not all(success in run for run in runs):
            return [column for column in found if (column.split, column.measure) == (split, "score")]
        columns = [column for column in found if (column.split, column.measure) == (split, "success")]
        are_equal = all(np.allclose(np.ma.filled(run[score], np.nan), run[success]) for run in runs)
        return columns if are_equal else [*columns, score]

    def _baselines(self, against: Sequence[str]) -> list[Setting]:
        """The rows that are asked for, or else the sweep's. If nothing else would be compared, it is the first row."""
        by_name = {setting.name: setting for setting in self.settings}
        for name in against:
            if name not in by_name:
                raise UserError(f"There is no row {name!r}.{suggestion(name, by_name)} Choose from {list(by_name)}.")
        baselines = [by_name[name] for name in against] or [x for x in self.settings if x.sweep.get("is_baseline")]
        return baselines if baselines or self.planned else self.settings[:1]

    def _table(
        self,
        title: str,
        caption: str,
        lines: Sequence[Line],
        labels: dict[Column, str] | None = None,
        names_both: bool = False,
    ) -> Table:
        """A row for each line, and on request for each of its seeds. `labels` are the columns, by default overall."""
        kinds = {"success": "", "score": " score", "area": " curve area", "score area": " score curve area"}
        labels = labels or {
            x: (x.split.removesuffix(" in training") if x in self.areas else x.split) + kinds[x.measure]
            for x in self.overall_columns
        }
        header = [f"{label} ({count})" if (count := self._episodes(x)) else label for x, label in labels.items()]
        rows = []
        for setting, minus in lines:
            name = f"{setting.name} minus {minus.name}" if minus and names_both else setting.name
            seeds = shared_seeds(setting, minus)
            rows.append([name, str(setting.update), str(len(seeds)), *(self._cell(x, setting, minus) for x in labels)])
            for seed in seeds if self.each_seed and len(seeds) > 1 else ():
                rows.append([f"{name}, seed {seed}", "", "", *(self._cell(x, setting, minus, seed) for x in labels)])

        parts, measures = [f"Results are those of {self.checkpoint}.", caption], {column.measure for column in labels}
        if measures & {"success", "area"}:
            parts.append("Success is in percent.")
        if measures & {"score", "score area"}:
            parts.append("Scores are out of 100." if self._scores_are_shares else "Scores are on their own scale.")
        parts.append("Headings give the episodes of one run.")
        parts += self._explain_spread({len(shared_seeds(*line)) for line in lines})
        return Table(title, " ".join(parts), ["Setting", "Update", "Seeds", *header], rows)

    def _explain_spread(self, seed_counts: set[int]) -> Iterator[str]:
        if seed_counts - {1} and self.spread == "sd":
            yield "± is the standard deviation over seeds."
        elif seed_counts - {1}:
            yield "± is the 95% t interval of the mean over seeds."
            if 2 in seed_counts:
                yield "With two seeds it is 9 standard deviations: see --spread=sd and --each-seed."
        if 1 in seed_counts and self.comparison.played:
            yield "With one seed, the 95% interval is over the tasks: it leaves out how training varies by seed."

    def _cell(self, column: Column, setting: Setting, minus: Setting | None, seed: int | None = None) -> str:
        """The mean over all seeds, or the value of one. A score on its own scale gets at least three digits."""
        by_seed = seed_means(column, setting, minus)
        if not by_seed or seed not in (None, *by_seed):
            return ""
        scale, digits = 100, 1
        if column.measure.startswith("score") and not self._scores_are_shares:
            means = [mean for x in self.settings for mean in seed_means(column._replace(type=OVERALL), x).values()]
            scale, digits = 1, max(1, 2 - math.floor(math.log10(max(map(abs, means)) or 1)))
        value = estimate(column, setting, minus, self.spread) if seed is None else Estimate(by_seed[seed])
        return cell(value, scale, f"{'+' if minus else ''}z.{digits}f", len(by_seed))

    def _episodes(self, column: Column) -> int | None:
        """The episodes of one run behind a column, if that is known."""
        if column in self.areas or column.type == TYPE_MEAN:
            return None
        if column.split not in self.comparison.played:
            return self.comparison.fields.get("eval.episodes") if len(self.comparison.curves) == 1 else None
        return next(run[column].size for run in self._runs if column in run)

    def _panel(self, split: str) -> figures.Panel:
        own = [column for column in self.columns if column.split == split and column.type != TYPE_MEAN]
        columns = [column for column in own if column.measure == own[0].measure]
        bars = {
            setting.name: [
                (estimate(x, setting, None, self.spread), list(seed_means(x, setting).values())) for x in columns
            ]
            for setting in self.settings
            if values(columns[-1], setting)
        }
        return figures.Panel(f"{split}, at {self.checkpoint}", own[0].measure, [x.type for x in columns], bars)
