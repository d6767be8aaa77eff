"""Which environments may be played in threads."""

import pytest

from pcsd_jax.configs import base
from pcsd_jax.envs.alfworld.games import package_folder
from pcsd_jax.errors import UserError
from pcsd_jax.rollout.actors import Actors
from pcsd_jax.rollout.game_server import Move
from pcsd_jax.settings import load_config
from pcsd_jax.training.environments import Environments, env_options

GAME = """
class Game:
    def reset(self, seed=None):
        return "start", {}

    def step(self, action):
        return "end", 1.0, True, False, {}
"""


def test_the_gymnasium_adapter_is_refused_above_one_thread(tmp_path):
    (tmp_path / "game.py").write_text(GAME)
    config = base.get_config()
    config.model.path, config.env.name = "none", "pcsd_jax.envs.gym:GymEnvironment"
    with config.unlocked():
        config.env.make = f"{tmp_path}/game.py:Game"
    Environments(config)
    config.rollout.threads = 2
    with pytest.raises(UserError, match="GymEnvironment are not safe in threads"):
        Environments(config)


@pytest.mark.skipif(package_folder() is None, reason="the official engine is not installed")
def test_alfworlds_official_engine_is_refused_above_one_thread():
    with pytest.raises(UserError, match="AlfWorld are not safe in threads"):
        Environments(load_config("alfworld", {"env.engine": "official", "rollout.threads": 2}))


def test_the_fast_engine_plays_the_same_games_in_threads():
    config = load_config("quickstart", {"rollout.threads": 8})
    tasks = Environments(config).tasks("train")[:24]

    def walk(threads):
        with Actors({"": (config.env.name, env_options(config))}, 1, 60, threads) as actors:
            for task in tasks:
                actors.start(task.id, task)
            for turn in range(8):
                seen = [actors.result(task.id) for task in tasks]
                yield seen
                for task, now in zip(tasks, seen, strict=True):
                    actors.act(task.id, Move(now.admissible[turn % len(now.admissible)]))

    assert list(walk(8)) == list(walk(1))
