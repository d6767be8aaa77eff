"""The stages of an update: who reads what, and what a method's parts are given and may return."""

import dataclasses
import shutil
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from tiny import ROOT, plain_scores, tiny_config, tiny_spec, write_model

from pcsd_jax.episodes import ScoredTurn, View, turns_of
from pcsd_jax.errors import UserError
from pcsd_jax.learning.samples import sample_of
from pcsd_jax.learning.scoring import Teacher
from pcsd_jax.objective import methods
from pcsd_jax.objective.methods import Context, Credit, Method
from pcsd_jax.runs.progress import obstacles
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.loop import train
from pcsd_jax.training.plan import KEPT_SKILL_TEXTS
from pcsd_jax.training.trainer import Trainer

SKILLS = {"near": "secret hint secret left", "far": "secret hint secret right right hint"}


def opened(model, **overrides):
    return Trainer(tiny_config(model, **overrides), jax.devices()[:1])


@pytest.fixture(scope="module")
def trainer(tiny_model):
    with opened(tiny_model) as trainer:
        yield trainer


@pytest.fixture(scope="module")
def episodes(trainer):
    """The random model seldom wins, so every other episode is given a reward."""
    return [dataclasses.replace(episode, reward=index % 2) for index, episode in enumerate(trainer.play())]


def learn(trainer, episodes):
    return trainer.step(trainer.score(episodes))


def assert_teacher_is(model, weights, chat, scored):
    rows = [
        (np.r_[chat.prefix(SKILLS[x.task.type]), turn.prompt_ids], turn.response_ids)
        for x in scored
        for turn in x.turns
    ]
    for turn, logp, entropy in zip(turns_of(scored), *jax.device_get(plain_scores(model, weights, rows)), strict=True):
        np.testing.assert_allclose(turn.teacher_logp, logp[: len(turn.response_ids)], atol=1e-5)
        np.testing.assert_allclose(turn.views["teacher"].entropy, entropy[: len(turn.response_ids)], atol=1e-5)


def test_the_teacher_reads_skills_then_the_students_very_ids(trainer, episodes):
    scored = trainer.score(episodes)
    assert {episode.task.type for episode in episodes} == set(SKILLS)
    assert_teacher_is(trainer.programs.learner.step.model, trainer.frozen_teacher, trainer.writer.chat, scored)
    for turn in turns_of(scored):
        np.testing.assert_allclose(turn.ref_logp, turn.old_logp, atol=1e-5)
    assert max(np.abs(turn.teacher_logp - turn.ref_logp).max() for turn in turns_of(scored)) > 0.1
    assert any(turn.advantage for turn in turns_of(scored)) and not any(turn.advantage for turn in turns_of(episodes))


def test_skills_reach_the_student_only_when_asked_for(tiny_model, trainer, episodes):
    def sees_skills(episode):
        return "secret hint secret" in chat.text(episode.turns[0].prompt_ids)

    chat = trainer.writer.chat
    assert not any(map(sees_skills, episodes))
    for episode in episodes:  # The random model may say the word itself, and is then shown its own action.
        for index, turn in enumerate(episode.turns):
            said = " ".join(earlier.action for earlier in episode.turns[:index])
            assert chat.text(turn.prompt_ids).count("secret") <= said.count("secret")
    with opened(tiny_model, method=Method(context=None, student_sees_skills=True)) as trainer:
        assert all(map(sees_skills, trainer.play() + trainer.validate()[0]))


def test_with_empty_skills_the_first_gap_is_zero(tiny_model, episodes, tmp_path):
    skills = shutil.copytree(ROOT / "tests/corridor/skills", tmp_path / "skills")
    for file in skills.glob("*.md"):
        file.write_text("")
    with opened(tiny_model, env__skills_dir=str(skills), train__minibatch_rows=99) as trainer:
        learn(trainer, episodes)
    assert max(np.abs(turn.gap).max() for turn in trainer.token_reports.values()) < 1e-5


@pytest.mark.parametrize(("teacher", "policys_share"), [("frozen", 0), ("live", 1), ("ema", 0.25)])
def test_how_far_the_teacher_follows_the_policy(tiny_model, episodes, teacher, policys_share):
    with opened(tiny_model, teacher=teacher, teacher_decay=0.75, train__old_logp="recompute") as trainer:
        before = turns_of(trainer.score(episodes))
        learn(trainer, episodes)
        after = trainer.score(episodes)
    pairs = list(zip(before, turns_of(after), strict=True))
    assert all((a.ref_logp == b.ref_logp).all() for a, b in pairs)
    assert any(np.abs(a.old_logp - b.old_logp).max() > 1e-3 for a, b in pairs)
    mixed = jax.tree.map(lambda a, b: a + policys_share * (b - a), trainer.frozen, trainer.snapshot.state.trained)
    assert_teacher_is(trainer.programs.learner.step.model, mixed, trainer.writer.chat, after)


def test_without_a_kl_penalty_the_reference_is_skipped_unless_the_method_may_read_it(tiny_model, episodes):
    with opened(tiny_model, loss__kl_coef=0.0, train__minibatch_rows=99) as trainer:
        without = learn(trainer, episodes)
    assert "reference" not in {call.name for call in trainer.programs.calls}
    assert "policy/kl" not in without and without["loss/kl"] == 0

    with opened(tiny_model, method=Method(), loss__kl_coef=0.0, train__minibatch_rows=99) as trainer:
        with_reference = learn(trainer, episodes)
    assert "policy/kl" in with_reference
    assert with_reference["grad_norm"] == pytest.approx(without["grad_norm"], rel=1e-5)


def test_under_the_policy_term_alone_only_turns_with_an_advantage_are_scored_and_trained(tiny_model, episodes):
    level = [x if x.group else dataclasses.replace(x, reward=0) for x in episodes]
    fields = {"loss__kl_coef": 0.0, "loss__entropy_coef": 0.0, "train__old_logp": "recompute"}
    with opened(tiny_model, method="grpo", **fields) as trainer:
        metrics = learn(trainer, level)
    useful = turns_of([episode for episode in level if episode.group])
    assert trainer.programs.learner.collator.tokens["real"] == 2 * sum(turn.length for turn in useful)
    assert metrics["steps/idle_rows"] == pytest.approx(1 - len(useful) / len(turns_of(level)))
    assert metrics["steps/idle_rows"] > 0 and not trainer.frozen


def test_skipped_rows_count_in_the_entropy_and_not_in_the_flops(tiny_model, episodes):
    def metrics(every_row):
        fields = {"loss__kl_coef": 0.0, "loss__entropy_coef": 0.0, "train__every_row": every_row}
        with opened(tiny_model, method="grpo", train__minibatch_rows=99, **fields) as trainer:
            row = learn(trainer, [dataclasses.replace(x, reward=0) for x in episodes])
        return row["policy/entropy"], row["speed/flops_per_second"] / row["speed/tokens_per_second"]

    (entropy, flops), (computed_entropy, computed_flops) = metrics(False), metrics(True)
    assert entropy == pytest.approx(computed_entropy, rel=1e-4) and flops == pytest.approx(computed_flops / 4)


def test_the_teacher_keeps_no_more_prefixes_than_the_plan_allows_for(trainer, episodes):
    skills = ["hint " * count for count in range(1, 13)]
    teacher = Teacher(trainer.programs.teacher, trainer.environments.chat, skills, trainer.programs.kept_prefixes)
    contexts = zip(turns_of(episodes), skills, strict=False)
    teacher.score(trainer.frozen, {turn: {"teacher": Context(text)} for turn, text in contexts})
    teacher.score(trainer.frozen, {x: {"teacher": Context("left " * 200)} for x in turns_of(episodes)})
    assert len(teacher._prefixes) == KEPT_SKILL_TEXTS < 12 and set(teacher._prefixes) < set(skills)


@pytest.mark.parametrize(
    ("text_of", "calls"),
    [(lambda group: "hint " * group + "left", 1), (lambda group: "hint " * 200 * bool(group) + "left", 2)],
    ids=["a short text for each task", "a long text that many rows share"],
)
def test_a_text_has_calls_of_its_own_only_where_that_pays(trainer, episodes, monkeypatch, text_of, calls):
    scorer, chat, turns = trainer.programs.teacher, trainer.environments.chat, turns_of(episodes)
    texts = {turn: text_of(episode.group) for episode in episodes for turn in episode.turns}
    monkeypatch.setattr(scorer, "score", score := Mock(wraps=scorer.score))
    views = trainer.teacher.score(trainer.frozen, {turn: {"teacher": Context(text)} for turn, text in texts.items()})
    assert score.call_count == calls
    rows = [(np.r_[chat.prefix(texts[turn]), turn.prompt_ids], turn.response_ids) for turn in turns]
    for turn, logp in zip(turns, np.array(plain_scores(scorer.model, trainer.frozen, rows)[0]), strict=True):
        np.testing.assert_allclose(views[turn]["teacher"].logp, logp[: len(turn.response_ids)], atol=1e-5)


@pytest.mark.parametrize(("text", "teacher_path", "warns"), [(" ", "", True), ("hint", "", False), ("", "big", False)])
def test_a_teacher_that_reads_nothing_is_named_unless_it_is_another_model(episodes, text, teacher_path, warns):
    def viewed(turn):
        return ScoredTurn.of(turn, old_logp=None, ref_logp=None, views={"teacher": View(Context(text), None, None)})

    config = tiny_config("none", teacher_path=teacher_path)
    assert bool(obstacles({}, [x.map_turns(viewed) for x in episodes], config)) == warns


def test_distillation_without_any_scored_turn_is_named(episodes):
    unscored = [x.map_turns(lambda turn: ScoredTurn.of(turn, old_logp=None, ref_logp=None)) for x in episodes]
    assert "no turn" in obstacles({"loss/distillation": 0.0}, unscored, tiny_config("none"))[0]
    assert obstacles({"loss/policy": 0.1}, unscored, tiny_config("none")) == []


def test_each_epoch_takes_every_turn_once_in_an_order_of_its_own(trainer, episodes, monkeypatch):
    learner, samples = trainer.programs.learner, [sample_of(x, Credit()) for x in turns_of(trainer.score(episodes))]
    monkeypatch.setattr(learner, "take_steps", lambda state, samples, batches, *_: np.concatenate(batches))
    once = learner.optimise(trainer.snapshot.state, samples, 1)
    twice = tiny_config("none", train__epochs=2)
    monkeypatch.setattr(learner, "step", dataclasses.replace(learner.step, config=twice))
    first, second = np.split(learner.optimise(trainer.snapshot.state, samples, 1), 2)
    assert (first == once).all() and (first != second).any() and sorted(second) == list(range(len(samples)))


def test_a_teacher_of_another_size_scores_and_the_reference_stays(tiny_model, episodes, tmp_path):
    spec = dataclasses.replace(tiny_spec("qwen3", tied=False), layers=3, width=48, vocab=24)
    with opened(tiny_model, teacher_path=str(write_model(tmp_path, spec, seed=1))) as trainer:
        scored = trainer.score(episodes)
    model = dataclasses.replace(trainer.programs.learner.step.model, spec=spec)
    assert_teacher_is(model, trainer.frozen_teacher, trainer.writer.chat, scored)
    assert all(np.allclose(turn.ref_logp, turn.sampler_logp, atol=1e-5) for turn in turns_of(scored))

    tokenizer = tmp_path / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("hint", "clue"))
    with pytest.raises(UserError, match="another tokenizer"):
        set_up(tiny_config(tiny_model, teacher_path=str(tmp_path)))


def test_views_credit_values_and_metrics_reach_the_step(tiny_model, episodes):
    def views(groups, update):
        contexts = {"teacher": Context(earlier_reply="hint"), "other": Context("secret", before_reply="left")}
        return {episode.turns[0]: contexts for group in groups for episode in group}

    def credit(groups, update):
        turns = [turn for group in groups for episode in group for turn in episode.turns]
        differences = {x: x.teacher_logp - x.views["other"].logp for x in turns if x.views}
        advantages = {turn: turn.entropy for turn in turns}
        return Credit(
            advantages, {"difference": differences}, {"turns": len(turns)}, {"seen": update.state["seen"] + 1}
        )

    method = Method(
        views=views,
        credit=credit,
        value_names=("difference",),
        weighting=lambda gap, mask, config, tokens: tokens.values["difference"],
        initial_state=lambda config: {"seen": np.int64(4)},
        metrics=lambda tokens, config: {"advantage": tokens.advantage},
    )
    with opened(tiny_model, method=method) as trainer:
        learn(trainer, episodes)
    now, report = trainer.snapshot, trainer.token_reports
    chat, entropies = trainer.writer.chat, np.concatenate([turn.entropy for turn in turns_of(episodes)])
    assert now.method_state == '{"seen": 5}' and now.metrics["method/turns"] == len(turns_of(episodes))
    assert now.metrics["method/advantage"] == pytest.approx(entropies.mean())

    viewed = [turn for turn in report if turn.views]
    first = [(chat.in_context(x.prompt_ids, Context(earlier_reply="hint"))[1], x.response_ids) for x in viewed]
    other = [
        (np.concatenate(chat.in_context(x.prompt_ids, Context("secret", "", "left"))), x.response_ids) for x in viewed
    ]
    logp = np.array(plain_scores(trainer.programs.learner.step.model, trainer.frozen_teacher, first + other)[0])
    assert len(viewed) == len(episodes) < len(report)
    for turn, difference in zip(viewed, logp[: len(viewed)] - logp[len(viewed) :], strict=True):
        np.testing.assert_allclose(report[turn].weight, difference[: len(turn.response_ids)], atol=1e-5)
    assert all(x.gap is None and not x.weight.any() for turn, x in report.items() if not turn.views)


def test_the_order_in_which_a_method_lists_its_views_does_not_matter(trainer, episodes):
    backwards = {turn: {"b": Context("hint"), "a": Context()} for turn in reversed(turns_of(episodes))}
    views = methods.teacher_views(Method(views=lambda *_: backwards), episodes, trainer.next_update())
    assert list(views) == turns_of(episodes) and all(list(named) == ["a", "b"] for named in views.values())


def test_a_state_that_cannot_be_saved_is_refused_before_the_weights_are_overwritten(tiny_model, episodes):
    method = Method(context=None, initial_state=lambda config: {}, credit=lambda *_: Credit(state={"seen": {1}}))
    with opened(tiny_model, method=method) as trainer, pytest.raises(UserError, match="cannot be saved"):
        learn(trainer, episodes)
    assert not trainer.snapshot.is_overwritten()


def test_generated_text_depends_on_the_update_the_call_and_the_index_alone(trainer):
    messages, limits = ["left", "left", "wait " * 99 + "right"], {"max_prompt_tokens": 24, "max_tokens": 12}
    generate = trainer.next_update().generate
    first, second = generate(messages, **limits), generate(messages, **limits)
    assert first != second and first[0] != first[1] and max(len(reply.split()) for reply in first + second) <= 12
    assert trainer.next_update().generate(messages[:2], **limits) == first[:2]
    assert trainer.writer.for_update(trainer.policy(), 2)(messages, **limits) != first
    cut = trainer.writer._prompt(messages[2], 24)
    assert cut.tolist() == trainer.writer.chat.prompt("wait " * 20 + "right").tolist()
    with pytest.raises(UserError, match="list of strings"):
        generate("left", **limits)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"context": lambda *_: None}, "Return a string"),
        ({"views": lambda groups, _: {groups[0][0].turns[0]: "hint"}}, "dictionary of Contexts"),
        (
            {"views": lambda groups, _: {groups[0][0].turns[0]: {"a": Context(earlier_turns=("user", "Hi"))}}},
            "take turns",
        ),
        ({"views": lambda groups, _: {groups[0][0]: {}}}, "keys are the turns"),
        ({"credit": lambda *_: {}}, "Return a Credit"),
        ({"credit": lambda groups, _: Credit({groups[0][0].turns[0]: np.zeros(99)})}, r"\(\d+,\), but gave it \(99,\)"),
        ({"credit": lambda *_: Credit(values={"mine": {}})}, "value_names"),
        ({"credit": lambda *_: Credit(metrics={"mine": [1, 2]})}, r"shape \(\), but has \(2,\)"),
        ({"credit": lambda *_: Credit(state=1)}, "initial_state"),
    ],
)
def test_a_methods_mistakes_are_named(trainer, episodes, parts, words):
    with pytest.raises(UserError, match=words):
        methods.teacher_views(Method(**parts), episodes, trainer.next_update())
        methods.checked_credit(Method(**parts), episodes, trainer.next_update())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"method": "sdft", "rollout__max_response_tokens": 3}, "sdft leaves out a reply's first 3 tokens"),
        ({"method": "grpo", "reward__win": 0.0, "loss__kl_coef": 0.0, "loss__entropy_coef": 0.0}, "teaches nothing"),
    ],
)
def test_a_run_without_a_gradient_goes_on_and_says_why(tiny_model, tmp_path, fields, words):
    rows = train(tiny_config(tiny_model, **fields), str(tmp_path), jax.devices()[:1])
    assert [row["grad_norm"] for row in rows[1:]] == [0, 0] and words in (tmp_path / "log.txt").read_text()


@pytest.mark.slow
def test_a_run_goes_on_when_every_reply_is_cut_and_left_out(tiny_model, tmp_path, monkeypatch):
    play = Trainer.play

    def all_cut(self):
        return [x.map_turns(lambda turn: dataclasses.replace(turn, response_cut=True)) for x in play(self)]

    monkeypatch.setattr(Trainer, "play", all_cut)
    rows = train(tiny_config(tiny_model, loss__skip_cut_replies=True), str(tmp_path), jax.devices()[:1])
    assert [row["steps/taken"] for row in rows[1:]] == [0, 0]
    assert "every reply was cut off" in (tmp_path / "log.txt").read_text()
