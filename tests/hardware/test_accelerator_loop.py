"""A whole update on four CPU devices with an accelerator's choices, against float32 on one device with a CPU's.

Rounding would sooner or later make the two sample other tokens, so the plain run is given the other's episodes.
"""

import dataclasses
import shutil

import jax
import numpy as np
import optax
import pytest
from stand_ins import running_on_a_cpu
from tiny import ROOT, WORDS, tiny_config, write_model

from pcsd_jax.episodes import turns_of
from pcsd_jax.hardware.devices import CHOICES
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.settings import load_config, override
from pcsd_jax.training.plan import Plan
from pcsd_jax.training.programs import compile_ahead
from pcsd_jax.training.trainer import Trainer

pytestmark = [pytest.mark.slow, pytest.mark.accelerator]

SPEC = ModelSpec("qwen3", 2, 32, 48, 2, 1, 128, vocab=20, rope_base=1e4)  # The TPU's decoding kernel needs such heads.
SIZES = {
    "parallel": "fsdp",
    "env.max_turns": 2,
    "rollout.tasks": 2,
    "rollout.group_size": 3,
    "rollout.slots": 0,
    "rollout.max_prompt_tokens": 752,
    "rollout.max_response_tokens": 16,
    "train.updates": 1,
    "train.micro_tokens": 768,
    "train.remat": "light",
    "eval.episodes": 1,
}


def corridor(tmp_path):
    """Prompts of about 600 tokens that begin to differ halfway, skills of 300, and replies that sometimes win."""
    first, second = (" ".join(words) for words in np.random.default_rng(0).choice(WORDS[5:], (2, 300)))
    (tmp_path / "prompt.txt").write_text(first + " {task} {history} {observation} {admissible} " + second)
    (tmp_path / "parser.py").write_text("def parse(reply): return 'left' * ('hint' in reply), True")
    skills = shutil.copytree(ROOT / "tests/corridor/skills", tmp_path / "skills")
    (skills / "general.md").write_text("<think> <action> " * 150)
    files = {"env.template": "prompt.txt", "env.skills_dir": "skills", "dialogue.parser": "parser.py:parse"}
    paths = {field: f"{tmp_path}/{name}" for field, name in files.items()}
    return tiny_config(write_model(tmp_path / "model", SPEC), **SIZES | paths)


def alfworld(tmp_path, real_data):
    """The paper's config on the real games, with the bundled model's tokenizer, and skills cut short to save time."""
    model = write_model(tmp_path / "model", dataclasses.replace(SPEC, family="qwen2", vocab=452))
    for file in (ROOT / "pcsd_jax/alfworld_small/base").glob("tokenizer*"):
        shutil.copy(file, model)
    skills = shutil.copytree(ROOT / "envs/alfworld/skills", tmp_path / "skills")
    for file in skills.glob("*.md"):
        file.write_text(file.read_text("utf-8")[:200], "utf-8")
    paths = {"model.path": str(model), "env.skills_dir": str(skills), "env.data_dir": str(real_data / "alfworld")}
    return load_config("alfworld", SIZES | paths | {"env.actors": 1})


def one_update(config, devices, episodes=None):
    """Takes one update, and returns what its stages gave. `episodes` takes the place of playing."""
    with Trainer(config, devices) as trainer:
        compile_ahead(trainer.programs.calls, trainer.experiment.plan)
        played = episodes or trainer.play()
        scored = trainer.score(played)
        metrics = trainer.step(scored)
        if not episodes:  # The sampler must also take the weights that the step leaves.
            trainer.validate()
        # After a single step, Adam's first moment is the gradient times a constant.
        gradient = jax.device_get(optax.tree.get(trainer.snapshot.state.optimizer, "mu"))
    results = {"played": played, "turns": turns_of(scored), "metrics": metrics, "gradient": gradient}
    return results | {"programs": trainer.programs}


@pytest.mark.parametrize("games", ["corridor", "alfworld"])
@pytest.mark.parametrize(("platform", "kernel"), [("tpu", "pallas"), ("gpu", "cudnn")])
def test_an_update_agrees_with_plain_float32(platform, kernel, games, tmp_path, request):
    config = corridor(tmp_path) if games == "corridor" else alfworld(tmp_path, request.getfixturevalue("real_data"))
    with pytest.MonkeyPatch.context() as patch, running_on_a_cpu(kernel):
        patch.setitem(CHOICES, "cpu", CHOICES[platform])
        patch.setattr(Plan, "scores_with_whole_weights", lambda *_: False)
        found = one_update(config, jax.devices()[:4])
    override(config, {"parallel": "pmap"})
    plain = one_update(config, jax.devices()[:1], found["played"])

    sampler, scorer = found["programs"].sampler, found["programs"].reference
    assert (scorer.model.compute.kernel, scorer.model.compute.dtype) == (kernel, "bfloat16")
    assert sampler.model.compute.split and not sampler.shape.is_small
    assert not scorer.weight_shapes["params"]["embed_tokens"]["weight"].sharding.is_fully_replicated
    assert min(turn.length for turn in found["turns"]) > 256
    assert_agree(found, plain)


@pytest.mark.parametrize(("parallel", "devices"), [("fsdp", 1), ("pmap", 2)])
def test_a_gpus_unrolled_layers_agree_with_plain_float32(parallel, devices, tmp_path):
    config = corridor(tmp_path)
    override(config, {"parallel": parallel})
    with pytest.MonkeyPatch.context() as patch, running_on_a_cpu("cudnn"):
        patch.setitem(CHOICES, "cpu", CHOICES["gpu"])
        found = one_update(config, jax.devices()[:devices])
    programs = found["programs"]
    assert programs.learner.step.model.compute.unrolled and "layers_1" in programs.teacher.weight_shapes["params"]
    assert_agree(found, one_update(config, jax.devices()[:1], found["played"]))


def assert_agree(found, plain):
    assert found["metrics"]["steps/taken"] == 1
    assert plain["metrics"]["distill/gap_std"] > 0.15  # Otherwise a teacher that ignored its skills would pass.

    # bfloat16 keeps 8 bits, so one rounding of a log-prob near 4 is up to 0.016.
    assert plain["metrics"]["policy/sampler_mismatch_max"] < 0.06
    for name in ("ref_logp", "teacher_logp"):
        ours, theirs = (np.concatenate([getattr(turn, name) for turn in run["turns"]]) for run in (found, plain))
        assert 0 < np.abs(ours - theirs).max() < 0.06
    assert found["metrics"]["grad_norm"] == pytest.approx(plain["metrics"]["grad_norm"], rel=0.03)
    for (path, ours), theirs in zip(
        jax.tree.leaves_with_path(found["gradient"]), jax.tree.leaves(plain["gradient"]), strict=True
    ):
        assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs), path
