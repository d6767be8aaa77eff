"""Compiles the sampler for TPUs that are not here. Each test has a process of its own, since libtpu stays loaded."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from pcsd_jax.commands.fit import COMPILE_ONLY

needs_libtpu = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs libtpu; run make test-tpu")
pytestmark = [pytest.mark.slow, pytest.mark.tpu, needs_libtpu]

COMPILE = """
import dataclasses, json, sys
import jax.numpy as jnp
from pcsd_jax.hardware.layout import Layout
from pcsd_jax.model.layers import Compute
from pcsd_jax.model.logprobs import LanguageModel
from pcsd_jax.model.spec import STANDARD_SPECS
from pcsd_jax.model.weights import param_shapes
from pcsd_jax.sampling.sampler import Sampler, SamplerShape
from pcsd_jax.analysis.fit import described_devices

topology, size, layers, name = sys.argv[1:]
spec = dataclasses.replace(STANDARD_SPECS[f"Qwen/Qwen2.5-{size}-Instruct"], layers=int(layers))
layout = Layout(described_devices(topology), "fsdp")
local = Layout([device for device in layout.devices if device.process_index == 0])
model = LanguageModel(spec, Compute(jnp.bfloat16, "pallas"), spec.vocab)
sampler = Sampler(model, (0,), SamplerShape(16, 2048, 512), layout, local)
calls = sampler.calls({"params": layout.sharded_shapes(param_shapes(spec))})
programs = [call.compile() for call in calls if call.name == name]
compiled = max(programs, key=lambda program: program.memory_analysis().peak_memory_in_bytes)
memory = compiled.memory_analysis()
print(json.dumps({
    "has_kernel": "paged_attention" in compiled.as_text(),
    "scratch_mib": memory.temp_size_in_bytes / 2**20,
    "peak_gib": memory.peak_memory_in_bytes / 2**30,
}))
"""


def compile_for(*arguments):
    command = [sys.executable, "-c", COMPILE, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | COMPILE_ONLY, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(("topology", "size"), [("v5e:4x8", "7B"), ("v6e:2x2", "3B")])
def test_decoding_uses_the_kernel_and_never_copies_the_cache(topology, size):
    """The keys of one layer alone are 20 MiB or more."""
    decode = compile_for(topology, size, 1, "decode")
    assert decode["has_kernel"] and decode["scratch_mib"] < 20


def test_publishing_7b_never_holds_the_whole_model_on_a_chip():
    """The whole model is 14.2 GiB. The largest program copies the two tables, which are 2 GiB when whole."""
    assert compile_for("v5e:4x8", "7B", 28, "reshard")["peak_gib"] < 5
