"""An environment whose games echo their actions, and fail when told to."""

import asyncio
import dataclasses
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from pcsd_jax.envs.protocol import Observation
from pcsd_jax.errors import UserError


def numpy_fields():
    import numpy as np

    flags = dict.fromkeys(("accepted", "done", "won"), np.True_)
    numbers = {"score": np.float32(0.5), "metrics": {"n": np.int64(2)}}
    return {"text": np.str_("a"), "admissible": np.array(["b", "c"]), **numbers, **flags}


ODDITIES = {
    "numpy": numpy_fields,
    "surrogates": lambda: {"goal": "\ud83d\ude00", "text": "caf\udce9", "admissible": ["\ud800"]},
    "nan": lambda: {"score": float("nan")},
    "infinity": lambda: {"score": float("inf")},
    "nan reward": lambda: {"reward": float("nan")},
    "nan metric": lambda: {"metrics": {"n": float("nan")}},
    "text metric": lambda: {"metrics": {"n": "many"}},
    "bytes": lambda: {"text": b"page"},
}


def fail(fault):
    if fault == "crash":
        os._exit(9)
    if fault == "hang":
        re.match("(a+)+b", "a" * 99)  # holds the interpreter lock, as a stuck extension would
    if fault == "sleep":
        time.sleep(600)
    if fault == "exit":
        sys.exit(1)
    if fault == "raise":
        raise RuntimeError("boom \x1b[2J")
    if fault == "refuse":
        raise UserError("Fix your data.")


def end_children():
    program, fork = subprocess.Popen(["sleep", "600"]), multiprocessing.get_context("fork").Process(target=signal.pause)
    fork.start()
    program.terminate()
    fork.terminate()
    fork.join(20)
    return program.wait(20), fork.exitcode


class Echo:
    validation_splits, type_labels, tasks = ("valid",), {}, None  # Actors use none of these.

    def __init__(self, folder, fault="", replayable=True):
        fail(fault)
        self.folder, self.replayable = Path(folder), replayable

    def open(self, task):
        return (JudgedGame if task.type == "judged" else EchoGame)(self.folder, task)


class GroupJudge(Echo):
    """Scores a reply by how many of its group's are longer. The task's id says how the judge behaves."""

    def score_group(self, task, replies):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # This raises on any thread but the main one.
        fail(task.id)
        seen = [
            Observation("", repr(reply), (), won=None, score=sum(len(x.text) > len(reply.text) for x in replies))
            for reply in replies
        ]
        if task.id == "unsure":
            seen[0] = dataclasses.replace(seen[0], score=None)
        return self.with_all_groups(seen) if task.id.startswith("async") else seen

    async def with_all_groups(self, seen):
        """Returns only once three groups are being scored at the same time."""
        self.barrier = getattr(self, "barrier", None) or asyncio.Barrier(3)
        await self.barrier.wait()
        return seen


class EchoGame:
    def __init__(self, folder, task):
        self.folder, self.task, self.log = folder, task, [task.id]

    def reset(self):
        return self.observe()

    def step(self, action):
        fault, _, how_often = action.partition(" ")
        if how_often == "always":
            fail(fault)
        if how_often == "once" and not (self.folder / "failed").exists():
            (self.folder / "failed").touch()
            fail(fault)
        if action == "await go":
            (self.folder / f"waiting {self.task.id}").touch()
            while not (self.folder / "go").exists():
                time.sleep(0.01)
        if action == "slow":
            time.sleep(0.25)
        if action == "crash beside others":
            while len(list(self.folder.glob("waiting *"))) < 3:
                time.sleep(0.01)
            (self.folder / "go").touch()
            fail("crash")
        if action == "outage":
            first_try = self.folder / "first try"
            if not first_try.exists():
                first_try.touch()
            if time.time() < first_try.stat().st_mtime + 1:
                fail("raise")
        if action == "end children":
            action = repr(end_children())
        if action == "leave a child":
            action = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, start_new_session=True)
            action = action.decode().strip()
        if action == "go":
            (self.folder / "go").touch()
        if action == "thread":
            action = threading.current_thread().name
        if action == "pid":
            action = str(os.getpid())
        if action == "devices":
            action = repr((os.environ["JAX_PLATFORMS"], os.environ["CUDA_VISIBLE_DEVICES"], "jax" in sys.modules))
        if action in ODDITIES:
            return dataclasses.replace(self.observe(), **ODDITIES[action]())
        self.log.append(action)
        return self.observe()

    def close(self):
        if self.task.type == "cannot close":
            fail("raise")
        if self.task.type == "leaves a mark":
            (self.folder / f"closed {self.task.id}").touch()

    def observe(self):
        return Observation(goal="", text="|".join(self.log), admissible=())


class JudgedGame(EchoGame):
    """Has the optional methods. It ends by itself at the action "stop"."""

    def read_reply(self, text, ids):
        self.reply = text, ids

    def step(self, action):
        self.log.append(action)
        metrics = {"steps": len(self.log) - 1} | ({"first": 7} if len(self.log) == 2 else {})
        return Observation("", repr(self.reply), (), accepted=False, done=action == "stop", metrics=metrics, reward=0.5)

    def truncate(self):
        return Observation("", "judged", (), score=-2.5, metrics={"judge": 3}, reward=2)
