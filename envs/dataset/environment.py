"""Divides a data set into splits. Each task carries its own row, so an actor never reads the data."""

import copy
import dataclasses
import hashlib
import heapq
import logging
import re
import zlib
from collections.abc import Awaitable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pcsd_jax.envs.dataset.rewards import Scorer, ground_truth
from pcsd_jax.envs.dataset.sources import Source, sources_of
from pcsd_jax.envs.dataset.tasks import TaskMaker, whole_text
from pcsd_jax.envs.overlap import question_key, without_held_out
from pcsd_jax.envs.protocol import Observation, Reply, Task
from pcsd_jax.envs.rows import PlacedRows
from pcsd_jax.errors import UserError

MOST_HELD_OUT = 500  # Without data for validation, a tenth of the prompts are held out, but no more than this.
TRAINED_ON = "row_trained_on"  # Results are reported by type, so this type shows in every table.

Names = str | Sequence[str]

log = logging.getLogger(__name__)


class Dataset:
    """configs/dataset.py describes the arguments."""

    forgives_nonsense = False
    sample_actions = ("A reply.",)

    def __init__(
        self,
        train_data: Names,
        reward: Names,
        valid_data: Names = "",
        prompt: str = "",
        privileged: str = "",
        reward_weights: Sequence[float] = (),
        won_by: str = "",
        won_at: float | None = None,
    ) -> None:
        self._scorer = Scorer(reward, reward_weights, won_by, won_at)
        self.no_success_note, self.type_labels = self._scorer.no_success_note, {"row": "Rows"}
        self._set_data(train_data, valid_data, prompt, privileged)
        self._is_old = False

    def _set_data(self, train_data: Names, valid_data: Names, prompt: str, privileged: str) -> None:
        train, valid = sources_of(train_data), sources_of(valid_data)
        if not train:
            raise UserError("env.train_data is empty. Name a file, a folder, or a hub data set as OWNER/NAME:SPLIT.")
        self._holds_out, self._prompt = not valid, prompt
        self._sources = {"train": train} | (_named(valid) if len(valid) > 1 else {"valid": valid or train})
        self.validation_splits = self.validated_splits = tuple(self._sources)[1:]
        needed = {column: f"The reward {x.path}" for x in self._scorer.rewards.values() for column in x.columns}
        self._maker = TaskMaker(prompt, privileged, needed)
        self._trained: Dataset | None = None  # the run that is evaluated, if it had other data or another template
        self._all_rows: dict[str, list[Task]] = {}
        self._held_out_ids: set[str] | None = None
        self._tasks: dict[str, list[Task]] = {}

    def split_as_in(self, trained: Mapping[str, Any], is_old: bool) -> None:
        """Makes the splits agree with those of a stored run, whose environment had the options `trained`.

        A run that `is_old` keeps the tasks that its release gave it: prompts are held out by their last message,
        nothing else is left out of training, and the columns system and tools are not shown.
        """
        self._is_old = is_old
        run = self._with_data(trained["train_data"], trained.get("valid_data", ""), trained.get("prompt", ""))
        same_data = all(self._identities(x) == run._identities(x) for x in (*self._sources, *run._sources))
        self._trained = None if same_data and self._prompt == run._prompt else run

    def _with_data(self, train_data: Names, valid_data: Names, prompt: str) -> "Dataset":
        other = copy.copy(self)
        other._set_data(train_data, valid_data, prompt, privileged="")
        return other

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
        return self._scorer.score(task, replies, f"the task {task.id} ({task.text[:60]!r})")

    def fingerprint(self, split: str) -> str:
        digests = [digest for source in self._sources[split] for digest in source.digests()]
        return (digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest())[:16]

    def is_training_data(self, split: str) -> bool:
        """Whether the user named the training data itself for validation, which is allowed."""
        return not self._holds_out and set(self._identities(split)) <= set((self._trained or self)._identities("train"))

    def _training_tasks(self) -> list[Task]:
        tasks = self._read("train")
        if self._holds_out:
            held_out = self._held_out()
            return [task for task in tasks if task.id not in held_out]
        splits = [split for split in self.validation_splits if not self._is_old and not self.is_training_data(split)]
        questions = [_question(task) for split in splits for task in self._read(split)]
        return without_held_out(tasks, questions, _question) if questions else tasks

    def _validation_tasks(self, split: str) -> list[Task]:
        if self._holds_out:
            held_out = self._held_out()
            tasks = [x for x in self._read("train") if x.id in held_out]
            tasks = [dataclasses.replace(task, id=task.id.replace("train", "valid")) for task in tasks]
        else:
            tasks = self._read(split)
        if not (seen := self._trained_on(split, tasks)):
            return tasks
        log.warning("%d of the %d rows of %s are training rows too, and are reported so.", len(seen), len(tasks), split)
        self.type_labels[TRAINED_ON] = "Training rows"
        return [dataclasses.replace(task, type=TRAINED_ON) if task.id in seen else task for task in tasks]

    def _trained_on(self, split: str, tasks: list[Task]) -> set[str]:
        """Returns the ids of the validation tasks that could not be kept out of training."""
        if self.is_training_data(split):
            return {task.id for task in tasks}
        if self._trained is None and not self._is_old:
            return set()
        try:
            keys = {question_key(_question(task)) for task in (self._trained or self).tasks("train")}
        except UserError as error:  # A run can be evaluated on a machine that lacks its training data.
            log.warning("The rows of %s cannot be compared with the run's training rows: %s", split, error)
            return set()
        return {task.id for task in tasks if question_key(_question(task)) in keys}

    def _held_out(self) -> set[str]:
        """Returns the ids. Rows with the same prompt stay on one side, whatever the order of the rows."""
        run = self._trained
        if self._held_out_ids is None and run and run._holds_out and run._prompt != self._prompt:
            # The run's template decides, and is applied to our data, which may be the run's in another place.
            self._held_out_ids = self._with_data([x.name for x in self._sources["train"]], "", run._prompt)._held_out()
        if self._held_out_ids is None:
            tasks = self._read("train")
            keys = [task.text if self._is_old else question_key(_question(task)) for task in tasks]
            if len(distinct := set(keys)) < 2:
                raise UserError(
                    "All rows of env.train_data have one prompt, so none can be held out. Set env.valid_data."
                )
            count = min(max(len(distinct) // 10, 1), MOST_HELD_OUT)
            chosen = set(heapq.nsmallest(count, distinct, key=lambda key: (zlib.crc32(key.encode()), key)))
            self._held_out_ids = {task.id for task, key in zip(tasks, keys, strict=True) if key in chosen}
            log.info("env.valid_data is empty, so %d of the %d rows are held out.", len(self._held_out_ids), len(tasks))
        return self._held_out_ids

    def _read(self, split: str) -> list[Task]:
        if split in self._all_rows:
            return self._all_rows[split]
        sources = self._sources[split]
        name, padded = ", ".join(source.name for source in sources), any(source.is_padded for source in sources)
        tasks = self._maker.tasks(self.rows(split), split, name, padded, extras=not self._is_old)
        for reward in self._scorer.rewards.values():
            if reward.needs_ground_truth and all(ground_truth(task.data) is None for task in tasks):
                raise UserError(
                    f"The reward {reward.path} needs a ground truth, but {name} has none. Give the rows a column "
                    "ground_truth, or as in verl an object reward_model with that key."
                )
        if split == "train" and tasks and isinstance(tasks[0].prompt, str):
            log.info("As in TRL, prompts that are plain text get no chat template. For one, set env.prompt={prompt}.")
        return self._all_rows.setdefault(split, tasks)

    def _identities(self, split: str) -> list[str]:
        is_unnamed = split != "train" and self._holds_out
        return [] if is_unnamed else [source.identity for source in self._sources.get(split, ())]


def _question(task: Task) -> str:
    return whole_text(task.prompt)


def _named(sources: list[Source]) -> dict[str, list[Source]]:
    """Names each validation set by its file, and with the folder too if the files' names do not tell them apart."""
    paths = [Path(re.sub(r"(\.(jsonl?|csv|tsv|parquet|pq|arrow|feather|gz))+$", "", x.name)) for x in sources]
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
