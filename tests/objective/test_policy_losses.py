"""The policy losses, the means and `opd`, against plain loops in float64."""

import itertools

import jax
import numpy as np
import pytest
from tiny import tiny_config

from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import TEACHER, Context, Episode, ScoredTurn, View
from pcsd_jax.errors import UserError
from pcsd_jax.learning.step import token_values
from pcsd_jax.objective import methods
from pcsd_jax.objective.advantages import ADVANTAGES
from pcsd_jax.objective.builtin import METHODS
from pcsd_jax.objective.losses import Tokens, is_clipped, mean_terms, policy_loss
from pcsd_jax.objective.methods import Update
from pcsd_jax.settings import check_config

DICE = np.random.default_rng(0)
LENGTHS = [1, 4, 7, 2, 8, 5]
MASK = np.arange(8) < np.array(LENGTHS)[:, None]
LOGP, OLD, SAMPLER, TEACHERS = -2 + 0.6 * DICE.standard_normal((4, *MASK.shape), np.float32)
ADVANTAGE = np.float32([[1], [-1], [0.5], [-2], [1.5], [-0.3]])
TOKENS = Tokens(MASK, LOGP, LOGP, OLD, OLD, TEACHERS, ADVANTAGE, LOGP, 1, sampler_logp=SAMPLER)


def plain(logp, policy, mean, cap, advantage=ADVANTAGE):
    """The loss and the clipped tokens. CISPO's ratio is read from LOGP, so that it has no gradient."""
    sums, clipped = np.zeros(len(LENGTHS)), np.zeros(MASK.shape, bool)
    for row, length in enumerate(LENGTHS):
        for t in range(length):
            a, ratio = np.broadcast_to(advantage, MASK.shape)[row, t], np.exp(logp[row, t] - OLD[row, t])
            if policy == "gspo" and (cap or advantage.shape[1] > 1):  # GSPO-token, for tokens that count unequally
                ratio = np.exp(np.mean(LOGP[row, :length] - OLD[row, :length]) + logp[row, t] - LOGP[row, t])
            elif policy == "gspo":
                ratio = np.exp(np.mean(logp[row, :length] - OLD[row, :length]))
            if policy == "cispo":
                ratio = np.exp(LOGP[row, t] - OLD[row, t])
                loss, clipped[row, t] = -min(ratio, 1.5) * a * logp[row, t], ratio > 1.5
            else:
                loss, clipped[row, t] = (
                    -min(a * ratio, a * np.clip(ratio, 0.8, 1.28)),
                    ratio > 1.28 if a > 0 else ratio < 0.8,
                )
            if policy == "ppo" and a < 0:
                loss = min(loss, -3 * a)
            sums[row] += loss * (min(np.exp(OLD[row, t] - SAMPLER[row, t]), cap) if cap else 1)
    means = {"tokens": sums.sum() / sum(LENGTHS), "responses": np.mean(sums / LENGTHS), "constant": sums.mean() / 16}
    return means[mean], clipped


def assert_same_loss_and_gradient(ours, theirs):
    loss, grad = jax.value_and_grad(ours)(LOGP)
    logp, steps = LOGP.astype(float), 1e-6 * np.eye(MASK.size).reshape(-1, *MASK.shape)
    assert loss == pytest.approx(theirs(logp), rel=1e-5)
    np.testing.assert_allclose(grad.ravel(), [(theirs(logp + x) - theirs(logp - x)) / 2e-6 for x in steps], atol=1e-6)


@pytest.mark.parametrize(
    ("policy", "mean", "cap"),
    [
        *itertools.product(("ppo", "gspo", "cispo"), ["auto"], (0.0, 2.0)),
        ("ppo", "responses", 0.0),
        ("ppo", "constant", 0.0),
    ],
)
def test_policy_losses_and_means(policy, mean, cap):
    config = tiny_config("none")
    config.loss.update(policy=policy, mean=mean, sampler_cap=cap, clip_high=0.28, cispo_cap=1.5)
    meant = {"gspo": "responses"}.get(policy, "tokens") if mean == "auto" else mean
    factor, count = mean_terms(MASK.astype(np.float32), "tokens", config)

    def loss(logp):
        return (factor * policy_loss(TOKENS._replace(logp=logp), config)).sum() / count.sum()

    assert_same_loss_and_gradient(loss, lambda logp: plain(logp, policy, meant, cap)[0])
    clipped = plain(LOGP, policy, meant, cap)[1]
    assert (is_clipped(TOKENS, config) & MASK == clipped).all() and clipped.any()


def turn(row=0, response="", action=""):
    length = LENGTHS[row]
    old, views = OLD[row, :length], {TEACHER: View(Context(), TEACHERS[row, :length], None)}
    scores = {"old_logp": old, "ref_logp": old, "views": views, "advantage": ADVANTAGE[row, 0]}
    return ScoredTurn("", np.zeros(1), np.zeros(length), old, response, action, True, **scores)


def update_for(config):
    return Update(1, config, lambda task: "skills", None, None, None, None)


@pytest.mark.parametrize("policy", ["ppo", "gspo", "cispo"])
def test_opd_is_grpo_on_advantages_raised_by_the_gap(policy):
    config, opd = tiny_config("none", pcsd__coef=0.7, loss__clip_high=0.28), METHODS["opd"]
    config.loss.update(policy=policy, cispo_cap=1.5, kl_coef=0.0, entropy_coef=0.0)
    episode = Episode(Task("", ""), 0, turns=[turn(row) for row in range(len(LENGTHS))])
    credit = methods.checked_credit(opd, [episode], update_for(config))
    advantage, gain = (
        np.array([np.pad(x, (0, 8 - len(x))) for x in by_turn.values()])
        for by_turn in (credit.advantages, credit.values["gain"])
    )

    def term(name, logp):
        tokens = TOKENS._replace(logp=logp, advantage=advantage, values={"gain": gain})
        return token_values(opd, tokens, config)[name].sum() / MASK.sum()

    raised = ADVANTAGE + 0.7 * (TEACHERS - OLD)
    assert_same_loss_and_gradient(lambda x: term("loss/total", x), lambda x: plain(x, policy, "tokens", 0, raised)[0])
    assert term("loss/policy", LOGP) == pytest.approx(plain(LOGP, policy, "tokens", 0)[0], rel=1e-5)
    assert term("policy/clip_share", LOGP) == pytest.approx(
        plain(LOGP, policy, "tokens", 0, raised)[1].sum() / MASK.sum()
    )


def test_sdpo_reads_another_winner_or_else_the_last_observation():
    def episode(group, won, *actions, last=""):
        turns = [turn(response=f"I {action}", action=action) for action in actions]
        return Episode(Task("", ""), group, turns=turns, won=won, last_observation=last)

    episodes = [
        *(episode(0, True, "a", "b", last="won"), episode(0, False, "c", last="lost")),
        *(episode(1, True, "d"), episode(1, True, "e")),
        episode(2, False, "f"),
    ]
    views = methods.teacher_views(
        METHODS["sdpo"], episodes, update_for(tiny_config("none", teacher_place="in_message"))
    )
    read = [views[x.turns[0]][TEACHER].in_message if x.turns[0] in views else None for x in episodes]
    assert read == ["won", "a\nb", "I e", "I d", None]


@pytest.mark.parametrize(
    ("scores", "read"),
    [
        ([50, 72, 72], ["1", "2", "1"]),
        ([None, -3, -50], ["1", "last", "1"]),
        ([7, 7], ["last", "last"]),
        ([7], ["last"]),
        ([None, None], ["last", "last"]),
    ],
)
def test_without_a_success_sdpo_reads_another_of_the_best_scored(scores, read):
    outcomes = [{"won": None, "score": score or 0.0, "unscored": score is None} for score in scores]
    group = [
        Episode(Task("", ""), 0, turns=[turn(response=str(index))], last_observation="last", **outcome)
        for index, outcome in enumerate(outcomes)
    ]
    views = methods.teacher_views(METHODS["sdpo"], group, update_for(tiny_config("none")))
    assert [views[x.turns[0]][TEACHER].before_template for x in group] == read


def test_a_contexts_text_goes_where_the_config_says():
    episodes = [Episode(Task("", ""), 0, turns=[turn()])]
    views = methods.teacher_views(
        METHODS["pcsd"], episodes, update_for(tiny_config("none", teacher_place="earlier_turn"))
    )
    assert list(views.values()) == [{TEACHER: Context(earlier_reply="skills")}]


def test_dr_grpo_centres_rewards_and_does_not_scale_them():
    group = [Episode(Task("", ""), 0, turns=[turn()] * turns, reward=reward) for turns, reward in ((2, 10), (1, 4))]
    assert [x.tolist() for x in ADVANTAGES["dr_grpo"](group, None)] == [[3, 3], [-3]]


@pytest.mark.parametrize("name", ADVANTAGES)
def test_equal_rewards_give_no_advantage_although_their_mean_is_rounded(name):
    group = [Episode(Task("", ""), 0, turns=[turn()], reward=0.1) for _ in range(6)]
    assert np.mean([0.1] * 6) != 0.1 and not np.any(ADVANTAGES[name](group, tiny_config("none")))


def test_a_sampler_correction_that_would_do_nothing_is_refused():
    with pytest.raises(UserError, match="old_logp to recompute"):
        check_config(tiny_config("none", loss__sampler_cap=2.0))
