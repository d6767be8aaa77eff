"""Checks the kernels, then times each phase of the paper's update on this machine's GPUs or TPU chips.

    python benchmarks/accelerator.py           # Qwen2.5-3B's sizes, with random weights; nothing is downloaded
    python benchmarks/accelerator.py --tiny    # to see it work on a CPU

It runs the trainer's own sampler, scorers and step on a few turns of every episode of the forecast's synthetic
workload, and scales the seconds up by tokens to the whole update. No environment runs. The last line is JSON.
"""

import json
import time
import types
from typing import Any

import jax
import jax.numpy as jnp
from dry_run import play
from measuring import Clock, flag_parser, jax_clock, jax_matmul_rate, run_script
from ml_collections import ConfigDict

from pcsd_jax.analysis.forecast import SKILLS_TOKENS, Workload, synthetic_workload
from pcsd_jax.commands.flags import positive
from pcsd_jax.episodes import TEACHER, Context, ScoredTurn, View
from pcsd_jax.hardware.compiling import compile_all
from pcsd_jax.hardware.devices import PEAKS, start_jax
from pcsd_jax.learning.packing import Row
from pcsd_jax.learning.samples import sample_of
from pcsd_jax.learning.scoring import Scores
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.model.weights import random_params
from pcsd_jax.objective.methods import Credit
from pcsd_jax.settings import load_config
from pcsd_jax.training.experiment import load_method
from pcsd_jax.training.kernel_check import check_kernels
from pcsd_jax.training.plan import GIB, Plan, make_plan
from pcsd_jax.training.programs import Programs, build_programs
from pcsd_jax.training.speed import model_flops
from pcsd_jax.training.state import initial_snapshot

FIRST_TURN = 3  # Earlier turns share more of their prompts than most do.
TINY = {
    "model.path": "quickstart",
    "env.max_turns": 12,
    "rollout.tasks": 2,
    "rollout.group_size": 2,
    "rollout.max_prompt_tokens": 200,
    "rollout.max_response_tokens": 16,
    "train.minibatch_rows": 16,
    "train.micro_tokens": 256,
}


def device_rates(plan: Plan) -> dict[str, float]:
    """One device's best measured FLOP/s in a matrix product, and bytes/s in a copy."""
    on_cpu = plan.layout.platform == "cpu"
    add_one, x = jax.jit(lambda x: x + 1, donate_argnums=0), jnp.zeros(2**24 if on_cpu else 2**29, jnp.float32)
    x = add_one(x).block_until_ready()
    start, repeats = time.perf_counter(), 20
    for _ in range(repeats):
        x = add_one(x)
    bandwidth = 2 * x.block_until_ready().nbytes * repeats / (time.perf_counter() - start)
    return {"matmul_rate": jax_matmul_rate(plan), "bandwidth": bandwidth}


def random_weights(plan: Plan, dtype: Any) -> dict:
    """The same weights at every call, made on the devices."""

    def make() -> dict:
        return jax.tree.map(lambda x: x.astype(dtype), random_params(plan.spec, jax.random.key(0, impl="rbg")))

    return plan.layout.create(make)


def sample(programs: Programs, policy: Variables, part: Workload, clock: Clock) -> None:
    """Splits the time into prefill, decode, and the rest of the rollout, such as copying the weights."""
    with clock.phase("rollout, other"), programs.sampler.open(policy, 1.0) as stream:
        for _ in play(stream, part.episodes, programs.sampler.slots):
            pass
    statistics = stream.statistics
    clock.seconds["rollout, other"] -= statistics.prefill_seconds + statistics.decode_seconds
    clock.seconds.update(prefill=statistics.prefill_seconds, decode=statistics.decode_seconds)


def score(programs: Programs, frozen: Variables, part: Workload, clock: Clock) -> list[ScoredTurn]:
    episodes = part.episodes
    with clock.phase("reference"):
        rows = [row for episode in episodes for row in episode]
        reference = programs.reference.score(programs.reference.prepare(frozen), rows)

    teacher: dict[Row, Scores] = {}
    with clock.phase("teacher"):
        weights = programs.teacher.prepare(frozen)
        for skills in {ids.tobytes(): ids for ids in part.skills}.values():
            rows = [row for episode, ids in zip(episodes, part.skills, strict=True) if ids is skills for row in episode]
            with clock.phase("skills"):
                prefix = programs.teacher.read_prefix(weights, skills)
            teacher |= programs.teacher.score(weights, rows, prefix)

    def as_turn(row: Row, advantage: float) -> ScoredTurn:
        logp, views = reference[row].logp, {TEACHER: View(Context(), *teacher[row])}
        scores = {"old_logp": logp, "ref_logp": logp, "views": views, "advantage": advantage}
        return ScoredTurn("", row.prompt_ids, row.response_ids, logp, "", "", True, **scores)

    return [as_turn(row, (-1) ** index) for index, episode in enumerate(episodes) for row in episode]


def tokens_in(workload: Workload) -> int:
    return sum(row.length for episode in workload.episodes for row in episode)


def run(config: ConfigDict, turns: int, skills_tokens: int) -> dict:
    plan, method = make_plan(config), load_method(config)
    print(f"{config.model.path}'s sizes on {plan.describe()}", flush=True)
    errors = check_kernels(plan.model(plan.spec.vocab), plan.local.devices[0])
    for name, error in errors.items():
        print(f"  The kernel agrees with XLA in {name}: the relative error is {error:.2g}.", flush=True)
    rates = device_rates(plan)

    whole = synthetic_workload(config, plan.spec.vocab, skills_tokens=skills_tokens)
    part = Workload([episode[FIRST_TURN : FIRST_TURN + turns] for episode in whole.episodes], whole.skills)
    frozen = {"params": random_weights(plan, plan.compute.dtype)}
    files = types.SimpleNamespace(load=lambda _: random_weights(plan, jnp.float32))
    state = initial_snapshot(plan, method, files).state
    # Without end tokens, every response gets the length that the workload asks for.
    sizes = {"max_prompt": config.rollout.max_prompt_tokens, "longest_skills": skills_tokens}
    programs = build_programs(plan, method, frozen, known_ids=plan.spec.vocab, end_ids=(), **sizes)
    start = time.perf_counter()
    compile_all(programs.calls)
    compile_seconds = time.perf_counter() - start

    clock = jax_clock()
    sample(programs, state.trained, part, clock)
    scored = score(programs, frozen, part, clock)
    with clock.phase("step"):
        state, report = programs.learner.optimise(state, [sample_of(turn, Credit()) for turn in scored], 1)

    # A run reads the skills and compiles only once.
    measured = {name: x for name, x in clock.seconds.items() if name not in ("skills", "compile")}
    measured["total"] = sum(measured.values())
    return rates | {
        "device": plan.local.devices[0].device_kind,
        "devices": len(plan.layout.devices),
        "kernel_errors": errors,
        "slots": programs.sampler.shape.slots,
        "micro_tokens": plan.micro_tokens,
        "remat": plan.compute.remat,
        "compile_seconds": compile_seconds + clock.seconds["compile"],
        "measured": part.describe(),
        "measured_seconds": measured,
        "update": whole.describe(),
        "update_seconds": {name: x * tokens_in(whole) / tokens_in(part) for name, x in measured.items()},
        "model_flops_per_second": model_flops(plan, scored, scored) / measured["total"],
        "peak_gib": (plan.local.devices[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / GIB,
        "grad_norm": report.metrics["grad_norm"],
    }


def show(result: dict) -> None:
    print(f"One device multiplies at {result['matmul_rate'] / 1e12:.3g} TFLOP/s", end=" ")
    print(f"and moves {result['bandwidth'] / 1e9:.0f} GB/s.")
    if peak := PEAKS.get(result["device"]):
        print(f"Its published peaks are {peak.flops / 1e12:.0f} TFLOP/s and {peak.bandwidth / 1e9:.0f} GB/s.")
    print(f"Compiling took {result['compile_seconds']:.0f} s.")
    print(f"Seconds measured for {result['measured']}, and scaled to {result['update']}:")
    for name, seconds in result["measured_seconds"].items():
        print(f"  {name:16}{seconds:8.2f}{result['update_seconds'][name]:9.1f}")
    share = result["model_flops_per_second"] / (result["devices"] * result["matmul_rate"])
    print(f"The model's own FLOPs come to {share:.1%} of the measured matmul rate.")
    print(json.dumps(result))


def main() -> None:
    parser = flag_parser(__doc__)
    parser.add_argument("--tiny", action="store_true", help="use the quickstart's sizes and a few short episodes")
    parser.add_argument("--turns", type=positive, default=6, help="of each episode to run (default: 6)")
    parser.add_argument("--attention", choices=("auto", "xla"), default="auto", help="xla uses no kernel")
    flags = parser.parse_args()
    start_jax()
    if jax.default_backend() == "cpu" and not flags.tiny:
        parser.error("JAX finds no GPU or TPU here. Add --tiny to run on the CPU.")
    config = load_config("alfworld", (TINY if flags.tiny else {}) | {"model.attention": flags.attention})
    show(run(config, flags.turns, 64 if flags.tiny else SKILLS_TOKENS))


if __name__ == "__main__":
    run_script(main)
