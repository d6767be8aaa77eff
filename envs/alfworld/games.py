"""ALFWorld's game files: what one holds, which of them count, and how they are fetched."""

import dataclasses
import functools
import importlib.util
import json
import os
import re
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

from tqdm import tqdm

from pcsd_jax.envs.downloads import download
from pcsd_jax.envs.protocol import Task
from pcsd_jax.envs.text_files import read_json_object
from pcsd_jax.errors import UserError, user_path
from pcsd_jax.files import staged

_RELEASES = "https://github.com/alfworld/alfworld/releases/download"
ARCHIVES = (f"{_RELEASES}/0.2.2/json_2.1.1_json.zip", f"{_RELEASES}/0.4.0/json_2.1.2_tw-pddl.zip")
# A game is the folder GAMES_FOLDER/split/task/trial, with these two files.
GAMES_FOLDER, GAME_FILE, TRAJECTORY_FILE = "json_2.1.1", "game.tw-pddl", "traj_data.json"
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
BANNER = "-= Welcome to TextWorld, ALFRED! =-"
MAX_GAME_BYTES = 4 << 20  # The largest real game has 138 kB.
# The rules and wording of the alfworld package. A game that was generated without that package cannot embed its
# `pddl_domain` and `grammar`, so it holds this name as its `dialect`, and its task sentence as its `task`.
PACKAGE_DIALECT = "alfworld-0.4.2"
_TAIL_BYTES = 8192


@dataclasses.dataclass(frozen=True)
class GameState:
    text: str
    admissible: tuple[str, ...]
    won: bool


class RawGame(Protocol):
    """A game on either engine, with the text exactly as TextWorld gives it."""

    def reset(self) -> GameState: ...

    def step(self, command: str) -> GameState: ...

    def close(self) -> None: ...


def read_game(path: str | Path) -> dict[str, Any]:
    """Reads a game file. It has `pddl_problem`, and either `pddl_domain` and `grammar` or `dialect` and `task`."""
    game = read_json_object(path, "ALFWorld game", MAX_GAME_BYTES)
    rules = ("dialect", "task") if names_its_dialect(game) else ("pddl_domain", "grammar")
    for part in (*rules, "pddl_problem"):
        if not isinstance(game.get(part), str):
            raise UserError(f"The ALFWorld game {path} has no text under {part!r}. Fix or replace it.")
    if names_its_dialect(game) and game["dialect"] != PACKAGE_DIALECT:
        raise UserError(f"The ALFWorld game {path} names the unknown dialect {game['dialect']!r}. Generate it again.")
    return game


def names_its_dialect(game: dict[str, Any]) -> bool:
    return "dialect" in game and "pddl_domain" not in game


def package_folder() -> Path | None:
    """Finds the alfworld package without importing it, which would create a folder in the user's home."""
    spec = importlib.util.find_spec("alfworld")
    # A data folder named alfworld is found too, but has no origin, and so is a user's config named alfworld.py.
    return Path(spec.origin).parent if spec and spec.origin and spec.submodule_search_locations else None


@functools.lru_cache(maxsize=2)
def _package_file(name: str) -> str:
    if (folder := package_folder()) is None:
        raise UserError("The game needs the rules in the alfworld package. Run: pip install alfworld")
    return (folder / "data" / name).read_text(encoding="utf-8")


def package_rules(task: str) -> dict[str, str]:
    """Returns the package's domain and grammar as a game file embeds them. `task` is like "put a mug in shelf"."""
    grammar = _package_file("alfred.twl2").replace("UNKNOWN GOAL", task)
    return {"pddl_domain": _package_file("alfred.pddl"), "grammar": grammar}


def data_folder(data_dir: str) -> Path:
    """Returns the folder that holds json_2.1.1. An empty `data_dir` means the alfworld package's default."""
    folder = user_path(data_dir or os.environ.get("ALFWORLD_DATA") or "~/.cache/alfworld").absolute()
    return folder.parent if folder.name == GAMES_FOLDER else folder


def list_tasks(folder: Path, split: str) -> list[Task]:
    """Lists the split's playable games, sorted. A task's id is its game file's path below json_2.1.1."""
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
    """Reads the value of `key` in a JSON file, where that is a boolean or a single word.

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


def prepare(data_dir: str = "") -> Path:
    """Adds whatever games the folder lacks, and returns the folder. No file in it is overwritten."""
    folder = data_folder(data_dir)
    if _is_complete(folder):
        return folder
    try:
        with staged(folder / GAMES_FOLDER) as draft:
            if not _is_complete(folder):  # Another process may have done the work while this one waited.
                fetched = draft.with_name("fetched")
                _fetch_games(fetched)
                _move_missing(fetched / GAMES_FOLDER, folder / GAMES_FOLDER)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error}. Free some space or name another folder.") from error
    for split in SPLIT_SIZES:
        list_tasks(folder, split)  # This raises if a file that was there before is damaged.
    return folder


def _is_complete(folder: Path) -> bool:
    try:
        return all(len(list_tasks(folder, split)) >= size for split, size in SPLIT_SIZES.items())
    except UserError:
        return False


def _fetch_games(folder: Path) -> None:
    for url in ARCHIVES:
        archive = folder / PurePosixPath(url).name
        download(url, archive)
        try:
            _unpack(archive, folder / GAMES_FOLDER)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise UserError(f"The download {archive.name} is damaged: {error}. Try again.") from error
    for split in SPLIT_SIZES:
        if not list_tasks(folder, split):
            raise UserError(f"The archives hold no {split} games. Fetch the games with alfworld-download.")


def _unpack(archive: Path, destination: Path) -> None:
    """Keeps only the two files of each game, and nothing that the vision tasks need."""
    with zipfile.ZipFile(archive) as members:
        for member in tqdm(members.infolist(), desc="Unpacking", unit="file"):
            parts = PurePosixPath(member.filename).parts[-4:]
            if len(parts) == 4 and parts[0] in SPLIT_SIZES and parts[-1] in (GAME_FILE, TRAJECTORY_FILE):
                if member.file_size > MAX_GAME_BYTES:
                    raise zipfile.BadZipFile(f"{member.filename!r} is over the limit of {MAX_GAME_BYTES:,} bytes")
                member.filename = "/".join(parts)
                members.extract(member, destination)  # It drops any "..", so nothing lands outside the folder.


def _move_missing(source: Path, target: Path) -> None:
    """Moves what `target` lacks. An absent or empty target takes one rename, so a first download appears whole."""
    is_empty_folder = target.is_dir() and not target.is_symlink() and not any(target.iterdir())
    if not target.exists() or is_empty_folder:
        source.replace(target)
    elif source.is_dir():
        for child in list(source.iterdir()):
            _move_missing(child, target / child.name)
