"""Reads a game's PDDL problem for the fast engine: the syntax, then the room, then the goal."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import NamedTuple, TypeAlias

Expression: TypeAlias = "str | list[Expression]"
Fact: TypeAlias = tuple[str, ...]  # A predicate, followed by its arguments.
_Choice: TypeAlias = dict[str, str]  # An id for each of some variables.

MAX_DEPTH = 50  # Real games reach a depth of 10.
MAX_IDS = 2_000  # The largest real game has 363.
MAX_TERMS = 50  # The most variables and conditions that a goal may have in all.
MAX_CHECKS = 1_000_000  # The most times that a condition may be checked while a goal is worked out.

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
    current: list[Expression] = []
    enclosing: list[list[Expression]] = []
    for token in tokenize(text):
        if token == "(":
            if len(enclosing) == MAX_DEPTH:
                raise Refused(f"its PDDL is nested more than {MAX_DEPTH} deep")
            enclosing.append(current)
            current = []
        elif token != ")":
            current.append(token)
        elif enclosing:
            enclosing[-1].append(current)
            current = enclosing.pop()
        else:
            raise Refused("its PDDL closes a bracket that is not open")
    match current:
        case [list(whole)] if not enclosing:
            return whole
    raise Refused("its PDDL is not one complete list")


def words(expression: Expression) -> tuple[str, ...]:
    """Returns the items of a list that holds only words. Anything else, an empty list included, is refused."""
    if isinstance(expression, list):
        flat = tuple([item for item in expression if isinstance(item, str)])
        if flat and len(flat) == len(expression):
            return flat
    raise Refused(f"{quote(expression)} is not a list of words")


def typed_names(expression: Expression) -> dict[str, str]:
    """Reads `a b - kind c - other` as {"a": "kind", "b": "kind", "c": "other"}."""
    kinds: dict[str, str] = {}
    pending: list[str] = []
    tokens = iter(words(expression))
    for token in tokens:
        if token != "-":
            pending.append(token)
            continue
        kind = next(tokens, "")
        for name in pending:
            if name in kinds:
                raise Refused(f"it declares {quote(name)} twice")
            kinds[name] = kind
        pending = []
    if pending:
        raise Refused(f"it declares {quote(pending[0])} without a type")
    return kinds


def quote(value: object) -> str:
    """Shortens a piece of the file for a message."""
    text = repr(value)
    return text if len(text) <= 100 else f"{text[:100]}..."


@dataclasses.dataclass(frozen=True)
class Problem:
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
    if len(kinds) > MAX_IDS:
        raise Refused(f"its problem declares over {MAX_IDS:,} ids")
    for fact in facts:
        predicate, argument_kinds = fact[0], tuple(map(kinds.get, fact[1:]))
        if argument_kinds != SIGNATURES.get(predicate) and (predicate, *argument_kinds) != _SINK_SIGNATURE:
            raise Refused(f"the fact {quote(fact)} has an unknown predicate or the wrong arguments")
    names = _names_of({argument for fact in facts for argument in fact[1:]})
    for id_, kind in kinds.items():
        if id_ in names and kind in ("object", "receptacle", "location") and "_bar_" not in id_:
            raise Refused(f"the id {quote(id_)} is not of the form Name_bar_Position")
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
        if not name.isalnum():
            raise Refused(f"the id {quote(id_)} does not start with a plain name")
        if has_position:
            if "basin" in id_:  # A sink's basin has the id sink_bar_POSITION_bar_sinkbasin.
                name += "basin"
            counts[name] += 1
            name += f" {counts[name]}"
        names[id_] = name
    return names


class _Condition(NamedTuple):
    pattern: Fact  # A fact whose arguments may be variables.
    must_hold: bool  # False for a negated fact.


class _Way(NamedTuple):
    """One way to meet the goal, such as putting this particular mug on this particular shelf."""

    needed: frozenset[Fact]
    barred: frozenset[Fact]


class Goal:
    """Turns a goal into the few sets of facts that would meet it, so that checking a state is quick.

    The goal may be built of `exists`, `and`, facts, `=`, and `not` around the last two.
    """

    def __init__(self, problem: Problem) -> None:
        query = _Query(problem)
        query.add(problem.goal, scope={})
        self._ways = tuple(query.ways())
        if not self._ways:
            # A game that wants two of a thing and has only one is played, and never won, as in the official engine.
            # With any other impossible goal that engine is unpredictable, so we refuse the game.
            query.conditions = [x for x in query.conditions if x.must_hold or x.pattern[0] != "="]
            if next(query.ways(), None) is None:
                raise Refused("nothing in its room can meet its goal")

    def is_met(self, facts: Set[Fact]) -> bool:
        return any(way.needed <= facts and way.barred.isdisjoint(facts) for way in self._ways)


@dataclasses.dataclass
class _Query:
    """The goal, flattened: there are values of `variables` that satisfy all of `conditions`."""

    problem: Problem
    variables: dict[str, str] = dataclasses.field(default_factory=dict)  # Each variable's kind, by its name.
    conditions: list[_Condition] = dataclasses.field(default_factory=list)

    def add(self, expression: Expression, scope: Mapping[str, str]) -> None:
        """`scope` maps the variables of the enclosing `exists` to their names in `self.variables`."""
        match expression:
            case ["and", *parts]:
                for part in parts:
                    self.add(part, scope)
            case ["exists", declarations, body]:
                inner_scope = dict(scope)
                for name, kind in typed_names(declarations).items():
                    unique_name = f"? {len(self.variables)}"  # No id has a space, so this cannot clash with one.
                    inner_scope[name] = unique_name
                    self.variables[unique_name] = kind
                self.add(body, inner_scope)
            case ["not", fact]:
                self.conditions.append(_Condition(self._pattern(fact, scope), must_hold=False))
            case _:
                self.conditions.append(_Condition(self._pattern(expression, scope), must_hold=True))
        if len(self.variables) + len(self.conditions) > MAX_TERMS:
            raise Refused(f"its goal has over {MAX_TERMS} variables and conditions")

    def _pattern(self, expression: Expression, scope: Mapping[str, str]) -> Fact:
        predicate, *arguments = words(expression)
        expected_count = 2 if predicate == "=" else len(SIGNATURES.get(predicate, ()))
        if not arguments or len(arguments) != expected_count:
            raise Refused(f"its goal has the unknown condition {quote(expression)}")
        for argument in arguments:
            if argument not in scope and argument not in self.problem.kinds:
                raise Refused(f"its goal uses {quote(argument)}, which is not declared")
        return (predicate, *(scope.get(argument, argument) for argument in arguments))

    def ways(self) -> Iterator[_Way]:
        """Yields one way for each choice of values that the room's fixed facts allow."""
        changing = [condition for condition in self.conditions if condition.pattern[0] in _CHANGING]
        for choice in self._choices():
            yield _Way(
                needed=frozenset([_fill(pattern, choice) for pattern, must_hold in changing if must_hold]),
                barred=frozenset([_fill(pattern, choice) for pattern, must_hold in changing if not must_hold]),
            )

    def _choices(self) -> list[_Choice]:
        """Binds one variable after another, and drops a choice as soon as a fixed condition rules it out."""
        choices = self._satisfying([{}], self._fixed_conditions_on(set()))
        bound: set[str] = set()
        tried = 0
        for variable, kind in self.variables.items():
            # In PDDL, a variable of the kind "object" ranges over everything.
            values = [{variable: id_} for id_, id_kind in self.problem.kinds.items() if kind in (id_kind, "object")]
            values = self._satisfying(values, self._fixed_conditions_on({variable}))
            tried += len(self.problem.kinds) + len(choices) * len(values)
            if tried * (1 + len(self.conditions)) > MAX_CHECKS:
                raise Refused(f"its goal takes over {MAX_CHECKS:,} checks to work out")
            bound.add(variable)
            unchecked = [condition for condition in self._fixed_conditions_on(bound) if variable in condition.pattern]
            choices = self._satisfying([choice | value for choice in choices for value in values], unchecked)
        return choices

    def _fixed_conditions_on(self, bound: set[str]) -> list[_Condition]:
        """Returns the conditions that no action can change, and that use no variable outside `bound`."""
        unbound = self.variables.keys() - bound
        fixed = [condition for condition in self.conditions if condition.pattern[0] not in _CHANGING]
        return [condition for condition in fixed if unbound.isdisjoint(condition.pattern)]

    def _satisfying(self, choices: list[_Choice], conditions: list[_Condition]) -> list[_Choice]:
        for pattern, must_hold in conditions:
            choices = [choice for choice in choices if self._is_true(_fill(pattern, choice)) == must_hold]
        return choices

    def _is_true(self, fact: Fact) -> bool:
        return fact[1] == fact[2] if fact[0] == "=" else fact in self.problem.facts


def _fill(pattern: Fact, choice: _Choice) -> Fact:
    """Gives each variable in `pattern` its chosen value."""
    return tuple([choice.get(word, word) for word in pattern])
