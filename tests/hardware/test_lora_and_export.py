"""One LoRA run on four devices: what it trains, how it resumes, and the folder that it exports."""

import shutil

import jax
import numpy as np
import pytest
from tiny import ROOT, plain_forward, reproducible, tiny_config

from pcsd_jax.commands import launch
from pcsd_jax.model.chat import Chat
from pcsd_jax.objective.methods import Method
from pcsd_jax.runs.checkpoints import Checkpoints, Snapshot
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import read_metrics
from pcsd_jax.training.agent import Agent
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.loop import train
from pcsd_jax.training.plan import make_plan
from pcsd_jax.training.state import load_frozen, snapshot_shapes

IDS = np.random.default_rng(0).integers(14, size=(1, 12))


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """The skills are empty and each update is one step, so gap and KL measure the adapters' effect alone."""
    folder = tmp_path_factory.mktemp("lora")
    shutil.copytree(ROOT / "tests/corridor/skills", folder / "skills")
    for file in (folder / "skills").glob("*.md"):
        file.write_text("")
    settings = {"model__lora_rank": 4, "train__minibatch_rows": 48, "env__skills_dir": str(folder / "skills")}
    train(tiny_config(tiny_model, **settings), str(folder / "run"))
    return Workdir(folder / "run")


def hidden_states(experiment, variables):
    return jax.jit(lambda x: plain_forward(experiment.plan.model(experiment.environments.chat.size), x, IDS).hidden)(
        variables
    )


def test_the_policy_starts_as_the_base_and_leaves_it_behind(run):
    _, first, second = read_metrics(run)
    assert abs(first["distill/gap_mean"]) < 1e-6 and first["policy/kl"] < 1e-9
    assert second["policy/kl"] > 1e-6  # the reference did not follow
    assert second["policy/sampler_mismatch"] < 1e-5  # the sampler did


def test_a_resumed_run_ends_as_the_unbroken_one(run, tmp_path):
    shutil.copytree(run.path, tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints/2")
    resumed, unbroken = train(run.config(), str(tmp_path / "run"))[-1], read_metrics(run)[-1]
    assert resumed["time/total"] != unbroken["time/total"]
    assert reproducible(resumed) == reproducible(unbroken)


@pytest.mark.parametrize(("parallel", "devices"), [("pmap", 4), ("fsdp", 2), ("fsdp", 1)])
def test_a_checkpoint_restores_on_another_mesh(run, parallel, devices):
    def restore(parallel, devices):
        config = run.config()
        config.parallel = parallel
        shapes = snapshot_shapes(make_plan(config, jax.devices()[-devices:]), Method())
        return Snapshot.from_checkpoint(Checkpoints(run).resume(shapes.trees(), ["metrics_row"])).state, shapes.state

    (state, targets), (saved, _) = restore(parallel, devices), restore("fsdp", 4)
    assert list(state.trained) == ["lora"]  # the base is neither trained nor saved
    assert all(np.abs(x).max() > 0 for x in jax.tree.leaves(jax.device_get(state.optimizer)))
    jax.tree.map(np.testing.assert_array_equal, state, saved)
    assert jax.tree.all(jax.tree.map(lambda x, target: x.sharding == target.sharding, state, targets))


def test_the_exported_folder_is_the_trained_policy(run, tiny_model, tmp_path):
    launch("export", [f"--workdir={run.path}", f"--out={tmp_path}/model"])
    trained = set_up(run.config(), jax.devices()[:1])
    exported = set_up(tiny_config(tmp_path / "model"), jax.devices()[:1])
    found = hidden_states(exported, load_frozen(exported.plan, exported.tensors))
    with Agent(run.config(), run) as agent:
        np.testing.assert_allclose(found, hidden_states(trained, jax.device_get(agent.policy)), atol=1e-5)
    assert np.abs(found - hidden_states(exported, load_frozen(trained.plan, trained.tensors))).max() > 1e-2
    assert Chat(tmp_path / "model").prompt("left").tolist() == Chat(tiny_model).prompt("left").tolist()
