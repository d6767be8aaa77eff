"""The detector, on recorded quickstart runs and on made-up runs shaped like the paper's."""

import json

import numpy as np
import pytest
from tiny import ROOT

from pcsd_jax.runs.collapse import has_collapsed, new_signs

RECORDED = json.loads((ROOT / "tests/data/quickstart_metrics.json").read_text())


def recorded(name):
    columns = RECORDED[name]
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def warnings(rows, first_kl=0.0):
    signs = {row["update"]: new_signs(rows[:index], row, first_kl) for index, row in enumerate(rows)}
    return {update: "; ".join(phrases) for update, phrases in signs.items() if phrases}


def long_run():
    """Valid format starts low, replies shrink to a third, entropy falls to a third and the KL grows to 1.5."""
    rng, rows = np.random.default_rng(0), []
    for update in range(1, 151):
        done, early = update / 150, np.exp(-update / 6)
        trends = {
            "train/valid_format": 0.95 - 0.75 * early,
            "train/response_cut": 0.01 + 0.3 * early,
            "train/response_tokens": 70 + 140 * np.exp(-update / 25),
            "policy/entropy": 1.2 - 0.8 * done,
            "policy/kl": 1.5 * done,
        }
        rows.append({"update": update} | {name: x * rng.uniform(0.93, 1.05) for name, x in trends.items()})
    return rows


def test_the_forced_collapse_is_named_in_its_first_update_and_each_sign_once():
    found = warnings(recorded("learning rate 2e-2"))
    assert list(found) == [1, 2] and "KL" in found[1] and "KL" not in found[2]
    assert "valid format fell from 100% to 17%" in found[2] and "66% of the replies were cut off" in found[2]


@pytest.mark.parametrize("seed", range(5))
def test_healthy_seeds_raise_no_warning(seed):
    rows = recorded(f"seed {seed}")
    assert len(rows) == 15 and warnings(rows) == {} and not has_collapsed(rows)


def test_slow_drift_is_no_collapse():
    assert warnings(long_run()) == {}


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("train/valid_format", 0.5, "valid format fell"),
        ("train/response_cut", 1.0, "100% of the replies were cut off"),
        ("train/response_tokens", 400, "to 400 tokens"),
        ("train/response_tokens", 12, "to 12 tokens"),
        ("policy/entropy", 3.0, "entropy rose"),
        ("policy/entropy", 0.05, "entropy fell"),
        ("policy/kl", 2.5, "KL"),
    ],
)
def test_each_kind_is_named_once_in_the_update_where_it_starts(name, value, words):
    found = warnings([row | {name: value} if row["update"] >= 80 else row for row in long_run()])
    assert list(found) == [80] and words in found[80]


def test_a_branch_is_not_blamed_for_the_kl_that_it_inherits():
    rows = [row | {"update": row["update"] - 100} for row in long_run()[100:]]
    assert warnings(rows, first_kl=1.0) == {} and list(warnings(rows)) == [1]


def test_an_update_whose_steps_were_all_skipped_has_no_kl_to_judge():
    rows = long_run()[:5]
    del rows[2]["policy/kl"], rows[2]["policy/entropy"]
    assert warnings(rows) == {}


def test_a_run_without_a_kl_is_judged_by_its_other_signs():
    rows = [{name: x for name, x in row.items() if name != "policy/kl"} for row in recorded("learning rate 2e-2")]
    assert list(warnings(rows)) == [2] and "KL" not in warnings(rows)[2]


def test_a_branch_of_a_run_without_a_kl_is_not_taken_to_start_at_zero():
    assert warnings([row | {"update": row["update"] - 100} for row in long_run()[100:]], first_kl=None) == {}


def reading_run(scores):
    """Made up: a wordy model whose replies are all cut off at first becomes brief and sure of itself."""
    columns = {
        "train/score": scores,
        "train/response_cut": [0.97, 1.0, 0.7, 0.3, 0.1, 0.0, 0.0, 0.0],
        "train/response_tokens": [12, 12, 10, 7, 4.5, 4, 3.5, 3.5],
        "policy/entropy": [1.96, 1.9, 1.5, 0.9, 0.5, 0.25, 0.2, 0.15],
        "policy/kl": [0.0, 0.05, 0.3, 0.9, 1.6, 1.9, 2.2, 2.0],
    }
    return [{"update": n + 1} | {name: values[n] for name, values in columns.items()} for n in range(8)]


def test_brevity_and_low_entropy_are_a_collapse_only_if_the_score_does_not_gain():
    assert warnings(reading_run([0.0, 0.03, 0.06, 0.22, 0.12, 0.34, 0.19, 0.4])) == {}
    found = "; ".join(warnings(reading_run([0.2, 0.2, 0.2, 0.15, 0.2, 0.1, 0.1, 0.1])).values())
    assert "length went" in found and "entropy fell" in found and "KL" in found


@pytest.mark.parametrize(("score", "named"), [(0.5, []), (0.1, [60])])
def test_a_spike_in_a_long_run_is_a_collapse_only_if_the_score_falls_far(score, named):
    rows = recorded("80 updates")
    assert warnings(rows) == {}
    rows[59] |= {"policy/kl": 1.2, "train/valid_format": 0.55, "train/score": score}
    assert list(warnings(rows)) == named


@pytest.mark.parametrize("offset", [-10.0, 10.0])
def test_a_constant_added_to_the_reward_changes_no_warning(offset):
    for scores in ([0.0, 0.03, 0.06, 0.22, 0.12, 0.34, 0.19, 0.4], [0.0, 0.5, 0.6, 0.6, 0.6, 0.6, 0.05, 0.05]):
        assert warnings(reading_run([x + offset for x in scores])) == warnings(reading_run(scores))


@pytest.mark.parametrize(("score", "valid_format"), [(0.3, 1.0), (0.6, 0.1)])
def test_a_run_that_is_still_above_its_start_can_collapse(score, valid_format):
    healthy = {"train/score": 0.8, "train/valid_format": 1.0, "train/response_tokens": 100}
    fallen = {"train/score": score, "train/valid_format": valid_format, "train/response_tokens": 5}
    rows = [healthy | {"train/score": 0.1}] + [healthy] * 19 + [fallen] * 3
    found = warnings([row | {"update": n + 1} for n, row in enumerate(rows)])
    assert list(found) == [21] and "length went" in found[21]
