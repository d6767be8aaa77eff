"""Copies this checkout to every worker of a TPU VM slice, installs it, starts training, and waits until that has begun.

Needs git and gcloud. Paths in the config are read on the workers, relative ones from the checkout's top folder.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from pcsd_jax.commands import pod_scripts
from pcsd_jax.commands.flags import add_config_flags, config_from, positive
from pcsd_jax.errors import UserError, user_path
from pcsd_jax.user_code import split_paths

if TYPE_CHECKING:
    from ml_collections import ConfigDict

CHECKOUT = Path(__file__).resolve().parents[2]
CHECK_SECONDS = 30  # Each look at the workers is a connection of its own, so that none has to last through compiling.
TEXT_FIELDS = ("env.template", "env.skills_dir", "dialogue.first_template", "dialogue.follow_up_template")
WANDB_SETTINGS = ("API_KEY", "BASE_URL", "ENTITY", "PROJECT", "NAME", "RUN_ID", "RUN_GROUP", "TAGS", "NOTES", "MODE")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    parser.add_argument("--tpu", required=True, metavar="NAME", help="a slice that exists")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project", help="(default: gcloud's)")
    parser.add_argument("--workdir", required=True, help="gs://BUCKET/RUN, or a disk that all workers have mounted")
    route = parser.add_mutually_exclusive_group()
    route.add_argument("--internal-ip", action="store_true", help="connect to the workers' internal addresses")
    route.add_argument("--tunnel-through-iap", action="store_true", help="connect through Identity-Aware Proxy")
    parser.add_argument(
        "--install",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="a further package for the workers; repeatable",
    )
    parser.add_argument(
        "--wait", type=positive, default=60, metavar="MINUTES", help="how long training may take to begin (default: 60)"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the gcloud commands and run none")


def run(flags: argparse.Namespace) -> None:
    from pcsd_jax.runs.identity import source_commit

    if not re.fullmatch(r"\w[\w-]*", flags.tpu):
        raise UserError(f"{flags.tpu!r} is not a TPU's name. `gcloud compute tpus tpu-vm list` shows them.")
    if not flags.workdir.startswith(("gs://", "/")):
        raise UserError("All workers must share the workdir. Give gs://BUCKET/RUN, or a shared disk's absolute path.")
    config = config_from(flags)  # A mistake in it is found here, minutes before the workers would find it.
    files = _checkout_files()
    _check_own_files(config, flags, files)
    variables = _wandb_variables(config)
    train_flags = [f"--config={_config_in_copy(flags.config, files)}", *flags.overrides, f"--workdir={flags.workdir}"]

    print(f"# Copies {len(files)} files, {sum(file.lstat().st_size for file in files) / 1e6:,.0f} MB, from {CHECKOUT}")
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder) / pod_scripts.ARCHIVE
        if not flags.dry_run:
            _pack(files, variables, archive)
        for command in (
            _gcloud(flags, "scp", str(archive), f"{flags.tpu}:"),
            _ssh(flags, pod_scripts.install([*_logger_packages(config), *flags.install], _spacy_model(config))),
            _ssh(flags, pod_scripts.start(train_flags, source_commit() or "")),
        ):
            print(shlex.join(command), flush=True)
            if not flags.dry_run:
                _call(command)
    # This follows all workers, because the TPU decides which of them is host 0.
    print("# To follow the run:", shlex.join(_ssh(flags, "tail -F pcsd-pod/train.log")), flush=True)
    if not flags.dry_run:
        _wait_until_begun(flags)


def _gcloud(flags: argparse.Namespace, verb: str, *arguments: str) -> list[str]:
    """A gcloud command that acts on all workers of the slice."""
    # For TPU VMs, IAP is in gcloud's alpha commands.
    program = ["gcloud", "alpha"] if flags.tunnel_through_iap else ["gcloud"]
    options = [f"--zone={flags.zone}"]
    if flags.project:
        options.append(f"--project={flags.project}")
    if flags.internal_ip:
        options.append("--internal-ip")
    if flags.tunnel_through_iap:
        options.append("--tunnel-through-iap")
    return [*program, "compute", "tpus", "tpu-vm", verb, *arguments, *options, "--worker=all"]


def _ssh(flags: argparse.Namespace, script: str) -> list[str]:
    return _gcloud(flags, "ssh", flags.tpu, f"--command={script}")


def _wait_until_begun(flags: argparse.Namespace) -> None:
    print("# Waiting for the first line of progress. Ctrl-C ends the wait and leaves the run going.", flush=True)
    deadline = time.monotonic() + 60 * flags.wait
    while True:
        try:
            lines = _call(_ssh(flags, pod_scripts.check(CHECK_SECONDS)), capture=True).splitlines()
        except UserError as error:
            raise UserError("Training was started, but gcloud then failed. Follow the run as shown above.") from error
        if pod_scripts.FAILED in lines:
            print("\n".join(x for x in lines if x not in (pod_scripts.FAILED, pod_scripts.BEGUN)), file=sys.stderr)
            raise UserError("Training stopped on a worker, as its log above shows. Fix that, then run this again.")
        if pod_scripts.BEGUN in lines:
            print("# Training has begun.")
            return
        if time.monotonic() > deadline:
            raise UserError(
                f"Training is running, but has not begun within --wait={flags.wait}. Follow it as shown above."
            )


def _spacy_model(config: "ConfigDict") -> str | None:
    """WebShop tags its products' titles when it prepares its data, which each worker does for itself."""
    if "webshop" not in config.env.name.lower():
        return None
    from pcsd_jax.envs.webshop.data import SPACY_MODEL

    return SPACY_MODEL


def _logger_packages(config: "ConfigDict") -> list[str]:
    return ["wandb"] if "wandb" in config.log.loggers else []


def _wandb_variables(config: "ConfigDict") -> dict[str, str]:
    names = [f"WANDB_{setting}" for setting in WANDB_SETTINGS] if _logger_packages(config) else []
    if names and "WANDB_API_KEY" not in os.environ and os.environ.get("WANDB_MODE") not in ("offline", "disabled"):
        print("warning: WANDB_API_KEY is not set, so the workers must be logged in to W&B already.", file=sys.stderr)
    return {name: os.environ[name] for name in names if name in os.environ}


def _checkout_files() -> list[Path]:
    """The files of the checkout that git does not ignore."""
    if not (CHECKOUT / ".git").exists():
        raise UserError(f"{CHECKOUT} is not a git checkout. Clone pcsd-jax, and install that with `pip install -e`.")
    listing = ["git", "-C", str(CHECKOUT), "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = _call(listing, capture=True).split("\0")
    return [CHECKOUT / name for name in names if name and (CHECKOUT / name).exists()]


def _pack(files: list[Path], variables: dict[str, str], archive: Path) -> None:
    exports = archive.with_name(pod_scripts.VARIABLES)
    for private in (archive, exports):
        private.touch(0o600)
    exports.write_text("".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()), "utf-8")
    with tarfile.open(archive, "w:gz") as tar:
        for file in files:
            tar.add(file, file.relative_to(CHECKOUT), recursive=False)
        tar.add(exports, exports.name)


def _check_own_files(config: "ConfigDict", flags: argparse.Namespace, files: list[Path]) -> None:
    """Raises if the config names code or prompts that are on this machine, but will not be at that path on a worker."""
    from pcsd_jax.settings import flatten

    for field, value in flatten(config).items():
        for name in _named_files(field, value):
            if not name or not (path := user_path(name)).exists():
                continue
            there = (CHECKOUT / path).resolve()
            if path.is_absolute() and not there.is_relative_to(CHECKOUT) and flags.workdir.startswith("/"):
                continue  # It may be on the disk that the workers share.
            # A config's own absolute paths follow from its __file__, and so move with it. A flag's do not.
            stays_behind = path.is_absolute() and any(name in flag for flag in flags.overrides)
            if stays_behind or not any(file.is_relative_to(there) for file in files):
                raise UserError(
                    f"{name}, in {field}, would not reach the workers. Put it in {CHECKOUT}, where git does not "
                    "ignore it, and give its path from that folder."
                )


def _named_files(field: str, value: object) -> list[str]:
    if field in TEXT_FIELDS:
        return [str(value)]
    paths = map(str, value) if isinstance(value, tuple | list) else split_paths(str(value))
    return [match[1] for path in paths if (match := re.fullmatch(r"(.+\.py):\w+", path))]


def _config_in_copy(name: str, files: list[Path]) -> str:
    """What the workers must be given as --config."""
    file = user_path(name).resolve()
    if not file.is_file():  # It is the name of a bundled config.
        return name
    if file not in files:
        raise UserError(f"{name} would not reach the workers. Put it in {CHECKOUT}, where git does not ignore it.")
    return file.relative_to(CHECKOUT).as_posix()


def _call(command: list[str], capture: bool = False) -> str:
    stdout = subprocess.PIPE if capture else None
    try:
        return subprocess.run(command, check=True, stdout=stdout, text=True, errors="surrogateescape").stdout
    except FileNotFoundError as error:
        raise UserError(f"{command[0]} was not found. Install it, then run this again.") from error
    except subprocess.CalledProcessError as error:
        raise UserError(f"{command[0]} failed, as it says above. Fix that, then run this again.") from error
