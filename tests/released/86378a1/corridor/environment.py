"""A game that even a random model sometimes wins, because any action at all moves the agent."""

import os
import random
import time
from pathlib import Path
from types import MappingProxyType

from pcsd_jax.envs.protocol import Observation, Task


class Corridor:
    template = Path(__file__).with_name("prompt.txt")
    skills_dir = Path(__file__).with_name("skills")
    validation_splits = ("valid", "unseen")
    type_labels = MappingProxyType({"near": "Near", "far": "Far"})

    def tasks(self, split):
        count = {"train": 10, "valid": 6, "unseen": 3}[split]
        return [Task(f"{split}/{number}", ("near", "far")[number % 2]) for number in range(count)]

    def open(self, task):
        return Walk(task)


class Walk:
    def __init__(self, task):
        self.task = task

    def reset(self):
        self.left = 1 if self.task.type == "near" else 2
        return self.observe(True)

    def step(self, action):
        if marker := os.environ.get("CORRIDOR_CRASH_MARKER"):  # steps take uneven times, and one crashes its actor
            time.sleep(random.uniform(0, 0.005))
            if self.task.id == "train/7" and not Path(marker).exists():
                Path(marker).touch()
                os._exit(1)
        self.left -= bool(action)
        return self.observe(action in ("left", "right"))

    def observe(self, accepted):
        won = self.left == 0
        goal = "task " + "wait " * int(self.task.id[-1])
        return Observation(goal, "right " * self.left, ("left", "right"), accepted, won, won, float(won))

    def close(self):
        pass
