"""The paper's two robustness analyses on a real model's gaps in real ALFWorld turns, without training.

    python benchmarks/real_gaps.py [--out=runs/real-gaps] [--config.model.path=MODEL] [--config.a.b=VALUE ...]

The model answers the first turn of one training game of each task type six times, without skills. For later turns too,
raise --config.env.max_turns. The same weights then score the responses as the teacher, as at the start of a run. The
gaps are saved with the results in OUT/MODEL.json, which spike_grid.py reads.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from measuring import SMALL_MODEL
from pcsd_jax.training.playing import open_player

from pcsd_jax.analysis.gaps import (
    NO_SKILLS,
    OTHER_SKILLS,
    describe_gaps,
    padded,
    spike_correlations,
    spike_table,
    summarise_changes,
    summarise_spikes,
    teacher_table,
    weigher,
    weight_changes,
)
from pcsd_jax.analysis.tables import as_json
from pcsd_jax.episodes import TEACHER, Context, Episode, turns_of
from pcsd_jax.errors import UserError
from pcsd_jax.hardware.devices import start_jax
from pcsd_jax.learning.scoring import Teacher
from pcsd_jax.rollout.task_source import Job, training_jobs
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.settings import load_config, parse_overrides
from pcsd_jax.training.experiment import Experiment, set_up

# On a CPU, prompts cost more than responses. So there are few prompts, and each is answered several times.
DEFAULTS = {
    "model.path": SMALL_MODEL,
    "model.dtype": "float32",
    "env.max_turns": 1,
    "env.actors": 1,
    "rollout.group_size": 6,
    "rollout.max_prompt_tokens": 1024,
    "rollout.max_response_tokens": 128,
    "rollout.slots": 8,
    "train.micro_tokens": 1536,
}


def one_group_of_each_type(experiment: Experiment) -> list[Job]:
    """Of each type, the first task in the order of training."""
    config, tasks = experiment.config, experiment.tasks("train")
    jobs = training_jobs(tasks, config.seed, 1, len(tasks), config.rollout.group_size)
    first_group: dict[str, int] = {}
    for job in jobs:
        first_group.setdefault(job.task.type, job.group)
    return [job for job in jobs if job.group == first_group[job.task.type]]


def teacher_contexts(experiment: Experiment, episode: Episode) -> dict[str, Context]:
    """The task's own skills, and the next skills in the library."""
    texts, own = experiment.skill_texts, experiment.skills_for(episode.task)
    other = texts[(texts.index(own) + 1) % len(texts)]
    return {TEACHER: Context(own), OTHER_SKILLS: Context(other)}


def measure_gaps(experiment: Experiment) -> dict[str, list[np.ndarray]]:
    """Each turn's gaps, under each of the teacher's contexts."""
    weights = experiment.load_frozen()
    programs = experiment.programs(weights)
    with open_player(experiment, programs.sampler) as player:
        episodes, _ = player.play(weights, one_group_of_each_type(experiment), experiment.config.rollout.temperature)
    for flag in ("prompt_cut", "response_cut", "valid_format"):
        print(f"{flag}: {np.mean([getattr(turn, flag) for turn in turns_of(episodes)]):.0%} of the turns", flush=True)
    contexts = {turn: teacher_contexts(experiment, episode) for episode in episodes for turn in episode.turns}
    views = Teacher(programs.teacher, experiment.chat, experiment.skill_texts, kept_prefixes=0).score(weights, contexts)
    return {
        name: [views[turn][name].logp - turn.sampler_logp for turn in turns_of(episodes)]
        for name in (TEACHER, OTHER_SKILLS)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--out", default="runs/real-gaps", metavar="DIR")
    flags, overrides = parser.parse_known_args()
    config = load_config("alfworld", DEFAULTS | parse_overrides(overrides))
    start_jax()
    gaps = measure_gaps(set_up(config))

    gap, mask = padded(gaps[TEACHER])
    other_gap, _ = padded(gaps[OTHER_SKILLS])
    weigh = weigher(config)
    statistics = describe_gaps(gap, mask)
    spikes = summarise_spikes([spike_correlations(gap, mask, weigh)])
    changes = {
        NO_SKILLS: weight_changes(gap, -gap, mask, weigh),  # Without skills the teacher is the student.
        OTHER_SKILLS: weight_changes(gap, other_gap - gap, mask, weigh),
    }
    fits = summarise_changes([changes])

    name = Path(config.model.path).name
    source = f"{len(gap)} turns ({mask.sum()} tokens) of {name}, up to turn {config.env.max_turns} of their games."
    print(source, ", ".join(f"{label} {value:.3f}" for label, value in statistics.items()), end="\n\n")
    print(spike_table(spikes, f"{source} ± is the 95% t interval over the draws.").markdown())
    print(teacher_table(fits, source).markdown())
    result = {"model": name, "gaps": statistics, "spikes": as_json(spikes), "teacher_quality": as_json(fits)}
    Workdir(flags.out).write_json(f"{name}.json", result | {"gaps_by_turn": [row.tolist() for row in gaps[TEACHER]]})


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
