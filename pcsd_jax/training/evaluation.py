"""Plays every task of a split, and saves the result with the run if it is the run's own."""

import dataclasses
import itertools
import logging
import shlex
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.episodes import Episode, summarise
from pcsd_jax.errors import UserError, command_line
from pcsd_jax.files import printable
from pcsd_jax.hardware import pod
from pcsd_jax.hardware.devices import running_jax
from pcsd_jax.rollout.task_source import validation_jobs
from pcsd_jax.runs import identity
from pcsd_jax.runs.episode_log import encode_episodes
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import Choice, read_metrics, run_has_success
from pcsd_jax.runs.scores import episode_record, format_result, result_name, summarise_records
from pcsd_jax.sampling.draw import Truncation
from pcsd_jax.settings import code_paths, differing_keys, digest, fixed_fields, flatten, override, resolved
from pcsd_jax.training.agent import Agent, sees_skills

log = logging.getLogger(__name__)

MAX_EPISODES = 10_000_000
SAVED_EPISODES = 512  # The most of one result that are saved in full. A split can have 50,000 tasks.
TURN_MEANS = ("valid_format", "admissible", "response_cut", "prompt_cut", "response_tokens")
Result = dict[str, Any]


def evaluate(
    workdir: str | Path | None = None,
    split: str | Sequence[str] = (),
    *,
    update: Choice = None,
    repeats: int = 1,
    skills: bool | Sequence[bool] = (),
    top_k: int = 0,
    top_p: float = 1.0,
    config: ConfigDict | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> list[Result]:
    """Evaluates a run's checkpoint, or without a run the model of `config`. It prints, saves and returns the results.

    There is one result for each split and each value of `skills`. By default those are all the validation splits,
    without skills, and with them too if the student trained with them.
    """
    if not workdir and (config is None or update):
        raise UserError("Say what to evaluate: a run's workdir for a checkpoint, or a config for an untrained model.")
    run, truncation = Workdir(workdir) if workdir else None, Truncation(top_k, top_p)
    config = resolved(override(resolved(config or run.config()), overrides or {}))  # type: ignore[union-attr]
    if config.eval.temperature == 0 and (repeats > 1 or truncation.changes()):
        log.warning("eval.temperature is 0, so a prompt always gets the same reply. For pass@k, set it to 1.")
    if isinstance(skills, bool):
        skills = [skills]
    skills = skills or sorted({False, sees_skills(config, run)})
    splits = [split] if isinstance(split, str) else split

    results = []
    with (
        running_jax(),
        Agent(config, run, update, any(skills), splits, truncation) as agent,
    ):
        if (count := repeats * max(len(agent.tasks(name)) for name in agent.splits)) > MAX_EPISODES:
            raise UserError(f"That is {count:,} episodes, over the limit of {MAX_EPISODES:,}. Lower repeats.")
        agent.environments.check_splits(agent.splits)
        for name, shown in itertools.product(agent.splits, skills):
            jobs = validation_jobs(agent.tasks(name), config.seed, repeats * len(agent.tasks(name)))
            log.info("Playing %d episodes of %s.", len(jobs), printable(name))
            episodes = agent.play_jobs(jobs, config.eval.temperature, shown)
            episodes = _without_undefined_wins(episodes, agent, run) if run else episodes
            result: Result = {"update": agent.update, "split": name, "skills": shown, "repeats": repeats}
            fingerprints = agent.environments.split_fingerprints(name, shown) | _playing_code(agent.config)
            result |= {"fingerprints": fingerprints, "truncation": truncation.changes()}
            result |= _outcome(agent, name, episodes)
            result["changes"] = _changes_from_run(config, agent, run, result) if run else []
            log.info("\n%s", format_result(result))
            _save(result, episodes, agent, _folder_for(result, config, agent, run))
            results.append(result)
    return results


def _without_undefined_wins(episodes: list[Episode], agent: Agent, run: Workdir) -> list[Episode]:
    """A lone reward that passed 1 in training defines no success, even if these episodes all stay within 1."""
    rows, parts = read_metrics(run), agent.environments.parts.items()
    undefined = {
        name for name, part in parts if part.config.env.get("won_at") is None and not run_has_success(rows, name)
    }
    return [dataclasses.replace(x, won=None) if x.task.source in undefined else x for x in episodes]


def _outcome(agent: Agent, split: str, episodes: Sequence[Episode]) -> Result:
    config, parts = agent.config, [part for part, _ in agent.environments.parts_of(split)]
    labels = {kind: label for part in parts for kind, label in part.environment.type_labels.items()}
    records = [episode_record(episode) for episode in episodes]
    means = summarise(episodes, labels)
    return {
        "model": config.model.path,
        "temperature": config.eval.temperature,
        "max_turns": max(part.config.env.max_turns for part in parts),
        "type_labels": labels,
        "summary": summarise_records(records, labels, greedy=config.eval.temperature == 0),
        "turns": {name: means[name] for name in TURN_MEANS if name in means},
        "metrics": {name.removeprefix("env/"): x for name, x in means.items() if name.startswith("env/")},
        "episodes": records,
    }


def _playing_code(config: ConfigDict) -> dict[str, str]:
    """The method, the advantage and the task source take no part in an evaluation, so their code does not count."""
    return {name: x for name, x in identity.code_fingerprints(config).items() if "env." in name or "dialogue." in name}


def _changes_from_run(config: ConfigDict, agent: Agent, run: Workdir, result: Result) -> list[str]:
    """Lists how a result departs from the run, or from the result that it would replace."""
    stored = identity.stored_fingerprints(run)

    def settings(config: ConfigDict) -> dict[str, Any]:  # A file that the run has hashed may have moved.
        paths = {field: path for field, path in code_paths(config).items() if f"{field}_code" in stored}
        fields = {name: x for name, x in fixed_fields(config).items() if name not in paths and f"{name}.1" not in paths}
        return fields | code_paths(config) | {field: path.rpartition(":")[2] for field, path in paths.items()}

    changes = [f"config.{name}" for name in differing_keys([settings(run.config()), settings(config)])]
    try:
        now = agent.environments.fingerprints(sees_skills(config, run))
    except UserError:  # A machine that only evaluates may lack the training tasks.
        now = agent.environments.template_fingerprint()
    now |= {"model": agent.tensors.fingerprint()} | _playing_code(agent.config)
    if not result["skills"]:
        now.pop("skills", None)
    data_moved = any(x.endswith("env.data_dir") for x in differing_keys([flatten(config), flatten(run.config())]))

    def differing(theirs: Mapping[str, str], ours: Mapping[str, str]) -> list[str]:
        # Task ids alone cannot show that another folder holds the same games.
        unproven = ["data folder"] if data_moved and not ("games" in theirs and "games" in ours) else []
        return [f"the {name.replace('_', ' ')}" for name in identity.differing_fingerprints(theirs, ours) + unproven]

    changes += differing(stored, now) + list(result["truncation"])
    if not changes and (run.path / result_file(result)).exists():
        saved = run.read_json(result_file(result))
        has_other_tasks = {x["task"] for x in saved["episodes"]} != {x["task"] for x in result["episodes"]}
        if has_other_tasks or differing(saved.get("fingerprints", {}), result["fingerprints"]):
            changes.append(f"the data of {result['split']}")
    return changes


def _folder_for(result: Result, config: ConfigDict, agent: Agent, run: Workdir | None) -> Workdir:
    """A run's own results go into its folder. Any other gets a folder that is named for its settings and data."""
    if run and not result["changes"]:
        return run
    inputs = result["fingerprints"] | agent.environments.template_fingerprint() | {"model": agent.tensors.fingerprint()}
    name = digest([config.to_dict(), inputs, *result["truncation"].items()])[:6]
    return Workdir(run.path / "other-evaluations" / name if run else f"runs/evaluations/{name}")


def _save(result: Result, episodes: Sequence[Episode], agent: Agent, folder: Workdir) -> None:
    if not pod.is_leader():
        return
    # The repeats of a task form a group, and the tasks are in a random order.
    saved = sorted(episodes, key=lambda episode: episode.group)[:SAVED_EPISODES]
    episode_file = f"episodes/evaluation-{result_name(result)}.jsonl.gz"
    file = folder.path / result_file(result)
    if file.exists() and folder.read_json(result_file(result))["episodes"] != result["episodes"]:
        # Something that no fingerprint covers has changed, such as a judge or the hardware, so both results are kept.
        kept = f"set-aside/{time.time_ns()}"
        for name in (result_file(result), episode_file):
            if (folder.path / name).exists():
                folder.write(f"{kept}/{name}", (folder.path / name).read_bytes())
        log.info("An earlier result differs from this one, and is now in %s", folder.path / kept)
    folder.write_json(result_file(result), result)
    folder.write(episode_file, encode_episodes(saved, {}, agent.environments.chat))
    if result["changes"]:
        log.info("Not saved as the run's result, since these differ from the run's: %s.", ", ".join(result["changes"]))
    log.info("Read the episodes: %s %s", command_line("view"), shlex.quote(str(folder.path / episode_file)))


def result_file(result: Result) -> str:
    return f"evaluations/{result_name(result)}.json"
