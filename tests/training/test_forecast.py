"""The parts of `launch/fit.py` that need no accelerator's compiler, on the CPU's devices."""

import jax
import numpy as np
import pytest
from tiny import tiny_config

from pcsd_jax.analysis.fit import abstract_run
from pcsd_jax.analysis.forecast import Cost, Workload, count_costs, hours_of_run, seconds_by_cause
from pcsd_jax.hardware.devices import Peak
from pcsd_jax.learning.packing import Row
from pcsd_jax.settings import load_config
from pcsd_jax.training.plan import parameter_count


def run_of(model, devices=1, **overrides):
    return abstract_run(tiny_config(model, **overrides), jax.devices()[:devices], skills_tokens=10)


def held(run):
    return {stage.call.name: stage.held for stage in run.stages}


def test_weights_that_a_program_does_not_read_still_count(tiny_model):
    plain = run_of(tiny_model)
    weights, before = 4 * parameter_count(plain.plan.spec), held(plain)
    assert before["decode"] > 5 * weights  # the frozen, the trained and the sampler's weights, and two moments
    assert held(run_of(tiny_model, teacher_path=str(tiny_model)))["decode"] == before["decode"] + weights
    live, ema = (held(run_of(tiny_model, teacher=teacher)) for teacher in ("live", "ema"))
    assert ema["accumulate"] == live["accumulate"] + weights


def costs_of_six_rows(model, devices=1, **overrides):
    """The rows have 108 + 20 tokens and share nothing, so two of them fill a bin."""
    sizes = {"rollout__max_prompt_tokens": 200, "rollout__max_response_tokens": 56, "rollout__sync_tokens": 8}
    sizes |= {"rollout__tasks": 3, "rollout__group_size": 2, "train__micro_tokens": 256, "train__minibatch_rows": 3}
    draw = np.random.default_rng(0).integers
    episodes = [[Row(draw(99, size=108, dtype=np.int32), draw(99, size=20))] for _ in range(6)]
    run = run_of(model, devices, rollout__slots=6, **sizes | overrides)
    return count_costs(run, Workload(episodes, [np.arange(10)] * 6))


# The tiny model's parameters: in two layers of attention, MLP and norms with the last norm, and in its table.
LAYERS, TABLE = 2 * (32 * 192 + 3 * 32 * 48 + 96) + 32, 20 * 32
WEIGHTS, PAIR = 4 * (LAYERS + TABLE), 2 * 4 * 64  # bytes, and the FLOPs for one query and one key


def test_work_is_counted_as_by_hand(tiny_model):
    costs = costs_of_six_rows(tiny_model, train__remat="light")
    forward = 2 * LAYERS * 256 + 2 * TABLE * 40 + PAIR * 2 * 128 * 64
    assert costs["reference"] == [Cost(forward, WEIGHTS, layers=2)] * 3
    assert costs["teacher"] == [Cost(forward + PAIR * 256 * 10, WEIGHTS, layers=2)] * 3
    # Each of two mini-batches takes a full bin, a half-empty one and the optimiser.
    assert len(costs["step"]) == 6 and (costs["step"][0].flops, costs["step"][2].flops) == (3 * forward, 0)
    assert costs_of_six_rows(tiny_model, train__remat="full")["step"][0].flops == 4 * forward
    # 20 tokens take three visits of 8 steps, and then comes one more. They read 118 positions on average.
    assert costs["decode"][0].flops == 32 * 6 * 2 * (LAYERS + TABLE) + 20 * 6 * PAIR * 118


def test_pmap_sends_a_gradient_for_each_step_and_fsdp_for_each_micro_batch(tiny_model):
    pmap, fsdp = (costs_of_six_rows(tiny_model, 2, parallel=parallel)["step"] for parallel in ("pmap", "fsdp"))
    assert [cost.sent for cost in pmap[:2]] == pytest.approx([0, WEIGHTS], rel=0.02)
    assert [cost.sent for cost in fsdp[:2]] == pytest.approx([1.5 * WEIGHTS, 0], rel=0.02)


def test_the_seconds_are_those_of_the_flops_the_bytes_the_kernels_and_the_links():
    costs = [Cost(flops=550, bytes=7, layers=1000), Cost(flops=55, bytes=21, sent=0.7, layers=1000)]
    expected = {"compute": 11, "memory": 4, "kernels": 0.07, "links": 1.02}
    assert seconds_by_cause(costs, Peak(100, 10, 1)) == pytest.approx(expected)


def test_the_hours_include_validation():
    seconds, config = dict.fromkeys(("prefill", "decode", "step"), 60), load_config("alfworld", {"eval.episodes": 64})
    # There are 150 updates of 3 minutes, and 31 validations that play half as many episodes.
    assert hours_of_run(seconds, config) == pytest.approx((150 * 3 + 31) / 60)
