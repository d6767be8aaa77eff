"""Where the games lie on disk, and which of them count."""

import json
import os
import re
from pathlib import Path
from typing import Any

from pcsd_jax.envs.alfworld.games import GAME_FILE, MAX_GAME_BYTES
from pcsd_jax.envs.protocol import Task
from pcsd_jax.envs.text_files import read_json_object
from pcsd_jax.errors import UserError, user_path

GAMES_FOLDER = "json_2.1.1"
TRAJECTORY_FILE = "traj_data.json"
GENERATED_FILE = "generated.json"  # Its presence marks a folder of generated games.
SPLIT_SIZES = {"train": 3553, "valid_seen": 140, "valid_unseen": 134}
TYPE_LABELS = {
    "pick_and_place_simple": "Pick",
    "look_at_obj_in_light": "Look",
    "pick_clean_then_place_in_recep": "Clean",
    "pick_heat_then_place_in_recep": "Heat",
    "pick_cool_then_place_in_recep": "Cool",
    "pick_two_obj_and_place": "Pick2",
}
_TAIL_BYTES = 8192


def data_folder(data_dir: str) -> Path:
    """The folder that holds json_2.1.1. An empty `data_dir` means the alfworld package's default."""
    folder = user_path(data_dir or os.environ.get("ALFWORLD_DATA") or "~/.cache/alfworld").absolute()
    return folder.parent if folder.name == GAMES_FOLDER else folder


def list_tasks(folder: Path, split: str) -> list[Task]:
    """The split's playable games, sorted. A task's id is its game file's path below json_2.1.1."""
    tasks = []
    for game in (folder / GAMES_FOLDER / split).glob(f"*/*/{GAME_FILE}"):
        task_id = "/".join(game.parts[-4:])
        if "movable" in task_id or "Sliced" in task_id:  # ALFWorld's own loader drops these too.
            continue
        task_type = _read_short_value(game.with_name(TRAJECTORY_FILE), "task_type")
        if not isinstance(task_type, str):
            raise UserError(f"{game.with_name(TRAJECTORY_FILE)} has no task_type. Fix or replace it.")
        if task_type in TYPE_LABELS and _read_short_value(game, "solvable"):
            tasks.append(Task(task_id, task_type))
    return sorted(tasks, key=lambda task: task.id)


def _read_short_value(path: Path, key: str) -> Any:
    """The value of `key` in a JSON file, where that is a boolean or a single word.

    The files are large and our keys are near their end, so the whole file is parsed only if its tail lacks the key.
    """
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            tail = file.read()
    except OSError:
        tail = b""  # The full read below names the cause.
    match = re.search(rb'"%b": *(true|false|"\w+")' % key.encode(), tail)
    if match and tail.rstrip().endswith(b"}"):
        return json.loads(match[1])
    return read_json_object(path, "ALFWorld file", MAX_GAME_BYTES).get(key)
