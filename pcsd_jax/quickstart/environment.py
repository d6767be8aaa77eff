"""Generated households, shown so that one short prompt holds all that the agent needs."""

import dataclasses
import zlib
from collections.abc import Sequence
from pathlib import Path

from pcsd_jax.envs.alfworld import AlfWorld
from pcsd_jax.envs.alfworld.generate import FORMAT_VERSION, Household, generate_games
from pcsd_jax.envs.protocol import Game, Observation, Task
from pcsd_jax.errors import cache_folder

SEED = 0
SPLIT_SIZES = {"train": 1200, "valid_seen": 128, "valid_unseen": 128}
HOUSEHOLD = Household(receptacles=6, objects=3)
ADJECTIVES = {"clean": "clean", "heat": "hot", "cool": "cool"}  # what each treatment makes an object
USEFUL_VERBS = ("go to", "take", "move", "use", *ADJECTIVES)


class Quickstart(AlfWorld):
    template = Path(__file__).with_name("prompt.txt")
    skills_dir = Path(__file__).with_name("skills")

    def default_folder(self) -> Path:
        """The folder is named for the settings, so that another version's games are never in the way."""
        settings = repr((FORMAT_VERSION, SEED, SPLIT_SIZES, HOUSEHOLD))
        return cache_folder(f"quickstart-games-{zlib.crc32(settings.encode()):08x}")

    def tasks(self, split: str) -> Sequence[Task]:
        generate_games(self.folder, SEED, SPLIT_SIZES, HOUSEHOLD)  # keeps games that are there already
        return super().tasks(split)

    def open(self, task: Task) -> Game:
        return _CompactGame(super().open(task))


class _CompactGame:
    """Says what the agent carries, which spares the prompt a history, and lists only commands of use."""

    def __init__(self, game: Game) -> None:
        self._game = game

    def reset(self) -> Observation:
        self._hands = Hands()
        return self._compact(self._game.reset())

    def step(self, action: str) -> Observation:
        seen = self._game.step(action)
        if seen.accepted:
            self._hands.follow(action)
        return self._compact(seen)

    def close(self) -> None:
        self._game.close()

    def _compact(self, seen: Observation) -> Observation:
        carried = f" You carry a {self._hands.carried}." if self._hands.carried else ""
        useful = tuple(command for command in seen.admissible if command.startswith(USEFUL_VERBS))
        return dataclasses.replace(seen, text=seen.text + carried, admissible=useful)


class Hands:
    """Works out what an ALFWorld agent carries from its own actions."""

    def __init__(self) -> None:
        self._held = ""
        self._treated: dict[str, str] = {}  # an object → its latest adjective, and a space

    def follow(self, command: str) -> None:
        """Takes note of a command that the game accepted."""
        verb, *words = command.split()
        if verb == "take":
            self._held = " ".join(words[:2])
        elif verb == "move":
            self._held = ""
        elif verb in ADJECTIVES:
            self._treated[self._held] = f"{ADJECTIVES[verb]} "

    @property
    def carried(self) -> str:
        """This is like "clean mug 2", or empty if the agent carries nothing."""
        return self._treated.get(self._held, "") + self._held
