import dataclasses
import json
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from chat_models import write_chat_model
from tiny import ROOT, launch, plain_scores, tiny_config, tiny_spec, write_model

from pcsd_jax.analysis.probe.contexts import contexts_ahead, mismatched_contexts
from pcsd_jax.analysis.probe.findings import Findings
from pcsd_jax.analysis.probe.gradients import Gradient, distillation_term
from pcsd_jax.analysis.probe.measure import probe
from pcsd_jax.analysis.probe.verdict import format_findings, verdict
from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import TEACHER, Context, Episode, ScoredTurn, View, groups_of, turns_of
from pcsd_jax.errors import UserError
from pcsd_jax.objective import losses, methods
from pcsd_jax.objective.builtin import METHODS
from pcsd_jax.objective.methods import Method, Update
from pcsd_jax.settings import load_config
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.loop import train
from pcsd_jax.user_code import import_object

EXAMPLES = ROOT / "docs/examples"
OTHER_TYPE = {"near": Task("other", "far"), "far": Task("other", "near")}


def on_one_device(tree):
    return jax.tree.map(np.asarray, tree)


def plain_model(experiment, spec=None):
    return experiment.plan.model(experiment.chat.size, spec)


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
        skills = experiment.skills_for(episode.task if player == "teacher" else OTHER_TYPE[episode.task.type])
        prompts += [np.concatenate([experiment.chat.paragraph(skills), x.prompt_ids]) for x in episode.turns]
    model = plain_model(experiment, experiment.plan.teacher_spec)
    assert_sampled_by(model, experiment.load_teacher({}), turns_of(episodes), prompts)


def test_norms_cosine_and_coefficient_are_those_of_plain_gradients(probed):
    experiment, found = probed
    turns, weights = turns_of(found.episodes["student"]), on_one_device(experiment.load_frozen())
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
    assert found.equalising_coef() == pytest.approx(0.01 * norms[0] / norms[1], rel=1e-3)


def episode(group, won, gap=(0.0, 0.0)):
    ids, zeros = np.arange(len(gap)), np.zeros(len(gap))
    views = {TEACHER: View(Context(), np.array(gap), zeros)}
    turn = ScoredTurn(
        "seen", ids, ids, zeros, "reply", "go", True, advantage=1, old_logp=zeros, ref_logp=None, views=views
    )
    return Episode(Task(str(group), f"type {group % 2}"), group, "goal", (turn, turn), "end", won, float(won), won)


def contexts_of(method, groups=2, wins=(True, False), skills_for=lambda task: task.type):
    """The contexts and the mismatched ones of a method, which is shown made-up episodes."""
    config = tiny_config("unused", rollout__group_size=len(wins))
    state = method.initial_state(config) if method.initial_state else None
    update = Update(1, config, skills_for, state, lambda texts, **_: ["guide"] * len(texts), str, lambda text: [1])
    tasks = [episode(group, False).task for group in range(4)]
    experiment = SimpleNamespace(method=method, skills_for=skills_for, tasks=lambda split: tasks)
    trainer = SimpleNamespace(config=config, experiment=experiment, begin=lambda snapshot: update)

    episodes = [episode(group, won) for group in range(groups) for won in wins]
    episodes = [x.map_turns(dataclasses.replace) for x in episodes]
    views = methods.teacher_views(method, episodes, update)

    def scored(turn):
        return dataclasses.replace(turn, views={name: View(x, 0, 0) for name, x in views.get(turn, {}).items()})

    own = contexts_ahead(trainer, None, groups_of([x.map_turns(scored) for x in episodes]))
    return own, own and mismatched_contexts(trainer, None, own)


@pytest.mark.parametrize("wins", [(True, False), (False, False)])
@pytest.mark.parametrize(
    "method",
    [
        *(METHODS[name] for name in ("sdpo", "grsd", "ocsd")),
        import_object(f"{EXAMPLES}/own_context.py:method"),
        Method(context=lambda episode, group, skills: "well done" if episode.won else skills),
        Method(context=lambda episode, group, skills: f"It took {len(episode.turns)} turns."),
    ],
)
def test_a_context_that_needs_the_episode_is_not_played(method, wins):
    assert contexts_of(method, wins=wins) == (None, None)


@pytest.mark.parametrize("method", [Method(), import_object(f"{EXAMPLES}/evolving_skills.py:method")])
def test_a_mismatched_context_really_differs(method):
    first, second = Context("type 0"), Context("type 1")
    assert contexts_of(method, groups=3) == ([first, second, first], [second, first, second])
    assert contexts_of(method, groups=1) == ([first], [second])  # from a task outside the sample
    assert contexts_of(method, skills_for=lambda task: "type 0") == ([first, first], None)


def test_the_control_is_another_tasks_text_where_some_tasks_have_none():
    texts = {"0": "Suva", "1": "", "2": "Apia", "3": ""}
    own, others = contexts_of(Method(), groups=4, skills_for=lambda task: texts[task.id])
    assert own == [Context(text) for text in texts.values()]
    assert (others[0], others[2]) == (own[2], own[0]) and not any(context.is_empty for context in others)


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
    found = Findings(tiny_config("unused", **dict(config)), "by task", by_player, gradients, 1, "distillation", True)
    return dataclasses.replace(found, **changes)


def test_differences_are_paired_by_task():
    """Half of the tasks are easy for everyone. The teacher wins one more episode of each."""
    wins = {"student": [0, 3] * 4, "teacher": [1, 4] * 4}
    episodes = {name: [episode(x, k < n) for x, n in enumerate(ns) for k in range(4)] for name, ns in wins.items()}
    found = findings(episodes=episodes)
    assert found.success("teacher").low < found.success("student").high
    assert found.differences() == {("teacher", "student"): (0.25, 0.25, 0.25)}


def test_the_gap_is_split_by_outcome():
    content = findings().as_json()
    assert {name: x["tokens"] for name, x in content["gap"].items()} == {"won": 32, "lost": 96, "all": 128}
    assert [content["gap"][name]["mean"] for name in ("won", "lost")] == pytest.approx([0.675, 0.175])
    assert content["gap_difference"]["mean"] == pytest.approx(0.5)


ALONE = {"teacher": None, "mismatched": None}
LUCKY = {name: [episode(x, x < wins) for x in range(8)] for name, wins in (("student", 3), ("teacher", 4))}
NO_GRADIENT = Gradient(0.0, None)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({}, ["is worth a run", "+50.0 points", "own context matters", "--config.pcsd.coef=0.2 "]),
        ({"config": {"reward__signal": "score"}}, ["+0.500 in score"]),
        ({"mismatched": 3}, ["is worth a run", "not shown to do better"]),
        ({"mismatched": 3, "reading": "the same for every task"}, ["Every task has the same context"]),
        ({"teacher": 0}, ["not worth a run", "worse"]),
        ({"teacher": 1}, ["just as well as the student"]),
        ({"episodes": LUCKY}, ["could be chance"]),
        ({"tasks": 1}, ["too few tasks"]),
        ({"reading": "nothing"}, ["not worth a run", "no coefficient would help"]),
        ({"reading": "nothing", "config": {"teacher_path": "larger"}}, ["is worth a run", "from its weights"]),
        ({"reading": "no teacher", "distillation": None} | ALONE, ["has no teacher", "no coefficient"]),
        ({"reading": "after the episode"} | ALONE, ["only after an episode", "a good sign", "pcsd.coef=0.2 "]),
        ({"reading": "after the episode", "student": 0} | ALONE, ["cannot judge"]),
        ({"follows_coef": False}, ["multiplied by 20"]),
        ({"gradients": {"distillation": Gradient(1.0, None)}}, ["no policy term"]),
        ({"gradients": {"total": Gradient(1.0, None)}, "distillation": None}, ["Write it as a Sum"]),
        ({"student": 0, "gradients": {"policy": NO_GRADIENT, "distillation": Gradient(1.0, None)}}, ["rewards differ"]),
        (
            {"config": {"pcsd__coef": 0.0}, "gradients": {"policy": Gradient(1.0, 1.0), "distillation": NO_GRADIENT}},
            ["Set pcsd.coef above 0"],
        ),
        ({"gradients": {"policy": Gradient(np.nan, None), "distillation": NO_GRADIENT}}, ["not finite"]),
    ],
)
def test_every_outcome_ends_in_words_and_in_valid_json(case, expected):
    found = findings(**case)
    assert [part for part in expected if part not in " ".join(verdict(found))] == []
    assert format_findings(found).split()[-1] == verdict(found)[-1].split()[-1]
    content = json.loads(json.dumps(found.as_json(), allow_nan=False))
    assert list(content["success"]) == ["student", "teacher", "mismatched"]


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
        context = Context(earlier_reply=experiment.skills_for(played.task))
        prompts += [experiment.chat.in_context(turn.prompt_ids, context)[1] for turn in played.turns]
    assert len(turns) > len(found.episodes["teacher"])
    assert_sampled_by(plain_model(experiment), experiment.load_frozen(), turns, prompts)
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
