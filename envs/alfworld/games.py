"""ALFWorld's game files, and what an engine makes of one."""

import dataclasses
import functools
import importlib.util
from pathlib import Path
from typing import Any, Protocol

from pcsd_jax.envs.text_files import read_json_object
from pcsd_jax.errors import UserError

GAME_FILE = "game.tw-pddl"
MAX_GAME_BYTES = 4 << 20  # The largest real game has 138 kB.
# The rules and wording of the alfworld package. A game that was generated without that package cannot embed its
# `pddl_domain` and `grammar`, so it holds this name as its `dialect`, and its task sentence as its `task`.
PACKAGE_DIALECT = "alfworld-0.4.2"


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
    """A game file's content. It has `pddl_problem`, and either `pddl_domain` and `grammar` or `dialect` and `task`."""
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
    """Where the alfworld package is installed, if it is. Importing it would create a folder in the user's home."""
    spec = importlib.util.find_spec("alfworld")
    # A data folder named alfworld is found too, but has no origin, and so is a user's config named alfworld.py.
    return Path(spec.origin).parent if spec and spec.origin and spec.submodule_search_locations else None


def package_rules(task: str) -> dict[str, str]:
    """The alfworld package's domain and grammar, as a game file embeds them. `task` is like "put a mug in shelf"."""
    folder = package_folder()
    if folder is None:
        raise UserError("The game needs the rules in the alfworld package. Run: pip install alfworld")
    grammar = _read_once(folder / "data" / "alfred.twl2").replace("UNKNOWN GOAL", task)
    return {"pddl_domain": _read_once(folder / "data" / "alfred.pddl"), "grammar": grammar}


@functools.cache
def _read_once(file: Path) -> str:
    return file.read_text(encoding="utf-8")
