"""A stage on which any function plays as an agent against scripted replies, in a real actor."""

import pickle
from pathlib import Path

import cloudpickle
from chat_models import ScriptedSampler

from pcsd_jax.envs.protocol import Task
from pcsd_jax.rollout.actors import Actors
from pcsd_jax.rollout.player import Player
from pcsd_jax.rollout.task_source import Job
from pcsd_jax.settings import load_config, override, resolved
from pcsd_jax.training.environments import Environments, env_options


class Stage:
    def __init__(self, model, folder, timeout=60, **fields):

        self.file = Path(folder, "returned")
        fields = {"model.path": str(model), "env.agent": "plain_agents:from_the_row", "env.train_data": "none"} | fields
        self.config = resolved(load_config("agent", fields))
        self.dialogue = Environments(self.config).parts[""].dialogue
        self.actors = Actors({"": (self.config.env.name, env_options(self.config))}, 1, timeout)

    def play(self, functions, script=lambda prompt: "Yes.", sampler=None, **fields):
        """Each function takes the endpoint, and plays one episode. Failures do not stop the others."""

        if sampler is None:
            sampler = ScriptedSampler(self.dialogue.chat, script)
            sampler.slots = len(functions)
        tasks = [Task(f"t{n}", "row", "goal", data={"code": cloudpickle.dumps(x)}) for n, x in enumerate(functions)]
        jobs = [Job(task, n, (0, n), is_spare=True) for n, task in enumerate(tasks)]
        config = override(resolved(self.config), fields)
        return Player(config, {"": self.dialogue}, sampler, self.actors, has_agents=True).play({}, jobs, 1.0)[0]

    def run(self, function, script=lambda prompt: "Yes.", **fields):
        """Returns what the function returned, and the episode's turns."""
        file = self.file

        def agent(endpoint):
            file.write_bytes(pickle.dumps(function(endpoint)))
            return 1.0

        (episode,) = self.play([agent], script, **fields)
        assert not episode.failure, episode.failure
        return pickle.loads(file.read_bytes()), episode.turns

    def text(self, ids):
        return self.dialogue.chat.text(ids, controls=True)
