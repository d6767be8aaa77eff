"""What a probe found: its statistics, its tables, and what they mean in plain words."""

import dataclasses
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.analysis.tables import Estimate, Table, as_json, cell, mean_interval
from pcsd_jax.episodes import TEACHER, Episode, groups_of, has_success, turns_of
from pcsd_jax.learning.samples import gap_statistics
from pcsd_jax.runs.scores import OVERALL, episode_record, outcomes_by_type, success_interval

STUDENT, MISMATCHED = "student", "mismatched"
PLAYERS = STUDENT, TEACHER, MISMATCHED
PAIRS = (TEACHER, STUDENT), (MISMATCHED, STUDENT), (TEACHER, MISMATCHED)
POLICY, WHOLE = "policy", "total"  # These are terms' names, as in the metrics loss/NAME.
FEWEST_TASKS = 6  # With fewer, even a lead on every task would come by chance more than one time in twenty.

# What the teacher reads.
Reading = Literal["no teacher", "after the episode", "nothing", "the same for every task", "by task"]


class Gradient(NamedTuple):
    norm: float  # the root mean square over the mini-batches
    cosine: float | None  # with the policy term's gradient; None if there is none, or if either is zero


@dataclasses.dataclass(frozen=True)
class Findings:
    config: ConfigDict
    reading: Reading
    episodes: Mapping[str, Sequence[Episode]]  # By player, all from the same jobs. The student's are scored.
    gradients: Mapping[str, Gradient]  # by term
    steps: int  # the mini-batches behind them
    distillation: str | None  # the name of that term
    follows_coef: bool  # whether it is proportional to pcsd.coef
    why_no_gradient: str = ""  # the likely cause, in case the loss has none

    @property
    def groups(self) -> list[list[Episode]]:
        """The student's episodes that have a reward to compare."""
        return groups_of([x for x in self.episodes[STUDENT] if not x.failure and not x.unscored])

    @property
    def mixed_groups(self) -> int:
        return sum(len({episode.reward for episode in group}) > 1 for group in self.groups)

    @property
    def has_success(self) -> bool:
        return has_success([episode for episodes in self.episodes.values() for episode in episodes])

    @property
    def measure(self) -> str:
        """What the reward counts."""
        return "success" if self.has_success and self.config.reward.signal == "won" else "score"

    def success(self, player: str) -> Estimate | None:
        wins = self._outcomes(player).get("success") if self.has_success else None
        return None if wins is None else Estimate(float(wins.mean()), *success_interval(wins))

    def score(self, player: str) -> float:
        return float(np.ma.filled(self._outcomes(player)["score"].mean(), np.nan))

    def differences(self) -> dict[tuple[str, str], Estimate]:
        """They are paired by task."""
        outcomes = {player: self._outcomes(player) for player in self.episodes}
        by_task = {player: x.get(self.measure, x["score"]).mean(axis=1) for player, x in outcomes.items()}
        paired = {(a, b): np.ma.compressed(by_task[a] - by_task[b]) for a, b in PAIRS if {a, b} <= by_task.keys()}
        return {pair: mean_interval(x) if len(x) else Estimate(math.nan) for pair, x in paired.items()}

    def gaps(self) -> dict[str, dict[str, float]]:
        """Statistics of the tokens that the teacher scored, in the student's won, lost and all episodes."""
        parts: dict[str, list[np.ndarray]] = {"won": [], "lost": []}
        for won, lost in map(self._gaps_by_outcome, self.groups):
            parts["won"] += won
            parts["lost"] += lost
        parts["all"] = parts["won"] + parts["lost"]
        return {name: {"tokens": sum(map(len, x))} | gap_statistics(x) for name, x in parts.items() if x}

    def gap_difference(self) -> Estimate | None:
        """The mean gap on a task's won episodes minus that on its lost ones. A task's difficulty drops out."""
        mixed = [(won, lost) for won, lost in map(self._gaps_by_outcome, self.groups) if won and lost]
        return mean_interval([np.concatenate(a).mean() - np.concatenate(b).mean() for a, b in mixed]) if mixed else None

    def equalising_factor(self) -> float | None:
        """What distillation would have to be multiplied by, for its gradient to be as large as the policy's."""
        if self.distillation is None or POLICY not in self.gradients:
            return None
        policy, distillation = self.gradients[POLICY].norm, self.gradients[self.distillation].norm
        return policy / distillation if 0 < policy < np.inf and 0 < distillation < np.inf else None

    def equalising_coef(self) -> float | None:
        factor = self.equalising_factor()
        return factor * self.config.pcsd.coef if factor and self.follows_coef else None

    def as_json(self) -> dict[str, Any]:
        """What was not measured, or is not finite, is null."""
        success = {player: self.success(player) if player in self.episodes else None for player in PLAYERS}
        content = {
            "method": self.config.method,
            "context": self.reading,
            "tasks": len(self.groups),
            "mixed_groups": self.mixed_groups,
            "success": {player: x and x.mean for player, x in success.items()},
            "intervals": {player: x and x[1:] for player, x in success.items()},
            "score": {player: self.score(player) if player in self.episodes else None for player in PLAYERS},
            "differences": {f"{a} - {b}": x for (a, b), x in self.differences().items()},
            "gap": self.gaps(),
            "gap_difference": self.gap_difference(),
            "gradients": self.gradients,
            "equalising_factor": self.equalising_factor(),
            "equalising_coef": self.equalising_coef(),
            "verdict": " ".join(verdict(self)),
        }
        return as_json(content)

    def _outcomes(self, player: str) -> dict[str, np.ma.MaskedArray]:
        records = [episode_record(x) | {"task": x.group} for x in self.episodes[player]]  # A task may be drawn twice.
        return outcomes_by_type(records, {})[OVERALL]

    def _gaps_by_outcome(self, group: Sequence[Episode]) -> list[list[np.ndarray]]:
        """The gaps of the won and of the lost episodes. Without a success, a score above the group's mean wins."""
        mean = np.mean([episode.score for episode in group])
        won = [x for x in group if (x.score > mean if x.won is None else x.won)]
        parts = won, [x for x in group if x not in won]
        return [[x.teacher_logp - x.old_logp for x in turns_of(part) if TEACHER in x.views] for part in parts]


def format_findings(found: Findings) -> str:
    rollout = found.config.rollout
    caption = (
        f"{len(found.groups)} training tasks × {rollout.group_size} episodes at temperature {rollout.temperature}. "
        f"Rewards differ in {found.mixed_groups} of the student's groups. Intervals are 95%."
    )
    rows = [[x, _shown(found.success(x), 100, ".1f"), f"{found.score(x):.3f}"] for x in found.episodes]
    for (first, second), lead in found.differences().items():
        cells = [_lead(lead, found) * (name == found.measure) for name in ("success", "score")]
        rows.append([f"{first} − {second}", *cells])
    tables = [Table(found.config.method, caption, ["player", "success", "score"], rows)]

    if gaps := found.gaps():
        caption = "The gap is the teacher's log-prob minus the student's, on the student's tokens."
        caption += " An episode counts as won if it scores above its group's mean." * (not found.has_success)
        rows = [
            [
                name,
                str(x["tokens"]),
                *(cell(Estimate(x.get(key, np.nan))) for key in ("mean", "std", "autocorrelation")),
            ]
            for name, x in gaps.items()
        ]
        rows.append(["won − lost, within a task", "", _shown(found.gap_difference(), 1, "+z.3f"), "", ""])
        tables.append(Table("Gaps", caption, ["episodes", "tokens", "mean", "sd", "lag-1 autocorrelation"], rows))

    caption = f"They are taken before clipping, over {found.steps} of training's mini-batches."
    rows = [
        [name, f"{x.norm:.3g}", "" if x.cosine is None else f"{x.cosine:z.2f}"] for name, x in found.gradients.items()
    ]
    tables.append(Table("Gradients", caption, ["term", "norm", "cosine with the policy term"], rows))
    words = [textwrap.fill(text, 100, break_on_hyphens=False) for text in verdict(found)]
    return "\n".join(table.markdown() for table in tables) + "\n" + "\n\n".join(words)


def verdict(found: Findings) -> list[str]:
    """A paragraph on the teacher, and one on the gradients."""
    if all(gradient.norm == 0 for gradient in found.gradients.values()):
        return [f"This run would learn nothing, because its loss has no gradient. {found.why_no_gradient}"]
    return [_on_teacher(found), _on_gradients(found)]


def _on_teacher(found: Findings) -> str:
    method = found.config.method
    if found.reading == "no teacher":
        return f"{method} has no teacher, so only the student played."
    if _teacher_is_student(found):
        return (
            "This teacher is not worth a run: it is the student's own model, and reads nothing that the student does "
            "not. Give it skills or privileged text, or name another model in teacher_path."
        )
    taught = [found.distillation] if found.distillation else found.gradients.keys() - {"kl", "entropy"}
    if not any(found.gradients[name].norm for name in taught):
        remedy = "Set pcsd.coef above 0." if found.config.pcsd.coef == 0 else found.why_no_gradient
        return f"This run would learn nothing from its teacher, whose part of the loss has no gradient. {remedy}"
    if found.reading == "after the episode":
        return f"{method} chooses its context after an episode, so its teacher cannot play. {_on_hindsight(found)}"
    if len(found.groups) < FEWEST_TASKS:
        return f"These are too few tasks to judge the teacher by. Give --tasks={FEWEST_TASKS} or more."

    lead = found.differences()[TEACHER, STUDENT]
    if _sign(lead) > 0:
        return f"This teacher is worth a run: it leads the student by {_lead(lead, found)}. {_on_control(found)}"
    unproven, remedy = "Nothing here shows that this teacher is worth a run", "Try another text or teacher_place."
    if found.reading == "nothing":
        remedy = "It reads no context: try a stronger model, or a method that gives it skills or privileged text."
    if _sign(lead) < 0:
        return f"This teacher is not worth a run: it plays worse than the student, by {_lead(lead, found)}. {remedy}"
    if lead.low == lead.high:
        return f"{unproven}: on every task it did just as well as the student. {remedy}"
    return f"{unproven}: its lead of {_lead(lead, found)} could be chance. More --tasks would narrow that. {remedy}"


def _on_control(found: Findings) -> str:
    if found.reading == "nothing":
        return "It reads no context, so the lead comes from its weights."
    if found.reading == "the same for every task":
        return "Every task has the same context, so the mismatched row repeats the teacher's, and is no control."
    lead = found.differences()[TEACHER, MISMATCHED]
    if _sign(lead) > 0:
        return f"The task's own context matters: it leads another task's by {_lead(lead, found)}."
    return "But it is not shown to do better with the task's own context than with another task's."


def _on_hindsight(found: Findings) -> str:
    if (difference := found.gap_difference()) is None:
        return "No task has both a won and a lost episode that it scored, so the gap cannot judge it. Try more --tasks."
    return {
        1: "It favours a task's won episodes over its lost ones, which is a good sign.",
        0: "Its gap is not shown to tell a task's won episodes from its lost ones.",
        -1: "It favours a task's lost episodes over its won ones, which is a bad sign.",
    }[_sign(difference)]


def _on_gradients(found: Findings) -> str:
    gradients, factor = found.gradients, found.equalising_factor()
    if not all(math.isfinite(x.norm) for x in gradients.values()):
        return "A gradient is not finite, so training would skip its steps. Look for a NaN or an overflow in the loss."
    if list(gradients) == [WHOLE]:
        return "The loss is one function, so only its whole gradient is shown. Write it as a Sum to compare its terms."
    if POLICY in gradients and gradients[POLICY].norm == 0:
        cause = "no group's rewards differ" if found.mixed_groups == 0 else "no turn in these mini-batches moves it"
        return (
            f"The policy's gradient is zero, because {cause}. No coefficient can be set against that. Try more "
            "--tasks, a larger rollout.group_size, or tasks that the student wins only sometimes."
        )
    if factor is None or _teacher_is_student(found):
        return "There is no coefficient to set, since that takes a policy term and a distillation term that teaches."
    size = f"Distillation's gradient is {1 / factor:.2g} times the policy's."
    if coef := found.equalising_coef():
        return f"{size} The two would be equal at --config.pcsd.coef={coef:.2g} (now {found.config.pcsd.coef:g})."
    return f"{size} The two would be equal with the term multiplied by {factor:.2g}. pcsd.coef does not do that."


def _teacher_is_student(found: Findings) -> bool:
    config = found.config
    has_other_weights = config.teacher_path or (config.start_from and config.teacher != "live")
    return found.reading == "nothing" and not has_other_weights


def _sign(difference: Estimate) -> int:
    """1 or -1 if the whole interval is on that side of 0."""
    if difference.low is None or difference.high is None:
        return 0
    return (difference.low > 0) - (difference.high < 0)


def _lead(difference: Estimate, found: Findings) -> str:
    if found.measure == "success":
        return cell(difference, 100, "+z.1f", seeds=1, unit=" points")
    return cell(difference, 1, "+z.3f", seeds=1, unit=" in score")


def _shown(estimate: Estimate | None, scale: float, form: str) -> str:
    return cell(estimate, scale, form, seeds=1) if estimate else ""
