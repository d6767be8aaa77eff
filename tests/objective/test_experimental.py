"""The two experimental examples, on made-up scores."""

import dataclasses

import jax
import numpy as np
import pytest
from tiny import ROOT

from pcsd_jax.configs import base
from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import Episode, ScoredTurn, Turn, View
from pcsd_jax.learning.step import learned_loss
from pcsd_jax.objective import methods
from pcsd_jax.objective.losses import Tokens
from pcsd_jax.objective.methods import Method, Update
from pcsd_jax.user_code import import_object

CONFIG = base.get_config()
gate = import_object(f"{ROOT}/docs/examples/learned_gate.py:method")
skills = import_object(f"{ROOT}/docs/examples/evolving_skills.py:method")


def test_the_gate_starts_as_pcsd_and_learns_to_favour_the_tokens_of_good_turns():
    advantage, mask = np.array([[1.0], [-1.0]]), np.arange(8) < np.array([[8], [5]])
    logp, teacher_logp, entropy = np.random.default_rng(0).normal(-2, 0.2, (3, 2, 8)).astype(np.float32)
    values = {"teacher_entropy": advantage * mask}
    tokens = Tokens(mask, logp, 0 * entropy, logp, logp, teacher_logp, advantage, 0 * logp, 1, values=values)

    @jax.jit
    def weights(params):
        return [x.weighted(tokens._replace(params=params), CONFIG).weight for x in (gate, Method())]

    params = gate.learned.init(jax.random.key(0), CONFIG)
    np.testing.assert_array_equal(*weights(params))
    gradient = jax.jit(jax.grad(lambda x: learned_loss(gate, tokens, x, CONFIG).sum() / mask.sum()))(params)
    learned, pcsd = weights(jax.tree.map(lambda x, slope: x - slope, params, gradient))
    np.testing.assert_array_equal(np.sign(learned - pcsd), advantage * mask)


@pytest.mark.parametrize(("favoured", "kept"), [("good", ["rule 1"]), ("bad", [])])
def test_a_lesson_is_kept_only_if_it_favours_the_good_turns_of_later_episodes(favoured, kept):
    def episode(action, won):
        zero = np.zeros(1)
        turn = Turn("", zero, zero, zero, "", action, True, advantage=1.0 if won else -1.0)
        return Episode(Task("", "near"), 0, turns=[ScoredTurn.of(turn, old_logp=zero, ref_logp=zero)], won=won)

    def one_update(number, state):
        def generate(messages, **limits):
            assert all("failed: bad" in message and "succeeded: good" in message for message in messages)
            return [f"rule {number}"] * len(messages)

        def scored(turn):
            logp = {"teacher": np.zeros(1), "trial": np.ones(1) * (turn.action == favoured)}
            return dataclasses.replace(turn, views={x: View(y, logp[x], None) for x, y in views[turn].items()})

        episodes = [episode("good", True), episode("bad", False)]
        update = Update(number, CONFIG, lambda task: "skills", state, generate, None, None)
        views = methods.teacher_views(skills, episodes, update)
        read = {name: context.before_template for name, context in views[episodes[0].turns[0]].items()}
        return read, methods.checked_credit(skills, [x.map_turns(scored) for x in episodes], update).state

    read, state = one_update(1, skills.initial_state(CONFIG))
    assert read == {"teacher": "skills"}
    read, state = one_update(2, state)
    assert read == {"teacher": "skills", "trial": "skills\n\nrule 1"} and state["proposed"] == {"near": "rule 2"}
    assert one_update(3, state)[0]["teacher"].split("\n\n") == ["skills", *kept]
