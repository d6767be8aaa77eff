"""What runs in an actor: a server that holds games, and a supervisor that ends every process that they start.

The trainer sends (key, verb, arguments, alone), where the verb names a method of GameServer. The actor answers with
("began", key, None) when it starts the work, and then with ("result", key, value) or ("error", key, error).
"""

import concurrent.futures
import contextlib
import ctypes
import dataclasses
import inspect
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Iterator, Mapping
from io import BufferedReader
from multiprocessing.connection import Connection
from typing import Any

import psutil

from pcsd_jax.envs.event_loop import await_in_background
from pcsd_jax.envs.protocol import (
    Game,
    Move,
    Observation,
    Reply,
    Task,
    load_environment,
    plain_observation,
    plain_scores,
)
from pcsd_jax.errors import UserError
from pcsd_jax.files import printable
from pcsd_jax.user_code import receive_objects

Key = tuple[int, int]  # A game's number, and the request's place among that game's requests.
Factories = Mapping[str, tuple[str, Mapping[str, Any]]]  # The import path and the options of each part's environment.

_GRACE_SECONDS = 1.0  # An actor has this long to close its games before it is killed.
_PR_SET_CHILD_SUBREAPER = 36


def as_listed(task: Task) -> Task:
    """Returns a mixture's task as its own environment listed it, without the part's name."""
    return dataclasses.replace(task, id=task.id.removeprefix(f"{task.source}/"), source="") if task.source else task


def make_move(game: Game, task: Task, move: Move) -> Observation:
    """Takes a step, and calls the game's optional methods before and after it."""
    if hasattr(game, "take_move"):
        return plain_observation(game.take_move(move), task)
    if hasattr(game, "read_reply"):
        game.read_reply(move.reply, list(move.reply_ids))
    seen = plain_observation(game.step(move.action), task)
    if move.is_last and not seen.done and hasattr(game, "truncate") and (final := game.truncate()) is not None:
        final = plain_observation(final, task)
        metrics = {**seen.metrics, **final.metrics}
        return dataclasses.replace(final, accepted=seen.accepted, reward=seen.reward + final.reward, metrics=metrics)
    return seen


class GameServer:
    """Answers each game's requests in order.

    With one thread, games run on the main thread, which alone can use signals. Groups are always scored there.
    An agent's game only waits for the agent, so it has a thread whatever the limit.
    """

    def __init__(self, replies: Connection, threads: int) -> None:
        self._replies, self._threads = replies, threads
        self._environments: dict[str, Any] = {}
        self._games: dict[int, tuple[Game, Task]] = {}
        # Each game keeps to one thread, as database connections and browsers require.
        self._workers: dict[int, concurrent.futures.ThreadPoolExecutor] = {}
        self._agents: set[int] = set()  # the numbers of their games
        self._in_background: set[concurrent.futures.Future] = set()
        self._may_run, self._may_send = threading.Semaphore(threads), threading.Lock()

    def load(self, factories: Factories, objects: bytes, pause: float) -> tuple[set[str], set[str], set[str]]:
        """Names the environments whose games cannot be replayed, those that score groups, and those of agents."""
        time.sleep(pause)
        receive_objects(objects)
        self._environments = loaded = {name: load_environment(*factory) for name, factory in factories.items()}
        return (
            {name for name, x in loaded.items() if not getattr(x, "replayable", True)},
            {name for name, x in loaded.items() if hasattr(x, "score_group")},
            {name for name, x in loaded.items() if getattr(x, "makes_calls", False)},
        )

    def start(self, number: int, task: Task) -> Observation:
        game = self._environments[task.source].open(as_listed(task))
        self._games[number] = game, task
        return plain_observation(game.reset(), task)

    def act(self, number: int, move: Move) -> Observation:
        return make_move(*self._games[number], move)

    def finish(self, number: int) -> None:
        if opened := self._games.pop(number, None):
            opened[0].close()

    def score_group(self, number: int, task: Task, replies: list[Reply]) -> Any:
        async def checked_later(seen: Awaitable) -> list[Observation]:
            return plain_scores(await seen, task, replies)

        seen = self._environments[task.source].score_group(as_listed(task), replies)
        return checked_later(seen) if inspect.isawaitable(seen) else plain_scores(seen, task, replies)

    def serve(self, requests: BufferedReader) -> None:
        """Answers requests until the trainer hangs up, and then closes the games."""
        while requests.peek(1):
            key, verb, arguments, alone = pickle.load(requests)
            if alone:
                concurrent.futures.wait(self._in_background.copy())
            self._dispatch(key, verb, arguments)
            if alone:
                concurrent.futures.wait(self._in_background.copy())
        for number in {*self._games.copy(), *self._workers}:
            self._dispatch((number, -1), "finish", (number,))

    def _dispatch(self, key: Key, verb: str, arguments: tuple) -> None:
        if verb == "start" and getattr(self._environments.get(arguments[1].source), "makes_calls", False):
            self._agents.add(key[0])
        is_agent = key[0] in self._agents
        if (self._threads == 1 and not is_agent) or verb in ("load", "score_group"):
            self._answer(key, verb, arguments)
            return

        def answer_when_free() -> None:
            with contextlib.nullcontext() if is_agent else self._may_run:
                self._answer(key, verb, arguments)

        if key[0] not in self._workers:
            self._workers[key[0]] = concurrent.futures.ThreadPoolExecutor(1)
        self._track(self._workers[key[0]].submit(answer_when_free))
        if verb == "finish":
            self._workers.pop(key[0]).shutdown(wait=False)
            self._agents.discard(key[0])

    def _answer(self, key: Key, verb: str, arguments: tuple) -> None:
        async def answer_later(result: Awaitable) -> None:
            with self._reporting_errors(key):
                self._send("result", key, await result)

        self._send("began", key, None)
        with self._reporting_errors(key):
            result = getattr(self, verb)(*arguments)
            if inspect.isawaitable(result):
                self._track(await_in_background(answer_later(result)))
            else:
                self._send("result", key, result)

    @contextlib.contextmanager
    def _reporting_errors(self, key: Key) -> Iterator[None]:
        """Sends a UserError as it is, and any other exception as a line of text and its traceback."""
        try:
            yield
        except UserError as error:
            self._send("error", key, error)
        except BaseException as error:  # A game's `sys.exit` must not pass unnoticed in a thread.
            lines = [f"{type(error).__name__}: {error}", *traceback.format_exc().splitlines()]
            self._send("error", key, "\n".join(map(printable, lines)))

    def _send(self, kind: str, key: Key, value: Any) -> None:
        with self._may_send, contextlib.suppress(BrokenPipeError):
            self._replies.send_bytes(pickle.dumps((kind, key, value)))

    def _track(self, future: concurrent.futures.Future) -> None:
        self._in_background.add(future)
        future.add_done_callback(self._in_background.discard)


def supervise(actor: int, lifeline: int) -> int:
    """Waits until the actor or the trainer ends, kills what is left, and returns the actor's exit status.

    This takes a process of its own, because a stuck game can hold the actor's interpreter lock.
    """

    def kill_when_the_trainer_ends() -> None:
        os.read(lifeline, 1)
        time.sleep(_GRACE_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.kill(actor, signal.SIGKILL)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # A scheduler may signal every process of a job.
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=kill_when_the_trainer_ends, daemon=True).start()
    while (ended := os.wait())[0] != actor:
        pass
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        os.wait()
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status  # A shell reports a signal in the same way.


def main(requests: int, replies: int, lifeline: int, threads: int) -> None:
    for pipe in (requests, replies, lifeline):
        os.set_inheritable(pipe, False)
    if sys.platform == "linux":  # The supervisor adopts every orphan, even one in a session of its own.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if actor := os.fork():
        os._exit(supervise(actor, lifeline))
    GameServer(Connection(replies, readable=False), threads).serve(os.fdopen(requests, "rb"))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
