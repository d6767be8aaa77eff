"""Copies this checkout to every worker of a TPU VM slice, installs it, and starts training there.

    python launch/tpu_pod.py --tpu=NAME --zone=ZONE --workdir=gs://BUCKET/RUN -- --config=configs/alfworld.py

What follows `--` goes to launch/train.py. This script needs git and gcloud, and nothing of pcsd-jax installed.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
# The stock images' Python is too old, so uv fetches one. TextWorld's dependencies need a compiler.
INSTALL = """set -e
mkdir -p pcsd-jax && tar -xzf pcsd-jax.tar.gz -C pcsd-jax && cd pcsd-jax
if [ ! -d .venv ]; then
  sudo apt-get update -q && sudo apt-get install -qy build-essential python3-venv
  python3 -m venv .uv && .uv/bin/pip install -q uv && .uv/bin/uv venv --python 3.12 .venv
fi
.uv/bin/uv pip install -q --python .venv/bin/python -e '.[tpu]'"""
START = "cd pcsd-jax && (PCSD_COORDINATOR=auto nohup .venv/bin/python launch/train.py {} >>train.log 2>&1 </dev/null &)"


def pack(archive: Path) -> None:
    """The files that git does not ignore, as they are now."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listing, cwd=CHECKOUT, check=True, stdout=subprocess.PIPE, text=True).stdout.split("\0")
    with tarfile.open(archive, "w:gz") as tar:
        for name in names:
            if name and (CHECKOUT / name).exists():
                tar.add(CHECKOUT / name, name, recursive=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tpu", required=True, metavar="NAME", help="a slice that exists")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project", help="(default: gcloud's)")
    parser.add_argument("--workdir", required=True, help="gs://BUCKET/RUN, or a disk that all workers have mounted")
    parser.add_argument("--dry-run", action="store_true", help="print the gcloud commands and run none")
    parser.add_argument("train", nargs="+", metavar="TRAIN_FLAG")
    flags = parser.parse_args()
    if not re.fullmatch(r"\w[\w-]*", flags.tpu):
        parser.error(f"{flags.tpu!r} is not a TPU's name. `gcloud compute tpus tpu-vm list` shows them.")
    if not flags.workdir.startswith(("gs://", "/")):
        parser.error("all workers must share the workdir. Give gs://BUCKET/RUN, or a shared disk's absolute path.")

    def gcloud(verb: str, *arguments: str) -> list[str]:
        place = [f"--zone={flags.zone}", *([f"--project={flags.project}"] if flags.project else [])]
        return ["gcloud", "compute", "tpus", "tpu-vm", verb, *arguments, *place, "--worker=all"]

    start = START.format(shlex.join([*flags.train, f"--workdir={flags.workdir}"]))
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder) / "pcsd-jax.tar.gz"
        try:
            pack(archive)
            for command in (
                gcloud("scp", str(archive), f"{flags.tpu}:"),
                gcloud("ssh", flags.tpu, f"--command={INSTALL}"),
                gcloud("ssh", flags.tpu, f"--command={start}"),
            ):
                print(shlex.join(command), flush=True)
                if not flags.dry_run:
                    subprocess.run(command, check=True)
        except FileNotFoundError as error:
            sys.exit(f"error: {error.filename} was not found. Install it, then run this again.")
        except subprocess.CalledProcessError as error:
            sys.exit(f"error: {error.cmd[0]} failed, as it says above. Mend that, then run this again.")
    print("# To follow the run:", shlex.join(gcloud("ssh", flags.tpu, "--command=tail -F pcsd-jax/train.log")))


if __name__ == "__main__":
    main()
