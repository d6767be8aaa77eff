"""An environment of tool calls: look up two parts in a stock list, and report how many there are of each."""

import json
import random
from pathlib import Path

from pcsd_jax.envs.protocol import Observation, Task
from pcsd_jax.envs.tool_calls import parse_tool_call

PARTS = ("Bolt-M4", "bolt-m4", "Nut-X", "nut-x")  # Names that differ only in case are different parts.


def tool(name: str, description: str, argument: str, kind: str) -> dict:
    parameters = {"type": "object", "properties": {argument: {"type": kind}}, "required": [argument]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


class StockGame:
    def __init__(self, task: Task) -> None:
        dice = random.Random(task.id)
        self.stock = dict(zip(PARTS, dice.sample(range(100), len(PARTS)), strict=True))
        self.wanted = dice.sample(PARTS, 2)
        self.goal = f"Report the stock of {self.wanted[0]} and of {self.wanted[1]}."

    def reset(self) -> Observation:
        return Observation(self.goal, "The stock list is open.", ())

    def step(self, action: str) -> Observation:
        try:
            call = json.loads(action)
        except ValueError:
            call = None
        match call:
            case {"name": "look_up", "arguments": {"part": str(part)}} if part in self.stock:
                return Observation(self.goal, json.dumps({part: self.stock[part]}), ())
            case {"name": "report", "arguments": {"counts": dict(counts)}}:
                score = sum(counts.get(part) == self.stock[part] for part in self.wanted) / len(self.wanted)
                return Observation(self.goal, "Reported.", (), done=True, won=score == 1, score=score)
        return Observation(self.goal, "That is not a call of look_up on a known part, or of report.", (), False)

    def close(self) -> None:
        pass


class Stock:
    template = Path(__file__).with_name("prompt.txt")
    skills_dir = Path(__file__).with_name("skills")
    validation_splits = ("valid",)

    system_prompt = "You keep a warehouse's books. Call one tool in each reply. Part names are case-sensitive."
    tools = (
        tool("look_up", "Gives the stock of one part.", "part", "string"),
        tool("report", "Ends the task. Takes an object from part names to their stock.", "counts", "object"),
    )
    stop_strings = ("</tool_call>",)
    sample_actions = ('{"name": "look_up", "arguments": {"part": "Nut-X"}}',)  # for check_environment

    def __init__(self) -> None:
        self.type_labels = {"stock": "Stock"}

    def parse(self, reply: str) -> tuple[str, bool]:
        return parse_tool_call(reply, self.tools)

    def tasks(self, split: str) -> list[Task]:
        return [Task(f"{split}/{number}", "stock") for number in range({"train": 200, "valid": 32}[split])]

    def open(self, task: Task) -> StockGame:
        return StockGame(task)
