"""Runs the paper's two robustness analyses, `spikes.py` and `teacher_quality.py`, on the episodes that runs saved."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.analysis import figures
from pcsd_jax.analysis.gaps import WEIGHTINGS, describe_gaps, padded, weigher
from pcsd_jax.analysis.intervals import as_json, mean_interval
from pcsd_jax.analysis.rescoring import Rescorer, TurnInGroup
from pcsd_jax.analysis.spikes import spike_correlations, spike_table, summarise_spikes
from pcsd_jax.analysis.stored_runs import updates_to_read
from pcsd_jax.analysis.tables import Table, cell
from pcsd_jax.analysis.teacher_quality import Changes, summarise_changes, teacher_table
from pcsd_jax.episodes import groups_of
from pcsd_jax.errors import UserError
from pcsd_jax.hardware import pod
from pcsd_jax.objective.methods import Method
from pcsd_jax.runs.episode_log import as_episode, read_records
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.identity import located
from pcsd_jax.settings import FREE_ON_RESUME, check_config, differing_keys, fixed_fields, override
from pcsd_jax.training.experiment import load_method

MOVABLE = ("model.path", "env.skills_dir", "env.template")  # Paths whose contents may have moved since the run.


def write_analyses(
    runs: Sequence[Workdir], out: Workdir, update: int | None = None, overrides: Mapping[str, Any] | None = None
) -> str:
    """Writes robustness.md and .json and two figures, for seeds of one setting. Returns the Markdown."""
    config = _with_overrides(_shared_config(runs), overrides or {})
    saved = [read_turns(run, update) for run in runs]
    gaps = [padded([item.turn.gap for item in turns]) for turns in saved]
    importable = located(runs[0], config)
    method, method_name = load_method(importable), Path(config.method).name
    weightings = _weightings(method, method_name)
    weigh = weigher(config, weightings)

    numbers: dict[str, Any] = {
        "runs": [str(run.path) for run in runs],
        "updates": sorted({number for run in runs for number in updates_to_read(run, update)}),
        "turns": sum(len(turns) for turns in saved),
        "tokens": sum(int(mask.sum()) for _, mask in gaps),
    }
    of_runs = f"{len(runs)} runs" if len(runs) > 1 else "1 run"
    source = (
        f"{numbers['turns']} turns ({numbers['tokens']} tokens) saved at updates "
        f"{', '.join(map(str, numbers['updates']))} of {of_runs} of {config.method}."
    )
    interval = f"95% t interval over {'the runs' if len(runs) > 1 else 'the draws'}"
    # With one run, only the spikes have an interval.
    caption_with_interval = f"{source} ± is the {interval}."
    caption = caption_with_interval if len(runs) > 1 else source
    text = note_on_own_weights(method, method_name, [item for turns in saved for item in turns])

    by_run = [describe_gaps(gap, mask) for gap, mask in gaps]
    statistics = {name: mean_interval([run[name] for run in by_run]) for name in by_run[0]}
    numbers["gaps"] = as_json(statistics)
    rows = [[name, cell(value, 1, "z.3f")] for name, value in statistics.items()]
    text += Table("Gaps", caption, ["Statistic", "Value"], rows).markdown() + "\n"

    spikes = summarise_spikes([spike_correlations(gap, mask, weigh) for gap, mask in gaps])
    numbers["spikes"] = as_json(spikes)
    pictures = {"spikes": figures.spikes({name: spikes[name] for name in weightings}, f"Mean and {interval}")}
    text += spike_table(spikes, caption_with_interval).markdown() + "\n"

    if config.teacher == "frozen":
        rescorer = Rescorer(importable, runs, weigh)
        changes = _of_shared_teachers([rescorer.changes(turns) for turns in saved])
        fits = summarise_changes(changes)
        numbers["teacher_quality"] = as_json(fits)
        all_turns = jax.tree.map(lambda *arrays: np.concatenate(arrays), *changes)
        pictures["teacher_quality"] = figures.teacher_quality(all_turns)
        text += teacher_table(fits, caption).markdown()
        if len(fits) == 1:
            text += "\nThe teacher reads the same text for all tasks, so no other task's could be tried.\n"
    else:
        text += "Teacher quality is not analysed: this teacher followed the policy, and its weights were not kept.\n"

    if pod.is_leader():
        out.write_json("robustness.json", numbers)
        out.write("robustness.md", (text + figures.save(pictures, out)).encode())
    return text


def read_turns(run: Workdir, update: int | None) -> list[TurnInGroup]:
    """The saved turns that have gaps. A turn has none if no teacher scored it, or if its step was skipped."""
    turns = []
    for number in updates_to_read(run, update):
        for group in groups_of([as_episode(record) for record in read_records(run, number)]):
            for episode in group:
                turns += [TurnInGroup(group, episode, turn) for turn in episode.turns if turn.gap is not None]
    if not turns:
        raise UserError(f"{run.path} saved no gaps. Give a run of a method with a teacher, such as pcsd or sdar.")
    return turns


def note_on_own_weights(method: Method, name: str, saved: Sequence[TurnInGroup]) -> str:
    """Says so if no row of the tables is what the method trained with."""
    weights = [item.turn.weight for item in saved if item.turn.weight is not None]
    if not weights:
        return f"The loss of {name} used no weights. The tables apply weightings to its gaps only for comparison.\n\n"
    if not method.weighting_reads_tokens:
        return ""
    logged = np.concatenate(weights)
    return (
        f"The weights of {name} depend on more than the gaps, so they cannot be computed again from changed gaps. The "
        "tables apply PCSD's and SDAR's weightings to its gaps only for comparison. The weights that it logged for "
        f"these turns have a mean of {logged.mean():.3f}, and range from {logged.min():.3f} to {logged.max():.3f}.\n\n"
    )


def _weightings(method: Method, name: str) -> dict[str, Callable]:
    """The method's own weighting, if it is a function of the gaps alone, and then PCSD's and SDAR's."""
    if method.weighting_reads_tokens or method.weighting in (None, *WEIGHTINGS.values()):
        return dict(WEIGHTINGS)
    return {name: method.weighting, **WEIGHTINGS}


def _of_shared_teachers(runs: Sequence[Changes]) -> list[Changes]:
    """Keeps the worse teachers that could be tried in every run."""
    shared = [teacher for teacher in runs[0] if all(teacher in run for run in runs)]
    return [{teacher: run[teacher] for teacher in shared} for run in runs]


def _shared_config(runs: Sequence[Workdir]) -> ConfigDict:
    configs = [run.config() for run in runs]
    for run, config in zip(runs, configs, strict=True):
        for name in differing_keys([fixed_fields(configs[0]), fixed_fields(config)]):
            if name != "seed":
                raise UserError(f"{runs[0].path} and {run.path} differ in {name}. Give seeds of one setting.")
    if len({config.seed for config in configs}) < len(runs):
        raise UserError("Two of these runs share their seed, and would count twice. Give only one of them.")
    return configs[0]


def _with_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """The results go by the run's name, so nothing that affects them may change."""
    check_config(override(config, overrides))
    if refused := sorted(overrides.keys() - FREE_ON_RESUME - set(MOVABLE)):
        raise UserError(
            f"The analyses use the run's own {refused[0]}. Drop that flag: only {', '.join(MOVABLE)} and the "
            "fields that a resume may change can be set."
        )
    return config
