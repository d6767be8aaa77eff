"""An ALFWorld engine that gives exactly the official one's text, without a planner.

A game's state is a set of facts such as ("inreceptacle", mug, shelf). An action changes that set and returns its text.
Where a rule looks odd, it copies the official engine. A game file holds its rules in a PDDL domain and its wording in
a grammar. We call that pair a dialect, and play only the dialects that we know by their hashes.
"""

import collections
import functools
import hashlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from pcsd_jax.envs.alfworld.games import BANNER, GameState, names_its_dialect, read_game
from pcsd_jax.envs.alfworld.pddl import Fact, Goal, Problem, Refused, read_problem, tokenize
from pcsd_jax.errors import UserError

# Each known domain has the types of receptacle that can clean an object, and may have a help command.
_DOMAINS = {
    "0c42dbe9f67ce247": (("sinktype", "sinkbasintype"), False),  # the old download
    "e733dcfa5154f9d5": (("sinktype", "sinkbasintype"), True),  # the current download
    "915e118f4f32b4d8": (("sinkbasintype",), True),  # the alfworld package
}
# The hashes of grammars are taken without the task sentence, which differs from game to game.
_OLD_GRAMMAR = "6292e55ccc81687f"
_GRAMMARS = (_OLD_GRAMMAR, "7ff97540646e04da", "4e131b7753366011")
# The official engine would read any of the excluded characters in a task as markup.
_TASK = re.compile(r'"(Your task is to: [^;|"<>\[\]#{}\\\x00-\x1f]*)"')

# A method that changes the facts and says what happened, and the ids to call it with.
_Action: TypeAlias = tuple[Callable[..., str], tuple[str, ...]]
# For each verb, the fact that it makes true of the object, and the fact that it makes false.
_TREATMENTS = {"clean": ("isclean", None), "heat": ("ishot", "iscool"), "cool": ("iscool", "ishot")}


class Dialect(NamedTuple):
    cleaners: tuple[str, ...]  # The types of receptacle that can clean an object.
    old_wording: bool  # Whether the game says "put X in/on Y" and "You arrive at loc 7".
    help: str | None  # What `help` prints, or None if it is not a command.


def recognise(game: dict[str, Any]) -> tuple[Dialect, str]:
    """Returns the dialect of a game file's content, and the sentence that sets its task."""
    if names_its_dialect(game):  # The real text of `help` is part of the grammar, which such a game lacks.
        dialect = Dialect(("sinkbasintype",), old_wording=False, help="Play one of the admissible commands.")
        return dialect, f"Your task is to: {game['task']}."
    grammar = game["grammar"]
    if (task := _TASK.search(grammar)) is None:
        raise Refused("its grammar has no task in plain text")
    return _dialect(game["pddl_domain"], grammar[: task.start(1)] + grammar[task.end(1) :]), task[1]


def rules_and_task(game: dict[str, Any]) -> list[object]:
    """Describes a known dialect by its meaning, so that games match whether they name their rules or embed them."""
    try:
        dialect, task = recognise(game)
    except Refused:  # Only the official engine plays this game.
        return [game["pddl_domain"], game["grammar"]]
    return [dialect.cleaners, dialect.old_wording, task]


@functools.lru_cache(maxsize=8)
def _dialect(domain: str, grammar: str) -> Dialect:
    if (domain_hash := _hash(tokenize(domain))) not in _DOMAINS:
        raise Refused(f"its PDDL domain is not a known one (fingerprint {domain_hash})")
    # White space matters inside a grammar's strings, and nowhere else.
    if (grammar_hash := _hash(re.findall(r'"""|"[^"]*"|\w+|\S', grammar))) not in _GRAMMARS:
        raise Refused(f"its grammar is not a known one (fingerprint {grammar_hash})")
    cleaners, has_help = _DOMAINS[domain_hash]
    help_text = None
    if has_help:
        if (match := re.search(r'(Available commands:[^"]*)"', grammar)) is None:
            raise Refused("its domain has a help action and its grammar has none")
        help_text = match[1].replace("\\n", "\n")
    return Dialect(cleaners, grammar_hash == _OLD_GRAMMAR, help_text)


def _hash(tokens: list[str]) -> str:
    return hashlib.sha256(" ".join(tokens).encode(errors="surrogatepass")).hexdigest()[:16]


class FastGame:
    """One `game.tw-pddl` file. Play goes on after a win, which can be undone, as in the official engine."""

    def __init__(self, path: str | Path) -> None:
        game = read_game(path)
        try:
            self._dialect, self._task = recognise(game)
            problem = read_problem(game["pddl_problem"])
            self._goal = Goal(problem)
            self._lay_out(problem)
        except (Refused, RecursionError) as reason:
            raise UserError(
                f"The fast engine cannot play {path}: {reason}. "
                "Replace the file if it is damaged; otherwise set env.engine=official."
            ) from None
        self.reset()

    def _lay_out(self, problem: Problem) -> None:
        """Works out what never changes during play: names, types, and where the receptacles stand."""
        self._names = problem.names
        self._first_facts = problem.facts
        # The official engine lists things in the order of their ids.
        self._objects = sorted(id_ for id_ in problem.names if problem.kinds[id_] == "object")
        self._types: dict[str, list[str]] = collections.defaultdict(list)
        for predicate, *ids in problem.facts:
            if predicate in ("objecttype", "receptacletype"):
                self._types[ids[0]].append(ids[1])
        places = sorted((fact[1], fact[2]) for fact in problem.facts if fact[0] == "receptacleatlocation")
        self._location_of = dict(places)
        if len(self._location_of) != len(places):
            raise Refused("a receptacle stands at two locations")
        starts = [fact[1:] for fact in problem.facts if fact[0] == "atlocation"]
        if len(starts) != 1 or list(problem.kinds.values()).count("agent") != 1:
            raise Refused("it does not have one agent at one location")
        self._agent, self._start = starts[0]
        if self._agent in ("i", "p"):  # TextWorld would see two agents, and list things twice.
            raise Refused(f"its agent has the id {self._agent!r}, which TextWorld reserves")

    def reset(self) -> GameState:
        self._facts: set[Fact] = set(self._first_facts)
        self._location = self._start
        view = self._look() if self._facing() else self._survey(self._location_of)
        return self._observe(f"{BANNER}\n\n{view}\n\n{self._task}")

    def step(self, command: str) -> GameState:
        action = self._actions.get(command.strip())
        if action is None:
            return GameState(text="Nothing happens.", admissible=self._state.admissible, won=self._state.won)
        method, ids = action
        return self._observe(method(self, *ids))

    def close(self) -> None:
        """There is nothing to free but memory."""

    def _observe(self, text: str) -> GameState:
        self._actions = self._admissible()
        won = self._goal.is_met(self._facts)
        self._state = GameState(text=text, admissible=tuple(sorted(self._actions)), won=won)
        return self._state

    # The admissible commands

    def _admissible(self) -> dict[str, _Action]:
        """Maps each command that can be played now to the action that it runs.

        The methods are stored unbound, because a reference cycle would keep finished games in memory.
        """
        names, facts, held = self._names, self._facts, self._held()
        actions: dict[str, _Action] = {"look": (FastGame._look, ()), "inventory": (FastGame._inventory, ())}
        if self._dialect.help is not None:
            actions["help"] = FastGame._help, ()
        for receptacle, location in self._location_of.items():
            if location == self._location:
                actions.update(self._admissible_at(receptacle, held))
            else:
                actions[f"go to {names[receptacle]}"] = FastGame._go_to, (receptacle,)
        for tool in held:
            # Only held objects can be examined, because a stray comma in the domain disables the other case.
            actions[f"examine {names[tool]}"] = FastGame._examine, (tool,)
            if "knifetype" in self._types[tool] or "butterknifetype" in self._types[tool]:
                for thing in self._lying_here():  # This includes things in a closed receptacle.
                    if ("sliceable", thing) in facts:
                        actions[f"slice {names[thing]} with {names[tool]}"] = FastGame._slice, (thing, tool)
        return actions

    def _admissible_at(self, receptacle: str, held: list[str]) -> Iterable[tuple[str, _Action]]:
        """Yields the commands that involve one receptacle at the agent's location."""
        names, facts, types = self._names, self._facts, self._types[receptacle]
        place, closed = names[receptacle], self._is_closed(receptacle)
        yield f"examine {place}", (FastGame._describe, (receptacle,))
        if closed:
            yield f"open {place}", (FastGame._open, (receptacle,))
        elif ("openable", receptacle) in facts:
            yield f"close {place}", (FastGame._shut, (receptacle,))
        can_take = not closed and ("holdsany", self._agent) not in facts
        for thing in self._contents(receptacle):
            if can_take and ("pickupable", thing) in facts:
                yield f"take {names[thing]} from {place}", (FastGame._take, (thing, receptacle))
            if ("toggleable", thing) in facts:
                yield f"use {names[thing]}", (FastGame._use, (thing,))
        appliances = {"clean": self._dialect.cleaners, "heat": ("microwavetype",), "cool": ("fridgetype",)}
        for thing in held:
            fits = any(("cancontain", holder, kind) in facts for holder in types for kind in self._types[thing])
            if fits and not closed:
                yield self._putting(names[thing], place), (FastGame._put, (thing, receptacle))
            for verb, appliance_types in appliances.items():  # An appliance also works when it is closed.
                if (f"{verb}able", thing) in facts and any(type_ in appliance_types for type_ in types):
                    yield f"{verb} {names[thing]} with {place}", (FastGame._treat, (verb, thing, receptacle))

    # The actions

    def _go_to(self, receptacle: str) -> str:
        self._facts.remove(("atlocation", self._agent, self._location))
        self._location = self._location_of[receptacle]
        self._facts.add(("atlocation", self._agent, self._location))
        place = self._location if self._dialect.old_wording else receptacle
        return f"You arrive at {self._names[place]}. {self._describe(receptacle)}"

    def _open(self, receptacle: str) -> str:
        self._facts.add(("opened", receptacle))
        return f"You open the {self._names[receptacle]}. {self._describe(receptacle)}"

    def _shut(self, receptacle: str) -> str:
        self._facts.remove(("opened", receptacle))
        return f"You close the {self._names[receptacle]}."

    def _take(self, thing: str, receptacle: str) -> str:
        # A thing can start in two receptacles, and then stays in the other. The fact "left" is ours, for `_look`.
        self._facts -= {("inreceptacle", thing, receptacle), ("objectatlocation", thing, self._location)}
        self._facts |= {("holds", self._agent, thing), ("holdsany", self._agent), ("left", thing, receptacle)}
        return f"You pick up the {self._names[thing]} from the {self._names[receptacle]}."

    def _put(self, thing: str, receptacle: str) -> str:
        self._facts |= {("inreceptacle", thing, receptacle), ("objectatlocation", thing, self._location)}
        self._facts -= {("holds", self._agent, thing), ("holdsany", self._agent), ("left", thing, receptacle)}
        phrase = self._putting(f"the {self._names[thing]}", f"the {self._names[receptacle]}")
        return f"You {phrase}."

    def _treat(self, verb: str, thing: str, receptacle: str) -> str:
        gained, lost = _TREATMENTS[verb]
        self._facts.add((gained, thing))
        if lost:
            self._facts.discard((lost, thing))
        return f"You {verb} the {self._names[thing]} using the {self._names[receptacle]}."

    def _use(self, thing: str) -> str:
        # "ison" flips at each use. The text follows "istoggled", which stays true, so it never says "turn off".
        self._facts ^= {("ison", thing)}
        self._facts.add(("istoggled", thing))
        return f"You turn on the {self._names[thing]}."

    def _slice(self, thing: str, knife: str) -> str:
        self._facts.add(("issliced", thing))
        return f"You sliced the {self._names[thing]} with the {self._names[knife]}."

    def _help(self) -> str:
        return self._dialect.help or ""

    def _inventory(self) -> str:
        if ("holdsany", self._agent) not in self._facts:
            return "You are not carrying anything."
        return f"You are carrying: {self._list(self._held())}."

    def _look(self) -> str:
        facing = self._facing()
        if not facing:
            return self._survey([])  # Only the introduction lists the room.
        # "Next to it" lists each thing that lies here, once for every receptacle here that it was taken from.
        moved = [thing for thing in self._lying_here() for at in facing if ("left", thing, at) in self._facts]
        return f"You are facing the {self._list(facing, article='')}. Next to it, you see {self._list(moved)}."

    def _survey(self, receptacles: Iterable[str]) -> str:
        return f"You are in the middle of a room. Looking quickly around you, you see {self._list(receptacles)}."

    def _describe(self, receptacle: str) -> str:
        name = self._names[receptacle]
        if self._is_closed(receptacle):
            return f"The {name} is closed."
        contents = self._list(self._contents(receptacle))
        if ("openable", receptacle) in self._facts:
            return f"The {name} is open. In it, you see {contents}."
        return f"On the {name}, you see {contents}."

    def _examine(self, thing: str) -> str:
        name, facts = self._names[thing], self._facts
        if ("isreceptacleobject", thing) in facts:
            inner = [it for it in self._objects if it != thing and ("inreceptacleobject", it, thing) in facts]
            return f"This is a normal {name}. In it, you see {self._list(inner)}."
        sliced = ("issliced", thing) in facts
        if adjectives := self._adjectives(thing):
            description = " and ".join(adjectives) + (" sliced" if sliced else "")
            return f"This is a {description} {name}."
        if ("toggleable", thing) in facts and ("istoggled", thing) in facts:
            return f"This {name} is on."
        if ("sliceable", thing) in facts and sliced:
            return f"This is a sliced {name}."
        return f"There's nothing special about {name}."

    # Questions about the state, and shared wording

    def _adjectives(self, thing: str) -> list[str]:
        """A cooled thing is called "cold", but "cool" if it is also clean or sliced."""
        clean, sliced = ("isclean", thing) in self._facts, ("issliced", thing) in self._facts
        adjectives = []
        if ("ishot", thing) in self._facts:
            adjectives.append("hot")
        elif ("iscool", thing) in self._facts:
            adjectives.append("cool" if clean or sliced else "cold")
        if clean:
            adjectives.append("clean")
        return adjectives

    def _held(self) -> list[str]:
        return [thing for thing in self._objects if ("holds", self._agent, thing) in self._facts]

    def _contents(self, receptacle: str) -> list[str]:
        return [thing for thing in self._objects if ("inreceptacle", thing, receptacle) in self._facts]

    def _lying_here(self) -> list[str]:
        return [thing for thing in self._objects if ("objectatlocation", thing, self._location) in self._facts]

    def _facing(self) -> list[str]:
        return [receptacle for receptacle, at in self._location_of.items() if at == self._location]

    def _is_closed(self, receptacle: str) -> bool:
        return ("openable", receptacle) in self._facts and ("opened", receptacle) not in self._facts

    def _putting(self, thing: str, place: str) -> str:
        return f"put {thing} in/on {place}" if self._dialect.old_wording else f"move {thing} to {place}"

    def _list(self, ids: Iterable[str], article: str = "a ") -> str:
        items = [article + self._names[id_] for id_ in ids]
        if len(items) > 1:
            items[-1] = f"and {items[-1]}"
        return ", ".join(items) or "nothing"
