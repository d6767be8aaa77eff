"""A roofline: each call takes as long as its FLOPs or its bytes, whichever is slower, and then waits for the links."""

import collections
import math
from collections.abc import Iterable, Mapping

from ml_collections import ConfigDict

from pcsd_jax.fit.costs import Cost
from pcsd_jax.hardware.peaks import Peak

# These are assumptions, which no accelerator has confirmed. The first also stands for all that is no matrix product.
FLOPS_SHARE, BANDWIDTH_SHARE, LINKS_SHARE = 0.55, 0.7, 0.7
COLLECTIVE_SECONDS = 1e-5  # to start one


def seconds_by_limit(calls: Iterable[Cost], peak: Peak) -> dict[str, float]:
    """The calls' seconds by what limits them (compute, memory or links), the largest part first."""
    seconds: dict[str, float] = collections.defaultdict(float)
    for cost in calls:
        compute, memory = cost.flops / (FLOPS_SHARE * peak.flops), cost.bytes / (BANDWIDTH_SHARE * peak.bandwidth)
        seconds["compute" if compute > memory else "memory"] += max(compute, memory)
        seconds["links"] += cost.sent / (LINKS_SHARE * peak.links) + cost.collectives * COLLECTIVE_SECONDS
    return {limit: part for limit, part in sorted(seconds.items(), key=lambda item: -item[1]) if part}


def hours_of_run(seconds: Mapping[str, float], config: ConfigDict) -> float:
    """If every update takes these seconds, by phase. Validation is priced as more of the same rollouts."""
    updates = config.train.updates
    validations = 1 + math.ceil(updates / (config.eval.every or max(updates, 1)))
    rollouts = validations * config.eval.episodes / (config.rollout.tasks * config.rollout.group_size)
    return (updates * sum(seconds.values()) + rollouts * (seconds["prefill"] + seconds["decode"])) / 3600
