"""Times an update, counts its FLOPs, and reports its throughput and peak memory."""

import contextlib
import resource
import sys
import time
from collections.abc import Iterator, Mapping, Sequence

from pcsd_jax.episodes import ScoredTurn
from pcsd_jax.hardware.compiling import COMPILE_CLOCK
from pcsd_jax.hardware.devices import PEAKS
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.objective.methods import Method
from pcsd_jax.training.plan import GIB, Plan, parameter_count


class Stopwatch:
    """Adds up seconds by phase. Compiling counts as a phase of its own, wherever it happens."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._compiled_before = COMPILE_CLOCK.seconds

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter() - COMPILE_CLOCK.seconds
        yield
        self._seconds[name] = self._seconds.get(name, 0) + time.perf_counter() - COMPILE_CLOCK.seconds - start

    def read(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """`metrics`, with the seconds since the last reading added to its `time/…` entries."""
        seconds = self._seconds | {"compile": COMPILE_CLOCK.seconds - self._compiled_before}
        self._seconds, self._compiled_before = {}, COMPILE_CLOCK.seconds
        seconds["total"] = sum(seconds.values())
        return {**metrics, **{f"time/{name}": metrics.get(f"time/{name}", 0) + x for name, x in seconds.items()}}


def speed_metrics(
    plan: Plan, method: Method, turns: Sequence[ScoredTurn], timed: Mapping[str, float]
) -> dict[str, float]:
    """`timed` holds the update's `time/…` metrics."""
    seconds = timed["time/rollout"] + timed["time/scoring"] + timed["time/optimising"]
    metrics = {
        "speed/tokens_per_second": sum(turn.length for turn in turns) / seconds,
        "speed/flops_per_second": model_flops(plan, turns, method.turns_to_score(turns, plan.config)) / seconds,
        "speed/peak_memory_gib": _peak_memory(plan) / GIB,
    }
    if peak := PEAKS.get(plan.layout.devices[0].device_kind):
        metrics["speed/peak_flops_share"] = metrics["speed/flops_per_second"] / (peak.flops * len(plan.layout.devices))
    return metrics


def model_flops(plan: Plan, turns: Sequence[ScoredTurn], trained: Sequence[ScoredTurn]) -> float:
    """Counts as MFU usually does: 2 × parameters for each token of a forward pass, and three times that to train.

    Attention, padding and recomputation are not counted. A token counts in each row that has it, even if rows share it.
    The head counts only for responses. All `turns` were sampled, and those in `trained` were not skipped.
    """

    def forward_pass(spec: ModelSpec, rows: Sequence[ScoredTurn]) -> float:
        return forward_flops(spec, sum(x.length for x in rows), sum(len(x.response_ids) for x in rows))

    reference = int(any(turn.ref_logp is not None for turn in trained))
    old_logp = int(plan.config.train.old_logp == "recompute")
    step = plan.config.train.epochs * (2 if plan.config.model.lora_rank else 3)  # Frozen weights need no gradient.
    teacher = forward_pass(plan.teacher_spec or plan.spec, [turn for turn in turns for _ in turn.views])
    return forward_pass(plan.spec, turns) + (reference + old_logp + step) * forward_pass(plan.spec, trained) + teacher


def forward_flops(spec: ModelSpec, tokens: float, scored: float, pairs: float = 0) -> float:
    """Counts a forward pass. `scored` of the tokens get logits, and attention compares `pairs` of a query and a key."""
    table = spec.vocab * spec.width
    layers = parameter_count(spec) - table * (1 if spec.tied else 2)
    return 2.0 * (layers * tokens + table * scored) + 4 * spec.attention_layers * spec.heads * spec.head_size * pairs


def _peak_memory(plan: Plan) -> int:
    """Returns the most bytes that any of this host's devices has held so far, or on a CPU the process's own peak."""
    if plan.layout.platform == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in plan.local.devices)
