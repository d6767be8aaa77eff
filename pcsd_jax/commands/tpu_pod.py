"""Copies this checkout to every worker of a TPU VM slice, installs it, and starts training there.

Needs git and gcloud. Paths in the config are read on the workers, relative ones from the checkout's top folder.
"""

import argparse
import re
import shlex
import subprocess
import tarfile
import tempfile
from pathlib import Path

from pcsd_jax.commands.flags import add_config_flags, config_from
from pcsd_jax.errors import UserError
from pcsd_jax.paths import user_path

CHECKOUT = Path(__file__).resolve().parents[2]
ARCHIVE = "pcsd-pod.tar.gz"
# One command a line, since `set -e` overlooks a failure before `&&`. A run inherits the lock, and keeps it to its end.
ENTER = """set -e
mkdir -p pcsd-pod
cd pcsd-pod
exec 9>>train.pid
flock -n 9 || { echo "error: $(hostname) is still training. To stop it, run there: kill $(cat train.pid)" >&2; exit 2; }
"""
# The stock images' Python is too old, so uv fetches one. TextWorld's dependencies are built from source.
# A new VM upgrades itself for some minutes, and holds apt's lock meanwhile.
INSTALL = f"""rm -rf copy
mkdir copy
tar -xzf ../{ARCHIVE} -C copy
if [ ! -x venv/bin/python ]; then
  sudo apt-get update -q || true
  sudo DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=900 install -qy build-essential python3-venv
  python3 -m venv uv
  uv/bin/pip install -q uv
  uv/bin/uv venv --python 3.12 venv
fi
. venv/bin/activate
uv/bin/uv pip install -q -e './copy[tpu]'"""
START = """cd copy
PCSD_COMMIT={} PCSD_COORDINATOR=auto nohup ../venv/bin/python launch/train.py {} >>../train.log 2>&1 </dev/null &
echo $! >../train.pid"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    parser.add_argument("--tpu", required=True, metavar="NAME", help="a slice that exists")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project", help="(default: gcloud's)")
    parser.add_argument("--workdir", required=True, help="gs://BUCKET/RUN, or a disk that all workers have mounted")
    parser.add_argument("--dry-run", action="store_true", help="print the gcloud commands and run none")


def run(flags: argparse.Namespace) -> None:
    from pcsd_jax.runs.workdir import source_commit

    if not re.fullmatch(r"\w[\w-]*", flags.tpu):
        raise UserError(f"{flags.tpu!r} is not a TPU's name. `gcloud compute tpus tpu-vm list` shows them.")
    if not flags.workdir.startswith(("gs://", "/")):
        raise UserError("All workers must share the workdir. Give gs://BUCKET/RUN, or a shared disk's absolute path.")
    config_from(flags)  # on the workers, a mistake would show only in their logs
    files = _checkout_files()
    train = [f"--config={_config_in_copy(flags.config, files)}", *flags.overrides, f"--workdir={flags.workdir}"]
    start = START.format(shlex.quote(source_commit() or ""), shlex.join(train))

    def gcloud(verb: str, *arguments: str) -> list[str]:
        place = [f"--zone={flags.zone}", *([f"--project={flags.project}"] if flags.project else [])]
        return ["gcloud", "compute", "tpus", "tpu-vm", verb, *arguments, *place, "--worker=all"]

    print(f"# Copies {len(files)} files, {sum(file.lstat().st_size for file in files) / 1e6:,.0f} MB, from {CHECKOUT}")
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder) / ARCHIVE
        if not flags.dry_run:
            with tarfile.open(archive, "w:gz") as tar:
                for file in files:
                    tar.add(file, file.relative_to(CHECKOUT), recursive=False)
        for command in (
            gcloud("scp", str(archive), f"{flags.tpu}:"),
            gcloud("ssh", flags.tpu, f"--command={ENTER}{INSTALL}"),
            gcloud("ssh", flags.tpu, f"--command={ENTER}{start}"),
        ):
            print(shlex.join(command), flush=True)
            if not flags.dry_run:
                _call(command)
    # On all workers: the TPU, not the workers' order, decides which is host 0.
    print("# To follow the run:", shlex.join(gcloud("ssh", flags.tpu, "--command=tail -F pcsd-pod/train.log")))


def _checkout_files() -> list[Path]:
    """Those that git does not ignore."""
    if not (CHECKOUT / ".git").exists():
        raise UserError(f"{CHECKOUT} is not a git checkout. Clone pcsd-jax, and install that with `pip install -e`.")
    listing = ["git", "-C", str(CHECKOUT), "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = _call(listing, subprocess.PIPE).split("\0")
    return [CHECKOUT / name for name in names if name and (CHECKOUT / name).exists()]


def _config_in_copy(name: str, files: list[Path]) -> str:
    file = user_path(name).resolve()
    if not file.is_file():  # a bundled one
        return name
    if file not in files:
        raise UserError(f"{name} would not reach the workers. Put it in {CHECKOUT}, where git does not ignore it.")
    return file.relative_to(CHECKOUT).as_posix()


def _call(command: list[str], stdout: int | None = None) -> str:
    try:
        return subprocess.run(command, check=True, stdout=stdout, text=True).stdout
    except FileNotFoundError as error:
        raise UserError(f"{command[0]} was not found. Install it, then run this again.") from error
    except subprocess.CalledProcessError as error:
        raise UserError(f"{command[0]} failed, as it says above. Mend that, then run this again.") from error
