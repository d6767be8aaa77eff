"""What a run prints: a line for each update, warnings, and a closing summary."""

import datetime
import shlex
import statistics
import time
from collections.abc import Sequence

from ml_collections import ConfigDict

from pcsd_jax.episodes import Episode
from pcsd_jax.paths import command_line
from pcsd_jax.runs.metrics import Metrics, main_measure
from pcsd_jax.runs.workdir import Workdir

OUTCOMES = {
    "success": {"train/success": "train {:.0%}", "val/success": "val {:.0%}"},
    "score": {"train/score": "train score {:.3f}", "val/score": "val score {:.3f}"},
}
DETAILS = {
    "loss/total": "loss {:.4f}",
    "grad_norm": "grad {:.2f}",
    "policy/kl": "KL {:z.3f}",
    "policy/entropy": "entropy {:.2f}",
    "distill/gap_mean": "gap {:.2f}",
    "train/valid_format": "valid format {:.0%}",
    "train/response_tokens": "length {:.0f}",
    "speed/tokens_per_second": "{:,.0f} tokens/s",
    "speed/peak_memory_gib": "memory {:.1f} GiB",
    "time/total": "{:.1f} s",
}


def line(rows: Sequence[Metrics], updates: int, measure: str = "success") -> str:
    """The last row. Scripts, such as that of tpu_pod.py, know this line by its first two words."""
    row = rows[-1]
    shown = OUTCOMES[measure] | DETAILS
    if "train/valid_format" not in row:  # Update 0 only validates.
        shown |= {"val/valid_format": "valid format {:.0%}", "val/response_tokens": "length {:.0f}"}
    parts = [f"update {row['update']}/{updates}", time.strftime("%H:%M:%S")]
    parts += [form.format(row[name]) for name, form in shown.items() if name in row]
    if row.get("steps/skipped"):
        parts.append(f"{row['steps/skipped']} non-finite steps skipped")
    if 0 < row["update"] < updates:
        recent = [x["time/total"] - x.get("time/compile", 0) for x in rows[-10:] if x["update"] > 0]
        seconds_left = statistics.mean(recent) * (updates - row["update"])
        parts.append(f"ETA {datetime.timedelta(seconds=round(seconds_left))}")
    return "  ".join(parts)


def warnings_for(row: Metrics, config: ConfigDict) -> list[str]:
    """Why the update could teach nothing, if the cause is not a collapse."""
    warnings = []
    if row["train/valid_format"] == 0:
        warnings.append(
            "No turn of this update had a valid format. Read the saved episodes, and check the model, the template "
            "and rollout.max_response_tokens."
        )
    if row.get("train/response_cut", 0) >= 0.95:
        warnings.append(
            "Nearly all replies of this update were cut off. Unless they should learn to be shorter, raise "
            "rollout.max_response_tokens."
        )
    if row["train/mixed_groups"] == 0:
        if config.reward.signal == "won" and row["train/success"] == 0 and row["train/score"] > 0:
            advice = "No episode was won, but some scored: try --config.reward.signal=score."
        else:
            advice = (
                f"All episodes of a task had the same {main_measure(config)}. The tasks are too hard or too easy for "
                "this model, or env.max_turns or rollout.group_size is too small."
            )
        warnings.append(f"No group of this update had any difference in reward, so reward teaches nothing. {advice}")
    return warnings


def collapse_warning(update: int, signs: Sequence[str], workdir: Workdir) -> str:
    view = f"{command_line('view')} {shlex.quote(str(workdir.path))} --update={update}"
    return (
        f"Signs of a collapse in update {update}: {'; '.join(signs)}. If the updates caused this, lower "
        "train.learning_rate or raise loss.kl_coef, in a new run that can start_from an earlier checkpoint. "
        f"All of this update's episodes are saved. Read them with: {view}"
    )


def printable(text: str, width: int = 100) -> str:
    """One line without control characters, which a terminal would obey."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= width else text[: width - 1] + "…"


def summary(rows: Sequence[Metrics], example: Episode | None, config: ConfigDict, workdir: Workdir) -> str:
    lines = [""]
    if example:
        lines += [*_episode_lines(example, config), ""]
    measure = main_measure(config)
    if validated := [row for row in rows if f"val/{measure}" in row]:
        ends = [validated[0], validated[-1]] if len(validated) > 1 else validated
        lines.append(f"Validation {measure}: {', '.join(_result(row, config) for row in ends)}.")
    lines.append(f"The log, metrics, episodes, checkpoints and TensorBoard events are in {workdir.path}")
    lines.append(f"Evaluate in full: {command_line('evaluate')} --workdir={shlex.quote(str(workdir.path))}")
    return "\n".join(lines)


def _episode_lines(episode: Episode, config: ConfigDict) -> list[str]:
    outcome = "won" if episode.won else "lost"
    if main_measure(config) == "score":
        outcome = f"score {episode.score:.3f}"
    lines = [f"A validation episode ({outcome}): {printable(episode.goal)}"]
    results = [turn.observation for turn in episode.turns[1:]] + [episode.last_observation]
    for turn, result in zip(episode.turns, results, strict=True):
        lines.append(f"  > {printable(turn.action or '(no action)', 40):40} {printable(result, 70)}")
    return lines


def _result(row: Metrics, config: ConfigDict) -> str:
    """Such as "38.3% before training". The first row need not be that of update 0, since rows can be lost."""
    value = f"{row['val/score']:.3f}" if main_measure(config) == "score" else f"{row['val/success']:.1%}"
    if row["update"] > 0:
        return f"{value} after update {row['update']}"
    return f"{value} at the start of this branch" if config.start_from else f"{value} before training"
