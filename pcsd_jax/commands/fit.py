"""Says whether a run fits some GPUs or a TPU, and estimates its time there, by compiling for them on this CPU.

Needs Linux and JAX's plugin for the device, but no accelerator, weights or data. Status 3 means that it does not fit.
"""

import argparse
import itertools
import json
import os
from typing import Any

from pcsd_jax.commands.flags import add_config_flags, config_from, positive

# libtpu must not look for chips or ask a cloud metadata server, and warns unless it is told some TPU and host.
COMPILE_ONLY = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    parser.add_argument("--topology", required=True, help="such as h100:8, a100:4, l4:1, v5e:2x4 (a v5e-8) or v6e:2x2")
    lengths: dict[str, Any] = {"type": positive, "metavar": "N"}
    parser.add_argument("--skills-tokens", **lengths, help="of the longest skills (default: 1280)")
    parser.add_argument("--prompt-tokens", **lengths, help="of the mean prompt (default: 500 for each 2048 allowed)")
    parser.add_argument("--response-tokens", **lengths, help="of the mean response (default: 130)")
    parser.add_argument("--json", action="store_true", help="end with the figures as one line of JSON")


def run(flags: argparse.Namespace) -> None:
    os.environ.update(COMPILE_ONLY)
    config = config_from(flags)

    # JAX reads those variables when it is imported.
    from pcsd_jax.analysis import fit, forecast
    from pcsd_jax.hardware.devices import PEAKS
    from pcsd_jax.training.plan import GIB, SKILLS_TOKENS, check_fit, device_memory

    skills_tokens = flags.skills_tokens or SKILLS_TOKENS
    abstract = fit.abstract_run(config, fit.described_devices(flags.topology), skills_tokens)
    plan, programs, device = abstract.plan, abstract.large_programs(), abstract.plan.local.devices[0]
    print(f"{config.model.path} on {plan.describe()}")
    print(
        f"Each device has {abstract.programs.sampler.shape.slots} slots and takes {plan.micro_tokens} tokens at a "
        f"time, with {plan.compute.remat} rematerialisation. The run compiles {programs} large programs."
    )

    limit, peaks = device_memory(device), dict[str, float]()
    print(f"\nPeak GiB on each device, of {limit / GIB:.2f}, with all that stays resident:", flush=True)
    for name, shapes in itertools.groupby(abstract.stages, lambda stage: stage.call.name):
        peak = max(stage.peak() for stage in shapes)
        peaks[name] = max(peak, peaks.get(name, 0))
        print(f"  {name:16}{peak / GIB:6.2f}{'  too much' if peak > limit else ''}", flush=True)
    check_fit(peaks, device)
    print(f"It fits, with {(limit - max(peaks.values())) / GIB:.2f} GiB to spare.")

    lengths, seconds = (flags.prompt_tokens, flags.response_tokens, skills_tokens), dict[str, float]()
    workload = forecast.synthetic_workload(config, plan.spec.vocab, *lengths)
    print(f"\nEstimated seconds for an update of {workload.describe()}, and what takes them:", flush=True)
    for phase, costs in forecast.count_costs(abstract, workload).items():
        limits = forecast.seconds_by_cause(costs, PEAKS[device.device_kind])
        seconds[phase] = sum(limits.values())
        print(f"  {phase:16}{seconds[phase]:6.1f}  {', '.join(f'{name} {x:.1f}' for name, x in limits.items() if x)}")
    hours, seconds["total"] = forecast.hours_of_run(seconds, config), sum(seconds.values())
    print(f"  {'total':16}{seconds['total']:6.1f}")
    print(f"That makes {hours:.1f} hours for {config.train.updates} such updates and their validation.")
    print("This is counted work at assumed shares of the peak rates, without the host's time. Nothing was timed.")
    if flags.json:
        peak_gib = max(peaks.values()) / GIB
        print(json.dumps({"programs": programs, "peak_gib": peak_gib, "seconds": seconds, "hours": hours}))
