"""How long a data set of many rows takes from its config to its first update's tasks, and the memory that it takes.

The trainer holds the rows. An actor should not, so one is measured after it has scored a reply to each of those tasks.

    python benchmarks/dataset_start.py [ROWS]
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import psutil

from pcsd_jax.envs.protocol import Task
from pcsd_jax.rollout.actors import Actors
from pcsd_jax.rollout.game_server import Move
from pcsd_jax.rollout.task_source import training_tasks
from pcsd_jax.settings import load_config
from pcsd_jax.training.environments import env_options
from pcsd_jax.training.experiment import Experiment, set_up

EXAMPLE = Path(__file__).parents[1] / "docs/examples/capitals.py"


def actor_bytes(experiment: Experiment, tasks: list[Task]) -> int:
    env = experiment.config.env
    with Actors({"": (env.name, env_options(experiment.config))}, 1, env.timeout) as actors:
        for task in tasks:
            actors.start(task.id, task)
            actors.result(task.id)
            actors.act(task.id, Move("A reply."))
            actors.result(task.id)
        (actor,) = psutil.Process().children()
        return actor.memory_info().rss


def main(rows: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.jsonl"
        with path.open("w") as file:
            for number in range(rows):
                file.write(json.dumps({"country": f"land {number} " * 15, "capital": f"town {number} " * 8}) + "\n")
        config = load_config(str(EXAMPLE), {"env.train_data": str(path), "model.path": "quickstart"})
        start, start_cpu = time.perf_counter(), time.process_time()
        experiment = set_up(config)
        experiment.fingerprints()
        tasks = training_tasks(experiment.environments.tasks("train"), config.seed, 1, config.rollout.tasks)
        print(
            f"{rows:,} rows, {path.stat().st_size / 1e6:.0f} MB: {time.perf_counter() - start:.1f} s, "
            f"{time.process_time() - start_cpu:.1f} s of CPU, "
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB at the peak"
        )
        print(f"An actor holds {actor_bytes(experiment, tasks) / 2**20:.0f} MiB.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
