"""Compiles a small model's programs for a TPU. Each test has a process of its own, since libtpu stays loaded."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
from tiny import launch

from pcsd_jax.commands.fit import COMPILE_ONLY
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.model.weights import hf_config

needs_libtpu = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs libtpu; run make test-tpu")
pytestmark = [pytest.mark.slow, pytest.mark.tpu, needs_libtpu]

SMALL = {
    "env.max_turns": 3,
    "rollout.max_prompt_tokens": 240,
    "rollout.max_response_tokens": 32,
    "train.micro_tokens": 512,
}
REFUSED = """
import jax
from pcsd_jax.hardware.compiling import Call, Program
from pcsd_jax.analysis.fit import Stage
from pcsd_jax.analysis.fit import described_devices

chip = jax.sharding.SingleDeviceSharding(*described_devices("v5e:1x1"))
large = jax.ShapeDtypeStruct((10, 2**14, 2**14), "float32", sharding=chip)
print(Stage(Call("add", Program(jax.jit(lambda x: x + 1)), (large,)), held=20 * 2**30).peak() / 2**30)
"""


def compile_only(source, *arguments):
    command = [sys.executable, "-c", source, *arguments]
    result = subprocess.run(command, env=os.environ | COMPILE_ONLY, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def shapes_only(tmp_path):
    """Two layers, since prefill needs no attention in the last."""
    (tmp_path / "config.json").write_text(json.dumps(hf_config(ModelSpec("qwen2", 2, 128, 128, 2, 1, 128, vocab=256))))
    return str(tmp_path)


def test_every_program_compiles_for_several_hosts_and_is_forecast(shapes_only):
    flags = [f"--config.{name}={value}" for name, value in (SMALL | {"model.path": shapes_only}).items()]
    result = launch("fit", "--config=webshop", "--topology=v5e:4x4", "--skills-tokens=100", "--json", *flags)
    assert result.returncode == 0, result.stderr
    assert "pallas attention" in result.stdout
    figures = json.loads(result.stdout.splitlines()[-1])
    total = figures["seconds"].pop("total")
    assert list(figures["seconds"]) == ["prefill", "decode", "reference", "teacher", "step"]
    assert min(figures["seconds"].values()) > 0 and total == pytest.approx(sum(figures["seconds"].values()), abs=1e-5)
    assert figures["programs"] == 6 and 0 < figures["peak_gib"] < 1


def test_the_3b_config_does_not_fit_one_chip():
    result = launch("fit", "--config=alfworld", "--topology=v5e:1x1")
    assert result.returncode == 3 and "15.75 GiB" in result.stderr and "lora_rank" in result.stderr


def test_a_program_that_the_compiler_refuses_has_a_peak_too():
    """It reads 10 GiB and writes 10, beside 10 that are idle."""
    assert compile_only(REFUSED) == 30
