"""A run's folder, on disk or in a bucket. Buckets cannot append, so every file is written whole."""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import json
import logging
import math
import os
import platform
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import fsspec.config
from etils import epath
from ml_collections import ConfigDict

from pcsd_jax import __version__
from pcsd_jax.configs import base
from pcsd_jax.errors import UserError, as_user_error, bucket_error, gist, is_disk_full, user_path
from pcsd_jax.runs import identity as own_code
from pcsd_jax.settings import FREE_ON_RESUME, differing_keys, fixed_fields, flatten, restore_config

log = logging.getLogger(__name__)

FORMAT = 1  # The version of the whole folder's layout, checkpoints included.
LEASE_SECONDS = 120.0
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


class Busy(UserError):
    """Another run holds the folder."""


def default_workdir(config_name: str, config: ConfigDict) -> str:
    """A folder under runs/ whose name is the same for the same experiment, in this release and in later ones."""
    defaults = flatten(base.get_config())
    hashed = {
        name: value
        for name, value in fixed_fields(config).items()
        if name in ALWAYS_HASHED or name not in defaults or value != defaults[name]
    }
    digest = hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()[:6]
    method = "sft" if "sft.data" in hashed else config.method.rpartition(":")[2]
    return f"runs/{Path(config_name).stem}-{method}-seed{config.seed}-{digest}"


def check_format(stored: Mapping[str, Any], file: epath.Path) -> None:
    if "format" not in stored:
        raise UserError(f"{file} was not written by a run. Check that this is a run's folder.")
    if stored["format"] != FORMAT:
        raise UserError(f"{file} has format {stored['format']}, and this release reads {FORMAT}. Upgrade pcsd-jax.")


class Workdir:
    def __init__(self, path: str | Path | epath.Path) -> None:
        self.is_remote = "://" in str(path)
        if self.is_remote:
            _prepare_for_bucket(str(path))
        self.path = epath.Path(path if self.is_remote else user_path(path))

    def write(self, name: str, content: bytes) -> None:
        """Leaves either the old file or the whole new one."""
        file = self.path / name
        try:
            if self.is_remote:
                # An upload is atomic. Buckets have no folders, and mkdir would need the right to see the bucket itself.
                file.write_bytes(content)
            else:
                _write_atomically(Path(file), content)
        except OSError as error:
            if self.is_remote:
                raise bucket_error(error) from error
            advice = "Make room there" if is_disk_full(error) else "Fix that"
            raise UserError(f"Cannot write {file}: {error}. {advice}, then run the command again.") from error

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        self.write(name, json.dumps({"format": FORMAT, **content}, indent=1).encode())

    def read_json(self, name: str) -> dict[str, Any]:
        file = self.path / name
        try:
            content = dict(json.loads(file.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            if as_user_error(error) and not isinstance(error, FileNotFoundError):  # The bucket refused.
                raise
            raise UserError(f"Cannot read {file}: {error}. Check that this is a run's folder.") from error
        check_format(content, file)
        return content

    @property
    def is_started(self) -> bool:
        return (self.path / "config.json").exists()

    def config(self) -> ConfigDict:
        """The config as it is stored. Pass it through `with_stored_code` before importing the method that it names."""
        try:
            return restore_config(self.read_json("config.json")["config"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{self.path / 'config.json'} holds no valid config ({gist(error)}). Restore it."
            ) from error

    def with_stored_code(self, config: ConfigDict) -> ConfigDict:
        """`config`, made to import the method and advantage that the run trained with, from whatever folder."""
        return own_code.with_stored_code(config, self.config(), self.path)

    def claim(self) -> contextlib.AbstractContextManager:
        """Keeps a second run out of the folder."""
        return self._lease() if self.is_remote else self._lock()

    def _lock(self) -> contextlib.AbstractContextManager:
        """The operating system releases this lock when its process dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            return filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout as error:
            raise Busy(f"Another run is using {self.path}. Stop it, or give another --workdir.") from error
        except OSError as error:
            raise UserError(f"Cannot use {self.path} as a workdir: {error}. Give another --workdir.") from error

    @contextlib.contextmanager
    def _lease(self) -> Iterator[None]:
        """Buckets have no locks, so a live run keeps writing into a file until when it holds the folder."""
        file = self.path / ".lease"
        seconds_left = self.read_json(file.name)["until"] - time.time() if file.exists() else 0
        if seconds_left > 0:
            raise Busy(
                f"Another run is using {self.path}. Stop it, or give another --workdir. "
                f"If it was just killed, try again in {math.ceil(seconds_left)} s."
            )
        ended = threading.Event()

        def renew() -> None:
            self.write_json(file.name, {"until": time.time() + LEASE_SECONDS})

        def keep_renewing() -> None:
            while not ended.wait(LEASE_SECONDS / 4):
                with contextlib.suppress(Exception):  # A lasting fault will show in the run's own writes.
                    renew()

        renew()
        renewer = threading.Thread(target=keep_renewing, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            ended.set()
            renewer.join()
            with contextlib.suppress(Exception):  # The lease runs out anyway, and this must not hide the run's error.
                file.unlink()

    def check_unchanged(self, config: ConfigDict, fingerprints: Mapping[str, str]) -> None:
        """Refuses to mix two experiments in one folder. `fingerprints` are hashes of the inputs, by name."""
        if not self.is_started:
            self._check_holds_no_results()
            return
        before, now = fixed_fields(self.config()), fixed_fields(config)
        changes = [f"config.{x}: {before.get(x)!r} → {now.get(x)!r}" for x in differing_keys([before, now])]
        # A run from an earlier release lacks the fingerprints that were added since.
        stored = self.read_json("config.json")["fingerprints"]
        changes += [f"the contents of the {name}" for name, x in fingerprints.items() if stored.get(name, x) != x]
        if changes:
            raise UserError(
                f"{self.path} holds a run with other settings:\n  " + "\n  ".join(changes) + "\n"
                f"Undo that, or give another --workdir. A resume may change only: {', '.join(sorted(FREE_ON_RESUME))}."
            )
        self._check_code_unchanged(config)

    def _check_holds_no_results(self) -> None:
        """Without config.json, nothing says which experiment a checkpoint or a metric belongs to."""
        for pattern in ("checkpoints/[0-9]*", "metrics.jsonl", "evaluations/*.json"):
            for found in self.path.glob(pattern):
                raise UserError(
                    f"{self.path} holds {found.relative_to(self.path)}, but no config.json that says which experiment "
                    "made it. Restore that file, or give another --workdir."
                )

    def _check_code_unchanged(self, config: ConfigDict) -> None:
        for code in own_code.own_code(config):
            stored = self.path / code.copy_name
            if stored.exists() and not code.equals(stored.read_bytes()):
                raise UserError(
                    f"{code.file}, {'a module of ' if code.module else ''}the run's {code.field}, was edited after "
                    f"{self.path} started. Undo that, or give another --workdir. "
                    f"To resume with the edited code on purpose, copy it over {stored}."
                )

    def had_other_template(self, fingerprint: str) -> bool:
        """Whether the run played with other prompt texts than these. A supervised run played with none."""
        return self.read_json("config.json")["fingerprints"].get("template", fingerprint) != fingerprint

    def check_base(self, fingerprint: str, path: object, flag: str) -> None:
        """Refuses to combine the run's checkpoints with another model than the one that it started from."""
        if self.read_json("config.json")["fingerprints"]["model"] != fingerprint:
            raise UserError(f"{path} is not the model that {self.path} started from. Give that one as {flag}.")

    def record(self, config: ConfigDict, fingerprints: Mapping[str, str], hardware: str) -> None:
        """Writes config.json, and the copies of the user's code.

        If a resume has other software or hardware, the former are added to the list `earlier`.
        """
        code = own_code.own_code(config)
        for name, source in own_code.files_to_keep(code).items():
            self.write(name, source)
        fingerprints = {**fingerprints, **own_code.code_fingerprints(code)}
        versions = installed_versions() | {"pcsd-jax": __version__, "python": platform.python_version()}
        now = {"versions": versions, "commit": source_commit(), "hardware": hardware}
        earlier = []
        if self.is_started:
            stored = self.read_json("config.json")
            _warn_if_old_logp_changes(stored)
            earlier = stored.get("earlier", [])
            before = {name: stored[name] for name in now}
            if before != now:
                earlier.append(before)
        content = {"config": config.to_dict(), "fingerprints": fingerprints, **now, "earlier": earlier}
        self.write_json("config.json", content)


def _warn_if_old_logp_changes(stored: Mapping[str, Any]) -> None:
    is_from_first_release = "teacher_decay" not in stored["config"]
    if is_from_first_release and stored["config"]["train"]["old_logp"] == "auto" and "bfloat16" in stored["hardware"]:
        log.warning(
            "This run began in a release in which train.old_logp=auto recomputed the old log-probs in bfloat16. "
            "From here on it takes the sampler's, which differ by rounding."
        )


def _write_atomically(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _prepare_for_bucket(path: str) -> None:
    if not path.startswith("gs://"):
        return
    if not importlib.util.find_spec("gcsfs"):
        raise UserError(f"{path} is in a bucket, which needs gcsfs. Install it with: pip install gcsfs")
    # Other hosts and other processes write there too, so a remembered listing would hide their files.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)


def installed_versions() -> dict[str, str]:
    versions = {}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # TextWorld is not built for every machine.
            versions[name] = importlib.metadata.version(name)
    return versions


def source_commit() -> str | None:
    """The commit of the running code, if it is known.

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
