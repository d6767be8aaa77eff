"""How much quicker is the fast ALFWorld engine than the official one, and how much memory do its games take?

python benchmarks/engine.py [--data_dir=DIR] [--games=4]
"""

import argparse
import contextlib
import importlib
import json
import random
import statistics
import sys
import time
from pathlib import Path

import psutil

from pcsd_jax.envs.alfworld import AlfWorld, open_game
from pcsd_jax.envs.alfworld.games import GAMES_FOLDER, GameState
from pcsd_jax.errors import UserError

STEPS = 50
LIVE_GAMES = 256
FAST_REPEATS = 9  # one episode is too short to time alone


def memory_mb(paths: list[Path], rng: random.Random) -> tuple[float, float]:
    """The size of the process with these games open and played, and how much of that they added."""
    before = psutil.Process().memory_info().rss
    games = [open_game(path, "fast") for path in paths]
    for game in games:
        state = game.reset()
        for _ in range(STEPS):
            state = game.step(rng.choice(state.admissible))
    after = psutil.Process().memory_info().rss
    return after / 1e6, (after - before) / 1e6


def episode(path: Path, engine: str) -> tuple[float, list[GameState]]:
    """CPU seconds to load a game and take random admissible actions, the same ones on either engine."""
    rng, start = random.Random(0), time.process_time()
    with contextlib.closing(open_game(path, engine)) as game:
        states = [game.reset()]
        for _ in range(STEPS):
            states.append(game.step(rng.choice(states[-1].admissible)))
    return time.process_time() - start, states


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", default="")
    parser.add_argument("--games", type=int, default=4, help="how many training games are timed")
    options = parser.parse_args()
    if options.games < 1:
        parser.error("--games must be at least 1")

    environment, rng = AlfWorld(options.data_dir, engine="fast"), random.Random(0)
    paths = [environment.folder / GAMES_FOLDER / task.id for task in environment.tasks("train")]
    process_mb, games_mb = memory_mb(rng.choices(paths, k=LIVE_GAMES), rng)  # before TextWorld is imported

    importlib.import_module("pcsd_jax.envs.alfworld.official")  # a cost per process, so not timed
    official, fast = [], []
    for path in rng.choices(paths, k=options.games):
        seconds, expected = episode(path, "official")
        repeats = [episode(path, "fast") for _ in range(FAST_REPEATS)]
        if any(states != expected for _, states in repeats):
            sys.exit(f"The engines disagree on {path}.")
        official.append(seconds)
        fast.append(statistics.mean(seconds for seconds, _ in repeats))
        print(f"{official[-1]:5.2f} s official, {fast[-1] * 1000:5.2f} ms fast: {path.parents[1].name}")

    result = {
        "official_seconds": round(statistics.mean(official), 2),
        "fast_seconds": round(statistics.mean(fast), 5),
        "speedup": round(sum(official) / sum(fast)),
        "least_speedup": round(min(slow / quick for slow, quick in zip(official, fast, strict=True))),
        "live_games": LIVE_GAMES,
        "games_mb": round(games_mb),
        "process_mb": round(process_mb),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
