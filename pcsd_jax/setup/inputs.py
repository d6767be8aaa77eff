"""Everything but the model that a config names, loaded and checked before the slow work starts."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.configs import base
from pcsd_jax.envs.protocol import Task, load_environment
from pcsd_jax.envs.skills import SkillLibrary
from pcsd_jax.errors import UserError
from pcsd_jax.import_paths import import_object
from pcsd_jax.objective.advantages import ADVANTAGES, Advantage
from pcsd_jax.objective.methods import METHODS, Method, pcsd_config
from pcsd_jax.paths import user_path
from pcsd_jax.rollout.wording import load_wording
from pcsd_jax.settings.checks import check_config, suggestion

# The other fields of `config.env` are the environment's own.
TRAINER_ENV_FIELDS = frozenset(base.get_config().env)


def load_method(config: ConfigDict) -> Method:
    """Checks the config too. Needs no environment."""
    check_config(config)
    try:
        pcsd_config(config)
    except ValueError as error:
        raise UserError(f"{error}. Change those config.pcsd fields.") from error
    method = choose("method", config.method, METHODS)
    if not isinstance(method, Method):
        raise UserError(f"{config.method} is not a Method. Define it as pcsd_jax.objective.methods.Method(...).")
    return method


class Inputs:
    def __init__(self, config: ConfigDict) -> None:
        self.config, self.method = config, load_method(config)
        self.advantage: Advantage = choose("advantage", config.advantage, ADVANTAGES)
        if not callable(self.advantage):
            raise UserError(f"{config.advantage} is not a function. Define it to take (group, config).")
        self.env_options = {name: value for name, value in config.env.items() if name not in TRAINER_ENV_FIELDS}
        self.environment = load_environment(config.env.name, self.env_options)
        self.template_file = user_path(config.env.template or self.environment.template)
        self.template_fingerprint = load_wording(config, self.environment).fingerprint
        self.library = SkillLibrary.load(user_path(config.env.skills_dir or self.environment.skills_dir))
        self.skills_for = functools.cache(self.library.for_task)
        self.tasks = functools.cache(self._tasks)

    @property
    def validation_split(self) -> str:
        return self.environment.validation_splits[0]

    @functools.cached_property
    def skill_texts(self) -> list[str]:
        """The distinct skills of the training tasks, and of the validation tasks if the student sees them."""
        splits = ["train", self.validation_split] if self.method.student_sees_skills else ["train"]
        return sorted({self.skills_for(task) for split in splits for task in self.tasks(split)})

    def check_tasks_and_skills(self) -> None:
        """Fetches the data if need be, and raises if a split is empty or a task has no skills."""
        self.tasks(self.validation_split)
        for task in self.tasks("train"):
            self.skills_for(task)

    def fingerprints(self) -> dict[str, str]:
        """Of what a resumed run must find unchanged, though the config would not show the change."""
        splits = ("train", self.validation_split)
        tasks = [[task.id for task in self.tasks(split)] for split in splits]
        digests = {"tasks": _digest(tasks), "skills": _digest(self.skill_texts), "template": self.template_fingerprint}
        if callable(fingerprint := getattr(self.environment, "fingerprint", None)):
            digests["games"] = _digest([fingerprint(split) for split in splits])
        return digests

    def _tasks(self, split: str) -> Sequence[Task]:
        splits = ("train", *self.environment.validation_splits)
        if split not in splits:
            raise UserError(f"There is no split {split!r}. Choose from {', '.join(splits)}.")
        if not (tasks := self.environment.tasks(split)):
            raise UserError(f"{self.config.env.name} has no {split} tasks. Check env.data_dir.")
        return tasks


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def choose(field: str, name: str, known: Mapping[str, Any]) -> Any:
    if ":" in name:
        return import_object(name)
    if name not in known:
        raise UserError(
            f"There is no {field} {name!r}.{suggestion(name, known)} Choose from {', '.join(known)}, "
            "or name your own as file.py:name."
        )
    return known[name]
