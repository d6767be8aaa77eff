"""How many tokens would be clipped only because the sampler and the trainer round differently in bfloat16?

    python benchmarks/old_logp.py [--config.a.b=VALUE ...]

SmolLM2-135M plays real ALFWorld turns. The trainer's forward pass then scores the responses with the same weights, so
the ratio to the sampler's probabilities would be exactly 1 without rounding. A ratio outside the clip range is counted
whatever the sign of the advantage, which makes the share an upper bound.
"""

import json
import sys

import numpy as np
from measuring import SMALL_MODEL, run_script

from pcsd_jax import Trainer, load_config
from pcsd_jax.episodes import turns_of
from pcsd_jax.objective.losses import clip_range
from pcsd_jax.settings import parse_overrides

DEFAULTS = {
    "model.path": SMALL_MODEL,
    "model.dtype": "bfloat16",
    "method": "grpo",
    "loss.kl_coef": 0,
    "train.old_logp": "recompute",
    "env.max_turns": 1,
    "rollout.tasks": 4,
    "rollout.max_response_tokens": 96,
}


def main() -> None:
    config = load_config("alfworld", DEFAULTS | parse_overrides(sys.argv[1:]))
    with Trainer(config) as trainer:
        turns = turns_of(trainer.score(trainer.play()))
    differences = np.concatenate([turn.old_logp - turn.sampler_logp for turn in turns])
    low, high = clip_range(config)
    result = {
        "hardware": trainer.experiment.plan.describe(),
        "tokens": len(differences),
        "clipped_share": float(np.mean((np.exp(differences) < low) | (np.exp(differences) > high))),
        "mean_difference": float(np.abs(differences).mean()),
        "p99_difference": float(np.percentile(np.abs(differences), 99)),
        "largest_difference": float(np.abs(differences).max()),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    run_script(main)
