"""One actor's process, and the pipes by which the trainer talks to it. game_server.py is what it runs."""

import contextlib
import ctypes
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from pcsd_jax.rollout.game_server import GameServer

_NO_ACCELERATOR = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
_PR_SET_PDEATHSIG = 1


class ActorCrashed(Exception):
    """The message is as in "crashed with exit status 1"."""


class ActorProcess:
    """A fresh interpreter. Unlike multiprocessing's, it does not run the trainer's main module again."""

    def __init__(self, threads: int) -> None:
        its_requests, requests = os.pipe()
        replies, its_replies = os.pipe()
        os.set_blocking(requests, False)
        self._requests = os.fdopen(requests, "wb", buffering=0)
        self._replies = Connection(replies, writable=False)
        self._unsent = bytearray()
        # Linux can kill a child when the thread that started it ends. That is safe only on the main thread.
        tied = sys.platform == "linux" and threading.current_thread() is threading.main_thread()
        arguments = (its_requests, its_replies, os.getpid() if tied else 0, threads)
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                pass_fds=(its_requests, its_replies),
                env={**os.environ, **_NO_ACCELERATOR, "PYTHONPATH": search_path},
                start_new_session=True,  # Ctrl-C reaches the trainer alone
            )
        finally:
            os.close(its_requests)
            os.close(its_replies)

    def send(self, request: tuple) -> None:
        """Never blocks: what the pipe cannot take now is sent during `with_replies`."""
        self._unsent += pickle.dumps(request)
        self._flush()

    def receive(self) -> tuple[int, Any]:
        """The next reply, once `with_replies` has found one."""
        try:
            return self._replies.recv()
        except (EOFError, OSError):
            self.stop(grace=1.0)
            raise ActorCrashed(f"crashed with exit status {self._process.returncode}") from None

    @staticmethod
    def with_replies(processes: Sequence["ActorProcess"], seconds: float) -> list["ActorProcess"]:
        """Those that have replied or crashed. It waits at most `seconds` for the first."""
        pipes = select.poll()
        for process in processes:
            process._flush()
            pipes.register(process._replies, select.POLLIN)
            if process._unsent:
                pipes.register(process._requests, select.POLLOUT)
        ready = dict(pipes.poll(1000 * seconds))
        return [process for process in processes if process._replies.fileno() in ready]

    def hang_up(self) -> None:
        """Makes a healthy actor close its games and exit."""
        self._requests.close()
        self._replies.close()

    def stop(self, grace: float) -> None:
        self.hang_up()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self._process.kill()
        self._process.wait()

    def _flush(self) -> None:
        if self._unsent:
            try:
                del self._unsent[: self._requests.write(self._unsent) or 0]
            except BrokenPipeError:  # `receive` reports the crash
                self._unsent.clear()


def _main(requests: int, replies: int, parent: int, threads: int) -> None:
    # A scheduler may signal every process of a job. The trainer saves first, and then ends its actors itself.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if parent:  # An actor exits when its pipes close, but one that is stuck must be killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            return
    for pipe in (requests, replies):
        os.set_inheritable(pipe, False)  # If a child held the pipes open, the trainer would not see us exit.
    GameServer(Connection(replies, readable=False), threads).serve(os.fdopen(requests, "rb"))


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
