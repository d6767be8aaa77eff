"""How many tokens would be clipped only because the sampler and the trainer round differently in bfloat16?

    python benchmarks/old_logp.py [--config.a.b=VALUE ...]

SmolLM2-135M plays real ALFWorld turns. The trainer's forward pass then scores the responses with the same weights, so
the ratio to the sampler's probabilities would be exactly 1 without rounding. A ratio outside the clip range is counted
whatever the sign of the advantage, which makes the share an upper bound.
"""

import json
import sys

import numpy as np
from measuring import SMALL_MODEL
from pcsd_jax.training.playing import open_player

from pcsd_jax.episodes import turns_of
from pcsd_jax.errors import UserError
from pcsd_jax.hardware.devices import start_jax
from pcsd_jax.learning.packing import Row
from pcsd_jax.objective.losses import clip_range
from pcsd_jax.rollout.task_source import training_jobs
from pcsd_jax.settings import load_config, parse_overrides
from pcsd_jax.training.experiment import set_up

DEFAULTS = {
    "model.path": SMALL_MODEL,
    "model.dtype": "bfloat16",
    "env.max_turns": 1,
    "rollout.tasks": 4,
    "rollout.max_response_tokens": 96,
}


def main() -> None:
    config = load_config("alfworld", DEFAULTS | parse_overrides(sys.argv[1:]))
    start_jax()
    experiment = set_up(config)
    weights, rollout = experiment.load_frozen(), config.rollout
    programs = experiment.programs(weights)
    with open_player(experiment, programs.sampler) as player:
        jobs = training_jobs(experiment.tasks("train"), config.seed, 1, rollout.tasks, rollout.group_size)
        turns = turns_of(player.play(weights, jobs, rollout.temperature)[0])

    rows = {Row(turn.prompt_ids, turn.response_ids): turn for turn in turns}
    scores = programs.reference.score(programs.reference.prepare(weights), list(rows))
    differences = np.concatenate([scores[row].logp - turn.sampler_logp for row, turn in rows.items()])
    low, high = clip_range(config)
    result = {
        "hardware": experiment.plan.describe(),
        "tokens": len(differences),
        "clipped_share": float(np.mean((np.exp(differences) < low) | (np.exp(differences) > high))),
        "mean_difference": float(np.abs(differences).mean()),
        "p99_difference": float(np.percentile(np.abs(differences), 99)),
        "largest_difference": float(np.abs(differences).max()),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
