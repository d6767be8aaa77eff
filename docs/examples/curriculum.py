"""A curriculum that prefers the tasks which are won about half the time, since their groups teach the most.

Name it with --config.rollout.task_source=docs/examples/curriculum.py:Curriculum.
"""

import numpy as np

MEMORY = 0.5  # The share of a task's old success rate that is kept when it is played again.
LEAST_WEIGHT = 0.02  # A task that was too hard or too easy still comes up now and then.


class Curriculum:
    def __init__(self, tasks, config):
        self.tasks = tasks
        self.state = {}  # a task's id → its recent success rate

    def choose(self, count, rng):
        success = np.array([self.state.get(task.id, 0.5) for task in self.tasks])
        weights = success * (1 - success) + LEAST_WEIGHT
        chosen = rng.choice(len(self.tasks), count, replace=count > len(self.tasks), p=weights / weights.sum())
        return [self.tasks[index] for index in chosen]

    def observe(self, groups):
        for group in groups:
            task, success = group[0].task, np.mean([episode.won for episode in group])
            self.state[task.id] = MEMORY * self.state.get(task.id, success) + (1 - MEMORY) * success
        return {"seen": len(self.state)}
