"""What a config names, loaded and checked. Cheap checks come first, so that mistakes show before any large download."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.errors import UserError
from pcsd_jax.hardware.hosts import StopRequest
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.folder import TOKENIZER_FILES, find_folder
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.model.weights import TensorFiles
from pcsd_jax.rollout.actors import Actors
from pcsd_jax.rollout.dialogue import Dialogue, build_dialogue
from pcsd_jax.rollout.player import Player
from pcsd_jax.sampling.sampler import Sampler
from pcsd_jax.setup.inputs import Inputs
from pcsd_jax.setup.kernel_check import check_kernels
from pcsd_jax.setup.plan import Plan, make_plan
from pcsd_jax.setup.programs import TextSizes

MOST_ACTORS = 32


@dataclasses.dataclass(frozen=True)
class Setup:
    config: ConfigDict
    inputs: Inputs
    plan: Plan
    chat: Chat
    dialogue: Dialogue
    tensors: TensorFiles
    teacher_tensors: TensorFiles | None  # of `teacher_path`

    def fingerprints(self) -> dict[str, str]:
        """Hashes of what a resumed run must find unchanged, though the config would not show the change."""
        fingerprints = self.inputs.fingerprints() | {"model": self.tensors.fingerprint()}
        if self.teacher_tensors:
            fingerprints["teacher"] = self.teacher_tensors.fingerprint()
        return fingerprints

    def check_kernels(self) -> None:
        """Raises if an accelerator's kernel disagrees with XLA, for the policy or for a teacher of another size."""
        for spec in filter(None, (self.plan.spec, self.plan.teacher_spec)):
            check_kernels(self.plan.model(self.chat.size, spec), self.plan.local.devices[0])

    def load_frozen(self) -> Variables:
        """The initial model in the compute dtype. It is the KL reference, the frozen teacher and LoRA's base."""
        return {"params": self.tensors.load(self.plan.frozen_shapes()["params"])}

    def load_teacher(self, frozen: Variables) -> Variables:
        """The weights of a teacher that does not follow the policy."""
        if self.teacher_tensors is None:
            return frozen
        return {"params": self.teacher_tensors.load(self.plan.frozen_shapes(self.plan.teacher_spec)["params"])}

    def text_sizes(self) -> TextSizes:
        """For training."""
        skills = self.inputs.skill_texts
        max_prompt = self.max_prompt(skills if self.inputs.method.student_sees_skills else ())
        return TextSizes(self.chat.size, self.chat.end_ids, max_prompt, max(len(self.chat.prefix(x)) for x in skills))

    def max_prompt(self, shown_skills: Sequence[str] = ()) -> int:
        """The longest prompt of a student that may be shown any of these skills."""
        return max(self.dialogue.room_for(text) for text in ("", *shown_skills))

    def sampler(self, shown_skills: Sequence[str] = ()) -> Sampler:
        """For playing without training."""
        self.check_kernels()
        model, max_response = self.plan.model(self.chat.size), self.config.rollout.max_response_tokens
        return self.plan.sampler(model, self.chat.end_ids, self.max_prompt(shown_skills), max_response)

    @contextlib.contextmanager
    def player(self, sampler: Sampler, stop: StopRequest | None = None) -> Iterator[Player]:
        """Starts the actors, and ends them on leaving."""
        env = self.config.env
        processes = env.actors or min(os.cpu_count() or 1, MOST_ACTORS, sampler.slots)
        with Actors(env.name, self.inputs.env_options, processes, env.timeout) as actors:
            yield Player(self.config, self.dialogue, sampler, actors, stop or StopRequest())


def set_up(config: ConfigDict, devices: Sequence[Any] | None = None, trains: bool = True) -> Setup:
    inputs = Inputs(config)
    plan = make_plan(config, devices, trains)
    if trains:
        inputs.check_tasks_and_skills()
    chat = Chat(find_folder(config.model.path, TOKENIZER_FILES))
    dialogue = build_dialogue(config, inputs.environment, chat)
    if plan.teacher_spec:
        _check_same_tokenizer(config, chat)

    tensors = TensorFiles(find_folder(config.model.path), plan.spec)
    teacher_tensors = TensorFiles(find_folder(config.teacher_path), plan.teacher_spec) if plan.teacher_spec else None
    return Setup(config, inputs, plan, chat, dialogue, tensors, teacher_tensors)


def _check_same_tokenizer(config: ConfigDict, chat: Chat) -> None:
    if not chat.same_tokenizer(Chat(find_folder(config.teacher_path, TOKENIZER_FILES))):
        raise UserError(
            f"The teacher {config.teacher_path} has another tokenizer than {config.model.path}, so it cannot score the "
            "student's tokens. Set teacher_path to a model of the same family."
        )
