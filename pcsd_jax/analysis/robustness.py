"""Applies the paper's two robustness analyses, which `gaps.py` defines, to the episodes that runs saved."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.analysis import figures, gaps
from pcsd_jax.analysis.stored_runs import updates_to_read
from pcsd_jax.analysis.tables import Table, as_json, cell, markdown_text, mean_interval
from pcsd_jax.episodes import TEACHER, Context, Episode, groups_of
from pcsd_jax.errors import UserError
from pcsd_jax.hardware import pod
from pcsd_jax.learning.samples import padded
from pcsd_jax.learning.scoring import Teacher
from pcsd_jax.objective.controls import other_contexts
from pcsd_jax.objective.methods import placed_context
from pcsd_jax.runs import identity
from pcsd_jax.runs.episode_log import as_episode, read_records
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.settings import FREE_ON_RESUME, differing_keys, fixed_fields, override, resolved
from pcsd_jax.training.experiment import load_method, set_up
from pcsd_jax.training.programs import build_programs_for
from pcsd_jax.training.state import load_frozen

MOVABLE = ("model.path", "env.skills_dir", "env.template")  # These name contents that may have moved since the run.
Saved = dict[Any, tuple[Episode, Sequence[Episode]]]  # The saved turns that have gaps, with their episode and group.
Contexts = dict[Any, Context]  # What the teacher reads for each turn.


def write_analyses(
    runs: Sequence[Workdir], out: Workdir, update: int | None = None, overrides: Mapping[str, Any] | None = None
) -> str:
    """Writes robustness.md and .json and two figures, for seeds of one setting. Returns the Markdown."""
    config = _shared_config(runs, overrides or {})
    saved = [read_turns(run, update) for run in runs]
    by_run = [padded([turn.gap for turn in turns]) for turns in saved]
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

    if config.teacher == "frozen":
        changes = list(map(Rescorer(config, runs, weigh).changes, saved))
        changes = [{x: run[x] for x in changes[0] if all(x in other for other in changes)} for run in changes]
        numbers["teacher_quality"] = fits = gaps.summarise_changes(changes)
        pictures["teacher_quality"] = figures.teacher_quality(jax.tree.map(lambda *x: np.concatenate(x), *changes))
        tables.append(gaps.teacher_table(fits, caption))
    else:
        notes.append("Teacher quality is not analysed, since the run did not keep the teacher's weights.")

    text = "\n".join([*(table.markdown() for table in tables), *(f"{markdown_text(x)}\n" for x in notes)])
    if pod.is_leader():
        out.write_json("robustness.json", as_json(numbers))
        out.write("robustness.md", (text + figures.save(pictures, out)).encode())
    return text


def read_turns(run: Workdir, update: int | None) -> Saved:
    """A turn has no gaps if no teacher scored it, or if its step was skipped."""
    turns: Saved = {}
    for number in updates_to_read(run, update):
        for group in groups_of([as_episode(x) for x in read_records(run, number) if not x.get("failure")]):
            turns |= {turn: (x, group) for x in group for turn in x.turns if turn.gap is not None}
    if not turns:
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
        own, worse = _saved_contexts(saved) if self.experiment.method.views else self._skill_contexts(saved)
        (gap, mask), own_logp = padded([turn.gap for turn in saved]), self._logp(own)
        return {name: gaps.weight_changes(gap, self._logp(x) - own_logp, mask, self.weigh) for name, x in worse.items()}

    def _skill_contexts(self, saved: Saved) -> tuple[Contexts, dict[str, Contexts]]:
        """What the method's `context` makes of each task's own skills, and of worse ones."""
        environments, context = self.experiment.environments, self.experiment.method.context
        assert context  # The turns have gaps, so there was a teacher.

        def with_skills(skills: Callable[[Episode], str]) -> Contexts:
            texts = {turn: context(episode, group, skills(episode)) for turn, (episode, group) in saved.items()}
            return {turn: placed_context(text, self.experiment.config) for turn, text in texts.items()}

        own = {episode.task.id: Context(environments.skills_for(episode.task)) for episode, _ in saved.values()}
        worse = {"skills removed": with_skills(lambda episode: "")}
        if others := _exchanged(own, spare=list(map(Context, environments.skill_texts()))):
            worse["another type's skills"] = with_skills(lambda episode: others[episode.task.id].before_template)
        return with_skills(lambda episode: own[episode.task.id].before_template), worse

    def _logp(self, contexts: Contexts) -> np.ndarray:
        """The teacher's log-probs of the turns, as [turns, longest response]."""
        views = self.teacher.score(self.weights, {turn: {TEACHER: context} for turn, context in contexts.items()})
        return padded([views[turn][TEACHER].logp for turn in contexts])[0]


def _saved_contexts(saved: Saved) -> tuple[Contexts, dict[str, Contexts]]:
    """What the teacher read in training, and worse. `views` cannot be called again, since it may have had state."""
    own = {turn: turn.contexts[TEACHER] for turn in saved}
    worse = {"context removed": dict.fromkeys(own, Context())}
    # Going backwards leaves each task with the context of its first turn.
    if others := _exchanged({episode.task.id: own[turn] for turn, (episode, _) in reversed(saved.items())}):
        worse["another task's context"] = {turn: others[episode.task.id] for turn, (episode, _) in saved.items()}
    return own, worse


def _exchanged(by_task: Mapping[str, Context], spare: Sequence[Context] = ()) -> dict[str, Context]:
    """Another task's context for each task's id. It is empty unless every task can have one."""
    others = other_contexts(list(by_task.values()), spare)
    return {} if any(context.is_empty for context in others) else dict(zip(by_task, others, strict=True))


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
