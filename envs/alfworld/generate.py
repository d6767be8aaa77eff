"""Writes small households as ALFWorld game files, which either engine plays.

Every room has a sinkbasin, a microwave, a fridge, and furniture of three groups. Each object has a usual
group, so there is something to learn about where to look.
"""

import dataclasses
import importlib.util
import json
import random
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pcsd_jax.envs.alfworld.games import GAME_FILE
from pcsd_jax.envs.alfworld.splits import GAMES_FOLDER, GENERATED_FILE, TRAJECTORY_FILE
from pcsd_jax.errors import UserError
from pcsd_jax.paths import user_path

FORMAT_VERSION = 1  # raised whenever the same settings would give other games
SPLITS = ("train", "valid_seen", "valid_unseen")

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

_FOOD, _DISHES, _BELONGINGS = OBJECTS
_ALL_OBJECTS = _FOOD + _DISHES + _BELONGINGS
_GROUP = {name: i for groups in (FURNITURE, OBJECTS) for i, group in enumerate(groups) for name in group}
_WITH_DOORS = ("cabinet", "drawer", "fridge", "microwave")
_ABILITIES = {
    "pickupable": _ALL_OBJECTS,
    "cleanable": _FOOD + _DISHES,
    "heatable": (*_FOOD, "mug", "plate"),
    "coolable": (*_FOOD, "bowl", "mug", "plate"),
    "sliceable": _FOOD,
    "isReceptacleObject": ("bowl", "mug", "plate"),
    "toggleable": (LAMP,),
}

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class _TaskType:
    sentence: str
    goal: str  # PDDL on the object ?o and the receptacle ?r, beside that ?o has the right type
    verb: str = ""  # what must be done to the object on the way
    count: int = 1


_PLACED = "(receptacleType ?r {target}Type) (inReceptacle ?o ?r)"
_LOOK = "look_at_obj_in_light"
_TASK_TYPES = {
    "pick_and_place_simple": _TaskType("put a {object} in {target}", _PLACED),
    _LOOK: _TaskType(
        "look at {object} under the {target}",
        "(holds agent1 ?o) (exists (?lamp - object ?l - location) (and (objectType ?lamp {target}Type)"
        " (isToggled ?lamp) (inReceptacle ?lamp ?r) (receptacleAtLocation ?r ?l) (atLocation agent1 ?l)))",
    ),
    "pick_clean_then_place_in_recep": _TaskType("put a clean {object} in {target}", f"{_PLACED} (isClean ?o)", "clean"),
    "pick_heat_then_place_in_recep": _TaskType("put a hot {object} in {target}", f"{_PLACED} (isHot ?o)", "heat"),
    "pick_cool_then_place_in_recep": _TaskType("put a cool {object} in {target}", f"{_PLACED} (isCool ?o)", "cool"),
    "pick_two_obj_and_place": _TaskType(
        "put two {object} in {target}",
        _PLACED + " (exists (?p - object) (and (objectType ?p {object}Type) (not (= ?o ?p)) (inReceptacle ?p ?r)))",
        count=2,
    ),
}


@dataclasses.dataclass(frozen=True)
class Household:
    receptacles: int = 6  # the three appliances included
    objects: int = 5  # that can be picked up
    closed_share: float = 0.0  # of cabinets, drawers, fridges and microwaves; the others have no door
    stray_share: float = 0.1  # of objects, which lie on any furniture instead of their usual group's
    task_types: tuple[str, ...] = tuple(_TASK_TYPES)  # dealt in turn

    def __post_init__(self) -> None:
        for name, low, high in (("receptacles", 6, 100), ("objects", 2, 200)):
            value = getattr(self, name)
            if not isinstance(value, int) or not low <= value <= high:
                raise UserError(f"A household's {name} is {value!r}. Give a whole number from {low} to {high}.")
        for name in ("closed_share", "stray_share"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 <= value <= 1:
                raise UserError(f"A household's {name} is {value!r}. Give a number from 0 to 1.")
        if not self.task_types or not set(self.task_types) <= set(_TASK_TYPES):
            raise UserError(f"A household's task_types are {self.task_types!r}. Give some of {', '.join(_TASK_TYPES)}.")


def generate_games(
    folder: str | Path,
    seed: int,
    counts: Mapping[str, int],
    household: Household = Household(),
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
        if not record.is_file():  # otherwise another process finished first
            raise UserError(f"Cannot write games to {root}: {error}. Choose another folder.") from error
    if not record.is_file() or record.read_bytes() != settings.encode():
        raise UserError(f"{root} holds games other than those asked for. Choose another folder, or remove it.")


class _Dice:
    """Draws through `random()` alone, the one method whose results Python promises to keep."""

    def __init__(self, *key: object) -> None:
        self.random = random.Random("/".join(map(str, key))).random

    def pick(self, items: Sequence[_T]) -> _T:
        return items[int(self.random() * len(items))]

    def shuffled(self, items: Sequence[_T]) -> list[_T]:
        return sorted(items, key=lambda _: self.random())


def _write_splits(root: Path, seed: int, counts: Mapping[str, int], household: Household) -> None:
    domain, grammar = _package_file("alfred.pddl"), _package_file("alfred.twl2")
    dice = _Dice(seed, "rooms")
    slots = [FURNITURE[i % len(FURNITURE)] for i in range(household.receptacles - len(APPLIANCES))]
    rooms = list(dict.fromkeys(tuple(sorted(map(dice.pick, slots))) for _ in range(200)))
    numbers: dict[str, list[int]] = {
        "train": [number for number in range(len(rooms)) if number % 5],
        "valid_seen": [],  # filled as the training games are drawn
        "valid_unseen": list(range(0, len(rooms), 5)),
    }
    for split in SPLITS:
        (root / split).mkdir(parents=True)
        for index in range(counts[split]):
            dice = _Dice(seed, split, index)
            number = dice.pick(numbers[split])
            type_ = household.task_types[index % len(household.task_types)]
            tasks = _tasks(rooms[number], type_)
            if split != "valid_unseen":  # a fifth of each room's tasks is kept from training
                tasks = [task for i, task in enumerate(tasks) if ((i + number) % 5 > 0) == (split == "train")]
            if split == "train":
                numbers["valid_seen"].append(number)
            wanted, target = dice.pick(tasks)
            scene = _Scene(rooms[number], type_, wanted, target, household, dice)
            trial = root / split / f"{type_}-{wanted}-{target}-{number}" / f"trial_{index:06d}"
            trial.mkdir(parents=True)
            game = {
                "pddl_domain": domain,
                "grammar": grammar.replace("UNKNOWN GOAL", scene.fill(scene.type.sentence)),
                "pddl_problem": scene.problem(),
                "solvable": True,
                "walkthrough": scene.walkthrough(),
            }
            _write_json(trial / GAME_FILE, game)
            _write_json(trial / TRAJECTORY_FILE, {"task_id": f"{split}_{trial.name}", "task_type": type_})


def _tasks(furniture: Sequence[str], type_: str) -> list[tuple[str, str]]:
    """Each (object, target) of a task type in a room. An object is never wanted where it usually is."""
    if type_ == _LOOK:
        return [(wanted, LAMP) for wanted in _ALL_OBJECTS]
    verb = _TASK_TYPES[type_].verb
    objects = _ABILITIES[f"{verb}able"] if verb else _ALL_OBJECTS
    return [(it, target) for it in objects for target in dict.fromkeys(furniture) if _GROUP[it] != _GROUP[target]]


@dataclasses.dataclass(frozen=True)
class _Thing:
    type: str
    number: int

    def __str__(self) -> str:
        return f"{self.type} {self.number}"

    @property
    def id(self) -> str:
        """The engines number ids from last to first, and add "basin" to a name whose id has it."""
        position = f"_bar_{999 - self.number}"
        return f"sink{position}_bar_sinkbasin" if self.type == "sinkbasin" else self.type + position


def _numbered(types: Sequence[str]) -> list[_Thing]:
    return [_Thing(type_, types[: i + 1].count(type_)) for i, type_ in enumerate(types)]


class _Scene:
    """One game's room, with its objects placed."""

    def __init__(
        self, room: Sequence[str], type_: str, wanted: str, target: str, household: Household, dice: _Dice
    ) -> None:
        self.type, self.wanted, self.target = _TASK_TYPES[type_], wanted, target
        furniture = _numbered(room)
        self.receptacles = furniture + _numbered(list(APPLIANCES.values()))
        self.closed = [
            it for it in self.receptacles if it.type in _WITH_DOORS and dice.random() < household.closed_share
        ]
        deck = dice.shuffled([name for name in _ALL_OBJECTS if name != wanted])
        others = [deck[i % len(deck)] for i in range(household.objects - self.type.count)]
        self.places: dict[_Thing, _Thing] = {}
        for thing in _numbered([wanted] * self.type.count + others):
            if dice.random() < household.stray_share:
                places = [it for it in furniture if (thing.type, it.type) != (wanted, target)]
            else:
                places = [it for it in furniture if _GROUP[it.type] == _GROUP[thing.type]]
            self.places[thing] = dice.pick(places)
        self.places[_Thing(LAMP, 1)] = dice.pick([it for it in furniture if it.type in FURNITURE[-1]])

    def fill(self, template: str) -> str:
        return template.format(object=self.wanted, target=self.target)

    def problem(self) -> str:
        location = {it: f"loc_bar_{i}" for i, it in enumerate(self.receptacles)}
        object_types = list(dict.fromkeys(thing.type for thing in self.places))
        receptacle_types = list(dict.fromkeys(it.type for it in self.receptacles))
        ids = ["agent1 - agent", "loc_bar_start - location"]
        ids += [f"{name}Type - otype" for name in object_types]
        ids += [f"{name}Type - rtype" for name in receptacle_types]
        facts = ["atLocation agent1 loc_bar_start"]
        for it in self.receptacles:
            ids += [f"{it.id} - receptacle", f"{location[it]} - location"]
            facts += [f"receptacleType {it.id} {it.type}Type", f"receptacleAtLocation {it.id} {location[it]}"]
        facts += [f"openable {it.id}" for it in self.closed]
        for thing, place in self.places.items():
            ids.append(f"{thing.id} - object")
            facts.append(f"objectType {thing.id} {thing.type}Type")
            facts += [f"inReceptacle {thing.id} {place.id}", f"objectAtLocation {thing.id} {location[place]}"]
            facts += [f"{ability} {thing.id}" for ability, able in _ABILITIES.items() if thing.type in able]
        for holder in receptacle_types:
            fits = _FOOD + _DISHES if holder in APPLIANCES.values() else _ALL_OBJECTS
            facts += [f"canContain {holder}Type {name}Type" for name in object_types if name in fits]
        goal = self.fill(f"(objectType ?o {{object}}Type) {self.type.goal}")
        lines = ["(define (problem generated) (:domain alfred)", "(:objects", *ids, ")", "(:init"]
        lines += [*(f"({fact})" for fact in facts), ")"]
        return "\n".join([*lines, f"(:goal (exists (?o - object ?r - receptacle) (and {goal}))))", ""])

    def walkthrough(self) -> list[str]:
        """Goes straight to each place, as someone would who knew where everything is."""
        commands: list[str] = []
        closed = set(self.closed)
        here = None

        def visit(place: _Thing, command: str, reach_in: bool = True) -> None:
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


def _package_file(name: str) -> str:
    spec = importlib.util.find_spec("alfworld")  # importing it would create a folder in the user's home
    path = Path(spec.origin).parent / "data" / name if spec and spec.origin else None
    if path is None or not path.is_file():
        raise UserError(f"Generating games needs {name} from the alfworld package. Run: pip install alfworld")
    return path.read_text(encoding="utf-8")


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_bytes(json.dumps(value).encode())
