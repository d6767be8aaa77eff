"""Counts an update's FLOPs and bytes, by giving a workload to the real scheduler and packer. No device is used."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pcsd_jax.fit.compile_ahead import AbstractRun
from pcsd_jax.fit.workload import Workload, play
from pcsd_jax.hardware.compiling import bytes_on_device
from pcsd_jax.learning.packing import Row
from pcsd_jax.learning.samples import minibatches
from pcsd_jax.model.memory import byte_count, memory_shapes
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.sampling.dry_run import DryStream
from pcsd_jax.sampling.work import Decode, Prefill
from pcsd_jax.setup.memory import parameter_count


class Cost(NamedTuple):
    """Of one call of a program, on the device that has the most to do."""

    flops: float
    bytes: float  # of weights, gradients and the cache, read or written; activations are not counted
    sent: float = 0  # bytes, to other devices
    collectives: float = 0


def count_costs(run: AbstractRun, workload: Workload) -> dict[str, list[Cost]]:
    """The calls of each phase, in the order of an update."""
    plan, programs = run.plan, {call.name for call in run.programs.calls}
    rows: list[Row] = []
    by_skills: dict[bytes, list[Row]] = collections.defaultdict(list)
    for turns, skills in zip(workload.episodes, workload.skills, strict=True):
        rows += turns
        by_skills[skills.tobytes()] += turns

    costs = _sampling(run, workload)
    for name in ("reference", "old log-probs"):
        if name in programs:
            costs[name] = list(_forward_passes(run, name, plan.spec, rows))
    if "teacher" in programs:
        spec, prefix = plan.teacher_spec or plan.spec, len(workload.skills[0])
        costs["teacher"] = [x for own in by_skills.values() for x in _forward_passes(run, "teacher", spec, own, prefix)]
    steps = minibatches(rows, plan.config.train.minibatch_rows, (0,)) * plan.config.train.epochs
    return costs | {"step": [x for members in steps for x in _step(run, [rows[index] for index in members])]}


def forward_flops(spec: ModelSpec, tokens: float, scored: float, pairs: float) -> float:
    """`scored` of the tokens get logits, and attention compares `pairs` of a query and a key."""
    table = spec.vocab * spec.width
    layers = parameter_count(spec) - table * (1 if spec.tied else 2)
    return 2 * (layers * tokens + table * scored) + 4 * spec.attention_layers * spec.heads * spec.head_size * pairs


def _sampling(run: AbstractRun, workload: Workload) -> dict[str, list[Cost]]:
    """Of the first host, which has the most groups to play."""
    sampler, spec, group_size = run.programs.sampler, run.plan.spec, run.plan.config.rollout.group_size
    shape, devices = sampler.shape, len(sampler.local.devices)
    weights = bytes_on_device(run.arguments("decode")[0])
    states, with_a_position = (byte_count(memory_shapes(spec, count, run.plan.compute.dtype)) for count in (0, 1))
    collectives = 2 * spec.layers if devices > 1 else 0  # Each MLP gathers all devices' tokens, and scatters its sum.

    def cost(tokens: float, scored: float, pairs: float, read: float, steps: int = 1) -> Cost:
        sent = collectives * (devices - 1) * tokens * spec.width * run.plan.compute.dtype.itemsize
        # A recurrent state is read and written once for each decoded token, and for each chunk of a prefill.
        cache = read * (with_a_position - states) + 2 * states * (scored or tokens / shape.chunk)
        one_step = forward_flops(spec, tokens, scored, pairs), weights + cache, sent, collectives
        return Cost(*(steps * x for x in one_step))

    def busiest(by_row: np.ndarray) -> float:
        return float(by_row.reshape(devices, -1).sum(axis=1).max())

    costs: dict[str, list[Cost]] = {"prefill": [], "decode": []}
    stream = DryStream(shape, sampler.local.choices, devices)
    own = [x for index, x in enumerate(workload.episodes) if index // group_size % sampler.hosts == 0]
    for _ in play(stream, own, sampler.slots):
        for work in stream.launched:
            if isinstance(work, Prefill):
                read = busiest(work.start + work.length)
                costs["prefill"].append(cost(work.ids.size / devices, 0, read * shape.chunk, read))
            elif isinstance(work, Decode):
                steps, width = min(shape.sync_tokens, int(work.budget.max())), len(work.slot) / devices
                read = busiest(np.where(work.budget > 0, work.position + steps / 2, 0))
                costs["decode"].append(cost(width, width, read, read, steps))
    return costs


def _forward_passes(
    run: AbstractRun, program: str, spec: ModelSpec, rows: Sequence[Row], prefix: int = 0
) -> Iterator[Cost]:
    """One for each micro-batch, padding included."""
    weights, devices = parameter_count(spec) * run.plan.compute.dtype.itemsize, len(run.plan.layout.devices)
    # A scorer may hold a whole copy of the weights. Otherwise fsdp gathers them again for each micro-batch.
    gathers = run.plan.layout.is_sharded and (
        program == "accumulate" or bytes_on_device(run.arguments(program)[0]) < weights
    )
    sent, collectives = (weights * (devices - 1) / devices, spec.layers) if gathers else (0, 0)
    for batch in run.programs.learner.feeder.packer.split(rows):
        scored = max(sum(len(row.response_ids) for row in members) for members in batch.bins)
        pairs = max(sum(row.length * (prefix + row.length / 2) for row in members) for members in batch.bins)
        yield Cost(forward_flops(spec, batch.shape.tokens, scored, pairs), weights, sent, collectives)


def _step(run: AbstractRun, rows: Sequence[Row]) -> Iterator[Cost]:
    """A mini-batch's gradients, and then the optimiser."""
    plan, (state, sums, _) = run.plan, run.arguments("apply")
    devices, gradient = len(plan.layout.devices), bytes_on_device(sums)
    # Forward, the inputs' gradients, the weights' unless they are frozen, and forward again under full remat.
    passes = 2 + (not plan.compute.lora_rank) + (plan.compute.remat == "full")
    # fsdp gathers the weights twice, and sums the gradient of each micro-batch. pmap sums once, in the optimiser.
    scattered = gradient * (devices - 1) if plan.layout.is_sharded else 0
    for x in _forward_passes(run, "accumulate", plan.spec, rows):
        yield Cost(passes * x.flops, passes * x.bytes + 2 * gradient, 2 * x.sent + scattered, 3 * x.collectives)
    if run.programs.learner.targets:  # A divergence takes both heads forward twice, and the student's backward.
        widths = 4 * plan.spec.width + 2 * (plan.teacher_spec or plan.spec).width
        yield Cost(2 * widths * plan.spec.vocab * sum(len(row.response_ids) for row in rows) / devices, 0)
    summed = 0 if plan.layout.is_sharded else 2 * gradient * (devices - 1) / devices
    yield Cost(0, 2 * bytes_on_device(state) + 2 * gradient, summed)
