"""Tables and figures that compare settings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pcsd_jax.analysis import figures
from pcsd_jax.analysis.intervals import SPREADS, Estimate, mean_interval, success_estimate
from pcsd_jax.analysis.results import AREA, IN_TRAINING, Column, Comparison, Setting, compare
from pcsd_jax.analysis.tables import Table, cell, csv_text, latex_text, markdown_text
from pcsd_jax.errors import UserError
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import Choice
from pcsd_jax.runs.scores import OVERALL
from pcsd_jax.settings import suggestion

BySeed = Mapping[int, np.ndarray]  # One column's outcomes, or their differences. Each is [tasks, repeats].
Pair = tuple[Setting, Setting]  # The report gives the first minus the second.
ROW_LABELS = ["Setting", "Update", "Seeds"]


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
    """Writes report.md, .tex and .csv and the figures. Returns the Markdown."""
    report = Report(compare(paths, update), update, against, spread, each_seed)
    tables, pictures = report.tables(), report.pictures(metrics, x_axis)
    notes = [*report.notes, *report.missing_curves(metrics)]
    markdown = [table.markdown() for table in tables] + [f"Note: {markdown_text(note)}\n" for note in notes]
    latex = [table.latex() for table in tables] + [f"Note: {latex_text(note)}\n" for note in notes]
    text = "\n".join(markdown)
    out.write("report.tex", "\n".join(latex).encode())
    out.write("report.csv", csv_text(report.csv_rows()).encode())
    links = figures.save({name: picture for name, picture in pictures.items() if picture}, out)
    out.write("report.md", (text + links).encode())
    return text


def shared_seeds(setting: Setting, baseline: Setting) -> list[int]:
    return sorted(setting.outcomes.keys() & baseline.outcomes.keys())


def values(setting: Setting, column: Column, minus: Setting | None = None) -> BySeed:
    """With `minus`, the differences task by task, for the seeds that both settings have.

    It is empty if a setting lacks the column, as an untrained one lacks the area.
    """
    own = {seed: outcomes[column] for seed, outcomes in setting.outcomes.items() if column in outcomes}
    if minus is None:
        return own
    other = values(minus, column)
    return {seed: own[seed] - other[seed] for seed in own if seed in other}


def seed_means(by_seed: BySeed) -> dict[int, float]:
    return {seed: float(outcomes.mean()) for seed, outcomes in by_seed.items()}


def estimate(setting: Setting, column: Column, minus: Setting | None = None, spread: str = "interval") -> Estimate:
    """The mean and its spread over the seeds. One seed gets an interval over its tasks instead."""
    by_seed = values(setting, column, minus)
    if len(by_seed) > 1 or column.split == IN_TRAINING:
        return SPREADS[spread](list(seed_means(by_seed).values()))
    (outcomes,) = by_seed.values()
    if column.measure == "success" and minus is None:
        return success_estimate(outcomes)
    return mean_interval(outcomes.mean(axis=1))


class Report:
    """The tables and figures of one comparison. The arguments are the flags of the report command."""

    def __init__(
        self,
        comparison: Comparison,
        update: Choice,
        against: Sequence[str],
        spread: str = "interval",
        each_seed: bool = False,
    ) -> None:
        self.comparison, self.settings = comparison, comparison.settings
        self.spread, self.each_seed = spread, each_seed
        self.checkpoint = "each run's last checkpoint" if update is None else "the checkpoint asked for"
        self.notes = list(comparison.notes)
        if update == "best":
            self.checkpoint = "each run's best checkpoint"
            self.notes.append("Each checkpoint was chosen by its validation, so results on that split are too high.")

        runs = [outcomes for setting in self.settings for outcomes in setting.outcomes.values()]
        self.episodes = {  # of one run, for each column
            column: comparison.fields.get("eval.episodes") if column.split == IN_TRAINING else outcomes.size
            for run in runs
            for column, outcomes in run.items()
        }
        self.planned = self._planned_pairs()
        baselines = self._choose_baselines(against)
        self.baselines = [baseline for baseline in baselines if self._pairs_with(baseline)]
        for baseline in baselines:
            unpaired = ", ".join(setting.name for setting in self.settings if not shared_seeds(setting, baseline))
            if unpaired:
                self.notes.append(f"These share no seed with {baseline.name}, so no difference is given: {unpaired}.")

        self.splits = list(dict.fromkeys(column.split for column in self.episodes if column != AREA))
        # A score that only repeats the success is left out.
        self.has_score = any(
            not np.allclose(run[Column(split, OVERALL, "score")], run[Column(split, OVERALL, "success")])
            for run in runs
            for split in self.splits
            if Column(split, OVERALL, "score") in run
        )
        self.columns = [x for x in self.episodes if x.measure != "score" or (self.has_score and x.type == OVERALL)]
        self.overall_columns = [column for column in self.columns if column.type == OVERALL]

    def tables(self) -> list[Table]:
        tables = [self.split_table(split) for split in self.splits]
        if AREA in self.columns:
            tables.append(self.area_table())
        if self.planned:
            tables.append(self.planned_table())
        return tables + [self.difference_table(baseline) for baseline in self.baselines]

    def split_table(self, split: str) -> Table:
        """One split's results by task type."""
        columns = [column for column in self.columns if column.split == split and column != AREA]
        header = []
        for column in columns:
            label = "Score" if column.measure == "score" else column.type
            header.append(f"{label} ({self.episodes[column]})")
        rows = [row for setting in self._settings_with(split) for row in self._rows(setting.name, columns, setting)]
        shared = self.comparison.fields
        caption = "Success in percent and score out of 100" if self.has_score else "Success in percent"
        caption += f", at {self.checkpoint}"
        if "eval.temperature" in shared:
            caption += f", sampled at temperature {shared['eval.temperature']}"
        caption += ". Each heading gives the episodes of one run."
        caption += self._explain_spread({len(setting.outcomes) for setting in self.settings}, "the tasks")
        title = f"{split}, from {shared['model.path']}" if "model.path" in shared else split
        return Table(title, caption, [*ROW_LABELS, *header], rows)

    def area_table(self) -> Table:
        """The area under the learning curve, beside each split's overall result."""
        rows = [row for setting in self.settings for row in self._rows(setting.name, self.overall_columns, setting)]
        caption = (
            f"In percent, at {self.checkpoint}. The curve area is the area under the curve of success on the "
            "validation set, from update 0 to that checkpoint, divided by the number of updates."
        )
        caption += self._explain_spread({len(setting.outcomes) for setting in self.settings}, "the tasks")
        return Table("Overall results and curve area", caption, self._overall_header(), rows)

    def difference_table(self, baseline: Setting) -> Table:
        pairs, rows = self._pairs_with(baseline), []
        for setting, _ in pairs:
            rows += self._rows(setting.name, self.overall_columns, setting, baseline)
        caption = f"Each setting minus {baseline.name} (update {baseline.update}) {self._explain_pairs(pairs)}"
        return Table(f"Differences from {baseline.name}", caption, self._overall_header(), rows)

    def planned_table(self) -> Table:
        rows = []
        for setting, baseline in self.planned:
            rows += self._rows(f"{setting.name} minus {baseline.name}", self.overall_columns, setting, baseline)
        caption = f"The differences that the sweep lists, {self._explain_pairs(self.planned)}"
        return Table("Planned comparisons", caption, self._overall_header(), rows)

    def csv_rows(self) -> Iterator[list[Any]]:
        """One mean on each line, as a fraction, with its 95% interval, standard deviation and seeds' values."""
        labels = ["setting", "minus", "update", "seeds", "split", "type", "measure", "episodes"]
        yield [*labels, "mean", "low", "high", "interval_over", "sd", "by_seed"]
        lines: list[tuple[Setting, Setting | None]] = [(setting, None) for setting in self.settings]
        for baseline in self.baselines:
            lines += self._pairs_with(baseline)
        lines += [(setting, baseline) for setting, baseline in self.planned if baseline not in self.baselines]
        for column in self.columns:
            for setting, minus in lines:
                if values(setting, column, minus):
                    yield self._csv_row(setting, column, minus)

    def pictures(self, metrics: Sequence[str] = (), x_axis: str = "updates") -> dict[str, figures.Picture | None]:
        """`metrics` are the names of any further ones to draw."""
        logs = {setting.name: list(setting.metrics.values()) for setting in self.settings}
        logged = sorted({name for seeds in logs.values() for rows in seeds for row in rows for name in row})
        for name in metrics:
            if name not in logged:
                raise UserError(f"No run logged {name!r}.{suggestion(name, logged)} See metrics.jsonl for the names.")
        outcomes = {"train/success": "Training success", "val/success": "Validation success"}
        if self.has_score:
            outcomes |= {"train/score": "Training score", "val/score": "Validation score"}
        gates = {"distill/gap_mean": "Mean gap, teacher minus student", "distill/gate_ratio": "Share of weights > 0.5"}
        by_split = {}
        for split in self.splits:
            title = f"{split}: {self.episodes[Column(split, OVERALL, 'success')]} episodes a run, {self.checkpoint}"
            by_split[title] = {setting.name: self._bars(setting, split) for setting in self._settings_with(split)}
        return {
            "curves": figures.curves(logs, outcomes, self.spread, x_axis),
            "distillation": figures.curves(logs, gates, self.spread, x_axis),
            "metrics": figures.curves(logs, {name: name for name in metrics}, self.spread, x_axis),
            "bars": figures.bars(by_split, self.spread),
            "radar": figures.radar(by_split),
        }

    def missing_curves(self, metrics: Sequence[str]) -> Iterator[str]:
        """A curve needs updates at which every seed logged its metric, and a reward that seldom applies has few."""
        for setting in self.settings:
            for name in metrics:
                updates = [{row["update"] for row in rows if name in row} for rows in setting.metrics.values()]
                if any(updates) and not set.intersection(*updates):
                    yield f"{setting.name} has no curve of {name}, since its seeds never all logged it at one update."

    def _settings_with(self, split: str) -> list[Setting]:
        return [setting for setting in self.settings if values(setting, Column(split, OVERALL, "success"))]

    def _planned_pairs(self) -> list[Pair]:
        """The sweep's `comparisons`, as far as the report has both rows with a shared seed."""
        pairs = []
        for setting in self.settings:
            for name in setting.sweep.get("compared_with", ()):
                named = [other for other in self.settings if other.sweep.get("name") == name]
                pairs += [(setting, other) for other in named if shared_seeds(setting, other)]
        return pairs

    def _choose_baselines(self, against: Sequence[str]) -> list[Setting]:
        """The rows that are asked for, or else the sweep's. If nothing else would be compared, it is the first row."""
        by_name = {setting.name: setting for setting in self.settings}
        for name in against:
            if name not in by_name:
                raise UserError(f"There is no row {name!r}.{suggestion(name, by_name)} Choose from {list(by_name)}.")
        if against:
            return [by_name[name] for name in against]
        baselines = [setting for setting in self.settings if setting.sweep.get("is_baseline")]
        return baselines if baselines or self.planned else self.settings[:1]

    def _pairs_with(self, baseline: Setting) -> list[Pair]:
        others = [setting for setting in self.settings if setting is not baseline]
        return [(other, baseline) for other in others if any(values(other, x, baseline) for x in self.episodes)]

    def _overall_header(self) -> list[str]:
        header = list(ROW_LABELS)
        for column in self.overall_columns:
            if column == AREA:
                header.append("curve area")
            elif column.measure == "score":
                header.append(f"{column.split} score ({self.episodes[column]})")
            else:
                header.append(f"{column.split} ({self.episodes[column]})")
        return header

    def _rows(
        self, name: str, columns: Sequence[Column], setting: Setting, minus: Setting | None = None
    ) -> list[list[str]]:
        """A setting's row of a table, and on request a row for each of its seeds."""
        form = "+z.1f" if minus else "z.1f"  # The z turns a rounded -0.0 into 0.0.
        seeds = shared_seeds(setting, minus) if minus else list(setting.outcomes)
        row = [name, str(setting.update), str(len(seeds))]
        seed_rows = {seed: [f"{name}, seed {seed}", "", ""] for seed in seeds}
        for column in columns:
            means = seed_means(values(setting, column, minus))
            row.append(cell(estimate(setting, column, minus, self.spread), 100, form, len(seeds)) if means else "")
            for seed, seed_row in seed_rows.items():
                seed_row.append(cell(Estimate(means[seed]), 100, form) if means else "")
        return [row, *seed_rows.values()] if self.each_seed and len(seeds) > 1 else [row]

    def _csv_row(self, setting: Setting, column: Column, minus: Setting | None) -> list[Any]:
        means, value = seed_means(values(setting, column, minus)), estimate(setting, column, minus)
        interval_over, deviation = "", None
        if len(means) > 1:
            interval_over, deviation = "seeds", float(np.std(list(means.values()), ddof=1))
        elif value.low is not None:
            interval_over = "tasks"
        by_seed = " ".join(f"{seed}:{mean:.6g}" for seed, mean in means.items())
        labels = [setting.name, minus.name if minus else "", setting.update, len(means), *column, self.episodes[column]]
        return [*labels, *value, interval_over, deviation, by_seed]

    def _bars(self, setting: Setting, split: str) -> dict[str, figures.Bar]:
        """Success by task type."""
        bars = {}
        for column in self.columns:
            if column.split == split and column.measure == "success":
                seeds = list(seed_means(values(setting, column)).values())
                bars[column.type] = figures.Bar(estimate(setting, column, spread=self.spread), seeds)
        return bars

    def _explain_pairs(self, pairs: Sequence[Pair]) -> str:
        spread = self._explain_spread({len(shared_seeds(*pair)) for pair in pairs}, "the paired tasks")
        return (
            f"in points, paired by the seeds that both have, at {self.checkpoint}. Each heading gives the episodes of "
            f"one run.{spread} Nothing is corrected for the number of comparisons."
        )

    def _explain_spread(self, seed_counts: set[int], units: str) -> str:
        text = ""
        if max(seed_counts) > 1 and self.spread == "sd":
            text += " ± is the standard deviation over seeds."
        elif max(seed_counts) > 1:
            text += " ± is the 95% t interval of the mean over seeds."
            if 2 in seed_counts:
                text += " With two seeds it is 9 standard deviations: see --spread=sd and --each-seed."
        if 1 in seed_counts and self.splits == [IN_TRAINING]:
            text += " One seed has no interval here."
        elif 1 in seed_counts:
            text += f" With one seed, the 95% interval is over {units}: it leaves out how training varies by seed."
        return text
