"""How long a rollout takes when every step waits, as it does for a judge, a sandbox or a web page.

    python benchmarks/slow_games.py

The bundled model plays 64 episodes of 6 turns in two actors. Waits are log-normal. No rollout can be shorter than the
waits of its slowest episode, so the result is its time as a multiple of those.
"""

import argparse
import json
import math
import random
import time
from pathlib import Path

from pcsd_jax.envs.protocol import Observation, Task

EPISODES, TURNS, ACTORS = 64, 6, 2
EXAMPLE = Path(__file__).resolve().parents[1] / "docs/examples/guess"


def waits(task: Task, mean: float) -> list[float]:
    dice = random.Random(task.id)
    return [mean * dice.lognormvariate(0, 1) / math.exp(0.5) for _ in range(TURNS)]


class SlowGame:
    def __init__(self, waits: list[float]) -> None:
        self.waits = waits

    def reset(self) -> Observation:
        return Observation("Wait.", f"{len(self.waits)} steps are left.", ("wait",))

    def step(self, action: str) -> Observation:
        time.sleep(self.waits.pop())
        return self.reset()

    def close(self) -> None:
        pass


class SlowGames:
    template, skills_dir, validation_splits = EXAMPLE / "prompt.txt", EXAMPLE / "skills", ("valid",)

    def __init__(self, mean_wait: float) -> None:
        self.mean_wait, self.type_labels = mean_wait, {"guess": "Slow"}

    def tasks(self, split: str) -> list[Task]:
        return [Task(f"{split}-{number}", "guess") for number in range(EPISODES)]

    def open(self, task: Task) -> SlowGame:
        return SlowGame(waits(task, 0 if task.id == "warm-up" else self.mean_wait))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=EPISODES // ACTORS, help="of each actor")
    parser.add_argument("--mean_wait", type=float, default=0.5, help="in seconds")
    flags = parser.parse_args()

    # Actors load this file too, and must not import JAX.
    from pcsd_jax.training.playing import open_player, playing_sampler

    from pcsd_jax.rollout.task_source import validation_jobs
    from pcsd_jax.settings import load_config
    from pcsd_jax.training.experiment import set_up

    fields = {"env.name": f"{__file__}:SlowGames", "env.max_turns": TURNS, "env.actors": ACTORS}
    fields |= {"rollout.threads": flags.threads, "rollout.max_response_tokens": 16}
    config = load_config(str(EXAMPLE / "config.py"), fields)
    with config.unlocked():
        config.env.mean_wait = flags.mean_wait
    experiment = set_up(config, trains=False)
    weights, tasks = experiment.load_frozen(), experiment.tasks("valid")
    with open_player(experiment, playing_sampler(experiment)) as player:
        player.play(weights, validation_jobs([Task("warm-up", "guess")], 0, 2 * player.sampler.slots), 1.0)
        start, cpu_start = time.perf_counter(), time.process_time()
        episodes, _ = player.play(weights, validation_jobs(tasks, 0, EPISODES), 1.0)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    slowest = max(sum(waits(task, flags.mean_wait)) for task in tasks)
    result = {"turns": sum(len(episode.turns) for episode in episodes), "seconds": seconds, "slowest_episode": slowest}
    print(json.dumps(result | {"trainer_cpu_seconds": cpu_seconds, "ratio": seconds / slowest}))


if __name__ == "__main__":
    main()
