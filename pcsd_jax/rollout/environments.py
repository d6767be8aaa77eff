"""The environment that a config names, with its tasks, its skills and its dialogue."""

import functools
import heapq
import os
import zlib
from collections.abc import Iterable, Sequence

from ml_collections import ConfigDict

from pcsd_jax.configs import base
from pcsd_jax.envs.protocol import Task, load_environment
from pcsd_jax.envs.skills import SkillLibrary, skills_for
from pcsd_jax.errors import UserError
from pcsd_jax.hardware.pod import StopRequest
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.folder import TOKENIZER_FILES, find_folder
from pcsd_jax.rollout.actors import Actors, check_threads
from pcsd_jax.rollout.dialogue import CHECKED_AHEAD, Dialogue, build_dialogue, load_prompt_format
from pcsd_jax.rollout.player import Player
from pcsd_jax.sampling.sampler import Sampler
from pcsd_jax.settings import digest

# The other fields of `config.env` are the environment's own.
TRAINER_ENV_FIELDS = frozenset(base.get_config().env)
MOST_ACTORS = 32


class Environments:
    """Loads the data and the tokenizer only when they are first needed, because both may be downloads."""

    def __init__(self, config: ConfigDict) -> None:
        self.config = config
        self.options = {name: value for name, value in config.env.items() if name not in TRAINER_ENV_FIELDS}
        self.environment = load_environment(config.env.name, self.options)
        check_threads(self.environment, config.env.name, config.rollout.threads)
        self.prompt_format = load_prompt_format(config, self.environment)
        skills_dir = config.env.skills_dir or getattr(self.environment, "skills_dir", "")
        self.library = SkillLibrary.load(skills_dir) if skills_dir else None
        self.skills_for = functools.cache(lambda task: skills_for(task, self.library))
        self.tasks = functools.cache(self._tasks)

    @functools.cached_property
    def chat(self) -> Chat:
        return Chat(find_folder(self.config.model.path, TOKENIZER_FILES), self.config.dialogue.thinking)

    @functools.cached_property
    def dialogue(self) -> Dialogue:
        return build_dialogue(self.config, self.environment, self.chat)

    @property
    def validation_split(self) -> str:
        return self.environment.validation_splits[0]

    def played_tasks(self) -> list[Task]:
        """Lists the tasks that a run trains on and those that it validates on."""
        return [*self.tasks("train"), *self.tasks(self.validation_split)]

    def has_teacher_text(self) -> bool:
        return self.library is not None or any(task.privileged for task in self.environment.tasks("train"))

    def skill_texts(self, student_sees_skills: bool = False) -> list[str]:
        """Lists the library's distinct texts for the training tasks, and for validation if the student sees them."""
        return self._library_texts(self.played_tasks() if student_sees_skills else self.tasks("train"))

    def max_prompt(self, shown_tasks: Sequence[Task] = ()) -> int:
        """Returns the longest prompt of a student that is shown the skills or privileged texts of these tasks."""
        privileged = (task.privileged for task in shown_tasks if task.privileged)
        longest = heapq.nlargest(CHECKED_AHEAD, privileged, key=lambda text: len(text.encode(errors="replace")))
        return max(self.dialogue.room_for(text) for text in ("", *self._library_texts(shown_tasks), *longest))

    def check_splits(self, splits: Sequence[str]) -> None:
        """Lets the environment say now what would otherwise show only when a task is drawn."""
        if callable(check := getattr(self.environment, "check_splits", None)):
            check(splits)

    def fingerprints(self, student_sees_skills: bool = False) -> dict[str, str]:
        """Hashes what a resumed run must find unchanged, though the config would not show the change."""
        splits = ("train", self.validation_split)
        digests = {
            "tasks": digest([[task.id for task in self.tasks(split)] for split in splits]),
            "skills": digest(self.skill_texts(student_sees_skills)),
            "template": self.prompt_format.fingerprint,
        }
        if privileged := [task.privileged for task in self.played_tasks() if task.privileged]:
            digests["privileged texts"] = digest([zlib.crc32(text.encode(errors="replace")) for text in privileged])
        if callable(fingerprint := getattr(self.environment, "fingerprint", None)):
            digests["games"] = digest([fingerprint(split) for split in splits])
        return digests

    def split_fingerprints(self, split: str, shows_skills: bool) -> dict[str, str]:
        """Hashes what one evaluation plays. A run's own fingerprints cover only the splits that training uses."""
        tasks = self.tasks(split)
        fingerprints = {"tasks": digest([[task.id, task.type, task.text] for task in tasks])}
        if callable(fingerprint := getattr(self.environment, "fingerprint", None)):
            fingerprints["games"] = fingerprint(split)
        if shows_skills:
            fingerprints["skills"] = digest(sorted({self.skills_for(task) for task in tasks}))
        return fingerprints

    def _library_texts(self, tasks: Iterable[Task]) -> list[str]:
        """Privileged texts are left out, since there can be as many as tasks."""
        return sorted({self.skills_for(task) for task in tasks if not task.privileged}) if self.library else []

    def _tasks(self, split: str) -> Sequence[Task]:
        splits = ("train", *self.environment.validation_splits)
        if split not in splits:
            raise UserError(f"There is no split {split!r}. Choose from {', '.join(splits)}.")
        if not (tasks := self.environment.tasks(split)):
            raise UserError(f"{self.config.env.name} has no {split} tasks. Check env.data_dir.")
        if any(task.prompt for task in tasks):
            return self.dialogue.usable_tasks(tasks, self.config.rollout.too_long)
        return tasks


def start_player(environments: Environments, sampler: Sampler, stop: StopRequest | None = None) -> Player:
    """Starts the actors. They run until `player.actors` is closed."""
    config, dialogue = environments.config, environments.dialogue
    processes = config.env.actors or min(os.cpu_count() or 1, MOST_ACTORS, sampler.slots)
    actors = Actors(config.env.name, environments.options, processes, config.env.timeout, config.rollout.threads)
    return Player(config, dialogue, sampler, actors, stop or StopRequest())
