import numpy as np
import pytest
from viewer_run import write_run

from pcsd_jax.analysis import robustness
from pcsd_jax.analysis.gaps import describe_gaps, spike_correlations, summarise_changes
from pcsd_jax.analysis.tables import as_json
from pcsd_jax.errors import UserError
from pcsd_jax.learning.samples import padded
from pcsd_jax.runs.folder import Workdir


def test_spikes_hit_the_stated_share_of_real_tokens():
    mask = np.arange(30) < np.array([[10], [30]] * 5)
    gap, seen = np.random.default_rng(1).normal(size=mask.shape) * mask, []

    def weigh(spiked, mask):
        seen.append(spiked)
        return {"PCSD": spiked, "SDAR": gap}

    correlations = spike_correlations(gap, mask, weigh)
    spikes = (np.array(seen[1:]) - gap).reshape(3, 100, *gap.shape)
    assert set(spikes.round(6).flat) == {0, 3} and not spikes[..., ~mask].any()
    assert [set(counts) for counts in (spikes > 0).sum((2, 3))] == [{2}, {10}, {20}]
    moved = gap[mask].argsort().argsort() - seen[-1][mask].argsort().argsort()
    assert correlations["PCSD"][-1, -1] == pytest.approx(1 - 6 * (moved**2).sum() / (200 * (200**2 - 1)))
    assert correlations["SDAR"] == pytest.approx(1)


def test_fits_are_summarised_over_runs():
    x = np.array([-2.0, -1, 0, 1])
    runs = [{"t": {"PCSD": (x, slope * x + 1), "SDAR": (x, 0 * x)}} for slope in (1, 3)]
    fits = as_json(summarise_changes(runs))["t"]
    assert fits["PCSD"]["slope"] == pytest.approx({"mean": 2, "low": -10.706, "high": 14.706}, abs=1e-3)
    assert [fits["PCSD"][name]["mean"] for name in ("Spearman", "intercept")] == pytest.approx([1, 1])
    assert fits["SDAR"]["Spearman"] == {"mean": None, "low": None, "high": None}


@pytest.mark.parametrize("overrides", [{"teacher": "live"}, {"method": "grpo"}, {"pcsd.n_min": "9"}])
def test_flags_cannot_change_what_the_run_was(tmp_path, overrides):
    run = Workdir(write_run(tmp_path))
    with pytest.raises(UserError, match="use the run's own"):
        robustness.write_analyses([run], run, overrides={"model.path": "moved", "env.data_dir": "moved"} | overrides)


def test_the_gaps_statistics_skip_the_padding_and_never_pair_two_responses():
    statistics = describe_gaps(*padded([[1, -1, 1, -1], [-1, 1]]))
    assert statistics == pytest.approx({"mean": 0, "standard deviation": 1, "lag-1 autocorrelation": -1})
    assert np.isnan(describe_gaps(*padded([[1], [2]]))["lag-1 autocorrelation"])
