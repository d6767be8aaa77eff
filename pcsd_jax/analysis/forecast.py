"""Forecasts an update's time, by giving a seeded workload to the real scheduler and packer.

The workload is random tokens. Its lengths are those of an early update in SDAR's published ALFWorld logs. Its shared
beginnings were measured with SmolLM2's tokenizer on 16 real games, each played 8 times with random admissible actions.
A real policy repeats itself more than that, and so shares more.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.analysis.fit import AbstractRun
from pcsd_jax.hardware.compiling import bytes_on_device
from pcsd_jax.hardware.devices import Choices, Peak
from pcsd_jax.learning.packing import Row
from pcsd_jax.learning.samples import minibatches
from pcsd_jax.mixtures import part_configs
from pcsd_jax.model.spec import ModelSpec, byte_count, memory_shapes
from pcsd_jax.sampling.sampler import Stream
from pcsd_jax.sampling.scheduler import Scheduler
from pcsd_jax.sampling.work import Decode, Prefill, Request, Response, Sampled, SamplerShape, Work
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
COLLECTIVE_SECONDS = 1e-5  # to start one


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


class Cost(NamedTuple):
    """The work of one call of a program, on the device that has the most to do."""

    flops: float
    bytes: float  # of weights, gradients and the cache, read or written; activations are not counted
    sent: float = 0  # bytes, to other devices
    collectives: float = 0


def count_costs(run: AbstractRun, workload: Workload) -> dict[str, list[Cost]]:
    """Lists the calls of each phase, in the order of an update."""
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


def _sampling(run: AbstractRun, workload: Workload) -> dict[str, list[Cost]]:
    """Lists the calls of the first host, which has the most groups to play."""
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
    """Yields the cost of each micro-batch, with its padding."""
    weights, devices = parameter_count(spec) * run.plan.compute.dtype.itemsize, len(run.plan.layout.devices)
    # A scorer may hold a whole copy of the weights. Otherwise fsdp gathers them again for each micro-batch.
    gathers = run.plan.layout.is_sharded and (
        program == "accumulate" or bytes_on_device(run.arguments(program)[0]) < weights
    )
    sent, collectives = (weights * (devices - 1) / devices, spec.layers) if gathers else (0, 0)
    for batch in run.programs.learner.collator.packer.split(rows):
        scored = max(sum(len(row.response_ids) for row in members) for members in batch.bins)
        pairs = max(sum(row.length * (prefix + row.length / 2) for row in members) for members in batch.bins)
        yield Cost(forward_flops(spec, batch.shape.tokens, scored, pairs), weights, sent, collectives)


def _step(run: AbstractRun, rows: Sequence[Row]) -> Iterator[Cost]:
    """Yields the costs of a mini-batch's gradients, and then that of the optimiser."""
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


def seconds_by_limit(calls: Iterable[Cost], peak: Peak) -> dict[str, float]:
    """Splits the calls' seconds by what limits them (compute, memory or links), with the largest part first."""
    seconds: dict[str, float] = collections.defaultdict(float)
    for cost in calls:
        compute, memory = cost.flops / (FLOPS_SHARE * peak.flops), cost.bytes / (BANDWIDTH_SHARE * peak.bandwidth)
        seconds["compute" if compute > memory else "memory"] += max(compute, memory)
        seconds["links"] += cost.sent / (LINKS_SHARE * peak.links) + cost.collectives * COLLECTIVE_SECONDS
    return {limit: part for limit, part in sorted(seconds.items(), key=lambda item: -item[1]) if part}


def hours_of_run(seconds: Mapping[str, float], config: ConfigDict) -> float:
    """Assumes that every update's phases take these seconds, and that validation is more of the same rollouts."""
    updates = config.train.updates
    validations = 1 + math.ceil(updates / (config.eval.every or max(updates, 1)))
    rollouts = validations * config.eval.episodes / (config.rollout.tasks * config.rollout.group_size)
    return (updates * sum(seconds.values()) + rollouts * (seconds["prefill"] + seconds["decode"])) / 3600
