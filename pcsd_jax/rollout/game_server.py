"""What runs in an actor: it holds games, and answers the trainer's requests."""

import contextlib
import dataclasses
import pickle
import threading
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from io import BufferedReader
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from pcsd_jax.envs.protocol import Game, Observation, Task, load_environment, plain_observation
from pcsd_jax.errors import UserError


class Move(NamedTuple):
    """What a game is told of one turn."""

    action: str
    reply: str = ""
    reply_ids: Sequence[int] = ()
    is_last: bool = False  # whether the turn limit allows no other


def make_move(game: Game, task: Task, move: Move) -> Observation:
    """A step, with the game's optional methods around it."""
    if hasattr(game, "read_reply"):
        game.read_reply(move.reply, list(move.reply_ids))
    seen = plain_observation(game.step(move.action), task)
    if move.is_last and not seen.done and hasattr(game, "truncate") and (final := game.truncate()) is not None:
        final = plain_observation(final, task)
        return dataclasses.replace(final, accepted=seen.accepted, metrics={**seen.metrics, **final.metrics})
    return seen


class GameServer:
    """A request is (serial, verb, arguments), and its reply is (serial, result). The verbs are the methods below.

    The result of a UserError is that error, and of any other exception its text. One game's requests are answered in
    order. With one thread all are, and on the main thread, which alone can use signals.
    """

    def __init__(self, replies: Connection, threads: int) -> None:
        self._replies, self._threads = replies, threads
        self._games: dict[int, tuple[Game, Task]] = {}
        # Each game keeps to one thread, as database connections and browsers require.
        self._workers: dict[int, ThreadPoolExecutor] = {}
        self._may_run, self._may_send = threading.Semaphore(threads), threading.Lock()

    def serve(self, requests: BufferedReader) -> None:
        """Until the trainer hangs up. It then closes the games."""
        while requests.peek(1):
            self._dispatch(*pickle.load(requests))
        for number in {*self._games.copy(), *self._workers}:
            self._dispatch(-1, "finish", (number,))

    def load(self, name: str, options: Mapping[str, Any]) -> bool:
        """Returns whether games can be replayed."""
        self._environment = load_environment(name, options)
        return bool(getattr(self._environment, "replayable", True))

    def start(self, number: int, task: Task) -> Observation:
        game = self._environment.open(task)
        self._games[number] = game, task
        return plain_observation(game.reset(), task)

    def act(self, number: int, move: Move) -> Observation:
        return make_move(*self._games[number], move)

    def finish(self, number: int) -> None:
        if opened := self._games.pop(number, None):
            opened[0].close()

    def _dispatch(self, serial: int, verb: str, arguments: tuple) -> None:
        if self._threads == 1 or verb == "load":
            self._answer(serial, verb, arguments)
            return
        number = arguments[0]
        if number not in self._workers:
            self._workers[number] = ThreadPoolExecutor(1)
        self._workers[number].submit(self._answer, serial, verb, arguments)
        if verb == "finish":
            self._workers.pop(number).shutdown(wait=False)

    def _answer(self, serial: int, verb: str, arguments: tuple) -> None:
        try:
            with self._may_run:
                result = getattr(self, verb)(*arguments)
        except UserError as error:
            result = error
        except BaseException as error:  # A game's `sys.exit` must not pass unnoticed in a thread.
            message = " ".join(str(error).split())
            result = f"{type(error).__name__}: {message}\n{traceback.format_exc().rstrip()}"
        with self._may_send, contextlib.suppress(BrokenPipeError):
            self._replies.send_bytes(pickle.dumps((serial, result)))
