"""Losses over the whole distribution, through the real teacher and step, against all logits at once."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import plain_forward, tiny_config, tiny_spec, write_model

from pcsd_jax.episodes import TEACHER, Context, ScoredTurn
from pcsd_jax.errors import UserError
from pcsd_jax.learning.packing import Shape
from pcsd_jax.learning.samples import sample_of
from pcsd_jax.learning.scoring import Teacher
from pcsd_jax.objective.builtin import METHODS
from pcsd_jax.objective.methods import Credit, Method, persistent_gate
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.programs import build_programs_for
from pcsd_jax.training.state import initial_snapshot, load_frozen

DICE = np.random.default_rng(0)
TEXTS = ["secret hint", "left left wait", "task"]


def random_turn(prompt_ids, response_ids):
    old = -2.5 + 0.5 * DICE.standard_normal(len(response_ids), np.float32)
    return ScoredTurn(
        "", prompt_ids, response_ids, old, "", "", True, advantage=DICE.normal(), old_logp=old, ref_logp=old
    )


ROWS = [(DICE.integers(14, size=DICE.integers(4, 30)), DICE.integers(14, size=size)) for size in (1, 3, 4, 9, 16, 7)]
# The copies share all their pages, and have other teachers.
TURNS = [random_turn(*row) for row in ROWS + [(ROWS[4][0][:16], ROWS[4][1])] * 2]
CONTEXTS = {turn: {TEACHER: Context(TEXTS[index % 3])} for index, turn in enumerate(TURNS) if index != 3}


def kl(p, q):
    return jnp.sum(p * (jnp.log(p) - jnp.log(q)), -1)


def jensen_shannon(s, t):
    return (kl(t, (s + t) / 2) + kl(s, (s + t) / 2)) / 2


def plain_loss(name, config, model, variables, teacher_model, teacher_variables, chat, turns, contexts):
    """The formulas on probabilities, with every row by itself. The tiny vocabulary is all within SDPO's top 100."""

    def probabilities(model, variables, prefixes):
        rows = [
            np.r_[prefix, x.prompt_ids, x.response_ids].astype(int) for prefix, x in zip(prefixes, turns, strict=True)
        ]
        hidden, head, _ = plain_forward(model, variables, np.array([np.pad(row, (0, 80 - len(row))) for row in rows]))
        first = np.array([len(row) - len(x.response_ids) - 1 for row, x in zip(rows, turns, strict=True)])
        return jax.nn.softmax(
            hidden[np.arange(len(rows))[:, None], first[:, None] + np.arange(16)] @ head[: chat.size].T
        )

    def padded(rows):
        return np.array([np.pad(row, (0, 16 - len(row))) for row in rows])

    prefixes = [chat.prefix(contexts[x][TEACHER].before_template if x in contexts else "") for x in turns]
    s, t = probabilities(model, variables, [[]] * len(turns)), probabilities(teacher_model, teacher_variables, prefixes)
    mask, ids = padded([np.ones(len(x.response_ids)) for x in turns]), padded([x.response_ids for x in turns])
    taught = mask * np.array([[x in contexts] for x in turns])
    s_y, t_y = (jax.lax.stop_gradient(jnp.take_along_axis(p, ids[..., None], -1)[..., 0]) for p in (s, t))
    if name == "gkd":
        return (jensen_shannon(s, t) * taught).sum() / mask.sum()
    if name == "opsd_full":
        return (jnp.minimum(t * jnp.log(t / s), 0.05).sum(-1) * taught).sum() / mask.sum()
    if name == "sdpo":
        ratio = jnp.minimum(s_y / np.exp(padded([x.old_logp for x in turns])), 2)
        return (ratio * jensen_shannon(s, t) * taught).sum() / taught.sum()
    if name == "sdft":
        lengths = mask[:, 3:].sum(-1)
        return ((kl(t, s) * taught)[:, 3:].sum(-1)[lengths > 0] / lengths[lengths > 0]).mean()
    weight = persistent_gate(jnp.log(t_y / s_y) * taught, mask > 0, config)
    return config.pcsd.coef * (weight * kl(s, t) * taught).sum() / mask.sum()


def check(model_folder, name, devices, turns=TURNS, contexts=CONTEXTS, **overrides):
    fields = {"method": name, "train__micro_tokens": 64, "loss__kl_coef": 0.0, "loss__entropy_coef": 0.0} | overrides
    experiment = set_up(tiny_config(model_folder, **fields), jax.devices()[:devices])
    config, plan, frozen = experiment.config, experiment.plan, load_frozen(experiment.plan, experiment.tensors)
    programs, teacher_weights = build_programs_for(experiment, frozen), experiment.load_teacher(frozen)
    learner, state = programs.learner, initial_snapshot(plan, experiment.method, experiment.tensors).state
    state = state._replace(trained=jax.tree.map(lambda x: x + 0.02 * jnp.sin(9 * x + 1), state.trained))

    views = Teacher(programs.teacher, experiment.environments.chat, (), 0).score(teacher_weights, contexts)
    scored = [dataclasses.replace(turn, views=views.get(turn, {}), advantage=0.0) for turn in turns]
    samples = [sample_of(turn, Credit()) for turn in scored]
    grads, _, _ = learner.gradient(state, samples, 1, teacher_weights)

    on_devices = teacher_weights
    frozen, teacher_weights, trained = jax.device_get((frozen, teacher_weights, state.trained))
    models = learner.step.model, programs.teacher.model

    def loss(trained):
        student = frozen | trained
        return plain_loss(
            name, config, models[0], student, models[1], teacher_weights, experiment.environments.chat, turns, contexts
        )

    expected, expected_grads = jax.jit(jax.value_and_grad(loss))(trained)
    largest = max(np.abs(x).max() for x in jax.tree.leaves(expected_grads))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4 * largest), grads, expected_grads)
    metrics = learner.optimise(state, samples, 1, on_devices)[1].metrics
    assert metrics["loss/distillation"] == pytest.approx(float(expected), rel=1e-4) and largest > 0


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "devices", "parallel"),
    [
        ("sdft", 4, "fsdp"),
        *(slow(name, 1, "fsdp") for name in ("gkd", "opsd_full", "sdpo", "sdft", "pcsd_full")),
        *(slow(name, 4, "pmap") for name in ("gkd", "sdpo")),
        *(slow(name, 4, "fsdp") for name in ("opsd_full", "pcsd_full")),
    ],
)
def test_the_loss_and_its_gradient_are_the_formulas(tiny_model, name, devices, parallel):
    check(tiny_model, name, devices, parallel=parallel)


def test_lora_a_wider_teacher_and_more_shared_response_tokens_than_a_bin_holds(tiny_model, tmp_path):
    spec = dataclasses.replace(tiny_spec("qwen3", tied=False), width=48, vocab=24)
    copies = [random_turn(np.arange(4), ROWS[4][1]) for _ in range(9)]
    contexts = {turn: {TEACHER: Context(TEXTS[index % 3])} for index, turn in enumerate(copies)}
    fields = {"teacher_path": str(write_model(tmp_path, spec, seed=1)), "model__lora_rank": 2}
    with pytest.MonkeyPatch.context() as patch:
        # The packer's own shapes have too few rows for so small a bin to overflow.
        patch.setattr("pcsd_jax.training.plan.bin_shapes", lambda *_, **__: (Shape(64, 12, 64),))
        check(tiny_model, "gkd", 1, copies, contexts, **fields)


def test_a_divergence_of_the_wrong_shape_is_named(tiny_model):
    method = dataclasses.replace(METHODS["gkd"], divergence=lambda student, teacher, config: student)
    experiment = set_up(tiny_config(tiny_model, method=method), jax.devices()[:1])
    with pytest.raises(UserError, match="Sum over the vocabulary"):
        next(call for call in build_programs_for(experiment, {}).calls if call.name == "accumulate").compile()
    with pytest.raises(UserError, match="no teacher"):
        Method(divergence=METHODS["gkd"].divergence, context=None)
