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
