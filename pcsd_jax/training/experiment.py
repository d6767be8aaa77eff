"""Everything that a config names, loaded and checked: the method, the tasks, the tokenizer and the weight files."""

import dataclasses
import functools
import hashlib
import heapq
import json
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.configs import base
from pcsd_jax.envs.protocol import Task, load_environment
from pcsd_jax.envs.skills import SkillLibrary, skills_for
from pcsd_jax.errors import UserError
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.folder import TOKENIZER_FILES, find_folder
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.model.weights import TensorFiles
from pcsd_jax.objective.advantages import ADVANTAGES, Advantage
from pcsd_jax.objective.builtin import BUILT_IN, METHODS
from pcsd_jax.objective.methods import Method, pcsd_config
from pcsd_jax.rollout.actors import check_threads
from pcsd_jax.rollout.dialogue import CHECKED_AHEAD, Dialogue, TaskPrompts, build_dialogue, load_prompt_format
from pcsd_jax.rollout.task_source import CheckedSource
from pcsd_jax.settings import check_config, suggestion
from pcsd_jax.training.kernel_check import check_kernels
from pcsd_jax.training.plan import Plan, make_plan
from pcsd_jax.training.programs import Programs, build_programs
from pcsd_jax.user_code import import_object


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
    # This is said here and not in METHODS, so that a user's variant of a built-in method does not inherit the promise.
    return dataclasses.replace(method, reads_reference=False) if config.method in BUILT_IN else method


def load_advantage(config: ConfigDict) -> Advantage:
    advantage = choose("advantage", config.advantage, ADVANTAGES)
    if not callable(advantage):
        raise UserError(f"{config.advantage} is not a function. Define it to take (group, config).")
    return advantage


def choose(field: str, name: str, known: Mapping[str, Any]) -> Any:
    if ":" in name:
        return import_object(name)
    if name not in known:
        raise UserError(
            f"There is no {field} {name!r}.{suggestion(name, known)} Choose from {', '.join(known)}, "
            "or name your own as file.py:name."
        )
    return known[name]


# The other fields of `config.env` are the environment's own.
TRAINER_ENV_FIELDS = frozenset(base.get_config().env)


def set_up(config: ConfigDict, devices: Sequence[Any] | None = None, trains: bool = True) -> "Experiment":
    """Loads every part, the cheap ones first, so that a mistake shows before any large download."""
    experiment = Experiment(config)
    experiment.plan = make_plan(config, devices, trains, experiment.method)
    if trains:
        experiment.check_tasks_and_skills()
    experiment.load_tokenizer()
    if experiment.plan.teacher_spec:
        _check_same_tokenizer(config, experiment.chat)
    if trains:
        _check_teacher_place(experiment, experiment.played_tasks())  # Listing them refuses a prompt that is too long.
        if config.rollout.task_source:
            experiment.task_source = CheckedSource(config, experiment.tasks("train"))
    experiment.tensors = TensorFiles(find_folder(config.model.path), experiment.plan.spec)
    if teacher_spec := experiment.plan.teacher_spec:
        experiment.teacher_tensors = TensorFiles(find_folder(config.teacher_path), teacher_spec)
    return experiment


class Experiment:
    """The method, the environment and the skills. `set_up` adds the model's parts, which not every command needs."""

    plan: Plan
    chat: Chat
    dialogue: Dialogue
    tensors: TensorFiles
    teacher_tensors: TensorFiles | None = None  # of `teacher_path`
    task_source: CheckedSource | None = None

    def __init__(self, config: ConfigDict) -> None:
        self.config, self.method, self.advantage = config, load_method(config), load_advantage(config)
        self.env_options = {name: value for name, value in config.env.items() if name not in TRAINER_ENV_FIELDS}
        self.environment = load_environment(config.env.name, self.env_options)
        check_threads(self.environment, config.env.name, config.rollout.threads)
        self._prompt_format = load_prompt_format(config, self.environment)
        self.template_fingerprint = self._prompt_format.fingerprint
        skills_dir = config.env.skills_dir or getattr(self.environment, "skills_dir", "")
        self.library = SkillLibrary.load(skills_dir) if skills_dir else None
        self.skills_for = functools.cache(lambda task: skills_for(task, self.library))
        self.tasks = functools.cache(self._tasks)

    def load_tokenizer(self) -> None:
        folder, prompt_format = find_folder(self.config.model.path, TOKENIZER_FILES), self._prompt_format
        self.chat = Chat(folder, self.config.dialogue.thinking, prompt_format.system_prompt, prompt_format.tools)
        self.dialogue = build_dialogue(self.config, self.environment, self.chat)
        # Only now can the prompts that tasks bring with them be measured.
        unmeasured, prompts = self.tasks, TaskPrompts(self.dialogue)
        self.tasks = functools.cache(lambda split: prompts.fitting(unmeasured(split), self.config.rollout.too_long))

    @property
    def validation_split(self) -> str:
        return self.environment.validation_splits[0]

    def played_tasks(self) -> list[Task]:
        """All that a run plays: those that it trains on, and those that it validates on."""
        return [*self.tasks("train"), *self.tasks(self.validation_split)]

    @functools.cached_property
    def skill_texts(self) -> list[str]:
        """The library's distinct texts for the training tasks, and for validation if the student sees them."""
        return self._library_texts(self.played_tasks() if self.method.student_sees_skills else self.tasks("train"))

    def longest_shown(self, tasks: Sequence[Task]) -> list[str]:
        """The texts that size the prompts of a student who is shown these tasks' skills or privileged texts."""
        privileged = (task.privileged for task in tasks if task.privileged)
        return self._library_texts(tasks) + heapq.nlargest(
            CHECKED_AHEAD, privileged, key=lambda x: len(x.encode(errors="replace"))
        )

    def max_prompt(self, shown_skills: Sequence[str] = ()) -> int:
        """The longest prompt of a student that may be shown any of these skills."""
        return max(self.dialogue.room_for(text) for text in ("", *shown_skills))

    def check_tasks_and_skills(self) -> None:
        """Fetches the data if need be, and raises if a split is empty or a task has no skills."""
        self.tasks(self.validation_split)
        self._library_texts(self.tasks("train"))
        self.check_splits(("train", self.validation_split))

    def check_splits(self, splits: Sequence[str]) -> None:
        """Lets the environment say now what would otherwise show only when a task is drawn."""
        if callable(check := getattr(self.environment, "check_splits", None)):
            check(splits)

    def check_kernels(self) -> None:
        """Raises if an accelerator's kernel disagrees with XLA, for the policy or for a teacher of another size."""
        for spec in filter(None, (self.plan.spec, self.plan.teacher_spec)):
            check_kernels(self.plan.model(self.chat.size, spec), self.plan.local.devices[0])

    def fingerprints(self) -> dict[str, str]:
        """Hashes of what a resumed run must find unchanged, though the config would not show the change."""
        fingerprints = self.task_fingerprints() | {"model": self.tensors.fingerprint()}
        if self.teacher_tensors:
            fingerprints["teacher"] = self.teacher_tensors.fingerprint()
        return fingerprints

    def task_fingerprints(self) -> dict[str, str]:
        splits = ("train", self.validation_split)
        tasks = [[task.id for task in self.tasks(split)] for split in splits]
        digests = {"tasks": digest(tasks), "skills": digest(self.skill_texts), "template": self.template_fingerprint}
        if privileged := [task.privileged for task in self.played_tasks() if task.privileged]:
            digests["privileged texts"] = digest([zlib.crc32(text.encode(errors="replace")) for text in privileged])
        if callable(fingerprint := getattr(self.environment, "fingerprint", None)):
            digests["games"] = digest([fingerprint(split) for split in splits])
        return digests

    def load_frozen(self) -> Variables:
        """The initial model in the compute dtype. It is the KL reference, the frozen teacher and LoRA's base."""
        return {"params": self.tensors.load(self.plan.frozen_shapes()["params"])}

    def load_teacher(self, frozen: Variables) -> Variables:
        """The weights of a teacher that does not follow the policy."""
        if self.teacher_tensors is None:
            return frozen
        return {"params": self.teacher_tensors.load(self.plan.frozen_shapes(self.plan.teacher_spec)["params"])}

    def programs(self, frozen: Variables, check_stop: Callable[[], None] = lambda: None) -> Programs:
        """Those of training, with sizes that suit this tokenizer and these skills."""
        self.check_kernels()
        shown_skills = self.longest_shown(self.played_tasks()) if self.method.student_sees_skills else []
        return build_programs(
            self.plan,
            self.method,
            frozen,
            known_ids=self.chat.size,
            end_ids=self.chat.end_ids,
            max_prompt=self.max_prompt(shown_skills),
            longest_skills=max((len(self.chat.prefix(text)) for text in self.skill_texts), default=0),
            check_stop=check_stop,
        )

    def _library_texts(self, tasks: Iterable[Task]) -> list[str]:
        """Privileged texts are left out, since there can be as many as tasks."""
        return sorted({self.skills_for(task) for task in tasks if not task.privileged}) if self.library else []

    def _tasks(self, split: str) -> Sequence[Task]:
        splits = ("train", *self.environment.validation_splits)
        if split not in splits:
            raise UserError(f"There is no split {split!r}. Choose from {', '.join(splits)}.")
        if not (tasks := self.environment.tasks(split)):
            raise UserError(f"{self.config.env.name} has no {split} tasks. Check env.data_dir.")
        return tasks


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _check_teacher_place(experiment: Experiment, tasks: Iterable[Task]) -> None:
    place = experiment.config.teacher_place
    if experiment.method.has_teacher and place in ("in_message", "earlier_turn"):
        for task in tasks:
            if task.prompt and isinstance(task.prompt, str):
                raise UserError(
                    f"teacher_place={place} needs messages, but the prompt of the task {task.id} is plain text. Set "
                    "teacher_place to before_template or before_reply, or make a message with env.prompt={prompt}."
                )


def _check_same_tokenizer(config: ConfigDict, chat: Chat) -> None:
    if not chat.same_tokenizer(Chat(find_folder(config.teacher_path, TOKENIZER_FILES))):
        raise UserError(
            f"The teacher {config.teacher_path} has another tokenizer than {config.model.path}, so it cannot score the "
            "student's tokens. Set teacher_path to a model of the same family."
        )
