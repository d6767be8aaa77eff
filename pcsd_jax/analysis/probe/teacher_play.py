"""Lets the teacher play, with the weights and the prompts with which it scores in training."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pcsd_jax.episodes import Context, Episode
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.rollout.task_source import Job
from pcsd_jax.runs.checkpoints import Snapshot
from pcsd_jax.sampling.sampler import Request, Sampler
from pcsd_jax.training.trainer import Trainer

_SPARE_TOKENS = 8  # Tokens may split differently where two texts meet.


def teacher_sampler(trainer: Trainer, contexts: Sequence[Context]) -> Sampler:
    """For the teacher's model, with room for the student's longest prompt in any of these contexts."""
    plan, chat, student = trainer.experiment.plan, trainer.experiment.environments.chat, trainer.programs.sampler.shape

    def longest_prompt(context: Context) -> int:
        copies = 2 if context.earlier_reply else 1  # The student's last message is then sent twice.
        return sum(map(len, chat.in_context(chat.prompt("?"), context))) + copies * student.max_prompt + _SPARE_TOKENS

    plan = dataclasses.replace(plan, spec=plan.teacher_spec or plan.spec)
    return plan.sampler(plan.model(chat.size), chat.end_ids, max(map(longest_prompt, contexts)), student.max_response)


def play_as_teacher(
    trainer: Trainer, snapshot: Snapshot, sampler: Sampler, jobs: Sequence[Job], contexts: Sequence[Context]
) -> list[Episode]:
    """`contexts` has one for each group. The turns hold the student's prompts, on which a chat's next prompt builds."""
    experiment = trainer.experiment

    def in_context(request: Request) -> Request:
        context = contexts[jobs[request.tag].group]
        return dataclasses.replace(
            request, prompt=np.concatenate(experiment.environments.chat.in_context(request.prompt, context))
        )

    player = dataclasses.replace(trainer.player, sampler=_Rewriting(sampler, in_context))  # type: ignore[arg-type]
    skills = experiment.environments.skills_for if experiment.method.student_sees_skills else None
    return player.play(trainer.teacher_weights(), jobs, trainer.config.rollout.temperature, skills)[0]


@dataclasses.dataclass(frozen=True)
class _Rewriting:
    """A sampler, or its stream, that changes each request on its way in, whether a dialogue wrote it or a task."""

    inner: Any
    rewrite: Callable[[Request], Request]

    @contextlib.contextmanager
    def open(self, variables: Variables, temperature: float) -> Iterator["_Rewriting"]:
        with self.inner.open(variables, temperature) as stream:
            yield _Rewriting(stream, self.rewrite)

    def submit(self, request: Request) -> None:
        self.inner.submit(self.rewrite(request))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)
