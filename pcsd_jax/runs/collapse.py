"""Recognises a collapsing policy from the metrics, by comparing each update with the ones before it.

The tests are relative, because a healthy run may start with few valid replies, and its length, entropy and KL all
drift. Each also needs a least absolute change, so that noise around a small value counts for nothing.

Learning also brings sudden changes: replies get short, entropy falls and the KL jumps. And one task on which the agent
gets stuck can fill an update with invalid turns. So those signs are ignored while the score keeps its gain.
"""

import statistics
from collections.abc import Sequence

from pcsd_jax.runs.metrics import Metrics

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
