"""Sums up what a probe found: as the figures that `--json` prints, as tables, and in plain words."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.analysis.tables import Estimate, Table, cell, mean_interval
from pcsd_jax.episodes import TEACHER, Episode, groups_of, has_success, turns_of
from pcsd_jax.learning.samples import gap_statistics
from pcsd_jax.runs.scores import OVERALL, episode_record, outcomes_by_type, success_interval

STUDENT, MISMATCHED = "student", "mismatched"
PLAYERS = STUDENT, TEACHER, MISMATCHED
PAIRS = (TEACHER, STUDENT), (MISMATCHED, STUDENT), (TEACHER, MISMATCHED)
POLICY = "policy"  # This is a term's name, as in the metric loss/policy.
FEWEST_TASKS = 6  # With fewer, even a lead on every task would come by chance more than one time in twenty.

# What the teacher reads.
Reading = Literal["no teacher", "after the episode", "nothing", "the same for every task", "by task"]


class Gradient(NamedTuple):
    norm: float  # the root mean square over the mini-batches
    cosine: float | None  # with the policy term's gradient; None if there is none, or if either is zero


class Findings(NamedTuple):
    config: ConfigDict
    reading: Reading
    episodes: Mapping[str, Sequence[Episode]]  # By player, all from the same jobs. The student's are scored.
    gradients: Mapping[str, Gradient]  # by term
    distillation: str | None  # the name of that term
    follows_coef: bool  # whether it is proportional to pcsd.coef
    why_no_gradient: str = ""  # the likely cause, in case the loss has none


def summarise(found: Findings) -> dict[str, Any]:
    """Returns all the figures and the verdict. What was not measured is None."""
    has_wins = has_success([episode for episodes in found.episodes.values() for episode in episodes])
    measure = "success" if has_wins and found.config.reward.signal == "won" else "score"
    groups = groups_of([x for x in found.episodes[STUDENT] if not x.failure and not x.unscored])
    summary: dict[str, Any] = {
        "method": found.config.method,
        "context": found.reading,
        "tasks": len(groups),
        "mixed_groups": sum(len({episode.reward for episode in group}) > 1 for group in groups),
        "measure": measure,
        **{name: dict.fromkeys(PLAYERS) for name in ("success", "intervals", "score")},
    }

    by_task = {}
    for player, episodes in found.episodes.items():
        records = [episode_record(x) | {"task": x.group} for x in episodes]  # A task may be drawn twice.
        outcomes = outcomes_by_type(records, {})[OVERALL]
        by_task[player] = outcomes.get(measure, outcomes["score"]).mean(axis=1)
        summary["score"][player] = float(np.ma.filled(outcomes["score"].mean(), np.nan))
        if has_wins and "success" in outcomes:
            summary["success"][player] = float(outcomes["success"].mean())
            summary["intervals"][player] = success_interval(outcomes["success"])
    pairs = [(a, b) for a, b in PAIRS if a in by_task and b in by_task]
    summary["differences"] = {f"{a} - {b}": mean_interval(np.ma.compressed(by_task[a] - by_task[b])) for a, b in pairs}
    summary |= _gaps(groups)

    # Distillation's gradient would be as large as the policy's if it were multiplied by this factor.
    norms = {name: gradient.norm for name, gradient in found.gradients.items() if 0 < gradient.norm < np.inf}
    factor = norms[POLICY] / norms[found.distillation] if POLICY in norms and found.distillation in norms else None
    summary |= {"gradients": found.gradients, "equalising_factor": factor}
    summary["equalising_coef"] = factor * found.config.pcsd.coef if factor and found.follows_coef else None
    return summary | {"verdict": _verdict(found, summary)}


def _gaps(groups: Sequence[Sequence[Episode]]) -> dict[str, Any]:
    """Compares the gaps of won and lost episodes. Without a success, a score above the group's mean wins."""
    parts: dict[str, list[np.ndarray]] = {"won": [], "lost": [], "all": []}
    within_tasks = []  # A task's difficulty drops out of these differences.
    for group in groups:
        mean = np.mean([episode.score for episode in group])
        winners = [x for x in group if (x.score > mean if x.won is None else x.won)]
        won, lost = (
            [turn.teacher_logp - turn.old_logp for turn in turns_of(episodes) if TEACHER in turn.views]
            for episodes in (winners, [x for x in group if x not in winners])
        )
        for name, gaps in (("won", won), ("lost", lost), ("all", won + lost)):
            parts[name] += gaps
        if won and lost:
            within_tasks.append(np.concatenate(won).mean() - np.concatenate(lost).mean())
    statistics = {name: {"tokens": sum(map(len, x))} | gap_statistics(x) for name, x in parts.items() if x}
    return {"gap": statistics, "gap_difference": mean_interval(within_tasks) if within_tasks else None}


def format_summary(summary: Mapping[str, Any]) -> str:
    rows = []
    for player, score in summary["score"].items():
        if score is not None:
            success, interval = summary["success"][player], summary["intervals"][player]
            shown = cell(Estimate(success, *interval), 100, ".1f", seeds=1) if interval else ""
            rows.append([player, shown, f"{score:.3f}"])
    for pair in summary["differences"]:
        rows.append([pair, *(_lead(summary, pair) if x == summary["measure"] else "" for x in ("success", "score"))])
    caption = f"Rewards differ in {summary['mixed_groups']} of the student's {summary['tasks']} groups."
    tables = [Table(summary["method"], f"{caption} Intervals are 95%.", ["player", "success", "score"], rows)]

    if summary["gap"]:
        rows = []
        for name, gap in summary["gap"].items():
            cells = [cell(Estimate(gap.get(x, np.nan))) for x in ("mean", "std", "autocorrelation")]
            rows.append([name, str(gap["tokens"]), *cells])
        if summary["gap_difference"]:
            rows.append(["won - lost, within a task", "", cell(summary["gap_difference"], 1, "+z.3f", seeds=1), "", ""])
        caption = "The gap is the teacher's log-prob minus the student's, on the student's tokens."
        tables.append(Table("Gaps", caption, ["episodes", "tokens", "mean", "sd", "lag-1 autocorrelation"], rows))

    rows = [
        [name, f"{norm:.3g}", "" if cosine is None else f"{cosine:z.2f}"]
        for name, (norm, cosine) in summary["gradients"].items()
    ]
    caption = "They are taken before clipping, over training's first mini-batches."
    tables.append(Table("Gradients", caption, ["term", "norm", "cosine with the policy term"], rows))
    return "\n".join([*(x.markdown() for x in tables), textwrap.fill(summary["verdict"], 100, break_on_hyphens=False)])


def _verdict(found: Findings, summary: Mapping[str, Any]) -> str:
    config, norms = found.config, {name: gradient.norm for name, gradient in found.gradients.items()}
    if not all(map(math.isfinite, norms.values())):
        return "A gradient is not finite, so training would skip its steps. Look for a NaN or an overflow in the loss."
    if not any(norms.values()):
        return f"This run would learn nothing, because its loss has no gradient. {found.why_no_gradient}"
    if found.reading == "no teacher":
        return f"{config.method} has no teacher, so only the student played."
    if found.reading == "nothing" and not (config.teacher_path or (config.start_from and config.teacher != "live")):
        return (
            "This teacher is not worth a run: it is the student's own model, and reads nothing that the student does "
            "not. Give it skills or privileged text, or name another model in teacher_path."
        )
    taught = [found.distillation] if found.distillation else norms.keys() - {"kl", "entropy"}
    if not any(norms[name] for name in taught):
        remedy = "Set pcsd.coef above 0." if config.pcsd.coef == 0 else found.why_no_gradient
        return f"This run would learn nothing from its teacher, whose part of the loss has no gradient. {remedy}"

    words = [_on_hindsight(summary) if found.reading == "after the episode" else _on_lead(summary)]
    if norms.get(POLICY) == 0:
        words.append("The policy's gradient is zero. Try more --tasks, or a larger group, so that rewards differ.")
    if factor := summary["equalising_factor"]:
        words.append(f"Distillation's gradient is {1 / factor:.2g} times the policy's.")
    if coef := summary["equalising_coef"]:
        words.append(f"The two would be equal at --config.pcsd.coef={coef:.2g} (now {config.pcsd.coef:g}).")
    return " ".join(words)


def _on_lead(summary: Mapping[str, Any]) -> str:
    if summary["tasks"] < FEWEST_TASKS:
        return f"These are too few tasks to judge the teacher by. Give --tasks={FEWEST_TASKS} or more."
    sign, lead = _sign(summary["differences"]["teacher - student"]), _lead(summary, "teacher - student")
    if sign < 0:
        return f"This teacher is not worth a run: it plays worse than the student, by {lead}."
    if sign == 0:
        return f"Nothing shows that this teacher is worth a run: its lead of {lead} could be chance. Try more --tasks."
    if summary["context"] != "by task":
        control = "Every task has the same context, so the mismatched row repeats the teacher's."
    elif _sign(summary["differences"]["teacher - mismatched"]) > 0:
        control = f"The task's own context matters: it leads another's by {_lead(summary, 'teacher - mismatched')}."
    else:
        control = "But it is not shown to do better with the task's own context than with another task's."
    return f"This teacher is worth a run: it leads the student by {lead}. {control}"


def _on_hindsight(summary: Mapping[str, Any]) -> str:
    meaning = {
        1: "It favours a task's won episodes over its lost ones, which is a good sign.",
        0: "Its gap is not shown to tell a task's won episodes from its lost ones. Try more --tasks.",
        -1: "It favours a task's lost episodes over its won ones, which is a bad sign.",
    }[_sign(summary["gap_difference"])]
    return f"{summary['method']} chooses its context after an episode, so its teacher cannot play. {meaning}"


def _sign(difference: Estimate | None) -> int:
    """Returns 1 or -1 if the whole interval is on that side of 0."""
    if difference is None or difference.low is None or difference.high is None:
        return 0
    return (difference.low > 0) - (difference.high < 0)


def _lead(summary: Mapping[str, Any], pair: str) -> str:
    if summary["measure"] == "success":
        return cell(summary["differences"][pair], 100, "+z.1f", seeds=1, unit=" points")
    return cell(summary["differences"][pair], 1, "+z.3f", seeds=1, unit=" in score")
