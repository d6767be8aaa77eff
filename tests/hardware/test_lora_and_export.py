"""One LoRA run on four devices: what it trains, how it resumes, and the folder that it exports."""

import json
import shutil
import signal

import jax
import numpy as np
import pytest
from tiny import ROOT, plain_forward, reproducible, tiny_config, write_model

from pcsd_jax.commands import launch
from pcsd_jax.errors import UserError
from pcsd_jax.model.chat import Chat
from pcsd_jax.objective.methods import Method
from pcsd_jax.runs.checkpoints import Checkpoints, Snapshot
from pcsd_jax.runs.export import export
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import read_metrics
from pcsd_jax.training.agent import load_policy
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.loop import train
from pcsd_jax.training.plan import make_plan
from pcsd_jax.training.programs import snapshot_shapes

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
    return jax.jit(lambda x: plain_forward(experiment.plan.model(experiment.chat.size), x, IDS).hidden)(variables)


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
    found = hidden_states(exported, exported.load_frozen())
    np.testing.assert_allclose(found, hidden_states(trained, load_policy(trained, run)[1]), atol=1e-5)
    assert np.abs(found - hidden_states(exported, trained.load_frozen())).max() > 1e-2
    assert Chat(tmp_path / "model").prompt("left").tolist() == Chat(tiny_model).prompt("left").tolist()


def test_an_earlier_checkpoint_in_bfloat16(run, tmp_path):
    assert export(run, str(tmp_path), update=1, dtype="bfloat16") == 1
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"
    tensors = set_up(tiny_config(tmp_path)).tensors.tensors
    assert {tensor.source.get_dtype() for tensor in tensors.values()} == {"BF16"}


def test_export_overwrites_nothing_and_refuses_another_base(run, tmp_path):
    other = write_model(tmp_path / "other", seed=1)
    for options, words in [
        ({"out": str(other)}, "not a new or empty folder"),
        ({"out": str(tmp_path / "new"), "base": str(other)}, "is not the model that"),
        ({"out": str(tmp_path / "new"), "base": str(tmp_path / "absent")}, "--base"),
        ({"out": str(tmp_path / "new"), "update": 9}, "no such checkpoint"),
    ]:
        with pytest.raises(UserError, match=words):
            export(run, **options)
    assert list(tmp_path.iterdir()) == [other]


def test_a_stopped_export_leaves_nothing_and_the_next_clears_what_a_killed_one_left(run, tmp_path, monkeypatch):
    flags = [f"--workdir={run.path}", f"--out={tmp_path / 'model'}"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr("pcsd_jax.runs.export.write_settings", lambda *_: signal.raise_signal(signal.SIGTERM))
        launch("export", flags)
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "model.unfinished-export/model").mkdir(parents=True)
    (tmp_path / "model.unfinished-export/model/half.safetensors").touch()
    launch("export", flags)
    assert list(tmp_path.iterdir()) == [tmp_path / "model"] and not (tmp_path / "model/half.safetensors").exists()
