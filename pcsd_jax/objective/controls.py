"""A control for any method whose teacher reads a task's skills: the same method, with another task's.

If the control gains as much as the method, the gain does not come from what the teacher knows about the task.
"""

import dataclasses
from collections.abc import Sequence

from pcsd_jax.episodes import TEACHER, Context, Group, ScoredTurn, turns_of
from pcsd_jax.errors import UserError
from pcsd_jax.objective.builtin import METHODS
from pcsd_jax.objective.methods import Method, Update, Views, placed_context, skills_context


def with_other_context(method: Method) -> Method:
    if method.views or method.context is not skills_context:
        raise UserError("This method chooses its teacher's text itself. Write its control as a `views` of your own.")
    return dataclasses.replace(method, views=_other_tasks_text)


def _other_tasks_text(groups: Sequence[Group], update: Update) -> Views:
    """Each group gets the next group's text that differs from its own, or an empty one if none does."""
    texts = [update.skills_for(group[0].task) for group in groups]
    views: dict[ScoredTurn, dict[str, Context]] = {}
    for index, group in enumerate(groups):
        other = next((text for text in texts[index:] + texts[:index] if text != texts[index]), "")
        views |= {turn: {TEACHER: placed_context(other, update.config)} for turn in turns_of(group)}
    return views


# For `--config.method=pcsd_jax.objective.controls:pcsd`. None of these four reads the reference except for the KL.
sdar, pcsd, opd, pcsd_full = (
    dataclasses.replace(with_other_context(METHODS[name]), reads_reference=False)
    for name in ("sdar", "pcsd", "opd", "pcsd_full")
)
