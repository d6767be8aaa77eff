"""What a run prints: a line for each update, warnings, signs of a collapse, and a closing summary."""

import datetime
import shlex
import statistics
import time
from collections.abc import Sequence

from ml_collections import ConfigDict

from pcsd_jax.episodes import Episode
from pcsd_jax.errors import command_line
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import Metrics, main_measure

# Recognises a collapsing policy from the metrics, by comparing each update with the ones before it.
#
# The tests are relative, because a healthy run may start with few valid replies, and its length, entropy and KL all
# drift. Each also needs a least absolute change, so that noise around a small value counts for nothing.
#
# Learning also brings sudden changes: replies get short, entropy falls and the KL jumps. And one task on which the agent
# gets stuck can fill an update with invalid turns. So those signs are ignored while the score keeps its gain.


WINDOW = 10  # A metric's usual value is its median over this many earlier updates.
# Each pair is the least change from the usual value, and the multiple of that value which must be passed too.
FORMAT_FALL, FORMAT_FRACTION = 0.15, 0.65
KL_RISE, KL_FACTOR = 0.8, 2.0
ENTROPY_RISE, ENTROPY_FACTOR = 0.5, 2.0
ENTROPY_FALL, ENTROPY_FRACTION = 0.1, 0.2
LENGTH_CHANGE, LENGTH_FACTOR = 4.0, 2.0  # Up or down.
CUT_RISE = 0.5  # Of the share of replies that are cut off.
GAIN_FRACTION = 1 / 3  # The score of a few tasks is noisy, so only a fall to this share of its gain so far is real.
BROKEN_FORMAT_FRACTION = 1 / 3  # Valid format below this share of the usual one is a collapse at any score.


def new_signs(earlier: Sequence[Metrics], row: Metrics, first_kl: float | None = 0.0) -> list[str]:
    """A phrase for each sign of collapse that `row` shows and the updates just before it did not.

    `earlier` are the run's rows so far. `first_kl` is the KL before the first update, which is 0 unless the run is a
    branch, and None if it is unknown. The answer depends only on these, so a resumed run warns as an unbroken one does.
    """
    trained = [x for x in earlier if x["update"] > 0]
    recent = range(len(trained))[-WINDOW:]
    named = {kind for index in recent for kind in _signs(trained[:index], trained[index], first_kl)}
    return [phrase for kind, phrase in _signs(trained, row, first_kl).items() if kind not in named]


def _signs(earlier: Sequence[Metrics], row: Metrics, first_kl: float | None) -> dict[str, str]:
    def usual_and_now(name: str, before_first: float | None = None) -> tuple[float, float]:
        """A metric that has no history, or that this update lacks, counts as unchanged."""
        values = [x[name] for x in earlier[-WINDOW:] if name in x]
        if not values:
            values = [row.get(name, 0.0) if before_first is None else before_first]
        usual = statistics.median(values)
        return usual, row.get(name, usual)

    signs = {}
    usual, now = usual_and_now("train/valid_format")
    is_learning = _keeps_a_gain(earlier, row) and now >= BROKEN_FORMAT_FRACTION * usual
    if now < min(usual - FORMAT_FALL, FORMAT_FRACTION * usual) and not is_learning:
        signs["format"] = f"valid format fell from {usual:.0%} to {now:.0%}"

    usual, now = usual_and_now("train/response_cut")
    if now > usual + CUT_RISE:
        signs["cut"] = f"{now:.0%} of the replies were cut off at rollout.max_response_tokens"

    usual, now = usual_and_now("train/response_tokens")
    has_grown = now > max(usual + LENGTH_CHANGE, LENGTH_FACTOR * usual)
    has_shrunk = now < min(usual - LENGTH_CHANGE, usual / LENGTH_FACTOR)
    if has_grown or (has_shrunk and not is_learning):
        signs["length"] = f"the response length went from {usual:.0f} to {now:.0f} tokens"

    usual, now = usual_and_now("policy/entropy")
    if now > max(usual + ENTROPY_RISE, ENTROPY_FACTOR * usual):
        signs["entropy"] = f"entropy rose from {usual:.2f} to {now:.2f}"
    elif now < min(usual - ENTROPY_FALL, ENTROPY_FRACTION * usual) and not is_learning:
        signs["entropy"] = f"entropy fell from {usual:.2f} to {now:.2f}"

    usual, now = usual_and_now("policy/kl", first_kl)
    if now > max(usual + KL_RISE, KL_FACTOR * usual) and not is_learning:
        signs["kl"] = f"the KL from the original model jumped from {usual:.2f} to {now:.2f}"
    return signs


def _keeps_a_gain(earlier: Sequence[Metrics], row: Metrics) -> bool:
    """Whether the last few scores are above the first, and this update's has not lost most of the usual gain."""
    scores = [x["train/score"] for x in (*earlier, row) if "train/score" in x]
    if len(scores) < 2:
        return False
    lowest = min(scores[:-1])  # Gains count from here and not from 0, since rewards may be negative.
    gains = [score - lowest for score in scores]
    has_risen = statistics.mean(scores[1:][-3:]) > scores[0]
    return has_risen and gains[-1] >= GAIN_FRACTION * statistics.median(gains[:-1][-WINDOW:])


def has_collapsed(rows: Sequence[Metrics], first_kl: float | None = 0.0) -> bool:
    """Whether any update so far showed a sign."""
    trained = [row for row in rows if row["update"] > 0]
    return any(_signs(trained[:index], row, first_kl) for index, row in enumerate(trained))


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
