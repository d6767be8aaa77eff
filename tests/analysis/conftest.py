import pytest

from pcsd_jax.analysis import sweep_runner
from pcsd_jax.runs.folder import Workdir


@pytest.fixture(autouse=True)
def keep_caches(monkeypatch):
    """A sweep clears JAX's caches between runs. That is slow, and later tests reuse them."""
    monkeypatch.setattr(sweep_runner, "_free_memory", lambda: None)


@pytest.fixture
def trained(monkeypatch):
    """Notes the runs that a sweep trains, in place of training and evaluating them."""
    names = []
    monkeypatch.setattr(sweep_runner, "train", lambda config, workdir: names.append(Workdir(workdir).path.name))
    monkeypatch.setattr(sweep_runner, "evaluate", lambda *args, **options: [])
    return names
