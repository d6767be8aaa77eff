"""Plays episodes. Each advances on its own, and the actors step while the devices decode."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from pcsd_jax.envs.protocol import Observation, Task
from pcsd_jax.episodes import Episode, Turn
from pcsd_jax.errors import Stopped
from pcsd_jax.hardware import pod
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.rollout.actors import Actors, GameRestarted
from pcsd_jax.rollout.dialogue import Dialogue, TaskPrompts
from pcsd_jax.rollout.game_server import Move
from pcsd_jax.rollout.task_source import Job
from pcsd_jax.sampling.sampler import Request, Response, Sampler, Stream

_IDLE_SECONDS = 0.01  # The longest wait for any actor. On a pod, the other hosts wait with this one.


@dataclasses.dataclass(frozen=True)
class Player:
    config: ConfigDict
    dialogue: Dialogue
    sampler: Sampler
    actors: Actors
    stop: pod.StopRequest = dataclasses.field(default_factory=pod.StopRequest)

    def play(
        self,
        variables: Variables,
        jobs: Sequence[Job],
        temperature: float,
        skills: Callable[[Task], str] | None = None,
    ) -> tuple[list[Episode], dict[str, float]]:
        """Each host plays its share of the groups. All return every episode, in the jobs' order, and statistics."""
        mine = {index: job for index, job in enumerate(jobs) if job.group % jax.process_count() == jax.process_index()}
        with self.sampler.open(variables, temperature) as stream:
            rollout = _Rollout(self, stream, skills)
            with contextlib.suppress(Stopped):  # It is raised again below, on all hosts together.
                rollout.play(mine)
        self.stop.check()
        own = dataclasses.asdict(stream.statistics) | {"waiting_seconds": rollout.waiting_seconds}
        shares, restarts, by_host = zip(*pod.exchange((rollout.finished, rollout.restarts, own)), strict=True)
        busiest = {name: max(host[name] for host in by_host) for name in own}  # Hosts work side by side.
        episodes = collections.ChainMap(*shares)
        return [episodes[index] for index in range(len(jobs))], busiest | {"restarted_episodes": sum(restarts)}


@dataclasses.dataclass
class _LiveEpisode:
    """An episode in play. Its last turn is put together from the parts below once the game has answered."""

    job: Job
    turns: list[Turn] = dataclasses.field(default_factory=list)
    seen: Observation = dataclasses.field(init=False)
    prompt_ids: np.ndarray = dataclasses.field(init=False)
    prompt_cut: bool = False
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    response: Response | None = None  # None until the first reply
    reply: tuple[str, str, bool] = ("", "", False)  # the response's text, its action, and whether it is valid


class _Rollout:
    """One host's part of one `play`. Episodes are known by the index of their job."""

    def __init__(self, player: Player, stream: Stream, skills: Callable[[Task], str] | None) -> None:
        self.finished: dict[int, Episode] = {}
        self._config, self._dialogue, self._actors = player.config, player.dialogue, player.actors
        self._prompts = TaskPrompts(player.dialogue)
        self._stream, self._skills, self._stop = stream, skills, player.stop
        # Spare episodes keep the slots full while others wait for their actors. But a spare chat would take over the
        # slot whose cache another chat needs for its next turn.
        self._most_live = player.sampler.slots * (1 if player.dialogue.extends_prompts else 2)
        self._takes_what_arrives = player.actors.threads > 1
        if self._takes_what_arrives:  # Episodes then spend most of their time with the actors.
            self._most_live = max(self._most_live, player.actors.processes * player.actors.threads)
        self._live: dict[int, _LiveEpisode] = {}
        self.waiting_seconds, self.restarts = 0.0, 0

    def play(self, jobs: Mapping[int, Job]) -> None:
        unstarted = collections.deque(jobs)
        stepping: list[int] = []  # the episodes whose actor is at work
        with tqdm(total=len(jobs), desc="playing", unit="episode", leave=False, disable=None) as progress:
            while (unstarted or self._live) and not self._stop.requested:
                while unstarted and len(self._live) < self._most_live:
                    index = unstarted.popleft()
                    self._live[index] = _LiveEpisode(jobs[index])
                    self._actors.start(index, jobs[index].task)
                    stepping.append(index)
                self._stream.launch()
                stepping = self._observe(stepping)
                progress.update(len(self.finished) - progress.n)
                for response in self._stream.collect():
                    self._act(response)
                    stepping.append(response.tag)

    def _observe(self, stepping: list[int]) -> list[int]:
        """Takes the actors' observations, and returns the episodes whose actor is still at work.

        With one thread every actor is awaited, so that no batch depends on how fast an actor was.
        """
        due = stepping
        if self._takes_what_arrives:
            is_sampling = len(self._live) > len(stepping)
            with self._waiting():
                due = self._actors.arrived(stepping, 0 if is_sampling else _IDLE_SECONDS)
        observed = set()
        for index in due:
            try:
                with self._waiting():
                    seen = self._actors.result(index, lambda: self._stop.requested)
            except GameRestarted:  # The game cannot be replayed, so its episode begins again.
                self._live[index] = _LiveEpisode(self._live[index].job)
                self.restarts += 1
            else:
                self._advance(index, seen)
                observed.add(index)
        return [index for index in stepping if index not in observed]

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.waiting_seconds += time.perf_counter() - start

    def _advance(self, index: int, seen: Observation) -> None:
        """Completes the turn that led to `seen`, and then ends the episode or asks for its next reply."""
        live = self._live[index]
        live.metrics.update(seen.metrics)
        if live.response is not None:
            live.turns.append(self._turn(live, live.response, seen))
            if seen.done or len(live.turns) >= self._config.env.max_turns:
                self.finished[index] = self._episode(self._live.pop(index), seen)
                self._actors.finish(index)
                return
        live.seen = seen
        skills = self._skills(live.job.task) if self._skills else ""
        live.prompt_ids, live.prompt_cut = self._prompts.prompt(live.job.task, live.turns, seen, skills)
        seed, max_tokens = (*live.job.seed, len(live.turns)), self._config.rollout.max_response_tokens
        stop = self._dialogue.stop_length if self._dialogue.prompt_format.stop_strings else None
        self._stream.submit(Request(index, live.prompt_ids, seed, max_tokens, stop=stop))

    def _act(self, response: Response) -> None:
        live = self._live[response.tag]
        live.response, live.reply = response, self._dialogue.read(response.ids)
        text, action, _ = live.reply
        is_last = len(live.turns) + 1 >= self._config.env.max_turns
        self._actors.act(response.tag, Move(action, text, response.ids.tolist(), is_last))

    def _turn(self, live: _LiveEpisode, response: Response, result: Observation) -> Turn:
        text, action, valid_format = live.reply
        ended = int(response.ids[-1]) in self._dialogue.chat.end_ids
        return Turn(
            observation=live.seen.text,
            prompt_ids=live.prompt_ids,
            response_ids=response.ids,
            sampler_logp=response.logp,
            entropy=response.entropy,
            response=text,
            action=action,
            valid_format=valid_format,
            admissible=result.accepted,
            prompt_cut=live.prompt_cut,
            response_cut=not ended and self._dialogue.stop_length(response.ids) is None,
        )

    def _episode(self, live: _LiveEpisode, last: Observation) -> Episode:
        reward = self._config.reward
        return Episode(
            task=live.job.task,
            group=live.job.group,
            goal=live.seen.goal,
            turns=tuple(live.turns),
            last_observation=last.text,
            won=last.won,
            score=last.score,
            reward=reward.win * (last.score if reward.signal == "score" else last.won),
            metrics=live.metrics,
        )
