"""Prompts that tasks bring with them, as a data set's do. One that is too long is refused or skipped, never cut."""

import functools
import heapq
import logging
from collections.abc import Sequence

import numpy as np
from tqdm.auto import tqdm

from pcsd_jax.envs.protocol import Observation, Prompt, Task
from pcsd_jax.episodes import Turn
from pcsd_jax.errors import UserError
from pcsd_jax.rollout.dialogue import Dialogue

# To refuse a long prompt, only this many of the longest are tokenised at the start. Any other is checked when played.
CHECKED_AHEAD = 10_000

log = logging.getLogger(__name__)


class TaskPrompts:
    def __init__(self, dialogue: Dialogue) -> None:
        self._dialogue, self._chat, self._wording = dialogue, dialogue.chat, dialogue.wording
        self._frame = functools.lru_cache(64)(lambda system: self._chat.frame(system, self._wording.tools))

    def prompt(self, task: Task, turns: Sequence[Turn], now: Observation, skills: str) -> tuple[np.ndarray, bool]:
        """As `Dialogue.prompt`, but an episode starts with its task's own prompt if it has one."""
        if task.prompt and not turns:
            return self._ids(task, skills), False
        return self._dialogue.prompt(turns, now, skills)

    def fitting(self, tasks: Sequence[Task], too_long: str) -> Sequence[Task]:
        """The tasks without those whose prompts are too long, if `too_long` is "skip"."""
        limit = self._dialogue.max_tokens
        frame_tokens = functools.cache(self._frame_tokens)

        def most_tokens(task: Task) -> int:
            """A token holds a byte or more, so most prompts are seen to fit without being tokenised."""
            if isinstance(task.prompt, str):
                return frame_tokens(()) + len(task.prompt.encode(errors="replace"))
            roles, texts = zip(*task.prompt, strict=True)
            return frame_tokens(roles) + len("".join(texts).encode(errors="replace"))

        doubtful = [task for task in tasks if task.prompt and most_tokens(task) > limit]
        if too_long == "refuse":
            for task in heapq.nlargest(CHECKED_AHEAD, doubtful, key=most_tokens):
                self._ids(task)
            return tasks
        progress = tqdm(doubtful, desc="measuring prompts", leave=False, disable=None)
        skipped = dict.fromkeys(task.id for task in progress if len(self._tokenised(task.prompt)) > limit)
        if not skipped:
            return tasks
        first = next(iter(skipped))
        if len(skipped) == len(tasks):
            raise UserError(f"Every task, such as {first}, has a prompt over rollout.max_prompt_tokens. Raise that.")
        log.warning(
            "%d of %d tasks are skipped, as their prompts are too long. The first is %s.",
            len(skipped),
            len(tasks),
            first,
        )
        return [task for task in tasks if task.id not in skipped]

    def _ids(self, task: Task, skills: str = "") -> np.ndarray:
        """The task's prompt, with any skills at the start of its last message."""
        ids = self._tokenised(task.prompt, f"{skills.lstrip()}\n\n" if skills.strip() else "")
        if len(ids) > self._dialogue.room_for(skills):
            raise self._refusal(task, len(ids))
        return ids

    def _frame_tokens(self, roles: Sequence[str]) -> int:
        """What the chat template adds to messages with these roles, with room for tokens that split at each end."""
        return len(self._tokenised(tuple((role, "?") for role in roles) or "?")) + 4 * len(roles)

    def _tokenised(self, prompt: Prompt, lead: str = "") -> np.ndarray:
        system = self._wording.system_prompt
        if isinstance(prompt, str):
            if system:
                raise UserError("A prompt of plain text cannot show a system prompt. Set env.prompt, or drop that.")
            return self._chat.plain_opening(lead + prompt)
        messages = [*prompt[:-1], (prompt[-1][0], lead + prompt[-1][1])]
        if messages[0][0] == "system":
            system = messages.pop(0)[1]
        if len(messages) == 1:
            return self._chat.opening(self._frame(system), messages[0][1])
        return self._chat.opening_of([("system", system), *messages] if system else messages, self._wording.tools)

    def _refusal(self, task: Task, tokens: int) -> UserError:
        return UserError(
            f"The prompt of the task {task.id} ({task.text[:60]!r}) has {tokens} tokens, and rollout.max_prompt_tokens "
            f"is {self._dialogue.max_tokens}. Raise that, or leave such tasks out with rollout.too_long=skip."
        )
