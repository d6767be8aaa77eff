"""`opd` and the policy losses through the real step, against a plain loop over separate rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import plain_forward, tiny_config

from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import TEACHER, Context, Episode, ScoredTurn, View
from pcsd_jax.learning.samples import sample_of
from pcsd_jax.objective.methods import Update, checked_credit
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.programs import build_programs_for
from pcsd_jax.training.state import initial_snapshot

DICE, COEF = np.random.default_rng(0), 0.7


def random_turn(length):
    prompt, response = DICE.integers(14, size=DICE.integers(4, 30)), DICE.integers(14, size=length)
    old, teacher = -2.7 + 0.5 * DICE.standard_normal((2, length), np.float32)
    scores = {"old_logp": old, "ref_logp": old, "views": {TEACHER: View(Context(), teacher, None)}}
    return ScoredTurn("", prompt, response, old, "", "", True, advantage=DICE.normal(), **scores)


TURNS = [random_turn(length) for length in (1, 3, 4, 9, 16, 7, 12)]


def plain_loss(method, policy, model, variables, known_ids):
    rows = [np.r_[turn.prompt_ids, turn.response_ids] for turn in TURNS]
    hidden, head, _ = plain_forward(model, variables, np.array([np.pad(row, (0, 48 - len(row))) for row in rows]))
    losses = []
    for turn, logits in zip(TURNS, hidden @ head[:known_ids].T, strict=True):
        positions = len(turn.prompt_ids) - 1 + np.arange(len(turn.response_ids))
        logp = jax.nn.log_softmax(logits)[positions, turn.response_ids]
        advantage = turn.advantage + (COEF * (turn.teacher_logp - turn.old_logp) if method == "opd" else 0)
        ratio = jnp.exp(jnp.mean(logp - turn.old_logp) if policy == "gspo" else logp - turn.old_logp)
        loss = -jnp.minimum(advantage * ratio, advantage * jnp.clip(ratio, 0.8, 1.28))
        if policy == "ppo":
            loss = jnp.where(advantage < 0, jnp.minimum(loss, -3 * advantage), loss)
        if policy == "cispo":
            loss = -jax.lax.stop_gradient(jnp.minimum(ratio, 1.5)) * advantage * logp
        losses.append(loss)
    return jnp.mean(jnp.stack(losses) if policy == "gspo" else jnp.concatenate(losses))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "policy", "parallel"), [("opd", "ppo", "fsdp"), ("grpo", "gspo", "pmap"), ("grpo", "cispo", "fsdp")]
)
def test_four_devices_give_the_formulas_loss_and_gradient(tiny_model, method, policy, parallel):
    config = tiny_config(tiny_model, method=method, parallel=parallel, train__micro_tokens=64, pcsd__coef=COEF)
    config.loss.update(policy=policy, clip_high=0.28, cispo_cap=1.5, kl_coef=0.0, entropy_coef=0.0)
    experiment = set_up(config, jax.devices()[:4])
    learner = build_programs_for(experiment, {}).learner
    state = initial_snapshot(experiment.plan, experiment.method, experiment.tensors).state

    update = Update(1, config, lambda task: "skills", None, None, None, None)
    credit = checked_credit(experiment.method, [Episode(Task("", ""), 0, turns=TURNS)], update)
    samples = [sample_of(turn, credit) for turn in TURNS]
    grads, _, _ = learner.gradient(state, samples, 1)

    def plain(variables):
        return plain_loss(method, policy, learner.step.model, variables, experiment.environments.chat.size)

    expected, expected_grads = jax.jit(jax.value_and_grad(plain))(jax.device_get(state.trained))
    largest = max(np.abs(x).max() for x in jax.tree.leaves(expected_grads))
    loss = learner.optimise(state, samples, 1)[1].metrics["loss/total"]
    assert loss == pytest.approx(float(expected), rel=1e-4) and largest > 0
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4 * largest), grads, expected_grads)
