"""Gives a workload to the real scheduler and packer, with no device behind them."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pcsd_jax.analysis.fit import AbstractRun
from pcsd_jax.analysis.forecast import Workload, packed_rows
from pcsd_jax.hardware.compiling import Call
from pcsd_jax.hardware.devices import Choices
from pcsd_jax.learning.packing import MicroBatch, Row
from pcsd_jax.sampling.sampler import Stream
from pcsd_jax.sampling.scheduler import Scheduler
from pcsd_jax.sampling.work import Decode, Request, Response, Sampled, SamplerShape, Work


class DryStream:
    """Acts as a `Stream` in which every response has `max_tokens` ids, made up from its seed."""

    def __init__(self, shape: SamplerShape, choices: Choices, devices: int) -> None:
        self._scheduler = Scheduler(shape, choices, devices)
        self.statistics = self._scheduler.statistics
        self.launched: list[Work] = []  # the work of the last launch

    def submit(self, request: Request) -> None:
        self._scheduler.submit(request)

    def launch(self) -> None:
        self.launched = list(self._scheduler.plan())

    def collect(self) -> list[Response]:
        work = self.launched[-1] if self.launched else None
        if not isinstance(work, Decode):
            return []
        steps = np.arange(self._scheduler.shape.sync_tokens)
        ids = (work.key[:, :1] + work.position[:, None] + steps) % 1000
        ids = np.where(steps < work.budget[:, None], ids, -1)
        return self._scheduler.finish(Sampled(ids, np.zeros(ids.shape), np.zeros(ids.shape), work.budget <= len(steps)))


def play(stream: Stream | DryStream, episodes: Sequence[list[Row]], slots: int) -> Iterator[None]:
    """Asks for the episodes' responses as the `Player` would, and yields after each launch.

    An episode's next request comes one visit to the host after its response, which is the time that its actor has.
    """
    unstarted = collections.deque(enumerate(episodes))
    live: dict[int, collections.deque[Row]] = {}
    stepping: list[int] = []
    while unstarted or live:
        while unstarted and len(live) < 2 * slots:
            index, episode = unstarted.popleft()
            live[index] = collections.deque(episode)
            stepping.append(index)
        stream.launch()
        yield
        for index in stepping:
            if live[index]:
                row = live[index].popleft()
                stream.submit(Request(index, row.prompt_ids, (index, len(live[index])), len(row.response_ids)))
            else:
                del live[index]
        stepping = [response.tag for response in stream.collect()]


class Launch(NamedTuple):
    """One call of a program. `work` is what the scheduler or the packer gave it, if anything."""

    phase: str
    call: Call
    work: Work | MicroBatch | None = None


def schedule(run: AbstractRun, workload: Workload) -> Iterator[Launch]:
    """Yields the calls of an update on the first host, which has the most groups to play."""
    config, sampler, packer = run.plan.config, run.programs.sampler, run.programs.learner.collator.packer
    calls: dict[str, list[Call]] = collections.defaultdict(list)
    for call in run.programs.calls:
        calls[call.name].append(call)

    stream = DryStream(sampler.shape, sampler.local.choices, len(sampler.local.devices))
    own = [x for index, x in enumerate(workload.episodes) if index // config.rollout.group_size % sampler.hosts == 0]
    for work in (work for _ in play(stream, own, sampler.slots) for work in stream.launched):
        shapes, size = calls[type(work).__name__.lower()], sampler.hosts * len(work[0])
        call = next(call for call in shapes if any(type(x) is type(work) and len(x[0]) == size for x in call.arguments))
        yield Launch("decode" if isinstance(work, Decode) else "prefill", call, work)

    for program, rows in packed_rows(run, workload):
        phase = "step" if program == "accumulate" else program
        yield from (Launch(phase, calls[program][packer.shapes.index(x.shape)], x) for x in packer.split(rows))
        if phase == "step":
            yield from (Launch(phase, calls[name][0]) for name in ("zero sums", "apply"))
