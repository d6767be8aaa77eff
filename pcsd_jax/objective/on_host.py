"""Calls the parts of a method that see whole episodes, and checks what they return."""

import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from pcsd_jax.episodes import TEACHER, Context, Episode, ScoredTurn, Turn, groups_of, turns_of
from pcsd_jax.errors import UserError
from pcsd_jax.objective.advantages import Advantage
from pcsd_jax.objective.interface import Credit, Method, Update, Views, placed_context


def with_advantages(episodes: Sequence[Episode], advantage: Advantage, config: ConfigDict) -> list[Episode]:
    """The same episodes, with `turn.advantage` set."""
    by_turn: dict[Turn, float] = {}
    for group in groups_of(episodes):
        values, expected = advantage(group, config), [(len(episode.turns),) for episode in group]
        shapes = [np.shape(x) for x in values] if np.iterable(values) else repr(values)
        if shapes != expected:
            raise UserError(
                f"{config.advantage} must return, for each episode, one number per turn. For this group those are the "
                f"shapes {expected}, but it returned {shapes}."
            )
        by_turn |= dict(zip(turns_of(group), np.concatenate(list(values)).tolist(), strict=True))
    return [x.map_turns(lambda turn: dataclasses.replace(turn, advantage=float(by_turn[turn]))) for x in episodes]


def teacher_views(method: Method, episodes: Sequence[Episode], update: Update) -> Views:
    """The turns that the teacher is to score, each with its named contexts."""
    name, groups = update.config.method, groups_of(episodes)
    if method.views:
        views = method.views(groups, update)
        check_keys(views, episodes, f"The views of {name}")
        for contexts in views.values():
            if not isinstance(contexts, Mapping) or not all(map(_is_context, contexts.values())):
                raise UserError(
                    f"The views of {name} gave a turn {contexts!r:.80}. Give it a dictionary of Contexts of strings, "
                    f'such as {{"{TEACHER}": Context(before_template=text)}}.'
                )
            for context in contexts.values():
                _check_earlier_turns(context.earlier_turns, name)
        # The order decides how rows are packed. It must be the same on all hosts, even if the method used a set.
        return {turn: dict(sorted(views[turn].items())) for turn in turns_of(episodes) if turn in views}
    if method.context is None:
        return {}
    by_turn: dict[ScoredTurn, dict[str, Context]] = {}
    for group in groups:
        for episode in group:
            text = method.context(episode, group, update.skills_for(episode.task))
            if not isinstance(text, str):
                raise UserError(f"The context of {name} returned {text!r:.80}. Return a string.")
            by_turn |= {turn: {TEACHER: placed_context(text, update.config)} for turn in episode.turns}
    return by_turn


def checked_credit(method: Method, episodes: Sequence[Episode], update: Update) -> Credit:
    """The method's `credit`, with an array [response] for every turn, and the state that the next update gets."""
    if method.credit is None:
        return Credit(state=update.state)

    name, turns, credit = update.config.method, turns_of(episodes), method.credit(groups_of(episodes), update)
    if not isinstance(credit, Credit):
        raise UserError(f"The credit of {name} returned {credit!r:.80}. Return a Credit(...).")
    if set(credit.values) != set(method.value_names):
        raise UserError(
            f"The credit of {name} returned the values {sorted(credit.values)}, but its value_names are "
            f"{sorted(method.value_names)}. Make them agree."
        )
    if credit.state is not None and method.initial_state is None:
        raise UserError(
            f"The credit of {name} returned a state. Give the Method an initial_state, so that it is saved."
        )

    check_keys(credit.advantages, episodes, f"The advantages of {name}")
    for key, given in credit.values.items():
        check_keys(given, episodes, f"The values {key!r} of {name}")
    advantages = {x: per_token(credit.advantages.get(x, x.advantage), x, f"The advantages of {name}") for x in turns}
    values = {
        key: {turn: per_token(given.get(turn, 0), turn, f"The values {key!r} of {name}") for turn in turns}
        for key, given in credit.values.items()
    }
    for key, value in credit.metrics.items():
        if np.ndim(value) != 0:
            raise UserError(f"The metric {key!r} of {name} must have the shape (), but has {np.shape(value)}.")
    metrics = {key: float(value) for key, value in credit.metrics.items()}
    return Credit(advantages, values, metrics, update.state if credit.state is None else credit.state)


def encode_state(state: Any, config: ConfigDict) -> str:
    """A method's host state as JSON. It is kept so between all updates, so that a resume changes nothing."""

    def plain(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"it holds a {type(value).__name__}")
        return value.tolist()

    try:
        return json.dumps(state, default=plain)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"The state of {config.method} cannot be saved: {error}. Use dictionaries, lists, strings and numbers."
        ) from error


def _is_context(context: object) -> bool:
    if not isinstance(context, Context):
        return False
    return all(isinstance(text, str) for name, text in vars(context).items() if name != "earlier_turns")


def _check_earlier_turns(turns: Any, name: str) -> None:
    def is_message(message: object, role: str) -> bool:
        match message:
            case (given, str()):
                return given == role
        return False

    whole_rounds = isinstance(turns, list | tuple) and len(turns) % 2 == 0
    if not whole_rounds or not all(map(is_message, turns, itertools.cycle(["user", "assistant"]))):
        raise UserError(
            f"The views of {name} gave the earlier_turns {turns!r:.80}. Let the user and the assistant take turns, as "
            'in (("user", question), ("assistant", answer)).'
        )


def check_keys(by_turn: object, episodes: Sequence[Episode], what: str) -> None:
    if not isinstance(by_turn, Mapping) or not by_turn.keys() <= set(turns_of(episodes)):
        raise UserError(f"{what} must be a dictionary whose keys are the turns that the function was given.")


def per_token(value: ArrayLike, turn: ScoredTurn, what: str) -> np.ndarray:
    """One number, or one for each token, as float32 [response]."""
    expected = turn.response_ids.shape
    if np.asarray(value).dtype.kind in "OSU":
        raise UserError(f"{what} must give this turn numbers, but gave it {value!r:.80}.")
    if np.shape(value) not in ((), expected):
        raise UserError(f"{what} must give this turn the shape () or {expected}, but gave it {np.shape(value)}.")
    return np.broadcast_to(np.asarray(value, np.float32), expected)
