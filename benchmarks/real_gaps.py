"""The paper's analysis of spikes, on a real model's gaps in real ALFWorld turns, without training.

    python benchmarks/real_gaps.py [--out=runs/real-gaps] [--config.model.path=MODEL] [--config.a.b=VALUE ...]

The model answers the first turn of one training game of each task type six times, without skills. For later turns too,
raise --config.env.max_turns. The same weights then score the responses as the teacher, as at the start of a run. The
gaps are saved with the results in OUT/MODEL.json, which spike_grid.py reads.
"""

from pathlib import Path

import numpy as np
from measuring import SMALL_MODEL, flag_parser, run_script

from pcsd_jax import Trainer, load_config
from pcsd_jax.analysis.gaps import describe_gaps, spike_correlations, spike_table, summarise_spikes, weigher
from pcsd_jax.analysis.tables import as_json
from pcsd_jax.episodes import turns_of
from pcsd_jax.learning.samples import padded
from pcsd_jax.rollout.task_source import training_jobs
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.settings import parse_overrides

# On a CPU, prompts cost more than responses. So there are few prompts, and each is answered several times.
DEFAULTS = {
    "model.path": SMALL_MODEL,
    "model.dtype": "float32",
    "loss.kl_coef": 0,  # The reference's log-probs are not needed.
    "env.max_turns": 1,
    "env.actors": 1,
    "rollout.group_size": 6,
    "rollout.max_prompt_tokens": 1024,
    "rollout.max_response_tokens": 128,
    "rollout.slots": 8,
    "train.micro_tokens": 1536,
}


def measure_gaps(trainer: Trainer) -> list[np.ndarray]:
    """Plays a group of each type's first task in the order of training, and returns each turn's gaps."""
    config, tasks = trainer.config, trainer.environments.tasks("train")
    jobs = training_jobs(tasks, config.seed, 1, len(tasks), config.rollout.group_size)
    first_group = {job.task.type: job.group for job in reversed(jobs)}
    jobs = [job for job in jobs if job.group == first_group[job.task.type]]
    turns = turns_of(trainer.score(trainer.player.play(trainer.policy(), jobs, config.rollout.temperature)[0]))
    for flag in ("prompt_cut", "response_cut", "valid_format"):
        print(f"{flag}: {np.mean([getattr(turn, flag) for turn in turns]):.0%} of the turns", flush=True)
    return [turn.teacher_logp - turn.sampler_logp for turn in turns]


def main() -> None:
    parser = flag_parser(__doc__)
    parser.add_argument("--out", default="runs/real-gaps", metavar="DIR")
    flags, overrides = parser.parse_known_args()
    config = load_config("alfworld", DEFAULTS | parse_overrides(overrides))
    with Trainer(config) as trainer:
        gaps = measure_gaps(trainer)
    gap, mask = padded(gaps)
    statistics, spikes = describe_gaps(gap, mask), summarise_spikes([spike_correlations(gap, mask, weigher(config))])

    name = Path(config.model.path).name
    source = f"{len(gap)} turns ({mask.sum()} tokens) of {name}, up to turn {config.env.max_turns} of their games."
    print(source, ", ".join(f"{label} {value:.3f}" for label, value in statistics.items()), end="\n\n")
    print(spike_table(spikes, f"{source} ± is the 95% t interval over the draws.").markdown())
    result = {"model": name, "gaps": statistics, "spikes": as_json(spikes)}
    Workdir(flags.out).write_json(f"{name}.json", result | {"gaps_by_turn": [row.tolist() for row in gaps]})


if __name__ == "__main__":
    run_script(main)
