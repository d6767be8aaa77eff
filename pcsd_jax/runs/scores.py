"""Sums up an evaluation's episodes by task type. An episode is a record with `task`, `type`, `won` and `score`."""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

OVERALL = "Overall"
Records = Sequence[Mapping[str, Any]]


def by_type(records: Records, labels: Mapping[str, str]) -> dict[str, Records]:
    """The episodes under each task type's label, in the order of `labels`, and then all of them under OVERALL."""
    kinds = [*labels, *sorted({record["type"] for record in records})]
    parts: dict[str, Records] = {}
    for kind in kinds:
        if part := [record for record in records if record["type"] == kind]:
            parts[labels.get(kind, kind)] = part
    return parts | {OVERALL: records}


def summarise_records(records: Records, labels: Mapping[str, str]) -> dict[str, dict]:
    """Success with its 95% interval, pass@k and the mean score, for each task type and overall."""
    summary = {}
    for label, part in by_type(records, labels).items():
        by_task = collections.defaultdict(list)
        for record in part:
            by_task[record["task"]].append(record["won"])
        wins = np.array(list(by_task.values()))
        summary[label] = {
            "episodes": len(part),
            "success": float(wins.mean()),
            "interval": success_interval(wins),
            "score": float(np.mean([record["score"] for record in part])),
        }
        repeats = wins.shape[1]
        for k in range(2, repeats + 1):
            if k == repeats or k.bit_count() == 1:
                summary[label][f"pass@{k}"] = pass_at_k(wins, k)
    return summary


def pass_at_k(wins: np.ndarray, k: int) -> float:
    """The chance that k tries win a task at least once, estimated without bias from `wins` [tasks, repeats].

    For a task with c wins in n tries it is 1 − C(n − c, k) / C(n, k) (Chen et al., 2021, arXiv 2107.03374).
    """
    tries = wins.shape[1]
    return float(np.mean([1 - math.comb(tries - won, k) / math.comb(tries, k) for won in wins.sum(axis=1).tolist()]))


def success_interval(wins: np.ndarray) -> tuple[float, float]:
    """Wilson's 95% interval for the success rate p of `wins` [tasks, repeats].

    Repeats of one task are correlated, so the sample size is the effective one: tasks × p (1 − p) / v, where v is the
    variance of the tasks' own rates. It is kept between the number of tasks and the number of episodes.
    """
    tasks, rate, variance = len(wins), wins.mean(), wins.mean(axis=1).var()
    size = np.clip(tasks * rate * (1 - rate) / variance, tasks, wins.size) if variance > 0 else tasks
    z = statistics.NormalDist().inv_cdf(0.975)
    centre = (rate + z**2 / (2 * size)) / (1 + z**2 / size)
    half = z * np.sqrt(rate * (1 - rate) / size + z**2 / (4 * size**2)) / (1 + z**2 / size)
    return max(0.0, float(centre - half)), min(1.0, float(centre + half))
