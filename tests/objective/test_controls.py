import numpy as np
import pytest

from pcsd_jax.configs import base
from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import Context, Episode, ScoredTurn, Turn
from pcsd_jax.errors import UserError
from pcsd_jax.objective import controls, methods
from pcsd_jax.objective.builtin import METHODS
from pcsd_jax.objective.methods import Update


def episode(group, kind):
    zero = np.zeros(1)
    turn = ScoredTurn.of(Turn("", zero, zero, zero, "", "", True), old_logp=zero, ref_logp=zero)
    return Episode(Task(str(group), kind), group, turns=[turn])


@pytest.mark.parametrize(("kinds", "read"), [("aabc", "bbca"), ("aa", ["", ""])])
def test_a_controls_teacher_never_reads_the_tasks_own_text(kinds, read):
    config = base.get_config()
    config.teacher_place = "in_message"
    episodes = [episode(group, kind) for group, kind in enumerate(kinds)]
    views = methods.teacher_views(controls.pcsd, episodes, Update(1, config, lambda task: task.type, *[None] * 4))
    assert [views[x.turns[0]]["teacher"] for x in episodes] == [Context(in_message=text) for text in read]


def test_another_context_is_not_an_empty_one_and_may_be_a_spare():
    a, b, empty = Context("a"), Context("b"), Context(" ")
    assert controls.other_contexts([a, empty, b]) == [b, b, a]
    assert controls.other_contexts([a, a], spare=[a, b]) == [b, b]


@pytest.mark.parametrize("name", ["grpo", "gkd", "sdpo"])
def test_a_method_that_reads_no_skills_gets_no_control(name):
    with pytest.raises(UserError, match="chooses its teacher's text itself"):
        controls.with_other_context(METHODS[name])
