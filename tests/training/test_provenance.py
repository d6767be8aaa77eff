"""Another data folder counts as the run's own only if a fingerprint of the games shows that it is."""

from types import SimpleNamespace

import pytest

from pcsd_jax.runs.folder import Workdir
from pcsd_jax.settings import load_config
from pcsd_jax.training.agent import changes_from_run

WITH_GAMES, IDS_ONLY = {"tasks": "a", "games": "b"}, {"tasks": "a"}


@pytest.mark.parametrize(
    ("stored", "now", "data_dir", "expected"),
    [
        (WITH_GAMES, WITH_GAMES, "other", []),
        (IDS_ONLY, WITH_GAMES, "other", ["config.env.data_dir"]),  # A run of the first release.
        (IDS_ONLY, IDS_ONLY, "other", ["config.env.data_dir"]),  # An environment without `fingerprint`.
        (IDS_ONLY, WITH_GAMES, "own", []),
    ],
)
def test_another_folder_needs_a_fingerprint_of_the_games(tmp_path, stored, now, data_dir, expected):
    run = Workdir(tmp_path)
    run.record(load_config("alfworld", {"env.data_dir": "own"}), stored, "")
    config, setup = load_config("alfworld", {"env.data_dir": data_dir}), SimpleNamespace(fingerprints=now.copy)
    assert changes_from_run(config, setup, run, shows_skills=False) == expected
