"""Plays tasks with a run's checkpoint, an export or an untrained model, and evaluates it."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import Episode, summarise
from pcsd_jax.errors import UserError, user_path
from pcsd_jax.hardware import pod
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.rollout.player import Player
from pcsd_jax.rollout.task_source import validation_job, validation_jobs
from pcsd_jax.runs.checkpoints import Checkpoints
from pcsd_jax.runs.episode_log import encode_episodes
from pcsd_jax.runs.export import DIALOGUE_FILE, read_settings
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.progress import printable
from pcsd_jax.runs.scores import OVERALL, summarise_records
from pcsd_jax.sampling.draw import Truncation
from pcsd_jax.settings import differing_keys, fixed_fields, override, with_all_fields
from pcsd_jax.training.branching import find_start, start_weights
from pcsd_jax.training.experiment import Experiment, digest, set_up
from pcsd_jax.training.playing import open_player, playing_sampler
from pcsd_jax.training.programs import trained_shapes


def changes_from_run(config: ConfigDict, experiment: Experiment, workdir: Workdir, shows_skills: bool) -> list[str]:
    """The settings and inputs that differ from the run's. Only fingerprints that both have can be compared."""
    changes = [f"config.{name}" for name in differing_keys([fixed_fields(workdir.config()), fixed_fields(config)])]
    try:
        fingerprints = experiment.fingerprints()
    except UserError:  # A machine that only evaluates may lack the training tasks.
        fingerprints = {"model": experiment.tensors.fingerprint(), "template": experiment.template_fingerprint}
    if not shows_skills:
        fingerprints.pop("skills", None)
    stored = workdir.read_json("config.json")["fingerprints"]
    # Task ids alone cannot show that another folder holds the same games.
    if _data_moved(config, workdir) and not ("games" in stored and "games" in fingerprints):
        changes.append("config.env.data_dir")
    return changes + [f"the {name}" for name in _differing(stored, fingerprints)]


def split_fingerprints(experiment: Experiment, split: str, shows_skills: bool) -> dict[str, str]:
    """Hashes of what one evaluation played. The run's own fingerprints cover only the splits that training uses."""
    tasks = experiment.tasks(split)
    fingerprints = {"tasks": digest([[task.id, task.type, task.text] for task in tasks])}
    if callable(fingerprint := getattr(experiment.environment, "fingerprint", None)):
        fingerprints["games"] = fingerprint(split)
    if shows_skills:
        fingerprints["skills"] = digest(sorted({experiment.skills_for(task) for task in tasks}))
    return fingerprints


def replaces_other_result(config: ConfigDict, workdir: Workdir, name: str, result: Mapping[str, Any]) -> bool:
    """Whether the run's file `name` holds a result on other data, or on data that cannot be shown to be the same."""
    try:
        saved = workdir.read_json(name)
    except UserError:  # There is no result to lose.
        return False
    theirs, ours = saved.get("fingerprints", {}), result["fingerprints"]
    has_other_tasks = {x["task"] for x in saved["episodes"]} != {x["task"] for x in result["episodes"]}
    if has_other_tasks or _differing(theirs, ours):
        return True
    return _data_moved(config, workdir) and not ("games" in theirs and "games" in ours)


def _data_moved(config: ConfigDict, workdir: Workdir) -> bool:
    return config.env.get("data_dir") != workdir.config().env.get("data_dir")


def _differing(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    return [name for name in first if name in second and first[name] != second[name]]


log = logging.getLogger(__name__)

MAX_EPISODES = 10_000_000
SAVED_EPISODES = 512  # The most of one result that are saved in full. A split can have 50,000 tasks.
TURN_MEANS = ("valid_format", "admissible", "response_cut", "prompt_cut", "response_tokens")


def load_policy(experiment: Experiment, workdir: Workdir | None, update: int | None = None) -> tuple[int, Variables]:
    """A run's last checkpoint, or that of `update`. Update 0, or no run, gives the model that training starts with."""
    if workdir is not None and update != 0:
        workdir.check_base(experiment.tensors.fingerprint(), experiment.config.model.path, "--config.model.path")
        update, trained = Checkpoints(workdir).weights(trained_shapes(experiment.plan), update)
    elif start := find_start(experiment, workdir):
        update, trained = 0, start_weights(experiment, start)
    else:
        return 0, experiment.load_frozen()
    return update, (experiment.load_frozen() if "lora" in trained else {}) | trained


def evaluate(
    config: ConfigDict,
    workdir: Workdir | None = None,
    splits: Sequence[str] = (),
    repeats: int = 1,
    skills: Sequence[bool] = (),
    update: int | None = None,
    top_k: int = 0,
    top_p: float = 1.0,
) -> list[dict[str, Any]]:
    """One result for each split and each value of `skills`.

    By default that is every validation split without skills, and with them too if the student trained so. A result's
    `changes` lists how it departs from the run in `workdir`, and its `episode_log` is the content of that file.
    """
    config, truncation = with_all_fields(config), Truncation(top_k, top_p)
    if config.eval.temperature == 0 and (repeats > 1 or truncation.changes()):
        log.warning(
            "eval.temperature is 0, so a prompt always gets the same reply, whatever the repeats, top-k and top-p. "
            "To sample, as pass@k needs, give --config.eval.temperature=1."
        )
    experiment = set_up(workdir.with_stored_code(config) if workdir else config, trains=False)
    if workdir and workdir.had_other_template(experiment.template_fingerprint):
        template = config.env.template or getattr(experiment.environment, "template", "The prompt format in use")
        log.warning("%s is not the template that %s was trained with.", template, workdir.path)
    tasks = {split: experiment.tasks(split) for split in splits or experiment.environment.validation_splits}
    if (count := repeats * max(map(len, tasks.values()))) > MAX_EPISODES:
        raise UserError(f"That is {count:,} episodes of a split, over the limit of {MAX_EPISODES:,}. Lower --repeats.")
    experiment.check_splits(list(tasks))
    skills = skills or sorted({False, experiment.method.student_sees_skills})
    texts = experiment.longest_shown([task for split in tasks.values() for task in split]) if any(skills) else []
    update, policy = load_policy(experiment, workdir, update)
    changes = {shown: changes_from_run(config, experiment, workdir, shown) if workdir else [] for shown in skills}

    results: list[dict[str, Any]] = []
    with open_player(experiment, playing_sampler(experiment, texts, truncation)) as player:
        for split, shown in itertools.product(tasks, skills):
            jobs = validation_jobs(tasks[split], config.seed, repeats * len(tasks[split]))
            log.info("%s %d episodes of %s.", "Playing" if results else "Compiling, then playing", len(jobs), split)
            episodes, _ = player.play(policy, jobs, config.eval.temperature, experiment.skills_for if shown else None)
            result: dict[str, Any] = {"update": update, "split": split, "skills": shown, "repeats": repeats}
            result |= {"fingerprints": split_fingerprints(experiment, split, shown), "changes": list(changes[shown])}
            result |= _outcome(experiment, episodes) | {"truncation": truncation.changes()}
            if workdir:  # A run's own results are sampled as its validations are.
                result["changes"] += truncation.changes()
            if (
                workdir
                and not result["changes"]
                and replaces_other_result(config, workdir, result_file(result), result)
            ):
                result["changes"].append(f"the data of {split}")
            results.append(result)
    return results


def _outcome(experiment: Experiment, episodes: Sequence[Episode]) -> dict[str, Any]:
    config, labels = experiment.config, dict(experiment.environment.type_labels)
    records = [
        {"task": x.task.id, "type": x.task.type, "won": x.won, "score": x.score, "turns": len(x.turns)}
        for x in episodes
    ]
    means = summarise(episodes, labels)
    # The repeats of a task form a group, and the tasks are in a random order.
    saved = sorted(episodes, key=lambda episode: episode.group)[:SAVED_EPISODES]
    return {
        "model": config.model.path,
        "temperature": config.eval.temperature,
        "max_turns": config.env.max_turns,
        "type_labels": labels,
        "summary": summarise_records(records, labels),
        "turns": {name: means[name] for name in TURN_MEANS},
        "metrics": {name.removeprefix("env/"): x for name, x in means.items() if name.startswith("env/")},
        "episodes": records,
        "episode_log": encode_episodes(saved, {}, experiment.chat),
    }


def result_file(result: Mapping[str, Any]) -> str:
    return f"evaluations/{_name(result)}.json"


def episode_log_file(result: Mapping[str, Any]) -> str:
    return f"episodes/evaluation-{_name(result)}.jsonl.gz"


def _name(result: Mapping[str, Any]) -> str:
    name = f"{result['split']}-update{result['update']}-x{result['repeats']}"
    return f"{name}-skills" if result["skills"] else name


def save_result(workdir: Workdir, result: Mapping[str, Any]) -> None:
    if pod.is_leader():
        workdir.write_json(result_file(result), {name: x for name, x in result.items() if name != "episode_log"})
        workdir.write(episode_log_file(result), result["episode_log"])


def format_result(result: Mapping[str, Any]) -> str:
    passes = [name for name in result["summary"][OVERALL] if name.startswith("pass@")]
    lines = [
        f"{result['split']}, {'with' if result['skills'] else 'without'} skills: {result['model']} after update "
        f"{result['update']}, each task {result['repeats']}× at temperature {result['temperature']}"
        + "".join(f", {name} {value}" for name, value in result["truncation"].items()),
        f"{'':14}{'episodes':>9}{'success':>9}{'95% interval':>15}{'score':>8}"
        + "".join(f"{name:>10}" for name in passes),
    ]
    for label, row in result["summary"].items():
        low, high = row["interval"]
        interval = f"{100 * low:.1f} - {100 * high:.1f}"
        lines.append(f"{label:14}{row['episodes']:9}{100 * row['success']:9.1f}{interval:>15}{100 * row['score']:8.1f}")
        lines[-1] += "".join(f"{100 * row[name]:10.1f}" for name in passes)
    lines.append(
        "Of the turns: valid format {valid_format:.1%}, admissible action {admissible:.1%}, reply cut off "
        "{response_cut:.1%}, prompt cut {prompt_cut:.1%}. Mean reply: {response_tokens:.0f} tokens.".format_map(
            result["turns"]
        )
    )
    lines += [f"Mean {printable(name)}: {value:.3g}" for name, value in result.get("metrics", {}).items()]
    return "\n".join(lines)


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
