"""Decides whether two things belong to the same experiment: a run and its resume, or a run and its evaluations.

An experiment is its fixed config fields and its fingerprints. Those are hashes of what the config only names: the
tasks, the skills, the prompts, the model and the user's code.
"""

import ast
import contextlib
import glob
import hashlib
import importlib.metadata
import json
import os
import platform
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax import __version__
from pcsd_jax.configs import base
from pcsd_jax.errors import UserError, user_path
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.settings import (
    FREE_ON_RESUME,
    code_paths,
    differing_keys,
    digest,
    fixed_fields,
    flatten,
    map_paths,
    resolved,
    restore_config,
)
from pcsd_jax.user_code import IN_MEMORY, is_in_memory, sibling_modules, source_file

PACKAGES = ("jax", "flax", "optax", "orbax-checkpoint", "transformers", "numpy", "alfworld", "textworld")
# The fixed fields of the first release. Never add to these: a later field enters the name of the default folder only
# when it differs from its default, so that the same command still finds a run that was started before it existed.
ALWAYS_HASHED = frozenset(
    """seed method advantage teacher model.path model.dtype model.lora_rank model.lora_alpha env.name env.max_turns
    env.history env.template env.skills_dir rollout.tasks rollout.group_size rollout.max_prompt_tokens
    rollout.max_response_tokens rollout.temperature reward.win reward.format_penalty reward.gigpo_discount
    reward.gigpo_divides_by_std loss.clip loss.dual_clip loss.kl_coef loss.entropy_coef pcsd.coef pcsd.n_min pcsd.n_max
    pcsd.n_trend pcsd.alpha pcsd.tau_low pcsd.tau_high pcsd.gamma pcsd.beta train.minibatch_rows train.learning_rate
    train.adam_b1 train.adam_b2 train.adam_eps train.weight_decay train.max_grad_norm train.old_logp eval.episodes
    eval.temperature""".split()  # noqa: SIM905
)


def default_workdir(config_name: str, config: ConfigDict) -> str:
    """Names a folder under runs/ that is the same for the same experiment, in this release and in later ones."""
    config, defaults = resolved(config), flatten(base.get_config())
    hashed = {
        name: value
        for name, value in fixed_fields(config).items()
        if name in ALWAYS_HASHED or name not in defaults or value != defaults[name]
    }
    if config.env.name == "pcsd_jax.envs.search_qa:SearchQA":  # It once had this field, which followed env.max_turns.
        hashed["env.turn_limit"] = config.env.max_turns
    method = "sft" if "sft.data" in hashed else config.method.rpartition(":")[2]
    return f"runs/{Path(config_name).stem}-{method}-seed{config.seed}-{digest(hashed)[:6]}"


def code_fingerprints(config: ConfigDict) -> dict[str, str]:
    """Hashes the user's files that the config names, and the modules beside them that they import."""
    fingerprints = {}
    for field, (path, file) in _users_files(config).items():
        fingerprints[f"{field}_code"] = _hash_source(file.read_bytes())
        if modules := sibling_modules(file.resolve(), as_module=".py:" not in path):
            fingerprints[f"{field}_modules"] = hashlib.sha256(b"\0".join(modules.values())).hexdigest()[:16]
    return fingerprints


def stored_fingerprints(workdir: Workdir) -> dict[str, str]:
    """A named file's hash is that of the run's copy, so a user who replaces the copy accepts the edit."""
    fingerprints = workdir.read_json("config.json")["fingerprints"]
    for name in fingerprints:
        if name.endswith("_code") and (copy := workdir.path / f"code/{name.removesuffix('_code')}.py").exists():
            fingerprints[name] = _hash_source(copy.read_bytes())
    return fingerprints


def differing_fingerprints(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    """Compares only those that both have, since a run lacks the ones that were added after its release."""
    return [name for name in first if second.get(name, first[name]) != first[name]]


def check_unchanged(workdir: Workdir, config: ConfigDict, fingerprints: Mapping[str, str]) -> None:
    """Refuses to mix two experiments in one folder."""
    if not workdir.is_started:
        for pattern in ("checkpoints/[0-9]*", "metrics.jsonl", "evaluations/*.json"):
            for found in workdir.glob(pattern):
                raise UserError(
                    f"{workdir.path} holds {found.relative_to(workdir.path)}, but no config.json that says which "
                    "experiment made it. Restore that file, or give another --workdir."
                )
        return
    before, now, changes = fixed_fields(workdir.config()), fixed_fields(config), []
    for name in differing_keys([before, now]):
        is_code = IN_MEMORY in str(before.get(name)) and IN_MEMORY in str(now.get(name))
        change = "its code or a value that it uses" if is_code else f"{before.get(name)!r} → {now.get(name)!r}"
        changes.append(f"config.{name}: {change}")
    for name in differing_fingerprints(stored_fingerprints(workdir), {**fingerprints, **code_fingerprints(config)}):
        field, _, part = name.rpartition("_")
        code = {
            "code": f"the file of config.{field}. To accept the edit, copy it over {workdir.path}/code/{field}.py",
            "modules": f"a module that config.{field} imports",
        }
        changes.append(code.get(part, f"the contents of the {name}"))
    if changes:
        raise UserError(
            f"These have changed since the run in {workdir.path} started:\n  " + "\n  ".join(changes) + "\n"
            "Undo that, or give another --workdir, where config.start_from can go on from this run's weights. "
            f"A resume may change only: {', '.join(sorted(FREE_ON_RESUME))}."
        )


def check_base(workdir: Workdir, fingerprint: str, path: object, flag: str) -> None:
    """Refuses to combine a run's checkpoints with another model than the one that it started from."""
    if workdir.read_json("config.json")["fingerprints"]["model"] != fingerprint:
        raise UserError(f"{path} is not the model that {workdir.path} started from. Give that one as {flag}.")


def record(workdir: Workdir, config: ConfigDict, fingerprints: Mapping[str, str], hardware: str, **facts: Any) -> None:
    """Writes config.json with any further `facts`, and a copy of each named file, which is never run.

    If a resume has other software or hardware, the former are added to the list `earlier`.
    """
    for field, (_, file) in _users_files(config).items():
        workdir.write(f"code/{field}.py", file.read_bytes())
    versions = {"pcsd-jax": __version__, "python": platform.python_version()}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # TextWorld is not built for every machine.
            versions[name] = importlib.metadata.version(name)
    now: dict[str, Any] = {"versions": versions, "commit": source_commit(), "hardware": hardware}
    stored = workdir.read_json("config.json") if workdir.is_started else now
    before = {name: stored[name] for name in now}
    earlier = stored.get("earlier", []) + ([before] if before != now else [])
    content = {"config": config.to_dict(), "fingerprints": {**fingerprints, **code_fingerprints(config)}}
    history = {"earlier": earlier, "began_in": stored.get("began_in", os.getcwd())}
    parent, history["is_old"] = first_trained(config, workdir) or (None, False)
    history["parent"] = stored.get("parent") if workdir.is_started else parent and parent.to_dict()
    workdir.write_json("config.json", content | now | history | facts)


def is_old(workdir: Workdir) -> bool:
    """Says whether a run began before held-out questions were left out of training. It keeps the tasks that it had."""
    stored = workdir.read_json("config.json")
    return stored.get("is_old", "began_in" not in stored)


def first_trained(config: ConfigDict, workdir: Workdir | None) -> tuple[ConfigDict, bool] | None:
    """Returns the config whose held-out tasks a run keeps, and whether it `is_old`. A branch keeps its parent's."""
    if workdir and workdir.is_started:
        parent = workdir.read_json("config.json").get("parent")
        return restore_config(parent) if parent else _with_paths_found(workdir, workdir.config()), is_old(workdir)
    source = Workdir(re.sub(r"/checkpoints/\w+/*$", "", config.start_from)) if config.start_from else None
    is_rl = source and source.is_started and not source.config().sft.data
    return first_trained(config, source) if is_rl else None


def located(workdir: Workdir, config: ConfigDict) -> ConfigDict:
    """Makes a run's config ready to import from. Its folder may come from anyone, so no file in there may run."""
    found, runs_own = _with_paths_found(workdir, config), code_paths(workdir.config())
    for field, (_, file) in _users_files(found).items():
        is_inside = file.resolve().is_relative_to(Path(workdir.path).resolve())
        if is_inside and (path := code_paths(config)[field]) == runs_own.get(field):
            flag = f"--config.{field.rstrip('.0123456789')}={file.parent.resolve()}/./{Path(path).name}"
            raise UserError(f"The run names {path}, which is in its own folder. If you trust that file, give {flag}.")
    return found


def _with_paths_found(workdir: Workdir, config: ConfigDict) -> ConfigDict:
    """Takes each relative path that leads nowhere from here from where the run began."""
    began_in = Path(workdir.read_json("config.json").get("began_in", "."))

    def exists(path: Path) -> bool:  # Data may be named by a pattern, and with a split after a colon.
        return os.path.exists(path) or bool(glob.glob(re.sub(r":\w+$", "", str(path))))

    def locate(path: str) -> str:
        file, name = path.rpartition(":")[::2] if ".py:" in path else (path, "")
        if is_in_memory(path) or not file:
            return path
        if not exists(user_path(file)) and exists(began_in / file):
            file = str(began_in / file)
        return f"{file}:{name}" if name else file

    return map_paths(config, locate)


def source_commit() -> str | None:
    """Returns the commit of the running code, if it is known.

    tpu_pod.py passes it in a variable. Otherwise git knows it for a checkout, and pip for an install from a git URL.
    """
    if copied := os.environ.get("PCSD_COMMIT"):
        return copied
    root = Path(__file__).resolve().parents[2]
    with contextlib.suppress(OSError, subprocess.CalledProcessError, importlib.metadata.PackageNotFoundError):
        if (root / ".git").exists():
            describe = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(describe, cwd=root, check=True, capture_output=True, text=True).stdout.strip()
        origin = importlib.metadata.distribution("pcsd-jax").read_text("direct_url.json") or "{}"
        return json.loads(origin).get("vcs_info", {}).get("commit_id")
    return None


def _users_files(config: ConfigDict) -> dict[str, tuple[str, Path]]:
    paths = {field: path for field, path in code_paths(config).items() if not path.startswith("pcsd_jax.")}
    return {field: (path, file) for field, path in paths.items() if (file := source_file(path))}


def _hash_source(source: bytes) -> str:
    """Code may share a file with the config. An edit to `get_config` shows in the fields, so it does not count."""
    lines = source.splitlines()
    with contextlib.suppress(SyntaxError, ValueError):
        for node in reversed(ast.parse(source).body):
            if isinstance(node, ast.FunctionDef) and node.name == "get_config":
                del lines[node.lineno - 1 : node.end_lineno]
    return hashlib.sha256(b"\n".join(lines)).hexdigest()[:16]
