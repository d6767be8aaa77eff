"""Trains the base model of configs/alfworld_small.py from random weights, on a script's play of the training games.

    python -m pcsd_jax.alfworld_small.build --output=DIR

The script reads the prompt's text and nothing else. It has four careless habits: searching a place again, overlooking
the object, skipping its treatment, and dropping it on the way. Skills make them rare, and that is the whole reason why
the base model plays better with skills. A careful choice's reasoning begins with "so", and a careless one's with "but".
"""

import itertools
import random
import re
from pathlib import Path
from typing import NamedTuple

from pcsd_jax.configs.alfworld_small import get_config
from pcsd_jax.envs.alfworld.generate import APPLIANCES, LAMP
from pcsd_jax.envs.protocol import Observation
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.quickstart.environment import ADJECTIVES
from pcsd_jax.quickstart.imitation import BATCH_ROWS, build_from_flags, demonstrations, train_from_scratch
from pcsd_jax.training.environments import Environments

SPEC = ModelSpec("qwen3", layers=3, width=64, mlp_width=128, heads=4, kv_heads=2, head_size=16, rope_base=1e5)
STEPS = 3000
WITHOUT_SKILLS, WITH_SKILLS = 0.6, 0.1  # These say how often a habit takes over where it could.
# These hold many things and have no door, so a careful search begins with them.
SURFACES = (
    *("countertop", "diningtable", "coffeetable", "sidetable", "desk", "dresser", "tvstand", "cart"),
    *("sofa", "armchair", "ottoman", "bed", "toilet"),
)
_VERBS = {adjective: verb for verb, adjective in ADJECTIVES.items()}
# Each type of task has two wordings, such as "put a hot egg in fridge." and "heat some egg and put it in fridge."
_TASK = re.compile(
    r"(?:put a |put some |put |find |look at |examine the )?(?:(two|clean|hot|heat|cool) (?:some )?)?(\w+) .* (\w+)\."
)
# A token is a tag, the label of a line, a blank line, or a word or number with the space before it.
_TOKEN = re.compile(r"</?\w+>|\n[\w ]+:|\n\n| ?\w+")


def build(output: Path, steps: int = STEPS) -> list[float]:
    """Writes a Hugging Face folder, once training has ended. Returns each update's loss."""
    config = get_config()
    endless = demonstrations(Environments(config), _script, config.env.max_turns, detour_share=0.05)
    turns = list(itertools.islice(endless, steps * BATCH_ROWS))
    # The vocabulary comes from the demonstrations, so it owes nothing to the validation games.
    found = {word for turn in turns for message in turn["messages"] for word in _TOKEN.findall(message["content"])}
    words = sorted(word for word in found if len(word) > 1)  # Single characters are tokens already.
    return train_from_scratch(SPEC, words, turns, output, steps, micro_tokens=1024)


def _script(seen: Observation, has_skills: bool, dice: random.Random) -> tuple[str, str]:
    return ScriptedTurn(seen.goal, seen.text, WITH_SKILLS if has_skills else WITHOUT_SKILLS, dice).move()


class Move(NamedTuple):
    reasoning: str
    command: str

    def after(self, sentence: str) -> "Move":
        return Move(f"{sentence} {self.reasoning}", self.command)


class ScriptedTurn:
    """`task` and `notes` are the two parts of the prompt. `carelessness` is the chance that a habit takes over."""

    def __init__(self, task: str, notes: str, carelessness: float, dice: random.Random) -> None:
        self.carelessness, self.dice = carelessness, dice
        lines = dict(line.split(": ") for line in notes.splitlines())
        quality, self.wanted, self.target = _TASK.findall(task)[0]
        self.wants_two = quality == "two"
        self.adjective = "" if self.wants_two else ADJECTIVES.get(quality, quality)
        self.searched, self.new_places = _by_kind(lines["Searched"]), _by_kind(lines["Not searched"])
        self.here, self.in_reach = lines["At"], _by_kind(lines["In reach"])
        self.carried = lines["Carrying"]  # such as "clean mug 2"
        self.held = " ".join(self.carried.split()[-2:])  # such as "mug 2"
        self.verbs = lines["Can"].split()

    def move(self) -> Move:
        amount = "two" if self.wants_two else f"a {self.adjective}".strip()
        need = f"I need {amount} {self.wanted} {'under' if self.target == LAMP else 'in'} the {self.target}."
        if self.carried == "none":
            return self._fetch().after(f"{need} I carry nothing.")
        return self._carry().after(f"{need} I carry the {self.carried}.")

    def _fetch(self) -> Move:
        if self.wants_two and self.wanted in self.in_reach and self._is_at(self.target):
            return self._search(f"The {self.in_reach[self.wanted]} is delivered")
        if self.wanted not in self.in_reach:
            if "open" in self.verbs:
                return Move(f"The {self.wanted} may be behind this door, so I open it.", f"open {self.here}")
            return self._search(f"The {self.wanted} is not here")
        thing = self.in_reach[self.wanted]
        if self._slips():
            return self._go_anywhere().after(f"The {thing} is here, but I move on.")
        return Move(f"The {thing} is here, so I take it.", f"take {thing} from {self.here}")

    def _search(self, finding: str) -> Move:
        if self.searched and self._slips():
            return self._go_to_one_of(self.searched).after(f"{finding}, but I try an old place.")
        return self._go_to_likely_place().after(f"{finding}, so I try a new place.")

    def _carry(self) -> Move:
        if self.held.split()[0] != self.wanted:
            return self._get_rid_of_it().after("It is the wrong thing, so I drop it.")
        if self.adjective and not self.carried.startswith(f"{self.adjective} "):
            verb = _VERBS[self.adjective]
            if self._slips():
                return self._deliver().after(f"It is not {self.adjective}, but I deliver it.")
            return self._treat(verb).after(f"It is not {self.adjective}, so I {verb} it.")
        if self._slips() and not self._is_at(self.target):
            return self._get_rid_of_it().after("It is ready, but I drop it.")
        return self._deliver().after("It is ready, so I deliver it.")

    def _treat(self, verb: str) -> Move:
        if verb in self.verbs:
            return Move(f"The {APPLIANCES[verb]} is here.", f"{verb} {self.held} with {self.here}")
        return self._head_for(APPLIANCES[verb])

    def _deliver(self) -> Move:
        if self.target == LAMP:
            if LAMP in self.in_reach:
                return Move(f"The {LAMP} is here.", f"use {self.in_reach[LAMP]}")
            return self._go_to_likely_place().after(f"The {LAMP} is elsewhere.")
        if not self._is_at(self.target):
            return self._head_for(self.target)
        if "open" in self.verbs:
            return Move(f"The {self.target} is closed.", f"open {self.here}")
        return Move(f"The {self.target} is here.", f"move {self.held} to {self.here}")

    def _get_rid_of_it(self) -> Move:
        if "move" in self.verbs:
            return Move("It fits here.", f"move {self.held} to {self.here}")
        return self._go_anywhere()

    def _head_for(self, kind: str) -> Move:
        places = self.searched | self.new_places
        if kind not in places:  # The game offers no way to a place that shares the agent's spot.
            return self._go_anywhere()
        return Move(f"The {kind} is elsewhere.", f"go to {places[kind]}")

    def _go_to_likely_place(self) -> Move:
        surfaces = {kind: place for kind, place in self.new_places.items() if kind in SURFACES}
        return self._go_to_one_of(surfaces or self.new_places or self.searched)

    def _go_anywhere(self) -> Move:
        return self._go_to_one_of(self.searched | self.new_places)

    def _go_to_one_of(self, places: dict[str, str]) -> Move:
        kind = self.dice.choice(list(places))
        return Move(f"I choose the {kind}.", f"go to {places[kind]}")

    def _is_at(self, kind: str) -> bool:
        return self.here.split()[0] == kind

    def _slips(self) -> bool:
        return self.dice.random() < self.carelessness


def _by_kind(names: str) -> dict[str, str]:
    """Turns "cabinet 3 fridge 1" into {"cabinet": "cabinet 3", "fridge": "fridge 1"}."""
    return {kind: f"{kind} {number}" for kind, number in re.findall(r"(\w+) (\d+)", names)}


if __name__ == "__main__":
    build_from_flags("alfworld_small", build, STEPS)
