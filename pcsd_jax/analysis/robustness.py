"""Applies the paper's two robustness analyses, which `gaps.py` defines, to the episodes that runs saved."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.analysis import figures, gaps
from pcsd_jax.analysis.stored_runs import updates_to_read
from pcsd_jax.analysis.tables import Table, as_json, cell, markdown_text, mean_interval
from pcsd_jax.episodes import TEACHER, Context, Episode, Turn, groups_of
from pcsd_jax.errors import UserError
from pcsd_jax.hardware import pod
from pcsd_jax.learning.scoring import Teacher
from pcsd_jax.objective.controls import other_contexts
from pcsd_jax.objective.methods import Method, placed_context
from pcsd_jax.runs import identity
from pcsd_jax.runs.episode_log import as_episode, read_records
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.settings import FREE_ON_RESUME, differing_keys, fixed_fields, override, resolved
from pcsd_jax.training.experiment import load_method, set_up
from pcsd_jax.training.programs import build_programs_for
from pcsd_jax.training.state import load_frozen

MOVABLE = ("model.path", "env.skills_dir", "env.template")  # These name contents that may have moved since the run.
Contexts = dict[Turn, Context]  # What the teacher reads for each turn.


class TurnInGroup(NamedTuple):
    """A saved turn that has gaps, with what a method may look at to make the teacher's context."""

    group: Sequence[Episode]
    episode: Episode
    turn: Any  # a SavedTurn


def write_analyses(
    runs: Sequence[Workdir], out: Workdir, update: int | None = None, overrides: Mapping[str, Any] | None = None
) -> str:
    """Writes robustness.md and .json and two figures, for seeds of one setting. Returns the Markdown."""
    config = _shared_config(runs, overrides or {})
    saved = [read_turns(run, update) for run in runs]
    by_run = [gaps.padded([item.turn.gap for item in turns]) for turns in saved]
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
    notes = [note_on_own_weights(method, name, [item for turns in saved for item in turns])]

    if config.teacher == "frozen":
        changes = list(map(Rescorer(config, runs, weigh).changes, saved))
        changes = [{x: run[x] for x in changes[0] if all(x in other for other in changes)} for run in changes]
        numbers["teacher_quality"] = fits = gaps.summarise_changes(changes)
        pictures["teacher_quality"] = figures.teacher_quality(jax.tree.map(lambda *x: np.concatenate(x), *changes))
        tables.append(gaps.teacher_table(fits, caption))
        if len(fits) == 1:
            notes.append("The teacher reads the same text for all tasks, so no other task's could be tried.")
    else:
        notes.append(
            "Teacher quality is not analysed: this teacher followed the policy, and its weights were not kept."
        )

    text = "\n".join([*(table.markdown() for table in tables), *(f"{markdown_text(x)}\n" for x in notes if x)])
    if pod.is_leader():
        out.write_json("robustness.json", as_json(numbers))
        out.write("robustness.md", (text + figures.save(pictures, out)).encode())
    return text


def read_turns(run: Workdir, update: int | None) -> list[TurnInGroup]:
    """The saved turns that have gaps. A turn has none if no teacher scored it, or if its step was skipped."""
    turns = []
    for number in updates_to_read(run, update):
        for group in groups_of([as_episode(x) for x in read_records(run, number) if not x.get("failure")]):
            turns += [TurnInGroup(group, x, turn) for x in group for turn in x.turns if turn.gap is not None]
    if not turns:
        raise UserError(f"{run.path} saved no gaps. Give a run of a method with a teacher, such as pcsd or sdar.")
    return turns


def note_on_own_weights(method: Method, name: str, saved: Sequence[TurnInGroup]) -> str:
    """Says so if no row of the tables is what the method trained with."""
    weights = [item.turn.weight for item in saved if item.turn.weight is not None]
    compared = "The tables apply PCSD's and SDAR's weightings to its gaps only for comparison."
    if not weights:
        return f"The loss of {name} used no weights. {compared}"
    if not method.weighting_reads_tokens:
        return ""
    logged = np.concatenate(weights)
    return (
        f"The weights of {name} depend on more than the gaps, so they cannot be computed again. {compared} Its logged "
        f"weights have a mean of {logged.mean():.3f}, and range from {logged.min():.3f} to {logged.max():.3f}."
    )


class Rescorer:
    """Scores saved turns again with the frozen teacher of `runs`, which is given a worse context."""

    def __init__(self, config: ConfigDict, runs: Sequence[Workdir], weigh: gaps.Weigh) -> None:
        self.experiment = experiment = set_up(config, workdir=runs[0])
        _require_unchanged(runs, experiment.fingerprints(), ("skills", "model", "teacher"))
        frozen, environments = (
            load_frozen(experiment.plan, experiment.tensors, experiment.start),
            experiment.environments,
        )
        scorer = build_programs_for(experiment, frozen).teacher
        self.weigh, self.weights = weigh, experiment.load_teacher(frozen)
        self.teacher = Teacher(scorer, environments.chat, environments.skill_texts(), kept_prefixes=0)

    def changes(self, saved: Sequence[TurnInGroup]) -> gaps.Changes:
        gap, mask = gaps.padded([item.turn.gap for item in saved])
        own, worse = saved_contexts(saved) if self.experiment.method.views else self._skill_contexts(saved)
        own_logp = self._logp(own)
        return {name: gaps.weight_changes(gap, self._logp(x) - own_logp, mask, self.weigh) for name, x in worse.items()}

    def _skill_contexts(self, saved: Sequence[TurnInGroup]) -> tuple[Contexts, dict[str, Contexts]]:
        """What the method's `context` makes of each task's own skills, and of worse ones."""
        environments, context = self.experiment.environments, self.experiment.method.context
        assert context  # The turns have gaps, so there was a teacher.

        def with_skills(skills: Callable[[Episode], str]) -> Contexts:
            texts = {turn: context(episode, group, skills(episode)) for group, episode, turn in saved}
            return {turn: placed_context(text, self.experiment.config) for turn, text in texts.items()}

        own = {item.episode.task.id: Context(environments.skills_for(item.episode.task)) for item in saved}
        worse = {gaps.NO_SKILLS: with_skills(lambda episode: "")}
        if others := _exchanged(own, spare=list(map(Context, environments.skill_texts()))):
            worse[gaps.OTHER_SKILLS] = with_skills(lambda episode: others[episode.task.id].before_template)
        return with_skills(lambda episode: own[episode.task.id].before_template), worse

    def _logp(self, contexts: Contexts) -> np.ndarray:
        """The teacher's log-probs, as [turns, longest response]."""
        views = self.teacher.score(self.weights, {turn: {TEACHER: context} for turn, context in contexts.items()})
        return gaps.padded([views[turn][TEACHER].logp for turn in contexts])[0]


def saved_contexts(saved: Sequence[TurnInGroup]) -> tuple[Contexts, dict[str, Contexts]]:
    """What the teacher read in training, and worse. `views` cannot be called again, since it may have had state."""
    own = {item.turn: item.turn.contexts[TEACHER] for item in saved}
    worse = {"context removed": dict.fromkeys(own, Context())}
    # Going backwards leaves each task with the context of its first turn.
    if others := _exchanged({item.episode.task.id: own[item.turn] for item in reversed(saved)}):
        worse["another task's context"] = {item.turn: others[item.episode.task.id] for item in saved}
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
