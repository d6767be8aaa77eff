"""The text that a run prints: a line for each update, the reasons why it may not learn, and a closing summary."""

import datetime
import shlex
import statistics
from collections.abc import Sequence

from ml_collections import ConfigDict

from pcsd_jax.episodes import Episode, turns_of
from pcsd_jax.errors import command_line
from pcsd_jax.files import printable
from pcsd_jax.learning.samples import why_no_gradient
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import Metrics, main_measure

LINE_WIDTH = 120
OUTCOMES = {
    "success": {"train/success": "train {:.0%}", "val/success": "val {:.0%}"},
    "score": {"train/score": "score {:.3f}", "val/score": "val {:.3f}"},
}
# If the line is too wide, the last of these are left out.
DETAILS = {
    "train/failed": "failed {:.0f}",
    "steps/skipped": "skipped steps {:.0f}",
    "loss/total": "loss {:.3g}",
    "policy/kl": "KL {:z.3f}",
    "policy/entropy": "entropy {:.2f}",
    "train/valid_format": "format {:.0%}",
    "train/response_tokens": "length {:.0f}",
    "grad_norm": "grad {:.2f}",
    "distill/gap_mean": "gap {:.2f}",
    "speed/tokens_per_second": "{:,.0f} tokens/s",
}
FIRST_DETAILS = {"val/valid_format": "format {:.0%}", "val/response_tokens": "length {:.0f}"}
HIDDEN_AT_ZERO = ("train/failed", "steps/skipped")
MANY_PROMPTS, NEARLY_ALL_REPLIES = 0.2, 0.95  # A run warns if these shares are cut.


def line(rows: Sequence[Metrics], updates: int, measure: str = "success") -> str:
    """Describes the last row. Scripts, such as that of tpu_pod.py, know this line by its first two words."""
    row = {name: value for name, value in rows[-1].items() if value or name not in HIDDEN_AT_ZERO}
    forms = OUTCOMES[measure] | (DETAILS if row["update"] else FIRST_DETAILS)
    parts = [f"update {row['update']}/{updates}", *(forms[name].format(row[name]) for name in forms if name in row)]
    times = f"  {row['time/total']:.1f} s"
    if 0 < row["update"] < updates:
        recent = [x["time/total"] - x.get("time/compile", 0) for x in rows[-10:] if x["update"] > 0]
        times += f"  ETA {datetime.timedelta(seconds=round(statistics.mean(recent) * (updates - row['update'])))}"
    while len("  ".join(parts) + times) > LINE_WIDTH:
        parts.pop()
    return "  ".join(parts) + times


def obstacles(row: Metrics, episodes: Sequence[Episode], config: ConfigDict) -> list[str]:
    """Returns a warning for each reason why the update taught little or nothing."""
    warnings = []
    if row.get("train/valid_format") == 0:
        warnings.append(
            "No turn of this update had a valid format. Read the saved episodes, and check the model, the template "
            "and rollout.max_response_tokens."
        )
    if row.get("train/response_cut", 0) >= NEARLY_ALL_REPLIES:
        warnings.append(
            "Nearly all replies of this update were cut off. Unless they should learn to be shorter, raise "
            "rollout.max_response_tokens."
        )
    if row.get("train/prompt_cut", 0) > MANY_PROMPTS:
        warnings.append(
            "Over a fifth of this update's prompts were shortened to fit, so the model saw less history or only part "
            "of an observation. Raise rollout.max_prompt_tokens."
        )
    if row.get("train/mixed_groups") == 0:
        advice = _why_rewards_are_equal(row, config)
        warnings.append(f"No group of this update had any difference in reward, so reward teaches nothing. {advice}")
    if "steps/counted_tokens" in row and not row.get("grad_norm") and not row["steps/skipped"]:
        warnings.append(why_no_gradient(episodes, config, row["steps/counted_tokens"]))

    contexts = [view.context for turn in turns_of(episodes) for view in turn.views.values()]
    if not contexts and "loss/distillation" in row:
        warnings.append(
            "The method gave the teacher no turn of this update, so distillation teaches nothing. sdpo, for one, needs "
            "an episode that did well, or a last observation that is not empty."
        )
    if contexts and all(context.is_empty for context in contexts) and not config.teacher_path:
        warnings.append(
            "The teacher read nothing that the student did not, so it has nothing to teach. Give it skills or "
            f"privileged text, or another model in teacher_path. `{command_line('probe')}` shows what a teacher knows."
        )
    return warnings


def _why_rewards_are_equal(row: Metrics, config: ConfigDict) -> str:
    if row.get("train/unscored") == 1:
        return "No episode got a score. Check why the rewards give None."
    if config.reward.signal == "won" and row.get("train/success") == 0 and row["train/score"] > 0:
        return "No episode was won, but some scored: try --config.reward.signal=score."
    if row.get("train/prompt_cut", 0) > MANY_PROMPTS or row.get("train/response_cut", 0) >= NEARLY_ALL_REPLIES:
        return "Many prompts or replies were cut, so first raise the token limits of `rollout`."
    return (
        f"All episodes of a task had the same {main_measure([row], config)}. The tasks are too hard or too easy for "
        "this model, or env.max_turns or rollout.group_size is too small."
    )


def collapse_warning(update: int, signs: Sequence[str], workdir: Workdir) -> str:
    view = f"{command_line('view')} {shlex.quote(str(workdir.path))} --update={update}"
    return (
        f"Signs of a collapse in update {update}: {'; '.join(signs)}. If the updates caused this, lower "
        "train.learning_rate or raise loss.kl_coef, in a new run that can start_from this one's checkpoints/best. "
        f"All of this update's episodes are saved. Read them with: {view}"
    )


def summary(rows: Sequence[Metrics], episodes: Sequence[Episode], config: ConfigDict, workdir: Workdir) -> str:
    """Shows the best of the last validation's `episodes`, the result, and what to do next."""
    measure = main_measure(rows, config)
    example = max((x for x in episodes if not x.failure), key=lambda episode: episode.reward, default=None)
    lines = ["", *_episode_lines(example, measure), ""] if example else [""]
    if validated := [row for row in rows if f"val/{measure}" in row]:
        ends = [validated[0], validated[-1]] if len(validated) > 1 else validated
        lines.append(f"Validation {measure}: {', '.join(_result(row, measure, config) for row in ends)}.")
    lines.append(f"The log, metrics, episodes, checkpoints and TensorBoard events are in {workdir.path}")
    lines.append(f"Evaluate in full: {command_line('evaluate')} --workdir={shlex.quote(str(workdir.path))}")
    return "\n".join(lines)


def _episode_lines(episode: Episode, measure: str) -> list[str]:
    outcome = f"score {episode.score:.3f}" if measure == "score" else "won" if episode.won else "lost"
    lines = [f"A validation episode ({outcome}): {printable(episode.goal, 80)}"]
    results = [turn.observation for turn in episode.turns[1:]] + [episode.last_observation]
    for turn, result in zip(episode.turns, results, strict=False):
        lines.append(f"  > {printable(turn.action or '(no action)', 40):40} {printable(result, 70)}")
    return lines


def _result(row: Metrics, measure: str, config: ConfigDict) -> str:
    """Returns a phrase such as "38.3% before training"."""
    value = f"{row['val/score']:.3f}" if measure == "score" else f"{row['val/success']:.1%}"
    if row["update"] > 0:
        return f"{value} after update {row['update']}"
    return f"{value} at the start of this branch" if config.start_from else f"{value} before training"
