"""The official ALFWorld games, shown so that one short prompt holds all that the agent needs.

In place of a history, the prompt has notes on what the agent has done and on the commands that the game offers. They
never depend on the task, so they cannot tell the agent which object or place matters.
"""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path

from pcsd_jax.envs.alfworld import AlfWorld
from pcsd_jax.envs.protocol import Game, Observation, Task
from pcsd_jax.quickstart.environment import ADJECTIVES, Hands, Quickstart

VERBS_AT_A_PLACE = ("open", "move", *ADJECTIVES)
_OLD_MOVE = re.compile(r"put (.+) in/on (.+)")  # how older downloads word "move X to Y"


class AlfWorldSmall(AlfWorld):
    template = Path(__file__).with_name("prompt.txt")
    skills_dir = Quickstart.skills_dir

    def open(self, task: Task) -> Game:
        return GameWithNotes(super().open(task))


class GameWithNotes:
    """Replaces the game's text by the notes. Every command of the game can still be played."""

    def __init__(self, game: Game) -> None:
        self._game = game

    def reset(self) -> Observation:
        self._hands = Hands()
        self._here = ""
        self._visits: list[str] = []  # the places of the current search, from the earliest visit to the latest
        self._searched: set[str] = set()  # those whose contents were in view
        return self._with_notes(self._game.reset())

    def step(self, action: str) -> Observation:
        action = action.strip()
        seen = self._game.step(self._commands.get(action, action))
        if seen.accepted:
            self._follow(_in_current_wording(action))
        return self._with_notes(seen)

    def close(self) -> None:
        self._game.close()

    def _follow(self, command: str) -> None:
        self._hands.follow(command)
        if command.startswith("go to "):
            self._here = command.removeprefix("go to ")
        elif command.startswith(("take ", "move ")):
            # The agent now looks for something else, which may be where it has been before.
            self._visits, self._searched = [], set()

    def _with_notes(self, seen: Observation) -> Observation:
        self._commands = {_in_current_wording(command): command for command in seen.admissible}
        if self._here:
            self._visits = [*(place for place in self._visits if place != self._here), self._here]
            if f"open {self._here}" not in self._commands:
                self._searched.add(self._here)

        places = _first_of_each_kind(sorted(self._places(), key=self._place_order))
        at_this_place = [command for command in self._commands if self._here and command.endswith(f" {self._here}")]
        things = self._things(at_this_place)
        others = [command for command in at_this_place if command.startswith(VERBS_AT_A_PLACE)]
        notes = {
            "Searched": [place for place in places if place in self._searched],
            "Not searched": [place for place in places if place not in self._searched],
            "At": [self._here],
            "In reach": list(things),
            "Carrying": [self._hands.carried],
            "Can": [command.split()[0] for command in others],
        }
        text = "\n".join(f"{label}: {' '.join(items) or 'none'}" for label, items in notes.items())
        admissible = (*(f"go to {place}" for place in places), *things.values(), *others)
        return dataclasses.replace(seen, text=text, admissible=admissible)

    def _places(self) -> list[str]:
        return [command.removeprefix("go to ") for command in self._commands if command.startswith("go to ")]

    def _place_order(self, place: str) -> tuple[str, bool, int, int]:
        """Within a kind, a place that is not searched comes first, and of those the one least recently visited."""
        kind, number = place.split()
        last_visit = self._visits.index(place) if place in self._visits else -1
        return kind, place in self._searched, last_visit, int(number)

    def _things(self, at_this_place: list[str]) -> dict[str, str]:
        """Returns one object of each kind that can be taken or switched on, with the command that does so."""
        takes = [command for command in at_this_place if command.startswith("take ")]
        uses = [command for command in self._commands if command.startswith("use ")]
        commands = {" ".join(command.split()[1:3]): command for command in (*takes, *uses)}
        return {thing: commands[thing] for thing in _first_of_each_kind(commands)}


def _first_of_each_kind(names: Iterable[str]) -> list[str]:
    """A room can have over twenty cabinets. A name is a kind and a number, such as "cabinet 12"."""
    first: dict[str, str] = {}
    for name in names:
        first.setdefault(name.split()[0], name)
    return list(first.values())


def _in_current_wording(command: str) -> str:
    return _OLD_MOVE.sub(r"move \1 to \2", command)
