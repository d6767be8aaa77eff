"""Says whether a run fits a TPU and estimates how long it takes there, by compiling for that TPU on this CPU.

Needs Linux and libtpu (pip install "jax[tpu]"), but no TPU, weights or data. Exits with status 3 if it does not fit.
"""

import argparse
import importlib.util
import json
import os
from typing import TYPE_CHECKING, Any

from pcsd_jax.commands.flags import add_config_flags, config_from, positive
from pcsd_jax.errors import UserError

if TYPE_CHECKING:
    from pcsd_jax.fit.compile_ahead import Rehearsal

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
    parser.add_argument("--topology", required=True, help="such as v5e:2x4 (a v5e-8), v6e:2x2, v5e:1x1 or v4:2x2x1")
    lengths: dict[str, Any] = {"type": positive, "metavar": "N"}
    parser.add_argument("--skills-tokens", **lengths, help="of the longest skills (default: 1280)")
    parser.add_argument("--prompt-tokens", **lengths, help="of the mean prompt (default: 500 for each 2048 allowed)")
    parser.add_argument("--response-tokens", **lengths, help="of the mean response (default: 130)")
    parser.add_argument("--json", action="store_true", help="end with the figures as one line of JSON")


def run(flags: argparse.Namespace) -> None:
    os.environ.update(COMPILE_ONLY)
    config = config_from(flags)
    if not importlib.util.find_spec("libtpu"):
        raise UserError('The TPU compiler is not installed. On Linux, run: pip install "jax[tpu]"')

    from pcsd_jax.fit.compile_ahead import rehearse, tpu_devices
    from pcsd_jax.setup.memory import SKILLS_TOKENS

    flags.skills_tokens = flags.skills_tokens or SKILLS_TOKENS
    rehearsal = rehearse(config, tpu_devices(flags.topology), flags.skills_tokens)
    plan, programs = rehearsal.plan, rehearsal.programs
    print(f"{config.model.path} on {plan.describe()}")
    print(
        f"Each chip has {programs.sampler.shape.slots} slots and takes {plan.micro_tokens} tokens at a time, with "
        f"{plan.compute.remat} rematerialisation. The run compiles {rehearsal.large_programs()} large programs."
    )
    figures = {"programs": rehearsal.large_programs()} | _report_memory(rehearsal) | _report_time(rehearsal, flags)
    if flags.json:
        print(json.dumps(figures))


def _report_memory(rehearsal: "Rehearsal") -> dict:
    from pcsd_jax.setup.memory import GIB, check_fit, device_memory

    chip = rehearsal.plan.local.devices[0]
    limit, peaks = device_memory(chip), dict[str, float]()
    print(f"\nPeak GiB on each chip, of {limit / GIB:.2f}, with all that stays resident:", flush=True)
    for stage in rehearsal.stages:
        name, peak = stage.call.name, stage.peak()
        peaks[name] = max(peak, peaks.get(name, 0))
        print(f"  {name:16}{peak / GIB:6.2f}{'  too much' if peak > limit else ''}", flush=True)
    check_fit(peaks, chip)
    print(f"It fits, with {(limit - max(peaks.values())) / GIB:.2f} GiB to spare.")
    return {"peak_gib": max(peaks.values()) / GIB}


def _report_time(rehearsal: "Rehearsal", flags: argparse.Namespace) -> dict:
    from pcsd_jax.fit.forecast import forecast
    from pcsd_jax.fit.usage import count_usage
    from pcsd_jax.fit.workload import synthetic_workload

    config, vocab = rehearsal.plan.config, rehearsal.plan.spec.vocab
    workload = synthetic_workload(config, vocab, flags.prompt_tokens, flags.response_tokens, flags.skills_tokens)
    result = forecast(rehearsal, count_usage(rehearsal, workload))
    seconds, hours = result.seconds(), result.hours(config)
    print(f"\nEstimated seconds for an update of {workload.describe()}, and what limits them:")
    for phase in result.phases:
        limits = ", ".join(f"{limit} {part:.1f}" for limit, part in result.limits(phase))
        print(f"  {phase:16}{seconds[phase]:6.1f}  {limits}")
    print(f"  {'total':16}{seconds['total']:6.1f}")
    print(f"That makes {hours:.1f} hours for {config.train.updates} such updates and their validation.")
    print("This is an estimate from the compiler's cycles, without the host's time. See docs/fit.md.")
    return {"seconds": seconds, "hours": hours}
