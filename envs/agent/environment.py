"""Makes a game of a function: `reset` starts it and waits for its first call, and each move answers one call."""

import collections
import concurrent.futures
import copy
import ctypes
import dataclasses
import inspect
import math
import os
import queue
import secrets
import sysconfig
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pcsd_jax.envs.agent import server
from pcsd_jax.envs.dataset.environment import Dataset, Names
from pcsd_jax.envs.dataset.rewards import is_win, reward_and_extras
from pcsd_jax.envs.event_loop import await_in_background
from pcsd_jax.envs.messages import Message
from pcsd_jax.envs.protocol import EpisodeFailed, Move, Observation, PromptTooLong, Task
from pcsd_jax.errors import UserError
from pcsd_jax.user_code import import_object

MOST_REFUSALS = 100  # An agent that goes on after so many would never end.
_NO_CALL = (
    "Give its client endpoint.base_url and endpoint.api_key, and ask for endpoint.model. Episodes are threads "
    "of one process, so keep the key out of globals and os.environ."
)
_FROM_THE_DATA = ("validation_splits", "validated_splits", "type_labels", "fingerprint", "split_as_in", "question_of")


@dataclasses.dataclass(frozen=True)
class Endpoint:
    base_url: str
    api_key: str  # It works only during its episode.
    model: str = server.MODEL
    helper_model: str = server.HELPER_MODEL  # The policy answers these calls too, but is not trained on them.


class AgentEnvironment:
    """configs/agent.py describes the arguments. A subclass can give a Dataset of its own as `train_data`."""

    makes_calls, replayable = True, False
    sample_actions = ("A reply.",)
    no_success_note = "The agent's reward went outside 0 to 1, so this run has no success. Return `won` with it."

    def __init__(self, agent: str, train_data: Names | Dataset, valid_data: Names = "", privileged: str = "") -> None:
        _keep_loopback_from_proxies()
        if not agent or not callable(function := import_object(agent)):
            raise UserError(f"env.agent is {agent!r}. Name a function of (row, endpoint), as file.py:name.")
        self._function = function
        if not isinstance(train_data, Dataset):
            train_data = Dataset(train_data, reward=None, valid_data=valid_data, prompt=None, privileged=privileged)
        self._data = train_data
        vars(self).update({name: getattr(self._data, name) for name in _FROM_THE_DATA})
        self._server: server.Server | None = None  # Only a process that plays needs one.
        self._starting = threading.Lock()

    def tasks(self, split: str) -> Sequence[Task]:
        return [dataclasses.replace(task, prompt="") if task.prompt else task for task in self._data.tasks(split)]

    def parse(self, reply: str) -> tuple[str, bool]:
        return reply, True

    def open(self, task: Task) -> "_Game":
        with self._starting:
            self._server = self._server or server.Server()
        return _Game(self._function, task, self._server)


class _Asked(NamedTuple):
    path: str
    body: bytes
    answer: concurrent.futures.Future


class _Game:
    """The agent and each of its connections have a thread. They hand their events to the game's, in one queue."""

    def __init__(self, function: Callable, task: Task, listener: server.Server) -> None:
        self._function, self._task, self._server = function, task, listener
        self._endpoint = Endpoint(listener.url, secrets.token_urlsafe(24))
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._events = queue.SimpleQueue[_Asked | Observation | UserError]()
        self._coroutine: concurrent.futures.Future | None = None
        self._closed = concurrent.futures.Future[None]()
        self._answers = collections.defaultdict[bytes, list[concurrent.futures.Future]](list)  # by the request's body
        self._retries = collections.Counter[tuple]()
        self._chats: list[tuple[tuple, list[tuple]]] = []  # each turn's tools, and its messages with the reply
        self._calls = self._extending = 0
        self._refusals: list[str] = []

    def reset(self) -> Observation:
        self._server.episodes[self._endpoint.api_key] = self._ask
        self._thread.start()
        return self._next(is_over=False)

    def step(self, action: str) -> Observation:
        return self.take_move(Move(action, action))

    def take_move(self, move: Move) -> Observation:
        request, self._calls = self._request, self._calls + 1
        if move.refusal:
            self._refuse(self._answer, move.refusal)
            return self._next(move.is_last)
        reply = server.reply_message(request, move)
        if request.call.is_trained:
            self._extending += self._extended(request) is not None
            self._chats.append((request.call.tools, _compared([*request.messages, reply])))
        self._answer.set_result(server.completion(request, move, reply, self._calls))
        is_malformed = request.may_call_tools and "<tool_call>" in reply.content
        return dataclasses.replace(self._next(move.is_last), accepted=not is_malformed)

    def close(self) -> None:
        self._server.episodes.pop(self._endpoint.api_key, None)
        if self._coroutine:
            self._coroutine.cancel()
        elif len(self._refusals) >= MOST_REFUSALS and self._thread.is_alive():  # Python can stop a thread only so.
            ident = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))
        self._closed.set_result(None)

    def _next(self, is_over: bool) -> Observation:
        """Waits for the agent's next call that can be answered, or for its result."""
        while isinstance(event := self._events.get(), _Asked):
            try:
                if is_over:
                    raise UserError("The episode has had its env.max_turns calls. Catch this, and return a reward.")
                self._request, self._answer = server.read_request(event.path, event.body), event.answer
            except UserError as error:
                self._refuse(event.answer, error)
                continue
            call = dataclasses.replace(self._request.call, extends=self._extended(self._request))
            replies = [n for n, message in enumerate(self._request.messages, 1) if message.role == "assistant"]
            text = "\n\n".join(x.content for x in self._request.messages[max(replies, default=0) :])
            return Observation(self._task.text, text, (), call=call, notes=(*self._request.notes, *self._refusals))
        if isinstance(event, UserError):
            raise event
        if not self._chats:
            raise EpisodeFailed(f"The agent made no call that could be trained on. {[_NO_CALL, *self._refusals][-1]}")
        metrics = {"extending_calls": self._extending / len(self._chats), **event.metrics}
        return dataclasses.replace(event, metrics=metrics, notes=tuple(self._refusals))

    def _refuse(self, answer: concurrent.futures.Future, error: UserError) -> None:
        # The run logs each distinct text once, so this one leaves out the prompt's length.
        cause = "Its prompt is over rollout.max_prompt_tokens." if isinstance(error, PromptTooLong) else error
        self._refusals.append(f"An agent's call was refused. {cause}")
        if len(self._refusals) >= MOST_REFUSALS:
            raise EpisodeFailed(f"The agent went on calling after {MOST_REFUSALS} refusals. The last was: {error}")
        answer.set_exception(error)

    def _extended(self, request: server.ChatRequest) -> tuple[int, int] | None:
        """Finds the turn whose messages and reply are the longest beginning of this request's."""
        messages, tools = _compared(request.messages[:-1]), request.call.tools
        found = [(len(x), n) for n, (own, x) in enumerate(self._chats) if own == tools and x == messages[: len(x)]]
        return max(found)[::-1] if found else None

    def _ask(self, path: str, body: bytes, retry: str) -> Any:
        """A client that gave up waiting and tries again gets the first try's answer."""
        answers = self._answers[body]
        if retry and answers:  # Equal calls side by side cannot be told apart, so their retries take turns.
            self._retries[body, len(answers), retry] += 1
            answer = answers[-self._retries[body, len(answers), retry] % len(answers)]
        else:
            answers.append(answer := concurrent.futures.Future())
            self._events.put(_Asked(path, body, answer))
        concurrent.futures.wait([answer, self._closed], return_when=concurrent.futures.FIRST_COMPLETED)
        if not answer.done():
            raise UserError("The episode has ended.")
        return answer.result()

    def _run(self) -> None:
        try:
            result = self._function(copy.deepcopy(self._task.data), self._endpoint)
            if inspect.isawaitable(result):
                self._coroutine = await_in_background(result)
                result = self._coroutine.result()
        except BaseException as error:
            self._events.put(error if type(error) is UserError else _failure(error))
        else:
            self._events.put(self._outcome(result))

    def _outcome(self, result: Any) -> Observation | UserError:
        try:
            score, metrics = reward_and_extras(result, "reward")
        except (KeyError, TypeError, ValueError):
            return EpisodeFailed(
                f"The agent returned {result!r:.200} for {self._task.id}. Make it return a finite number, a dict "
                'with a "reward", or None.'
            )
        metrics = {name: x for name, x in metrics.items() if math.isfinite(x)}
        won = None if score is None else bool(metrics["won"]) if "won" in metrics else is_win(score, None)
        metrics.pop("won", None)
        return Observation(self._task.text, "", (), done=True, won=won, score=score, metrics=metrics)


def _failure(error: BaseException) -> EpisodeFailed:
    """Names the error, and the deepest line that led to it outside the libraries."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    libraries = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), __file__
    own = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(libraries)]
    place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    return EpisodeFailed(f"The agent raised {type(error).__name__}{place}: {error}")


def _compared(messages: Sequence[Message]) -> list[tuple]:
    """Clients strip a reply and drop its reasoning when they send it back."""
    return [(x.role, x.content.strip() if x.role == "assistant" else x.content, x.tool_calls) for x in messages]


def _keep_loopback_from_proxies() -> None:
    """A proxy would be sent the episode's key, and could not reach the server."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if hosts != "*" and "127.0.0.1" not in hosts.split(","):
        hosts = f"{hosts},127.0.0.1".lstrip(",")
    os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
