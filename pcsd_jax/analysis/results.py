"""Gathers the results of runs into settings, whose runs differ only by their seed, and names each setting."""

import collections
import dataclasses
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pcsd_jax.analysis.stored_runs import Result, StoredRun, find_runs, loose_results, runs_in
from pcsd_jax.errors import UserError, command_line
from pcsd_jax.runs.identity import differing_fingerprints
from pcsd_jax.runs.metrics import Choice
from pcsd_jax.runs.scores import OVERALL, TYPE_MEAN, mean_of_types, outcomes_by_type
from pcsd_jax.settings import differing_keys

AREAS = {"success": "area", "score": "score area"}  # The measures of the area under a validation curve.
RESULT_FIELDS = {"model.path": "model", "eval.temperature": "temperature", "env.max_turns": "max_turns"}


class Column(NamedTuple):
    split: str  # an evaluated split, or the label of a set that training validated on
    type: str  # a task type's label, OVERALL or TYPE_MEAN
    measure: str  # "success", "score", or one of AREAS


# Each is [tasks, repeats], with missing scores masked. Where only a mean is known, it has no axes.
Outcomes = dict[Column, np.ndarray]


@dataclasses.dataclass(eq=False)
class Setting:
    """A row of the tables. Its outcomes and metrics are by seed, and all its seeds have the same columns."""

    name: str
    update: int | str  # "best" if each seed has its own
    sweep: Mapping[str, Any]  # what sweep.json says of the row; empty if it is no row of a sweep
    outcomes: dict[int, Outcomes]
    metrics: dict[int, list[dict[str, float]]]


@dataclasses.dataclass
class Comparison:
    settings: list[Setting] = dataclasses.field(default_factory=list)
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)  # the config's fields that all rows share
    notes: list[str] = dataclasses.field(default_factory=list)
    played: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # an evaluated split → each episode's task
    # The name of a validation set or of a mixture's part, or "" for the whole run → "success" or "score".
    curves: dict[str, str] = dataclasses.field(default_factory=dict)


def compare(paths: Sequence[str], update: Choice = None) -> Comparison:
    """A path without runs may hold evaluations that belong to no run, and each of those gets a row."""
    loose = {path: found for path in paths if not runs_in(path) and (found := loose_results(path))}
    comparison = Comparison()
    if run_paths := [path for path in paths if path not in loose]:
        _add_runs(comparison, [StoredRun(workdir, update) for workdir in find_runs(run_paths)], update)
    if loose:
        _add_loose_results(comparison, [item for found in loose.values() for item in found])
    return comparison


def metric_name(stage: str, name: str, measure: str) -> str:
    """Such as val/success for the whole run, and val/NAME/success for one validation set."""
    return "/".join(filter(None, (stage, name, measure)))


def _add_runs(comparison: Comparison, found: list[StoredRun], choice: Choice) -> None:
    found.sort(key=lambda run: run.sweep.get("place", 0))
    _require_same(found, lambda run: run.fingerprints["tasks"], "have different tasks")
    evaluated = [run for run in found if run.evaluations]
    runs = evaluated or [run for run in found if run.update in run.curve("val/score")]
    left_out = ", ".join(f"{run.workdir.path.name} (update {run.update})" for run in found if run not in runs)
    flags = "" if choice is None else f" --update={choice}"
    advice = f"Evaluate one with: {command_line('evaluate')} --workdir=RUN{flags}"
    if not runs:
        raise UserError(f"No run has a result at that checkpoint: {left_out}. {advice}")
    if left_out:
        comparison.notes.append(f"Left out, since they have no evaluation: {left_out}. {advice}")

    comparison.fields = _shared([run.fields for run in runs])
    for name in {name: None for run in runs for name in run.curve_names()}:
        comparison.curves[name] = "success" if all(run.has_success(name) for run in runs) else "score"
    if evaluated:
        outcomes = _evaluation_outcomes(comparison, runs)
    else:
        _require_same(runs, lambda run: run.fields["eval.episodes"], "have validation sets of different sizes")
        comparison.notes.append(f"No run is evaluated in full, so these are the validations made in training. {advice}")
        outcomes = {(run, False): _validation_outcomes(run, comparison.curves) for run in runs}
    # Best checkpoints have no curve area, because each seed's curve would end at another update.
    areas = {run: {} if choice == "best" else _curve_areas(run, comparison.curves) for run in runs}

    for name, seeds in _named_settings(runs, choice):
        update = _shown_update(seeds[0], choice)
        for skills in (False, True):
            if not (own := [run for run in seeds if (run, skills) in outcomes]):
                continue
            if skills and own[0].trains:  # A trained run that is evaluated with skills gets a row without curves.
                by_seed = {run.seed: outcomes[run, skills] for run in own}
                setting = Setting(f"{name} with skills", update, {}, by_seed, {})
            else:
                by_seed = {run.seed: outcomes[run, skills] | areas[run] for run in own}
                setting = Setting(name, update, own[0].sweep, by_seed, {run.seed: run.metrics for run in own})
            shared = set.intersection(*map(set, by_seed.values()))
            setting.outcomes = {seed: {x: run[x] for x in run if x in shared} for seed, run in by_seed.items()}
            comparison.settings.append(setting)

    differing = [x for x in ("commit", "hardware") if len({run.stored[x] for run in runs if run.trains}) > 1]
    if differing := differing + [name for name in _differing_inputs(runs) if name in ("model", "games")]:
        comparison.notes.append(f"The runs differ in their {', '.join(differing)}. See each one's config.json.")
    validated = {run: [row["update"] for row in run.metrics if "val/score" in row] for run in runs if areas[run]}
    if len({(run.fields["eval.episodes"], *updates) for run, updates in validated.items()}) > 1:
        comparison.notes.append("The runs validated at different updates or on different tasks, so their areas differ.")


def _evaluation_outcomes(comparison: Comparison, runs: Sequence[StoredRun]) -> dict[tuple[StoredRun, bool], Outcomes]:
    """The outcomes by run and by whether it was shown skills. A split counts with the most repeats that all have."""
    results: dict[tuple[StoredRun, bool], dict[tuple[str, int], Result]] = collections.defaultdict(dict)
    for run in runs:
        for result in run.evaluations:
            results[run, result["skills"]][result["split"], result["repeats"]] = result
    most_repeats = dict(sorted(set.intersection(*map(set, results.values()))))  # A split's largest entry stays.
    if not most_repeats:
        raise UserError("The runs share no evaluation. Evaluate all on the same splits, with the same --repeats.")
    if unshared := sorted({split for found in results.values() for split, _ in found} - most_repeats.keys()):
        comparison.notes.append(f"Left out, since the runs were not all evaluated alike on it: {', '.join(unshared)}.")

    outcomes: dict[tuple[StoredRun, bool], Outcomes] = {key: {} for key in results}
    for split, repeats in most_repeats.items():
        tasks = {run: _played(found[split, repeats]) for (run, _), found in results.items()}
        _require_same(runs, tasks.get, f"have different {split} tasks")
        comparison.played[split] = tasks[runs[0]]
        for (run, skills), found in results.items():
            outcomes[run, skills] |= _result_outcomes(found[split, repeats], split, run.has_success(split))
    return outcomes


def _result_outcomes(result: Result, split: str, has_success: bool = True) -> Outcomes:
    by_type = outcomes_by_type(result["episodes"], result["type_labels"])
    means = {TYPE_MEAN: {measure: np.array(mean) for measure, mean in mean_of_types(by_type).items()}}
    overall = {OVERALL: by_type.pop(OVERALL)}
    return {
        Column(split, label, measure): values
        for label, by_measure in (by_type | means | overall).items()
        for measure, values in by_measure.items()
        if has_success or measure == "score"
    }


def _validation_outcomes(run: StoredRun, curves: Mapping[str, str]) -> Outcomes:
    outcomes = {}
    for name, main_measure in curves.items():
        for measure in (main_measure, "score"):
            if run.update in (curve := run.curve(metric_name("val", name, measure))):
                outcomes[Column(_validation_label(name), OVERALL, measure)] = np.array(curve[run.update])
    return outcomes


def _curve_areas(run: StoredRun, curves: Mapping[str, str]) -> Outcomes:
    """The mean height, by trapezoids, of each validation curve that runs from update 0 to the checkpoint."""
    areas = {}
    for name, measure in curves.items():
        curve = run.curve(metric_name("val", name, measure))
        if run.update and {0, run.update} <= curve.keys():
            area = np.trapezoid(list(curve.values()), list(curve)) / run.update
            areas[Column(_validation_label(name), OVERALL, AREAS[measure])] = np.array(area)
    return areas


def _validation_label(name: str) -> str:
    return f"{name or 'validation'} in training"


def _add_loose_results(comparison: Comparison, found: Sequence[tuple[str, Result]]) -> None:
    """A row's name is the model and whatever differs. Where that is not enough, the name of the folder follows."""
    fields = [{field: x[key] for field, key in RESULT_FIELDS.items()} | {"update": x["update"]} for _, x in found]
    varied = [key for key in differing_keys(fields) if key != "model.path"]
    names = [
        " ".join([result["model"], *(f"{key}={own[key]}" for key in varied), *["with skills"] * result["skills"]])
        for own, (_, result) in zip(fields, found, strict=True)
    ]
    places = collections.Counter((name, x["split"], x["repeats"]) for name, (_, x) in zip(names, found, strict=True))
    ambiguous = {place[0] for place, count in places.items() if count > 1}

    settings: dict[str, Setting] = {}
    for name, (folder, result) in zip(names, found, strict=True):
        # A split that was played with other tasks or repeats gets a table of its own, with a number after its name.
        split, played = result["split"], _played(result)
        labels = itertools.chain([split], (f"{split} ({number})" for number in itertools.count(2)))
        label = next(label for label in labels if comparison.played.setdefault(label, played) == played)
        row = f"{name} ({folder})" if name in ambiguous else name
        setting = settings.setdefault(row, Setting(row, result["update"], {}, {0: {}}, {}))
        setting.outcomes[0] |= _result_outcomes(result, label)
    if comparison.settings:  # The runs have more fields than a result records.
        fields = [comparison.fields, *(comparison.fields | own for own in fields)]
    comparison.fields = _shared(fields)
    comparison.settings += settings.values()


def _named_settings(runs: Sequence[StoredRun], choice: Choice) -> list[tuple[str, list[StoredRun]]]:
    """Each setting's name and seeds. A name is the sweep's or the method's, and as much else as makes it unique."""
    groups: dict[str, dict[int, StoredRun]] = collections.defaultdict(dict)
    facts = {}  # for each setting, what its seeds share
    for run in runs:
        # A run from an earlier release lacks the newer fingerprints. It joins the other seeds if those all agree.
        differing = _differing_inputs([other for other in runs if other.fields == run.fields])
        own = run.fields | {f"{name}_hash": run.fingerprints.get(name, "unknown")[:7] for name in differing}
        own |= {"update": _shown_update(run, choice), "start": run.start_update, "sweep": run.sweep.get("name")}
        key = json.dumps(own, sort_keys=True)
        if twin := groups[key].get(run.seed):
            raise UserError(f"{twin.workdir.path} and {run.workdir.path} share settings and seed. Give only one.")
        groups[key][run.seed], facts[key] = run, own

    varied, names = differing_keys([run.fields for run in runs]), {}
    for key, own in facts.items():
        # Nobody has named a run outside a sweep, so its name gives every field that varies in the report.
        method = own["method"].rpartition(":")[2]
        shown = [f"{x}={own.get(x)}" for x in varied if (x, own.get(x)) != ("method", method)]
        names[key] = own["sweep"] or " ".join([method, *shown])
    settings = []
    for key, seeds in groups.items():
        apart = differing_keys([facts[other] for other in names if names[other] == names[key]])
        name = " ".join([names[key], *(f"{x}={facts[key].get(x)}" for x in apart)])
        settings.append((name, [seeds[seed] for seed in sorted(seeds)]))
    return settings


def _shown_update(run: StoredRun, choice: Choice) -> int | str:
    return "best" if choice == "best" and run.trains else run.update


def _differing_inputs(runs: Sequence[StoredRun]) -> list[str]:
    """The names of the fingerprints that differ among the runs that have recorded them."""
    pairs = itertools.combinations([run.fingerprints for run in runs], 2)
    return sorted({name for pair in pairs for name in differing_fingerprints(*pair)})


def _shared(mappings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    varied = differing_keys(mappings)
    return {name: value for name, value in mappings[0].items() if name not in varied}


def _played(result: Result) -> list[str]:
    return sorted(record["task"] for record in result["episodes"])


def _require_same(runs: Sequence[StoredRun], fact: Callable[[StoredRun], Any], problem: str) -> None:
    for run in runs:
        if fact(run) != fact(runs[0]):
            raise UserError(f"{runs[0].workdir.path} and {run.workdir.path} {problem}. Report them separately.")
