"""AgentOPSD, GRSD and OCSD against their recorded token advantages, and what their teachers read."""

import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest
from tiny import ROOT, tiny_config

from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import Context, Episode, ScoredTurn, Turn, View, turns_of
from pcsd_jax.errors import UserError
from pcsd_jax.learning.samples import sample_of
from pcsd_jax.objective import followups, methods
from pcsd_jax.objective.advantages import ADVANTAGES, with_advantages
from pcsd_jax.objective.builtin import METHODS
from pcsd_jax.objective.methods import Update, scaled_advantages
from pcsd_jax.settings import load_config
from pcsd_jax.training.trainer import Trainer

RECORDED = json.loads((ROOT / "tests/data/followups.json").read_text())


def recorded_episodes():
    """Each turn's observation is its number in the recording."""
    episodes = []
    for (group, _), rows in itertools.groupby(enumerate(RECORDED["turns"]), lambda x: (x[1]["group"], x[1]["episode"])):
        turns = []
        for number, row in rows:
            logp = np.array(row["old_logp"], np.float32)
            ids = np.random.default_rng(number).integers(3, 14, len(logp), np.int32)
            turns.append(Turn(str(number), np.array([1, 13, 0, 2], np.int32), ids, logp, "", "left", row["valid"]))
        reward = row["episode_reward"]
        episodes.append(Episode(Task("train/0", "near"), group, turns=turns, won=reward > 0, reward=reward))
    return episodes


class RecordedTeacher:
    def score(self, variables, contexts):
        def view(turn, context):
            name = "teacher_logp"
            if context.before_reply:
                name = "ablated_logp" if followups.PLACEHOLDER in context.before_reply else "full_logp"
            return View(context, np.array(RECORDED["turns"][int(turn.observation)][name], np.float32), None)

        return {turn: {name: view(turn, x) for name, x in named.items()} for turn, named in contexts.items()}


@pytest.fixture(scope="module")
def trainer(tiny_model):
    """The three methods differ only on the host, so one compiled step serves them all. It reports its advantages."""
    method = dataclasses.replace(METHODS["ocsd"], metrics=lambda tokens, config: {"advantage": tokens.advantage})
    with Trainer(tiny_config(tiny_model, advantage="turn", method=method), jax.devices()[:1]) as trainer:
        trainer.teacher = RecordedTeacher()
        yield trainer


@pytest.mark.parametrize(("name", "key"), [("agent_opsd", "agentopsd_paper"), ("grsd", "grsd"), ("ocsd", "ocsd")])
def test_the_step_gets_the_recorded_advantages_and_logs_their_factors(trainer, monkeypatch, name, key):
    method, compiled = METHODS[name], trainer.programs.learner.step.method
    assert (method.loss, method.weighting) == (compiled.loss, compiled.weighting)
    trainer.method = method
    monkeypatch.setattr(followups, "_write", lambda messages, update: ["hint"] * len(messages))

    scored = trainer.score(recorded_episodes())
    credit = methods.checked_credit(method, scored, trainer.next_update())
    samples = [sample_of(turn, credit) for turn in turns_of(scored)]
    _, values = trainer.programs.learner.accumulate(trainer.snapshot.state, samples, 1)
    for sample, row, expected in zip(samples, RECORDED["turns"], RECORDED["expected"][key], strict=True):
        np.testing.assert_allclose(values[sample]["method/advantage"], expected, atol=1e-4)
        np.testing.assert_allclose(values[sample]["weight"] * row["advantage"], expected, atol=1e-4)
    if name == "ocsd":
        assert [bool(turn.views) for turn in turns_of(scored)] == RECORDED["ocsd_selected"]


def episode(won, group=0, turns=1, prompt_tokens=4, unsure=0):
    def turn(index):
        logp = np.array([-2.0 if index == unsure else -1.0])
        texts = f"seen {index}".ljust(500, "."), f"said {index}".ljust(700, "!"), f"take cup {index} from desk 1"
        played = Turn(texts[0], np.zeros(prompt_tokens), np.zeros(1), logp, *texts[1:], True, advantage=1.0)
        return ScoredTurn.of(played, old_logp=logp, ref_logp=logp)

    return Episode(Task("", ""), group, f"goal {group}", [turn(index) for index in range(turns)], won=won)


def update_with(generate=None, config="alfworld"):
    """A token is a character."""
    return Update(1, load_config(config, {}), lambda task: "skills", None, generate, "".join, list)


@pytest.mark.parametrize(
    ("config", "limits"), [("alfworld", (8096, 512)), ("webshop", (8096, 512)), ("quickstart", (148, 11))]
)
def test_grsd_writes_lessons_and_then_a_guide_for_each_mixed_group(config, limits):
    calls = []

    def generate(messages, *, max_prompt_tokens, max_tokens):
        assert (max_prompt_tokens, max_tokens) == limits
        calls.append(messages)
        return [f"lesson {index}" for index in range(len(messages))] if len(calls) == 1 else ["guide", " \n"]

    episodes = [episode(True, turns=51), episode(False), episode(True, 1), episode(True, 2), episode(False, 2)]
    views = methods.teacher_views(METHODS["grsd"], episodes, update_with(generate, config))
    assert views == {turn: {"teacher": Context(before_template="guide")} for turn in turns_of(episodes[:2])}
    (won, lost, *others), (first, second) = calls
    assert len(others) == 2 and "succeeded" in won and "failed" in lost and "goal 0" in won
    assert "seen 49" in won and "seen 50" not in won
    assert "seen 0".ljust(400, ".") + "\n" in lost and "said 0".ljust(600, "!") + "\n" in lost
    assert "succeeded:\nlesson 0" in first and "failed:\nlesson 1" in first and "lesson 2" not in first
    assert "lesson 3" in second and "goal 2" in second


@pytest.mark.parametrize("name", ["agent_opsd", "grsd", "ocsd"])
def test_without_a_success_the_best_score_wins_and_unscored_episodes_change_nothing(name):
    def factors_and_requests(episodes):
        requests = []
        update = update_with(lambda messages, **limits: requests.extend(messages) or ["guide"] * len(messages))
        episodes = with_advantages(episodes, ADVANTAGES["episode"], update.config)
        contexts = methods.teacher_views(METHODS[name], episodes, update)

        def scored(turn):
            gap = np.sin([int(turn.observation[5]) + 1.0])
            named = contexts.get(turn, {})
            views = {x: View(named[x], turn.old_logp + gap * (x == "teacher"), None) for x in named}
            return dataclasses.replace(turn, views=views)

        credit = methods.checked_credit(METHODS[name], [x.map_turns(scored) for x in episodes], update)
        return np.concatenate(list(credit.values["factor"].values())), requests

    def ended(won, score, **more):
        return dataclasses.replace(episode(won, turns=3), score=score, reward=score, **more)

    by_success, asked = factors_and_requests([ended(False, 50), ended(True, 72), ended(False, 50)])
    unscored = [ended(None, 0, unscored=True), ended(None, 0, unscored=True, group=1)]
    by_score, asked_by_score = factors_and_requests([ended(None, 50), ended(None, 72), ended(None, 50), *unscored])
    assert np.ptp(by_success) > 0.05 and asked_by_score == asked
    np.testing.assert_array_equal(by_score, np.r_[by_success, np.ones(6)])


def test_grsd_cuts_the_teachers_prompt_from_the_left():
    group = [episode(True, prompt_tokens=4093), episode(False, prompt_tokens=4096)]
    views = followups.grsd.views([group], update_with(lambda messages, **limits: ["abcdef"] * len(messages), "webshop"))
    assert [views[turn]["teacher"].before_template for turn in turns_of(group)] == ["def", ""]


def test_ocsd_shows_what_followed_with_and_without_the_observations():
    two_follow, one_follows = episode(True, turns=4, unsure=1), episode(True, turns=4, unsure=2)
    views = followups.ocsd.views([[two_follow, one_follows]], update_with())
    assert list(views) == [two_follow.turns[1], one_follows.turns[2]]
    (full, ablated), (short, _) = ([x.before_reply for x in named.values()] for named in views.values())
    assert full.index("seen 2") < full.index("take ... from ...") < full.index("seen 3") and "cup" not in full
    for turn in two_follow.turns:
        full = full.replace(turn.observation, followups.PLACEHOLDER)
    assert ablated == full and "seen 3" in short and "take" not in short


@pytest.mark.parametrize(
    ("action", "outline"),
    [
        ("go to cabinet 1", "go to ..."),
        ("put soap bar 2 in/on toilet 1", "put ... in/on ..."),
        ("look", "look"),
        ("click[buy now]", "click[...]"),
        ("<search>who wrote it</search>", "<search>...</search>"),
        ("42", "..."),
        ("", "(none)"),
    ],
)
def test_ocsd_leaves_out_an_actions_names_and_arguments(action, outline):
    assert followups.outline(action) == outline


def test_agent_opsd_stays_finite_however_large_the_gaps():
    def with_gap(turn):
        return dataclasses.replace(turn, views={"teacher": View(Context(), np.array([-5000.0]), None)})

    with np.errstate(all="raise"):
        credit = methods.checked_credit(
            METHODS["agent_opsd"], [episode(False, turns=3).map_turns(with_gap)], update_with()
        )
    assert [x[0] for x in credit.advantages.values()] == pytest.approx([0.9, 1.07, 1.07], abs=0.01)


@pytest.mark.parametrize(
    ("factor", "words"),
    [(np.ones(3), r"shape \(\) or \(1,\), but gave it \(3,\)"), (None, "numbers, but gave it None")],
)
def test_wrong_factors_are_named(factor, words):
    method = scaled_advantages(lambda group, update: {group[0].turns[0]: factor})
    with pytest.raises(UserError, match=words):
        methods.checked_credit(method, [episode(True)], update_with())
