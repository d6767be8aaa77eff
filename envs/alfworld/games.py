"""ALFWorld's game files, and what an engine makes of one."""

import dataclasses
from pathlib import Path
from typing import Any, Protocol

from pcsd_jax.envs.text_files import read_json_object
from pcsd_jax.errors import UserError

GAME_FILE = "game.tw-pddl"
MAX_GAME_BYTES = 4 << 20  # the largest real game has 138 kB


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
    """A game file's content, in which `pddl_domain`, `grammar` and `pddl_problem` are sure to be text."""
    game = read_json_object(path, "ALFWorld game", MAX_GAME_BYTES)
    for part in ("pddl_domain", "grammar", "pddl_problem"):
        if not isinstance(game.get(part), str):
            raise UserError(f"The ALFWorld game {path} has no text under {part!r}. Mend or replace it.")
    return game
