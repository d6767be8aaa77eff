"""launch/tpu_pod.py against a fake gcloud, whose two workers are local folders."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile

import pytest
from filelock import FileLock

from pcsd_jax.commands import launch, tpu_pod
from pcsd_jax.runs import progress

pytestmark = pytest.mark.skipif(not shutil.which("flock"), reason="the fake workers need Linux's flock")

GCLOUD = """#!/bin/bash
unset WANDB_API_KEY  # ssh passes no variables on
track=; if [ "$1" = alpha ]; then track="alpha "; shift; fi
echo "$track$4 ${*:7}" >>"$POD/calls"
for worker in "$POD"/worker-*; do
  if [ "$4" = scp ]; then cp "$5" "$worker"; else (cd "$worker" && bash -c "${6#--command=}"); fi &
  jobs="$jobs $!"
done
for job in $jobs; do wait $job || status=1; done
exit ${status:-0}
"""
# A worker's train.py runs the file `behaviour`. Then it lasts until the test deletes it, or for a minute.
TRAIN = """
import json, os, sys, time
print(json.dumps([os.environ["PCSD_COORDINATOR"], os.getpid(), *sys.argv[1:]]), flush=True)
exec(open("../behaviour").read())
end = time.time() + 60
while os.path.exists(__file__) and time.time() < end:
    time.sleep(0.02)
"""
PYTHON = f"""#!/bin/sh
if [ "$1" = -m ]; then echo "python $*" >>installed; else exec {os.path.realpath(sys.executable)} "$@"; fi
"""
UV = """#!/bin/sh
echo "uv $*" >>installed
test "$2" != show
"""
PROGRESS = "print('update 0/150', flush=True)"
AWKWARD = "--config.env.template=it's a $(touch touched); `file` {0} ü"


def write(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    file.chmod(0o755)


@pytest.fixture
def workers(tmp_path, monkeypatch):
    """They already have their Python. As on a pod, only one prints progress, and it is not the first."""
    checkout, workers = tmp_path / "checkout", [tmp_path / f"pod/worker-{index}/pcsd-pod" for index in range(2)]
    write(tmp_path / "bin/gcloud", GCLOUD)
    write(tmp_path / "bin/sudo", "#!/bin/sh\nexit 1")
    for worker, behaviour in zip(workers, ("", PROGRESS), strict=True):
        write(worker / "uv/bin/uv", UV)
        write(worker / "venv/bin/activate")
        write(worker / "venv/bin/python", PYTHON)
        write(worker / "behaviour", behaviour)
    write(checkout / "launch/train.py", TRAIN)
    write(checkout / ".gitignore", "private.py")
    for name in ("mine.py", "private.py"):
        write(checkout / "configs" / name, "from pcsd_jax.configs.alfworld import get_config")
    (checkout / "link").symlink_to("configs")
    subprocess.run(["git", "init", "-q"], cwd=checkout, check=True)
    subprocess.run(["git", "add", "launch", "link"], cwd=checkout, check=True)
    monkeypatch.setattr(tpu_pod, "CHECKOUT", checkout)
    monkeypatch.setattr(tpu_pod, "CHECK_SECONDS", 0.2)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("POD", str(tmp_path / "pod"))
    monkeypatch.chdir(checkout / "configs")  # Commands may start from any folder.
    yield workers
    end_run(workers)


def end_run(workers):
    for worker in workers:
        (worker / "copy/launch/train.py").unlink(missing_ok=True)
        with FileLock(worker / "train.pid", timeout=30):
            pass


def start(*flags):
    launch("tpu_pod", ["--tpu=mine", "--zone=z", "--workdir=gs://b/a run", "--config=mine.py", AWKWARD, *flags])


def refusal(capfd, *flags):
    with pytest.raises(SystemExit, match="2"):
        start(*flags)
    return capfd.readouterr().err


def calls(workers):
    file = workers[0].parents[1] / "calls"
    return file.read_text().splitlines() if file.exists() else []


def started_with(worker):
    return json.loads((worker / "train.log").read_text().splitlines()[0])


def test_every_worker_gets_the_checkout_and_the_flags_as_given(workers):
    write(workers[1] / "copy/deleted.py")
    start("--project=p", "--internal-ip")
    assert set(calls(workers)) == {f"{verb} --zone=z --project=p --internal-ip --worker=all" for verb in ("scp", "ssh")}
    coordinator, _, *flags = started_with(workers[1])
    assert (coordinator, flags) == ("auto", ["--config=configs/mine.py", AWKWARD, "--workdir=gs://b/a run"])
    for worker in workers:
        assert (worker / "copy/link").is_symlink() and (worker / "copy/link/mine.py").exists()
        assert not any((worker / "copy" / name).exists() for name in ("configs/private.py", "deleted.py", "touched"))
        assert "spacy" not in (worker / "installed").read_text()


def test_workers_install_what_the_config_needs_through_iap(workers):
    start("--config=webshop", "--config.log.loggers=('wandb',)", "--install=my-env>=2", "--tunnel-through-iap")
    assert set(calls(workers)) == {
        f"alpha {verb} --zone=z --tunnel-through-iap --worker=all" for verb in ("scp", "ssh")
    }
    for worker in workers:
        installed = (worker / "installed").read_text()
        assert " wandb my-env>=2\n" in installed and "python -m spacy download en_core_web_sm\n" in installed


def test_wandbs_key_reaches_the_workers_privately_and_only_if_it_is_needed(workers, capfd, monkeypatch):
    key, wandb = "made-up 'key' $HOME", "--config.log.loggers=('wandb',)"
    monkeypatch.delenv("WANDB_MODE", raising=False)
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    start(wandb, "--dry-run")
    assert "WANDB_API_KEY is not set" in capfd.readouterr().err
    monkeypatch.setenv("WANDB_API_KEY", key)
    write(workers[1] / "behaviour", f"open('../key', 'w').write(os.environ.get('WANDB_API_KEY', '')); {PROGRESS}")
    for flags, expected in (([], ""), ([wandb], key)):
        end_run(workers)
        start(*flags)
        assert (workers[1] / "key").read_text() == expected
    assert "made-up" not in "".join(capfd.readouterr())
    assert (workers[1] / "copy" / tpu_pod.VARIABLES).stat().st_mode & 0o077 == 0


def test_only_tracked_and_named_files_leave_the_machine(workers, monkeypatch):
    monkeypatch.chdir(tpu_pod.CHECKOUT)
    named = ["configs/private.py", "data/a.csv", "data/b.csv", "data/part-1.jsonl", "skills/general.md", "helper.py"]
    for name in [*named, "service-account.json", "skills/.env", "data/other.csv"]:
        write(tpu_pod.CHECKOUT / name)
    fields = "reward=configs/private.py:f", "valid_data=data/a.csv,data/b.csv", "train_data=data/part-*.jsonl"
    start("--config=dataset", "--copy=helper.py", *(f"--config.env.{x}" for x in (*fields, "skills_dir=skills")))
    with tarfile.open(workers[0].parent / tpu_pod.ARCHIVE) as archive:
        assert set(archive.getnames()) == {*named, "launch/train.py", "link", tpu_pod.VARIABLES}


def test_code_prompts_and_data_must_be_where_the_workers_will_look(workers, capfd, monkeypatch, tmp_path):
    write(tmp_path / "outside.py")
    monkeypatch.chdir(tpu_pod.CHECKOUT)
    for flag in (
        f"--config.method={tmp_path}/outside.py:method",
        f"--config.env.name={tpu_pod.CHECKOUT}/configs/mine.py:Game",
        "--config.log.loggers=('../outside.py:Logger',)",
        "--config.env.template=../outside.py",
        "--config.env.train_data=../outside.py",
        "--config.env.reward=configs/mine.py:correct,../outside.py:short",
        "--copy=../outside.py",
        "--copy=missing.py",
    ):
        assert "would not reach the workers" in refusal(capfd, "--config=dataset", flag)
    assert not calls(workers)


def test_a_failed_copy_names_the_ssh_agent(workers, capfd, tmp_path):
    write(tmp_path / "bin/gcloud", "#!/bin/sh\nexit 1")
    assert "ssh-add" in refusal(capfd)


def test_the_line_that_is_waited_for_is_the_one_that_training_prints():
    assert re.search(tpu_pod.PROGRESS_LINE, progress.line([{"update": 0, "time/total": 1.0}], 150))


@pytest.mark.parametrize(
    ("behaviour", "words"),
    [
        ("time.sleep(1.5); sys.exit('error: no such model')", "error: no such model"),  # later than the first look
        ("os.kill(os.getpid(), 9)", "ended with status 137"),
    ],
)
def test_a_workers_error_is_shown_and_an_earlier_runs_progress_does_not_count(workers, capfd, behaviour, words):
    write(workers[1] / "train.log", "update 7/150\n")
    write(workers[1] / "behaviour")
    write(workers[0] / "behaviour", behaviour)
    assert words in refusal(capfd)
    assert (workers[1] / "earlier.log").read_text() == "update 7/150\n"


def test_a_run_that_had_finished_already_is_no_error(workers, capfd):
    for worker in workers:
        write(worker / "behaviour", "sys.exit(0)")
    start()
    assert "has begun" in capfd.readouterr().out


def test_the_wait_ends_if_training_never_begins(workers, capfd, monkeypatch):
    write(workers[1] / "behaviour")
    monkeypatch.setattr(tpu_pod, "positive", float)
    assert "has not begun within" in refusal(capfd, "--wait=0.001")


def test_a_live_run_keeps_its_files_and_an_ended_one_is_started_again(workers, capfd):
    start()
    write(workers[1] / "copy/in_use.py")
    first_process = started_with(workers[1])[1]
    assert f"kill {first_process}\n" in refusal(capfd)
    assert (workers[1] / "copy/in_use.py").exists()
    end_run(workers)
    start()
    assert started_with(workers[1])[1] != first_process


def test_a_dry_run_only_prints(workers, capfd):
    start("--dry-run", "--config=alfworld")
    printed = capfd.readouterr().out
    assert printed.count("gcloud compute tpus tpu-vm") == 4 and "train.py --config=alfworld " in printed
    assert not calls(workers)


def test_nothing_follows_a_failed_step(workers, capfd):
    (workers[0] / "venv/bin/python").unlink()  # The worker then calls the fake sudo, which fails.
    assert "gcloud failed" in refusal(capfd)
    assert len(calls(workers)) == 2 and not (workers[0] / "uv/pyvenv.cfg").exists()


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--workdir=runs/a", "must share the workdir"),
        ("--tpu=me@host:", "not a TPU's name"),
        ("--config.rollout.task=2", "Did you mean rollout.tasks?"),
        ("--config.method=mine.py:method", "give its path from that folder"),
    ],
)
def test_a_mistake_is_named_before_gcloud_is_called(workers, capfd, flag, words):
    assert words in refusal(capfd, flag)
    assert not calls(workers)
