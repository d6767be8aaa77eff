"""Our side of update.py: the trainer's own stages, held to a fixed schedule."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from fixed_schedule import Schedule
from measuring import jax_clock, matmul_rate, response_lengths, warm_heap
from update_work import Side, Work

from pcsd_jax.episodes import turns_of
from pcsd_jax.hardware.devices import compiler_options, start_jax
from pcsd_jax.learning.packing import Row
from pcsd_jax.learning.samples import minibatches
from pcsd_jax.model.folder import find_folder
from pcsd_jax.rollout.task_source import ROW_ORDER
from pcsd_jax.settings import restore_config
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.plan import Plan
from pcsd_jax.training.programs import initial_snapshot
from pcsd_jax.training.trainer import open_trainer

BASELINE_CPU_TOKENS = 2048  # PyTorch's micro-batch on a CPU, unless train.micro_tokens is set.


def jax_matmul_rate(plan: Plan) -> float:
    layout = plan.layout
    product = jax.jit(jnp.matmul, compiler_options=compiler_options(layout.platform))

    def multiplier(size: int) -> Callable[[], Any]:
        x = jnp.asarray(np.random.default_rng(0).standard_normal((size, size), np.float32), plan.compute.dtype)
        return lambda: product(x, x).block_until_ready()

    on_cpu = layout.platform == "cpu"
    return matmul_rate(multiplier, on_cpu) * (1 if on_cpu else len(layout.devices))


def run(fields: dict, turn_counts: list[int], mean_tokens: int, compared: bool) -> tuple[Side, Work]:
    start_jax()
    config = restore_config(fields)
    one_device = compared and jax.default_backend() != "tpu"  # The baseline has only one.
    experiment = set_up(config, jax.devices()[:1] if one_device else None)
    plan, max_response = experiment.plan, config.rollout.max_response_tokens
    counts = turn_counts * config.rollout.tasks
    lengths = np.split(response_lengths(sum(counts), mean_tokens, max_response), np.cumsum(counts)[:-1])
    now = initial_snapshot(plan, experiment.method, experiment.tensors)

    with open_trainer(experiment) as trainer:
        warm_heap()
        clock = jax_clock()
        # The stage that scores has three parts, which are timed apart.
        trainer.teacher.score = clock.phase("teacher")(trainer.teacher.score)
        scorer = trainer.programs.teacher
        scorer.read_prefix = clock.phase("skills")(scorer.read_prefix)
        endless = plan.sampler(plan.model(experiment.chat.size), (), experiment.max_prompt(), max_response)
        trainer = dataclasses.replace(trainer, player=Schedule(trainer.player, endless, lengths, clock).player())

        with clock.phase("generation"):
            episodes = trainer.play(now).episodes
        # Every group has wins and losses, so that no advantage is zero.
        episodes = [dataclasses.replace(x, reward=config.reward.win * (i % 2)) for i, x in enumerate(episodes)]
        update = trainer.begin(now)
        with clock.phase("reference"):
            episodes = trainer.score(now, episodes, update)
        with clock.phase("training"):
            metrics = trainer.step(now, episodes, trainer.credit(episodes, update))[0].metrics

    layout, on_cpu = plan.layout, plan.layout.platform == "cpu"
    hardware = f"{os.cpu_count()} cores" if on_cpu else f"{len(layout.devices)} × {layout.devices[0].device_kind}"
    results = metrics["loss/total"], metrics["grad_norm"], metrics["hardware/computed_per_token"]
    return Side(dict(clock.seconds), *results, jax_matmul_rate(plan)), Work(
        config=fields,
        folder=find_folder(config.model.path),
        spec=plan.spec,
        known_ids=experiment.chat.size,
        episodes=episodes,
        skills=[experiment.chat.prefix(experiment.skills_for(x.task)) for x in episodes for _ in x.turns],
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
