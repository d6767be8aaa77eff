"""Plays an update's groups, and replaces those whose rewards are all equal, as DAPO does (Yu et al., 2025)."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import Episode, Group, groups_of, turns_of
from pcsd_jax.rollout.task_source import CheckedSource
from pcsd_jax.rollout.tasks import Job, group_jobs, spare_tasks, training_tasks

Metrics = dict[str, float]
Play = Callable[[Sequence[Job]], tuple[list[Episode], Metrics]]


class Played(NamedTuple):
    episodes: list[Episode]  # those to train on
    metrics: Metrics  # Those of `play` describe the first draw, since refilling favours middling tasks.
    task_state: str | None  # of the task source, if there is one


def play_update(
    play: Play, tasks: Sequence[Task], source: CheckedSource | None, state: str | None, config: ConfigDict, update: int
) -> Played:
    """A group that is still uniform after the last round stays, so every update has `rollout.tasks` groups."""
    rollout, drawn, observed = config.rollout, list[Task](), Metrics()

    def draw(count: int, refill_round: int) -> tuple[list[list[Episode]], Metrics]:
        if source:
            chosen = source.choose(count, update, refill_round)
        elif refill_round:
            chosen = spare_tasks(tasks, config.seed, update, count, drawn)
        else:
            chosen = training_tasks(tasks, config.seed, update, count)
        episodes, metrics = play(group_jobs(chosen, config.seed, update, rollout.group_size, first_group=len(drawn)))
        drawn.extend(chosen)
        if source:
            observed.update(source.observe(groups_of(episodes)))
        return groups_of(episodes), metrics

    if source:
        source.restore(state or "")
    groups, metrics = draw(rollout.tasks, 0)
    metrics["train/mixed_groups"] = _mixed_share(groups)

    start, rounds, extra = time.perf_counter(), 0, list[Episode]()
    while rounds < rollout.refill_rounds and (uniform := [i for i, x in enumerate(groups) if not _is_mixed(x)]):
        rounds += 1
        for place, group in zip(uniform, draw(len(uniform), rounds)[0], strict=True):
            extra += group
            groups[place] = [dataclasses.replace(episode, group=place) for episode in group]
    if rollout.refill_rounds:
        metrics |= {
            "refill/rounds": rounds,
            "refill/extra_episodes": len(extra),
            "refill/extra_tokens": sum(len(turn.response_ids) for turn in turns_of(extra)),
            "refill/mixed_groups": _mixed_share(groups),
            "speed/refill_seconds": time.perf_counter() - start,
        }
    episodes = [episode for group in groups for episode in group]
    return Played(episodes, metrics | observed, source.saved_state() if source else None)


def _is_mixed(group: Group) -> bool:
    return len({episode.reward for episode in group}) > 1


def _mixed_share(groups: Sequence[Group]) -> float:
    return sum(map(_is_mixed, groups)) / len(groups)
