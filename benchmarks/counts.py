"""What does the paper's update ask of H100s? This counts it, from the compiled programs and the real schedule.

    python benchmarks/counts.py [--gpus=8] [--config.a.b=VALUE ...]

It needs JAX's CUDA plugin, as launch/fit.py does, and no GPU. Nothing is timed: the seconds are the counts at assumed
rates. On a real GPU, autotuning may choose other fusions.
"""

import collections
import json
import math
import os

from pcsd_jax.commands.fit import COMPILE_ONLY

if __name__ == "__main__":
    os.environ.update(COMPILE_ONLY)  # JAX reads these variables when it is imported.

import hlo
import numpy as np
from dry_run import Launch, schedule
from measuring import flag_parser, run_script

from pcsd_jax.analysis import forecast
from pcsd_jax.analysis.fit import AbstractRun, abstract_run, described_devices
from pcsd_jax.errors import UserError
from pcsd_jax.hardware.compiling import compile_all
from pcsd_jax.hardware.devices import PEAKS
from pcsd_jax.learning.packing import MicroBatch
from pcsd_jax.model.pages import ROW_COPIES
from pcsd_jax.sampling.work import CACHE_BLOCK, Copy, Decode, Prefill
from pcsd_jax.settings import load_config, parse_overrides
from pcsd_jax.training.plan import SKILLS_TOKENS

FLOPS, BANDWIDTH, LINKS = 680e12, 2.8e12, 315e9  # per second
WAIT, KERNEL, COLLECTIVE = 20e-6, 2e-6, 10e-6  # seconds each, beside the time for their FLOPs and bytes


def count_update(run: AbstractRun, workload: forecast.Workload) -> dict[str, collections.Counter]:
    """Returns each phase's counts on the busiest GPU. "bytes" are those outside the products and the attention."""
    launches = list(schedule(run, workload))
    calls = {id(launch.call): launch.call for launch in launches}
    compile_all(list(calls.values()))
    kernels = {key: collections.Counter(hlo.kernels(call.compile().as_text())) for key, call in calls.items()}

    phases: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    for launch in launches:
        phases[launch.phase].update(count_launch(run, launch, kernels[id(launch.call)]))
    peak = PEAKS[run.plan.local.devices[0].device_kind]
    for phase, costs in forecast.count_costs(run, workload).items():
        phases[phase]["forecast"] = sum(forecast.seconds_by_cause(costs, peak).values())
    return phases | {"update": sum(phases.values(), collections.Counter())}


def count_launch(run: AbstractRun, launch: Launch, kernels: collections.Counter) -> collections.Counter:
    spec, devices, trips = run.plan.spec, len(run.plan.local.devices), loop_trips(run, launch)
    pairs, positions = attention_work(run, launch)
    # The host plans the next work from a decode's tokens, and goes on from a step's norm. Other results come later.
    is_awaited = launch.call.name in ("decode", "apply")
    counts: collections.Counter = collections.Counter(calls=1, waits=int(is_awaited))
    for (kind, loops, flops, size), copies in kernels.items():
        if unknown := [loop for loop in loops if isinstance(loop, str) and loop not in trips]:
            raise UserError(f"Cannot count {launch.call.name}, which waits for the host in the loop {unknown[0]!r}.")
        times = copies * math.prod(trips.get(loop, loop) for loop in loops)
        if kind.startswith("attention"):  # The backward pass takes five products, where the forward pass takes two.
            flops = (10 if kind.endswith("backward") else 4) * spec.heads * spec.head_size * pairs
            size = 2 * spec.kv_heads * spec.head_size * run.plan.compute.dtype.itemsize * positions
        if kind == "wait":
            counts["waits"] += times
        elif kind == "collective":
            counts.update(collectives=times, seconds=times * (COLLECTIVE + size * (1 - 1 / devices) / LINKS))
        else:
            seconds = KERNEL + max(flops / FLOPS, size / BANDWIDTH)
            counts.update(kernels=times, flops=times * flops, seconds=times * seconds)
            counts["bytes"] += times * size * (kind == "other")
    counts["seconds"] += counts["waits"] * WAIT
    return counts


def loop_trips(run: AbstractRun, launch: Launch) -> dict:
    """Returns the trips of the loops whose length the data decide, by the names of their scopes."""
    work = launch.work
    if isinstance(work, MicroBatch):
        scored = max(sum(len(row.response_ids) for row in rows) for rows in work.bins)
        return {"logit_chunks": math.ceil(scored / run.plan.compute.logit_chunk)}
    if isinstance(work, Copy):
        return {"copied_blocks": busiest(run, np.ceil(work.length / CACHE_BLOCK) * (work.source != work.target))}
    return {}


def attention_work(run: AbstractRun, launch: Launch) -> tuple[float, float]:
    """Returns the pairs of a query and a key that one layer compares, and the positions whose keys and values it reads.

    cuDNN skips what lies beyond a row's length, which the compiled shapes do not show.
    """
    work, shape = launch.work, run.programs.sampler.shape
    if isinstance(work, Decode):
        positions = busiest(run, np.where(work.budget > 0, work.position + shape.sync_tokens / 2, 1))
        return positions, positions
    if isinstance(work, Prefill):
        positions = busiest(run, work.start + shape.chunk)
        return positions * shape.chunk, positions
    if not isinstance(work, MicroBatch):
        return 0, 0
    prefix, (tokens, rows, longest, _) = SKILLS_TOKENS if launch.phase == "teacher" else 0, work.shape
    if rows * longest > ROW_COPIES * tokens:  # The bin is one row under a mask.
        return tokens * (prefix + tokens), prefix + tokens
    # Behind a prefix the mask is given in full, and so cuDNN cannot skip the half that is in the future.
    lengths = [np.array([row.length for row in members]) for members in work.bins]
    return max((float(x @ (prefix + x if prefix else x / 2)), float(sum(prefix + x))) for x in lengths)


def busiest(run: AbstractRun, by_row: np.ndarray) -> float:
    return float(by_row.reshape(len(run.plan.local.devices), -1).sum(axis=1).max())


def main() -> None:
    parser = flag_parser(__doc__)
    parser.add_argument("--gpus", type=int, choices=range(1, 9), default=1, help="H100s of one host")
    flags, rest = parser.parse_known_args()
    config = load_config("alfworld", parse_overrides(rest))
    run = abstract_run(config, described_devices(f"h100:{flags.gpus}"), SKILLS_TOKENS)
    workload = forecast.synthetic_workload(config, run.plan.spec.vocab)
    print(f"{workload.describe()} on {run.plan.describe()}. These are counts for one GPU, and nothing is timed.")
    phases = count_update(run, workload)
    print("| | calls | PFLOP | TB outside products | kernels | collectives | waits | seconds | `fit` |")
    for phase, x in phases.items():
        print(
            f"| {phase} | {x['calls']:,} | {x['flops'] / 1e15:.1f} | {x['bytes'] / 1e12:.1f} | {x['kernels']:,.0f} | "
            f"{x['collectives']:,.0f} | {x['waits']:,.0f} | {x['seconds']:.1f} | {x['forecast']:.1f} |"
        )
    print(f"The step moves {1e3 * phases['step']['bytes'] / phases['step']['flops']:.2f} GB for each TFLOP.")
    print(json.dumps(phases))


if __name__ == "__main__":
    run_script(main)
