"""How long 128 agents that each make 10 calls take, beside the same episodes as a game.

Both play once to compile, and then in turn. The agents use the openai client, and the two must sample the same tokens.

    python benchmarks/agent_calls.py [MODEL [REPLY_TOKENS [REPEATS]]]
"""

import contextlib
import statistics
import sys
import time

import psutil
from ml_collections import ConfigDict

import pcsd_jax as pcsd
from pcsd_jax.configs import base, reading

EPISODES, CALLS, MORE = 128, 10, "Go on."
ROWS = [{"question": f"Count from {number}."} for number in range(16)]


def agent(row: dict, endpoint) -> float:
    from openai import OpenAI

    messages = [{"role": "user", "content": row["question"]}]
    with OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        for _ in range(CALLS):
            reply = client.chat.completions.create(model=endpoint.model, messages=messages).choices[0].message
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": MORE}]
    return 0.0


class Game:
    """It serves as the environment too."""

    validation_splits, type_labels = ("valid",), {}

    def tasks(self, split: str) -> list[pcsd.Task]:
        return [pcsd.Task(f"{split}/{n}", "row", prompt=(("user", x["question"]),)) for n, x in enumerate(ROWS)]

    def open(self, task: pcsd.Task) -> "Game":
        return self

    def reset(self) -> pcsd.Observation:
        return self.step("")

    def step(self, action: str) -> pcsd.Observation:
        return pcsd.Observation("", MORE, ())

    def close(self) -> None:
        pass


def configs(model: str, reply_tokens: int) -> dict[str, ConfigDict]:
    game, agents = base.get_config(), pcsd.load_config("agent")
    game.env.name = Game
    agents.env.update(agent=agent, train_data=ROWS, valid_data=[{"question": "Stop."}])
    for config in (game, agents):
        config.model.path, config.method = model, "grpo"
        config.env.update(dialogue="chat", max_turns=CALLS)
        config.rollout.update(tasks=len(ROWS), group_size=EPISODES // len(ROWS), max_response_tokens=reply_tokens)
        config.rollout.max_prompt_tokens = 128 + CALLS * (reply_tokens + 32)
    return {"game": game, "agents": agents}


def clocks() -> tuple[float, float, float]:
    """Returns the wall time, the trainer's CPU time, and that of all actors."""
    actors = sum(sum(process.cpu_times()[:2]) for process in psutil.Process().children(recursive=True))
    return time.perf_counter(), time.process_time(), actors


def main(model: str = reading.get_config().model.path, reply_tokens: str = "16", repeats: str = "1") -> None:
    with contextlib.ExitStack() as stack:
        trainers = {name: stack.enter_context(pcsd.Trainer(x)) for name, x in configs(model, int(reply_tokens)).items()}
        replies = [[[turn.response for turn in x.turns] for x in trainer.play()] for trainer in trainers.values()]
        print(f"{sum(a == b for a, b in zip(*replies, strict=True))} of {EPISODES} episodes are the same in both.")
        times: dict[str, list] = {name: [] for name in trainers}
        for _ in range(int(repeats)):
            for name, trainer in trainers.items():
                before = clocks()
                trainer.play()
                times[name].append([end - start for start, end in zip(before, clocks(), strict=True)])
    medians = {name: list(map(statistics.median, zip(*rows, strict=True))) for name, rows in times.items()}
    for name, (wall, own, actors) in medians.items():
        print(f"{name}: {wall:.2f} s, with {own:.2f} s of CPU in the trainer and {actors:.2f} s in the actors")
    print(f"The agents take {medians['agents'][0] / medians['game'][0]:.2f} times as long.")


if __name__ == "__main__":
    main(*sys.argv[1:])
