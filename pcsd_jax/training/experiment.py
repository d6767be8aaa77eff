"""Sets up a run from top to bottom: it loads and checks everything that a config names, but starts nothing."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.errors import UserError
from pcsd_jax.hardware.devices import start_jax
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.folder import TOKENIZER_FILES, find_folder
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.model.weights import TensorFiles
from pcsd_jax.objective.advantages import ADVANTAGES, Advantage
from pcsd_jax.objective.builtin import METHODS
from pcsd_jax.objective.methods import Method, pcsd_config, skills_context
from pcsd_jax.rollout.task_source import CheckedSource
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.settings import resolved, suggestion
from pcsd_jax.training.environments import Environments
from pcsd_jax.training.kernel_check import check_kernels
from pcsd_jax.training.plan import Plan, make_plan
from pcsd_jax.training.state import Start, find_start
from pcsd_jax.user_code import import_object


@dataclasses.dataclass(frozen=True)
class Experiment:
    config: ConfigDict
    method: Method
    advantage: Advantage
    environments: Environments
    task_source: CheckedSource | None
    plan: Plan
    tensors: TensorFiles  # the files of `model.path`
    teacher_tensors: TensorFiles | None  # the files of `teacher_path`
    start: Start | None  # the checkpoint that `start_from` names

    def fingerprints(self) -> dict[str, str]:
        """Hashes what a resumed run must find unchanged, though the config would not show the change."""
        models = {"model": self.tensors, "teacher": self.teacher_tensors}
        fingerprints = {name: tensors.fingerprint() for name, tensors in models.items() if tensors}
        return self.environments.fingerprints(self.method.student_sees_skills) | fingerprints

    def load_teacher(self, frozen: Variables) -> Variables:
        """Returns the weights of a teacher that does not follow the policy."""
        if self.teacher_tensors is None:
            return frozen
        return {"params": self.teacher_tensors.load(self.plan.frozen_shapes(self.plan.teacher_spec)["params"])}


def set_up(config: ConfigDict, devices: Sequence[Any] | None = None, workdir: Workdir | None = None) -> Experiment:
    """The cheap parts come first, so that a mistake shows before any large download."""
    config = resolved(config)
    method, advantage = load_method(config), load_advantage(config)
    environments = Environments(config, workdir)
    if not (workdir and workdir.is_started):
        _check_teacher_reads_something(config, method, environments)

    start_jax()
    plan = make_plan(config, devices, method=method)
    environments.max_prompt()  # This builds the dialogues, and refuses a token limit that is too low for them.
    environments.skill_texts(method.student_sees_skills)  # This fetches the data, and refuses a task without skills.
    environments.check_splits(("train", *environments.validated_splits))
    _check_teacher_can_score(config, method, environments)
    task_source = CheckedSource(config, environments.tasks("train")) if config.rollout.task_source else None

    tensors = TensorFiles(find_folder(config.model.path), plan.spec)
    teacher_tensors = TensorFiles(find_folder(config.teacher_path), plan.teacher_spec) if plan.teacher_spec else None
    start = find_start(config, tensors, workdir)
    for spec in filter(None, (plan.spec, plan.teacher_spec)):
        check_kernels(plan.model(environments.chat.size, spec), plan.local.devices[0])
    return Experiment(config, method, advantage, environments, task_source, plan, tensors, teacher_tensors, start)


def load_method(config: ConfigDict) -> Method:
    try:
        pcsd_config(config)
    except ValueError as error:
        raise UserError(f"{error}. Change those config.pcsd fields.") from error
    method = _choose("method", config.method, METHODS)
    if not isinstance(method, Method):
        raise UserError(f"{config.method} is not a Method. Define it as pcsd_jax.Method(...).")
    return method


def load_advantage(config: ConfigDict) -> Advantage:
    advantage = _choose("advantage", config.advantage, ADVANTAGES)
    if not callable(advantage):
        raise UserError(f"{config.advantage} is not a function. Define it to take (group, config).")
    return advantage


def _choose(field: str, name: str, known: Mapping[str, Any]) -> Any:
    if ":" in name:
        return import_object(name)
    if name not in known:
        raise UserError(
            f"There is no {field} {name!r}.{suggestion(name, known)} Choose from {', '.join(known)}, "
            "or name your own as file.py:name."
        )
    return known[name]


def _check_teacher_reads_something(config: ConfigDict, method: Method, environments: Environments) -> None:
    reads_only_skills = method.context is skills_context and method.views is None and not config.teacher_path
    if reads_only_skills and not environments.has_teacher_text():
        field = "env.privileged" if "privileged" in config.env else "env.skills_dir or each task's `privileged`"
        raise UserError(
            f"The teacher of {config.method} would read nothing that the student does not, and so teach nothing. Give "
            f"it a text in {field}, or train without a teacher with --config.method=grpo."
        )


def _check_teacher_can_score(config: ConfigDict, method: Method, environments: Environments) -> None:
    if method.has_teacher and config.teacher_place in ("in_message", "earlier_turn"):
        for task in environments.played_tasks():
            if task.prompt and isinstance(task.prompt, str):
                raise UserError(
                    f"teacher_place={config.teacher_place} needs messages, but the prompt of the task {task.id} is "
                    "plain text. Set teacher_place to before_template or before_reply, or make a message with "
                    "env.prompt={prompt}."
                )
    if config.teacher_path:
        environments.chat.check_teacher(Chat(find_folder(config.teacher_path, TOKENIZER_FILES)))
