import json
import lzma

import pytest

from pcsd_jax.envs.alfworld import AlfWorld, open_game
from pcsd_jax.envs.alfworld.games import GameState, read_game

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def environment(real_data):
    return AlfWorld(str(real_data / "alfworld"), engine="official")


@pytest.mark.parametrize(("split", "size"), [("train", 3553), ("valid_seen", 140), ("valid_unseen", 134)])
def test_the_loader_finds_the_published_games(environment, split, size):
    tasks = environment.tasks(split)
    assert len(tasks) == size
    assert all(task.id.startswith(f"{split}/{task.type}-") for task in tasks)


@pytest.mark.parametrize("index", range(140))
def test_every_valid_seen_walkthrough_wins(environment, index):
    task = environment.tasks("valid_seen")[index]
    game = environment.open(task)
    game.reset()
    walkthrough = read_game(environment.folder / "json_2.1.1" / task.id)["walkthrough"]
    observations = [game.step(action) for action in walkthrough]
    game.close()
    assert observations[-1].won, task.id


@pytest.mark.parametrize(("grammar", "folder"), [("current", "alfworld"), ("old", "alfworld_old_grammar")])
def test_a_reused_engine_gives_the_recorded_transcripts(real_data, expected_dir, grammar, folder):
    with lzma.open(expected_dir / "alfworld_transcripts.jsonl.xz", "rt") as lines:
        episodes = [episode for episode in map(json.loads, lines) if episode["grammar"] == grammar]
    for episode in (episodes[0], episodes[-1]):
        game = open_game(real_data / folder / "json_2.1.1" / episode["game"], engine="official")
        for step in episode["steps"]:
            state = game.reset() if step["action"] is None else game.step(step["action"])
            assert state == GameState(step["observation"], tuple(step["admissible"]), step["won"])
        game.close()
