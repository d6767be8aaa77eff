"""Writes small households as ALFWorld game files, which either engine plays.

Every room has a sinkbasin, a microwave, a fridge, and furniture of three groups. Each object has a usual group, so
there is something to learn about where to look.
"""

import dataclasses
import json
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pcsd_jax.envs.alfworld import games
from pcsd_jax.errors import UserError, user_path
from pcsd_jax.files import staged

FORMAT_VERSION = 1  # Raise this whenever the same settings would give other games.
SPLITS = tuple(games.SPLIT_SIZES)
_ROOM_DRAWS = 200  # Repeats are dropped, so a small household has fewer rooms than this.
_HELD_OUT_EVERY = 5  # One room in five is kept from training, and so is one task in five of every other room.
_T = TypeVar("_T")

FURNITURE = (
    ("countertop", "diningtable", "coffeetable"),
    ("cabinet", "drawer", "shelf"),
    ("desk", "dresser", "sidetable"),
)
# The objects of each group usually lie on that group's furniture. The lamp is always on the last group's.
OBJECTS = (
    ("apple", "egg", "potato", "tomato"),
    ("bowl", "knife", "mug", "plate"),
    ("book", "cd", "keychain", "pen"),
)
APPLIANCES = {"clean": "sinkbasin", "heat": "microwave", "cool": "fridge"}
LAMP = "desklamp"

FOOD, DISHES, BELONGINGS = OBJECTS
ALL_OBJECTS = FOOD + DISHES + BELONGINGS
# The number of the group to which each piece of furniture and each object belongs.
GROUP = {name: number for groups in (FURNITURE, OBJECTS) for number, group in enumerate(groups) for name in group}
WITH_DOORS = ("cabinet", "drawer", "fridge", "microwave")
# The objects of which each PDDL predicate is true.
ABILITIES = {
    "pickupable": ALL_OBJECTS,
    "cleanable": FOOD + DISHES,
    "heatable": (*FOOD, "mug", "plate"),
    "coolable": (*FOOD, "bowl", "mug", "plate"),
    "sliceable": FOOD,
    "isReceptacleObject": ("bowl", "mug", "plate"),
    "toggleable": (LAMP,),
}


@dataclasses.dataclass(frozen=True)
class TaskType:
    sentence: str
    goal: str  # The PDDL conditions on the object ?o and the receptacle ?r, other than the object's type.
    verb: str = ""  # What must be done to the object before it is placed.
    count: int = 1  # How many objects are wanted.


_PLACED = "(receptacleType ?r {target}Type) (inReceptacle ?o ?r)"
_LOOK = "look_at_obj_in_light"
TASK_TYPES = {
    "pick_and_place_simple": TaskType("put a {object} in {target}", _PLACED),
    _LOOK: TaskType(
        "look at {object} under the {target}",
        "(holds agent1 ?o) (exists (?lamp - object ?l - location) (and (objectType ?lamp {target}Type)"
        " (isToggled ?lamp) (inReceptacle ?lamp ?r) (receptacleAtLocation ?r ?l) (atLocation agent1 ?l)))",
    ),
    "pick_clean_then_place_in_recep": TaskType("put a clean {object} in {target}", f"{_PLACED} (isClean ?o)", "clean"),
    "pick_heat_then_place_in_recep": TaskType("put a hot {object} in {target}", f"{_PLACED} (isHot ?o)", "heat"),
    "pick_cool_then_place_in_recep": TaskType("put a cool {object} in {target}", f"{_PLACED} (isCool ?o)", "cool"),
    "pick_two_obj_and_place": TaskType(
        "put two {object} in {target}",
        _PLACED + " (exists (?p - object) (and (objectType ?p {object}Type) (not (= ?o ?p)) (inReceptacle ?p ?r)))",
        count=2,
    ),
}


@dataclasses.dataclass(frozen=True)
class Household:
    receptacles: int = 6  # This counts the three appliances.
    objects: int = 5  # How many things can be picked up.
    closed_share: float = 0.0  # The chance that a cabinet, drawer, fridge or microwave has a door, which starts closed.
    stray_share: float = 0.1  # The chance that an object lies on any furniture, instead of on its usual group's.
    task_types: tuple[str, ...] = tuple(TASK_TYPES)  # The games take these types in turn.

    def __post_init__(self) -> None:
        for name, low, high in (("receptacles", 6, 100), ("objects", 2, 200)):
            value = getattr(self, name)
            if not isinstance(value, int) or not low <= value <= high:
                raise UserError(f"A household's {name} is {value!r}. Give a whole number from {low} to {high}.")
        for name in ("closed_share", "stray_share"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 <= value <= 1:
                raise UserError(f"A household's {name} is {value!r}. Give a number from 0 to 1.")
        if not self.task_types or not set(self.task_types) <= set(TASK_TYPES):
            raise UserError(f"A household's task_types are {self.task_types!r}. Give some of {', '.join(TASK_TYPES)}.")


def generate_games(
    folder: str | Path, seed: int, counts: Mapping[str, int], household: Household | None = None
) -> None:
    """Writes `counts[split]` games to `folder/json_2.1.1/split`: all of them, or on any failure none.

    valid_seen has tasks that training lacks, in training's rooms; valid_unseen has other rooms.
    Games already written with the same settings are kept. Nothing else is ever overwritten.
    """
    if not set(counts) <= set(SPLITS) or not all(isinstance(n, int) and n >= 0 for n in counts.values()):
        raise UserError(f"Cannot generate {dict(counts)}. Give a whole number of games for any of {SPLITS}.")
    if counts.get("valid_seen") and not counts.get("train"):
        raise UserError("valid_seen uses the rooms of the training games. Ask for at least one of those.")
    household = household or Household()
    counts = {split: counts.get(split, 0) for split in SPLITS}
    settings = json.dumps({"version": FORMAT_VERSION, "seed": seed, **counts, **dataclasses.asdict(household)})
    root = user_path(folder) / games.GAMES_FOLDER
    record = root / games.GENERATED_FILE
    try:
        if not any(root.glob("*")):
            with staged(root) as draft:
                if not record.is_file():  # Another process may have done the work while this one waited.
                    _write_splits(draft, seed, counts, household)
                    (draft / record.name).write_bytes(settings.encode())
    except OSError as error:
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
            wanted, target = dice.pick(_possible_tasks(rooms[number], number, task_type, split))
            scene = Scene(rooms[number], task_type, wanted, target, household, dice)
            trial = root / split / f"{task_type}-{wanted}-{target}-{number}" / f"trial_{index:06d}"
            trial.mkdir(parents=True)
            _write_json(trial / games.GAME_FILE, scene.game_file())
            _write_json(trial / games.TRAJECTORY_FILE, {"task_id": f"{split}_{trial.name}", "task_type": task_type})


def _draw_rooms(seed: int, household: Household) -> list[tuple[str, ...]]:
    """Draws distinct rooms. A room is its sorted furniture, which is drawn from the three groups in turn."""
    dice = Dice(seed, "rooms")
    groups = [FURNITURE[i % len(FURNITURE)] for i in range(household.receptacles - len(APPLIANCES))]
    rooms = [tuple(sorted(dice.pick(group) for group in groups)) for _ in range(_ROOM_DRAWS)]
    return list(dict.fromkeys(rooms))


def _possible_tasks(room: Sequence[str], room_number: int, task_type: str, split: str) -> list[tuple[str, str]]:
    """Lists each (object, target) that the split may ask for in a room. No object is wanted where it usually is."""
    if task_type == _LOOK:
        tasks = [(wanted, LAMP) for wanted in ALL_OBJECTS]
    else:
        verb = TASK_TYPES[task_type].verb
        objects = ABILITIES[f"{verb}able"] if verb else ALL_OBJECTS
        tasks = [(thing, place) for thing in objects for place in dict.fromkeys(room) if GROUP[thing] != GROUP[place]]
    # Training and valid_seen share rooms, but no task.
    held_out = [task for i, task in enumerate(tasks) if (i + room_number) % _HELD_OUT_EVERY == 0]
    trained = [task for task in tasks if task not in held_out]
    return {"train": trained, "valid_seen": held_out, "valid_unseen": tasks}[split]


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_bytes(json.dumps(value).encode())


class Dice:
    """Makes random choices from `random()` alone, the one method whose results Python keeps across versions."""

    def __init__(self, *key: object) -> None:
        self.random = random.Random("/".join(map(str, key))).random

    def pick(self, items: Sequence[_T]) -> _T:
        return items[int(self.random() * len(items))]

    def shuffled(self, items: Sequence[_T]) -> list[_T]:
        return sorted(items, key=lambda _: self.random())


@dataclasses.dataclass(frozen=True)
class _Thing:
    type: str
    number: int

    def __str__(self) -> str:
        return f"{self.type} {self.number}"

    @property
    def id(self) -> str:
        """The engines derive this thing's name from its id.

        They number ids from last to first, and append "basin" to a name whose id contains that word.
        """
        position = f"_bar_{999 - self.number}"
        return f"sink{position}_bar_sinkbasin" if self.type == "sinkbasin" else self.type + position


def _numbered(types: Sequence[str]) -> list[_Thing]:
    """Turns [desk, shelf, desk] into [desk 1, shelf 1, desk 2]."""
    return [_Thing(type_, types[: i + 1].count(type_)) for i, type_ in enumerate(types)]


class Scene:
    """One game's room, with its objects placed. The task is to bring `wanted` to `target`."""

    def __init__(
        self, room: Sequence[str], task_type: str, wanted: str, target: str, household: Household, dice: Dice
    ) -> None:
        self.type, self.wanted, self.target = TASK_TYPES[task_type], wanted, target
        furniture = _numbered(room)
        self.receptacles = furniture + _numbered(list(APPLIANCES.values()))
        self.closed = [
            place for place in self.receptacles if place.type in WITH_DOORS and dice.random() < household.closed_share
        ]
        deck = dice.shuffled([name for name in ALL_OBJECTS if name != wanted])
        others = [deck[i % len(deck)] for i in range(household.objects - self.type.count)]
        self.places: dict[_Thing, _Thing] = {}  # Where each object lies at the start.
        for thing in _numbered([wanted] * self.type.count + others):
            if dice.random() < household.stray_share:
                # A wanted object never starts on the target, where the task would be done already.
                places = [place for place in furniture if (thing.type, place.type) != (wanted, target)]
            else:
                places = [place for place in furniture if GROUP[place.type] == GROUP[thing.type]]
            self.places[thing] = dice.pick(places)
        self.places[_Thing(LAMP, 1)] = dice.pick([place for place in furniture if place.type in FURNITURE[-1]])

    def game_file(self) -> dict[str, Any]:
        """Embeds the alfworld package's rules, as a real game does. Without that package, the game only names them."""
        task = self._fill(self.type.sentence)
        named = {"dialect": games.PACKAGE_DIALECT, "task": task}
        rules = games.package_rules(task) if games.package_folder() else named
        return {**rules, "pddl_problem": self.problem(), "solvable": True, "walkthrough": self.walkthrough()}

    def _fill(self, template: str) -> str:
        return template.format(object=self.wanted, target=self.target)

    def problem(self) -> str:
        """Writes the room and the goal in PDDL."""
        location = {place: f"loc_bar_{i}" for i, place in enumerate(self.receptacles)}
        object_types = list(dict.fromkeys(thing.type for thing in self.places))
        receptacle_types = list(dict.fromkeys(place.type for place in self.receptacles))
        ids = ["agent1 - agent", "loc_bar_start - location"]
        ids += [f"{name}Type - otype" for name in object_types]
        ids += [f"{name}Type - rtype" for name in receptacle_types]
        facts = ["atLocation agent1 loc_bar_start"]
        for place in self.receptacles:
            ids += [f"{place.id} - receptacle", f"{location[place]} - location"]
            facts.append(f"receptacleType {place.id} {place.type}Type")
            facts.append(f"receptacleAtLocation {place.id} {location[place]}")
        facts += [f"openable {place.id}" for place in self.closed]
        for thing, place in self.places.items():
            ids.append(f"{thing.id} - object")
            facts.append(f"objectType {thing.id} {thing.type}Type")
            facts += [f"inReceptacle {thing.id} {place.id}", f"objectAtLocation {thing.id} {location[place]}"]
            facts += [f"{ability} {thing.id}" for ability, able in ABILITIES.items() if thing.type in able]
        for holder in receptacle_types:
            fits = FOOD + DISHES if holder in APPLIANCES.values() else ALL_OBJECTS
            facts += [f"canContain {holder}Type {name}Type" for name in object_types if name in fits]
        goal = self._fill(f"(objectType ?o {{object}}Type) {self.type.goal}")
        lines = ["(define (problem generated) (:domain alfred)", "(:objects", *ids, ")", "(:init"]
        lines += [*(f"({fact})" for fact in facts), ")"]
        return "\n".join([*lines, f"(:goal (exists (?o - object ?r - receptacle) (and {goal}))))", ""])

    def walkthrough(self) -> list[str]:
        """Lists the commands of a player who knows where everything is."""
        commands: list[str] = []
        closed = set(self.closed)
        here = None

        def visit(place: _Thing, command: str, reach_in: bool = True) -> None:
            """Goes to `place` if need be, opens it if the command reaches in, and then plays the command."""
            nonlocal here
            if place != here:
                commands.append(f"go to {place}")
                here = place
            if reach_in and place in closed:
                commands.append(f"open {place}")
                closed.remove(place)
            commands.append(command)

        target = _Thing(self.target, 1)
        for number in range(1, self.type.count + 1):
            thing = _Thing(self.wanted, number)
            visit(self.places[thing], f"take {thing} from {self.places[thing]}")
            if self.type.verb:
                appliance = _Thing(APPLIANCES[self.type.verb], 1)
                visit(appliance, f"{self.type.verb} {thing} with {appliance}", reach_in=False)
            if self.target == LAMP:
                visit(self.places[target], f"use {target}")
            else:
                visit(target, f"move {thing} to {target}")
        return commands
