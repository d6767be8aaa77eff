import collections
import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pcsd_jax.configs import base
from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import Episode, Turn
from pcsd_jax.errors import UserError
from pcsd_jax.learning import step
from pcsd_jax.objective import losses
from pcsd_jax.objective.advantages import ADVANTAGES, with_advantages
from pcsd_jax.objective.builtin import METHODS
from pcsd_jax.objective.methods import Method
from pcsd_jax.user_code import import_object

DATA = Path(__file__).parents[1] / "data"
BATCH = json.loads((DATA / "objectives.json").read_text())
RECORDED = json.loads((DATA / "advantages.json").read_text())
MASK, LOGP, ENTROPY = np.array(BATCH["mask"], bool), np.array(BATCH["logp"]), np.array(BATCH["entropy"])
Targets = collections.namedtuple("Targets", "advantage old_logp ref_logp teacher_logp")
TARGETS = Targets(np.array(BATCH["advantage"])[:, None], *(np.array(BATCH[name]) for name in Targets._fields[1:]))


def token_values(method, config, logp=LOGP, targets=TARGETS):
    fixed = targets._asdict() | {"update": BATCH["update"], "has_teacher": method.has_teacher}
    tokens = losses.Tokens(MASK, logp, ENTROPY, weight=None, **fixed)
    return step.token_values(method, method.weighted(tokens, config), config)


def loss_and_gradients(method, targets=TARGETS, **pcsd):
    config = base.get_config()
    config.pcsd.update(pcsd)

    def loss(logp):
        return token_values(METHODS[method], config, logp, targets)["loss/total"].sum() / MASK.sum()

    return jax.jit(jax.value_and_grad(loss))(LOGP)


@pytest.mark.parametrize("method", sorted(BATCH["expected"]))
def test_loss_and_gradient_match_the_reference(method):
    loss, gradient = loss_and_gradients(method)
    np.testing.assert_allclose(loss, BATCH["expected"][method]["loss"], atol=2e-7, rtol=1e-5)
    np.testing.assert_allclose(gradient, BATCH["expected"][method]["grad_logp"], atol=2e-8, rtol=1e-5)


@pytest.mark.parametrize(
    ("method", "settings", "equal"),
    [("pcsd", {"coef": 0.0}, "grpo"), ("pcsd", {"n_max": 1}, "sdar")],
)
def test_special_cases(method, settings, equal):
    for ours, theirs in zip(loss_and_gradients(method, **settings), loss_and_gradients(equal), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-8)


def test_skill_grpo_is_grpo_with_the_skills_in_the_students_prompt():
    loss, gradient = loss_and_gradients("skill_grpo")
    np.testing.assert_allclose(loss, BATCH["expected"]["grpo"]["loss"], atol=2e-7, rtol=1e-5)
    np.testing.assert_allclose(gradient, BATCH["expected"]["grpo"]["grad_logp"], atol=2e-8, rtol=1e-5)
    assert [name for name, method in METHODS.items() if method.student_sees_skills] == ["skill_grpo"]
    assert not METHODS["skill_grpo"].has_teacher


@pytest.mark.parametrize("method", ["pcsd", "opsd", "rlsd", "skill_sd"])
def test_the_logged_terms_add_up_to_the_loss(method):
    values = token_values(METHODS[method], base.get_config())
    terms = [value for name, value in values.items() if name.startswith("loss/") and name != "loss/total"]
    assert len(terms) >= 3 and all(np.any(term) for term in terms)
    np.testing.assert_allclose(sum(terms), values["loss/total"], atol=1e-6)


def test_the_logged_weight_of_rlsd_is_the_one_that_scales_its_advantage():
    config = base.get_config()
    values = token_values(METHODS["rlsd"], config)
    scaled = token_values(
        METHODS["grpo"], config, targets=TARGETS._replace(advantage=TARGETS.advantage * values["weight"])
    )
    np.testing.assert_allclose(values["loss/total"], scaled["loss/total"], atol=1e-6)


def test_a_method_without_a_teacher_distils_nothing():
    assert not token_values(Method(context=None), base.get_config())["weight"].any()


def test_the_upper_clip_can_differ_from_the_lower():
    config = base.get_config()
    config.loss.clip_high = 0.28
    ratios, advantage = np.array([[0.75, 1.25, 1.5]] * 2), np.array([[1.0], [-1.0]])
    tokens = losses.Tokens(ratios > 0, np.log(ratios), None, 0, None, None, advantage, None, 1)
    np.testing.assert_allclose(losses.policy_loss(tokens, config), [[-0.75, -1.25, -1.28], [0.8, 1.25, 1.5]], rtol=1e-6)
    assert losses.is_clipped(tokens, config).tolist() == [[False, False, True], [True, False, False]]


@pytest.mark.parametrize(
    ("parts", "came"),
    [
        ({"loss": lambda tokens, config: jnp.mean(tokens.logp)}, r"the shape \(\)"),
        ({"loss": lambda tokens, config: tokens.logp.sum(1, keepdims=True)}, r"the shape \(6, 1\)"),
        ({"loss": losses.Sum(mine=lambda tokens, config: None)}, "a NoneType"),
        ({"weighting": lambda gap, mask, config: gap.mean(0)}, r"the shape \(\d+,\)"),
        ({"weighting": lambda gap, mask, config: gap.mean()}, r"the shape \(\)"),
        ({"metrics": lambda tokens, config: {"mine": tokens.logp[:, 0]}}, r"the shape \(6,\)"),
    ],
)
def test_a_result_of_the_wrong_shape_is_the_users_error(parts, came):
    with pytest.raises(UserError, match=rf"\[rows, T\], which is \(6, \d+\) here, but it returned {came}"):
        token_values(Method(**parts), base.get_config())


@pytest.mark.parametrize("weight", [0.25, np.full((6, 1), 0.25)])
def test_a_weighting_may_give_a_constant_or_one_weight_for_each_response(weight):
    values = token_values(Method(weighting=lambda gap, mask, config: weight), base.get_config())
    np.testing.assert_array_equal(values["weight"], 0.25 * MASK)


def test_step_mean_has_one_gate_for_each_response():
    gap = (TARGETS.teacher_logp - LOGP) * MASK
    gate = 1 / (1 + np.exp(-5 * gap.sum(1, keepdims=True) / MASK.sum(1, keepdims=True)))
    loss, gradient = loss_and_gradients("step_mean")
    grpo = BATCH["expected"]["grpo"]
    np.testing.assert_allclose(loss, grpo["loss"] + 0.01 * (gate * gap).sum() / MASK.sum(), atol=2e-7)
    np.testing.assert_allclose(gradient, grpo["grad_logp"] - 0.01 * gate * MASK / MASK.sum(), atol=2e-8)


def test_a_huge_ratio_leaves_the_gradient_finite():
    _, gradient = loss_and_gradients("pcsd", TARGETS._replace(old_logp=LOGP - 200, ref_logp=LOGP + 200))
    assert jnp.isfinite(gradient).all()


@pytest.mark.parametrize("name", ["episode", "turn", "gigpo", "gigpo_no_std"])
def test_advantages_match_the_reference(name):
    config = base.get_config()
    config.reward.gigpo_divides_by_std = name != "gigpo_no_std"
    values = []
    for number, rows in itertools.groupby(RECORDED["turns"], lambda row: row["group"]):
        group = []
        for _, turns in itertools.groupby(rows, lambda row: row["episode"]):
            turns = list(turns)
            played = [Turn(row["observation"], None, None, None, "", "", row["valid"]) for row in turns]
            group.append(Episode(Task("", ""), number, turns=played, reward=sum(row["reward"] for row in turns)))
        values += ADVANTAGES[name.removesuffix("_no_std")](group, config)
    np.testing.assert_allclose(np.concatenate(values), RECORDED["expected"][name], atol=2e-5)


def played(reward, *turn_rewards, group=0, **outcome):
    turns = [Turn(f"seen {k}", None, None, None, "", "", True, reward=x) for k, x in enumerate(turn_rewards or [0])]
    return Episode(Task("", ""), group, turns=turns, reward=reward, **outcome)


@pytest.mark.parametrize("name", [*ADVANTAGES, "own"])
def test_an_unscored_episode_has_no_advantage_and_stays_out_of_the_baseline(name):
    own = f"{DATA.parents[1]}/docs/examples/own_advantage.py:leave_one_out"
    advantage, config = ADVANTAGES.get(name) or import_object(own), base.get_config()
    scored, unscored = [played(-3), played(-1)], played(0, unscored=True)
    alone, nothing_scored = played(5, group=1), played(0, group=2, unscored=True)
    episodes = [scored[0], unscored, scored[1], alone, played(0, group=1, unscored=True)]
    found = [x.turns[0].advantage for x in with_advantages([*episodes, nothing_scored], advantage, config)]
    (worse,), (better,) = advantage(scored, config)
    assert worse < 0 and found == [worse, 0, better, 0, 0, 0]


def test_gigpo_counts_each_turns_reward_once_and_only_from_that_turn_on():
    config = base.get_config()
    config.reward.update(gigpo_divides_by_std=False, gigpo_discount=0.5)
    # Both episodes end with a reward of 8. The first gains 4 more in its first turn, and the second 2 in its last.
    first, second = ADVANTAGES["gigpo"]([played(12, 4, 0), played(10, 0, 2)], config)
    returns = np.array([[4 + 0.5 * 8, 8], [0.5 * 10, 10]])
    np.testing.assert_allclose([first, second], np.array([[1], [-1]]) + returns - returns.mean(0))


@pytest.mark.parametrize(("method", "logs_weights"), [("grpo", False), ("sdar", True)])
def test_only_a_method_with_a_weighting_logs_weights(method, logs_weights):
    assert ("weight" in token_values(METHODS[method], base.get_config())) == logs_weights


def test_a_turn_without_a_teacher_is_not_distilled_whatever_its_weight():
    method = Method(context=None, weighting=lambda gap, mask, config, tokens: 1.0)
    values = token_values(method, base.get_config())
    assert values["weight"].any() and not values["loss/distillation"].any()


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"value_names": "mine"}, "a tuple of names"),
        ({"value_names": ("mine",)}, "no credit"),
        ({"learned": {"mine": 1.0}}, "must be a Learned"),
        ({"metrics": lambda tokens, config: tokens.logp}, "dictionary of arrays"),
    ],
)
def test_parts_of_the_wrong_kind_are_named(parts, words):
    with pytest.raises(UserError, match=words):
        token_values(Method(**parts), base.get_config())
