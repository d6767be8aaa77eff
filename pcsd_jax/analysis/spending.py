"""What a run had spent by each update, so that curves can be drawn against it."""

from collections.abc import Mapping, Sequence

import numpy as np


def with_spending(rows: Sequence[Mapping[str, float]], episodes: int) -> list[dict[str, float]]:
    """Adds running totals to the rows of a run with `episodes` in an update: `tokens` sampled to train, and `hours`."""
    tokens, hours = {0: 0.0}, {0: 0.0}  # by update
    for row in rows:
        update = int(row["update"])
        first_draw = episodes * row.get("train/turns", 0) * row.get("train/response_tokens", 0)
        tokens[update] = first_draw + row.get("refill/extra_tokens", 0)
        hours[update] = row.get("time/total", 0) / 3600
    totals = {"tokens": _running_total(tokens), "hours": _running_total(hours)}
    return [{**row, **{name: total[int(row["update"])] for name, total in totals.items()}} for row in rows]


def _running_total(by_update: Mapping[int, float]) -> list[float]:
    """An update whose row was lost counts like its neighbours."""
    return np.interp(range(max(by_update) + 1), list(by_update), list(by_update.values())).cumsum().tolist()
