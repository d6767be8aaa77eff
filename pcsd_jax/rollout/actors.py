"""Plays many games at once in other processes, and tries again when a game or a process fails.

This is the trainer's side. game_server.py is what each process runs.
"""

import contextlib
import dataclasses
import itertools
import logging
import os
import pickle
import select
import subprocess
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

import psutil

from pcsd_jax.envs.protocol import EpisodeFailed, Move, Observation, Reply, Task
from pcsd_jax.errors import Stopped, UserError
from pcsd_jax.files import printable
from pcsd_jax.rollout import game_server
from pcsd_jax.rollout.game_server import Factories, Key
from pcsd_jax.user_code import objects_for_actors

PAUSES = (1.0, 3.0, 9.0)  # The seconds before each further try. They let a server that is away come back.
_MIN_LOAD_SECONDS = 60.0  # Importing an environment can take far longer than a step.
_POLL_SECONDS = 0.1  # A wait looks this often for a request to stop.
_LOADING = (-1, 0)  # The key of the request that loads the environment.
_CLOSING = -1  # The place in the key of a request that closes a game.
_NO_ACCELERATOR = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

Name = TypeVar("Name", bound=Hashable)

log = logging.getLogger(__name__)


class GameRestarted(Exception):
    """The game or its actor failed, and it cannot be replayed. Its next result is the first of a new game."""


@dataclasses.dataclass(eq=False)
class _Game:
    """All that is needed to replay a game. The scoring of a group counts as a game with one request."""

    task: Task
    requests: list[tuple]  # Each is a verb and its arguments.
    results: list[Any] = dataclasses.field(default_factory=list)
    delivered: int = 0  # how many results the caller has had
    actor: "_Actor | None" = None  # None while it waits for another try, and after the last
    number: int = -1  # Each try has a new one, so that late answers to an earlier try are ignored.
    failures: int = 0
    # The places of the requests that were running beside others when an actor died. They now run alone.
    suspects: set[int] = dataclasses.field(default_factory=set)
    news: GameRestarted | EpisodeFailed | None = None  # `result` raises this before it returns anything else.

    @property
    def is_ready(self) -> bool:
        return self.news is not None or self.delivered < len(self.results)

    def restart(self) -> None:
        if self.delivered:
            self.news = GameRestarted()
        self.requests, self.results, self.delivered = self.requests[:1], [], 0


class _Actor:
    """A process and the pipes to it. Unlike multiprocessing's, it does not run the trainer's main module again."""

    def __init__(self, threads: int, failures: int) -> None:
        self.games: dict[int, _Game] = {}  # by number
        self.failures = failures  # how many actors before it died with no game at fault, and answered none
        self.is_loaded, self.unanswered = False, 0
        # This clock runs only while the trainer waits. At other times a full pipe may hold up a healthy actor.
        self.clock = self.last_heard = 0.0
        self.running: dict[Key, float] = {}  # when each request that it is working on began
        self.unsent = bytearray()
        # `process` only supervises. Its child plays the games, and is listed here once it has loaded them.
        self.workers: list[psutil.Process] = []

        (its_requests, requests), (replies, its_replies), (its_lifeline, lifeline) = os.pipe(), os.pipe(), os.pipe()
        os.set_blocking(requests, False)
        self.requests, self._lifeline = os.fdopen(requests, "wb", 0), os.fdopen(lifeline, "wb", 0)
        self.replies = Connection(replies, writable=False)
        its_pipes = its_requests, its_replies, its_lifeline
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", game_server.__name__, *map(str, (*its_pipes, threads))],
            stdin=subprocess.DEVNULL,
            pass_fds=its_pipes,
            env={**os.environ, **_NO_ACCELERATOR, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C reaches the trainer alone, which saves before it ends its actors.
        )
        for pipe in its_pipes:
            os.close(pipe)

    def send(self, key: Key, verb: str, *arguments: Any, alone: bool = False) -> None:
        """Never blocks, so that a stuck actor cannot hold up the trainer. A later `flush` sends the rest."""
        if not self.unanswered:
            self.last_heard = self.clock
        self.unanswered += 1
        self.unsent += pickle.dumps((key, verb, arguments, alone))
        self.flush()

    def flush(self) -> None:
        with contextlib.suppress(BrokenPipeError):  # The crash shows when its replies are read.
            del self.unsent[: self.requests.write(self.unsent) or 0]

    def is_stuck(self, timeout: float) -> bool:
        """A request's time counts from when the actor began it, so waiting for its turn costs a game nothing."""
        since = min(self.running.values(), default=self.last_heard)
        limit = timeout if self.is_loaded else max(timeout, _MIN_LOAD_SECONDS)
        return self.unanswered > 0 and self.clock - since > limit

    def cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error):  # The crash shows when its replies are read.
            return sum(sum(worker.cpu_times()[:2]) for worker in self.workers)
        return 0.0

    def hang_up(self) -> None:
        """A healthy actor closes its games and exits. Its supervisor kills any other."""
        # Closing alone would go unseen if a fork of the trainer held the pipe open too.
        with contextlib.suppress(BrokenPipeError, ValueError):
            self._lifeline.write(b".")
        for pipe in (self.requests, self.replies, self._lifeline):
            pipe.close()


class Actors:
    """Processes that each load all the environments, and step up to `threads` games at once.

    The caller names each game. One that raises, crashes its actor or takes `timeout` seconds over a step is tried again
    after each of the PAUSES, and then fails. A try replays its moves, or starts again if they cannot be replayed.
    After a UserError or Stopped, only `close` is of use.
    """

    def __init__(self, factories: Factories, processes: int, timeout: float, threads: int = 1) -> None:
        self.processes, self.threads = processes, threads
        self._factories, self._timeout = factories, timeout
        # An actor says which parts these are before it plays any game.
        self._not_replayable, self._scoring_groups, self._agents = set[str](), set[str](), set[str]()
        self._games: dict[Hashable, _Game] = {}
        self._paused: dict[_Game, float] = {}  # when each is tried again
        self._numbers = itertools.count()
        self._quiet_until: dict[str, float] = {}  # by the place of a failure
        self._noted: set[str] = set()
        self._actors = [self._launch(failures=0) for _ in range(processes)]

    def start(self, name: Hashable, task: Task) -> None:
        """Opens and resets a game, without waiting."""
        self._games[name] = _Game(task, [("start", task)])
        self._open(self._games[name])

    def act(self, name: Hashable, move: Move) -> None:
        """Takes a step, without waiting."""
        game = self._games[name]
        if game.news is None:
            game.requests.append(("act", move))
            self._send(game, len(game.requests) - 1)

    def scores_groups(self, task: Task) -> bool:
        """Whether the environment of a task that has been played has `score_group`."""
        return task.source in self._scoring_groups

    def score_group(self, name: Hashable, task: Task, replies: Sequence[Reply]) -> None:
        """Does not wait. The result is a list of Observations, and `finish` frees the name."""
        self._games[name] = _Game(task, [("score_group", task, list(replies))])
        self._open(self._games[name])

    def result(self, name: Hashable, stop_signal: Callable[[], int] = lambda: 0) -> Any:
        """Waits for the game's oldest Observation that has not been returned yet.

        Raises GameRestarted, EpisodeFailed, or Stopped as soon as `stop_signal` gives a signal's number.
        """
        game = self._games[name]
        while not game.is_ready:
            if number := stop_signal():
                raise Stopped(number)
            self._listen(_POLL_SECONDS)
        if news := game.news:
            game.news = None
            raise news
        game.delivered += 1
        return game.results[game.delivered - 1]

    def arrived(self, names: Sequence[Name], seconds: float) -> list[Name]:
        """Returns the games whose `result` would not wait. It waits at most `seconds` for any actor to answer."""
        while self._listen(seconds):
            seconds = 0
        return [name for name in names if self._games[name].is_ready]

    def finish(self, name: Hashable) -> None:
        """Closes the game, without waiting, and frees its name."""
        game = self._games.pop(name)
        self._paused.pop(game, None)
        self._close(game)

    def idle_before_all(self, names: Sequence[Hashable], seconds: float) -> bool:
        """Waits for all these games. Says whether `seconds` passed first, in which the actors hardly computed."""
        end, before = time.monotonic() + seconds, sum(actor.cpu_seconds() for actor in self._actors)
        while len(self.arrived(names, 0)) < len(names):
            if (left := end - time.monotonic()) <= 0:
                used = sum(actor.cpu_seconds() for actor in self._actors) - before
                return used < seconds / 5 and all(actor.is_loaded for actor in self._actors)
            self._listen(left)
        return False

    def note(self, text: str) -> None:
        """Logs each distinct text once."""
        if text not in self._noted:
            self._noted.add(text)
            log.warning("%s", printable(text, 1000))

    def close(self) -> None:
        for actor in self._actors:
            actor.hang_up()
        for actor in self._actors:
            actor.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _launch(self, failures: int) -> _Actor:
        actor = _Actor(self.threads, failures)
        actor.send(_LOADING, "load", self._factories, objects_for_actors(), (0, *PAUSES)[failures])
        return actor

    def _open(self, game: _Game) -> None:
        """Gives the game to the actor that has the fewest, and replays any moves that it has had."""
        game.actor, game.number = min(self._actors, key=lambda actor: len(actor.games)), next(self._numbers)
        game.actor.games[game.number] = game
        for place in range(len(game.requests)):
            self._send(game, place)

    def _send(self, game: _Game, place: int) -> None:
        if game.actor:
            verb, *arguments = game.requests[place]
            game.actor.send((game.number, place), verb, game.number, *arguments, alone=place in game.suspects)

    def _close(self, game: _Game) -> None:
        if game.actor:
            del game.actor.games[game.number]
            game.actor.send((game.number, _CLOSING), "finish", game.number)
            game.actor = None

    def _listen(self, seconds: float) -> bool:
        """Waits at most `seconds` for a message, takes one from each actor that has any, and says if one had."""
        start = time.monotonic()
        for game in [game for game, due in self._paused.items() if due <= start]:
            del self._paused[game]
            self._open(game)
        pipes = select.poll()
        for actor in self._actors:
            pipes.register(actor.replies, select.POLLIN)
            if actor.unsent:
                actor.flush()
                pipes.register(actor.requests, select.POLLOUT)
        ready = dict(pipes.poll(1000 * seconds))
        waited = min(time.monotonic() - start, seconds)
        heard = [actor for actor in self._actors if actor.replies.fileno() in ready]
        for actor in list(self._actors):
            actor.clock += waited
            if actor in heard:
                self._receive(actor)
            elif actor.is_stuck(self._timeout):
                self._replace(actor, f"gave no answer within env.timeout, {self._timeout:g} s")
        return bool(heard)

    def _receive(self, actor: _Actor) -> None:
        try:
            kind, key, value = actor.replies.recv()
        except (EOFError, OSError):
            self._replace(actor, f"crashed with exit status {actor.process.wait()}")
            return
        actor.last_heard = actor.clock
        if kind == "began":
            actor.running[key] = actor.clock
            return
        del actor.running[key]
        actor.unanswered -= 1
        if key == _LOADING:
            if isinstance(value, UserError):
                raise value
            if kind == "error":
                self._replace(actor, f"raised {value}")
            else:
                actor.is_loaded, actor.workers = True, psutil.Process(actor.process.pid).children()
                self._not_replayable, self._scoring_groups, self._agents = value
        elif game := actor.games.get(key[0]):
            actor.failures = 0
            if kind == "result":
                self._take(game, key[1], value)
            elif isinstance(value, EpisodeFailed):
                self._close(game)
                game.news = value
            elif isinstance(value, UserError):
                raise value
            else:
                self._try_again(game, f"raised {value}")
        elif key[1] == _CLOSING and kind == "error":
            self._warn("Closing a game", f"raised {value}")

    def _take(self, game: _Game, place: int, seen: Observation) -> None:
        if place == len(game.results):
            game.results.append(seen)
            for note in getattr(seen, "notes", ()):  # A group's scores are a list, and have none.
                self.note(note)
        elif game.requests[0][0] == "start" and _differ(seen, game.results[place]):
            self._warn(f"The task {game.task.id!r}", "went differently when it was replayed, so it starts again")
            self._close(game)
            game.restart()
            self._open(game)

    def _try_again(self, game: _Game, cause: str) -> None:
        """Counts a failure against the game."""
        self._close(game)
        self._warn(f"A try of the task {game.task.id!r}", cause)
        if game.failures == len(PAUSES):
            game.news = EpisodeFailed(f"In the last of {game.failures + 1} tries, it {cause.splitlines()[0]}")
            return
        self._paused[game] = time.monotonic() + PAUSES[game.failures]
        game.failures += 1
        if game.task.source in self._not_replayable:
            game.restart()

    def _replace(self, actor: _Actor, cause: str) -> None:
        """Moves a dead or stuck actor's games. A game is at fault only if nothing else was running."""
        actor.hang_up()
        actor.process.wait()
        suspects = [(actor.games[number], place) for number, place in actor.running if number in actor.games]
        culprit = suspects[0][0] if len(suspects) == len(actor.running) == 1 else None
        failures = 0 if suspects else actor.failures + 1
        if failures > len(PAUSES):
            raise UserError(
                f"An actor failed {failures} times before it could play. Fix the environment or its "
                f"data. The last time, it {cause.splitlines()[0]}."
            )
        if not culprit:
            self._warn("An actor is being replaced, since it", cause)
            for game, place in suspects:
                game.suspects.add(place)
        self._actors[self._actors.index(actor)] = self._launch(failures)
        for game in actor.games.values():
            game.actor = None
            if game is culprit and game.task.source in self._agents and actor.is_stuck(self._timeout):
                game.news = EpisodeFailed(f"The agent {cause}.")  # It would get the same replies, and hang again.
            elif game is culprit:
                self._try_again(game, cause)
            else:
                if game.task.source in self._not_replayable:
                    game.restart()
                self._open(game)

    def _warn(self, subject: str, cause: str) -> None:
        """A bug fails in every open game, and hundreds of tracebacks would bury it. So each shows once a minute."""
        place = "".join(line for line in cause.splitlines() if line.startswith("  File ")) or cause
        if time.monotonic() >= self._quiet_until.get(place, 0):
            self._quiet_until[place] = time.monotonic() + 60
            log.warning("%s %s", subject, cause)


def _differ(first: Observation, second: Observation) -> bool:
    """Metrics are not compared, since they may hold timings."""
    return dataclasses.replace(first, metrics=second.metrics) != second
