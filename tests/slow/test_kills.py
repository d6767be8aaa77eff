"""Kills one run many times, while its judge fails at random. PCSD_TEST_KILLS sets how many times."""

import contextlib
import os
import random
import signal
import sys
import time

import psutil
import pytest
from chat_models import write_chat_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import ROOT

from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import checkpoint_updates, find_update, read_metrics

pytestmark = pytest.mark.slow
KILLS = int(os.environ.get("PCSD_TEST_KILLS", "8"))
CONFIG = """
import functools
import os
import subprocess
from pathlib import Path

from pcsd_jax.configs import dataset

HERE = Path(__file__).parent


@functools.cache
def start_server():
    (HERE / "servers" / str(subprocess.Popen(["sleep", "600"]).pid)).touch()


def judge(completion_ids):
    start_server()
    if os.urandom(1)[0] < 16:
        (HERE / "judge failed").touch()
        raise ConnectionError("The judge is away.")
    return [float(sum(ids) % 2) for ids in completion_ids]


def get_config():
    config = dataset.get_config()
    config.model.path = str(HERE / "model")
    config.env.update(train_data=str(HERE / "rows.csv"), reward=f"{__file__}:judge", actors=2)
    config.env.update(prompt="Count to {n}.", privileged="It ends with {n}.")
    config.rollout.update(tasks=4, group_size=4, max_prompt_tokens=128, max_response_tokens=8, slots=8)
    config.eval.update(every=1, episodes=8)
    config.checkpoint.update(every=2, keep=1)
    return config
"""


def start(folder, updates):
    flags = [f"--config={folder}/config.py", f"--workdir={folder}/run", f"--config.train.updates={updates}"]
    command, env = [sys.executable, ROOT / "launch/train.py", *flags], os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    with (folder / "output").open("w") as output:
        return psutil.Popen(command, env=env, stdout=output, stderr=output)


def survivors(processes):
    """Gives the processes time to end, and then kills and returns those that have not."""
    left, deadline = [], time.monotonic() + 60
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.05)
            if process.status() != psutil.STATUS_ZOMBIE:
                left.append(process.cmdline())
                process.kill()
    return left


def servers(folder):
    """Yields the judge's children that are still there, and forgets their ids."""
    for file in (folder / "servers").iterdir():
        file.unlink()
        with contextlib.suppress(psutil.NoSuchProcess):
            if (process := psutil.Process(int(file.name))).cmdline() == ["sleep", "600"]:
                yield process


def test_kills_at_random_moments_lose_no_finished_checkpoint_and_leave_no_process(tmp_path):
    (tmp_path / "config.py").write_text(CONFIG)
    (tmp_path / "rows.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(100)))
    for name in ("servers", "model"):
        (tmp_path / name).mkdir()
    write_chat_model(tmp_path / "model")
    run, dice, newest, seconds_to_start = Workdir(tmp_path / "run"), random.Random(0), 0, 0.0

    for kill in range(KILLS):
        began = time.monotonic()
        with start(tmp_path, 100_000) as process:
            try:
                if kill % 4 == 2:  # This kill comes while the run sets up and resumes.
                    time.sleep(dice.uniform(0.3, 1) * seconds_to_start)
                else:
                    while f"update {newest + 1}/" not in (output := (tmp_path / "output").read_text()):
                        assert process.poll() is None, output
                        time.sleep(0.02)
                    seconds_to_start = time.monotonic() - began
                    assert not newest or f"Resuming after update {newest}." in output
                    time.sleep(dice.uniform(0, 3))
                assert process.poll() is None, (tmp_path / "output").read_text()
                process.suspend()
                finished, children = max([newest, *checkpoint_updates(run)]), process.children(recursive=True)
                process.send_signal(signal.SIGTERM if kill % 5 == 4 else signal.SIGKILL)
                process.resume()
                process.wait(120)
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        assert survivors([*children, *servers(tmp_path)]) == []
        newest = max(checkpoint_updates(run), default=0)
        assert newest >= finished

    with start(tmp_path, newest + 20) as process:
        assert process.wait() == 0, (tmp_path / "output").read_text()
    assert survivors(servers(tmp_path)) == [] and (tmp_path / "judge failed").exists()
    rows, updates = read_metrics(run), list(range(newest + 21))
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("val/score")
    assert [row["update"] for row in rows] == [event.step for event in events] == updates
    best = max(rows[1:], key=lambda row: row["val/success"])["update"]
    assert find_update(run, "best") == best
    assert {folder.name for folder in run.glob("checkpoints/*")} == {str(best), str(updates[-1])}
