"""Writes small households as ALFWorld game files, which either engine plays."""

import dataclasses
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pcsd_jax.envs.alfworld.games import GAME_FILE, PACKAGE_DIALECT, package_folder, package_rules
from pcsd_jax.envs.alfworld.household import APPLIANCES, FURNITURE, Household, possible_tasks
from pcsd_jax.envs.alfworld.scene import Dice, Scene
from pcsd_jax.envs.alfworld.splits import GAMES_FOLDER, GENERATED_FILE, TRAJECTORY_FILE
from pcsd_jax.errors import UserError, user_path

FORMAT_VERSION = 1  # Raise this whenever the same settings would give other games.
SPLITS = ("train", "valid_seen", "valid_unseen")
_DEFAULT_HOUSEHOLD = Household()
_ROOM_DRAWS = 200  # Repeats are dropped, so a small household has fewer rooms than this.
_HELD_OUT_EVERY = 5  # One room in five is kept from training, and so is one task in five of every other room.


def generate_games(
    folder: str | Path,
    seed: int,
    counts: Mapping[str, int],
    household: Household = _DEFAULT_HOUSEHOLD,
) -> None:
    """Writes `counts[split]` games to `folder/json_2.1.1/split`: all of them, or on any failure none.

    valid_seen has tasks that training lacks, in training's rooms; valid_unseen has other rooms.
    Games already written with the same settings are kept. Nothing else is ever overwritten.
    """
    if not isinstance(seed, int):
        raise UserError(f"Cannot generate games from the seed {seed!r}. Give a Python int.")
    if not set(counts) <= set(SPLITS) or not all(isinstance(n, int) and n >= 0 for n in counts.values()):
        raise UserError(f"Cannot generate {dict(counts)}. Give a whole number of games for any of {SPLITS}.")
    if counts.get("valid_seen") and not counts.get("train"):
        raise UserError("valid_seen uses the rooms of the training games. Ask for at least one of those.")
    counts = {split: counts.get(split, 0) for split in SPLITS}
    settings = json.dumps({"version": FORMAT_VERSION, "seed": seed, **counts, **dataclasses.asdict(household)})
    root = user_path(folder) / GAMES_FOLDER
    record = root / GENERATED_FILE
    try:
        if not any(root.glob("*")):
            root.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".generating-", dir=root.parent) as scratch:
                draft = Path(scratch) / root.name
                _write_splits(draft, seed, counts, household)
                (draft / record.name).write_bytes(settings.encode())
                draft.rename(root)
    except OSError as error:
        if not record.is_file():  # If the record is there, another process has finished first.
            raise UserError(f"Cannot write games to {root}: {error}. Choose another folder.") from error
    if not record.is_file() or record.read_bytes() != settings.encode():
        raise UserError(f"{root} holds games other than those asked for. Choose another folder, or remove it.")


def _write_splits(root: Path, seed: int, counts: Mapping[str, int], household: Household) -> None:
    rooms = _draw_rooms(seed, household)
    room_numbers: dict[str, list[int]] = {
        "train": [number for number in range(len(rooms)) if number % _HELD_OUT_EVERY != 0],
        "valid_seen": [],  # This gets the room of each training game, as those are drawn.
        "valid_unseen": [number for number in range(len(rooms)) if number % _HELD_OUT_EVERY == 0],
    }
    for split in SPLITS:
        (root / split).mkdir(parents=True)
        for index in range(counts[split]):
            dice = Dice(seed, split, index)
            number = dice.pick(room_numbers[split])
            if split == "train":
                room_numbers["valid_seen"].append(number)
            task_type = household.task_types[index % len(household.task_types)]
            tasks = _share_of(split, possible_tasks(rooms[number], task_type), number)
            wanted, target = dice.pick(tasks)
            scene = Scene(rooms[number], task_type, wanted, target, household, dice)
            trial = root / split / f"{task_type}-{wanted}-{target}-{number}" / f"trial_{index:06d}"
            trial.mkdir(parents=True)
            _write_json(trial / GAME_FILE, _game_file(scene))
            _write_json(trial / TRAJECTORY_FILE, {"task_id": f"{split}_{trial.name}", "task_type": task_type})


def _draw_rooms(seed: int, household: Household) -> list[tuple[str, ...]]:
    """Distinct rooms. A room is its sorted furniture, which is drawn from the three groups in turn."""
    dice = Dice(seed, "rooms")
    groups = [FURNITURE[i % len(FURNITURE)] for i in range(household.receptacles - len(APPLIANCES))]
    rooms = [tuple(sorted(dice.pick(group) for group in groups)) for _ in range(_ROOM_DRAWS)]
    return list(dict.fromkeys(rooms))


def _share_of(split: str, tasks: list[tuple[str, str]], room_number: int) -> list[tuple[str, str]]:
    """Those of a room's tasks that the split may set. Training and valid_seen share rooms, but no task."""
    if split == "valid_unseen":
        return tasks
    held_out = [task for i, task in enumerate(tasks) if (i + room_number) % _HELD_OUT_EVERY == 0]
    if split == "valid_seen":
        return held_out
    return [task for task in tasks if task not in held_out]


def _game_file(scene: Scene) -> dict[str, Any]:
    """Embeds the alfworld package's rules, as a real game does. Without that package, the game only names them."""
    rules = package_rules(scene.task()) if package_folder() else {"dialect": PACKAGE_DIALECT, "task": scene.task()}
    return {**rules, "pddl_problem": scene.problem(), "solvable": True, "walkthrough": scene.walkthrough()}


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_bytes(json.dumps(value).encode())
