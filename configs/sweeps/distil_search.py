"""The plan of the study in docs/results.md, and its first step: the same search for each method's coefficient.

    python launch/sweep.py --sweep=distil_search
    python launch/sweep.py --sweep=distil_quickstart
    python launch/sweep.py --sweep=distil_reading

The plan for each task was committed before any run on it. Only the search's choices were filled in later,
and the reading task's seeds were raised from 3 to 8, in one step, since three gave intervals of ±20 points.

Questions
1. With a good teacher, does each of `sdar`, `pcsd`, `opd` and `pcsd_full` beat `grpo`?
2. Does `pcsd` beat each of the other three?
3. What does a misleading teacher cost each method? This is asked on the quickstart only.
4. Does the gain need the task's own context? The control is a teacher that reads another task's. On the reading task,
   where a run costs far more, only `pcsd` gets one.

Search
Equal coefficients are not equal gradients, so each method tries all of GRID, with a good teacher, on seeds from 100.
It keeps the coefficient with the highest mean success on the quickstart's valid_seen, or of two equal ones the smaller.
The reading task takes the same coefficients, since a search there would cost more than its comparison.

Comparison
The quickstart has seeds 0 to 9, and the reading task 0 to 7. The outcome is success after the last update, on all of
valid_unseen or of the held-out articles. Each question is a list of differences, paired by seed, and one counts as
found if its 95% t interval excludes 0. Every difference is reported, and no run is dropped.

Settings
Both tasks stop early, since at their ceilings all methods would look alike. The quickstart has the sparse reward and
the low learning rate of reward_and_teacher.py, which also describes the misleading teacher.
"""

from collections.abc import Mapping
from typing import Any

from pcsd_jax.configs import quickstart, reading
from pcsd_jax.configs.sweeps import Sweep

METHODS = ("sdar", "pcsd", "opd", "pcsd_full")
GRID = (0.2, 1.0, 5.0)
CHOSEN = {"sdar": 1.0, "pcsd": 1.0, "opd": 5.0, "pcsd_full": 5.0}
FOR_ALL_ROWS: dict[str, dict[str, Any]] = {
    quickstart.get_config().env.name: {
        "env.max_turns": 8,
        "train.learning_rate": 1e-4,
        "train.updates": 9,
        "eval.every": 3,
        "eval.episodes": 32,
        "checkpoint.every": 0,  # only after the last update
    },
    reading.get_config().env.name: {"train.updates": 5, "eval.every": 0, "eval.episodes": 8, "checkpoint.every": 0},
}


def comparison(config: str, other_teachers: Mapping[tuple[str, str], dict], **sweep_fields: Any) -> Sweep:
    """The second step on one task. `other_teachers` has the fields of each (method, name of a teacher)."""
    settings: dict[str, dict[str, Any]] = {"grpo": {"method": "grpo"}}
    settings |= {method: {"method": method, "pcsd.coef": CHOSEN[method]} for method in METHODS}
    differences = [("pcsd", method) for method in METHODS if method != "pcsd"]
    for (method, teacher), fields in other_teachers.items():
        settings[f"{method} {teacher}"] = settings[method] | fields
        differences.append((f"{method} {teacher}", method))
    return Sweep(
        [config], settings, by_environment=FOR_ALL_ROWS, against=["grpo"], comparisons=differences, **sweep_fields
    )


def controls(*methods: str) -> dict[tuple[str, str], dict]:
    return {(method, "control"): {"method": f"pcsd_jax.objective.controls:{method}"} for method in methods}


sweep = Sweep(
    configs=["quickstart"],
    by_environment=FOR_ALL_ROWS,
    settings={f"{method} {coef}": {"method": method, "pcsd.coef": coef} for method in METHODS for coef in GRID},
    seeds=3,
    first_seed=100,
)
