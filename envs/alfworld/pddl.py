"""Reads a game's PDDL problem for the fast engine: the syntax, then the room, then the goal."""

import collections
import re
from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple, TypeAlias

Expression: TypeAlias = "str | list[Expression]"
Fact: TypeAlias = tuple[str, ...]  # A predicate, followed by its arguments.
_Choice: TypeAlias = dict[str, str]  # An id for each of some variables.
_Condition: TypeAlias = tuple[Fact, bool]  # A fact whose arguments may be variables, and whether it must hold.

MAX_CHOICES = 100_000  # The most values of its variables that are tried while a goal is worked out.

_OF_AN_OBJECT = (
    *("pickupable", "moveable", "cleanable", "heatable", "coolable", "sliceable", "toggleable"),
    *("isclean", "ishot", "iscool", "issliced", "istoggled", "ison"),
    *("isreceptacleobject", "isreceptacleobjectfull"),
)
# The kinds of each predicate's arguments.
SIGNATURES: Mapping[str, tuple[str, ...]] = {
    **dict.fromkeys(_OF_AN_OBJECT, ("object",)),
    **dict.fromkeys(("openable", "opened", "full"), ("receptacle",)),
    **dict.fromkeys(("inreceptacle", "wasinreceptacle"), ("object", "receptacle")),
    **dict.fromkeys(("holdsany", "holdsanyreceptacleobject"), ("agent",)),
    "atlocation": ("agent", "location"),
    "cancontain": ("rtype", "otype"),
    "holds": ("agent", "object"),
    "inreceptacleobject": ("object", "object"),
    "objectatlocation": ("object", "location"),
    "objecttype": ("object", "otype"),
    "receptacleatlocation": ("receptacle", "location"),
    "receptacletype": ("receptacle", "rtype"),
}
# Real problems declare SinkType as a type of object. A receptacle of that type can clean, but nothing fits in it.
_SINK_SIGNATURE = ("receptacletype", "receptacle", "otype")
# The predicates that actions change. All others are fixed by the room.
_CHANGING = frozenset(
    {"atlocation", "holds", "holdsany", "inreceptacle", "objectatlocation", "opened"}
    | {"isclean", "iscool", "ishot", "ison", "issliced", "istoggled"}
)


class Refused(Exception):
    """Why the fast engine cannot play a game. `FastGame` adds the file's name and the fix."""


def tokenize(text: str) -> list[str]:
    text = re.sub(r";[^\n]*", "", text)
    if not text.isascii():
        raise Refused("its PDDL has a character outside ASCII")
    return text.lower().replace("(", " ( ").replace(")", " ) ").replace("?", " ?").split()


def parse(text: str) -> list[Expression]:
    """Returns the nested lists in `text`, which must have exactly one pair of outermost brackets."""
    open_lists: list[list[Expression]] = [[]]
    for token in tokenize(text):
        if token == "(":
            open_lists.append([])
        elif token == ")" and len(open_lists) > 1:
            closed = open_lists.pop()
            open_lists[-1].append(closed)
        else:
            open_lists[-1].append(token)
    match open_lists:
        case [[list(whole)]]:
            return whole
    raise Refused("its PDDL is not one complete list")


def words(expression: Expression) -> tuple[str, ...]:
    """Returns the items of a list that holds only words. Anything else, an empty list included, is refused."""
    if isinstance(expression, list):
        flat = tuple([item for item in expression if isinstance(item, str)])
        if flat and len(flat) == len(expression):
            return flat
    raise Refused(f"{expression!r:.100} is not a list of words")


def typed_names(expression: Expression) -> dict[str, str]:
    """Reads `a b - kind c - other` as {"a": "kind", "b": "kind", "c": "other"}."""
    kinds: dict[str, str] = {}
    pending: list[str] = []
    tokens = iter(words(expression))
    for token in tokens:
        if token == "-":
            kinds |= dict.fromkeys(pending, next(tokens, ""))
            pending = []
        elif token in kinds or token in pending:
            raise Refused(f"it declares {token!r:.100} twice")
        else:
            pending.append(token)
    return kinds | dict.fromkeys(pending, "object")  # In PDDL, this is the kind of a name without one.


class Problem(NamedTuple):
    kinds: Mapping[str, str]  # Each id's kind: "object", "receptacle", "location", "agent", "otype" or "rtype".
    names: Mapping[str, str]  # What the player calls each id that a fact mentions, such as "mug 2".
    facts: frozenset[Fact]  # What is true at the start.
    goal: Expression


def read_problem(text: str) -> Problem:
    sections = parse(text)
    if sections[-1:] == [[":metric", "minimize", ["total-cost"]]]:  # Only a planner needs this section.
        sections.pop()
    match sections:
        case [
            "define",
            ["problem", _],
            [":domain", "alfred"],
            [":objects", *ids],
            [":init", *init],
            [":goal", goal],
        ]:
            kinds = typed_names(ids)
            facts = frozenset(words(fact) for fact in init if not _is_cost(fact))
        case _:
            raise Refused("its problem is not a name, :domain, :objects, :init and :goal, in that order")
    for fact in facts:
        predicate, argument_kinds = fact[0], tuple(map(kinds.get, fact[1:]))
        if argument_kinds != SIGNATURES.get(predicate) and (predicate, *argument_kinds) != _SINK_SIGNATURE:
            raise Refused(f"the fact {fact!r:.100} has an unknown predicate or the wrong arguments")
    names = _names_of({argument for fact in facts for argument in fact[1:]})
    for id_ in names:
        name, has_position, _ = id_.partition("_bar_")
        if not name.isalnum() or (not has_position and kinds[id_] in ("object", "receptacle", "location")):
            raise Refused(f"the id {id_!r:.100} is not of the form Name_bar_Position")
    return Problem(kinds, names, facts, goal)


def _is_cost(fact: Expression) -> bool:
    """Whether this sets a number for the planner, as `(= (total-cost) 0)` does."""
    return len(fact) == 3 and fact[0] == "=" and isinstance(fact[2], str) and fact[2].isdigit()


def _names_of(ids: Iterable[str]) -> dict[str, str]:
    """Turns ids such as mug_bar_POSITION into names such as "mug 2".

    Like the official engine, this numbers the things of each name from the last id to the first, so lists count down.
    """
    counts: collections.Counter[str] = collections.Counter()
    names = {}
    for id_ in sorted(ids, reverse=True):
        name, has_position, _ = id_.partition("_bar_")
        if has_position:
            if "basin" in id_:  # A sink's basin has the id sink_bar_POSITION_bar_sinkbasin.
                name += "basin"
            counts[name] += 1
            name += f" {counts[name]}"
        names[id_] = name
    return names


class Goal:
    """Turns a goal into the few sets of facts that would meet it, so that checking a state is quick.

    The goal may be built of `exists`, `and`, facts, `=`, and `not` around the last two. Flattened, it says that there
    are values of some variables which satisfy all of some conditions.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._variables: dict[str, str] = {}  # Each variable's kind, by its name.
        conditions = self._flatten(problem.goal, scope={})
        changing = [condition for condition in conditions if condition[0][0] in _CHANGING]
        fixed = [condition for condition in conditions if condition not in changing]
        # A way to win, such as putting this mug on this shelf, is some facts that are needed and some that are barred.
        self._ways = [
            (
                {_fill(pattern, choice) for pattern, must_hold in changing if must_hold},
                {_fill(pattern, choice) for pattern, must_hold in changing if not must_hold},
            )
            for choice in self._choices(fixed)
        ]
        # A game that wants two of a thing and has only one is played, and never won, as in the official engine.
        # With any other impossible goal that engine is unpredictable, so we refuse the game.
        if not self._ways and not self._choices([(x, must_hold) for x, must_hold in fixed if must_hold or x[0] != "="]):
            raise Refused("nothing in its room can meet its goal")

    def is_met(self, facts: Set[Fact]) -> bool:
        return any(needed <= facts and barred.isdisjoint(facts) for needed, barred in self._ways)

    def _flatten(self, expression: Expression, scope: Mapping[str, str]) -> list[_Condition]:
        """`scope` maps the variables of the enclosing `exists` to their names in `self._variables`."""
        match expression:
            case ["and", *parts]:
                return [condition for part in parts for condition in self._flatten(part, scope)]
            case ["exists", declarations, body]:
                inner_scope = dict(scope)
                for name, kind in typed_names(declarations).items():
                    inner_scope[name] = f"? {len(self._variables)}"  # No id has a space, so this clashes with none.
                    self._variables[inner_scope[name]] = kind
                return self._flatten(body, inner_scope)
            case ["not", fact]:
                return [(self._pattern(fact, scope), False)]
        return [(self._pattern(expression, scope), True)]

    def _pattern(self, expression: Expression, scope: Mapping[str, str]) -> Fact:
        predicate, *arguments = words(expression)
        count = 2 if predicate == "=" else len(SIGNATURES.get(predicate, ()))
        are_declared = all(argument in scope or argument in self._problem.kinds for argument in arguments)
        if not (arguments and len(arguments) == count and are_declared):
            raise Refused(f"its goal has the unknown condition {expression!r:.100}")
        return (predicate, *(scope.get(argument, argument) for argument in arguments))

    def _choices(self, fixed: list[_Condition]) -> list[_Choice]:
        """Binds one variable after another, and drops a choice as soon as a fixed condition rules it out."""
        choices = self._satisfying([{}], fixed)
        for variable, kind in self._variables.items():
            own = [condition for condition in fixed if variable in condition[0]]
            # In PDDL, a variable of the kind "object" ranges over everything.
            values = [{variable: id_} for id_, id_kind in self._problem.kinds.items() if kind in (id_kind, "object")]
            values = self._satisfying(values, own)
            if len(choices) * len(values) > MAX_CHOICES:
                raise Refused(f"its goal takes over {MAX_CHOICES:,} tries to work out")
            choices = self._satisfying([choice | value for choice in choices for value in values], own)
        return choices

    def _satisfying(self, choices: list[_Choice], conditions: list[_Condition]) -> list[_Choice]:
        """All the choices bind the same variables. A condition on any other variable is left for later."""
        for pattern, must_hold in conditions:
            if choices and all(word in choices[0] for word in pattern if word in self._variables):
                choices = [choice for choice in choices if self._is_true(_fill(pattern, choice)) == must_hold]
        return choices

    def _is_true(self, fact: Fact) -> bool:
        return fact[1] == fact[2] if fact[0] == "=" else fact in self._problem.facts


def _fill(pattern: Fact, choice: _Choice) -> Fact:
    """Gives each variable in `pattern` its chosen value."""
    return tuple([choice.get(word, word) for word in pattern])
