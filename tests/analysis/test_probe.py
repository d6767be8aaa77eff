import dataclasses
import json
import shutil

import jax
import numpy as np
import optax
import pytest
from chat_models import write_chat_model
from tiny import ROOT, launch, plain_scores, tiny_config, tiny_spec, write_model

from pcsd_jax.analysis.probe import distillation_term, probe
from pcsd_jax.analysis.probe_findings import Findings, Gradient, format_summary, summarise
from pcsd_jax.analysis.tables import as_json
from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import TEACHER, Context, Episode, ScoredTurn, View, turns_of
from pcsd_jax.errors import UserError
from pcsd_jax.objective import losses
from pcsd_jax.objective.methods import Method
from pcsd_jax.settings import load_config
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.loop import train
from pcsd_jax.training.state import load_frozen

OTHER_TYPE = {"near": Task("other", "far"), "far": Task("other", "near")}


def on_one_device(tree):
    return jax.tree.map(np.asarray, tree)


def plain_model(experiment, spec=None):
    return experiment.plan.model(experiment.environments.chat.size, spec)


def assert_sampled_by(model, weights, turns, prompts):
    expected, _ = plain_scores(
        model, on_one_device(weights), list(zip(prompts, [x.response_ids for x in turns], strict=True))
    )
    for turn, logp in zip(turns, np.asarray(expected), strict=True):
        np.testing.assert_allclose(turn.sampler_logp, logp[: len(turn.response_ids)], atol=2e-4)


@pytest.fixture(scope="module")
def probed(tiny_model, tmp_path_factory):
    """Under fsdp on four devices, with a wider model as the teacher."""
    spec = dataclasses.replace(tiny_spec(), width=64)
    teacher = write_model(tmp_path_factory.mktemp("teacher"), spec, seed=1)
    config = tiny_config(tiny_model, method="grpo_opsd", teacher_path=str(teacher), train__minibatch_rows=64)
    # With this parser the random model wins some episodes, and so the policy has a gradient.
    (teacher / "first_letter.py").write_text(
        "def parse(reply): return 'left' * reply.startswith(('l', 'r', 'w')), True"
    )
    config.dialogue.parser = f"{teacher}/first_letter.py:parse"
    return set_up(config), probe(config, tasks=3)


@pytest.mark.parametrize("player", ["teacher", "mismatched"])
def test_the_teacher_plays_with_its_own_weights_after_the_skills(probed, player):
    experiment, found = probed
    episodes = found.episodes[player]
    assert [x.task for x in episodes] == [x.task for x in found.episodes["student"]]
    prompts = []
    for episode in episodes:
        skills = experiment.environments.skills_for(
            episode.task if player == "teacher" else OTHER_TYPE[episode.task.type]
        )
        prompts += [
            np.concatenate([experiment.environments.chat.paragraph(skills), x.prompt_ids]) for x in episode.turns
        ]
    model = plain_model(experiment, experiment.plan.teacher_spec)
    assert_sampled_by(model, experiment.load_teacher({}), turns_of(episodes), prompts)


def test_norms_cosine_and_coefficient_are_those_of_plain_gradients(probed):
    experiment, found = probed
    turns, weights = (
        turns_of(found.episodes["student"]),
        on_one_device(load_frozen(experiment.plan, experiment.tensors)),
    )
    rows, tokens = [(x.prompt_ids, x.response_ids) for x in turns], sum(len(x.response_ids) for x in turns)
    _, backward = jax.vjp(lambda x: plain_scores(plain_model(experiment), x, rows)[0], weights)

    def gradient(by_turn):
        """Of the mean over tokens of −by_turn × log-prob."""
        return backward(np.broadcast_to(np.float32(by_turn)[:, None] / -tokens, (len(turns), 16)))

    policy, distillation = gradient([x.advantage for x in turns]), gradient([0.01 * 0.5] * len(turns))
    norms = float(optax.tree.norm(policy)), float(optax.tree.norm(distillation))
    assert found.gradients["policy"].norm == pytest.approx(norms[0], rel=1e-3)
    cosine = float(optax.tree.vdot(policy, distillation)) / (norms[0] * norms[1])
    assert found.gradients["distillation"] == pytest.approx((norms[1], cosine), rel=1e-3)
    assert summarise(found)["equalising_coef"] == pytest.approx(0.01 * norms[0] / norms[1], rel=1e-3)


def episode(group, won, gap=(0.0, 0.0)):
    ids, zeros = np.arange(len(gap)), np.zeros(len(gap))
    views = {TEACHER: View(Context(), np.array(gap), zeros)}
    turn = ScoredTurn(
        "seen", ids, ids, zeros, "reply", "go", True, advantage=1, old_logp=zeros, ref_logp=None, views=views
    )
    return Episode(Task(str(group), f"type {group % 2}"), group, "goal", (turn, turn), "end", won, float(won), won)


@pytest.mark.slow
def test_a_context_that_needs_the_episode_is_not_played(tiny_model):
    config = tiny_config(tiny_model)
    config.method = Method(context=lambda episode, group, skills: f"{skills} {episode.turns[-1].action}")
    found = probe(config, tasks=2, devices=jax.devices()[:1])
    assert (found.reading, list(found.episodes)) == ("after the episode", ["student"])


@pytest.mark.slow
def test_a_teacher_whose_loss_has_no_gradient_is_not_called_worth_a_run(tiny_model):
    found = probe(tiny_config(tiny_model, method="sdft", rollout__max_response_tokens=3), 6, jax.devices()[:1])
    words = summarise(found)["verdict"]
    assert "would learn nothing" in words and "first 3 tokens" in words and "worth a run" not in words


def test_the_distillation_term_is_found_under_another_name():
    assert distillation_term(losses.Sum(**losses.base_loss.terms, mine=losses.distillation)) == "mine"
    assert distillation_term(losses.base_loss) is distillation_term(losses.policy_loss) is None


def findings(student=1, teacher=3, mismatched=1, tasks=8, config=(), **changes):
    """Each player wins so many of a task's four episodes. The teacher likes the won ones."""

    def episodes(wins):
        return [episode(x, k < wins, (0.1 * x, 1.0 * (k < wins))) for x in range(tasks) for k in range(4)]

    players = {"student": student, "teacher": teacher, "mismatched": mismatched}
    by_player = {name: episodes(wins) for name, wins in players.items() if wins is not None}
    gradients = {"policy": Gradient(2.0, 1.0), "distillation": Gradient(0.1, 0.3)}
    found = Findings(tiny_config("unused", **dict(config)), "by task", by_player, gradients, "distillation", True)
    return found._replace(**changes)


def test_differences_are_paired_by_task():
    """Half of the tasks are easy for everyone. The teacher wins one more episode of each."""
    wins = {"student": [0, 3] * 4, "teacher": [1, 4] * 4}
    episodes = {name: [episode(x, k < n) for x, n in enumerate(ns) for k in range(4)] for name, ns in wins.items()}
    summary = summarise(findings(episodes=episodes | {"mismatched": episodes["student"]}))
    assert summary["intervals"]["teacher"][0] < summary["intervals"]["student"][1]
    assert summary["differences"]["teacher - student"] == (0.25, 0.25, 0.25)


def test_no_coefficient_is_named_for_a_term_that_does_not_follow_it():
    summary = summarise(findings(follows_coef=False))
    assert (summary["equalising_factor"], summary["equalising_coef"]) == (20, None) and "coef" not in summary["verdict"]


def test_the_gap_is_split_by_outcome():
    content = as_json(summarise(findings()))
    assert {name: x["tokens"] for name, x in content["gap"].items()} == {"won": 32, "lost": 96, "all": 128}
    assert [content["gap"][name]["mean"] for name in ("won", "lost")] == pytest.approx([0.675, 0.175])
    assert content["gap_difference"]["mean"] == pytest.approx(0.5)


ALONE = {"teacher": None, "mismatched": None}
LUCKY = {name: [episode(x, x < wins) for x in range(8)] for name, wins in (("student", 3), ("teacher", 4))}
UNJUDGED = {
    name: [dataclasses.replace(episode(x, False), won=None, score=score + k) for x in range(8) for k in (0, 30)]
    for name, score in (("student", 5), ("teacher", 25), ("mismatched", 5))
}
NO_GRADIENT = Gradient(0.0, None)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({}, ["is worth a run", "+50.0 points", "own context matters", "--config.pcsd.coef=0.2 "]),
        ({"config": {"reward__signal": "score"}}, ["+0.500 in score"]),
        ({"mismatched": 3}, ["is worth a run", "not shown to do better"]),
        ({"mismatched": 3, "reading": "the same for every task"}, ["Every task has the same context"]),
        ({"teacher": 0}, ["not worth a run", "worse"]),
        ({"teacher": 1}, ["Nothing shows"]),
        ({"episodes": LUCKY}, ["could be chance"]),
        ({"tasks": 1}, ["too few tasks"]),
        ({"reading": "nothing"}, ["not worth a run"]),
        ({"reading": "nothing", "config": {"teacher_path": "larger"}}, ["is worth a run"]),
        ({"reading": "no teacher", "distillation": None} | ALONE, ["has no teacher"]),
        ({"reading": "after the episode"} | ALONE, ["cannot play", "a good sign", "pcsd.coef=0.2 "]),
        ({"reading": "after the episode", "student": 0} | ALONE, ["not shown to tell"]),
        ({"gradients": {"total": Gradient(1.0, None)}, "distillation": None}, ["is worth a run"]),
        ({"student": 0, "gradients": {"policy": NO_GRADIENT, "distillation": Gradient(1.0, None)}}, ["rewards differ"]),
        (
            {"config": {"pcsd__coef": 0.0}, "gradients": {"policy": Gradient(1.0, 1.0), "distillation": NO_GRADIENT}},
            ["Set pcsd.coef above 0"],
        ),
        ({"gradients": {"policy": Gradient(np.nan, None), "distillation": NO_GRADIENT}}, ["not finite"]),
        ({"episodes": UNJUDGED}, ["is worth a run", "+20.000 in score"]),
    ],
)
def test_every_outcome_ends_in_words_and_in_valid_json(case, expected):
    found = findings(**case)
    assert [part for part in expected if part not in summarise(found)["verdict"]] == []
    assert format_summary(summarise(found)).split()[-1] == summarise(found)["verdict"].split()[-1]
    content = json.loads(json.dumps(as_json(summarise(found)), allow_nan=False))
    assert list(content["success"]) == ["student", "teacher", "mismatched"]


@pytest.mark.parametrize("policy", [NO_GRADIENT, Gradient(1.0, 1.0)])
def test_a_teacher_that_leads_is_not_worth_a_run_without_a_gradient(policy):
    found = findings(gradients={"policy": policy, "distillation": NO_GRADIENT}, why_no_gradient="This is why.")
    assert "This is why." in summarise(found)["verdict"] and "worth a run" not in format_summary(summarise(found))


def test_without_a_success_the_probe_goes_by_the_score_and_passes_over_failed_and_unscored_episodes():
    first, second, *others = UNJUDGED["student"]
    student = [dataclasses.replace(first, unscored=True), dataclasses.replace(second, failure="x", turns=()), *others]
    content = summarise(findings(episodes=UNJUDGED | {"student": student}))
    assert set(content["success"].values()) == {None} and content["score"]["teacher"] == 40
    assert content["gap"]["won"]["tokens"] == content["gap"]["lost"]["tokens"] == 7 * 4


@pytest.mark.slow
def test_the_quickstarts_skills_are_told_from_empty_ones(tmp_path):
    empty, work = shutil.copytree(ROOT / "pcsd_jax/quickstart/skills", tmp_path / "empty"), tmp_path / "work"
    work.mkdir()
    for file in empty.glob("*.md"):
        file.write_text("")

    def last_line(*flags):
        result = launch("probe", "--config=quickstart", "--json", *flags, cwd=work)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout.splitlines()[-1])

    good, blank = last_line(), last_line(f"--config.env.skills_dir={empty}")
    assert good["intervals"]["teacher"][0] > good["intervals"]["student"][1]
    assert good["differences"]["teacher - mismatched"]["low"] > 0
    assert good["verdict"].startswith("This teacher is worth a run")
    assert set(blank["success"].values()) == {good["success"]["student"]}
    assert blank["verdict"].startswith("This teacher is not worth a run")
    assert list(work.iterdir()) == []


@pytest.mark.slow
def test_a_chats_teacher_reads_its_text_once_in_each_prompt(tmp_path):
    """With LoRA and pmap. The last message is sent twice, and `opd` applies the coefficient in its credit."""
    settings = {"env__dialogue": "chat", "teacher_place": "earlier_turn", "rollout__max_prompt_tokens": 200}
    config = tiny_config(write_chat_model(tmp_path), method="opd", model__lora_rank=2, parallel="pmap", **settings)
    experiment, found = set_up(config), probe(config, tasks=2, devices=jax.devices()[:2])
    turns, prompts = turns_of(found.episodes["teacher"]), []
    for played in found.episodes["teacher"]:
        context = Context(earlier_reply=experiment.environments.skills_for(played.task))
        prompts += [experiment.environments.chat.in_context(turn.prompt_ids, context)[1] for turn in played.turns]
    assert len(turns) > len(found.episodes["teacher"])
    assert_sampled_by(plain_model(experiment), load_frozen(experiment.plan, experiment.tensors), turns, prompts)
    assert found.follows_coef and found.gradients["distillation"].norm > 0


@pytest.mark.slow
def test_a_branch_is_probed_with_its_weights_and_the_first_steps_gradient(tiny_model, tmp_path):
    """`sdpo` has a divergence, and a context that needs the episode."""
    devices, settings = jax.devices()[:1], {"method": "sdpo", "train__minibatch_rows": 64, "train__updates": 1}
    first = train(tiny_config(tiny_model, **settings), str(tmp_path / "first"), devices)
    config = tiny_config(tiny_model, start_from=str(tmp_path / "first"), **settings)
    branch, found = train(config, str(tmp_path / "branch"), devices), probe(config, tasks=3, devices=devices)
    assert (found.reading, list(found.episodes)) == ("after the episode", ["student"])
    assert found.gradients["distillation"].norm == pytest.approx(branch[1]["grad_norm"], rel=1e-4)
    assert branch[1]["grad_norm"] != pytest.approx(first[1]["grad_norm"], rel=1e-2)


def test_too_many_tasks_are_refused():
    with pytest.raises(UserError, match=r"--tasks .*limit of 1,000,000"):
        probe(load_config("quickstart"), 10**8)
