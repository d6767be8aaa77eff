"""Counts the calls of an update, by giving a workload to the real scheduler and the real packer. No device is used."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from pcsd_jax.fit.compile_ahead import Rehearsal
from pcsd_jax.fit.workload import Exchange, Workload
from pcsd_jax.learning.feeding import lay_out
from pcsd_jax.learning.learner import minibatches
from pcsd_jax.learning.packing import Row
from pcsd_jax.model.attention import TILE, tpu
from pcsd_jax.model.attention.tiles import active_tiles
from pcsd_jax.sampling.dry_run import DryStream
from pcsd_jax.sampling.requests import Request
from pcsd_jax.sampling.sampler import Stream
from pcsd_jax.sampling.shape import SamplerShape
from pcsd_jax.sampling.work import Copy, Decode, Prefill

# One call of a program: what its inputs decide about its time, on the chip that has the most to do. The keys are
#   "size"              its tokens or slots, as a share of those of the program's largest shape
#   "scores"            the pairs of a query and a key in the tiles that the attention kernel visits
#   "cache_read"        the share of the cache that the decoding kernel reads
#   any other           the trips of the loop in the `jax.named_scope` of that name
Use = dict[str, float]
Usage = dict[str, list[Use]]  # by the name of the `Call`


def count_usage(rehearsal: Rehearsal, workload: Workload) -> Usage:
    config, calls = rehearsal.plan.config, _sampler_usage(rehearsal, workload)
    for name in ("publish", "new cache", "copy weights"):
        calls[name].append({})

    rows: list[Row] = []
    by_skills: dict[bytes, list[Row]] = collections.defaultdict(list)
    for episode, skills in zip(workload.episodes, workload.skills, strict=True):
        turns = [Row(*exchange) for exchange in episode]
        rows += turns
        by_skills[skills.tobytes()] += turns
    steps = [[rows[i] for i in members] for members in minibatches(len(rows), config.train.minibatch_rows, 0, 1)]
    calls["reference"] = calls["old log-probs"] = list(_pack(rehearsal, rows))
    calls["teacher"] = [use for x in by_skills.values() for use in _pack(rehearsal, x, len(workload.skills[0]))]
    calls["accumulate"] = [use for minibatch in steps for use in _pack(rehearsal, minibatch)]
    calls["zero sums"] = calls["apply"] = [{} for _ in steps]
    return calls


def play(stream: Stream | DryStream, episodes: Sequence[list[Exchange]], slots: int) -> Iterator[None]:
    """Asks for the episodes' responses as the `Player` would, and yields after each launch.

    An episode's next request comes one visit to the host after its response, which is the time that its actor has.
    """
    unstarted = collections.deque(enumerate(episodes))
    live: dict[int, collections.deque[Exchange]] = {}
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
                prompt, response = live[index].popleft()
                stream.submit(Request(index, prompt, (index, len(live[index])), len(response)))
            else:
                del live[index]
        stepping = [response.tag for response in stream.collect()]


def _sampler_usage(rehearsal: Rehearsal, workload: Workload) -> Usage:
    """Each host plays its own groups, but they run in step: at each launch, the host with the most calls counts."""
    sampler, group_size = rehearsal.programs.sampler, rehearsal.plan.config.rollout.group_size
    devices = len(sampler.local.devices)

    def launches(host: int) -> Iterator[Usage]:
        own = [x for index, x in enumerate(workload.episodes) if index // group_size % sampler.hosts == host]
        stream = DryStream(sampler.shape, "tpu", devices)
        for _ in play(stream, own, sampler.slots):
            launch: Usage = collections.defaultdict(list)
            for work in stream.launched:
                name, use = _sampler_use(work, sampler.shape, devices)
                launch[name].append(use)
            yield launch

    calls: Usage = collections.defaultdict(list)
    for by_host in itertools.zip_longest(*map(launches, range(sampler.hosts)), fillvalue={}):
        for name in ("copy", "prefill", "decode"):
            busiest: list[Use] = max((launch.get(name, []) for launch in by_host), key=len)
            calls[name] += busiest
    return calls


def _sampler_use(work: Copy | Prefill | Decode, shape: SamplerShape, devices: int) -> tuple[str, Use]:
    if isinstance(work, Copy):
        blocks = np.ceil(work.length / shape.block).reshape(devices, -1)
        busiest = blocks[blocks.sum(axis=1).argmax()]
        return "copy", {"copied_slots": np.count_nonzero(busiest), "copied_blocks": busiest[busiest > 0].mean()}
    if isinstance(work, Prefill):
        size = work.ids.size / devices / max(shape.prefill_sizes("tpu", devices))
        return "prefill", {"size": size, "cache_blocks": math.ceil((work.start.max() + shape.chunk) / shape.block)}
    steps = min(shape.sync_tokens, work.budget.max())
    lengths = np.where(work.budget > 0, work.position + steps / 2, 0).reshape(devices, -1)
    at_a_time = 2 * shape.block  # The kernel reads two blocks at a time.
    read = (np.ceil(lengths / at_a_time) * at_a_time).sum(axis=1).max() / (shape.slots * shape.capacity)
    return "decode", {"decode_steps": steps, "cache_read": read, "cache_blocks": math.ceil(lengths.max() / shape.block)}


def _pack(rehearsal: Rehearsal, rows: Sequence[Row], prefix: int = 0) -> Iterator[Use]:
    feeder, compute = rehearsal.programs.learner.feeder, rehearsal.plan.compute
    largest = max(shape.tokens for shape in feeder.packer.shapes)
    tile = (compute.xla_tile, compute.xla_tile) if compute.kernel == "xla" else (tpu.QUERY_TILE, tpu.KEY_TILE)
    for batch in feeder.packer.split(rows):
        tokens, size = batch.shape.tokens, batch.shape.tokens / largest
        laid_out = [lay_out(members, batch.shape, feeder.max_response) for members in batch.bins]
        prefix_ends = np.pad(np.full(prefix, tokens), (0, -prefix % TILE))
        ends = [np.concatenate([prefix_ends, pages.ends]) for pages, _ in laid_out]
        tiles = max(np.count_nonzero(active_tiles(x, tokens, *tile)) for x in ends)  # type: ignore[arg-type]
        chunks = math.ceil(max(responses.count for _, responses in laid_out) / compute.logit_chunk)
        # A smaller shape is priced as a share of the largest, so its counts are scaled up to that one.
        yield {
            "size": size,
            "scores": tiles * math.prod(tile) / size,
            "attention_tiles": tiles * tile[0] / tokens,
            "logit_chunks": chunks / size,
        }
