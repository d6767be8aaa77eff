import collections
import concurrent.futures
import contextlib
import hashlib
import json
import re
import sys

import pytest

from pcsd_jax.envs.alfworld import AlfWorld, generate, open_game
from pcsd_jax.envs.alfworld.fast import FastGame
from pcsd_jax.envs.alfworld.generate import FURNITURE, OBJECTS, Household, generate_games
from pcsd_jax.errors import UserError

COUNTS = {"train": 240, "valid_seen": 60, "valid_unseen": 60}
LARGE = Household(receptacles=40, objects=60, closed_share=0.5, stray_share=0.5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("games")
    generate_games(folder, 0, COUNTS)
    return folder


def game_files(folder, split="*"):
    return sorted(folder.glob(f"json_2.1.1/{split}/*/*/game.tw-pddl"))


def play(path):
    game = FastGame(path)
    return [game.reset(), *map(game.step, json.loads(path.read_text())["walkthrough"])]


def assert_won_by_the_last_step(states):
    assert [state.won for state in states] == [False] * (len(states) - 1) + [True]
    assert all(state.text != "Nothing happens." for state in states)


def test_default_games_are_won_within_eight_steps(folder):
    assert len(game_files(folder)) == sum(COUNTS.values())
    for states in map(play, game_files(folder)):
        assert_won_by_the_last_step(states)
        assert len(states) <= 1 + 8


@pytest.mark.parametrize("household", [LARGE, Household(objects=2, closed_share=1, stray_share=1)])
def test_other_households_are_won_too(tmp_path, household):
    generate_games(tmp_path, 1, {"train": 60}, household)
    episodes = [play(path) for path in game_files(tmp_path)]
    for states in episodes:
        assert_won_by_the_last_step(states)
        assert sum(command.startswith("go to") for command in states[0].admissible) == household.receptacles
    assert any(state.text.startswith("You open") for states in episodes for state in states)


def test_the_environment_lists_every_type_equally(folder):
    environment = AlfWorld(str(folder), engine="fast")
    for split, count in COUNTS.items():
        types = collections.Counter(task.type for task in environment.tasks(split))
        assert types == dict.fromkeys(environment.type_labels, count // 6)


def test_task_types_can_be_chosen(tmp_path):
    generate_games(tmp_path, 0, {"train": 4}, Household(task_types=("pick_two_obj_and_place",)))
    assert ["put two" in FastGame(path).reset().text for path in game_files(tmp_path)] == [True] * 4


def test_splits_are_disjoint_as_the_player_sees_them(folder):
    tasks = {
        split: {tuple(FastGame(path).reset().text.split("\n\n")[1:]) for path in game_files(folder, split)}
        for split in COUNTS
    }
    rooms = {split: {room for room, _ in tasks[split]} for split in COUNTS}
    assert rooms["valid_seen"] <= rooms["train"]
    assert not tasks["valid_seen"] & tasks["train"]
    assert not rooms["valid_unseen"] & rooms["train"]
    assert len(rooms["valid_unseen"]) > 3


def test_objects_usually_lie_on_their_own_furniture(folder):
    commands = " ".join(" ".join(json.loads(path.read_text())["walkthrough"]) for path in game_files(folder))
    usual = [
        any(thing in things and place in places for things, places in zip(OBJECTS, FURNITURE, strict=True))
        for thing, place in re.findall(r"take (\w+) \d+ from (\w+)", commands)
    ]
    assert 0.85 < sum(usual) / len(usual) < 1


def digest(folder):
    """Of everything but the alfworld package's own text."""
    games = [(path.relative_to(folder).as_posix(), json.loads(path.read_text())) for path in game_files(folder)]
    parts = [(name, game["pddl_problem"], game["walkthrough"]) for name, game in games]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]


def test_a_seed_always_gives_the_same_games(folder, tmp_path):
    # If the games change on purpose, raise FORMAT_VERSION, so that folders of older games are not reused.
    assert (generate.FORMAT_VERSION, digest(folder)) == (1, "126ad829bb74")
    generate_games(tmp_path, 1, COUNTS)
    assert digest(tmp_path) != digest(folder)


def test_without_the_alfworld_package_games_name_their_dialect_and_play_alike(tmp_path, monkeypatch, official_engine):
    embedded, named = tmp_path / "embedded", tmp_path / "named"
    generate_games(embedded, 0, {"train": 6})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "alfworld", None)
        generate_games(named, 0, {"train": 6})
        assert all("pddl_domain" not in path.read_text() for path in game_files(named))
        assert list(map(play, game_files(named))) == list(map(play, game_files(embedded)))
        assert AlfWorld(str(named)).fingerprint("train") == AlfWorld(str(embedded)).fingerprint("train")
        with pytest.raises(UserError, match=r"only on x86_64.*env\.engine=fast"):
            AlfWorld(str(named), engine="official")
    with contextlib.closing(open_game(game_files(named)[0], "official")) as game:
        assert game.reset() == play(game_files(embedded)[0])[0]


def test_existing_games_are_kept_and_never_overwritten(folder, tmp_path):
    written = game_files(folder)[0].stat().st_mtime_ns
    generate_games(folder, 0, COUNTS)
    with pytest.raises(UserError, match="other than those asked for"):
        generate_games(folder, 1, COUNTS)
    assert game_files(folder)[0].stat().st_mtime_ns == written
    (tmp_path / "json_2.1.1" / "train").mkdir(parents=True)
    with pytest.raises(UserError, match="other than those asked for"):
        generate_games(tmp_path, 0, COUNTS)


def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch):
    write_json = generate._write_json

    def fill_up(path, value):
        if "valid_unseen" in path.parts:
            raise OSError(28, "No space left on device")
        write_json(path, value)

    monkeypatch.setattr(generate, "_write_json", fill_up)
    with pytest.raises(UserError, match="No space left"):
        generate_games(tmp_path, 0, {"train": 2, "valid_unseen": 1})
    assert not list(tmp_path.iterdir())


def test_writers_can_race(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: generate_games(tmp_path, 0, {"train": 30}), range(3)))
    assert len(game_files(tmp_path)) == 30
    assert [path.name for path in tmp_path.iterdir()] == ["json_2.1.1"]


@pytest.mark.parametrize(
    "settings",
    [
        {"receptacles": 5},
        {"objects": 2.5},
        {"closed_share": 2},
        {"stray_share": "1"},
        {"task_types": ("pick",)},
    ],
)
def test_impossible_households_are_refused(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        Household(**settings)


@pytest.mark.parametrize(("seed", "counts"), [(0, {"test": 1}), (0, {"train": -1}), (0, {"valid_seen": 1})])
def test_impossible_seeds_and_counts_are_refused(tmp_path, seed, counts):
    with pytest.raises(UserError, match="games"):
        generate_games(tmp_path, seed, counts)
