"""An evaluation's result: its summary by task type, its file's name, and the table that is printed for it.

A result keeps a record of each episode, with its `task`, `type`, `won` and `score`.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pcsd_jax.episodes import Episode
from pcsd_jax.files import printable

OVERALL = "Overall"  # the mean over all episodes
TYPE_MEAN = "Mean of types"  # Each task type counts the same, as each source does in Search-QA's papers.
_TURNS = (
    "Of the turns: valid format {valid_format:.1%}, admissible action {admissible:.1%}, reply cut off "
    "{response_cut:.1%}, prompt cut {prompt_cut:.1%}. Mean reply: {response_tokens:.0f} tokens."
)
Records = Sequence[Mapping[str, Any]]


def episode_record(episode: Episode) -> dict[str, Any]:
    task, score = episode.task, None if episode.unscored else episode.score
    record = {"task": task.id, "type": task.type, "won": episode.won, "score": score, "turns": len(episode.turns)}
    return record | ({"failure": episode.failure} if episode.failure else {})


def outcomes_by_type(records: Records, labels: Mapping[str, str]) -> dict[str, dict[str, np.ma.MaskedArray]]:
    """The `success` and `score` [tasks, repeats] of each task type, in the order of `labels`, and then of OVERALL.

    There is no `success` if the user defined none. As in training's validation, a failed or unscored episode is not
    won, and an unscored one is masked in the score.
    """
    wins = [record["won"] for record in records if record["score"] is not None]
    fields = {"success": "won", "score": "score"} if wins and None not in wins else {"score": "score"}
    records = sorted(records, key=lambda record: record["task"])
    kinds = [*labels, *sorted({record["type"] for record in records})]
    parts = {labels.get(kind, kind): [x for x in records if x["type"] == kind] for kind in kinds} | {OVERALL: records}

    def values(part: Records, field: str) -> np.ma.MaskedArray:
        unscored = [field == "score" and x["score"] is None for x in part]
        flat: Any = np.ma.array([x[field] or 0 for x in part], float, mask=unscored)
        return flat.reshape(len({record["task"] for record in part}), -1)

    return {label: {name: values(x, field) for name, field in fields.items()} for label, x in parts.items() if x}


def mean_of_types(by_type: Mapping[str, Mapping[str, np.ma.MaskedArray]]) -> dict[str, float]:
    """Each measure's plain mean over the task types, if there are several and all have a value."""
    types = [outcomes for label, outcomes in by_type.items() if label != OVERALL]
    measures = [name for name in by_type[OVERALL] if len(types) > 1 and all(x[name].count() for x in types)]
    return {name: float(np.mean([x[name].mean() for x in types])) for name in measures}


def summarise_records(records: Records, labels: Mapping[str, str], greedy: bool = False) -> dict[str, dict]:
    """Success with its 95% interval, pass@k and the mean score, for each task type and overall.

    `greedy` repeats are all the same try, so they have no pass@k.
    """
    by_type, summary = outcomes_by_type(records, labels), dict[str, dict]()
    for label, outcomes in by_type.items():
        scores = outcomes["score"]
        summary[label] = {"episodes": scores.size, "score": float(scores.mean()) if scores.count() else None}
        if "success" in outcomes:
            wins = outcomes["success"]
            repeats = 1 if greedy else wins.shape[1]
            tries = [k for k in range(2, repeats + 1) if k == repeats or k.bit_count() == 1]
            summary[label] |= {"success": float(wins.mean()), "interval": success_interval(wins)}
            summary[label] |= {f"pass@{k}": pass_at_k(wins, k) for k in tries}
    summary[OVERALL] |= {
        "mean_of_types": mean_of_types(by_type),
        "failed": sum("failure" in record for record in records),
        "unscored": int(np.ma.count_masked(by_type[OVERALL]["score"])),
    }
    return summary


def pass_at_k(wins: np.ndarray, k: int) -> float:
    """The chance that k tries win a task at least once, estimated without bias from `wins` [tasks, repeats].

    For a task with c wins in n tries it is 1 − C(n − c, k) / C(n, k) (Chen et al., 2021, arXiv 2107.03374).
    """
    n = wins.shape[1]
    return float(np.mean([1 - math.comb(n - int(c), k) / math.comb(n, k) for c in wins.sum(axis=1)]))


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


def result_name(result: Mapping[str, Any]) -> str:
    """The stem of a result's files. A slash in the split's name must not make a folder."""
    name = f"{result['split'].replace('/', '%2F')}-update{result['update']}-x{result['repeats']}"
    return f"{name}-skills" if result["skills"] else name


def format_result(result: Mapping[str, Any]) -> str:
    overall = result["summary"][OVERALL]
    rates = [name for name in overall if name == "success" or name.startswith("pass@")]
    types = {label: row for label, row in result["summary"].items() if label != OVERALL}
    rows = types | {TYPE_MEAN: overall["mean_of_types"], OVERALL: overall}
    # A score from 0 to 1 is given out of 100 beside a success, as WebShop's papers give it.
    is_share = rates and all(0 <= (record["score"] or 0) <= 1 for record in result["episodes"])

    def cells(row: Mapping[str, Any]) -> dict[str, str]:
        shown = {"episodes": str(row.get("episodes", ""))}
        shown |= {name: f"{100 * row[name]:.1f}" if name in row else "" for name in rates}
        if rates:
            shown["95% interval"] = " - ".join(f"{100 * end:.1f}" for end in row.get("interval", ()))
        score = row.get("score")
        return shown | {"score": "" if score is None else f"{100 * score:.1f}" if is_share else f"{score:.3f}"}

    table = [("", list(cells(overall))), *((label, list(cells(row).values())) for label, row in rows.items() if row)]
    lines = [
        f"{result['split']}, {'with' if result['skills'] else 'without'} skills: {result['model']} after update "
        f"{result['update']}, each task {result['repeats']}× at temperature {result['temperature']}"
        + "".join(f", {name} {value}" for name, value in result["truncation"].items()),
        *(f"{label:14}" + "".join(f"{text:>14}" for text in texts) for label, texts in table),
    ]
    if overall["failed"] or overall["unscored"]:
        lines.append(f"{overall['failed']} episodes failed, and {overall['unscored']} got no score. None of them won.")
    if result["turns"]:
        lines.append(_TURNS.format_map(result["turns"]))
    lines += [f"Mean {name}: {value:.3g}" for name, value in result["metrics"].items()]
    return "\n".join(map(printable, lines))
