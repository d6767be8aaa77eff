import dataclasses
import json
import random
import shutil
import subprocess
import sys

import pytest

from pcsd_jax.envs.alfworld import AlfWorld, open_game
from pcsd_jax.envs.alfworld.games import read_game
from pcsd_jax.envs.alfworld.generate import generate_games
from pcsd_jax.errors import UserError
from pcsd_jax.settings import load_config
from pcsd_jax.training.environments import Environments

NONSENSE = ["", " ", "look\nlook", "go to nowhere 9", "{r.name} #intro# [", "\0\ud800", "x" * 1_000_000]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("games")
    generate_games(folder, seed=0, counts={"train": 2})
    return folder


@pytest.fixture(scope="module")
def paths(folder):
    return sorted(folder.rglob("game.tw-pddl"))


def write_game(folder, name, task_type="pick_and_place_simple", game=None):
    trial = folder / "json_2.1.1" / "train" / name / "trial"
    trial.mkdir(parents=True)
    (trial / "traj_data.json").write_text(json.dumps({"task_type": task_type}))
    (trial / "game.tw-pddl").write_text(json.dumps({"solvable": True} if game is None else game))
    return trial


def test_only_playable_games_are_listed_in_order(tmp_path, caplog):
    folder = tmp_path / "Sliced movable data"
    write_game(folder, "c", "look_at_obj_in_light")
    write_game(folder, "a")
    write_game(folder, "b", game={"solvable": True, "grammar": "far from the end" * 1000})
    write_game(folder, "AppleSliced")
    write_game(folder, "with_movable_recep")
    write_game(folder, "other type", "walk_the_dog")
    write_game(folder, "unsolvable", game={"solvable": False})
    write_game(folder, "unchecked", game={"grammar": '"solvable": true'})
    (write_game(folder, "no game") / "game.tw-pddl").unlink()
    tasks = AlfWorld(str(folder)).tasks("train")
    assert [task.id for task in tasks] == [f"train/{name}/trial/game.tw-pddl" for name in "abc"]
    assert [task.type for task in tasks] == ["pick_and_place_simple"] * 2 + ["look_at_obj_in_light"]
    assert "holds 3 games, where the benchmark has 3553" in caplog.text
    assert AlfWorld(str(folder / "json_2.1.1")).tasks("train") == tasks


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("traj_data.json", None, "traj_data.json does not exist"),
        ("traj_data.json", "{}", "no task_type"),
        ("game.tw-pddl", '{"solvable": true, "walkthrough": ["go', "not valid JSON"),
        ("game.tw-pddl", None, "no ALFWorld games"),
    ],
)
def test_a_partial_folder_points_to_prepare(tmp_path, file, content, cause):
    path = write_game(tmp_path, "a") / file
    path.write_text(content) if content else path.unlink()
    with pytest.raises(UserError, match=f"{cause}.*pcsd prepare alfworld --data_dir={tmp_path}"):
        AlfWorld(str(tmp_path)).tasks("train")


def test_a_mangled_game_file_is_read_or_refused(paths, tmp_path):
    rng, original, refused = random.Random(0), paths[0].read_bytes(), 0
    for _ in range(300):
        at = rng.choice([0, rng.randrange(len(original)), len(original) - rng.randrange(200)])
        insert = rng.choice([b"", b'"', b"\\", b"[", b"\xff\xfe", rng.randbytes(3)])
        (tmp_path / "game").write_bytes(original[:at] + insert + original[at + rng.choice([0, 3, 10**6]) :])
        try:
            assert isinstance(read_game(tmp_path / "game")["pddl_problem"], str)
        except UserError:
            refused += 1
    assert 0 < refused < 300


@pytest.mark.parametrize(
    ("part", "old", "new"),
    [
        ("grammar", "Your task is to: ", "Your task is to: quickly "),
        ("grammar", "You arrive at", "You get to"),
        ("pddl_domain", "SinkBasinType", "SinkType"),
        ("pddl_problem", "(pickupable ", "(moveable "),
    ],
)
def test_the_fingerprint_follows_what_games_say_and_not_how_they_are_stored(
    folder, tmp_path, part, old, new, official_engine
):
    copy = shutil.copytree(folder, tmp_path / "elsewhere")
    path = sorted(copy.rglob("game.tw-pddl"))[-1]
    game, original = read_game(path), AlfWorld(str(folder)).fingerprint("train")
    path.write_text(json.dumps(game, indent=2, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert AlfWorld(str(copy)).fingerprint("train") == original
    path.write_text(json.dumps(game | {part: game[part].replace(old, new)}))
    assert AlfWorld(str(copy)).fingerprint("train") != original


def test_unknown_names_are_refused(folder):
    with pytest.raises(UserError, match="no ALFWorld engine 'quick'"):
        AlfWorld(str(folder), engine="quick")
    with pytest.raises(UserError, match="train, valid_seen, valid_unseen"):
        AlfWorld(str(folder)).tasks("test")


@pytest.mark.parametrize("engine", ["official", "fast"])
def test_an_episode_shrugs_off_nonsense_and_can_be_won_and_reset(folder, engine, request):
    if engine == "official":
        request.getfixturevalue("official_engine")
    environment = AlfWorld(str(folder), engine)
    task = environment.tasks("train")[0]
    content = read_game(folder / "json_2.1.1" / task.id)
    arguments = list(sys.argv)
    game = environment.open(task)
    first = game.reset()
    assert sys.argv == arguments
    assert first.goal.removesuffix(".") in content.get("task", content.get("grammar"))
    assert first.goal.startswith(("put ", "look at ")) and first.goal.endswith(".")
    assert first.text.startswith("You are in the middle of a room.") and "task" not in first.text
    assert "look" in first.admissible and "help" not in first.admissible
    for action in NONSENSE:
        assert game.step(action) == dataclasses.replace(first, text="Nothing happens.", accepted=False)
    *before, last = [game.step(action) for action in content["walkthrough"]]
    assert all(seen.accepted and not seen.done and seen.score == 0 for seen in before)
    assert (last.done, last.won, last.score, last.goal) == (True, True, 1.0, first.goal)
    assert game.reset() == first
    game.close()


def test_official_engines_are_reused_but_never_shared(paths, monkeypatch, official_engine):
    from pcsd_jax.envs.alfworld import official

    monkeypatch.setattr(official, "_idle_engines", [])
    used = open_game(paths[1])
    start = used.reset()
    used.step(start.admissible[0])
    used.close()
    used.close()
    games = [open_game(path) for path in paths]
    assert [game.reset() for game in games][1] == start
    for game, path in zip(games, paths, strict=True):
        assert [game.step(action) for action in read_game(path)["walkthrough"]][-1].won
        game.close()
    assert len(set(map(id, official._idle_engines))) == len(official._idle_engines) == 2


def test_textworld_keeps_no_facts_of_earlier_games(paths, official_engine):
    from textworld.logic import Proposition

    fact = Proposition("left_over", [])
    assert Proposition("left_over", []) is fact
    open_game(paths[0]).close()
    assert Proposition("left_over", []) is not fact


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"grammar": None}, "no text under 'grammar'"), ({"grammar": "?"}, "TextWorld cannot load")],
)
def test_a_damaged_game_is_named(paths, tmp_path, changes, cause, official_engine):
    (tmp_path / "damaged").write_text(json.dumps({**read_game(paths[0]), **changes}))
    with pytest.raises(UserError, match=cause) as error:
        open_game(tmp_path / "damaged")
    assert str(tmp_path / "damaged") in str(error.value)


def test_the_fast_engine_and_the_actors_import_nothing_heavy(paths):
    script = (
        "import sys, pcsd_jax.rollout.actors, pcsd_jax.envs.alfworld as alfworld;"
        "alfworld.open_game(sys.argv[1], 'fast').reset();"
        "print({'jax', 'textworld', 'alfworld', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, paths[0]], text=True) == "set()\n"


def test_a_run_is_fingerprinted_by_its_games_and_not_only_by_their_ids(tmp_path):
    def fingerprints(folder):
        return Environments(load_config("alfworld", {"env.data_dir": str(folder)})).fingerprints()

    generate_games(tmp_path / "one", 0, {"train": 1, "valid_seen": 1})
    other = shutil.copytree(tmp_path / "one", tmp_path / "other")
    before = fingerprints(tmp_path / "one")
    assert fingerprints(other) == before
    path = next(other.glob("*/valid_seen/*/*/game.tw-pddl"))
    path.write_text(path.read_text().replace("(pickupable ", "(moveable "))
    assert [name for name, digest in fingerprints(other).items() if digest != before[name]] == ["games"]


@pytest.mark.parametrize("part", ["pddl_domain", "pddl_problem"])
def test_games_that_the_fast_engine_refuses_are_named_before_training(folder, tmp_path, part):
    shutil.copytree(folder, tmp_path / "copy")
    files = sorted((tmp_path / "copy").rglob("game.tw-pddl"))
    for file in files:
        game = read_game(file)
        file.write_text(json.dumps({"grammar": '"Your task is to: x."', "pddl_domain": ""} | game | {part: "(new)"}))
    with pytest.raises(UserError, match=f"{files[0]}.*env.engine=official"):
        AlfWorld(str(tmp_path / "copy")).check_splits(["train"])
    AlfWorld(str(folder)).check_splits(["train"])
