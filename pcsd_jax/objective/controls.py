"""Controls, in which the teacher reads another task's context.

If a control gains as much as its method, the gain does not come from what the teacher knows about the task.
"""

import dataclasses
from collections.abc import Sequence

from pcsd_jax.episodes import TEACHER, Context, Episode, Group
from pcsd_jax.errors import UserError
from pcsd_jax.objective.builtin import METHODS
from pcsd_jax.objective.methods import Method, Update, Views, placed_context


def other_contexts(contexts: Sequence[Context], spare: Sequence[Context] = ()) -> list[Context]:
    """Gives each task the next context that differs from its own and is not empty, or an empty one if none does.

    `spare` holds the contexts of further tasks, which are used only if none of `contexts` will do.
    """
    others = []
    for index, own in enumerate(contexts):
        following = *contexts[index:], *contexts[:index], *spare
        others.append(next((x for x in following if x != own and not x.is_empty), Context()))
    return others


def with_other_context(method: Method) -> Method:
    if not method.reads_skills:
        raise UserError("This method chooses its teacher's text itself. Write its control as a `views` of your own.")
    return dataclasses.replace(method, views=_views)


def contexts_by_turn(groups: Sequence[Group], update: Update) -> list[list[Context]]:
    """Returns [turns][groups]: each task's own context in that turn. Only an agent's calls make the turns differ."""
    longest = [max(group, key=lambda episode: len(episode.turns)) for group in groups]

    def text(episode: Episode, number: int) -> str:
        own = episode.turns[min(number, len(episode.turns) - 1)].privileged if episode.turns else None
        return update.skills_for(episode.task) if own is None else own

    numbers = range(max(len(episode.turns) for episode in longest))
    return [[placed_context(text(episode, number), update.config) for episode in longest] for number in numbers]


def _views(groups: Sequence[Group], update: Update) -> Views:
    others = [other_contexts(contexts) for contexts in contexts_by_turn(groups, update)]
    return {
        turn: {TEACHER: others[number][place]}
        for place, group in enumerate(groups)
        for episode in group
        for number, turn in enumerate(episode.turns)
        if turn.privileged != ""
    }


# A config names these as in `method=pcsd_jax.objective.controls:pcsd`.
sdar, pcsd, opd, pcsd_full = (with_other_context(METHODS[name]) for name in ("sdar", "pcsd", "opd", "pcsd_full"))
