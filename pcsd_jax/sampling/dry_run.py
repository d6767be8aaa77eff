"""The real scheduler without devices or weights, for counting the work that some requests would take."""

import numpy as np

from pcsd_jax.hardware.choices import Choices
from pcsd_jax.sampling.requests import Request, Response
from pcsd_jax.sampling.scheduler import Scheduler
from pcsd_jax.sampling.shape import SamplerShape
from pcsd_jax.sampling.work import Decode, Sampled, Work

MADE_UP_IDS = 1000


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
        ids = (work.key[:, :1] + work.position[:, None] + steps) % MADE_UP_IDS
        ids = np.where(steps < work.budget[:, None], ids, -1)
        return self._scheduler.finish(Sampled(ids, np.zeros(ids.shape), np.zeros(ids.shape), work.budget <= len(steps)))
