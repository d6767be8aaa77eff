"""Plays episodes. Each advances on its own, and the actors step while the devices decode."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from pcsd_jax.envs.protocol import Observation, Task
from pcsd_jax.episodes import Episode, Turn
from pcsd_jax.errors import Stopped
from pcsd_jax.hardware import hosts
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.rollout.actors import Actors, GameRestarted
from pcsd_jax.rollout.dialogue import Dialogue
from pcsd_jax.rollout.task_prompts import TaskPrompts
from pcsd_jax.rollout.tasks import Job
from pcsd_jax.sampling.sampler import Request, Response, Sampler, Stream


@dataclasses.dataclass
class Player:
    config: ConfigDict
    dialogue: Dialogue
    sampler: Sampler
    actors: Actors
    stop: hosts.StopRequest = dataclasses.field(default_factory=hosts.StopRequest)
    # Of the last `play`, over all hosts: actor_seconds (spent waiting for actors), restarted_episodes, and the fields
    # of the sampler's Statistics.
    statistics: Mapping[str, float] = dataclasses.field(default_factory=dict, init=False)

    def play(
        self,
        variables: Variables,
        jobs: Sequence[Job],
        temperature: float,
        skills: Callable[[Task], str] | None = None,
    ) -> list[Episode]:
        """Each host plays its share of the groups, and all return every episode, in the jobs' order."""
        mine = {index: job for index, job in enumerate(jobs) if job.group % jax.process_count() == jax.process_index()}
        with self.sampler.open(variables, temperature) as stream:
            rollout = _Rollout(self, stream, skills)
            with contextlib.suppress(Stopped):  # It is raised again below, on all hosts together.
                rollout.play(mine)
        self.stop.check()
        statistics = dataclasses.asdict(stream.statistics) | rollout.statistics()
        shares, host_statistics = zip(*hosts.exchange((rollout.finished, statistics)), strict=True)
        self.statistics = _combined(host_statistics)
        episodes = collections.ChainMap(*shares)
        return [episodes[index] for index in range(len(jobs))]


def _combined(host_statistics: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Hosts work side by side, so times and steps in sequence are those of the slowest. Other counts add up."""
    combined = {}
    for name in host_statistics[0]:
        values = [host[name] for host in host_statistics]
        combined[name] = max(values) if name.endswith(("_seconds", "_steps")) else sum(values)
    return combined


@dataclasses.dataclass
class _LiveEpisode:
    """An episode in play. Its last turn is put together from the parts below once the game has answered."""

    job: Job
    turns: list[Turn] = dataclasses.field(default_factory=list)
    seen: Observation = dataclasses.field(init=False)
    prompt_ids: np.ndarray = dataclasses.field(init=False)
    prompt_cut: bool = False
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
        self._live: dict[int, _LiveEpisode] = {}
        self._actor_seconds, self._restarts = 0.0, 0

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
                # Every actor is awaited here, so that no batch depends on how fast an actor was.
                for index in stepping:
                    self._advance(index, self._observation(index))
                progress.update(len(self.finished) - progress.n)
                responses = self._stream.collect()
                for response in responses:
                    self._act(response)
                stepping = [response.tag for response in responses]

    def statistics(self) -> dict[str, float]:
        return {"actor_seconds": self._actor_seconds, "restarted_episodes": self._restarts}

    def _observation(self, index: int) -> Observation:
        """Waits for the actor. If a game that cannot be replayed was lost, its episode begins again."""
        start = time.perf_counter()
        while True:
            try:
                seen = self._actors.result(index, lambda: self._stop.requested)
            except GameRestarted:
                self._live[index] = _LiveEpisode(self._live[index].job)
                self._restarts += 1
            else:
                self._actor_seconds += time.perf_counter() - start
                return seen

    def _advance(self, index: int, seen: Observation) -> None:
        """Completes the turn that led to `seen`, and then ends the episode or asks for its next reply."""
        live = self._live[index]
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
        stop = self._dialogue.stop_length if self._dialogue.wording.stop_strings else None
        self._stream.submit(Request(index, live.prompt_ids, seed, max_tokens, stop=stop))

    def _act(self, response: Response) -> None:
        live = self._live[response.tag]
        live.response, live.reply = response, self._dialogue.read(response.ids)
        _, action, _ = live.reply
        self._actors.act(response.tag, action)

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
        )
