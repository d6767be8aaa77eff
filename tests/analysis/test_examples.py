"""The examples of docs/extending.md. test_real_sweep.py trains with all four at once."""

from types import SimpleNamespace

import numpy as np
import pytest
from tiny import ROOT

from pcsd_jax.configs import base
from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import Episode
from pcsd_jax.objective.losses import Tokens, base_loss
from pcsd_jax.user_code import import_object


def example(path):
    return import_object(f"{ROOT}/docs/examples/{path}")


def episode(won, *actions):
    turns = [SimpleNamespace(action=x) for x in actions]
    return Episode(Task("task", "type"), 0, turns=turns, won=won, score=float(won), reward=10.0 * won)


@pytest.mark.parametrize("name", ["weighting", "loss", "advantage", "context"])
def test_the_guide_shows_the_file(name):
    assert (ROOT / f"docs/examples/own_{name}.py").read_text() in (ROOT / "docs/extending.md").read_text()


def test_the_loss_distils_only_without_a_positive_advantage():
    ones, config = np.ones((2, 1)), base.get_config()
    tokens = Tokens(ones, -3 * ones, ones, -3 * ones, -3 * ones, -ones, np.array([[1], [-1]]), ones / 2, 1)
    added = example("own_loss.py:method").loss(tokens, config) - base_loss(tokens, config)
    assert np.ravel(added) == pytest.approx([0, 0.01], abs=1e-6)


def test_the_advantage_and_the_context_see_the_group():
    group = [episode(True, "a"), episode(True, "b", "c"), episode(False, "d")]
    advantages = example("own_advantage.py:leave_one_out")(group, base.get_config())
    assert [list(values) for values in advantages] == [[0.5], [0.5, 0.5], [-1]]
    context = example("own_context.py:method").context
    assert [context(x, group, "S").rpartition(": ")[2] for x in group] == ["b, c", "a", "a"]
    assert context(group[0], [group[0], group[2]], "S") == "S"
