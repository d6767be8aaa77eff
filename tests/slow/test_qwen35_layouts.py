"""An update of Qwen3.5 through the trainer's own stages, against the plain computation of one row at a time."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tiny import plain_scores, tiny_config, tiny_spec, write_model

from pcsd_jax.episodes import turns_of
from pcsd_jax.hardware.devices import CHOICES
from pcsd_jax.objective.methods import Method
from pcsd_jax.training.trainer import Trainer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("parallel", "lora_rank", "choices"), [("fsdp", 0, "gpu"), ("pmap", 2, "cpu")])
def test_sampler_teacher_and_step_on_two_devices(tmp_path, monkeypatch, parallel, lora_rank, choices):
    monkeypatch.setitem(CHOICES, "cpu", dataclasses.replace(CHOICES[choices], dtype="float32"))
    folder = write_model(tmp_path, dataclasses.replace(tiny_spec("qwen3_5"), layers=2))
    config = tiny_config(folder, parallel=parallel, model__lora_rank=lora_rank, train__minibatch_rows=1000)
    config.method = Method(loss=lambda tokens, _: -tokens.logp)  # The gradient is then that of the mean log-prob.
    with Trainer(config, jax.devices()[:2]) as trainer:
        model, environments = trainer.experiment.plan.model(14), trainer.environments
        frozen, trained = jax.tree.map(np.array, trainer.frozen), trainer.weights()
        episodes = trainer.score(trainer.play())
        metrics = trainer.step(episodes)

    turns = turns_of(episodes)
    rows = [(turn.prompt_ids, turn.response_ids) for turn in turns]
    skills = [environments.chat.prefix(environments.skills_for(x.task)) for x in episodes for _ in x.turns]
    taught = [(np.r_[prefix, prompt], response) for prefix, (prompt, response) in zip(skills, rows, strict=True)]
    plain = np.split(np.asarray(plain_scores(model, frozen, rows + taught)[0]), 2)
    for turn, student, teacher in zip(turns, *plain, strict=True):
        for found, expected in ((turn.old_logp, student), (turn.ref_logp, student), (turn.teacher_logp, teacher)):
            np.testing.assert_allclose(found, expected[: len(found)], atol=5e-5)
    count = sum(len(response) for _, response in rows)
    grads = jax.jit(jax.grad(lambda x: jnp.sum(plain_scores(model, frozen | x, rows)[0]) / count))(trained)
    assert metrics["grad_norm"] == pytest.approx(float(optax.tree.norm(grads)), rel=1e-4)
