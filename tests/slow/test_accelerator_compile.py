"""Compiles the paper's run for GPUs, and lowers it for a TPU. `make test-accelerators` installs the CUDA plugin."""

import dataclasses
import importlib
import json
import os
import re

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu
from tiny import ROOT, launch

from pcsd_jax.analysis.fit import abstract_run, described_devices
from pcsd_jax.analysis.forecast import synthetic_workload
from pcsd_jax.hardware.compiling import compile_all
from pcsd_jax.hardware.devices import CHOICES
from pcsd_jax.model.spec import STANDARD_SPECS
from pcsd_jax.model.weights import hf_config
from pcsd_jax.settings import load_config
from pcsd_jax.training.plan import GIB, USABLE, device_memory

pytestmark = [pytest.mark.slow, pytest.mark.accelerator]


@pytest.fixture
def two_layers(tmp_path):
    """The paper's model, cut short. One layer would not do, since prefill needs no attention in the last."""
    spec = dataclasses.replace(STANDARD_SPECS["Qwen/Qwen2.5-3B-Instruct"], layers=2)
    (tmp_path / "config.json").write_text(json.dumps(hf_config(spec)))
    return str(tmp_path)


def fit(*flags):
    env = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    return launch("fit", "--json", *flags, env=env, timeout=1200)


def figures_of(result):
    assert result.returncode == 0 and "cudnn attention" in result.stdout, result.stderr
    figures = json.loads(result.stdout.splitlines()[-1])
    assert list(figures) == ["programs", "peak_gib", "seconds", "hours"]
    assert list(figures["seconds"]) == ["prefill", "decode", "reference", "teacher", "step", "total"]
    return figures


@pytest.fixture(scope="module")
def papers_run():
    """Its programs take long to compile, so the tests share them. conftest.py turns XLA's optimisations off."""
    was_off = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    run = abstract_run(load_config("alfworld", {}), described_devices("h100:1"), 1280)
    compile_all(run.programs.calls)
    jax.config.update("jax_disable_most_optimizations", was_off)
    return run


def test_the_papers_run_fits_one_h100_within_what_the_plan_allows_for(papers_run):
    peak = max(stage.peak() for stage in papers_run.stages)
    # Weights, gradients and Adam's moments alone are 18 bytes for each of 3.09 billion parameters.
    assert 18 * 3.08e9 < peak < USABLE * device_memory(*described_devices("h100:1"))


def test_the_papers_update_has_the_published_counts(papers_run, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    workload = synthetic_workload(papers_run.plan.config, papers_run.plan.spec.vocab)
    phases = importlib.import_module("counts").count_update(papers_run, workload)
    step, update = phases["step"], phases["update"]
    assert update["waits"] < 20_000 and step["bytes"] / 1e9 < 2.0 * step["flops"] / 1e12
    assert update["forecast"] == pytest.approx(update["seconds"], rel=0.1)
    # A step takes 6 FLOPs for each token and parameter of the layers. Sharing saves some, and the head adds some.
    tokens = sum(row.length for episode in workload.episodes for row in episode)
    assert step["flops"] == pytest.approx(6 * 2.77e9 * tokens, rel=0.05)

    page = (ROOT / "benchmarks/README.md").read_text("utf-8")
    for phase, counts in phases.items():  # The first table with such rows is that of one H100.
        cells = re.search(rf"^\| {phase} \|((?: [\d,.]+ \|){{8}})$", page, re.MULTILINE)[1].replace(",", "").split("|")
        found = counts["bytes"] / 1e12, counts["waits"], counts["seconds"]
        assert found == pytest.approx([float(cells[column]) for column in (2, 5, 6)], rel=0.03), phase


def test_qwen35_2b_fits_one_h100_with_cudnn():
    result = fit("--config=alfworld_qwen35", "--topology=h100:1")
    peak = figures_of(result)["peak_gib"] * GIB
    assert 18 * 1.88e9 < peak < USABLE * device_memory(*described_devices("h100:1"))


def test_the_papers_run_compiles_for_eight_h100s(two_layers):
    result = fit("--config=alfworld", "--topology=h100:8", f"--config.model.path={two_layers}")
    assert figures_of(result)["peak_gib"] > 0 and "on 8 × NVIDIA H100" in result.stdout and "links" in result.stdout


def test_no_layer_of_the_sampler_waits_for_the_host_or_copies_its_weights(two_layers):
    config = load_config("alfworld", {"model.path": two_layers})
    calls = abstract_run(config, described_devices("h100:1"), 1280).programs.calls
    for name, loops in (("prefill", 0), ("decode", 1)):  # Decoding loops over a fixed number of tokens.
        text = next(call for call in calls if call.name == name).compile().as_text()
        assert text.count(" while(") == text.count("known_trip_count") == loops
        assert "bf16[22016,2048]" not in text  # the gate and up weights together


def test_the_papers_step_shrinks_to_the_share_that_jax_takes_by_default(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75")
    run = abstract_run(load_config("alfworld", {}), described_devices("h100:1"), 1280)
    step = next(stage for stage in run.stages if stage.call.name == "accumulate")
    assert run.plan.compute.remat == "full" and step.peak() < 59.3 * GIB


def test_a_chat_of_32k_tokens_fits_one_h100_with_cudnns_workspace():
    """The compiler leaves that out. Under a mask, cuDNN's front end asks for 2 bytes for each head, query and key."""
    config = load_config("alfworld", {"env.dialogue": "chat", "rollout.max_prompt_tokens": 2**15 - 512})
    devices = described_devices("h100:1")
    step = next(stage for stage in abstract_run(config, devices, 1280).stages if stage.call.name == "accumulate")
    masks = re.findall(r"bf16\[1,1,(\d+),(\d+)\]", step.call.compile().as_text())
    workspace = max(2 * 16 * int(queries) * int(keys) for queries, keys in masks)
    assert step.peak() + workspace < device_memory(devices[0])


def test_7b_on_one_h100_is_refused_with_advice():
    result = fit("--config=alfworld_7b", "--topology=h100:1")
    assert result.returncode == 3 and "74.36 GiB" in result.stderr and "lora_rank" in result.stderr


@pytest.mark.parametrize(("topology", "gib"), [("a100:1", 79.3), ("a100-40gb:2", 39.4), ("l4:1", 22.0)])
def test_the_other_gpus_can_be_compiled_for(two_layers, topology, gib):
    devices = described_devices(topology)
    run = abstract_run(load_config("alfworld", {"model.path": two_layers}), devices, 1280)
    reference = next(stage for stage in run.stages if stage.call.name == "reference")
    assert "__cudnn$fmha" in reference.call.compile().as_text()
    assert device_memory(devices[0]) / GIB == pytest.approx(0.94 * gib, abs=0.1)


@pytest.mark.parametrize(("remat", "forward_passes"), [("light", 1), ("full", 2)])
def test_light_remat_runs_cudnn_once_in_every_shape(two_layers, remat, forward_passes):
    config = load_config("alfworld", {"model.path": two_layers, "train.remat": remat})
    calls = abstract_run(config, described_devices("h100:1"), 1280).programs.calls
    steps = [call for call in calls if call.name == "accumulate"]
    for call in (steps[0], steps[-1]):  # padded rows, and one row under a mask
        text = call.program.function.lower(*call.arguments).as_text()
        kernels = re.findall(r"__cudnn\$fmha\w*?(Backward)?\b", text)
        layers = 2 if remat == "light" else 1  # Full rematerialisation keeps the scan.
        assert (kernels.count(""), kernels.count("Backward")) == (layers * forward_passes, layers)


@pytest.mark.parametrize("config", ["alfworld", "alfworld_qwen35"])
def test_every_program_lowers_for_a_tpu_without_libtpu(two_layers, monkeypatch, config):
    """The CPU's devices pose as a v5e-4. This applies Pallas's rules, but checks neither layouts nor memory."""
    from jax._src.pallas.mosaic import tpu_info  # Later versions of JAX keep it elsewhere.

    monkeypatch.setitem(CHOICES, "cpu", CHOICES["tpu"])
    monkeypatch.setitem(tpu_info.registry, "cpu", lambda: pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V5E, 1))
    monkeypatch.setattr("pcsd_jax.training.plan.device_memory", lambda device: 15.75 * GIB)
    with_kernels, changes = set(), {"model.path": two_layers} if config == "alfworld" else {}
    for call in abstract_run(load_config(config, changes), jax.devices(), 1280).programs.calls:
        text = call.program.function.trace(*call.arguments).lower(lowering_platforms=("tpu",)).as_text()
        if "tpu_custom_call" in text:
            with_kernels.add(call.name)
    assert with_kernels == {"decode", "reference", "teacher", "read prefix", "accumulate"}
