"""Experimental: PCSD with skills that evolve. The paper names this as future work, and gives no algorithm for it.

    python launch/train.py --config=quickstart --config.method=docs/examples/evolving_skills.py:method

After an update, the policy compares a win with a loss, and proposes one lesson for that type of task. The lesson is
tried on the next episodes of that type. It joins the teacher's skills if it moves the teacher towards their good turns
and away from their bad ones. With `--config.teacher=ema`, the teacher's weights evolve too.
"""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.episodes import Group, turns_of
from pcsd_jax.objective.methods import Context, Credit, Method, Update, winners

MOST_LESSONS, LESSON_TOKENS = 4, 64  # A task type keeps only its latest lessons.
REQUEST = """Actions that failed: {lost}
Actions that succeeded: {won}
The task was: {task}
In one sentence, give a rule for tasks of this kind. Name no particular object or place."""


def initial_state(config: ConfigDict) -> dict:
    """For each task type, the lessons that were kept, and the one that is on trial."""
    return {"lessons": {}, "proposed": {}}


def views(groups: Sequence[Group], update: Update) -> dict:
    contexts = {}
    for group in groups:
        task = group[0].task
        skills = "\n\n".join([update.skills_for(task), *update.state["lessons"].get(task.type, [])])
        proposed = update.state["proposed"].get(task.type)
        for turn in turns_of(group):
            contexts[turn] = {"teacher": Context(before_template=skills)}
            if proposed and turn.advantage != 0:
                contexts[turn]["trial"] = Context(before_template=f"{skills}\n\n{proposed}")
    return contexts


def credit(groups: Sequence[Group], update: Update) -> Credit:
    lessons, proposed = update.state["lessons"], update.state["proposed"]
    for task_type in list(proposed):
        tried = [
            x for group in groups if group[0].task.type == task_type for x in turns_of(group) if "trial" in x.views
        ]
        if not tried:
            continue
        lesson, kept = proposed.pop(task_type), lessons.get(task_type, [])
        gain = sum(turn.advantage * np.mean(turn.views["trial"].logp - turn.teacher_logp) for turn in tried)
        if gain > 0 and lesson not in kept:
            lessons[task_type] = [*kept, lesson][-MOST_LESSONS:]

    proposed |= propose([group for group in groups if group[0].task.type not in proposed], update)
    metrics = {"lessons": sum(map(len, lessons.values())), "proposed": len(proposed)}
    return Credit(metrics=metrics, state={"lessons": lessons, "proposed": proposed})


def propose(groups: Sequence[Group], update: Update) -> dict[str, str]:
    """A new lesson for each task type that has a group with both a win and a loss."""
    requests = {}
    for group in groups:
        scored = [episode for episode in group if not episode.unscored]
        actions = {x in winners(group): ", ".join(turn.action for turn in x.turns) for x in scored}
        if len(actions) == 2:
            requests[group[0].task.type] = REQUEST.format(lost=actions[False], won=actions[True], task=group[0].goal)
    rollout = update.config.rollout
    replies = update.generate(
        list(requests.values()),
        max_prompt_tokens=rollout.max_prompt_tokens,
        max_tokens=min(LESSON_TOKENS, rollout.max_response_tokens),
    )
    return {task_type: reply.strip() for task_type, reply in zip(requests, replies, strict=True) if reply.strip()}


method = Method(views=views, credit=credit, initial_state=initial_state)
