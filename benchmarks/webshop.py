"""WebShop's loading time, time per step and memory, each also as a share of its budget.

python benchmarks/webshop.py [--data_dir=DIR]
"""

import argparse
import collections
import json
import random
import statistics
import time

import psutil

LIVE_EPISODES, ROUNDS, MAX_STEPS = 256, 4, 15
BUDGETS = {"load_s": 5.0, "step_ms": 2.0, "memory_mb": 500.0}


def next_action(goal: str, admissible: tuple[str, ...], rng: random.Random) -> str:
    """Searches for the whole goal, a long query, on the first page and one time in four; else clicks."""
    if admissible[0].startswith("search") or rng.random() < 0.25:
        return f"search[{goal}]"
    return rng.choice(admissible)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", default="", help="a folder filled by launch/prepare.py webshop")
    data_dir = parser.parse_args().data_dir

    start = time.perf_counter()
    from pcsd_jax.envs.webshop import WebShop  # an actor pays for the imports too

    imported = time.perf_counter()
    webshop = WebShop(data_dir)
    loaded = time.perf_counter()

    rng, process = random.Random(0), psutil.Process()
    memory = [process.memory_info().rss]
    step_ms = collections.defaultdict(list)
    for _ in range(ROUNDS):
        games = [webshop.open(task) for task in rng.choices(webshop.tasks("train"), k=LIVE_EPISODES)]
        seen = [game.reset() for game in games]
        for _ in range(MAX_STEPS):
            for index, game in enumerate(games):
                if not seen[index].done:
                    action = next_action(seen[index].goal, seen[index].admissible, rng)
                    before = time.perf_counter()
                    seen[index] = game.step(action)
                    kind = "buy" if seen[index].done else action.partition("[")[0]
                    step_ms[kind].append(1e3 * (time.perf_counter() - before))
            memory.append(process.memory_info().rss)

    results = {
        "load_s": loaded - start,
        "imports_s": imported - start,
        "steps": sum(map(len, step_ms.values())),
        "step_ms": statistics.mean(ms for times in step_ms.values() for ms in times),
        **{f"{kind}_ms": statistics.mean(times) for kind, times in step_ms.items()},
        "memory_mb": max(memory) / 1e6,
        "memory_over_no_episodes": max(memory) / memory[0],
    }
    results |= {f"{name}_over_budget": results[name] / budget for name, budget in BUDGETS.items()}
    print(json.dumps({name: round(value, 3) for name, value in results.items()}))


if __name__ == "__main__":
    main()
