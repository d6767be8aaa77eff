"""Does a process stay the same size while it plays many games on the official engine?

python benchmarks/official_soak.py [--data_dir=DIR] [--games=300]
"""

import argparse
import collections
import gc
import json
import random
import tempfile
from pathlib import Path

import psutil

from pcsd_jax.envs.alfworld import AlfWorld
from pcsd_jax.envs.protocol import Game


def measure(temp_dir: Path) -> dict[str, float]:
    gc.collect()
    process = psutil.Process()
    # A planner's file is deleted once it is loaded, but takes up disk for as long as it is mapped.
    planners = {region.path for region in process.memory_maps() if "libdownward" in region.path}
    return {
        "memory_mb": round(process.memory_info().rss / 1e6, 1),
        "open_files": process.num_fds(),
        "temp_bytes": sum(path.stat().st_size for path in temp_dir.rglob("*")),
        "planner_copies": len(planners),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", default="")
    parser.add_argument("--games", type=int, default=300)
    parser.add_argument("--open_games", type=int, default=2, help="how many are open at a time")
    parser.add_argument("--steps", type=int, default=5, help="random actions in each game")
    options = parser.parse_args()

    environment = AlfWorld(options.data_dir, engine="official")
    rng = random.Random(0)
    open_games: collections.deque[Game] = collections.deque()
    samples = []
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        for played, task in enumerate(rng.sample(environment.tasks("train"), options.games), start=1):
            if len(open_games) == options.open_games:
                open_games.popleft().close()
            open_games.append(game := environment.open(task))
            observation = game.reset()
            for _ in range(options.steps):
                observation = game.step(rng.choice(observation.admissible))
            if played % max(1, options.games // 10) == 0:
                samples.append({"games": played, **measure(Path(tempfile.gettempdir()))})
                print(samples[-1], flush=True)

    early, last = samples[len(samples) // 4], samples[-1]  # the first games warm up the allocator
    ratio = round(last["memory_mb"] / early["memory_mb"], 3)
    print(json.dumps({"memory_ratio": ratio, "early": early, "last": last}))


if __name__ == "__main__":
    main()
