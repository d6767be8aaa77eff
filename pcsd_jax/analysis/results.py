"""Reads the results of runs, and gathers them into settings, whose runs differ only by their seed."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import trapezoid

from pcsd_jax.analysis.loose_evaluations import LooseEvaluation, evaluation_names, find_loose_evaluations
from pcsd_jax.analysis.row_names import named_settings, shown_update
from pcsd_jax.analysis.stored_runs import StoredRun, find_runs, fingerprint_values, read_run, runs_in
from pcsd_jax.errors import UserError, command_line
from pcsd_jax.runs.metrics import Choice
from pcsd_jax.runs.scores import OVERALL, by_type
from pcsd_jax.settings import differing_keys

# The validations made in training, which stand in for a split if no run has an evaluation. Scripts that read
# report.csv know them by this label.
IN_TRAINING = "validation panel"


class Column(NamedTuple):
    split: str
    type: str  # A task type's label, or OVERALL.
    measure: str  # "success", "score" or "area"


AREA = Column(IN_TRAINING, OVERALL, "area")  # Under the learning curve. Only settings that trained have it.

Outcomes = dict[Column, np.ndarray]  # Each is [tasks, repeats]. Of a validation only the mean is known: [1, 1].
RunOutcomes = dict[StoredRun, dict[bool, Outcomes]]  # By run, and then by whether the agent was shown its skills.


@dataclasses.dataclass(eq=False)
class Setting:
    """A row of the tables. Its outcomes and metrics are by seed, and all its seeds have the same columns."""

    name: str
    update: int | str  # "best" if each seed has its own
    sweep: Mapping[str, Any]  # What its sweep.json says of the row. Empty if it is no row of a sweep.
    outcomes: dict[int, Outcomes]
    metrics: dict[int, list[dict[str, float]]]


@dataclasses.dataclass
class Comparison:
    settings: list[Setting]
    fields: dict[str, Any]  # The config's fields that all runs share.
    notes: list[str]
    played: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # A split → the task of each episode.


def compare(paths: Sequence[str], update: Choice = None) -> Comparison:
    """A path without runs may hold evaluations that belong to no run, and each of those gets a row."""
    loose = {path: found for path in paths if not runs_in(path) and (found := find_loose_evaluations(path))}
    evaluations = [item for found in loose.values() for item in found]
    if run_paths := [path for path in paths if path not in loose]:
        comparison = _compare_runs(run_paths, update)
    else:
        comparison = Comparison([], evaluations[0].fields, [])
    for item in evaluations:
        comparison.fields = {key: x for key, x in comparison.fields.items() if item.fields.get(key, x) == x}
    _add_evaluations(comparison, evaluations)
    return comparison


def _add_evaluations(comparison: Comparison, evaluations: Sequence[LooseEvaluation]) -> None:
    """A split that was played with other tasks or repeats gets a table of its own, with a number after its name."""
    settings: dict[str, Setting] = {}
    for name, item in zip(evaluation_names(evaluations), evaluations, strict=True):
        split, played = item.result["split"], _played(item.result)
        labels = itertools.chain([split], (f"{split} ({number})" for number in itertools.count(2)))
        label = next(label for label in labels if comparison.played.setdefault(label, played) == played)
        setting = settings.setdefault(name, Setting(name, item.result["update"], {}, {0: {}}, {}))
        setting.outcomes[0] |= _result_outcomes(item.result | {"split": label})
    comparison.settings += settings.values()


def _played(result: Mapping[str, Any]) -> list[str]:
    return sorted(record["task"] for record in result["episodes"])


def _compare_runs(paths: Sequence[str], update: Choice) -> Comparison:
    found = [read_run(workdir, update) for workdir in find_runs(paths)]
    found.sort(key=lambda run: run.sweep.get("place", 0))
    _require_same(found, lambda run: run.stored["fingerprints"]["tasks"], "have different tasks")

    evaluated = [run for run in found if run.evaluations]
    runs = evaluated or [run for run in found if run.validation]
    left_out = ", ".join(f"{run.workdir.path.name} (update {run.update})" for run in found if run not in runs)
    advice = f"Evaluate one with: {command_line('evaluate')} --workdir=RUN"
    if update is not None:
        advice += f" --update={update}"
    if not runs:
        raise UserError(f"No run has a result at that checkpoint: {left_out}. {advice}")

    notes = [f"Left out, since they have no evaluation: {left_out}. {advice}"] if left_out else []
    played: dict[str, list[str]] = {}
    if evaluated:
        outcomes, played = _evaluation_outcomes(runs, notes)
    else:
        _require_same(runs, lambda run: run.fields["eval.episodes"], "have validation sets of different sizes")
        notes.append(f"No run is evaluated in full, so these are the validations made in training. {advice}")
        outcomes = {run: {False: _validation_outcomes(run)} for run in runs}
    varied = differing_keys([run.fields for run in runs])
    shared = {name: value for name, value in runs[0].fields.items() if name not in varied}
    return Comparison(_settings(outcomes, update), shared, notes + _notes_on_differences(runs, update), played)


def curve_area(run: StoredRun, choice: Choice) -> float | None:
    """The area under the learning curve, by trapezoids, divided by the number of updates: the curve's mean height.

    There is none unless the curve runs from update 0 to the checkpoint. Best checkpoints have none either, because
    each seed's curve would end at another update.
    """
    curve = run.learning_curve
    if choice == "best" or run.update == 0 or 0 not in curve or run.update not in curve:
        return None
    return float(trapezoid(list(curve.values()), list(curve))) / run.update


def _notes_on_differences(runs: Sequence[StoredRun], choice: Choice) -> list[str]:
    notes = []
    for fact in ("commit", "hardware"):
        if len({run.stored[fact] for run in runs if run.trains}) > 1:
            notes.append(f"The runs differ in their {fact}, which each one's config.json gives.")
    if len(fingerprint_values(runs, "model")) > 1:
        notes.append("The runs start from different models.")
    if len(fingerprint_values(runs, "games")) > 1:
        notes.append("The runs' tasks have the same ids but other contents, as in two releases of a benchmark.")
    with_area = [run for run in runs if curve_area(run, choice) is not None]
    if len({(run.fields["eval.episodes"], *run.learning_curve) for run in with_area}) > 1:
        notes.append("The runs validated at different updates or on different tasks, which affects their curve areas.")
    return notes


def _settings(outcomes: RunOutcomes, choice: Choice) -> list[Setting]:
    settings = []
    for name, runs in named_settings(list(outcomes), choice):
        _require_distinct_seeds(runs)
        update = shown_update(runs[0], choice)
        for skills in (False, True):
            seeds = {run.seed: run for run in sorted(runs, key=lambda run: run.seed) if skills in outcomes[run]}
            if not seeds:
                continue
            by_seed = {seed: outcomes[run][skills] for seed, run in seeds.items()}
            if skills and runs[0].trains:
                # A trained run that is also evaluated with skills gets a second row, which has no curves.
                settings.append(Setting(f"{name} with skills", update, {}, by_seed, {}))
                continue
            areas = {seed: curve_area(run, choice) for seed, run in seeds.items()}
            if None not in areas.values():
                by_seed = {seed: by_seed[seed] | {AREA: np.array([[area]])} for seed, area in areas.items()}
            metrics = {seed: run.metrics for seed, run in seeds.items()}
            settings.append(Setting(name, update, runs[0].sweep, by_seed, metrics))
    return settings


def _evaluation_outcomes(runs: Sequence[StoredRun], notes: list[str]) -> tuple[RunOutcomes, dict[str, list[str]]]:
    """Each split counts with the most repeats that all runs have. Splits that some lack are added to `notes`."""
    # (run, whether it was shown skills) → (split, repeats) → the result
    results: dict[tuple[StoredRun, bool], dict[tuple[str, int], dict]] = collections.defaultdict(dict)
    for run in runs:
        for result in run.evaluations:
            results[run, result["skills"]][result["split"], result["repeats"]] = result
    shared = set.intersection(*(set(found) for found in results.values()))
    if not shared:
        raise UserError("The runs share no evaluation. Evaluate all on the same splits, with the same --repeats.")
    most_repeats = dict(sorted(shared))  # Of a split's entries, the last and so the largest stays.
    all_splits = {split for found in results.values() for split, _ in found}
    if unshared := sorted(all_splits - most_repeats.keys()):
        notes.append(f"Left out, since the runs were not all evaluated alike on it: {', '.join(unshared)}.")

    outcomes: RunOutcomes = {run: {} for run in runs}
    played = {}
    for split, repeats in most_repeats.items():
        tasks = {run: _played(found[split, repeats]) for (run, _), found in results.items()}
        played[split] = tasks[runs[0]]
        _require_same(runs, tasks.get, f"have different {split} tasks")
        for (run, skills), found in results.items():
            outcomes[run].setdefault(skills, {}).update(_result_outcomes(found[split, repeats]))
    return outcomes, played


def _result_outcomes(result: Mapping[str, Any]) -> Outcomes:
    records = sorted(result["episodes"], key=lambda record: record["task"])
    outcomes = {}
    for label, part in by_type(records, result["type_labels"]).items():
        for measure, field in (("success", "won"), ("score", "score")):
            values = np.array([record[field] for record in part], float)
            outcomes[Column(result["split"], label, measure)] = values.reshape(-1, result["repeats"])
    return outcomes


def _validation_outcomes(run: StoredRun) -> Outcomes:
    assert run.validation
    means = {name: run.validation[f"val/{name}"] for name in ("success", "score")}
    return {Column(IN_TRAINING, OVERALL, name): np.array([[mean]]) for name, mean in means.items()}


def _require_distinct_seeds(runs: Sequence[StoredRun]) -> None:
    by_seed: dict[int, StoredRun] = {}
    for run in runs:
        if twin := by_seed.get(run.seed):
            raise UserError(f"{twin.workdir.path} and {run.workdir.path} share settings and seed. Give only one.")
        by_seed[run.seed] = run


def _require_same(runs: Sequence[StoredRun], fact: Callable[[StoredRun], Any], problem: str) -> None:
    for run in runs:
        if fact(run) != fact(runs[0]):
            raise UserError(f"{runs[0].workdir.path} and {run.workdir.path} {problem}. Report them separately.")
