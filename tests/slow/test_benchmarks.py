"""The benchmarks run, and their two sides do the same work."""

import dataclasses
import importlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from tiny import ROOT, tiny_spec

pytestmark = pytest.mark.slow


def test_the_baseline_finds_our_loss_and_gradient_norm(tiny_model, real_data):
    pytest.importorskip("torch")
    # Two large steps and large coefficients, so that AdamW, the ratio, the KL term and the teacher all count.
    fields = {
        "model.path": tiny_model,
        "rollout.max_response_tokens": 32,
        "train.minibatch_rows": 5,
        "train.learning_rate": 0.01,
        "loss.kl_coef": 1,
        "loss.entropy_coef": 0.1,
        "pcsd.coef": 1,
    }
    flags = ["--turns", "2", "3", "--mean_tokens=12", *(f"--config.{name}={x}" for name, x in fields.items())]
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks/update.py", *flags],
        env=os.environ | {"ALFWORLD_DATA": str(real_data / "alfworld")},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout.splitlines()[-1])
    ours, baseline = result["ours"], result["baseline"]
    assert result["turns"] == 10
    assert result["distinct_prompts"] > 2 * 3  # what is left if a group's episodes never diverge
    assert ours["grad_norm"] > 0.01
    assert baseline["loss"] == pytest.approx(ours["loss"], rel=1e-4)
    assert baseline["grad_norm"] == pytest.approx(ours["grad_norm"], rel=1e-4)
    assert result["compile_seconds"] > 0
    # A phase that a side's clock missed would flatter that side.
    assert [phase for phase, seconds in ours["seconds"].items() if not seconds > 0] == ["old log-probs"]
    assert [phase for phase, seconds in baseline["seconds"].items() if not seconds > 0] == ["skills"]
    assert (result["speedup"] > 1) == (ours["seconds"]["total"] < baseline["seconds"]["total"])


def test_qwen35s_sampler_and_trainer_differ_only_by_rounding_in_bfloat16(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    spec, prompts = dataclasses.replace(tiny_spec("qwen3_5"), layers=2), np.arange(40, dtype=np.int32).reshape(2, 20)
    result = importlib.import_module("qwen35").mismatch(spec, prompts % spec.vocab, 24)
    assert result["largest"] < 0.01  # The log-probs of different tokens differ by about 0.1.
