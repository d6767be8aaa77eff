import os
import subprocess
import sys

import jax
import pytest
from tiny import launch

from pcsd_jax.hardware import devices as cpu

# glibc's malloc_stats prints a section for each arena.
COUNT_ARENAS = """
import ctypes
from pcsd_jax.hardware.devices import start_jax
start_jax()
ctypes.CDLL(None).malloc_stats()
"""


def test_xlas_threads_get_no_arenas_of_their_own():
    result = subprocess.run([sys.executable, "-c", COUNT_ARENAS], capture_output=True, text=True, check=True)
    assert result.stderr.count("Arena ") == 1


@pytest.mark.parametrize("installed", ["jax_plugins", "libtpu"])
def test_a_host_that_may_have_an_accelerator_keeps_its_allocator(monkeypatch, installed):
    monkeypatch.setattr(cpu, "find_spec", lambda name: name == installed)
    monkeypatch.setattr(type(jax.config), "values", {"jax_platforms": None})
    assert not cpu.has_only_cpus()


AFTER_THE_USER = """
import os, sys, jax
from pcsd_jax.hardware.devices import running_jax
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x + 1)(1)
variables = dict(os.environ)
for _ in range(2):
    with running_jax(), running_jax():
        jax.jit(lambda x: x + 2)(1)
assert dict(os.environ) == variables
assert jax.config.values["jax_persistent_cache_min_compile_time_secs"] == 0
"""


def test_a_user_of_jax_gets_the_cache_and_keeps_their_options_and_variables(tmp_path):
    env = {name: value for name, value in os.environ.items() if "CACHE" not in name} | {"XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", AFTER_THE_USER], env=env, check=True)
    assert list(tmp_path.glob("pcsd-jax/compiled/*"))


GATHERS = """
import jax, numpy as np
from pcsd_jax.hardware.compiling import Program
from pcsd_jax.hardware.layout import Layout

layout = Layout(jax.devices(), "fsdp")
stacks = {name: {"weight": np.ones((2, 64, 64), np.float32)} for name in ("q_proj", "k_proj", "v_proj", "o_proj")}
weights = {"layers": stacks, "embed_tokens": {"weight": np.ones((438, 64), np.float32)}}
weights = jax.device_put(weights, jax.tree.map(lambda x: x.sharding, layout.sharded_shapes(weights)))

def copy_weights(weights):
    gather = lambda x: jax.lax.with_sharding_constraint(x, layout.same)
    return jax.tree.map(lambda x: jax.lax.map(gather, x) if x.ndim == 3 else gather(x), weights)

def without_a_loop(table):
    return 2 * table

jax.jit(copy_weights).lower(weights).compile()  # Earlier releases left such entries.
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
for function, argument in ((copy_weights, weights), (without_a_loop, weights["embed_tokens"]["weight"])):
    for _ in range(2):
        jax.clear_caches()
        jax.block_until_ready(Program(jax.jit(function))(argument))
    print(sum(hits))
"""


def test_a_cpu_never_loads_a_program_that_gathers_weights_in_a_loop(tmp_path):
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", GATHERS], env=env, capture_output=True, text=True, timeout=120)
    assert result.stdout.split() == ["0", "1"], result.stderr


@pytest.mark.slow
def test_lora_with_a_live_teacher_resumes_on_two_cpu_devices_with_a_warm_cache(tmp_path):
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled")}
    fields = "parallel=fsdp", "model.lora_rank=4", "teacher=live", "eval.episodes=4", "rollout.tasks=2"
    flags = "--config=quickstart", f"--workdir={tmp_path}/run", *(f"--config.{field}" for field in fields)
    for updates in (1, 3):
        result = launch("train", *flags, f"--config.train.updates={updates}", env=env, timeout=600)
        assert result.returncode == 0, result.stderr
    assert "Resuming after update 1" in result.stdout
