"""Every Method that docs/extending.md shows goes through the trainer's calls and their checks, on made-up scores."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from tiny import ROOT

from pcsd_jax.configs import base
from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import Episode, ScoredTurn, Turn, View
from pcsd_jax.learning.samples import sample_of
from pcsd_jax.learning.step import learned_loss, token_values, tokens_of
from pcsd_jax.objective import methods
from pcsd_jax.objective.methods import Update

BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)


def episode(won):
    logp = np.array([-1.0, -2.0, -0.5])
    turn = Turn("seen", logp, logp, logp, "reply", "action", True, advantage=won - 0.5, entropy=-logp)
    return Episode(Task("", ""), 0, turns=[ScoredTurn.of(turn, old_logp=logp, ref_logp=logp) for _ in "ab"], won=won)


@pytest.mark.parametrize("block", [x for x in BLOCKS if "\nmethod = " in x], ids=lambda x: x.split("method = ")[1][:40])
def test_the_method_runs(block):
    exec(block, names := {})
    method, config, episodes = names["method"], base.get_config(), [episode(True), episode(False)]
    state = method.initial_state(config) if method.initial_state else None
    update = Update(1, config, lambda task: "skills", state, lambda messages, **limits: ["tip"], None, None)
    contexts = methods.teacher_views(method, episodes, update)

    def scored(turn):
        views = {name: View(x, turn.old_logp / 2, turn.entropy) for name, x in contexts.get(turn, {}).items()}
        return dataclasses.replace(turn, views=views)

    episodes = [x.map_turns(scored) for x in episodes]
    sample = sample_of(episodes[0].turns[0], methods.checked_credit(method, episodes, update))
    columns = {name: values[None] for name, values in sample.columns.items()} | {"update": 1}
    logp, params = columns["old_logp"], method.learned and method.learned.init(None, config)
    tokens = tokens_of(logp < 0, logp, -logp, columns, params)
    if method.divergence:
        uniform = np.full((3, 40), -np.log(40), np.float32)
        tokens = tokens._replace(divergence=method.divergence(uniform, uniform, config)[None])

    def step():
        values = token_values(method, method.weighted(tokens, config), config)
        return values, method.learned and learned_loss(method, tokens, params, config)

    values, _ = jax.eval_shape(step)
    assert {x.shape for x in values.values()} == {(1, 3)} and ("weight" in values or method.divergence)
