"""Applies the paper's two robustness analyses, which `gaps.py` defines, to the episodes that runs saved."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.analysis import figures, gaps
from pcsd_jax.analysis.stored_runs import updates_to_read
from pcsd_jax.analysis.tables import Table, as_json, cell, markdown_text, mean_interval
from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import TEACHER, Context
from pcsd_jax.errors import UserError
from pcsd_jax.hardware import pod
from pcsd_jax.learning.scoring import Teacher
from pcsd_jax.objective.controls import other_contexts
from pcsd_jax.objective.methods import Method, placed_context, skills_context
from pcsd_jax.runs import identity
from pcsd_jax.runs.episode_log import as_episode, read_records
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.settings import FREE_ON_RESUME, differing_keys, fixed_fields, override, resolved
from pcsd_jax.training.experiment import load_method, set_up
from pcsd_jax.training.programs import build_programs_for
from pcsd_jax.training.state import load_frozen

MOVABLE = ("model.path", "env.skills_dir", "env.template")  # These name contents that may have moved since the run.
Saved = dict[Any, Task]  # The saved turns that have gaps, each with its task.


def write_analyses(
    runs: Sequence[Workdir], out: Workdir, update: int | None = None, overrides: Mapping[str, Any] | None = None
) -> str:
    """Writes robustness.md and .json and two figures, for seeds of one setting. Returns the Markdown."""
    config = _shared_config(runs, overrides or {})
    saved = [read_turns(run, update) for run in runs]
    by_run = [gaps.padded([turn.gap for turn in turns]) for turns in saved]
    method, name = load_method(config), Path(config.method).name
    weightings = dict(gaps.WEIGHTINGS)
    if method.weighting and not method.weighting_reads_tokens and method.weighting not in weightings.values():
        weightings = {name: method.weighting} | weightings
    weigh = gaps.weigher(config, weightings)

    numbers: dict[str, Any] = {
        "runs": [str(run.path) for run in runs],
        "updates": sorted({number for run in runs for number in updates_to_read(run, update)}),
        "turns": sum(len(turns) for turns in saved),
        "tokens": sum(int(mask.sum()) for _, mask in by_run),
    }
    source = (
        f"The data are {numbers['turns']} turns ({numbers['tokens']} tokens), saved at updates "
        f"{', '.join(map(str, numbers['updates']))} of {len(runs)} run{'s' * (len(runs) > 1)} of {name}."
    )
    interval = f"95% t interval over the {'runs' if len(runs) > 1 else 'draws'}"
    with_interval = f"{source} ± is the {interval}."
    caption = with_interval if len(runs) > 1 else source  # With one run, only the spikes have an interval.

    described = [gaps.describe_gaps(gap, mask) for gap, mask in by_run]
    numbers["gaps"] = statistics = {x: mean_interval([run[x] for run in described]) for x in described[0]}
    numbers["spikes"] = spikes = gaps.summarise_spikes([gaps.spike_correlations(*run, weigh) for run in by_run])
    pictures = {"spikes": figures.spikes({x: spikes[x] for x in weightings}, f"Mean and {interval}")}
    tables = [
        Table("Gaps", caption, ["Statistic", "Value"], [[x, cell(value)] for x, value in statistics.items()]),
        gaps.spike_table(spikes, with_interval),
    ]
    notes = []
    if method.weighting_reads_tokens or all(turn.weight is None for turns in saved for turn in turns):
        notes.append(f"No row is what {name} trained with. The weightings get its gaps only for comparison.")

    # The first release saved no contexts, which can be made again only where they are the skills.
    knows_contexts = _reads_skills(method) or all(turn.contexts for turns in saved for turn in turns)
    if config.teacher == "frozen" and knows_contexts:
        changes = list(map(Rescorer(config, runs, weigh).changes, saved))
        changes = [{x: run[x] for x in changes[0] if all(x in other for other in changes)} for run in changes]
        numbers["teacher_quality"] = fits = gaps.summarise_changes(changes)
        pictures["teacher_quality"] = figures.teacher_quality(jax.tree.map(lambda *x: np.concatenate(x), *changes))
        tables.append(gaps.teacher_table(fits, caption))
    else:
        notes.append("Teacher quality is not analysed, since the run did not keep the teacher's weights or contexts.")

    text = "\n".join([*(table.markdown() for table in tables), *(f"{markdown_text(x)}\n" for x in notes)])
    if pod.is_leader():
        out.write_json("robustness.json", as_json(numbers))
        out.write("robustness.md", (text + figures.save(pictures, out)).encode())
    return text


def read_turns(run: Workdir, update: int | None) -> Saved:
    """A turn has no gaps if no teacher scored it, or if its step was skipped."""
    episodes = [as_episode(x) for number in updates_to_read(run, update) for x in read_records(run, number)]
    if not (turns := {turn: x.task for x in episodes for turn in x.turns if turn.gap is not None}):
        raise UserError(f"{run.path} saved no gaps. Give a run of a method with a teacher, such as pcsd or sdar.")
    return turns


class Rescorer:
    """Scores saved turns again with the frozen teacher of `runs`, which is given a worse context."""

    def __init__(self, config: ConfigDict, runs: Sequence[Workdir], weigh: gaps.Weigh) -> None:
        self.experiment = experiment = set_up(config, workdir=runs[0])
        _require_unchanged(runs, experiment.fingerprints(), ("skills", "model", "teacher"))
        environments = experiment.environments
        frozen = load_frozen(experiment.plan, experiment.tensors, experiment.start)
        scorer = build_programs_for(experiment, frozen).teacher
        self.weigh, self.weights = weigh, experiment.load_teacher(frozen)
        self.teacher = Teacher(scorer, environments.chat, environments.skill_texts(), kept_prefixes=0)

    def changes(self, saved: Saved) -> gaps.Changes:
        config, environments = self.experiment.config, self.experiment.environments
        if _reads_skills(self.experiment.method):
            removed, exchanged = "skills removed", "another type's skills"
            own = {turn: placed_context(environments.skills_for(task), config) for turn, task in saved.items()}
            spare = [placed_context(text, config) for text in environments.skill_texts()]
        else:
            removed, exchanged = "context removed", "another task's context"
            own, spare = {turn: turn.contexts[TEACHER] for turn in saved}, []

        worse = {removed: dict.fromkeys(own, Context())}
        by_task = {task.id: own[turn] for turn, task in saved.items()}
        others = dict(zip(by_task, other_contexts(list(by_task.values()), spare), strict=True))
        if not any(context.is_empty for context in others.values()):
            worse[exchanged] = {turn: others[task.id] for turn, task in saved.items()}

        (gap, mask), own_logp = gaps.padded([turn.gap for turn in saved]), self._logp(own)
        return {name: gaps.weight_changes(gap, self._logp(x) - own_logp, mask, self.weigh) for name, x in worse.items()}

    def _logp(self, contexts: Mapping[Any, Context]) -> np.ndarray:
        """The teacher's log-probs of the turns, as [turns, longest response]."""
        views = self.teacher.score(self.weights, {turn: {TEACHER: context} for turn, context in contexts.items()})
        return gaps.padded([views[turn][TEACHER].logp for turn in contexts])[0]


def _reads_skills(method: Method) -> bool:
    return method.context is skills_context and not method.views


def _shared_config(runs: Sequence[Workdir], overrides: Mapping[str, Any]) -> ConfigDict:
    """The results go by the runs' name, so `overrides` may only say where something has moved to."""
    configs = [run.config() for run in runs]
    for run, other in zip(runs, configs, strict=True):
        if differing := [x for x in differing_keys([fixed_fields(configs[0]), fixed_fields(other)]) if x != "seed"]:
            raise UserError(f"{runs[0].path} and {run.path} differ in {differing[0]}. Give seeds of one setting.")
    if len({config.seed for config in configs}) < len(runs):
        raise UserError("Two of these runs share their seed, and would count twice. Give only one of them.")

    config = identity.located(runs[0], resolved(override(runs[0].config(), overrides)))
    code = identity.code_fingerprints(config)
    for name in sorted(overrides.keys() - FREE_ON_RESUME - {*MOVABLE}):
        if f"{name}_code" not in code or not configs[0][name].endswith(":" + config[name].rpartition(":")[2]):
            raise UserError(f"The analyses use the run's own {name}. A flag may only say where a file has moved to.")
    _require_unchanged(runs, code, ("method_code", "method_modules"))
    return config


def _require_unchanged(runs: Sequence[Workdir], now: Mapping[str, str], names: Sequence[str]) -> None:
    for run in runs:
        for name in identity.differing_fingerprints(identity.stored_fingerprints(run), now):
            if name in names:
                raise UserError(f"The contents of the {name} have changed since {run.path} ran. Restore them.")
