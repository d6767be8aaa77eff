"""Tables and figures that compare settings."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pcsd_jax.analysis import figures
from pcsd_jax.analysis.intervals import Estimate, mean_interval, success_interval
from pcsd_jax.analysis.results import OVERALL, PANEL, Comparison, Setting, compare
from pcsd_jax.analysis.tables import Table, cell, csv_text, latex_text, markdown_text
from pcsd_jax.errors import UserError
from pcsd_jax.runs.workdir import Workdir
from pcsd_jax.settings.checks import suggestion

Column = tuple[str, str, str]  # split, task type, measure


def write_report(paths: Sequence[str], out: Workdir, update: int | None = None, against: Sequence[str] = ()) -> str:
    """Writes report.md, .tex and .csv and the figures. Returns the Markdown."""
    report = Report(compare(paths, update), update, against)
    tables = [*map(report.split_table, report.splits), *map(report.difference_table, report.baselines)]
    notes = report.notes
    text = "\n".join([*(table.markdown() for table in tables), *(f"Note: {markdown_text(x)}\n" for x in notes)])
    latex = [*(table.latex() for table in tables), *(f"Note: {latex_text(note)}\n" for note in notes)]
    out.write("report.tex", "\n".join(latex).encode())
    out.write("report.csv", csv_text(report.csv_rows()).encode())
    pictures = {name: picture for name, picture in report.pictures().items() if picture}
    for name, picture in pictures.items():
        out.write(f"{name}.png", picture)
    out.write("report.md", (text + "".join(f"\n![{name}]({name}.png)\n" for name in pictures)).encode())
    return text


def estimate(setting: Setting, column: Column) -> Estimate:
    """Over the seeds. One seed's interval is over its tasks, and says nothing about training again."""
    seeds = [outcomes[column] for outcomes in setting.outcomes.values()]
    if len(seeds) > 1 or column[0] == PANEL:
        return mean_interval([values.mean() for values in seeds])
    if column[2] == "success":
        return Estimate(float(seeds[0].mean()), *success_interval(seeds[0]))
    return mean_interval(seeds[0].mean(axis=1))


def shared_seeds(setting: Setting, baseline: Setting) -> list[int]:
    return sorted(setting.outcomes.keys() & baseline.outcomes.keys())


def difference(setting: Setting, baseline: Setting, column: Column) -> Estimate:
    """Paired by seed, or by task if they share only one seed."""
    pairs = [setting.outcomes[x][column] - baseline.outcomes[x][column] for x in shared_seeds(setting, baseline)]
    return mean_interval([pair.mean() for pair in pairs] if len(pairs) > 1 else pairs[0].mean(axis=1))


class Report:
    def __init__(self, comparison: Comparison, update: int | None, against: Sequence[str]) -> None:
        self.comparison, self.settings = comparison, comparison.settings
        self.checkpoint = "the checkpoint asked for" if update else "each run's last checkpoint"
        by_name = {setting.name: setting for setting in self.settings}
        for name in against:
            if name not in by_name:
                raise UserError(f"There is no row {name!r}.{suggestion(name, by_name)} Choose from {list(by_name)}.")
        baselines = [by_name[name] for name in against] or [x for x in self.settings if x.is_baseline]
        baselines = baselines or self.settings[:1]
        self.baselines = [x for x in baselines if self._paired_with(x)]
        self.notes = list(comparison.notes)
        for baseline in baselines:
            if unpaired := ", ".join(x.name for x in self.settings if not shared_seeds(x, baseline)):
                self.notes.append(f"No difference from {baseline.name} is given for want of a shared seed: {unpaired}.")

        runs = [outcomes for setting in self.settings for outcomes in setting.outcomes.values()]
        self.episodes = {
            column: comparison.fields["eval.episodes"] if column[0] == PANEL else values.size
            for column, values in runs[0].items()
        }
        self.splits = list(dict.fromkeys(split for split, _, _ in self.episodes))
        # A score that only repeats the success is left out.
        self.has_score = any(
            not np.allclose(run[split, OVERALL, "score"], run[split, OVERALL, "success"])
            for run in runs
            for split in self.splits
        )
        self.columns = [x for x in self.episodes if x[2] == "success" or (self.has_score and x[1] == OVERALL)]

    def split_table(self, split: str) -> Table:
        columns = [column for column in self.columns if column[0] == split]
        header = [f"{'Score' if x[2] == 'score' else x[1]} ({self.episodes[x]})" for x in columns]
        rows = []
        for setting in self.settings:
            seeds = len(setting.outcomes)
            cells = [cell(estimate(setting, column), seeds=seeds) for column in columns]
            rows.append([setting.name, str(setting.update), str(seeds), *cells])
        shared = self.comparison.fields
        caption = f"Success in percent{' and score out of 100' * self.has_score}, at {self.checkpoint}"
        caption += f", sampled at temperature {shared['eval.temperature']}." if "eval.temperature" in shared else "."
        caption += " Each heading gives the episodes of one run." + self._intervals(rows, "the tasks")
        title = f"{split}, from {shared['model.path']}" if "model.path" in shared else split
        return Table(title, caption, ["Setting", "Update", "Seeds", *header], rows)

    def difference_table(self, baseline: Setting) -> Table:
        columns = [column for column in self.columns if column[1] == OVERALL]
        header = [f"{x[0]}{' score' * (x[2] == 'score')} ({self.episodes[x]})" for x in columns]
        rows = []
        for setting in self._paired_with(baseline):
            seeds = len(shared_seeds(setting, baseline))
            cells = [cell(difference(setting, baseline, column), form="+z.1f", seeds=seeds) for column in columns]
            rows.append([setting.name, str(setting.update), str(seeds), *cells])
        caption = (
            f"Each setting minus {baseline.name} (update {baseline.update}) in points, paired by the seeds that both "
            f"have, at {self.checkpoint}. Each heading gives the episodes of one run."
            f"{self._intervals(rows, 'the paired tasks')} Nothing is corrected for the number of comparisons."
        )
        return Table(f"Differences from {baseline.name}", caption, ["Setting", "Update", "Seeds", *header], rows)

    def csv_rows(self) -> Iterator[list[Any]]:
        """One number with its interval on each line, as fractions."""
        labels = ["setting", "minus", "update", "seeds", "split", "type", "measure", "episodes"]
        yield [*labels, "mean", "low", "high", "interval_over"]

        def row(setting: Setting, minus: str, seeds: int, column: Column, value: Estimate) -> list[Any]:
            over = "" if value.low is None else "seeds" if seeds > 1 else "tasks"
            return [setting.name, minus, setting.update, seeds, *column, self.episodes[column], *value, over]

        for column in self.columns:
            for setting in self.settings:
                yield row(setting, "", len(setting.outcomes), column, estimate(setting, column))
            for baseline in self.baselines:
                for setting in self._paired_with(baseline):
                    seeds = len(shared_seeds(setting, baseline))
                    yield row(setting, baseline.name, seeds, column, difference(setting, baseline, column))

    def pictures(self) -> dict[str, bytes | None]:
        logs = {setting.name: list(setting.metrics.values()) for setting in self.settings}
        success = {"train/success": "Training success", "val/success": "Success on the validation panel"}
        gates = {"distill/gap_mean": "Mean gap, teacher minus student", "distill/gate_ratio": "Share of weights > 0.5"}
        pictures = {"curves": figures.curves(logs, success), "distillation": figures.curves(logs, gates)}
        by_split = {
            f"{split}: {self.episodes[split, OVERALL, 'success']} episodes a run, {self.checkpoint}": {
                setting.name: {x[1]: estimate(setting, x) for x in self.columns if x[::2] == (split, "success")}
                for setting in self.settings
            }
            for split in self.splits
        }
        return pictures | {"bars": figures.bars(by_split), "radar": figures.radar(by_split)}

    def _paired_with(self, baseline: Setting) -> list[Setting]:
        return [x for x in self.settings if x is not baseline and shared_seeds(x, baseline)]

    def _intervals(self, rows: Sequence[Sequence[str]], units: str) -> str:
        seeds, text = {int(row[2]) for row in rows}, ""
        if max(seeds) > 1:
            text += " ± is the 95% t interval of the mean over seeds."
        if 1 in seeds and self.splits == [PANEL]:
            text += " One seed has no interval here."
        elif 1 in seeds:
            text += f" With one seed, the 95% interval is over {units}: it leaves out how training varies by seed."
        return text
