"""How do an update's time and peak memory grow with ten times the episodes?

    python benchmarks/scaling.py [--config=quickstart] [--factor=10] [--config.a.b=VALUE ...]

Each size runs in a process of its own, on one device, with the same decode slots. The learning rate is 0, since more
learning would shorten the larger run's episodes. Compiling is left out of the time. A CPU has no memory of
its own to ask about, so there "device memory" is the most that JAX's live buffers, and the scratch space and results
of the program about to run, ever add up to. Host memory is the trainer's peak resident size, compiler included.
"""

import argparse
import json
import sys
from collections.abc import Callable
from typing import Any

from measuring import in_new_process, jax_clock, peak_host_bytes

from pcsd_jax.errors import UserError
from pcsd_jax.settings.loading import load_config, parse_overrides, restore_config

MIB = 2**20
PHASES = ("rollout", "scoring", "optimising")


def watch_programs(note: Callable[[int], None]) -> None:
    """Notes, before each call of a program, what the device will hold while it runs."""
    import jax

    from pcsd_jax.hardware.compiling import Program

    compile_program = Program.compile

    def compile_and_note(program: Program, *arguments: Any) -> Any:
        compiled = compile_program(program, *arguments)
        needs = compiled.memory_analysis()
        buffers = {x.unsafe_buffer_pointer(): x.nbytes for x in jax.live_arrays()}  # Arrays may share a buffer.
        note(sum(buffers.values()) + needs.temp_size_in_bytes + needs.output_size_in_bytes - needs.alias_size_in_bytes)
        return compiled

    Program.compile = compile_and_note


def measure(fields: dict, factor: int, updates: int) -> dict[str, float]:
    """Times and turns are means over the updates. A warm-up at the config's own size goes before them."""
    import jax

    from pcsd_jax.episodes import turns_of
    from pcsd_jax.hardware.hosts import StopRequest
    from pcsd_jax.hardware.start import start_jax
    from pcsd_jax.setup.experiment import set_up
    from pcsd_jax.setup.initial_state import initial_snapshot
    from pcsd_jax.training.build import open_trainer

    start_jax()
    config, device = restore_config(fields), jax.devices()[0]
    setup, rollout = set_up(config, [device]), config.rollout
    now = initial_snapshot(setup.plan, setup.inputs.method, setup.tensors)
    clock, held, rows = jax_clock(), [], 0
    if device.platform == "cpu":
        watch_programs(held.append)
    with open_trainer(setup, StopRequest(), lambda: None) as (trainer, _):
        while now.update <= updates:
            if now.update == 1:  # The warm-up is over. Costs that a run pays once would flatter the ratio.
                clock.seconds.update(dict.fromkeys(PHASES, 0.0))
                rollout.tasks *= factor
                rows = 0
            update = trainer.begin(now)
            with clock.phase("rollout"):
                episodes, _ = trainer.play(now)
            with clock.phase("scoring"):
                weighed = trainer.weigh(trainer.score(now, episodes, update), update)
            with clock.phase("optimising"):
                now, _ = trainer.step(now, weighed)
            rows += len(turns_of(episodes))
    seconds = {f"{phase}_seconds": clock.seconds[phase] / updates for phase in PHASES}
    return {
        "episodes": rollout.tasks * rollout.group_size,
        "turns": rows / updates,
        "decode_slots": trainer.player.sampler.slots,
        **seconds,
        "seconds": sum(seconds.values()),
        "compile_seconds": clock.seconds["compile"],
        "device_mib": (max(held) if device.platform == "cpu" else device.memory_stats()["peak_bytes_in_use"]) / MIB,
        "host_mib": peak_host_bytes() / MIB,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--config", default="quickstart")
    parser.add_argument("--factor", type=int, default=10, help="by which rollout.tasks grows")
    parser.add_argument("--updates", type=int, default=2, help="at each size")
    flags, rest = parser.parse_known_args()
    if min(flags.factor, flags.updates) < 1:
        parser.error("the numbers must be positive")
    config = load_config(flags.config, {"train.learning_rate": 0.0} | parse_overrides(rest))
    config.rollout.slots = config.rollout.slots or config.rollout.tasks * config.rollout.group_size
    small, large = (in_new_process(measure, config.to_dict(), x, flags.updates) for x in (1, flags.factor))
    ratios = {name: large[name] / small[name] for name in small}
    print(f"{'':20}{'1×':>10}{f'{flags.factor}×':>10}{'ratio':>10}")
    for name, ratio in ratios.items():
        print(f"{name.replace('_', ' '):20}{small[name]:10.1f}{large[name]:10.1f}{ratio:10.2f}")
    growth = {"time_ratio": "seconds", "device_memory_ratio": "device_mib", "host_memory_ratio": "host_mib"}
    print(json.dumps({"small": small, "large": large} | {name: ratios[key] for name, key in growth.items()}))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
