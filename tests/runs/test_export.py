"""What an export holds and what it leaves out. The runs are written by hand, so nothing is trained."""

import json
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from chat_models import THINKING_TEMPLATE, write_chat_model
from safetensors.numpy import load_file
from tiny import noisy_params, write_model

import pcsd_jax
from pcsd_jax.commands import launch
from pcsd_jax.envs.alfworld import AlfWorld
from pcsd_jax.errors import UserError
from pcsd_jax.mixtures import mix, part_configs
from pcsd_jax.model.folder import read_spec
from pcsd_jax.model.weights import TensorFiles
from pcsd_jax.rollout.dialogue import load_prompt_format
from pcsd_jax.runs import identity
from pcsd_jax.runs.checkpoints import Checkpoints
from pcsd_jax.runs.export import read_settings
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.sharing import shareable
from pcsd_jax.settings import load_config, resolved

PROMPTS = {
    "templates": {"env.template": "{task} {observation}"},
    "system_prompt": "Hi.",
    "stop_strings": [],
    "tools": [],
}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """A base model, and a run's checkpoints of updates 1 and 2, in which every weight is that number."""
    folder = tmp_path_factory.mktemp("weights")
    spec = read_spec(str(write_chat_model(folder / "base", THINKING_TEMPLATE)))
    checkpoints = Checkpoints(Workdir(folder / "run"))
    for update in (1, 2):
        params = jax.tree.map(lambda x, update=update: np.full_like(x, update), noisy_params(spec))
        checkpoints.save(update, {"weights": {"params": params}}, {})
    checkpoints.wait()
    rows = [{"update": 1, "val/success": 0.9, "val/score": 0.9}, {"update": 2, "val/success": 0.1, "val/score": 0.1}]
    (folder / "run/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture
def make_run(weights, tmp_path):
    shutil.copytree(weights, tmp_path, dirs_exist_ok=True)

    def make_run(config=None, template="", **facts):
        config, base = config or load_config("alfworld"), tmp_path / "base"
        config.model.path = str(base)
        fingerprints = {"model": TensorFiles(base, read_spec(str(base))).fingerprint(), "template": template}
        identity.record(Workdir(tmp_path / "run"), config, fingerprints, "", **facts)
        return tmp_path / "run"

    return make_run


def settings_of(export):
    return json.loads((export / "dialogue.json").read_text())


@pytest.mark.parametrize(("update", "number"), [(None, 2), (1, 1), ("best", 1)])
def test_the_chosen_checkpoint_is_exported(make_run, tmp_path, update, number):
    assert pcsd_jax.export(make_run(), tmp_path / "out", update, dtype="bfloat16") == number
    tensors = load_file(tmp_path / "out/model.safetensors").values()
    assert all(x.dtype.name == "bfloat16" and (x == number).all() for x in tensors)
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"


def test_no_credential_or_private_path_reaches_an_export(make_run, tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    for name in ("service-account.json", "notes.jinja", "trainer_state.json"):
        (base / name).write_text('{"key": "SECRET"}')
    private = {"_name_or_path": "SECRET", "token": "SECRET", "origin": {"model_name": "/home/SECRET/model"}}
    for name in ("config.json", "tokenizer_config.json"):
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | private))
    given = {"env.retriever_url": "http://me:SECRET@host/", "env.data_dir": "SECRET", "dialogue.parser": "SECRET.py:f"}
    config = load_config("search_qa", given | {"env.template": "/SECRET/prompt.txt", "env.skills_dir": "/SECRET"})
    with config.unlocked():
        config.env.update(login="me:SECRET", judges=[{"key": "SECRET"}])
    pcsd_jax.export(make_run(config, prompts=PROMPTS, student_sees_skills=False), out)

    names = {"config", "dialogue", "generation_config", "model", "tokenizer", "tokenizer_config"}
    assert {file.stem for file in out.iterdir()} == names
    for file in out.iterdir():
        assert b"SECRET" not in file.read_bytes() and bytes(tmp_path) not in file.read_bytes(), file
    with pytest.raises(UserError, match=r"overrides=.*'env\.data_dir'.*'env\.retriever_url'"):
        read_settings(out, tmp_path, {"env.login": ""})
    loaded = read_settings(out, tmp_path, given | {"env.login": "", "env.judges": [1]})
    assert (loaded.env.name, loaded.env.passages, loaded.env.data_dir) == (config.env.name, 3, "SECRET")
    assert (tmp_path / "template0.txt").read_text() == "{task} {observation}" and loaded.dialogue.system_prompt == "Hi."


def test_only_names_of_models_and_of_installed_code_are_shared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my/model").mkdir(parents=True)
    config = {"teacher_path": "my/model", "model": {"path": "Qwen/Qwen3-1.7B"}, "method": "own.py:method"}
    config["parts"] = {"a": {"env": {"reward": ("our.rewards:exact",), "name": "<memory 1f>:Game", "size": 3}}}
    assert shareable(config) == {
        "teacher_path": None,
        "model": {"path": "Qwen/Qwen3-1.7B"},
        "method": None,
        "parts": {"a": {"env": {"reward": ("our.rewards:exact",), "name": None, "size": 3}}},
    }


def test_an_export_runs_no_code_of_the_run(make_run, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    fields = ("method", "env.name", "env.reward", "dialogue.parser", "env.template", "dialogue.first_template")
    config = load_config("dataset", dict.fromkeys(fields, f"{tmp_path}/own.py:name") | {"dialogue.layout": "reference"})
    pcsd_jax.export(make_run(config), tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").is_file() and not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_an_export_imports_no_training_code(make_run, tmp_path):
    code = "import sys, pcsd_jax; pcsd_jax.export(*sys.argv[1:]); assert 'pcsd_jax.training' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, make_run(load_config("quickstart")), tmp_path / "out"], check=True)


def test_a_run_from_a_notebook_exports_and_asks_for_the_objects_that_playing_needs(make_run, tmp_path):
    def reward(completions):
        return [1.0]

    config = load_config("dataset", {"env.train_data": "rows.csv", "env.reward": reward, "method": pcsd_jax.Method()})
    pcsd_jax.export(make_run(resolved(config), prompts=PROMPTS, student_sees_skills=True), tmp_path / "out")
    assert sorted(settings_of(tmp_path / "out")["withheld"]) == ["env.reward", "env.train_data"]
    loaded = resolved(read_settings(tmp_path / "out", tmp_path, {"env.train_data": "rows.csv", "env.reward": reward}))
    assert loaded.method == "skill_grpo" and loaded.env.reward == resolved(config).env.reward


def test_each_part_of_a_mixture_keeps_its_prompts(make_run, tmp_path):
    config = mix({name: load_config(name) for name in ("alfworld", "webshop")})
    prompts = {name: PROMPTS | {"templates": {"env.template": name + " {task} {observation}"}} for name in config.parts}
    pcsd_jax.export(make_run(config, prompts=prompts), tmp_path / "out")
    for name, part in part_configs(read_settings(tmp_path / "out", tmp_path)).items():
        assert load_prompt_format(part, None).record() == prompts[name] | {"stop_strings": ()}


@pytest.mark.parametrize("is_unchanged", [True, False])
def test_a_run_that_stored_no_prompts_gets_our_environments_if_they_are_the_same(make_run, tmp_path, is_unchanged):
    ours = load_prompt_format(load_config("alfworld"), AlfWorld)
    pcsd_jax.export(make_run(template=ours.fingerprint if is_unchanged else "other"), tmp_path / "out")
    expected = {"env.template": AlfWorld.template.read_text()} if is_unchanged else {}
    assert settings_of(tmp_path / "out")["templates"] == expected


@pytest.mark.parametrize("thinking", [False, True])
def test_an_export_records_whether_the_model_thought(make_run, tmp_path, thinking):
    pcsd_jax.export(make_run(load_config("sft", {"dialogue.thinking": thinking})), tmp_path / "out")
    assert settings_of(tmp_path / "out")["chat_template_kwargs"] == {"enable_thinking": thinking}
    assert read_settings(tmp_path / "out", tmp_path).dialogue.thinking is thinking


def test_an_export_overwrites_nothing_and_refuses_another_base(make_run, tmp_path):
    run, other, new = make_run(), write_model(tmp_path / "other"), tmp_path / "new"
    for options, words in [
        ({"out": other}, "not a new or empty folder"),
        ({"out": new, "base": other}, "is not the model that"),
        ({"out": new, "base": tmp_path / "absent"}, "--base"),
        ({"out": new, "update": 9}, "checkpoint"),
        ({"out": new, "dtype": "int8"}, "float32"),
    ]:
        with pytest.raises(UserError, match=words):
            pcsd_jax.export(run, **options)
    assert not new.exists()


def test_a_stopped_export_leaves_nothing(make_run, tmp_path, monkeypatch):
    monkeypatch.setattr("pcsd_jax.runs.export.copy_tokenizer", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        launch("export", [f"--workdir={make_run()}", f"--out={tmp_path / 'out/model'}"])
    assert list((tmp_path / "out").iterdir()) == []
