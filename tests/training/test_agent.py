"""A run of the tool-calling example, its export, and both played from Python."""

import json
import re
import shutil

import jax
import pytest
from chat_models import write_chat_model
from tiny import ROOT

from pcsd_jax.errors import UserError
from pcsd_jax.runs.export import export
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import read_metrics
from pcsd_jax.settings import load_config
from pcsd_jax.training.agent import load_agent
from pcsd_jax.training.loop import train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds runs/my-run, and its export, made while the run's template still existed."""
    folder = tmp_path_factory.mktemp("agent")
    model = write_chat_model(folder / "base", eos="<|endoftext|>")
    sampling = {"eos_token_id": 257, "pad_token_id": 257, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.1}
    (model / "generation_config.json").write_text(json.dumps(sampling))
    (folder / "prompt.txt").write_text("Mine: {task} {observation}")
    fields = {
        "model.path": str(model),
        "env.template": str(folder / "prompt.txt"),
        "env.max_turns": 2,
        "env.actors": 1,
        "rollout.tasks": 1,
        "rollout.group_size": 2,
        "rollout.max_response_tokens": 8,
        "rollout.temperature": 0.9,
        "train.updates": 1,
        "train.learning_rate": 0.01,
        "train.micro_tokens": 1024,
        "eval.episodes": 2,
    }
    config = load_config(str(ROOT / "docs/examples/tools/config.py"), fields)
    train(config, str(folder / "runs/my-run"), jax.devices()[:1])
    export(folder / "runs/my-run", str(folder / "export"))
    return folder


def test_the_example_trains(folder):
    row = read_metrics(Workdir(folder / "runs/my-run"))[-1]
    assert (row["update"], row["train/turns"], row["train/prompt_cut"]) == (1, 2, 0)
    assert row["policy/sampler_mismatch"] < 1e-4 and row["distill/gap_mean"] != 0


def test_the_export_samples_and_prompts_as_in_training(folder):
    assert json.loads((folder / "export/generation_config.json").read_text()) == {
        "pad_token_id": 257,
        "eos_token_id": [257, 259],
        "do_sample": True,
        "temperature": 0.9,
        "top_k": 0,
        "top_p": 1.0,
        "repetition_penalty": 1.0,
        "max_new_tokens": 8,
    }
    settings = json.loads((folder / "export/dialogue.json").read_text())
    assert settings["config"]["env"]["dialogue"] == "chat"
    assert settings["config"]["dialogue"]["stop_strings"] == ["</tool_call>"]
    assert "warehouse" in settings["config"]["dialogue"]["system_prompt"]
    assert [tool["function"]["name"] for tool in settings["tools"]] == ["look_up", "report"]


def test_the_pages_lines_play_a_run_and_its_export_alike(folder, monkeypatch):
    own_loop, code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/using.md").read_text(), re.DOTALL)
    monkeypatch.chdir(folder)
    exec(code, names := {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    exec(own_loop, {})
    with load_agent("models/own-loop") as agent:
        assert agent.play(agent.tasks("train")[0]).turns[0].valid_format

    def ids(episode):
        return [[*turn.prompt_ids, *turn.response_ids] for turn in episode.turns]

    (folder / "prompt.txt").unlink()
    with load_agent(
        folder / "export", overrides={"env.name": f"{ROOT}/docs/examples/tools/environment.py:Stock"}
    ) as agent:
        task = agent.tasks("train")[0]
        first, second = agent.play_all([task, task])
    assert ids(first) == ids(names["episode"]) != ids(second)


def test_an_export_without_its_environment_still_has_the_weights(folder, tmp_path):
    shutil.copytree(folder / "runs/my-run", tmp_path / "run")
    file = tmp_path / "run/config.json"
    file.write_text(file.read_text().replace("environment.py:Stock", "absent.py:Stock"))
    export(tmp_path / "run", str(tmp_path / "export"))
    assert (tmp_path / "export/model.safetensors").is_file()


def test_a_folder_that_is_neither_is_named(folder):
    for path in (folder / "base", folder / "absent"):
        with pytest.raises(UserError, match="neither a run's folder nor an export"), load_agent(path):
            pass
