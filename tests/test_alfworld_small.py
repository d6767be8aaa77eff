import dataclasses
import random
import subprocess
import sys

import numpy as np
import pytest

from pcsd_jax.alfworld_small.build import WITHOUT_SKILLS, ScriptedTurn, build
from pcsd_jax.alfworld_small.environment import GameWithNotes
from pcsd_jax.configs.alfworld_small import get_config
from pcsd_jax.envs.alfworld import AlfWorld
from pcsd_jax.envs.alfworld.generate import Household, generate_games
from pcsd_jax.envs.conformance import check_environment
from pcsd_jax.envs.protocol import Observation
from pcsd_jax.model.folder import find_folder, read_spec
from pcsd_jax.rollout.task_source import validation_jobs
from pcsd_jax.training.agent import Agent
from pcsd_jax.training.environments import Environments


@pytest.fixture(scope="module")
def environments(tmp_path_factory):
    """Generated rooms with doors and several places of a kind stand in for the real ones."""
    folder = tmp_path_factory.mktemp("games")
    counts = {"train": 24, "valid_seen": 6, "valid_unseen": 6}
    generate_games(folder, 0, counts, Household(receptacles=12, closed_share=0.7))
    config = get_config()
    config.env.data_dir = str(folder)
    return Environments(config)


def script_wins(environment, task, carelessness):
    game, dice = environment.open(task), random.Random(task.id)
    seen = game.reset()
    for _ in range(50):
        move = ScriptedTurn(seen.goal, seen.text, carelessness, dice).move()
        assert move.command in seen.admissible
        if (seen := game.step(move.command)).done:
            break
    return seen.won


class Kitchen:
    """Three closed cabinets, with two mugs in the first, and a shelf. It words a move as older downloads do."""

    def reset(self):
        self.here, self.opened, self.held = "", set(), ""
        return self.step("")

    def step(self, action):
        accepted = action in self.commands()
        verb, *words = action.split() if accepted else [""]
        self.here = " ".join(words[1:]) if verb == "go" else self.here
        self.opened |= {self.here} if verb == "open" else set()
        self.held = {"take": " ".join(words[:2]), "put": ""}.get(verb, self.held)
        return Observation("a goal", "the game's text", self.commands(), accepted)

    def commands(self):
        places = ("cabinet 1", "cabinet 10", "cabinet 2", "shelf 1")
        commands = ["look", *(f"go to {place}" for place in places if place != self.here)]
        if self.here.startswith("cabinet") and self.here not in self.opened:
            commands.append(f"open {self.here}")
        elif self.held:
            commands.append(f"put {self.held} in/on {self.here}")
        elif self.here == "cabinet 1":
            commands += ["take mug 1 from cabinet 1", "take mug 2 from cabinet 1"]
        return tuple(commands)


def test_the_notes_follow_what_the_agent_did():
    game = GameWithNotes(Kitchen())
    game.reset()
    expected = [
        # action, then: searched, not searched, at, in reach, carrying, can
        ("go to shelf 1", "none", "cabinet 1", "shelf 1", "none", "none", "none"),
        ("go to cabinet 1", "shelf 1", "cabinet 2", "cabinet 1", "none", "none", "open"),
        ("go to cabinet 2", "shelf 1", "cabinet 10", "cabinet 2", "none", "none", "open"),
        ("open cabinet 2", "shelf 1", "cabinet 10", "cabinet 2", "none", "none", "none"),
        ("go to cabinet 10", "shelf 1", "cabinet 1", "cabinet 10", "none", "none", "open"),  # 1 was left closed
        ("take mug 1 from cabinet 1", "shelf 1", "cabinet 1", "cabinet 10", "none", "none", "open"),  # refused
        ("go to cabinet 1", "shelf 1", "cabinet 10", "cabinet 1", "none", "none", "open"),
        ("open cabinet 1", "shelf 1", "cabinet 10", "cabinet 1", "mug 1", "none", "none"),
        ("take mug 2 from cabinet 1", "none", "cabinet 2 shelf 1", "cabinet 1", "none", "mug 2", "move"),
        ("go to shelf 1", "none", "cabinet 2", "shelf 1", "none", "mug 2", "move"),
        ("move mug 2 to shelf 1", "none", "cabinet 1", "shelf 1", "none", "none", "none"),
    ]
    for action, *notes in expected:
        assert [line.split(": ")[1] for line in game.step(action).text.splitlines()] == notes, action


def test_the_game_under_the_notes_is_the_plain_one(environments):
    task, dice = environments.tasks("train")[0], random.Random(0)
    noted, plain = environments.parts[""].environment.open(task), AlfWorld(environments.config.env.data_dir).open(task)
    shown, seen = noted.reset(), plain.reset()
    for _ in range(100):
        assert set(shown.admissible) <= set(seen.admissible)
        assert shown == dataclasses.replace(seen, text=shown.text, admissible=shown.admissible)
        action = dice.choice(seen.admissible)  # also commands that the notes leave out
        shown, seen = noted.step(action), plain.step(action)


def test_the_environment_keeps_the_protocol(environments):
    check_environment(environments.parts[""].environment, games_per_split=1)


def test_the_environment_loads_without_jax():
    code = "import sys, pcsd_jax.alfworld_small.environment; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_script_wins_every_type_of_task_unless_it_is_careless(environments):
    tasks = environments.tasks("train")
    assert {task.type for task in tasks} == set(environments.parts[""].environment.type_labels)
    assert all(script_wins(environments.parts[""].environment, task, carelessness=0) for task in tasks)
    assert np.mean([script_wins(environments.parts[""].environment, task, WITHOUT_SKILLS) for task in tasks]) < 0.8


@pytest.mark.parametrize(
    ("task", "need"),
    [
        ("put some pen on desk.", "a pen in the desk"),
        ("examine the pen with the desklamp.", "a pen under the desklamp"),
        ("clean some pan and put it in cart.", "a clean pan in the cart"),
        ("heat some egg and put it in fridge.", "a hot egg in the fridge"),
        ("cool some cup and put it in shelf.", "a cool cup in the shelf"),
        ("find two cd and put them in safe.", "two cd in the safe"),
    ],
)
def test_the_script_reads_the_wordings_that_only_real_games_have(task, need):
    notes = GameWithNotes(Kitchen()).reset().text
    assert ScriptedTurn(task, notes, 0, random.Random(0)).move().reasoning.startswith(f"I need {need}.")


def test_the_bundled_folder_is_small():
    assert sum(file.stat().st_size for file in find_folder("alfworld_small").iterdir()) < 5e6


@pytest.mark.slow
def test_the_base_model_plays_real_games_poorly_alone_and_better_with_skills(real_data):
    config = get_config()
    config.env.data_dir = str(real_data / "alfworld")
    with Agent(config, shows_skills=True) as agent:
        jobs = validation_jobs(agent.tasks("valid_unseen"), seed=0, episodes=48)
        alone, with_skills = (
            np.mean([episode.won for episode in agent.play_jobs(jobs, config.eval.temperature, shows_skills)])
            for shows_skills in (False, True)
        )
    assert 0.1 <= alone <= 0.4
    assert with_skills > alone + 0.2  # Over the whole split, the gain is about 0.35.


@pytest.mark.slow
def test_the_builder_learns_from_the_training_games_alone(tmp_path, monkeypatch):
    generate_games(tmp_path / "games", 0, {"train": 12}, Household())
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path / "games"))
    losses = build(tmp_path / "model", steps=8)
    assert losses[-1] < losses[0] - 1
    built, bundled = (read_spec(path) for path in (str(tmp_path / "model"), "alfworld_small"))
    assert built == dataclasses.replace(bundled, vocab=built.vocab)
