"""Our side of update.py: the trainer's own stages, held to a fixed schedule so that every run does the same work.

Each response has a given length, and each episode a given number of turns. The actions are seeded choices among the
admissible ones, whatever the model wrote, so that the prompts of a group diverge as they do in training.
"""

import contextlib
import dataclasses
import os
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from measuring import Clock, jax_clock, jax_matmul_rate, response_lengths, warm_heap
from update_work import Side, Work

from pcsd_jax.envs.protocol import Observation, Task
from pcsd_jax.episodes import turns_of
from pcsd_jax.hardware.devices import start_jax
from pcsd_jax.learning.packing import Row
from pcsd_jax.learning.samples import minibatches
from pcsd_jax.model.folder import find_folder
from pcsd_jax.rollout.player import Player
from pcsd_jax.rollout.task_source import ROW_ORDER
from pcsd_jax.sampling.sampler import Request, Response, Sampler
from pcsd_jax.settings import restore_config
from pcsd_jax.training.trainer import Trainer

BASELINE_CPU_TOKENS = 2048  # PyTorch's micro-batch on a CPU, unless train.micro_tokens is set.


def run(fields: dict, turn_counts: list[int], mean_tokens: int, compared: bool) -> tuple[Side, Work]:
    start_jax()
    config = restore_config(fields)
    one_device = compared and jax.default_backend() != "tpu"  # The baseline has only one.
    max_response = config.rollout.max_response_tokens
    counts = turn_counts * config.rollout.tasks
    lengths = np.split(response_lengths(sum(counts), mean_tokens, max_response), np.cumsum(counts)[:-1])

    with Trainer(config, jax.devices()[:1] if one_device else None) as trainer:
        plan, environments = trainer.experiment.plan, trainer.environments
        warm_heap()
        clock = jax_clock()
        # The stage that scores has three parts, which are timed apart.
        trainer.teacher.score = clock.phase("teacher")(trainer.teacher.score)
        scorer = trainer.programs.teacher
        scorer.read_prefix = clock.phase("skills")(scorer.read_prefix)
        max_prompt = trainer.programs.sampler.shape.max_prompt
        endless = plan.sampler(plan.model(environments.chat.size), (), max_prompt, max_response)
        trainer.player = Schedule(trainer.player, endless, lengths, clock).player()

        with clock.phase("generation"):
            episodes = trainer.play()
        # Every group has wins and losses, so that no advantage is zero.
        episodes = [dataclasses.replace(x, reward=config.reward.win * (i % 2)) for i, x in enumerate(episodes)]
        with clock.phase("reference"):
            episodes = trainer.score(episodes)
        with clock.phase("training"):
            metrics = trainer.step(episodes)

    layout, on_cpu = plan.layout, plan.layout.platform == "cpu"
    hardware = f"{os.cpu_count()} cores" if on_cpu else f"{len(layout.devices)} × {layout.devices[0].device_kind}"
    results = metrics["loss/total"], metrics["grad_norm"], metrics["hardware/computed_per_token"]
    rate = jax_matmul_rate(plan) * (1 if on_cpu else len(layout.devices))
    return Side(dict(clock.seconds), *results, rate), Work(
        config=fields,
        folder=find_folder(config.model.path),
        spec=plan.spec,
        known_ids=environments.chat.size,
        episodes=episodes,
        skills=[environments.chat.prefix(environments.skills_for(x.task)) for x in episodes for _ in x.turns],
        minibatches=minibatches(
            [Row(x.prompt_ids, x.response_ids) for x in turns_of(episodes)],
            config.train.minibatch_rows,
            (ROW_ORDER, config.seed, 1),
        ),
        platform=layout.platform,
        hardware=f"{hardware}, {plan.compute.dtype}",
        dtype=str(plan.compute.dtype),
        micro_tokens=config.train.micro_tokens or (BASELINE_CPU_TOKENS if on_cpu else plan.micro_tokens),
        recomputes_layers=plan.compute.remat == "full",
    )


class Schedule:
    """Stands in for a player's sampler, actors and dialogue. `lengths[episode][turn]` is a response's length."""

    def __init__(self, player: Player, sampler: Sampler, lengths: Sequence[np.ndarray], clock: Clock) -> None:
        """`sampler` must have no end tokens, so that only the schedule ends a response."""
        self._player, self._sampler, self._lengths, self._clock = player, sampler, lengths, clock
        self._choosers = [random.Random(episode) for episode in range(len(lengths))]
        self._seen: dict[int, list[Observation]] = {}
        self._episode_of: dict[int, int] = {}  # by the id() of a response's array

    def player(self) -> Player:
        real = self._player
        return dataclasses.replace(
            real,
            sampler=_Replacing(self._sampler, open=self._open),
            actors=_Replacing(real.actors, start=self._start, act=self._act, result=self._result),
            dialogues={"": _Replacing(real.dialogues[""], read=self._read)},
        )

    @contextlib.contextmanager
    def _open(self, *arguments: Any) -> Iterator[Any]:
        def submit(request: Request) -> None:
            turn = len(self._seen[request.tag]) - 1
            stream.submit(dataclasses.replace(request, max_tokens=int(self._lengths[request.tag][turn])))

        def collect() -> list[Response]:
            responses = stream.collect()
            self._episode_of = {id(response.ids): response.tag for response in responses}
            return responses

        with self._sampler.open(*arguments) as stream:
            yield _Replacing(stream, submit=submit, collect=collect)

    def _read(self, ids: np.ndarray) -> tuple[str, str, bool]:
        text, _, valid_format = self._player.dialogues[""].read(ids)
        episode = self._episode_of[id(ids)]
        return text, self._choosers[episode].choice(self._seen[episode][-1].admissible), valid_format

    def _start(self, episode: int, task: Task) -> None:
        self._seen[episode] = []
        self._ask(self._player.actors.start, episode, task)

    def _act(self, episode: int, action: str) -> None:
        self._ask(self._player.actors.act, episode, action)

    def _ask(self, request: Callable[..., None], episode: int, argument: Task | str) -> None:
        """Waits for the reply at once, with the device idle, so that no model work hides in the environment's time."""
        with self._clock.phase("environment"):
            request(episode, argument)
            self._seen[episode].append(self._player.actors.result(episode, lambda: 0))

    def _result(self, episode: int, stop_signal: Any) -> Observation:
        seen = self._seen[episode]
        return dataclasses.replace(seen[-1], done=len(seen) > len(self._lengths[episode]))


class _Replacing:
    """An object with some of its methods replaced."""

    def __init__(self, original: Any, **methods: Callable) -> None:
        self._original = original
        vars(self).update(methods)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
