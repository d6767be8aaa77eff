import json
import logging

import pytest
from chat_models import THINKING_TEMPLATE, write_chat_model

from pcsd_jax.runs.export import read_settings, write_settings
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.settings import load_config


@pytest.mark.parametrize("thinking", [False, True])
def test_an_export_records_and_states_whether_the_model_thought(tmp_path, caplog, thinking):
    folder, run = write_chat_model(tmp_path / "export", THINKING_TEMPLATE), Workdir(tmp_path / "run")
    run.record(load_config("sft", {"dialogue.thinking": thinking}), {}, "")
    with caplog.at_level(logging.INFO, "pcsd_jax"):
        write_settings(folder, run)
    assert f"enable_thinking={thinking}" in caplog.text
    assert json.loads((folder / "dialogue.json").read_text())["chat_template_kwargs"] == {"enable_thinking": thinking}
    assert read_settings(folder, tmp_path)[0].dialogue.thinking is thinking
