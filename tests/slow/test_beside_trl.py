"""The benchmark beside TRL runs, and the two trainers find the same loss and gradient."""

import json
import os
import subprocess
import sys

import pytest
from chat_models import write_chat_model
from tiny import ROOT

pytestmark = pytest.mark.slow


def test_trl_finds_our_loss_and_gradient(real_data, tmp_path):
    # We give no probability to the embedding's rows beyond the tokenizer, and TRL does. So this model has none.
    model = write_chat_model(tmp_path, special=[f"<|spare{number}|>" for number in range(12)])
    fields = {"model.path": model, "env.data_dir": real_data / "reading", "train.updates": 1}
    fields |= {"rollout.tasks": 2, "rollout.max_prompt_tokens": 240, "rollout.too_long": "skip"}
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks/beside_trl.py", *(f"--config.{name}={x}" for name, x in fields.items())],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["trl"]["loss"] == pytest.approx(result["ours"]["loss"], rel=1e-4)
    assert result["gradient_difference"] < 1e-4
    assert len(result["trl"]["seconds"]) == len(result["ours"]["seconds"]) == 1
