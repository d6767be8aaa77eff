import pytest


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr("pcsd_jax.rollout.actors.PAUSES", (0.01, 0.01, 0.01))
