"""Agents for tests, and a stage on which any function plays against scripted replies, in a real actor."""

import contextlib
import http.client
import json
import pickle
import urllib.parse
from pathlib import Path

import cloudpickle

ADD = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": ADD}}]


def send(endpoint, body, path="/chat/completions", headers=None):
    """Returns the status and the text of the answer. Without a body the request is a GET."""
    url = urllib.parse.urlsplit(endpoint.base_url)
    with contextlib.closing(http.client.HTTPConnection(url.netloc)) as connection:
        headers = {"authorization": f"Bearer {endpoint.api_key}"} | (headers or {})
        text = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", url.path + path, text, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def post(endpoint, messages, headers=None, **fields):
    messages = [user(messages)] if isinstance(messages, str) else messages
    status, text = send(endpoint, {"model": endpoint.model, "messages": messages} | fields, headers=headers)
    return json.loads(text) | {"status": status}


def ask(endpoint, messages, **fields):
    return post(endpoint, messages, **fields)["choices"][0]["message"]


def user(text):
    return {"role": "user", "content": text}


def tagged(name="add", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def three_calls(row, endpoint):
    """The first call has the row's text, the second none, and the third its own."""
    messages = [user(row["question"])]
    for privileged in (None, "", f"own {row['answer']}"):
        messages += [ask(endpoint, messages, privileged=privileged), user("more")]
    ask(endpoint, "sum up", model=endpoint.helper_model)
    return sum(str(messages).encode()) % 2


def from_the_row(row, endpoint):
    return cloudpickle.loads(row["code"])(endpoint)


class Stage:
    def __init__(self, model, folder, timeout=60, **fields):
        from pcsd_jax.rollout.actors import Actors
        from pcsd_jax.settings import load_config, resolved
        from pcsd_jax.training.environments import Environments, env_options

        self.file = Path(folder, "returned")
        fields = {"model.path": str(model), "env.agent": f"{__file__}:from_the_row", "env.train_data": "none"} | fields
        self.config = resolved(load_config("agent", fields))
        self.dialogue = Environments(self.config).parts[""].dialogue
        self.actors = Actors({"": (self.config.env.name, env_options(self.config))}, 1, timeout)

    def play(self, functions, script=lambda prompt: "Yes.", sampler=None, **fields):
        """Each function takes the endpoint, and plays one episode. Failures do not stop the others."""
        from chat_models import ScriptedSampler

        from pcsd_jax.envs.protocol import Task
        from pcsd_jax.rollout.player import Player
        from pcsd_jax.rollout.task_source import Job
        from pcsd_jax.settings import override, resolved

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
