"""Executes the notebook's cells in order. Only pip and the display are stand-ins."""

import html
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from tiny import ROOT

NOTEBOOK = json.loads((ROOT / "notebooks/colab.ipynb").read_text("utf-8"))
FORM, *CELLS = ["".join(cell["source"]) for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"]


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    seen, popen = SimpleNamespace(installs=[], shown=[], names={}), subprocess.Popen

    def without_pip(command, **options):
        if command[1:3] == ["-m", "pip"]:
            seen.installs.append(command)
            command = [sys.executable, "-c", ""]
        return popen(command, **options)

    def run(**form):
        exec(FORM, seen.names)
        seen.names.update(form)
        for cell in CELLS:
            exec(cell, seen.names)

    import matplotlib.pyplot as plt

    monkeypatch.setattr(plt, "show", lambda: None)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(HTML=str, display=seen.shown.append))
    monkeypatch.setattr(subprocess, "Popen", without_pip)
    monkeypatch.chdir(tmp_path)
    for name, value in {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "XDG_CACHE_HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    for name in ("JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS"):  # The quickstart computes for longer than it compiles.
        monkeypatch.delenv(name, raising=False)
    seen.run = run
    return seen


@pytest.mark.slow
def test_it_trains_plots_shows_and_exports(notebook):
    flags = "--config.train.updates=1 --config.eval.episodes=4"
    notebook.run(SOURCE=str(ROOT), CONFIG="quickstart", FLAGS=flags, ALLOW_CPU=True)
    *_, constraints, source = notebook.installs[0]
    assert source == str(ROOT) and f"jax=={jax.__version__}" in Path(constraints).read_text().split()
    assert [len(line.get_xdata()) for axis in notebook.names["axes"] for line in axis.lines] == [1, 2, 1, 1]
    assert '"weight":[0.' in html.unescape(notebook.shown[0])
    assert (notebook.names["model"] / "model.safetensors").exists()


@pytest.mark.parametrize(("form", "words"), [({"SOURCE": str(ROOT)}, "only a CPU"), ({"ALLOW_CPU": True}, "SOURCE")])
def test_it_stops_on_a_cpu_unasked_or_without_a_source(notebook, form, words):
    with pytest.raises(RuntimeError, match=words):
        notebook.run(**form)
    assert not notebook.installs
