"""Estimates an update's seconds on a TPU: each compiled program's time, times its calls."""

import collections
import dataclasses
import logging
import math
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.fit.compile_ahead import Rehearsal
from pcsd_jax.fit.usage import Usage, Use
from pcsd_jax.hardware.hlo import Operation, parse
from pcsd_jax.hardware.timing import Seconds, Timer, Work, hbm_bytes
from pcsd_jax.model.attention.tpu import QUERY_TILE

log = logging.getLogger(__name__)

ROLLOUT = ("prefill", "decode")
# The matrix products that each attention kernel computes for a tile, by a part of its name.
PRODUCTS = {"forward_kernel": 2, "query_gradient_kernel": 3, "key_gradient_kernel": 4}


@dataclasses.dataclass(frozen=True)
class Forecast:
    phases: dict[str, Seconds]  # of one update

    def seconds(self) -> dict[str, float]:
        by_phase = {phase: sum(causes.values()) for phase, causes in self.phases.items()}
        return by_phase | {"total": sum(by_phase.values())}

    def limits(self, phase: str) -> list[tuple[str, float]]:
        """The phase's seconds by what limits them (compute, memory or links), the largest part first."""
        by_limit: dict[str, float] = collections.defaultdict(float)
        for cause, seconds in self.phases[phase].items():
            by_limit[cause.limit] += seconds
        return sorted(by_limit.items(), key=lambda item: -item[1])

    def hours(self, config: ConfigDict) -> float:
        """Of the whole run, if every update is like this one. Validation is priced as more of the same rollouts."""
        seconds, updates = self.seconds(), config.train.updates
        validations = 1 + math.ceil(updates / (config.eval.every or max(updates, 1)))
        rollouts = config.eval.episodes / (config.rollout.tasks * config.rollout.group_size)
        return (updates * seconds["total"] + validations * rollouts * sum(seconds[x] for x in ROLLOUT)) / 3600


def forecast(rehearsal: Rehearsal, usage: Usage) -> Forecast:
    phases: dict[str, Seconds] = {phase: collections.defaultdict(float) for phase in ROLLOUT}
    for stage in rehearsal.stages:
        phase = phases.setdefault(stage.phase, collections.defaultdict(float))
        if uses := usage[stage.call.name]:
            text = stage.call.compile().as_text()
            for cause, seconds in price(text, rehearsal.plan.layout.devices[0].device_kind, uses).items():
                phase[cause] += seconds
    return Forecast(phases)


def price(hlo: str, device_kind: str, uses: Sequence[Use]) -> Seconds:
    """The seconds of all these calls, from the text of the program's largest shape.

    A smaller shape takes its share of the time, except that it waits just as long for the links: what crosses them is
    mostly weights and gradients.
    """
    sizes = [use.get("size", 1) for use in uses]
    mean = {name: float(np.average([use[name] for use in uses], weights=sizes)) for name in uses[0]}

    def trips(source: str) -> float:
        if scopes := [name for name in mean if name in source]:
            return mean[max(scopes, key=source.rfind)]  # the innermost
        log.warning("The loop %s has no known length, so the forecast counts it once.", source)
        return 1

    once = Timer(parse(hlo), device_kind, trips, lambda kernel: _kernel_work(kernel, mean)).seconds()
    calls = {"links": len(uses), "compute": sum(sizes), "memory": sum(sizes)}
    return collections.defaultdict(float, {cause: seconds * calls[cause.limit] for cause, seconds in once.items()})


def _kernel_work(kernel: Operation, use: Use) -> Work:
    if "cache_read" in use:
        cache = sum(sorted(buffer.bytes for buffer in kernel.inputs)[-2:])  # the keys and the values
        return Work(0, use["cache_read"] * cache)
    (products,) = (count for name, count in PRODUCTS.items() if name in kernel.name)
    # The queries come first among the tiled inputs: [tiles, kv_heads, heads in a group × tokens in a tile, size].
    queries = next(buffer for buffer in kernel.inputs if len(buffer.shape) == 4)
    heads_times_size = math.prod(queries.shape[1:]) / QUERY_TILE
    return Work(products * 2 * use["scores"] * heads_times_size, hbm_bytes(kernel))
