"""Forecasts an update's time, by counting the work in a seeded workload. benchmarks/counts.py checks the result.

The workload is random tokens. Its lengths are those of an early update in SDAR's published ALFWorld logs. Its shared
beginnings were measured with SmolLM2's tokenizer on 16 real games, each played 8 times with random admissible actions.
A real policy repeats itself more than that, and so shares more.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.analysis.fit import AbstractRun
from pcsd_jax.hardware.devices import Peak
from pcsd_jax.learning.packing import MicroBatch, Row
from pcsd_jax.learning.samples import minibatches
from pcsd_jax.mixtures import part_configs
from pcsd_jax.model.spec import byte_count, memory_shapes
from pcsd_jax.training.plan import SKILLS_TOKENS, parameter_count
from pcsd_jax.training.speed import forward_flops

PROMPT_SHARE = 500 / 2048  # the mean prompt, as a share of rollout.max_prompt_tokens
RESPONSE_TOKENS = 130
SKILL_TEXTS = 6

# How many tokens at the start of two prompts are the same. A group's first prompts are the same throughout.
SHARED_BY_ALL = 48  # the chat template and the instructions
SHARED_BY_GROUP = 62  # and the task
SHARED_BY_TURN = 74  # and the count of steps
SHARED_EARLY = 230  # and, in the second and third turns, the first observation

# Standard deviations of the logarithm of a length. The responses' is a guess.
TASK_SPREAD, PROMPT_SPREAD, RESPONSE_SPREAD = 0.19, 0.10, 0.4
WIN_RATE = 0.22  # of the untrained model. The other episodes run to env.max_turns.

# These are assumptions, which no accelerator has confirmed. The first also stands for all that is no matrix product.
FLOPS_SHARE, BANDWIDTH_SHARE, LINKS_SHARE = 0.55, 0.7, 0.7
KERNELS_SECONDS, COLLECTIVES_SECONDS = 3.5e-5, 2e-5  # to start the 17 or so kernels of a layer, and its two collectives


@dataclasses.dataclass(frozen=True)
class Workload:
    episodes: list[list[Row]]  # a group's episodes are neighbours
    skills: list[np.ndarray]  # for each episode, what the teacher reads first

    def describe(self) -> str:
        lengths = np.array([(len(x.prompt_ids), len(x.response_ids)) for episode in self.episodes for x in episode])
        prompt, response = lengths.mean(axis=0)
        return f"{len(lengths)} turns of {prompt:.0f} + {response:.0f} tokens"


def synthetic_workload(
    config: ConfigDict,
    vocab: int,
    prompt_tokens: int | None = None,
    response_tokens: int | None = None,
    skills_tokens: int | None = None,
) -> Workload:
    """The three lengths are means. Those not given follow from the config's caps."""
    rollout, max_turns = config.rollout, max(own.env.max_turns for own in part_configs(config).values())
    mean_prompt = prompt_tokens or PROMPT_SHARE * rollout.max_prompt_tokens
    mean_response = response_tokens or min(RESPONSE_TOKENS, rollout.max_response_tokens / 2)
    random = np.random.default_rng(0)

    def tokens(count: int) -> np.ndarray:
        return random.integers(vocab, size=count, dtype=np.int32)

    def around(mean: float, spread: float) -> float:
        return mean * random.lognormal(-(spread**2) / 2, spread)

    def text(beginning: np.ndarray, mean: float, spread: float, cap: int) -> np.ndarray:
        length = int(np.clip(round(around(mean, spread)), 1, cap))
        beginning = beginning[: length // 2]  # Short prompts must not be mostly shared.
        return np.concatenate([beginning, tokens(length - len(beginning))])

    header, library = tokens(SHARED_BY_ALL), [tokens(skills_tokens or SKILLS_TOKENS) for _ in range(SKILL_TEXTS)]
    task_scales = np.array([around(1, TASK_SPREAD) for _ in range(rollout.tasks)])
    episodes, skills = [], []
    for group, mean in enumerate(mean_prompt * task_scales / task_scales.mean()):
        task = np.concatenate([header, tokens(SHARED_BY_GROUP - SHARED_BY_ALL)])
        shared = [SHARED_EARLY if turn in (1, 2) else SHARED_BY_TURN for turn in range(max_turns)]
        beginnings = [np.concatenate([task, tokens(length - SHARED_BY_GROUP)]) for length in shared]
        first_prompt = text(task, mean, PROMPT_SPREAD, rollout.max_prompt_tokens)
        for _ in range(rollout.group_size):
            wins = random.random() < WIN_RATE
            turns = max(1, round(max_turns * random.uniform(0.2, 0.9))) if wins else max_turns
            prompts = [text(x, mean, PROMPT_SPREAD, rollout.max_prompt_tokens) for x in beginnings[1:turns]]
            episodes.append(
                [
                    Row(prompt, text(tokens(0), mean_response, RESPONSE_SPREAD, rollout.max_response_tokens))
                    for prompt in (first_prompt, *prompts)
                ]
            )
            skills.append(library[group % SKILL_TEXTS])
    return Workload(episodes, skills)


def packed_rows(run: AbstractRun, workload: Workload) -> Iterator[tuple[str, list[Row]]]:
    """Yields each list of rows that an update packs together, after the name of the program that takes it."""
    train, programs = run.plan.config.train, {call.name for call in run.programs.calls}
    turns = [turn for episode in workload.episodes for turn in episode]
    by_skills: dict[bytes, list[Row]] = collections.defaultdict(list)
    for episode, skills in zip(workload.episodes, workload.skills, strict=True):
        by_skills[skills.tobytes()] += episode
    yield from ((name, turns) for name in ("reference", "old log-probs") if name in programs)
    yield from (("teacher", group) for group in by_skills.values() if "teacher" in programs)
    for members in minibatches(turns, train.minibatch_rows, (0,)) * train.epochs:
        yield "accumulate", [turns[index] for index in members]


class Cost(NamedTuple):
    """Some work of the device that has the most to do."""

    flops: float
    bytes: float  # of weights, gradients and the cache, read or written; activations are not counted
    sent: float = 0  # bytes, to other devices
    layers: float = 0  # passes through a layer, forward or backward


def count_costs(run: AbstractRun, workload: Workload) -> dict[str, list[Cost]]:
    """Lists the work of each phase, in the order of an update."""
    layout, packer, costs = run.plan.layout, run.programs.learner.collator.packer, _sampling(run, workload.episodes)
    for program, rows in packed_rows(run, workload):
        own = costs.setdefault("step" if program == "accumulate" else program, [])
        own += [_micro_batch(run, program, batch, len(workload.skills[0])) for batch in packer.split(rows)]
        if program == "accumulate":  # The optimiser reads and writes its state and the gradient. pmap sums that here.
            state, gradient, _ = run.argument_bytes("apply")
            sent = 0 if layout.is_sharded else 2 * gradient * (1 - 1 / len(layout.devices))
            own.append(Cost(0, 2 * (state + gradient), sent))
    return costs


def _sampling(run: AbstractRun, episodes: Sequence[list[Row]]) -> dict[str, list[Cost]]:
    """Each distinct prompt is read once. Decoding lasts as long as the longest episode, or as the slots are busy."""
    plan, shape, spec = run.plan, run.programs.sampler.shape, run.plan.spec
    devices, on_host, weights = len(plan.layout.devices), len(plan.local.devices), run.argument_bytes("decode")[0]
    states, with_a_position = (byte_count(memory_shapes(spec, count, plan.compute.dtype)) for count in (0, 1))

    def cost(calls: float, rows: float, length: int, read: float) -> list[Cost]:
        """A call takes `rows` of `length` tokens, and reads and writes their recurrent states."""
        tokens, read = calls * rows * length, read / devices
        moved = calls * (weights + 2 * states * rows) + read * (with_a_position - states)
        sent = 2 * spec.layers * (on_host - 1) * tokens * spec.width * plan.compute.dtype.itemsize  # around each MLP
        flops = forward_flops(spec, tokens, tokens if length == 1 else 0, read * length)
        return [Cost(flops, moved, sent, calls * spec.layers)]

    turns = [turn for episode in episodes for turn in episode]
    prompts = np.array(list({turn.prompt_ids.tobytes(): len(turn.prompt_ids) for turn in turns}.values()))
    size, chunk, sync = shape.prefill_sizes(plan.layout.choices, on_host)[0], shape.chunk, shape.sync_tokens
    # A response takes whole visits to the host, and its episode's next prompt comes one visit later.
    visits = [sum(math.ceil(len(turn.response_ids) / sync) + 1 for turn in episode) for episode in episodes]
    steps = sync * max(*visits, (sum(visits) - len(turns)) / (devices * shape.slots))
    read = sum(len(turn.response_ids) * (turn.length + len(turn.prompt_ids)) / 2 for turn in turns)
    prefill = cost(prompts.sum() / devices / size, size / chunk, chunk, prompts @ prompts / 2 / chunk)
    return {"prefill": prefill, "decode": cost(steps, shape.slots, 1, read)}


def _micro_batch(run: AbstractRun, program: str, batch: MicroBatch, skills: int) -> Cost:
    plan, held, devices, trains = run.plan, run.argument_bytes(program), len(batch.bins), program == "accumulate"
    spec, prefix = (plan.teacher_spec or plan.spec, skills) if program == "teacher" else (plan.spec, 0)
    scored = max(sum(len(row.response_ids) for row in members) for members in batch.bins)
    pairs = max(sum(row.length * (prefix + row.length / 2) for row in members) for members in batch.bins)
    flops = forward_flops(spec, batch.shape.tokens, scored, pairs)
    weights = parameter_count(spec) * plan.compute.dtype.itemsize
    # A scorer may hold a whole copy of the weights. Otherwise fsdp gathers them again for each micro-batch.
    gathered = weights * (1 - 1 / devices) * (plan.layout.is_sharded and (trains or held[0] < weights))
    if not trains:
        return Cost(flops, weights, gathered, spec.layers)
    # Forward, the inputs' gradients, the weights' unless they are frozen, and forward again under full remat.
    passes = 2 + (not plan.compute.lora_rank) + (plan.compute.remat == "full")
    flops *= passes
    if run.programs.learner.targets:  # A divergence takes both heads forward twice, and the student's backward.
        flops += 2 * (4 * spec.width + 2 * (plan.teacher_spec or spec).width) * spec.vocab * scored
    sent = 2 * gathered + held[3] * (devices - 1) * plan.layout.is_sharded  # fsdp also sums each call's gradient.
    return Cost(flops, passes * weights + 2 * held[3], sent, passes * spec.layers)


def seconds_by_cause(costs: Sequence[Cost], peak: Peak) -> dict[str, float]:
    total = Cost(*map(sum, zip(*costs, strict=True)))
    return {
        "compute": total.flops / (FLOPS_SHARE * peak.flops),
        "memory": total.bytes / (BANDWIDTH_SHARE * peak.bandwidth),
        "kernels": total.layers * KERNELS_SECONDS,
        "links": total.sent / (LINKS_SHARE * peak.links) + sum(x.layers for x in costs if x.sent) * COLLECTIVES_SECONDS,
    }


def hours_of_run(seconds: Mapping[str, float], config: ConfigDict) -> float:
    """Assumes that every update's phases take these seconds, and that validation is more of the same rollouts."""
    updates = config.train.updates
    validations = 1 + math.ceil(updates / (config.eval.every or max(updates, 1)))
    rollouts = validations * config.eval.episodes / (config.rollout.tasks * config.rollout.group_size)
    return (updates * sum(seconds.values()) + rollouts * (seconds["prefill"] + seconds["decode"])) / 3600
