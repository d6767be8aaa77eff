"""launch/tpu_pod.py against a fake gcloud, whose one worker is a local folder."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from filelock import FileLock

from pcsd_jax.commands import launch, tpu_pod

pytestmark = pytest.mark.skipif(not shutil.which("flock"), reason="the fake worker needs Linux's flock")

GCLOUD = """
echo "$4 ${*: -3}" >>"$WORKER/calls"
if [ "$4" = scp ]; then cp "$5" "$WORKER"; else cd "$WORKER" && bash -c "${6#--command=}"; fi
"""
# It lasts until the test deletes it, or for a minute.
TRAIN = """
import json, os, sys, time
print(json.dumps([os.environ["PCSD_COORDINATOR"], os.getpid(), *sys.argv[1:]]), flush=True)
end = time.time() + 60
while os.path.exists(__file__) and time.time() < end:
    time.sleep(0.02)
"""
AWKWARD = "--config.env.template=it's a $(touch touched); `file` {0} ü"


def write(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    file.chmod(0o755)


@pytest.fixture
def worker(tmp_path, monkeypatch):
    """It already has its Python, so nothing is installed. Commands start from a folder inside the checkout."""
    checkout, there = tmp_path / "checkout", tmp_path / "worker/pcsd-pod"
    write(tmp_path / "bin/gcloud", f"#!/bin/bash{GCLOUD}")
    write(tmp_path / "bin/sudo", "#!/bin/sh\nexit 1")
    write(there / "uv/bin/uv", "#!/bin/sh")
    write(there / "venv/bin/activate")
    (there / "venv/bin/python").symlink_to(os.path.realpath(sys.executable))
    write(checkout / "launch/train.py", TRAIN)
    write(checkout / ".gitignore", "private.py")
    for name in ("mine.py", "private.py"):
        write(checkout / "configs" / name, "from pcsd_jax.configs.alfworld import get_config")
    (checkout / "link").symlink_to("configs")
    subprocess.run(["git", "init", "-q"], cwd=checkout, check=True)
    monkeypatch.setattr(tpu_pod, "CHECKOUT", checkout)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("WORKER", str(there.parent))
    monkeypatch.chdir(checkout / "configs")
    yield there
    end_run(there)


def end_run(worker):
    (worker / "copy/launch/train.py").unlink(missing_ok=True)
    with FileLock(worker / "train.pid", timeout=30):
        pass


def start(*flags):
    launch("tpu_pod", ["--tpu=mine", "--zone=z", "--workdir=gs://b/a run", "--config=mine.py", AWKWARD, *flags])


def refusal(capfd, *flags):
    with pytest.raises(SystemExit, match="2"):
        start(*flags)
    return capfd.readouterr().err


def calls(worker):
    return (worker.parent / "calls").read_text().splitlines()


def started_with(worker):
    for _ in range(600):  # it was started in the background
        if (worker / "train.log").exists() and (worker / "train.log").read_text().endswith("\n"):
            break
        time.sleep(0.05)
    return json.loads((worker / "train.log").read_text())


def test_every_worker_gets_the_checkout_and_the_flags_as_given(worker):
    write(worker / "copy/deleted.py")
    start("--project=p")
    assert calls(worker) == [f"{verb} --zone=z --project=p --worker=all" for verb in ("scp", "ssh", "ssh")]
    coordinator, _, *flags = started_with(worker)
    assert (coordinator, flags) == ("auto", ["--config=configs/mine.py", AWKWARD, "--workdir=gs://b/a run"])
    assert (worker / "copy/link").is_symlink() and (worker / "copy/link/mine.py").exists()
    assert not any((worker / "copy" / name).exists() for name in ("configs/private.py", "deleted.py", "touched"))


def test_a_live_run_keeps_its_files_and_an_ended_one_is_started_again(worker, capfd):
    start()
    write(worker / "copy/in_use.py")
    assert f"kill {started_with(worker)[1]}\n" in refusal(capfd)
    assert (worker / "copy/in_use.py").exists()
    end_run(worker)
    start()


def test_a_dry_run_only_prints(worker, capfd):
    start("--dry-run", "--config=alfworld")
    printed = capfd.readouterr().out
    assert printed.count("gcloud compute tpus tpu-vm") == 4 and "train.py --config=alfworld " in printed
    assert not (worker.parent / "calls").exists()


def test_nothing_follows_a_failed_step(worker, capfd):
    (worker / "venv/bin/python").unlink()  # so the worker calls the fake sudo, which fails
    assert "gcloud failed" in refusal(capfd, "--project=p")
    assert len(calls(worker)) == 2 and not (worker / "uv/pyvenv.cfg").exists()


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--workdir=runs/a", "must share the workdir"),
        ("--tpu=me@host:", "not a TPU's name"),
        ("--config.rollout.task=2", "Did you mean rollout.tasks?"),
        ("--config=private.py", "would not reach the workers"),
    ],
)
def test_a_mistake_is_named_before_gcloud_is_called(worker, capfd, flag, words):
    assert words in refusal(capfd, flag)
    assert not (worker.parent / "calls").exists()
