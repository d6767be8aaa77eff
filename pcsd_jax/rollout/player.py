"""Plays episodes. Each advances on its own, and the actors step while the devices decode."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import jax
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from pcsd_jax.envs.protocol import Call, EpisodeFailed, Move, Observation, Reply, Task
from pcsd_jax.episodes import Episode, Turn, has_success
from pcsd_jax.errors import Stopped, UserError
from pcsd_jax.files import printable
from pcsd_jax.hardware import pod
from pcsd_jax.mixtures import part_configs
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.rollout.actors import Actors, GameRestarted
from pcsd_jax.rollout.dialogue import Dialogue
from pcsd_jax.rollout.task_source import VALIDATION, Job
from pcsd_jax.sampling.sampler import Request, Response, Sampler, Stream

_IDLE_SECONDS = 0.01  # The longest wait for any actor. On a pod, the other hosts wait with this one.
_FAILURES_TO_GIVE_UP = 256  # Play stops early once this many episodes, and most of those begun, have failed.
_ROUNDS = 4  # Agents are awaited only once one in this many live episodes waits, so that their waits overlap.
_WAIT_SECONDS = 0.2  # The player waits for agents in steps of this length.
_PATIENCE = 10  # After this many steps in which idle agents held up other episodes, a play gives up its fixed order.
_OUT_OF_ORDER = (
    "Some agents keep the others waiting, so each episode goes on as soon as it can. Results may then differ by "
    "rounding from run to run. In an async agent, run blocking calls with asyncio.to_thread."
)

Skills = Callable[[Task], str]

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Player:
    config: ConfigDict
    dialogues: Mapping[str, Dialogue]  # by the name of the part that a task comes from
    sampler: Sampler
    actors: Actors
    stop: pod.StopRequest = dataclasses.field(default_factory=pod.StopRequest)
    has_agents: bool = False  # whether some part's games make calls

    def play(
        self, variables: Variables, jobs: Sequence[Job], temperature: float, skills: Skills | None = None
    ) -> tuple[list[Episode], dict[str, float]]:
        """Each host plays its share of the groups. All return every episode, in the jobs' order, and statistics."""
        mine = {index: job for index, job in enumerate(jobs) if job.group % jax.process_count() == jax.process_index()}
        with self.sampler.open(variables, temperature) as stream:
            rollout = _Rollout(self, stream, mine, skills)
            with contextlib.suppress(Stopped):  # It is raised again below, on all hosts together.
                rollout.play()
        self.stop.check()
        own = dataclasses.asdict(stream.statistics) | {"waiting_seconds": rollout.waiting_seconds}
        shares, restarts, by_host = zip(*pod.exchange((rollout.ended, rollout.restarts, own)), strict=True)
        busiest = {name: max(host[name] for host in by_host) for name in own}  # Hosts work side by side.
        ended = collections.ChainMap(*shares)
        episodes = [ended[index] for index in range(len(jobs))]
        if not (jobs and jobs[0].is_spare):
            _check_failures(episodes)
        if (
            jobs and jobs[0].seed[0] == VALIDATION
        ):  # A part's failures take the lowest score of those that did not fail.
            for source in dict.fromkeys(job.task.source for job in jobs):
                _check_failures([episode for episode in episodes if episode.task.source == source])
        return _count_failures_as_losses(episodes), busiest | {"restarted_episodes": sum(restarts)}


class _Rollout:
    """One host's part of one `play`. An episode is known by the index of its job."""

    def __init__(self, player: Player, stream: Stream, jobs: Mapping[int, Job], skills: Skills | None) -> None:
        self.ended: dict[int, Episode] = {}
        self.waiting_seconds, self.restarts = 0.0, 0
        self._configs, self._dialogues, self._actors = part_configs(player.config), player.dialogues, player.actors
        self._stream, self._jobs, self._skills, self._stop = stream, jobs, skills, player.stop
        self._live: dict[int, Generator[Any, Any, Episode]] = {}
        self._groups = collections.defaultdict[int, list[int]](list)
        for index, job in jobs.items():
            self._groups[job.group].append(index)
        self._scoring: dict[tuple[str, int], list[int]] = {}  # the episodes of each group that an actor is scoring
        self._failed, self._has_agents, self._patience = 0, player.has_agents, _PATIENCE

        # Extra episodes keep the slots full while others wait for their actors. But an extra chat would take over the
        # slot whose cache another chat needs for its next turn.
        has_chats = any(dialogue.extends_prompts for dialogue in player.dialogues.values())
        self._most_live = player.sampler.slots * (1 if has_chats else 2)
        if player.actors.threads > 1:  # Episodes then spend most of their time with the actors.
            self._most_live = max(self._most_live, player.actors.processes * player.actors.threads)

    def play(self) -> None:
        """Launches the devices' work, takes the games' observations meanwhile, and hands the responses to the games."""
        unstarted = collections.deque(self._jobs)
        stepping: list[int] = []  # the episodes that wait for an observation
        with tqdm(total=len(self._jobs), desc="playing", unit="episode", leave=False, disable=None) as progress:
            while (unstarted or self._live) and not self._stop.requested:
                while unstarted and len(self._live) < self._most_live:
                    index = unstarted.popleft()
                    self._actors.start(index, self._jobs[index].task)
                    self._begin(index)
                    stepping.append(index)
                self._stream.launch()
                observed = {index for index in self._due(stepping) if self._observe(index)}
                stepping = [index for index in stepping if index not in observed]
                for response in self._stream.collect():
                    self._live[response.tag].send(response)
                    stepping.append(response.tag)
                # No batch depends on a group's scores, so they can be taken whenever they arrive.
                for name in self._actors.arrived(list(self._scoring), 0) if self._scoring else ():
                    self._take_scores(name)
                if self._failed >= max(_FAILURES_TO_GIVE_UP, (len(self.ended) + len(self._live)) // 2 + 1):
                    _check_failures(list(self.ended.values()))
                progress.update(len(self.ended) - progress.n)
        while self._scoring and not self._stop.requested:
            self._take_scores(next(iter(self._scoring)))

    def _episode(self, index: int, job: Job) -> Generator[Any, Any, Episode]:
        """Plays one episode. Each `yield` waits for what the line before it asked of the game or the sampler."""
        config, dialogue = self._configs[job.task.source], self._dialogues[job.task.source]
        skills = self._skills(job.task) if self._skills else ""
        seen: Observation = yield
        turns, metrics = list[Turn](), dict(seen.metrics)
        for number in itertools.count(1):  # An agent's calls that become no turn count toward the limit too.
            is_last, call = number >= config.env.max_turns, seen.call or Call("")
            try:
                prompt_ids, prompt_cut = dialogue.task_prompt(job.task, turns, seen, skills)
            except UserError as error:
                if seen.call is None:
                    raise
                self._actors.act(index, Move("", is_last=is_last, refusal=error))
                result: Observation = yield True  # It waits for its game again, and not for the sampler.
            else:
                seed = (*job.seed, len(turns)) if call.is_trained else (*job.seed, len(turns), number)
                most, stop = config.rollout.max_response_tokens, functools.partial(dialogue.stop_length, also=call.stop)
                rule = stop if dialogue.prompt_format.stop_strings or call.stop else None
                self._stream.submit(Request(index, prompt_ids, seed, min(call.max_tokens or most, most), stop=rule))
                response: Response = yield

                text, action, valid_format = (dialogue.read_for_agent if seen.call else dialogue.read)(response.ids)
                is_cut = int(response.ids[-1]) not in dialogue.chat.end_ids and stop(response.ids) is None
                self._actors.act(index, Move(action, text, response.ids.tolist(), is_last, is_cut, len(prompt_ids)))
                result = yield

                turn = Turn(
                    observation=seen.text,
                    prompt_ids=prompt_ids,
                    response_ids=response.ids,
                    sampler_logp=response.logp,
                    entropy=response.entropy,
                    response=text,
                    action=action,
                    valid_format=valid_format,
                    admissible=result.accepted,
                    prompt_cut=prompt_cut,
                    response_cut=is_cut,
                    reward=result.reward,
                    privileged=call.privileged,
                )
                turns += [turn] if call.is_trained else []
            metrics.update(result.metrics)
            if result.done or is_last:
                break
            seen = result
        return self._judged(Episode(job.task, job.group, seen.goal, tuple(turns), metrics=metrics), result)

    def _judged(self, episode: Episode, last: Observation) -> Episode:
        """Gives the episode the outcome of its last observation, and its reward."""
        settings, score = self._configs[episode.task.source].reward, last.score or 0.0
        outcome = score if settings.signal == "score" or last.won is None else last.won
        return dataclasses.replace(
            episode,
            last_observation=last.text,
            won=last.won,
            score=score,
            reward=settings.win * outcome + sum(turn.reward for turn in episode.turns),
            unscored=last.score is None,
        )

    def _begin(self, index: int) -> None:
        self._live[index] = self._episode(index, self._jobs[index])
        next(self._live[index])

    def _due(self, stepping: list[int]) -> list[int]:
        """Returns the episodes whose observations to take now.

        Timing has no say, so that a run repeats exactly, unless rollout.threads is above 1 or agents wait for long.
        """
        is_sampling = len(self._live) > len(stepping)
        if self._actors.threads == 1 and self._patience:
            if self._has_agents and _ROUNDS * len(stepping) < len(self._live):
                return []
            if not self._has_agents or self._all_arrive(stepping, is_sampling):
                return stepping
        return self._timed(self._actors.arrived, stepping, 0 if is_sampling else _IDLE_SECONDS)

    def _all_arrive(self, stepping: list[int], is_sampling: bool) -> bool:
        """Waits for all these episodes, but gives up once they have kept others waiting for too long."""
        while len(ready := self._actors.arrived(stepping, 0)) < len(stepping) and not self._stop.requested:
            if self._timed(self._actors.idle_before_all, stepping, _WAIT_SECONDS) and (ready or is_sampling):
                self._patience -= 1
            if not self._patience:
                self._actors.note(_OUT_OF_ORDER)
                return False
        return True

    def _observe(self, index: int) -> bool:
        """Gives the episode its game's next observation. Returns False if it must wait for another."""
        try:
            return not self._live[index].send(self._timed(self._actors.result, index, lambda: self._stop.requested))
        except GameRestarted:
            self._begin(index)
            self.restarts += 1
            return False
        except StopIteration as end:
            self.ended[index] = end.value
        except EpisodeFailed as failure:
            self._fail(index, failure)
        del self._live[index]
        self._actors.finish(index)
        self._score_if_complete(self._jobs[index])
        return True

    def _score_if_complete(self, job: Job) -> None:
        """Sends the job's group to the environment's `score_group`, if it has one and all the episodes have ended."""
        members = self._groups[job.group]
        if self._actors.scores_groups(job.task) and all(index in self.ended for index in reversed(members)):
            members = [index for index in members if not self.ended[index].failure]
            last_turns = [self.ended[index].turns[-1] for index in members]
            if replies := [Reply(x.response, x.response_ids.tolist(), x.response_cut) for x in last_turns]:
                self._scoring["group", job.group] = members
                self._actors.score_group(("group", job.group), job.task, replies)

    def _take_scores(self, name: tuple[str, int]) -> None:
        members = self._scoring.pop(name)
        try:
            observations = self._timed(self._actors.result, name, lambda: self._stop.requested)
        except EpisodeFailed as failure:
            for index in members:
                self._fail(index, failure)
        else:
            for index, last in zip(members, observations, strict=True):
                episode = self.ended[index]
                *turns, turn = episode.turns
                turns.append(dataclasses.replace(turn, reward=turn.reward + last.reward))
                episode = dataclasses.replace(episode, turns=tuple(turns), metrics={**episode.metrics, **last.metrics})
                self.ended[index] = self._judged(episode, last)
        self._actors.finish(name)

    def _fail(self, index: int, failure: EpisodeFailed) -> None:
        job = self._jobs[index]
        self.ended[index] = Episode(job.task, job.group, failure=printable(str(failure), 1000) or "It failed.")
        self._failed += 1

    def _timed(self, wait: Callable, *arguments: Any) -> Any:
        start = time.perf_counter()
        try:
            return wait(*arguments)
        finally:
            self.waiting_seconds += time.perf_counter() - start


def _check_failures(episodes: Sequence[Episode]) -> None:
    failed = [episode for episode in episodes if episode.failure]
    if 2 * len(failed) > len(episodes):
        raise UserError(f"Most episodes failed: {len(failed)} of {len(episodes)}. {_causes(failed)}")


def _count_failures_as_losses(episodes: list[Episode]) -> list[Episode]:
    """Names the failed episodes, and gives them the worst outcome, so that a failure can never raise a mean."""
    failed = [episode for episode in episodes if episode.failure]
    if not failed:
        return episodes
    log.warning("%d of %d episodes failed, and count as lost. %s", len(failed), len(episodes), _causes(failed))
    worst: dict[str, dict[str, Any]] = {}
    for source in {episode.task.source for episode in failed}:
        peers = [episode for episode in episodes if episode.task.source == source]
        worst[source] = {
            "won": False if has_success(peers) else None,
            "score": min(episode.score for episode in peers),
            "reward": min(episode.reward for episode in peers),
        }
    return [dataclasses.replace(x, **worst[x.task.source]) if x.failure else x for x in episodes]


def _causes(failed: Sequence[Episode]) -> str:
    """Names the first few tasks, and the first one's cause."""
    ids = list(dict.fromkeys(repr(episode.task.id) for episode in failed))
    return f"Their tasks are {', '.join(ids[:5])}{', ...' * (len(ids) > 5)}. The first: {failed[0].failure}"
