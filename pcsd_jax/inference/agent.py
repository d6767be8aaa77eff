"""Plays tasks from Python with a run's checkpoint or with an export. docs/using.md has an example."""

import collections
import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import Episode
from pcsd_jax.errors import UserError
from pcsd_jax.inference.evaluation import load_policy
from pcsd_jax.inference.export_settings import DIALOGUE_FILE, read_settings
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.paths import user_path
from pcsd_jax.rollout.player import Player
from pcsd_jax.rollout.tasks import validation_job
from pcsd_jax.runs.workdir import Workdir
from pcsd_jax.settings.loading import override
from pcsd_jax.setup.experiment import set_up
from pcsd_jax.setup.playing import open_player, playing_sampler


@dataclasses.dataclass(frozen=True)
class Agent:
    config: ConfigDict
    tasks: Callable[[str], Sequence[Task]]  # of "train" or of a validation split
    _player: Player
    _policy: Variables
    _skills_for: Callable[[Task], str] | None

    def play(self, task: Task, temperature: float | None = None, seed: int = 0) -> Episode:
        """One episode. The temperature is the run's `eval.temperature` unless given, and 0 is greedy."""
        return self.play_all([task], temperature, seed)[0]

    def play_all(self, tasks: Sequence[Task], temperature: float | None = None, seed: int = 0) -> list[Episode]:
        """One episode of each task, played side by side. A task that is listed twice is sampled twice."""
        temperature = self.config.eval.temperature if temperature is None else temperature
        if not temperature >= 0 or seed < 0:
            raise UserError(f"Cannot play with temperature {temperature} and seed {seed}. Make both 0 or more.")
        repeats = collections.Counter[str]()
        jobs = []
        for group, task in enumerate(tasks):
            jobs.append(validation_job(task, group, seed, repeats[task.id]))
            repeats[task.id] += 1
        return self._player.play(self._policy, jobs, temperature, self._skills_for)[0]


@contextlib.contextmanager
def load_agent(
    path: str | Path, update: int | None = None, overrides: Mapping[str, Any] | None = None
) -> Iterator[Agent]:
    """The model of a run's folder or of an export, with the dialogue that it was trained in.

    `update` selects a run's checkpoint: the last by default, and 0 for the untrained model. `overrides` sets config
    fields by their dotted names. The environment's processes run until the `with` block ends.
    """
    with contextlib.ExitStack() as stack:
        if "://" not in str(path) and (user_path(path) / DIALOGUE_FILE).is_file():
            if update is not None:
                raise UserError(f"{path} is an export, which holds one model. Leave out `update`.")
            workdir = None
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            config, sees_skills = read_settings(user_path(path), scratch)
            override(config, overrides or {})
        else:
            workdir, sees_skills = _run_folder(path), False
            config = workdir.with_stored_code(override(workdir.config(), overrides or {}))
        experiment = set_up(config, trains=False)

        skills_for, skill_texts = None, list[str]()
        if sees_skills or experiment.method.student_sees_skills:
            splits = ("train", *experiment.environment.validation_splits)
            skills_for = experiment.skills_for
            skill_texts = experiment.longest_shown([task for split in splits for task in experiment.tasks(split)])
        _, policy = load_policy(experiment, workdir, update)
        player = stack.enter_context(open_player(experiment, playing_sampler(experiment, skill_texts)))
        yield Agent(config, experiment.tasks, player, policy, skills_for)


def _run_folder(path: str | Path) -> Workdir:
    workdir = Workdir(path)
    if not workdir.is_started or any(workdir.path.glob("*.safetensors")):
        raise UserError(
            f"{path} is neither a run's folder nor an export with a {DIALOGUE_FILE}. Check the path. For an export "
            "without that file, load its run, or export the run again."
        )
    return workdir
