"""Plays tasks with a run's checkpoint, an export or an untrained model. docs/using.md has an example."""

import collections
import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from ml_collections import ConfigDict

from pcsd_jax.console import show_progress
from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import Episode
from pcsd_jax.errors import UserError, user_path
from pcsd_jax.hardware.devices import start_jax
from pcsd_jax.model.folder import find_folder
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.model.weights import TensorFiles
from pcsd_jax.rollout.task_source import Job, validation_job
from pcsd_jax.runs import identity
from pcsd_jax.runs.checkpoints import Checkpoints
from pcsd_jax.runs.export import DIALOGUE_FILE, read_settings, read_training
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import Choice, best_checkpoint
from pcsd_jax.sampling.draw import NO_TRUNCATION, Truncation
from pcsd_jax.settings import override, resolved
from pcsd_jax.training.environments import Environments, start_player
from pcsd_jax.training.experiment import load_method
from pcsd_jax.training.kernel_check import check_kernels
from pcsd_jax.training.plan import Plan, make_plan
from pcsd_jax.training.state import find_start, load_frozen, start_weights, trained_shapes


class Agent:
    """A model in its environment. It needs neither the method nor the advantage that trained it."""

    def __init__(
        self,
        config: ConfigDict,
        run: Workdir | None = None,
        update: Choice = None,
        shows_skills: bool = False,
        splits: Sequence[str] | None = None,
        truncation: Truncation = NO_TRUNCATION,
        earlier: tuple[ConfigDict, bool] | None = None,
    ) -> None:
        """`splits` are those that it will play: all by default, and the validation splits if the list is empty."""
        show_progress()
        self.config = config = identity.located(run, resolved(config)) if run else resolved(config)
        self.environments, self.shows_skills = Environments(config, run, earlier), shows_skills
        validation = self.environments.validation_splits
        self.splits = ("train", *validation) if splits is None else splits or validation
        self.tasks = self.environments.tasks

        start_jax()
        plan, chat = make_plan(config, trains=False), self.environments.chat
        shown = [task for split in self.splits for task in self.tasks(split)] if shows_skills else []
        limits = self.environments.max_prompt(shown), config.rollout.max_response_tokens
        self.tensors = TensorFiles(find_folder(config.model.path), plan.spec)
        self.update, self.policy = self._load_policy(plan, run, update)
        check_kernels(plan.model(chat.size), plan.local.devices[0])
        sampler = plan.sampler(plan.model(chat.size), chat.end_ids, *limits, truncation)
        self.player = start_player(self.environments, sampler)

    def play(self, task: Task, temperature: float | None = None, seed: int = 0) -> Episode:
        """Plays one episode. The temperature is the run's `eval.temperature` unless given, and 0 is greedy."""
        return self.play_all([task], temperature, seed)[0]

    def play_all(self, tasks: Sequence[Task], temperature: float | None = None, seed: int = 0) -> list[Episode]:
        """Plays one episode of each task, side by side. A task that is listed twice is sampled twice."""
        temperature = self.config.eval.temperature if temperature is None else temperature
        if not temperature >= 0 or seed < 0:
            raise UserError(f"Cannot play with temperature {temperature} and seed {seed}. Make both 0 or more.")
        repeats, jobs = collections.Counter[str](), []
        for group, task in enumerate(tasks):
            jobs.append(validation_job(task, group, seed, repeats[task.id]))
            repeats[task.id] += 1
        return self.play_jobs(jobs, temperature, self.shows_skills)

    def play_jobs(self, jobs: Sequence[Job], temperature: float, shows_skills: bool) -> list[Episode]:
        skills = self.environments.skills_for if shows_skills else None
        return self.player.play(self.policy, jobs, temperature, skills)[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.player.actors.close()

    def _load_policy(self, plan: Plan, run: Workdir | None, update: Choice) -> tuple[int, Variables]:
        """Update 0, or no run, gives the model that training starts with."""
        if run and update != 0:
            identity.check_base(run, self.tensors.fingerprint(), self.config.model.path, "--config.model.path")
            number = best_checkpoint(run) if update == "best" else update
            number, trained = Checkpoints(run).weights(trained_shapes(plan), number)
        else:
            start = find_start(self.config, self.tensors, run)
            number, trained = 0, start_weights(plan, start) if start else {}
        return number, trained if "params" in trained else load_frozen(plan, self.tensors) | trained


@contextlib.contextmanager
def load_agent(path: str | Path, update: Choice = None, overrides: Mapping[str, Any] | None = None) -> Iterator[Agent]:
    """Opens the model of a run's folder or of an export, with the dialogue that it was trained in.

    `update` selects a run's checkpoint: the last by default, "best", or 0 for the untrained model. `overrides` sets
    config fields by their dotted names. The environment's processes run until the `with` block ends.
    """
    with tempfile.TemporaryDirectory() as scratch:
        if "://" not in str(path) and (user_path(path) / DIALOGUE_FILE).is_file():
            if update is not None:
                raise UserError(f"{path} is an export, which holds one model. Leave out `update`.")
            run, config = None, read_settings(user_path(path), Path(scratch), overrides)
            earlier = read_training(user_path(path), Path(scratch), overrides)
        else:
            run, earlier = Workdir(path), None
            if not run.is_started or any(run.glob("*.safetensors")):
                raise UserError(f"{path} is neither a run's folder nor an export with a {DIALOGUE_FILE}.")
            config = override(run.config(), overrides or {})
        with Agent(config, run, update, sees_skills(resolved(config), run), earlier=earlier) as agent:
            yield agent


def sees_skills(config: ConfigDict, run: Workdir | None) -> bool:
    """Says whether the student is shown skills. A run has noted that, so its method need not be at hand."""
    if run and config.method == run.config().method:
        if (noted := run.read_json("config.json").get("student_sees_skills")) is not None:
            return noted
        config = identity.located(run, config)
    return load_method(config).student_sees_skills
