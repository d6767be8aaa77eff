"""Finds what the teacher would read for a task before any episode of it, and another task's context as a control."""

from collections.abc import Sequence
from typing import Any

from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import TEACHER, Context, Group, turns_of
from pcsd_jax.objective import methods
from pcsd_jax.runs.checkpoints import Snapshot
from pcsd_jax.training.trainer import Trainer


class _Unplayed:
    """Stands for an episode or a turn that is yet to be played. It has no attributes but those that it is given."""

    def __init__(self, **known: Any) -> None:
        vars(self).update(known)


def contexts_ahead(trainer: Trainer, snapshot: Snapshot, scored: Sequence[Group]) -> list[Context] | None:
    """Each group's context, or None if it exists only once the group has played."""
    contexts = _before_playing(trainer, snapshot, [(group[0].task, group[0].goal) for group in scored])
    if contexts is None:
        return None
    for group, context in zip(scored, contexts, strict=True):
        if any((x.views[TEACHER].context if TEACHER in x.views else Context()) != context for x in turns_of(group)):
            return None
    return contexts


def mismatched_contexts(trainer: Trainer, snapshot: Snapshot, own: list[Context]) -> list[Context] | None:
    """For each context, the next one that differs from it. None if every task has the same."""
    pool = own
    if all(context == own[0] for context in own):
        # The sample may have missed the tasks that have other skills.
        experiment = trainer.experiment
        others = list(
            {experiment.environments.skills_for(task): task for task in experiment.environments.tasks("train")}.values()
        )
        pool = own + (_before_playing(trainer, snapshot, [(x, x.text) for x in others[: len(own) + 1]]) or [])
    if all(context == own[0] for context in pool):
        return None
    texts = [context for context in pool if not context.is_empty]
    if any(text != texts[0] for text in texts):  # With an empty context, the control would only repeat the student.
        pool = texts
    return [next(x for x in pool[index:] + pool[:index] if x != context) for index, context in enumerate(own)]


def _before_playing(trainer: Trainer, snapshot: Snapshot, tasks: Sequence[tuple[Task, str]]) -> list[Context] | None:
    """What the method makes of episodes that have only a task and a goal. None if it needs more."""
    size = trainer.config.rollout.group_size
    episodes: list[Any] = [
        _Unplayed(task=task, group=group, goal=goal, turns=(_Unplayed(),))
        for group, (task, goal) in enumerate(tasks)
        for _ in range(size)
    ]
    try:
        views = methods.teacher_views(trainer.experiment.method, episodes, trainer.next_update())
    except (AttributeError, LookupError, TypeError, ValueError):  # On played episodes, the same call has succeeded.
        return None
    contexts = [views.get(episode.turns[0], {}).get(TEACHER) for episode in episodes[::size]]
    return [context or Context() for context in contexts] if any(contexts) else None
