"""A probe's findings as tables, and what they mean in plain words."""

import math
import textwrap

from pcsd_jax.analysis.intervals import Estimate
from pcsd_jax.analysis.probe.findings import MISMATCHED, STUDENT, Findings
from pcsd_jax.analysis.probe.gradients import POLICY, WHOLE
from pcsd_jax.analysis.tables import cell
from pcsd_jax.episodes import TEACHER

FEWEST_TASKS = 6  # With fewer, even a lead on every task would come by chance more than one time in twenty.


def format_findings(found: Findings) -> str:
    words = [textwrap.fill(text, 100, break_on_hyphens=False) for text in verdict(found)]
    return "\n\n".join(filter(None, [_success_table(found), _gap_table(found), _gradient_table(found), *words]))


def verdict(found: Findings) -> list[str]:
    """A paragraph on the teacher, and one on the gradients."""
    return [_on_teacher(found), _on_gradients(found)]


def _success_table(found: Findings) -> str:
    rollout = found.config.rollout
    lines = [
        f"{found.config.method}: {found.tasks} training tasks × {rollout.group_size} episodes at temperature "
        f"{rollout.temperature}. Rewards differ in {found.mixed_groups} of the student's groups.",
        f"{'':14}{'success':>9}{'95% interval':>15}{'score':>9}",
    ]
    for player in found.episodes:
        mean, low, high = found.success(player)
        assert low is not None and high is not None
        lines.append(
            f"{player:14}{100 * mean:9.1f}{f'{100 * low:.1f} - {100 * high:.1f}':>15}{found.score(player):9.3f}"
        )
    lines += [f"{f'{a} − {b}':22}{_lead(x, found)}" for (a, b), x in found.differences().items()]
    return "\n".join(lines)


def _gap_table(found: Findings) -> str:
    if not (gaps := found.gaps()):
        return ""
    lines = [
        "The gap: the teacher's log-prob minus the student's, on the student's tokens.",
        f"{'episodes':14}{'tokens':>9}{'mean':>9}{'sd':>9}{'lag-1 autocorrelation':>23}",
    ]
    for name, x in gaps.items():
        autocorrelation = _number(x.get("autocorrelation"), "z.2f")
        lines.append(f"{name:14}{x['tokens']:9}{x['mean']:z9.3f}{x['std']:9.3f}{autocorrelation:>23}")
    if difference := found.gap_difference():
        lines.append(f"won − lost, within a task: {cell(difference, 1, '+z.3f', seeds=1)}")
    return "\n".join(lines)


def _gradient_table(found: Findings) -> str:
    lines = [
        f"The gradients before clipping, over {found.steps} of training's mini-batches.",
        f"{'term':14}{'norm':>9}{'cosine with the policy term':>33}",
    ]
    lines += [f"{name:14}{x.norm:9.3g}{_number(x.cosine, 'z.2f'):>33}" for name, x in found.gradients.items()]
    return "\n".join(lines)


def _on_teacher(found: Findings) -> str:
    if found.reading == "no teacher":
        return f"{found.config.method} has no teacher, so only the student played."
    if found.reading == "after the episode":
        return (
            f"The context of {found.config.method} exists only after an episode, so its teacher cannot play. "
            + _on_hindsight(found)
        )
    if _teacher_is_student(found):
        return (
            "This teacher is not worth a run: it is the student's own model, and reads nothing that the student does "
            "not. Give it skills or privileged text, or name another model in teacher_path."
        )
    if found.tasks < FEWEST_TASKS:
        return f"These are too few tasks to judge the teacher by. Give --tasks={FEWEST_TASKS} or more."
    lead = found.differences()[TEACHER, STUDENT]
    if _sign(lead) > 0:
        return f"This teacher is worth a run: it leads the student by {_lead(lead, found)}. {_on_control(found)}"
    remedy, unproven = _remedy(found), "Nothing here shows that this teacher is worth a run"
    if _sign(lead) < 0:
        return f"This teacher is not worth a run: it plays worse than the student, by {_lead(lead, found)}. {remedy}"
    if lead.low == lead.high:
        return f"{unproven}: on every task it did just as well as the student. {remedy}"
    return (
        f"{unproven}: it differs from the student by {_lead(lead, found)}, which could be chance. More --tasks would "
        f"narrow that. {remedy}"
    )


def _on_control(found: Findings) -> str:
    if found.reading == "nothing":
        return "It reads no context, so the lead comes from its weights."
    if found.reading == "the same for every task":
        return "Every task has the same context, so the mismatched row repeats the teacher's, and is no control."
    lead = found.differences()[TEACHER, MISMATCHED]
    if _sign(lead) > 0:
        return f"The task's own context matters: it leads another task's by {_lead(lead, found)}."
    return "But it is not shown to do better with the task's own context than with another task's."


def _remedy(found: Findings) -> str:
    if found.reading == "nothing":
        return "It reads no context: try a stronger model, or a method that gives it skills or privileged text."
    same = "Every task has the same context, so there is no mismatched one. " * (found.reading != "by task")
    return f"{same}Try another text, or another teacher_place."


def _on_hindsight(found: Findings) -> str:
    if not found.gaps():
        return "It scored none of these turns, so there is nothing to judge it by. Try more --tasks."
    difference = found.gap_difference()
    if difference is None:
        return "No task has both a won and a lost episode that it scored, so the gap cannot judge it either."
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
    if POLICY not in gradients:
        return "The loss has no policy term, so there is no coefficient to balance against one."
    if gradients[POLICY].norm == 0:
        cause = "no group's rewards differ" if found.mixed_groups == 0 else "no turn in these mini-batches moves it"
        return (
            f"The policy's gradient is zero, because {cause}. No coefficient can be set against that. Try more "
            "--tasks, a larger rollout.group_size, or tasks that the student wins only sometimes."
        )
    if found.distillation is None:
        return "The loss has no term named distillation, so there is no coefficient to set."
    if _teacher_is_student(found):
        return "Distillation's gradient carries nothing from a teacher, so no coefficient would help."
    if factor is None:
        is_off = found.follows_coef and found.config.pcsd.coef == 0
        return f"Distillation's gradient is zero. {'Set pcsd.coef above 0 to measure it.' * is_off}".strip()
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
    if found.config.reward.signal == "won":
        return cell(difference, 100, "+z.1f", seeds=1, unit=" points")
    return cell(difference, 1, "+z.3f", seeds=1, unit=" in score")


def _number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)
