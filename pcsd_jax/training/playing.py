"""Starts the actors and gives a player, for training and for playing without it."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from pcsd_jax.hardware.pod import StopRequest
from pcsd_jax.rollout.actors import Actors
from pcsd_jax.rollout.player import Player
from pcsd_jax.sampling.draw import NO_TRUNCATION, Truncation
from pcsd_jax.sampling.sampler import Sampler
from pcsd_jax.training.experiment import Experiment

MOST_ACTORS = 32


def playing_sampler(
    experiment: Experiment, shown_skills: Sequence[str] = (), truncation: Truncation = NO_TRUNCATION
) -> Sampler:
    """For playing without training, with a student that may be shown any of these skills."""
    experiment.check_kernels()
    plan, chat, max_response = experiment.plan, experiment.chat, experiment.config.rollout.max_response_tokens
    return plan.sampler(
        plan.model(chat.size), chat.end_ids, experiment.max_prompt(shown_skills), max_response, truncation
    )


@contextlib.contextmanager
def open_player(experiment: Experiment, sampler: Sampler, stop: StopRequest | None = None) -> Iterator[Player]:
    """The actors end with the block."""
    env = experiment.config.env
    processes = env.actors or min(os.cpu_count() or 1, MOST_ACTORS, sampler.slots)
    with Actors(env.name, experiment.env_options, processes, env.timeout, experiment.config.rollout.threads) as actors:
        yield Player(experiment.config, experiment.dialogue, sampler, actors, stop or StopRequest())
