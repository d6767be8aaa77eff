"""The two promises: programs written for a release keep working, and its run folders open whole.

tests/released/README.md says how the files were made.
"""

import hashlib
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from chat_models import write_chat_model
from ml_collections import ConfigDict
from tiny import reproducible

from pcsd_jax.analysis.results import compare
from pcsd_jax.commands import main
from pcsd_jax.runs import identity
from pcsd_jax.runs.episode_log import read_records
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import read_metrics
from pcsd_jax.settings import fixed_fields, load_config
from pcsd_jax.training.agent import load_agent
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.loop import train

RELEASED = Path(__file__).with_name("released")
RESUMED = json.loads((RELEASED / "86378a1/resumed.json").read_text())
DEFAULT_FOLDERS = [
    "alfworld-pcsd-seed0-e252d9",
    "alfworld_7b-pcsd-seed0-60e723",
    "alfworld_qwen3-pcsd-seed0-2ccb80",
    "alfworld_qwen35-pcsd-seed0-95fbd7",
    "alfworld_small-pcsd-seed0-3ca07a",
    "colab-pcsd-seed0-5f6ee6",
    "dataset-pcsd-seed0-370d65",
    "quickstart-pcsd-seed0-c1bce2",
    "reading-pcsd-seed0-0f896c",
    "search_qa-pcsd-seed0-86bdaa",
    "sft-pcsd-seed0-bfc344",
    "webshop-pcsd-seed0-3a1c76",
    "webshop_qwen3-pcsd-seed0-5315cd",
]
RUN = "runs/config-pcsd-seed0-129fdf"
SWEEP = ["sweep", "--sweep=table1_published", "--config=corridor/config.py", "--config.model.lora_rank=1"]
SWEPT = Path("runs/table1_published/config")


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Works in a copy of the folder, as a user does who has upgraded and types the old commands."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))


@pytest.fixture
def private_cache(tmp_path_factory, monkeypatch):
    """Keeps the quickstart's games out of the user's home."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


def read_json(file):
    return json.loads(Path(file).read_text())


@pytest.mark.parametrize("folder", DEFAULT_FOLDERS)
def test_the_same_command_finds_the_folder_that_a_release_gave_it(folder):
    name = folder.partition("-")[0]
    assert identity.default_workdir(name, load_config(name)) == f"runs/{folder}"


def test_a_stored_quickstart_may_resume(private_cache):
    experiment, run = set_up(load_config("quickstart")), Workdir(RELEASED / "runs/quickstart-pcsd-seed0-c1bce2")
    assert experiment.fingerprints().keys() >= identity.stored_fingerprints(run).keys()
    identity.check_unchanged(run, experiment.config, experiment.fingerprints())

    # That release did not hash the games, so they are held to the hash of its files.
    folder, digest = experiment.environments.parts[""].environment.folder, hashlib.sha256()
    for file in sorted(file for file in folder.rglob("*") if file.is_file()):
        digest.update(file.relative_to(folder).as_posix().encode() + file.read_bytes())
    assert digest.hexdigest() == "1e6da78879bcf23c9cc98df74bde4982674b7da3242fdb9ced8a9fad92812668"


def test_the_same_command_resumes_the_run_as_the_release_would_have(released, capsys):
    before = read_metrics(Workdir(RUN))
    main(["train", "--config=corridor/config.py", "--config.train.updates=2"])
    assert "Resuming after update 1" in capsys.readouterr().out
    *kept, row = read_metrics(Workdir(RUN))
    assert kept == before
    # The second step of the update, and the validation, show whether the optimiser's state was restored too.
    expected = {name: x for name, x in read_json("update2.json").items() if not name.startswith(("time/", "hardware/"))}
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_the_run_evaluates_as_it_did(released):
    shutil.rmtree(f"{RUN}/evaluations")
    main(["evaluate", f"--workdir={RUN}"])
    for file in (RELEASED / RUN).glob("evaluations/*"):
        old, new = read_json(file)["episodes"], read_json(f"{RUN}/evaluations/{file.name}")["episodes"]
        assert [{name: x[name] for name in old[0]} for x in new] == old


def test_the_run_is_viewed_and_reported(released):
    main(["view", RUN])
    page = Path(RUN, "episodes.html").read_text()
    for record in read_records(Workdir(RUN), 1):
        assert all(json.dumps(turn["weight"], separators=(",", ":")) in page for turn in record["turns"])
    main(["report", RUN])
    success = read_json(f"{RUN}/evaluations/valid-update1-x1.json")["summary"]["Overall"]["success"]
    assert f" {100 * success:.1f} (" in Path(RUN, "report/report.md").read_text()


def test_the_run_exports_the_weights_of_its_checkpoint(released):
    main(["export", f"--workdir={RUN}", "--out=exported"])
    stored = ocp.PyTreeCheckpointer().restore(
        Path(RUN, "checkpoints/1/weights").resolve(),
        restore_args=jax.tree.map(
            lambda _: ocp.RestoreArgs(restore_type=np.ndarray),
            ocp.PyTreeCheckpointHandler().metadata(Workdir(RUN).path.resolve() / "checkpoints/1/weights").tree,
        ),
    )
    exported, base = (safetensors.numpy.load_file(f"{folder}/model.safetensors") for folder in ("exported", "model"))

    def all_values(tree):
        return np.sort(np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)]))

    np.testing.assert_array_equal(all_values(exported), all_values(stored))
    assert exported.keys() == base.keys()
    assert all(0 < np.abs(exported[name] - base[name]).max() < 0.01 for name in base)  # two steps of 0.001


@pytest.mark.slow
def test_a_config_that_a_program_read_from_the_run_trains_with_the_examples(released):
    for file in Path("examples").glob("*.py"):  # This is the one step of CHANGELOG.md that they need.
        file.write_text(file.read_text().replace("pcsd_jax.rollout.episodes", "pcsd_jax.episodes"))
    Path("all_four.py").write_text(
        "from pcsd_jax.user_code import import_object\n"
        "from pcsd_jax.objective.methods import Method\n"
        "part = lambda name: getattr(import_object(f'examples/own_{name}.py:method'), name)\n"
        "method = Method(loss=part('loss'), weighting=part('weighting'), context=part('context'))\n"
    )
    config = ConfigDict(read_json(f"{RUN}/config.json")["config"])
    config.update(method="all_four.py:method", advantage="examples/own_advantage.py:leave_one_out")
    config.log.groups = 3
    assert train(config, "mine")[-1]["grad_norm"] > 0
    records = read_records(Workdir("mine"), 1)
    assert any(record["won"] for record in records)
    for record in records:
        others = [x["won"] for x in records if x["group"] == record["group"] and x is not record]
        for turn in record["turns"]:
            assert turn["weight"] == list(np.array(turn["gap"]) > np.mean(turn["gap"]))
            assert turn["advantage"] == pytest.approx(record["won"] - np.mean(others), abs=1e-5)

    # An evaluation needs neither the method nor the advantage.
    Path("all_four.py").unlink()
    Path("examples/own_advantage.py").unlink()
    main(["evaluate", "--workdir=mine", "--split=unseen"])
    assert len(read_json("mine/evaluations/unseen-update1-x1.json")["episodes"]) == 3


def test_an_old_and_a_new_seed_are_one_row_of_a_report(released):
    new = Workdir(shutil.copytree(RUN, "new"))
    stored = new.read_json("config.json")
    stored["config"]["seed"] = 1
    stored["fingerprints"]["added later"] = "0123456789abcdef"
    new.write_json("config.json", stored)
    (setting,) = compare([RUN, "new"]).settings
    assert (setting.name, list(setting.outcomes)) == ("pcsd", [0, 1])


def test_the_stored_sweep_is_found_with_its_own_settings(released, capsys):
    main([*SWEEP, "--dry-run", "--seeds=1", "--only=opsd", "--only=sdar"])
    printed = capsys.readouterr()
    finished, new = printed.out.splitlines()
    assert finished.startswith("finished") and new.startswith("new") and "train.old_logp=auto" in new
    assert "goes on with the settings that it was started with: train.old_logp='auto'" in printed.err


@pytest.mark.slow
def test_the_stored_sweep_goes_on_and_reports_old_and_new_seeds_as_one_setting(released):
    main([*SWEEP, "--seeds=2", "--only=opsd"])
    old, new = (Workdir(SWEPT / f"opsd-seed{seed}").config() for seed in (0, 1))
    assert fixed_fields(new) == fixed_fields(old) | {"seed": 1}
    rows = [line.split("|") for line in (SWEPT / "report/report.md").read_text().splitlines() if "| opsd" in line]
    assert rows and all((row[1].strip(), row[3].strip()) == ("opsd", "2") for row in rows)


@pytest.mark.slow
def test_the_run_is_analysed_and_the_sweeps_adapters_export(released):
    main(["analyze", RUN])
    turns = sum(len(record["turns"]) for record in read_records(Workdir(RUN), 1))
    assert read_json(f"{RUN}/report/robustness.json")["turns"] == turns
    main(["export", f"--workdir={SWEPT}/opsd-seed0", "--out=merged"])
    merged, base = (safetensors.numpy.load_file(f"{folder}/model.safetensors") for folder in ("merged", "model"))
    assert {name for name in base if (merged[name] != base[name]).any()} == {x for x in base if "_proj.weight" in x}


@pytest.mark.slow
def test_the_example_environment_trains(released):
    main(["train", "--config=examples/guess/config.py", "--config.train.updates=1", "--workdir=guess"])
    assert read_metrics(Workdir("guess"))[-1]["steps/taken"] == 1


@pytest.fixture
def second_release(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "86378a1", tmp_path / "released"))


@pytest.mark.slow
@pytest.mark.parametrize("name", RESUMED)
def test_a_run_of_the_second_release_resumes_as_it_would_have(second_release, name):
    before = read_metrics(Workdir(f"runs/{name}"))
    main([*RESUMED[name]["command"], "--config.train.updates=2"])
    *kept, row = read_metrics(Workdir(f"runs/{name}"))
    timed = ("time/", "speed/", "hardware/")
    expected = {key: x for key, x in RESUMED[name]["update2"].items() if not key.startswith(timed)}
    assert kept == before and {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.slow
def test_the_second_releases_chat_evaluates_exports_and_plays_as_it_did(second_release):
    result = "runs/chat/evaluations/valid-update1-x1.json"
    old = read_json(result)["episodes"]
    Path(result).unlink()
    main(["evaluate", "--workdir=runs/chat", "--split=valid"])
    assert [{name: x[name] for name in old[0]} for x in read_json(result)["episodes"]] == old
    main(["view", "runs/chat"])
    main(["export", "--workdir=runs/chat", "--out=again"])
    stored, again = (safetensors.numpy.load_file(f"{folder}/model.safetensors") for folder in ("export", "again"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-7), stored, again)
    with load_agent("export") as agent:
        played = {x.task.id: (x.won, len(x.turns)) for x in agent.play_all(agent.tasks("valid"))}
    assert played == {x["task"]: (x["won"], x["turns"]) for x in old}


@pytest.mark.slow
def test_the_second_releases_tool_example_trains(second_release, tmp_path):
    small = {"rollout.max_prompt_tokens": 2048, "rollout.max_response_tokens": 8, "env.max_turns": 2}
    small |= {"train.updates": 1, "rollout.tasks": 1, "eval.episodes": 1, "model.path": str(write_chat_model(tmp_path))}
    assert train(load_config("examples/tools/config.py", small), "tools", jax.devices()[:1])[-1]["steps/taken"] == 1


def test_a_run_with_copies_of_its_code_resumes_unless_that_was_edited(released, monkeypatch, capsys):
    monkeypatch.chdir("2862b16/own")
    command, source = ["train", "--config=mine.py"], Path("mine.py").read_text()
    Path("mine.py").write_text(source.replace("config: SCALE", "config: -SCALE"))
    with pytest.raises(SystemExit):
        main(command)
    assert "the file of config.method" in capsys.readouterr().err

    Path("mine.py").write_text(source.replace("updates=1", "updates=2"))
    main(command)
    (run,) = Path("runs").iterdir()
    expected = {name: x for name, x in reproducible(read_json("update2.json")).items() if "hardware/" not in name}
    row = read_metrics(Workdir(run))[-1]
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
