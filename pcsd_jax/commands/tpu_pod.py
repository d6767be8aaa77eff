"""Installs this checkout on every worker of a TPU VM slice, starts training, and waits until that has begun.

It copies the files that git tracks, and those that the config or --copy names. Paths in the config are read on the
workers, relative ones from the checkout's top folder. It needs git and gcloud.
"""

import argparse
import glob
import os
import re
import shlex
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ml_collections import ConfigDict

from pcsd_jax.commands.flags import add_config_flags, config_from, positive
from pcsd_jax.errors import UserError, user_path
from pcsd_jax.settings import flatten
from pcsd_jax.user_code import split_paths

CHECKOUT = Path(__file__).resolve().parents[2]
CHECK_SECONDS = 10  # Each look at the workers is a connection of its own, so that none has to last through compiling.
PATH_FIELDS = ("template", "skills_dir", "train_data", "valid_data")  # Fields with such endings name files or folders.
WANDB_SETTINGS = ("API_KEY", "BASE_URL", "ENTITY", "PROJECT", "NAME", "RUN_ID", "RUN_GROUP", "TAGS", "NOTES", "MODE")
ARCHIVE = "pcsd-pod.tar.gz"
VARIABLES = ".pod-variables"  # This file in the archive keeps keys out of command lines and logs.
PROGRESS_LINE = "^update [0-9]+/"  # Only host 0 prints these, but all hosts have worked together by the first one.

# The workers' scripts have one command a line, because `set -e` overlooks a failure to the left of `&&`.
# A run inherits this lock and holds it until it ends, so the lock shows whether a run is alive.
_ENTER = """set -e
mkdir -p pcsd-pod
cd pcsd-pod
exec 9>>train.pid
flock -n 9 || { echo "error: $(hostname) is still training. To stop it, run there: kill $(cat train.pid)" >&2; exit 2; }
"""
_SHOW_LOG = """cd pcsd-pod
if flock -n train.pid true; then echo "Training on $(hostname) ended with status $(cat train.status)"; fi
tail -n 30 train.log"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    parser.add_argument("--tpu", required=True, metavar="NAME", help="a slice that exists")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project", help="(default: gcloud's)")
    parser.add_argument("--workdir", required=True, help="gs://BUCKET/RUN, or a disk that all workers have mounted")
    route = parser.add_mutually_exclusive_group()
    for flag, way in (("--internal-ip", "to internal addresses"), ("--tunnel-through-iap", "through IAP")):
        route.add_argument(flag, dest="route", action="append_const", const=flag, default=[], help=f"connect {way}")
    parser.add_argument(
        "--install", action="append", default=[], metavar="PACKAGE", help="a further package; repeatable"
    )
    parser.add_argument(
        "--copy", action="append", default=[], metavar="PATH", help="a further file or folder; repeatable"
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
    named = [*_named_paths(config, flags), *((user_path(name).resolve(), "--copy") for name in flags.copy)]
    config_name = flags.config  # This stays as it is for a bundled config.
    if (file := user_path(flags.config).resolve()).is_file():
        named.append((file, "--config"))
        config_name = os.path.relpath(file, CHECKOUT)
    files = sorted({*_tracked_files(), *(file for path, origin in named for file in _files_in(path, origin))})
    train_flags = [f"--config={config_name}", *flags.overrides, f"--workdir={flags.workdir}"]
    uses_wandb = "wandb" in config.log.loggers
    variables = _wandb_variables() if uses_wandb else {}

    print(f"# Copies {len(files)} files, {sum(file.lstat().st_size for file in files) / 1e6:,.0f} MB, from {CHECKOUT}")
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder) / ARCHIVE
        if not flags.dry_run:
            _pack(files, variables, archive)
        install = _install_script(config, ["wandb"] * uses_wandb + flags.install)
        start = _start_script(train_flags, source_commit() or "")
        for command in (_gcloud(flags, "scp", str(archive), f"{flags.tpu}:"), _ssh(flags, install), _ssh(flags, start)):
            print(shlex.join(command), flush=True)
            if not flags.dry_run:
                _call(command)
    # This follows all workers, because the TPU decides which of them is host 0.
    print("# To follow the run:", shlex.join(_ssh(flags, "tail -F pcsd-pod/train.log")), flush=True)
    if not flags.dry_run:
        _wait_until_begun(flags)


def _gcloud(flags: argparse.Namespace, verb: str, *arguments: str) -> list[str]:
    """Builds a gcloud command that acts on all workers of the slice."""
    # For TPU VMs, IAP is in gcloud's alpha commands.
    program = ["gcloud", "alpha"] if "--tunnel-through-iap" in flags.route else ["gcloud"]
    options = [f"--zone={flags.zone}", *([f"--project={flags.project}"] if flags.project else []), *flags.route]
    return [*program, "compute", "tpus", "tpu-vm", verb, *arguments, *options, "--worker=all"]


def _ssh(flags: argparse.Namespace, script: str) -> list[str]:
    return _gcloud(flags, "ssh", flags.tpu, f"--command={script}")


def _wait_until_begun(flags: argparse.Namespace) -> None:
    print("# Waiting for the first line of progress. Ctrl-C ends the wait and leaves the run going.", flush=True)
    deadline = time.monotonic() + 60 * flags.wait
    while time.monotonic() < deadline:
        logs = _call(_ssh(flags, _SHOW_LOG), capture=True)
        statuses = set(re.findall(r"ended with status (\w*)$", logs, re.MULTILINE))
        if statuses - {"0"}:
            print(logs, file=sys.stderr)
            raise UserError("Training stopped on a worker, as its log above shows. Fix that, then run this again.")
        if statuses or re.search(PROGRESS_LINE, logs, re.MULTILINE):
            print("# Training has begun.")
            return
        time.sleep(CHECK_SECONDS)
    raise UserError(f"Training is running, but has not begun within --wait={flags.wait}. Follow it as shown above.")


def _wandb_variables() -> dict[str, str]:
    if "WANDB_API_KEY" not in os.environ and os.environ.get("WANDB_MODE") not in ("offline", "disabled"):
        print("warning: WANDB_API_KEY is not set, so the workers must be logged in to W&B already.", file=sys.stderr)
    return {name: os.environ[name] for setting in WANDB_SETTINGS if (name := f"WANDB_{setting}") in os.environ}


def _tracked_files() -> list[Path]:
    if not (CHECKOUT / ".git").exists():
        raise UserError(f"{CHECKOUT} is not a git checkout. Clone pcsd-jax, and install that with `pip install -e`.")
    names = _call(["git", "-C", str(CHECKOUT), "ls-files", "-z"], capture=True).split("\0")
    return [CHECKOUT / name for name in names if name and (CHECKOUT / name).exists()]


def _named_paths(config: ConfigDict, flags: argparse.Namespace) -> Iterator[tuple[Path, str]]:
    """Yields where a worker will look for the code, prompts and data on this machine that the config names."""
    for field, value in flatten(config).items():
        texts = [str(x) for x in value] if isinstance(value, tuple | list) else [str(value)]
        names = [x.rpartition(":")[0] for text in texts for x in split_paths(text) if re.fullmatch(r".+\.py:\w+", x)]
        if field.endswith(PATH_FIELDS):
            names += [name for text in texts for name in {text, *text.split(",")} if name]
        for name in names:
            for path in _matches(name, CHECKOUT) or _matches(name, Path.cwd()):
                if path.is_absolute() and not path.is_relative_to(CHECKOUT) and flags.workdir.startswith("/"):
                    continue  # It may be on the disk that the workers share.
                # A config's own absolute paths follow from its __file__, and so move with it. A flag's do not.
                if path.is_absolute() and any(name in flag for flag in flags.overrides):
                    raise _out_of_reach(path, field)
                yield (CHECKOUT / path).resolve(), field


def _matches(name: str, folder: Path) -> list[Path]:
    """Returns the paths that a name or a pattern stands for when it is read from `folder`."""
    path = user_path(name)
    matches = glob.glob(str(path), root_dir=folder, recursive=True)
    return [path] if os.path.exists(folder / path) else [Path(x) for x in matches]


def _files_in(path: Path, origin: str) -> list[Path]:
    """Lists a file, or a folder's files without the hidden ones."""
    if not (path.is_relative_to(CHECKOUT) and path.exists()):
        raise _out_of_reach(path, origin)
    names = glob.glob("**", root_dir=path, recursive=True) if path.is_dir() else [""]
    return [path / name for name in names if (path / name).is_file()]


def _out_of_reach(path: Path, origin: str) -> UserError:
    advice = f"Put it in {CHECKOUT}, and give its path from that folder."
    return UserError(f"{path.name}, in {origin}, would not reach the workers. {advice}")


def _pack(files: list[Path], variables: dict[str, str], archive: Path) -> None:
    exports = archive.with_name(VARIABLES)
    for private in (archive, exports):
        private.touch(0o600)
    exports.write_text("".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()), "utf-8")
    with tarfile.open(archive, "w:gz") as tar:
        for file in files:
            tar.add(file, file.relative_to(CHECKOUT), recursive=False)
        tar.add(exports, exports.name)


def _call(command: list[str], capture: bool = False) -> str:
    stdout = subprocess.PIPE if capture else None
    try:
        return subprocess.run(command, check=True, stdout=stdout, text=True, errors="surrogateescape").stdout
    except FileNotFoundError as error:
        raise UserError(f"{command[0]} was not found. Install it, then run this again.") from error
    except subprocess.CalledProcessError as error:
        advice = "To copy to several workers it needs `ssh-add ~/.ssh/google_compute_engine`. " * ("scp" in command)
        raise UserError(f"{command[0]} failed, as it says above. {advice}Fix that, then run this again.") from error


def _install_script(config: ConfigDict, packages: list[str]) -> str:
    """Unpacks the checkout, and installs it with `packages`.

    The stock images' Python is too old, so uv fetches another. TextWorld's dependencies need a compiler. A new VM
    upgrades itself for some minutes, and holds apt's lock meanwhile.
    """
    script = f"""{_ENTER}rm -rf copy
mkdir copy
tar -xzf ../{ARCHIVE} -C copy
chmod 600 ../{ARCHIVE}
if [ ! -x venv/bin/python ]; then
  sudo apt-get update -q || true
  sudo DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=900 install -qy build-essential python3-venv
  python3 -m venv uv
  uv/bin/pip install -q uv
  uv/bin/uv venv --python 3.12 venv
fi
. venv/bin/activate
export CMAKE_TOOLCHAIN_FILE="$PWD/copy/envs/alfworld/planner.cmake"
uv/bin/uv pip install -q -e './copy[tpu]' {shlex.join(["pip", *packages])}"""
    if any("webshop" in str(x).lower() for name, x in flatten(config).items() if name.endswith("env.name")):
        from pcsd_jax.envs.webshop.data import SPACY_MODEL

        # Each worker prepares WebShop's data with this model. spaCy installs it with pip.
        script += f"\nuv/bin/uv pip show -q {SPACY_MODEL} || venv/bin/python -m spacy download {SPACY_MODEL}"
    return script


def _start_script(train_flags: list[str], commit: str) -> str:
    """Starts training in a session of its own, which outlives the connection and records the exit status."""
    supervise = f"""cd copy
../venv/bin/python launch/train.py {shlex.join(train_flags)} &
echo $! >../train.pid
wait $!
echo $? >../train.status"""
    return f"""{_ENTER}rm -f train.status
if [ -e train.log ]; then cat train.log >>earlier.log; fi
: >train.log
. copy/{VARIABLES}
export PCSD_COMMIT={shlex.quote(commit)} PCSD_COORDINATOR=auto
setsid bash -c {shlex.quote(supervise)} >>train.log 2>&1 </dev/null &"""
