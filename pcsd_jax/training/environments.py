"""The environments that a config names, with their tasks, skills and dialogues.

A run is a mixture of parts, and most runs have one part, whose name is "". The splits and task ids of a named part
begin with its name, as in "webshop/test".
"""

import dataclasses
import functools
import heapq
import logging
import os
import statistics
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.configs import base
from pcsd_jax.envs.dataset.environment import TRAINED_ON
from pcsd_jax.envs.overlap import without_held_out
from pcsd_jax.envs.protocol import Task, load_environment
from pcsd_jax.envs.skills import SkillLibrary, skills_for
from pcsd_jax.episodes import Episode, summarise
from pcsd_jax.errors import UserError
from pcsd_jax.hardware.pod import StopRequest
from pcsd_jax.mixtures import part_configs
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.folder import TOKENIZER_FILES, find_folder
from pcsd_jax.rollout.actors import Actors
from pcsd_jax.rollout.dialogue import CHECKED_AHEAD, Dialogue, build_dialogue, load_prompt_format
from pcsd_jax.rollout.player import Player
from pcsd_jax.rollout.task_source import Job, validation_jobs
from pcsd_jax.runs import identity
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.sampling.sampler import Sampler
from pcsd_jax.settings import digest

# The other fields of `config.env` are the environment's own.
TRAINER_ENV_FIELDS = frozenset(base.get_config().env)
MOST_ACTORS = 32

log = logging.getLogger(__name__)


class Part:
    """One environment. It loads its data and the tokenizer only when they are needed, because both may be downloads."""

    def __init__(self, name: str, config: ConfigDict, chat: Callable[[], Chat]) -> None:
        self.name, self.config, self._chat = name, config, chat
        self.prefix = f"{name}/" if name else ""
        self.environment: Any = load_environment(config.env.name, env_options(config))
        if config.rollout.threads > 1 and not getattr(self.environment, "thread_safe", True):
            raise UserError(
                f"rollout.threads is {config.rollout.threads}, but the games of {config.env.name} are not safe in "
                "threads. Set it to 1, and raise env.actors to play more games at once."
            )
        self.validated_splits = getattr(self.environment, "validated_splits", self.environment.validation_splits[:1])
        self.makes_calls = getattr(self.environment, "makes_calls", False)
        self.prompt_format = load_prompt_format(config, self.environment)
        skills_dir = config.env.skills_dir or getattr(self.environment, "skills_dir", "")
        self.library = SkillLibrary.load(skills_dir) if skills_dir else None
        self.skills_for = functools.cache(lambda task: skills_for(task, self.library))
        self.tasks = functools.cache(self._tasks)
        self.others: Sequence[Part] = ()  # the mixture's other parts

    @functools.cached_property
    def dialogue(self) -> Dialogue:
        return build_dialogue(self.config, self.environment, self._chat())

    def split_as_in(self, earlier: ConfigDict, is_old: bool) -> None:
        trained = part_configs(earlier).get(self.name)
        if trained and trained.env.name == self.config.env.name and hasattr(self.environment, "split_as_in"):
            self.environment.split_as_in(env_options(trained), is_old)

    def played_tasks(self) -> list[Task]:
        return [task for split in ("train", *self.validated_splits) for task in self.tasks(split)]

    def library_texts(self, tasks: Iterable[Task]) -> list[str]:
        """Privileged texts are left out, since there can be as many as tasks."""
        return sorted({self.skills_for(task) for task in tasks if not task.privileged}) if self.library else []

    def skill_texts(self, student_sees_skills: bool) -> list[str]:
        return self.library_texts(self.played_tasks() if student_sees_skills else self.tasks("train"))

    def max_prompt(self, shown_tasks: Sequence[Task]) -> int:
        privileged = (task.privileged for task in shown_tasks if task.privileged)
        longest = heapq.nlargest(CHECKED_AHEAD, privileged, key=lambda text: len(text.encode(errors="replace")))
        return max(self.dialogue.room_for(text) for text in ("", *self.library_texts(shown_tasks), *longest))

    def fingerprints(self, student_sees_skills: bool) -> dict[str, str]:
        splits = ("train", *self.validated_splits)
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

    def _tasks(self, split: str) -> Sequence[Task]:
        if not (tasks := self.environment.tasks(split)):
            raise UserError(f"{self.config.env.name} has no {split} tasks. Check env.data_dir.")
        if self.name:
            tasks = [dataclasses.replace(task, id=self.prefix + task.id, source=self.name) for task in tasks]
        if split == "train" and self.others and hasattr(self.environment, "question_of"):
            tasks = without_held_out(tasks, [x for part in self.others for x in part._held_out()], self._question)
        if any(task.prompt for task in tasks):
            return self.dialogue.usable_tasks(tasks, self.config.rollout.too_long)
        return tasks

    def _held_out(self) -> list[str]:
        tasks = [task for split in self.validated_splits for task in self.tasks(split) if task.type != TRAINED_ON]
        return list(filter(None, map(self._question, tasks)))

    def _question(self, task: Task) -> str:
        """A game has none, since its goal may recur in other games."""
        return self.environment.question_of(task) if hasattr(self.environment, "question_of") else ""


class Environments:
    """All the parts of a run, which share one tokenizer."""

    def __init__(
        self, config: ConfigDict, run: Workdir | None = None, earlier: tuple[ConfigDict, bool] | None = None
    ) -> None:
        """The tasks that a started `run` held out stay held out, and so do those of the run in `start_from`.

        An export has no run, and gives what `identity.first_trained` would as `earlier`.
        """
        self.config = config
        self.parts = {name: Part(name, own, lambda: self.chat) for name, own in part_configs(config).items()}
        parts = self.parts.values()
        for part in parts:
            part.others = [other for other in parts if other is not part]
        if earlier := earlier or identity.first_trained(config, run):
            for part in parts:
                part.split_as_in(*earlier)
        self.validation_splits = [x.prefix + split for x in parts for split in x.environment.validation_splits]
        self.validated_splits = [x.prefix + split for x in parts for split in x.validated_splits]
        self.tasks = functools.cache(self._tasks)
        self._notes = {part.name: getattr(part.environment, "no_success_note", "") for part in parts}

    @functools.cached_property
    def chat(self) -> Chat:
        return Chat(find_folder(self.config.model.path, TOKENIZER_FILES), self.config.dialogue.thinking)

    def parts_of(self, split: str) -> list[tuple[Part, str]]:
        """Returns each part that has tasks in this split, with its own name for the split. All are in "train"."""
        splits = {"train": [(part, "train") for part in self.parts.values()]}
        for part in self.parts.values():
            splits |= {part.prefix + own: [(part, own)] for own in ("train", *part.environment.validation_splits)}
        if split not in splits:
            raise UserError(f"There is no split {split!r}. Choose from {', '.join(splits)}.")
        return splits[split]

    def skills_for(self, task: Task) -> str:
        return self.parts[task.source].skills_for(task)

    def played_tasks(self) -> list[Task]:
        """Lists the tasks that a run trains on and those that it validates on."""
        return [task for part in self.parts.values() for task in part.played_tasks()]

    def has_teacher_text(self, calls_may_have: bool = True) -> bool:
        """Only playing shows whether an agent's calls give texts of their own."""
        return any(
            x.library or (calls_may_have and x.makes_calls) or any(t.privileged for t in x.environment.tasks("train"))
            for x in self.parts.values()
        )

    def skill_texts(self, student_sees_skills: bool = False) -> list[str]:
        """Lists the libraries' distinct texts for the training tasks, and for validation if the student sees them."""
        return sorted({text for part in self.parts.values() for text in part.skill_texts(student_sees_skills)})

    def max_prompt(self, shown_tasks: Sequence[Task] = ()) -> int:
        """Returns the longest prompt of a student that is shown the skills or privileged texts of these tasks."""
        return max(x.max_prompt([task for task in shown_tasks if task.source == x.name]) for x in self.parts.values())

    def check_splits(self, splits: Sequence[str]) -> None:
        """Lets each environment say now what would otherwise show only when a task is drawn."""
        for part in self.parts.values():
            own = [name for split in splits for owner, name in self.parts_of(split) if owner is part]
            if own and hasattr(part.environment, "check_splits"):
                part.environment.check_splits(own)

    def fingerprints(self, student_sees_skills: bool = False) -> dict[str, str]:
        """Hashes what a resumed run must find unchanged, though the config would not show the change."""
        return _joined([part.fingerprints(student_sees_skills) for part in self.parts.values()])

    def prompt_records(self) -> dict[str, Any]:
        """Returns the texts of the prompts, which a run stores for its exports. A mixture has them under each part."""
        records = {name: part.prompt_format.record() for name, part in self.parts.items()}
        return records.get("", records)

    def template_fingerprint(self) -> dict[str, str]:
        """This one of the `fingerprints` needs no data."""
        return _joined([{"template": part.prompt_format.fingerprint} for part in self.parts.values()])

    def split_fingerprints(self, split: str, shows_skills: bool) -> dict[str, str]:
        """Hashes what one evaluation plays. A run's own fingerprints cover only the splits that training uses."""
        tasks, parts = self.tasks(split), self.parts_of(split)
        fingerprints = {"tasks": digest([[task.id, task.type, task.text] for task in tasks])}
        if all(hasattr(part.environment, "fingerprint") for part, _ in parts):
            fingerprints["games"] = "".join(part.environment.fingerprint(own) for part, own in parts)
        if shows_skills:
            fingerprints["skills"] = digest(sorted({self.skills_for(task) for task in tasks}))
        return fingerprints

    def validation_jobs(self) -> list[Job]:
        """Returns `eval.episodes` jobs for each validated split in turn."""
        count = self.config.eval.episodes
        return [
            dataclasses.replace(job, group=number * count + job.group)
            for number, split in enumerate(self.validated_splits)
            for job in validation_jobs(self.tasks(split), self.config.seed, count)
        ]

    def summarise_training(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Returns the means over all episodes, and under each named part those over its own."""
        summaries = {}
        for name, part in self.parts.items():
            own = [episode for episode in episodes if episode.task.source == name]
            summaries[name] = summarise(own, part.environment.type_labels)
            if self._notes[name] and any(x.won is None and not (x.unscored or x.failure) for x in own):
                log.warning("%s", self._notes[name])
                self._notes[name] = ""
        return _with_totals(summaries, episodes)

    def summarise_validation(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Takes the episodes of `validation_jobs`. The overall success and score are means over the sets."""
        count, summaries = self.config.eval.episodes, {}
        for number, split in enumerate(self.validated_splits):
            ((part, _),) = self.parts_of(split)
            name = split if len(part.validated_splits) > 1 else part.name
            summaries[name] = summarise(episodes[number * count : (number + 1) * count], part.environment.type_labels)
        totals = _with_totals(summaries, episodes)
        for key in {"success", "score", "reward"} & set(totals):
            totals[key] = statistics.fmean(summary[key] for summary in summaries.values() if key in summary)
        return totals

    def _tasks(self, split: str) -> Sequence[Task]:
        return [task for part, own in self.parts_of(split) for task in part.tasks(own)]


def env_options(config: ConfigDict) -> dict:
    return {name: value for name, value in config.env.items() if name not in TRAINER_ENV_FIELDS}


def start_player(environments: Environments, sampler: Sampler, stop: StopRequest | None = None) -> Player:
    """Starts the actors. They run until `player.actors` is closed."""
    config, parts = environments.config, environments.parts
    dialogues = {name: part.dialogue for name, part in parts.items()}
    factories = {name: (part.config.env.name, env_options(part.config)) for name, part in parts.items()}
    processes = config.env.actors or min(os.cpu_count() or 1, MOST_ACTORS, sampler.slots)
    actors = Actors(factories, processes, config.env.timeout, config.rollout.threads)
    return Player(config, dialogues, sampler, actors, stop or StopRequest(), any(x.makes_calls for x in parts.values()))


def _joined(by_part: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Joins the parts' fingerprints of each kind, so that those of a single part stay as they are."""
    kinds = dict.fromkeys(kind for own in by_part for kind in own)
    return {kind: " ".join(own[kind] for own in by_part if kind in own) for kind in kinds}


def _with_totals(summaries: Mapping[str, dict[str, float]], episodes: Sequence[Episode]) -> dict[str, float]:
    """Puts each summary's metrics under its name, beside the means over all the episodes."""
    if "" in summaries:
        return summaries[""]
    # A task type or a game's own metric means something only within its part.
    totals = {key: value for key, value in summarise(episodes, {}).items() if "/" not in key}
    return totals | {f"{name}/{key}": value for name, summary in summaries.items() for key, value in summary.items()}
