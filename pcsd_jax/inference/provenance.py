"""Decides whether an evaluation is the run's own, or was made with other settings or data and must be kept apart."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.errors import UserError
from pcsd_jax.runs.workdir import Workdir
from pcsd_jax.settings.checks import differing_keys, fixed_fields
from pcsd_jax.setup.experiment import Experiment, digest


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
