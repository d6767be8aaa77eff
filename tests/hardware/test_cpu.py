import os
import subprocess
import sys

import jax
import pytest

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
