"""When does distillation help on the quickstart, and does PCSD's weighting matter?

    python launch/sweep.py --sweep=reward_and_teacher

This plan was committed before any of its runs.

Questions
1. Do `sdar` and `pcsd` beat `grpo`, with sparse reward and with plentiful reward?
2. Does `pcsd` beat `sdar`? The paper suggests so, most of all under an unreliable teacher.
3. What does an unreliable teacher cost each of the two?
4. Does the paper's coefficient do anything in a run this short? One more row tries it where it has the best chance.

Analysis
Each question is a list of differences in `comparisons`, paired by seed, with a 95% t interval. There are two outcomes:
success on valid_unseen after the last update, and the area under the curve of success on valid_seen. A difference
counts as found only if both of its intervals exclude 0 on the same side. Every difference is reported, and no run is
dropped. Only the seeds that all rows have finished are used.

Choices
No setting was piloted with any method; only the untrained model was measured. The learning rate is a fifth of the
quickstart's. Within 8 turns a third of the untrained model's groups have a win, and within 12 two thirds. Every type of
task can be won in 8 turns, though `pick_two` only without a wasted one.

The unreliable teacher reads the right skills, followed by the goal of another task, as if a retrieved example had been
pasted in. On the untrained model's turns, its gaps have a standard deviation of 2.1 against the good teacher's 0.24,
and a correlation of 0.06 with them. Another type's skills would not do: they only help the base model less.

In the gradient, coefficient × weight plays the part of an advantage. At the paper's 0.01 it is at most a hundredth of
a usual one, which a hundred optimiser steps are unlikely to show. At 0.3 the reward is still the larger term in a
group with a win, and the teacher matters in the other groups. Both methods get the same value.
"""

from pathlib import Path
from typing import Any

from pcsd_jax.configs import quickstart
from pcsd_jax.configs.sweeps import Sweep

COEFFICIENT = 0.3
# With fewer turns, the untrained model seldom wins. The limit holds in evaluation too.
REWARDS = {"sparse": {"env.max_turns": 8}, "plentiful": {"env.max_turns": 12}}
TEACHERS = {"good": {}, "unreliable": {"env.skills_dir": str(Path(__file__).with_name("misleading_skills"))}}
FOR_ALL_ROWS = {
    "train.learning_rate": 1e-4,
    "train.updates": 9,
    "eval.every": 3,
    "eval.episodes": 64,
    "checkpoint.every": 0,  # only after the last update
}

settings: dict[str, dict[str, Any]] = {}
comparisons = []
for reward, reward_fields in REWARDS.items():
    grpo = f"{reward} grpo"
    settings[grpo] = {"method": "grpo", **reward_fields}
    for teacher, teacher_fields in TEACHERS.items():
        sdar, pcsd = f"{reward} sdar {teacher}", f"{reward} pcsd {teacher}"
        settings[sdar] = {"method": "sdar", "pcsd.coef": COEFFICIENT, **reward_fields, **teacher_fields}
        settings[pcsd] = {"method": "pcsd", "pcsd.coef": COEFFICIENT, **reward_fields, **teacher_fields}
        comparisons += [(sdar, grpo), (pcsd, grpo), (pcsd, sdar)]  # Questions 1 and 2.
    for method in ("sdar", "pcsd"):
        comparisons.append((f"{reward} {method} unreliable", f"{reward} {method} good"))  # Question 3.
settings["sparse pcsd good coef=0.01"] = {"method": "pcsd", "pcsd.coef": 0.01, **REWARDS["sparse"]}
comparisons.append(("sparse pcsd good coef=0.01", "sparse grpo"))  # Question 4.

sweep = Sweep(
    configs=["quickstart"],
    by_environment={quickstart.get_config().env.name: FOR_ALL_ROWS},
    settings=settings,
    seeds=12,
    comparisons=comparisons,
    splits=["valid_unseen"],
    repeats=2,
)
