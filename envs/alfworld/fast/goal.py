"""Turns a goal into the few sets of facts that would meet it, so that checking a state is quick."""

import dataclasses
from collections.abc import Iterator, Mapping, Set

from pcsd_jax.envs.alfworld.fast.pddl import Expression, Refused, quote, typed_names, words
from pcsd_jax.envs.alfworld.fast.problem import SIGNATURES, Fact, Problem

MAX_TERMS = 50  # variables and conditions together
MAX_CHECKS = 1_000_000  # of a condition on a choice of values

_CHANGING = frozenset(
    {"atlocation", "holds", "holdsany", "inreceptacle", "objectatlocation", "opened"}
    | {"isclean", "iscool", "ishot", "ison", "issliced", "istoggled"}
)


class Goal:
    """A goal built of `exists`, `and`, facts, `=`, and `not` around the last two."""

    def __init__(self, problem: Problem) -> None:
        query = _Query(problem)
        query.add(problem.goal, scope={})
        self._ways = tuple(query.ways())
        if not self._ways:
            # The official engine plays a game that wants two of a thing and has one. Any other such game
            # it may fail to load, or even let be won.
            query.conditions = [(fact, holds) for fact, holds in query.conditions if holds or fact[0] != "="]
            if not any(query.ways()):
                raise Refused("nothing in its room can meet its goal")

    def is_met(self, facts: Set[Fact]) -> bool:
        return any(needed <= facts and barred.isdisjoint(facts) for needed, barred in self._ways)


@dataclasses.dataclass
class _Query:
    """The goal, flattened: there are values of `variables` that satisfy all of `conditions`."""

    problem: Problem
    variables: dict[str, str] = dataclasses.field(default_factory=dict)  # name → kind
    conditions: list[tuple[Fact, bool]] = dataclasses.field(default_factory=list)  # and whether it must hold

    def add(self, expression: Expression, scope: Mapping[str, str]) -> None:
        match expression:
            case ["and", *parts]:
                for part in parts:
                    self.add(part, scope)
            case ["exists", declarations, body]:
                inner = dict(scope)
                for name, kind in typed_names(declarations).items():
                    inner[name] = f"? {len(self.variables)}"  # unique, and no id has a space
                    self.variables[inner[name]] = kind
                self.add(body, inner)
            case ["not", fact]:
                self.conditions.append((self._pattern(fact, scope), False))
            case _:
                self.conditions.append((self._pattern(expression, scope), True))
        if len(self.variables) + len(self.conditions) > MAX_TERMS:
            raise Refused(f"its goal has over {MAX_TERMS} variables and conditions")

    def _pattern(self, expression: Expression, scope: Mapping[str, str]) -> Fact:
        predicate, *arguments = words(expression)
        if len(arguments) != (2 if predicate == "=" else len(SIGNATURES.get(predicate, ()))) or not arguments:
            raise Refused(f"its goal has the unknown condition {quote(expression)}")
        for argument in arguments:
            if argument not in scope and argument not in self.problem.kinds:
                raise Refused(f"its goal uses {quote(argument)}, which is not declared")
        return (predicate, *(scope.get(argument, argument) for argument in arguments))

    def ways(self) -> Iterator[tuple[frozenset[Fact], frozenset[Fact]]]:
        """For each choice of values that the fixed facts allow: the facts it needs, and those it bars."""
        fixed = [(fact, holds) for fact, holds in self.conditions if fact[0] not in _CHANGING]
        changing = [(fact, holds) for fact, holds in self.conditions if fact[0] in _CHANGING]
        choices: list[dict[str, str]] = self._allowed([{}], self._about(set(), fixed))
        bound: set[str] = set()
        tried = 0
        for variable, kind in self.variables.items():
            # In PDDL everything is an "object". Conditions on this variable alone thin its values first.
            values = [{variable: id_} for id_, of in self.problem.kinds.items() if kind in (of, "object")]
            values = self._allowed(values, self._about({variable}, fixed))
            tried += len(self.problem.kinds) + len(choices) * len(values)
            if tried * (1 + len(self.conditions)) > MAX_CHECKS:
                raise Refused(f"its goal takes over {MAX_CHECKS:,} checks to work out")
            bound.add(variable)
            joint = [condition for condition in self._about(bound, fixed) if variable in condition[0]]
            choices = self._allowed([choice | value for choice in choices for value in values], joint)
        for choice in choices:
            yield (
                frozenset([_fill(fact, choice) for fact, holds in changing if holds]),
                frozenset([_fill(fact, choice) for fact, holds in changing if not holds]),
            )

    def _about(self, bound: set[str], conditions: list[tuple[Fact, bool]]) -> list[tuple[Fact, bool]]:
        """The conditions that have no variables but these."""
        return [(fact, holds) for fact, holds in conditions if self.variables.keys() & fact <= bound]

    def _allowed(self, choices: list[dict[str, str]], conditions: list[tuple[Fact, bool]]) -> list[dict[str, str]]:
        for pattern, holds in conditions:
            choices = [choice for choice in choices if self._is_true(_fill(pattern, choice)) == holds]
        return choices

    def _is_true(self, fact: Fact) -> bool:
        return fact[1] == fact[2] if fact[0] == "=" else fact in self.problem.facts


def _fill(pattern: Fact, choice: Mapping[str, str]) -> Fact:
    return tuple(map(choice.get, pattern, pattern))
