"""The mapped step against a plain one: separate rows, the whole mini-batch, one device, optax's own clipping."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tiny import plain_scores, tiny_config

from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import TEACHER, Context, Episode, ScoredTurn, View
from pcsd_jax.hardware.devices import CHOICES
from pcsd_jax.learning.samples import gap_statistics, sample_of, why_no_gradient
from pcsd_jax.learning.step import Diverged, Learner, learning_rate
from pcsd_jax.objective.builtin import METHODS
from pcsd_jax.objective.losses import Tokens, distilled_loss
from pcsd_jax.objective.methods import Credit, Method, persistent_gate
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.programs import build_programs_for
from pcsd_jax.training.state import initial_snapshot

RANDOM = np.random.default_rng(0)
ROWS = 11  # Some devices get fewer rows than others.
HEADER = RANDOM.integers(14, size=20)
ADVANTAGE = RANDOM.standard_normal((ROWS, 1), np.float32)
OLD, REFERENCE, TEACHERS = -2.5 + 0.4 * RANDOM.standard_normal((3, ROWS, 16), np.float32)
CONSTANT = Method(loss=lambda tokens, config: tokens.weight * tokens.old_logp)


def make_sample(row, size):
    prompt, response = np.r_[HEADER, RANDOM.integers(14, size=RANDOM.integers(1, 20))], RANDOM.integers(14, size=size)
    views = {TEACHER: View(Context(), TEACHERS[row, :size], None)}
    scores = {"old_logp": OLD[row, :size], "ref_logp": REFERENCE[row, :size], "views": views}
    turn = ScoredTurn("", prompt, response, np.zeros(size), "", "", True, advantage=ADVANTAGE[row, 0], **scores)
    return sample_of(turn, Credit())


SAMPLES = [make_sample(row, size) for row, size in enumerate(RANDOM.integers(1, 17, ROWS))]


def make_learner(model, devices=1, **overrides):
    """With a first state."""
    experiment = set_up(tiny_config(model, train__max_grad_norm=0.05, **overrides), jax.devices()[:devices])
    plan, method = experiment.plan, experiment.method
    learner = build_programs_for(experiment, {}).learner
    return learner, initial_snapshot(plan, method, experiment.tensors).state


def mean_gradient(learner, state):
    return jax.device_get(learner.gradient(state, SAMPLES, 1)[0])


@pytest.fixture(scope="module")
def plain(tiny_model):
    learner, state = make_learner(tiny_model)
    step, rows = learner.step, [(x.prompt_ids, x.response_ids) for x in SAMPLES]
    mask = np.arange(16) < np.array([[len(response)] for _, response in rows])

    def loss(trained):
        logp, entropy = plain_scores(step.model, trained, rows)
        weight = persistent_gate(TEACHERS - logp, mask, step.config)
        tokens = Tokens(mask, logp, entropy, OLD, REFERENCE, TEACHERS, ADVANTAGE, weight, 1)
        return jnp.mean(distilled_loss(tokens, step.config), where=mask)

    @jax.jit
    def plain_step(trained):
        value, grads = jax.value_and_grad(loss)(trained)
        optimizer = optax.chain(optax.clip_by_global_norm(0.05), optax.adamw(1e-3, weight_decay=0.01))
        changes, state = optimizer.update(grads, optimizer.init(trained), trained)
        return value, grads, optax.tree.norm(grads), optax.apply_updates(trained, changes), state[1][0].mu

    return jax.device_get(plain_step(jax.device_get(state.trained)))


def test_unrolled_layers_and_small_pages_give_the_same_gradient(tiny_model, plain, monkeypatch):
    monkeypatch.setitem(CHOICES, "cpu", dataclasses.replace(CHOICES["cpu"], tiny_model=0))
    learner, state = make_learner(tiny_model, train__remat="light", train__micro_tokens=256)
    assert learner.collator.packer.shapes[0].page == 4
    model = learner.step.model
    unrolled = dataclasses.replace(model, compute=dataclasses.replace(model.compute, unrolled=True))
    step = dataclasses.replace(learner.step, model=unrolled)
    found = mean_gradient(Learner(step, learner.collator, state, {}, learner.columns), state)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), found, plain[1])


@pytest.mark.parametrize(
    ("parallel", "devices", "micro_tokens"), [("fsdp", 1, 256), ("pmap", 4, 64), ("fsdp", 4, 64), ("fsdp", 3, 256)]
)
def test_one_step_is_the_same_on_any_layout(tiny_model, plain, parallel, devices, micro_tokens):
    loss, grads, norm, stepped, momentum = plain
    learner, state = make_learner(tiny_model, devices, parallel=parallel, train__micro_tokens=micro_tokens)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), mean_gradient(learner, state), grads)

    state, report = learner.optimise(state, SAMPLES, 1)
    assert norm > 0.05, "the step must be clipped"
    found = report.metrics["loss/total"], report.metrics["grad_norm"]
    assert found == pytest.approx((float(loss), float(norm)), rel=1e-5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-8), state.optimizer[0].mu, momentum)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=5e-5), state.trained, stepped)
    weight = state.trained["params"]["layers"]["mlp"]["up_proj"]["weight"]
    assert weight.addressable_shards[0].data.size * (devices if parallel == "fsdp" else 1) == weight.size


def test_non_finite_steps_are_skipped_and_several_in_a_row_stop_the_run(tiny_model):
    learner, state = make_learner(tiny_model)
    poisoned = [dataclasses.replace(sample, columns=sample.columns | {"advantage": [np.nan]}) for sample in SAMPLES]
    before = jax.tree.map(np.array, state)
    state, report = learner.optimise(state, poisoned, 1)
    assert (report.metrics["steps/taken"], report.metrics["steps/skipped"]) == (0, 1)
    assert "loss/total" not in report.metrics and not report.tokens
    jax.tree.map(np.testing.assert_array_equal, state[:2], before[:2])
    for samples in (SAMPLES, poisoned, poisoned):  # A good step starts the count again.
        state, _ = learner.optimise(state, samples, 1)
    with pytest.raises(Diverged):
        learner.optimise(state, poisoned, 1)


def with_advantage(sample, advantage):
    return dataclasses.replace(sample, columns=sample.columns | {"advantage": np.float32([advantage])})


POLICY_ALONE = {"method": "grpo", "loss__kl_coef": 0.0, "loss__entropy_coef": 0.0}


@pytest.mark.parametrize(
    ("parallel", "devices", "mean"),
    [
        ("pmap", 2, "tokens"),
        pytest.param("fsdp", 3, "responses", marks=pytest.mark.slow),
        pytest.param("fsdp", 1, "constant", marks=pytest.mark.slow),
    ],
)
def test_leaving_out_rows_without_an_advantage_changes_no_step(tiny_model, parallel, devices, mean):
    """Three rows have an advantage, so at least one of the four mini-batches has none."""
    samples = [sample if row % 4 == 0 else with_advantage(sample, 0) for row, sample in enumerate(SAMPLES)]
    fields = POLICY_ALONE | {"parallel": parallel, "loss__mean": mean, "train__minibatch_rows": 3}
    results = []
    for every_row in (True, False):
        learner, state = make_learner(tiny_model, devices, train__every_row=every_row, **fields)
        results.append((*learner.optimise(state, samples, 1), learner.collator.tokens["real"]))
    (expected, every, _), (state, report, computed) = results

    assert computed == sum(sample.length for sample in SAMPLES[::4])
    assert report.metrics["steps/idle_rows"] == pytest.approx(8 / 11) and "steps/idle_rows" not in every.metrics
    for name in ("steps/taken", "steps/counted_tokens", "loss/total", "policy/clip_share", "grad_norm"):
        assert report.metrics[name] == pytest.approx(every.metrics[name], rel=1e-4) and every.metrics[name]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-7), state.optimizer, expected.optimizer)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=5e-5), state.trained, expected.trained)


@pytest.mark.parametrize("changed", [{"loss__kl_coef": 0.1}, {"loss__entropy_coef": 0.1}, {"method": "pcsd"}, {}])
def test_only_the_policy_term_alone_lets_turns_go_unscored(changed):
    config = tiny_config("none", **POLICY_ALONE | changed)
    turns = [ScoredTurn(*[None] * 7, advantage=x, old_logp=None, ref_logp=None) for x in (0.0, 1.0)]
    assert METHODS[config.method].turns_to_score(turns, config) == (turns if changed else turns[1:])


def test_cut_replies_can_be_left_out_of_the_loss_and_its_mean(tiny_model):
    samples = [dataclasses.replace(sample, is_cut=row % 2 == 0) for row, sample in enumerate(SAMPLES)]
    learner, state = make_learner(tiny_model, loss__skip_cut_replies=True, train__minibatch_rows=99)
    _, norm, _ = learner.gradient(state, samples[1::2], 1)
    state, report = learner.optimise(state, samples, 1)
    assert report.metrics["grad_norm"] == pytest.approx(float(norm), rel=1e-5)
    assert set(report.tokens) == set(samples[1::2])


@pytest.mark.parametrize(
    ("fields", "advantage", "words"),
    [
        ({"loss__skip_cut_replies": True}, 1.0, "every reply was cut off"),
        (POLICY_ALONE, 0.0, "every advantage was 0"),
        ({"method": "sdft"}, 1.0, "the longest reply has 3"),
        ({"method": f"{__file__}:CONSTANT"}, 1.0, "does not change with the policy"),
    ],
)
def test_an_update_without_a_gradient_has_its_cause_named(tiny_model, fields, advantage, words):
    logp = OLD[0, :3]
    scores = {"advantage": advantage, "old_logp": logp, "ref_logp": logp, "response_cut": True}
    scores["views"] = {TEACHER: View(Context(), logp, None, np.ones((3, 32), np.float32))}
    turn = ScoredTurn("", HEADER, HEADER[:3], logp, "", "", True, **scores)
    learner, state = make_learner(tiny_model, **fields)
    metrics = learner.optimise(state, [sample_of(turn, Credit())], 1, state.trained)[1].metrics
    assert not metrics.get("grad_norm") and not metrics["steps/skipped"]
    episodes = [Episode(Task("", ""), 0, turns=[turn])]
    assert words in why_no_gradient(episodes, learner.step.config, metrics["steps/counted_tokens"])


def test_the_step_takes_the_learning_rate_of_its_update(tiny_model):
    learner, state = make_learner(tiny_model, train__warmup_updates=10)
    before = np.array(state.trained["params"]["norm"]["weight"])
    state, report = learner.optimise(state, SAMPLES, 2)
    # Adam's first step moves every weight by the learning rate.
    assert np.abs(state.trained["params"]["norm"]["weight"] - before).mean() == pytest.approx(2e-4, rel=0.02)
    assert report.metrics["learning_rate"] == pytest.approx(2e-4)


@pytest.mark.parametrize(
    ("decay", "rates"),
    [
        ("constant", [1, 1, 1, 1, 1]),
        ("linear", [0.775, 0.55, 0.325, 0.1, 0.1]),
        ("cosine", [0.868, 0.55, 0.232, 0.1, 0.1]),
    ],
)
@pytest.mark.parametrize("updates", [3, 99])
def test_the_schedule_has_a_horizon_of_its_own(tiny_model, decay, rates, updates):
    train = tiny_config(tiny_model).train
    train.update(learning_rate=1.0, warmup_updates=2, decay=decay, decay_updates=6, updates=updates)
    assert [learning_rate(train, update) for update in range(1, 8)] == pytest.approx([0.5, 1, *rates], abs=1e-3)


def test_bfloat16_compute_keeps_float32_weights_and_nearly_the_same_gradient(tiny_model, plain):
    learner, state = make_learner(tiny_model, 2, model__dtype="bfloat16", train__micro_tokens=64)
    errors = jax.tree.map(
        lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), mean_gradient(learner, state), plain[1]
    )
    assert min(jax.tree.leaves(errors)) > 1e-4 and max(jax.tree.leaves(errors)) < 0.15
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state.trained)} == {"float32"}


def test_the_gaps_autocorrelation_never_pairs_tokens_of_two_responses():
    alternating = gap_statistics([np.array([1.0, -1, 1]), np.array([1.0, -1, 1, -1])])
    assert alternating["autocorrelation"] == pytest.approx(-1)
    assert gap_statistics([np.array([3.0]), np.array([1.0])]) == {"mean": 2, "std": 1}
