"""Divides a data set into splits. Each task carries its own row, so an actor never reads the data."""

import contextlib
import dataclasses
import functools
import hashlib
import heapq
import logging
import re
import zlib
from collections.abc import Awaitable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pcsd_jax.envs.dataset.rewards import Scorer, ground_truth
from pcsd_jax.envs.dataset.sources import DATA_ENDING, Source, sources_of
from pcsd_jax.envs.dataset.tasks import TaskMaker, messages_of
from pcsd_jax.envs.overlap import question_key, without_held_out
from pcsd_jax.envs.protocol import Observation, Reply, Task
from pcsd_jax.envs.rows import PlacedRows
from pcsd_jax.errors import UserError

MOST_HELD_OUT = 500  # Without data for validation, a tenth of the prompts are held out, but no more than this.
TRAINED_ON = "row_trained_on"  # Results are reported by type, so this type shows in every table.

Names = str | Sequence[str]

log = logging.getLogger(__name__)


class Dataset:
    """configs/dataset.py describes the arguments. With None for `reward` and `prompt`, it only divides the rows."""

    forgives_nonsense = False
    sample_actions = ("A reply.",)

    def __init__(
        self,
        train_data: Names,
        reward: Names | None = None,
        valid_data: Names = "",
        prompt: str | None = "",
        privileged: str = "",
        reward_weights: Sequence[float] = (),
        won_by: str = "",
        won_at: float | None = None,
    ) -> None:
        train, valid = sources_of(train_data), sources_of(valid_data)
        if not train:
            raise UserError("env.train_data is empty. Name a file, a folder, or a hub data set as OWNER/NAME:SPLIT.")
        self._names, self._prompt, self._holds_out = (train_data, valid_data), prompt, not valid
        self._sources = {"train": train} | (_named(valid) if len(valid) > 1 else {"valid": valid or train})
        self.validation_splits = self.validated_splits = tuple(self._sources)[1:]
        self._scorer = None if reward is None else Scorer(reward, reward_weights, won_by, won_at)
        self._rewards = list(self._scorer.rewards.values()) if self._scorer else []
        self.no_success_note, self.type_labels = self._scorer and self._scorer.no_success_note, {"row": "Rows"}
        needed = {column: f"The reward {x.path}" for x in self._rewards for column in x.columns}
        self._maker = TaskMaker(prompt, privileged, needed)
        # For a stored run with other data or another template, these are its data set, and ours under its template.
        self._run = self._reworded = self
        self._is_old = False
        self._all_rows: dict[str, list[Task]] = {}
        self._tasks: dict[str, list[Task]] = {}

    def split_as_in(self, trained: Mapping[str, Any], is_old: bool) -> None:
        """Makes the splits agree with those of a stored run, whose environment had the options `trained`.

        A run that `is_old` keeps the tasks that its release gave it: prompts are held out by their last message,
        nothing else is left out of training, and the columns system and tools are not shown.
        """
        names, prompt = (trained["train_data"], trained.get("valid_data", "")), trained.get("prompt", self._prompt)
        if prompt != self._prompt:
            self._reworded = Dataset(self._names[0], None, self._names[1], prompt)
        self._run = self._reworded if names == self._names else Dataset(names[0], None, names[1], prompt)
        self._is_old = self._run._is_old = self._reworded._is_old = is_old

    def rows(self, split: str) -> PlacedRows:
        """A subclass can take them from a file of another form."""
        return (row for source in self._sources[split] for row in source.rows())

    def tasks(self, split: str) -> Sequence[Task]:
        if split not in self._tasks:
            self._tasks[split] = self._training_tasks() if split == "train" else self._validation_tasks(split)
        return self._tasks[split]

    def open(self, task: Task) -> "_Game":
        return _Game(task)

    def parse(self, reply: str) -> tuple[str, bool]:
        return reply, True

    def score_group(self, task: Task, replies: Sequence[Reply]) -> list[Observation] | Awaitable[list[Observation]]:
        if self._scorer is None:
            raise UserError("env.reward is None. Name one reward function or more, as file.py:name.")
        return self._scorer.score(task, replies)

    def fingerprint(self, split: str) -> str:
        digests = [digest for source in self._sources[split] for digest in source.digests()]
        return (digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest())[:16]

    def is_training_data(self, split: str) -> bool:
        """Whether the user named the training data itself for validation, which is allowed."""
        own, train = ({source.identity for source in self._sources[name]} for name in (split, "train"))
        return not self._holds_out and own <= train

    def _training_tasks(self) -> list[Task]:
        tasks = self._read("train")
        if self._holds_out:
            held_out = self._as_in_run("train")._held_out
            return [task for task in tasks if task.id not in held_out]
        splits = [split for split in self.validation_splits if not self._is_old and not self.is_training_data(split)]
        questions = [self.question_of(task) for split in splits for task in self._read(split)]
        return without_held_out(tasks, questions, self.question_of) if questions else tasks

    def _validation_tasks(self, split: str) -> list[Task]:
        origin = "train" if self._holds_out else split
        tasks = self._read(origin)
        if self._holds_out:
            held_out = self._as_in_run("train")._held_out
            tasks = [task for task in tasks if task.id in held_out]
        may_overlap = self._run is not self or self._is_old or self.is_training_data(split)
        if seen := may_overlap and self._trained_on(origin) & {task.id for task in tasks}:
            log.warning(
                "%d of the %d rows of %s are training rows too, and are reported so.", len(seen), len(tasks), split
            )
            self.type_labels[TRAINED_ON] = "Training rows"
            tasks = [dataclasses.replace(task, type=TRAINED_ON) if task.id in seen else task for task in tasks]
        return [dataclasses.replace(task, id=task.id.replace(origin, split, 1)) for task in tasks]

    def _trained_on(self, split: str) -> set[str]:
        """Returns the ids of the rows whose questions the run trained on."""
        run, ours = self._run, self._as_in_run(split)
        try:
            keys = {question_key(run.question_of(task)) for task in run.tasks("train")}
            return {task.id for task in ours._read(split) if question_key(run.question_of(task, ours._maker)) in keys}
        except UserError as error:  # A run can be evaluated on a machine that lacks its training data.
            log.warning("The validation rows cannot be compared with the run's training rows: %s", error)
            return set()

    def _as_in_run(self, split: str) -> "Dataset":
        """Returns our data under the run's template, unless it has other columns than that template needs."""
        with contextlib.suppress(UserError):
            self._reworded._read(split)
            return self._reworded
        return self

    @functools.cached_property
    def _held_out(self) -> set[str]:
        """The ids of the held-out rows. Those with one question stay on one side, whatever the order of the rows."""
        tasks = self._read("train")
        keys = [task.text if self._is_old else question_key(self.question_of(task)) for task in tasks]
        if len(distinct := set(keys)) < 2:
            raise UserError("All rows of env.train_data have one prompt, so none can be held out. Set env.valid_data.")
        count = min(max(len(distinct) // 10, 1), MOST_HELD_OUT)
        chosen = set(heapq.nsmallest(count, distinct, key=lambda key: (zlib.crc32(key.encode()), key)))
        held_out = {task.id for task, key in zip(tasks, keys, strict=True) if key in chosen}
        log.info("env.valid_data is empty, so %d of the %d rows are held out.", len(held_out), len(tasks))
        return held_out

    def question_of(self, task: Task, maker: TaskMaker | None = None) -> str:
        """`maker` is the one that made the task, if that is not ours."""
        return (_system_prompt(task) if self._asks_in_system_prompt else "") + (maker or self._maker).question(task)

    @functools.cached_property
    def _asks_in_system_prompt(self) -> bool:
        """Whether the rows differ more by their system prompts than by the rest, as when those hold a document."""
        tasks = self._read("train")
        return len(set(map(_system_prompt, tasks))) > len(set(map(self._maker.question, tasks)))

    def _read(self, split: str) -> list[Task]:
        if split in self._all_rows:
            return self._all_rows[split]
        sources = self._sources[split]
        name, padded = ", ".join(source.name for source in sources), any(source.is_padded for source in sources)
        tasks = self._maker.tasks(self.rows(split), split, name, padded, extras=not self._is_old)
        for reward in self._rewards:
            if reward.needs_ground_truth and all(ground_truth(task.data) is None for task in tasks):
                raise UserError(
                    f"The reward {reward.path} needs a ground truth, but {name} has none. Give the rows a column "
                    "ground_truth, or as in verl an object reward_model with that key."
                )
        if split == "train" and tasks and tasks[0].prompt and isinstance(tasks[0].prompt, str):
            log.info("As in TRL, prompts that are plain text get no chat template. For one, set env.prompt={prompt}.")
        return self._all_rows.setdefault(split, tasks)


def _system_prompt(task: Task) -> str:
    return "".join(text for role, text in messages_of(task) if role == "system")


def _named(sources: list[Source]) -> dict[str, list[Source]]:
    """Names each validation set by its file, and with the folder too if the files' names do not tell them apart."""
    paths = [Path(DATA_ENDING.sub("", x.name)) for x in sources]
    names = [f"set{n}" if x.in_memory else path.name for n, (x, path) in enumerate(zip(sources, paths, strict=True), 1)]
    if len(set(names)) < len(names):
        names = [f"{path.parent.name}_{path.name}" for path in paths]
    names = [re.sub(r"[^\w.-]+", "_", name).strip("_") for name in names]
    names = ["train_data" if name == "train" else name for name in names]
    if len(set(names)) < len(names) or not all(names):
        raise UserError(f"The sets of env.valid_data would have the names {names}. Give their files distinct names.")
    return {name: [source] for name, source in zip(names, sources, strict=True)}


class _Game:
    """One turn. Its score comes from `score_group`, once the whole group has replied."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def reset(self) -> Observation:
        return Observation(self._task.text, "", ())

    def step(self, action: str) -> Observation:
        return Observation(self._task.text, "", (), done=True, won=None, score=None)

    def close(self) -> None:
        pass
