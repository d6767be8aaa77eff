"""The parts of `launch/fit.py` that need no TPU compiler, rehearsed on the CPU's devices."""

import jax
import numpy as np
import pytest
from tiny import tiny_config

from pcsd_jax.fit.compile_ahead import rehearse
from pcsd_jax.fit.forecast import Forecast, price
from pcsd_jax.fit.usage import count_usage
from pcsd_jax.fit.workload import Exchange, Workload
from pcsd_jax.hardware.timing import Cause
from pcsd_jax.settings.loading import load_config
from pcsd_jax.setup.memory import parameter_count


def rehearsal_of(model, **overrides):
    return rehearse(tiny_config(model, **overrides), jax.devices()[:1], skills_tokens=10)


def held(rehearsal):
    return {stage.call.name: stage.held for stage in rehearsal.stages}


def test_weights_that_a_program_does_not_read_still_count(tiny_model):
    plain = rehearsal_of(tiny_model)
    weights, before = 4 * parameter_count(plain.plan.spec), held(plain)
    assert before["decode"] > 5 * weights  # the frozen, the trained and the sampler's weights, and two moments
    assert held(rehearsal_of(tiny_model, teacher_path=str(tiny_model)))["decode"] == before["decode"] + weights
    live, ema = (held(rehearsal_of(tiny_model, teacher=teacher)) for teacher in ("live", "ema"))
    assert ema["accumulate"] == live["accumulate"] + weights


def test_calls_are_counted_as_by_hand(tiny_model):
    sizes = {"rollout__max_prompt_tokens": 200, "rollout__max_response_tokens": 56, "rollout__sync_tokens": 8}
    sizes |= {"rollout__tasks": 3, "rollout__group_size": 2, "train__micro_tokens": 256, "train__minibatch_rows": 3}
    sizes |= {"rollout__slots": 6}
    draw = np.random.default_rng(0).integers
    # Six rows of 128 tokens share nothing, so two of them fill a bin.
    episodes = [[Exchange(draw(99, size=108, dtype=np.int32), draw(99, size=20))] for _ in range(6)]
    usage = count_usage(rehearsal_of(tiny_model, **sizes), Workload(episodes, [np.arange(10)] * 6))
    assert [use["decode_steps"] for use in usage["decode"]] == [8, 8, 4]
    assert [len(usage[name]) for name in ("reference", "teacher", "accumulate", "apply")] == [3, 3, 4, 2]
    # A row sees 3 of its own 4 tiles of 64 × 64, and for the teacher 2 of the prefix too.
    assert (usage["reference"][0]["scores"], usage["teacher"][0]["scores"]) == (6 * 64**2, 10 * 64**2)


def test_a_smaller_shape_computes_less_but_waits_as_long_for_the_links():
    program = """ENTRY %main (p: f32[]) -> f32[] {
  %x = f32[25000000] parameter(0)
  %y = f32[] all-gather(%x), replica_groups={{0,1}}
  %z = f32[] fusion(), backend_config={"estimated_cycles":"3000000"}
}"""
    seconds = price(program, "TPU v5 lite", [{"size": 1}, {"size": 0.25}])
    assert sum(seconds.values()) == pytest.approx(2 * 1.001e-3 + 1.25 * 2e-3)


def test_the_hours_include_validation():
    result = Forecast({phase: {Cause("compute", ""): 60} for phase in ("prefill", "decode", "step")})
    # There are 150 updates of 3 minutes, and 31 validations that play half as many episodes.
    assert result.hours(load_config("alfworld", {"eval.episodes": 64})) == pytest.approx((150 * 3 + 31) / 60)
