"""The paper's config, shrunk by flags, on SmolLM2-135M and the real games."""

import os

import numpy as np
import pytest
from tiny import launch

from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import read_metrics
from pcsd_jax.training.agent import load_agent

pytestmark = pytest.mark.slow

SHRUNK = {
    "env.max_turns": 1,
    "rollout.tasks": 1,
    "rollout.group_size": 2,
    "rollout.max_response_tokens": 12,
    "train.updates": 1,
    "eval.episodes": 1,
}


def test_an_update_on_alfworld_has_a_gap_and_changes_the_weights(real_data, smollm2, tmp_path):
    settings = SHRUNK | {"model.path": smollm2, "env.data_dir": real_data / "alfworld"}
    flags = [f"--config.{name}={value}" for name, value in settings.items()]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    result = launch("train", "--config=alfworld", *flags, f"--workdir={tmp_path}", env=env, timeout=900)
    assert result.returncode == 0, result.stderr
    run = Workdir(tmp_path)
    row = read_metrics(run)[1]
    assert abs(row["distill/gap_mean"]) > 1e-3 and row["policy/sampler_mismatch"] < 1e-4
    with load_agent(tmp_path, 0) as untrained, load_agent(tmp_path) as trained:
        before, after = (agent.policy["params"]["layers"] for agent in (untrained, trained))
    assert not np.array_equal(before["mlp"]["up_proj"]["weight"], after["mlp"]["up_proj"]["weight"])
