"""Plays many games at once in other processes, and recovers the games and processes that fail."""

import dataclasses
import itertools
import logging
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from pcsd_jax.envs.protocol import Environment, Observation, Task
from pcsd_jax.errors import Stopped, UserError
from pcsd_jax.rollout.actor_process import ActorCrashed, ActorProcess
from pcsd_jax.rollout.game_server import Move

MAX_FAILURES = 3
_MIN_LOAD_SECONDS = 60.0  # Importing an environment can take far longer than a step.
_GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.1  # how often a wait looks for a request to stop

Key = TypeVar("Key", bound=Hashable)

logger = logging.getLogger(__name__)


class GameRestarted(Exception):
    """The game or its actor failed, and it cannot be replayed. Its next result is the first of a new game."""


@dataclasses.dataclass(eq=False)
class _Game:
    task: Task
    actor: "_Actor"
    number: int = -1  # its name in the actor; each attempt gets a new one
    moves: list[Move] = dataclasses.field(default_factory=list)
    observations: list[Observation] = dataclasses.field(default_factory=list)  # the reset's comes first
    delivered: int = 0  # how many observations the caller has had
    failures: int = 0
    lost: bool = False  # it was started again, and the caller has not been told yet

    @property
    def has_news(self) -> bool:
        return self.lost or self.delivered < len(self.observations)

    def restart(self) -> None:
        self.lost = self.lost or self.delivered > 0
        self.moves, self.observations, self.delivered = [], [], 0


class _Request(NamedTuple):
    game: _Game | None  # None for loading the environment
    number: int = -1  # the game's when it was sent
    turn: int | None = None  # how many moves the observation follows; None for closing the game


class _Actor:
    """A process and its games. The games outlive the process."""

    def __init__(self, name: str, options: Mapping[str, Any], timeout: float, threads: int, shown: set[str]) -> None:
        self.games: dict[int, _Game] = {}
        self._shown = shown  # the tracebacks that any actor has warned with, by their files and lines
        self._name, self._options, self._timeout, self._threads = name, dict(options), timeout, threads
        self._counter = itertools.count()
        self._load_failures = 0
        self._replayable = True  # The process says so once it has loaded the environment.
        self._launch()

    def open(self, game: _Game) -> None:
        """Starts the game, and replays any moves that it has had."""
        game.number = next(self._counter)
        self.games[game.number] = game
        self._send(_Request(game, game.number, 0), "start", game.number, game.task)
        for turn in range(1, len(game.moves) + 1):
            self.act(game, turn)

    def act(self, game: _Game, turn: int) -> None:
        self._send(_Request(game, game.number, turn), "act", game.number, game.moves[turn - 1])

    def close(self, game: _Game) -> None:
        del self.games[game.number]
        self._send(_Request(game, game.number), "finish", game.number)

    def receive(self) -> None:
        """Takes in the reply that is there, or replaces the process."""
        try:
            serial, reply = self.process.receive()
        except ActorCrashed as crash:
            self._replace(str(crash), is_certain=self._threads == 1)
            return
        game, number, turn = self._unanswered[serial]
        if isinstance(reply, str) and game is None:
            self._replace(f"raised {reply}")
            return
        if serial == next(iter(self._unanswered)):
            self.waited = 0.0
        del self._unanswered[serial]
        if isinstance(reply, UserError):
            raise reply
        if game is None:
            self._load_failures, self._replayable = 0, reply
        elif turn is None:
            if reply:
                logger.warning("Closing a game of the task %s raised %s", game.task.id, reply)
        elif number in self.games:  # Otherwise it is from an attempt that has ended.
            self._take(game, turn, reply)

    def check_timeout(self) -> None:
        if not self._unanswered:
            return
        timeout = self._timeout if self._oldest.game else max(self._timeout, _MIN_LOAD_SECONDS)
        if self.waited > timeout:
            self._replace(f"made no progress for {timeout:g} s")

    @property
    def _oldest(self) -> _Request:
        return next(iter(self._unanswered.values()))

    @property
    def _remedy(self) -> str:
        return "replaying" if self._replayable else "restarting"

    def _send(self, request: _Request, verb: str, *arguments: Any) -> None:
        serial = next(self._counter)
        if not self._unanswered:
            self.waited = 0.0
        self._unanswered[serial] = request
        self.process.send((serial, verb, arguments))

    def _take(self, game: _Game, turn: int, reply: Observation | str) -> None:
        if isinstance(reply, str):
            game.failures += 1
            work = f"playing the task {game.task.id}"
            _check_failures(game.failures, work, f"raised {reply}")
            logger.warning("An actor is %s one game. While %s, it raised %s", self._remedy, work, self._brief(reply))
            self.close(game)
            self._reopen(game)
        elif turn == len(game.observations):
            game.observations.append(reply)
        elif dataclasses.replace(reply, metrics=game.observations[turn].metrics) != game.observations[turn]:
            raise UserError(
                f"The task {game.task.id} went differently when it was replayed, at step {turn}. "
                f"Make {self._name} give the same observations for the same actions, or give it `replayable = False`."
            )

    def _brief(self, failure: str) -> str:
        """A bug fails in every open game, and hundreds of tracebacks would bury it. So each is shown only once."""
        lines = failure.splitlines()
        place = "".join(line for line in lines if line.startswith("  File "))
        if place in self._shown:
            return lines[0]
        self._shown.add(place)
        return failure

    def _reopen(self, game: _Game) -> None:
        if not self._replayable:
            game.restart()
        self.open(game)

    def _launch(self) -> None:
        self.process = ActorProcess(self._threads)
        self._unanswered: dict[int, _Request] = {}  # by serial, oldest first
        self.waited = 0.0  # for the oldest of them; time that the trainer spends elsewhere does not count
        self._send(_Request(None), "load", self._name, self._options)
        games, self.games = self.games, {}
        for game in games.values():
            self._reopen(game)

    def _replace(self, failure: str, is_certain: bool = True) -> None:
        """The oldest unanswered request is blamed. That is a guess if one of several threads crashed."""
        self.process.stop(grace=0)
        if self._unanswered and (culprit := self._oldest.game):
            culprit.failures += 1
            failures, work = culprit.failures, f"playing the task {culprit.task.id}"
            work += "" if is_certain else " or another beside it"
        else:
            self._load_failures += 1
            failures, work = self._load_failures, f"loading {self._name}" if self._unanswered else "idle"
        _check_failures(failures, work, failure)
        logger.warning("Replacing an actor and %s its games. While %s, it %s", self._remedy, work, failure)
        self._launch()


def _check_failures(failures: int, work: str, failure: str) -> None:
    if failures >= MAX_FAILURES:
        summary = failure.splitlines()[0]  # The warnings have shown any traceback.
        raise UserError(
            f"An actor failed {failures} times while {work}. Fix the environment or its data, "
            f"or raise the actors' timeout if it is only slow. The last time, it {summary}."
        )


def check_threads(environment: Environment, name: str, threads: int) -> None:
    if threads > 1 and not getattr(environment, "thread_safe", True):
        raise UserError(
            f"rollout.threads is {threads}, but the games of {name} are not safe in threads. "
            "Set it to 1, and raise env.actors to play more games at once."
        )


class Actors:
    """Processes that each load the environment `name` once and hold many games, known by the caller's keys.

    Each steps up to `threads` games at once. A game that raises is replayed from its moves, or started again if the
    environment is not `replayable`. So are all the games of an actor that crashes, or that keeps us waiting on one
    request for `timeout` seconds. After a UserError or Stopped, only `close` is of use.
    """

    def __init__(self, name: str, options: Mapping[str, Any], processes: int, timeout: float, threads: int = 1) -> None:
        if processes < 1 or not timeout > 0:
            raise UserError(f"Cannot run {processes} actors with a timeout of {timeout} s. Make both positive.")
        self.processes, self.threads = processes, threads
        self._games: dict[Hashable, _Game] = {}
        self._actors: list[_Actor] = []
        shown = set[str]()
        try:
            for _ in range(processes):
                self._actors.append(_Actor(name, options, timeout, threads, shown))
        except BaseException:
            self.close()
            raise

    def start(self, key: Hashable, task: Task) -> None:
        """Opens and resets a game, without waiting."""
        if key in self._games:
            raise ValueError(f"The game {key!r} is already open.")
        game = self._games[key] = _Game(task, min(self._actors, key=lambda actor: len(actor.games)))
        game.actor.open(game)

    def act(self, key: Hashable, move: Move) -> None:
        """Takes a step, without waiting."""
        game = self._games[key]
        if not game.lost:
            game.moves.append(move)
            game.actor.act(game, len(game.moves))

    def result(self, key: Hashable, stop_signal: Callable[[], int] = lambda: 0) -> Observation:
        """Waits for the game's oldest observation that has not been returned yet.

        Raises Stopped as soon as `stop_signal` gives a signal's number, and GameRestarted if the game was lost.
        """
        game = self._games[key]
        if game.delivered > len(game.moves):
            raise ValueError(f"The game {key!r} has no reply pending.")
        while not game.has_news:
            if not _listen([game.actor], _POLL_SECONDS) and (number := stop_signal()):
                raise Stopped(number)
        if game.lost:
            game.lost = False
            raise GameRestarted
        game.delivered += 1
        return game.observations[game.delivered - 1]

    def arrived(self, keys: Sequence[Key], seconds: float) -> list[Key]:
        """Those of `keys` whose `result` would not wait. It waits at most `seconds` for any actor to reply."""
        while _listen(self._actors, seconds):
            seconds = 0
        return [key for key in keys if self._games[key].has_news]

    def finish(self, key: Hashable) -> None:
        """Closes the game, without waiting, and frees its key."""
        game = self._games.pop(key)
        game.actor.close(game)

    def close(self) -> None:
        for actor in self._actors:
            actor.process.hang_up()
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._actors:
            self._actors.pop().process.stop(grace=max(0, deadline - time.monotonic()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _listen(actors: Sequence[_Actor], seconds: float) -> bool:
    """Waits at most `seconds` for a reply, and takes one from each actor that has any. Returns whether one had."""
    start = time.monotonic()
    replied = ActorProcess.with_replies([actor.process for actor in actors], seconds)
    waited = min(time.monotonic() - start, seconds)
    for actor in actors:
        actor.waited += waited
        if actor.process in replied:
            actor.receive()
        else:
            actor.check_timeout()
    return bool(replied)
