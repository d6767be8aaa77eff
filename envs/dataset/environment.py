"""Each row is a task that carries its own data, so an actor never reads the file."""

import dataclasses
import functools
import hashlib
import heapq
import logging
import math
import zlib
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from pcsd_jax.envs.dataset.rewards import Reward, load_rewards
from pcsd_jax.envs.dataset.table import as_table
from pcsd_jax.envs.dataset.texts import RowTemplate, prompt_in_column
from pcsd_jax.envs.overlap import warn_of_shared_questions
from pcsd_jax.envs.protocol import Observation, Prompt, Task
from pcsd_jax.envs.rows import PlacedRows, read_rows
from pcsd_jax.errors import UserError, user_path

MOST_HELD_OUT = 500  # Without a file for validation, a tenth of the prompts are held out, but no more than this.

log = logging.getLogger(__name__)


class Dataset:
    """configs/dataset.py describes the arguments."""

    validation_splits = ("valid",)
    type_labels = MappingProxyType({"row": "Rows"})
    forgives_nonsense = False
    sample_actions = ("A reply.",)

    def __init__(
        self, train_data: str, reward: str | Sequence[str], valid_data: str = "", prompt: str = "", privileged: str = ""
    ) -> None:
        if not train_data:
            raise UserError("env.train_data is empty. Name a file of JSON Lines, JSON, Parquet or CSV.")
        self._files = {"train": train_data, "valid": valid_data or train_data}
        self._holds_out = not valid_data
        self._prompt = RowTemplate(prompt, "env.prompt") if prompt else None
        self._privileged = RowTemplate(privileged, "env.privileged")
        self._rewards = load_rewards(reward)
        self._read = functools.cache(self._read_tasks)

    def rows(self, split: str) -> PlacedRows:
        """A subclass can take them from a file of another form."""
        return read_rows(self._files[split])

    def tasks(self, split: str) -> Sequence[Task]:
        return self._divided[split] if self._holds_out else self._read(split)

    def check_splits(self, splits: Sequence[str]) -> None:
        if {"train", "valid"} <= set(splits) and not self._holds_out:
            train, valid = ([task.text for task in self.tasks(split)] for split in ("train", "valid"))
            warn_of_shared_questions(train, valid)

    def open(self, task: Task) -> "_Game":
        split, _, number = task.id.partition("/")
        return _Game(task, self._rewards, f"row {number} of {self._files[split]} ({task.text[:60]!r})")

    def parse(self, reply: str) -> tuple[str, bool]:
        return reply, True

    def fingerprint(self, split: str) -> str:
        with user_path(self._files[split]).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]

    @functools.cached_property
    def _divided(self) -> dict[str, list[Task]]:
        """Rows with the same prompt stay on one side, and the choice does not depend on the rows' order."""
        tasks, path = self._read("train"), self._files["train"]
        texts = {task.text for task in tasks}
        if len(texts) < 2:
            raise UserError(f"All rows of {path} have one prompt, so none can be held out. Set env.valid_data.")
        count = min(max(len(texts) // 10, 1), MOST_HELD_OUT)
        held_out = set(heapq.nsmallest(count, texts, key=lambda text: (zlib.crc32(text.encode()), text)))
        valid = [dataclasses.replace(x, id=x.id.replace("train", "valid")) for x in tasks if x.text in held_out]
        log.info("env.valid_data is empty, so %d of the %d rows of %s are held out.", len(valid), len(tasks), path)
        return {"train": [task for task in tasks if task.text not in held_out], "valid": valid}

    def _read_tasks(self, split: str) -> list[Task]:
        path, tasks = self._files[split], list[Task]()
        for place, row in as_table(self.rows(split), self._needed_columns(), path):
            try:
                tasks.append(self._task(f"{split}/{len(tasks) + 1}", row))
            except ValueError as error:
                raise UserError(f"{path}, {place}: {error}. Fix or remove that row.") from error
            except UserError as error:
                raise UserError(f"{path}, {place}: {error}") from error
        if split == "train" and isinstance(tasks[0].prompt, str):
            log.info("As in TRL, prompts that are plain text get no chat template. For one, set env.prompt={prompt}.")
        return tasks

    def _needed_columns(self) -> dict[str, str]:
        """Each with what needs it."""
        needed = {column: f"The reward {x.path}" for x in self._rewards.values() for column in x.columns}
        needed |= dict.fromkeys(self._privileged.columns, "env.privileged")
        if self._prompt is None:
            return {"prompt": "Without a template in env.prompt, such as {question}, a data set"} | needed
        return needed | dict.fromkeys(self._prompt.columns, "env.prompt")

    def _task(self, task_id: str, row: dict[str, Any]) -> Task:
        prompt: Prompt = (("user", self._prompt.fill(row)),) if self._prompt else prompt_in_column(row["prompt"])
        text = prompt if isinstance(prompt, str) else prompt[-1][1]
        return Task(task_id, "row", text, data=row, prompt=prompt, privileged=self._privileged.fill(row, optional=True))


class _Game:
    def __init__(self, task: Task, rewards: Mapping[str, Reward], where: str) -> None:
        self._task, self._rewards, self._where = task, rewards, where
        self._reply, self._reply_ids = "", list[int]()

    def reset(self) -> Observation:
        return Observation(self._task.text, "", ())

    def read_reply(self, text: str, ids: list[int]) -> None:
        self._reply, self._reply_ids = text, ids

    def step(self, action: str) -> Observation:
        prompt, reply = self._task.prompt, self._reply or action  # As in TRL, a reply includes its reasoning.
        values = self._task.data | {"prompts": prompt, "completions": reply, "completion_ids": self._reply_ids}
        if not isinstance(prompt, str):
            values["prompts"] = [{"role": role, "content": content} for role, content in prompt]
            values["completions"] = [{"role": "assistant", "content": reply}]
        metrics: dict[str, float] = {}
        rewards = {f"reward/{name}": reward(values, metrics, self._where) for name, reward in self._rewards.items()}
        applied = {name: reward for name, reward in rewards.items() if reward is not None}
        score = math.fsum(applied.values())
        return Observation(self._task.text, "", (), done=True, won=score >= 1, score=score, metrics=metrics | applied)

    def close(self) -> None:
        pass
