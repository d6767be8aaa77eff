"""The shell scripts that tpu_pod.py runs on each worker. They work in ~/pcsd-pod.

They have one command a line, because `set -e` overlooks a failure to the left of `&&`.
"""

import shlex
from collections.abc import Sequence

ARCHIVE = "pcsd-pod.tar.gz"
VARIABLES = ".pod-variables"  # A file in the archive, which keeps keys out of command lines and logs.
BEGUN, FAILED = "pcsd: begun", "pcsd: failed"
PROGRESS_LINE = "^update [0-9]+/"  # Only host 0 prints these, but all hosts have worked together by the first one.

# A run inherits this lock and holds it until it ends, so the lock shows whether a run is alive.
_ENTER = """set -e
mkdir -p pcsd-pod
cd pcsd-pod
exec 9>>train.pid
flock -n 9 || { echo "error: $(hostname) is still training. To stop it, run there: kill $(cat train.pid)" >&2; exit 2; }
"""


def install(packages: Sequence[str], spacy_model: str | None) -> str:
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
    if spacy_model:  # spaCy installs it with pip, which is why pip is among the packages.
        script += f"\nuv/bin/uv pip show -q {spacy_model} || venv/bin/python -m spacy download {spacy_model}"
    return script


def start(train_flags: Sequence[str], commit: str) -> str:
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


def check(seconds: int) -> str:
    """Watches the run for at most `seconds`. Prints BEGUN, or FAILED and the end of the log, or nothing yet."""
    return f"""cd pcsd-pod
for _ in $(seq {seconds * 10}); do
  if flock -n train.pid true; then
    status=$(cat train.status 2>/dev/null || echo unknown)
    if [ "$status" = 0 ]; then echo '{BEGUN}'; exit; fi
    echo '{FAILED}'
    {{ tail -n 30 train.log; echo; echo "Training ended with status $status."; }} | sed "s/^/$(hostname): /"
    exit
  fi
  if grep -qE '{PROGRESS_LINE}' train.log; then echo '{BEGUN}'; exit; fi
  sleep 0.1
done"""
