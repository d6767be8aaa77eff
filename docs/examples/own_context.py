"""A teacher's context: the skills, and the shortest win among the group's other episodes."""

from collections.abc import Sequence

from pcsd_jax.episodes import Episode
from pcsd_jax.objective.methods import Method, winners


def with_a_win(episode: Episode, group: Sequence[Episode], skills: str) -> str:
    wins = [other for other in winners(group) if other is not episode]
    if not wins:
        return skills
    shortest = min(wins, key=lambda win: len(win.turns))
    return f"{skills}\n\nThese actions solved the task: {', '.join(turn.action for turn in shortest.turns)}"


method = Method(context=with_a_win)
