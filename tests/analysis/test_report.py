import csv
import json
import subprocess
import sys

import numpy as np
import pytest
import viewer_run
from scipy import stats

from pcsd_jax.analysis import figures
from pcsd_jax.analysis.report import Report, write_report
from pcsd_jax.analysis.results import compare
from pcsd_jax.analysis.tables import Estimate, Table, cell, csv_text, latex_text, mean_interval
from pcsd_jax.commands import main
from pcsd_jax.errors import UserError
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.scores import result_name, success_interval
from pcsd_jax.settings import load_config

HOSTILE = "=_a|b <i> $\\frac$ 50% & #1\n"


def write_run(
    folder, wins, fields=None, update=10, name=None, tasks="t", repeats=1, skills=False, score=None, fingerprints=None
):
    """A run that wins the first `wins` of 20 tasks, or has no evaluation if that is None."""
    run = Workdir(folder)
    fingerprints = {"tasks": tasks, "model": "m", "skills": "s"} | (fingerprints or {})
    stored = {"fingerprints": fingerprints, "commit": "c", "hardware": "h"}
    run.write_json("config.json", {"config": load_config("alfworld", fields).to_dict(), **stored})
    rows = [{"update": x, "val/success": x / 20, "val/score": x / 20} for x in range(0, update + 1, 5)]
    run.write("metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows).encode())
    if name:
        run.write_json("sweep.json", {"name": name})
    if wins is not None:
        episodes = [
            {"task": f"{x:02}", "type": "abcd"[x % 4], "won": x < wins, "score": score or float(x < wins)}
            for x in [*range(20)] * repeats
        ]
        result = {
            "split": "seen",
            "skills": skills,
            "repeats": repeats,
            "type_labels": {"b": "B"},
            "episodes": episodes,
        }
        run.write_json(f"evaluations/seen-update{update}-x{repeats}{'-skills' * skills}.json", result)


def report_of(folder, update=None, against=()):
    return Report(compare([str(folder)], update), update, against)


def number(report, setting, minus="", kind="Overall", measure="success"):
    rows = csv.DictReader(csv_text(list(report.csv_lines())).splitlines())
    (row,) = (x for x in rows if (x["setting"], x["minus"], x["type"], x["measure"]) == (setting, minus, kind, measure))
    return row


def ends(row):
    return pytest.approx((float(row["low"]), float(row["high"])))


def test_intervals_match_literal_numbers():
    assert mean_interval([1, 2, 3, 4, 5]) == pytest.approx((3, 1.03676, 4.96324), abs=1e-5)
    assert mean_interval([0.4]) == (0.4, None, None)
    wins = np.arange(128)[:, None] < 96
    assert success_interval(wins) == pytest.approx((0.6684, 0.8170), abs=1e-4)
    assert success_interval(np.repeat(wins, 4, axis=1)) == pytest.approx(success_interval(wins))


def test_means_and_differences_are_over_seeds_and_paired_by_seed(tmp_path):
    grpo, pcsd = {0: 4, 1: 10, 2: 15, 3: 1}, {2: 16, 0: 6, 1: 13}
    for method, by_seed in (("grpo", grpo), ("pcsd", pcsd)):
        for place, (seed, wins) in enumerate(by_seed.items()):
            write_run(tmp_path / f"{method}{place}", wins, {"method": method, "seed": seed, "eval.every": place})
    report = report_of(tmp_path)
    rates = np.array(list(grpo.values())) / 20
    assert tuple(stats.ttest_1samp(rates, 0).confidence_interval()) == ends(number(report, "grpo"))
    paired = stats.ttest_rel(np.array([6, 13, 16]) / 20, rates[:3]).confidence_interval()
    assert tuple(paired) == ends(number(report, "pcsd", "grpo"))
    assert report.tables()[-1].rows == [["pcsd", "10", "3", "+10.0 ± 12.4", "+0.0 ± 0.0"]]
    table = report.split_table("seen")
    assert table.header == [
        "Setting",
        "Update",
        "Seeds",
        "B (5)",
        "a (5)",
        "c (5)",
        "d (5)",
        "Mean of types",
        "Overall (20)",
    ]
    assert table.rows[0][3].startswith("40.0 ±") and "last checkpoint" in table.caption


def write_curve(folder, success_by_update):
    rows = [
        {"update": update, "val/success": success, "val/score": success}
        for update, success in success_by_update.items()
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_the_curve_area_tells_a_fast_learner_from_a_slow_one_with_the_same_last_score(tmp_path):
    for seed in (0, 1):
        for method, at_2 in (("grpo", 0.0), ("pcsd", 0.6 + 0.2 * seed)):
            write_run(tmp_path / f"{method}{seed}", 10, {"method": method, "seed": seed})
            write_curve(tmp_path / f"{method}{seed}", {0: 0.0, 2: at_2, 10: 1.0})
    report = report_of(tmp_path)
    # For pcsd's first seed: (2 × 0.3 + 8 × 0.8) / 10.
    assert number(report, "pcsd", measure="area")["by_seed"] == "0:0.7 1:0.8"
    assert number(report, "pcsd", "grpo", measure="area")["by_seed"] == "0:0.3 1:0.4"
    table = report.tables()[1]
    assert table.header[3:] == ["seen (20)", "validation curve area"] and table.rows[0][3:] == [
        "50.0 ± 0.0",
        "40.0 ± 0.0",
    ]
    assert report.notes == []

    write_curve(tmp_path / "grpo1", {0: 0.0, 10: 1.0})
    assert "validated at different updates" in report_of(tmp_path).notes[0]
    write_curve(tmp_path / "grpo1", {2: 0.0, 10: 1.0})  # A curve that has lost its start has no area.
    report = report_of(tmp_path)
    assert [row[-1] for row in report.tables()[1].rows] == ["", "75.0 ± 63.5"]
    assert report.tables()[-1].rows[0][-1] == ""


def test_a_sweeps_planned_comparisons_replace_the_differences_from_the_first_row(tmp_path):
    for name, wins, compared_with in (("a", 1, []), ("b", 4, []), ("c", 10, ["b", "not run"])):
        write_run(tmp_path / name, wins)
        Workdir(tmp_path / name).write_json("sweep.json", {"name": name, "compared_with": compared_with})
    report = report_of(tmp_path)
    assert [(row[0], row[3][:5]) for row in report.tables()[-1].rows] == [("c minus b", "+30.0")]
    assert report.differences == {} and number(report, "c", "b")["mean"] == "0.3"
    assert number(report_of(tmp_path, against=["b"]), "c", "b")["mean"] == "0.3"  # It is still one line.


def test_one_seed_gets_an_interval_over_tasks_and_says_so(tmp_path):
    write_run(tmp_path / "a", 5, {"method": "grpo"}, score=0.5)
    write_run(tmp_path / "b", 9)
    report = report_of(tmp_path)
    assert tuple(stats.binomtest(5, 20).proportion_ci(method="wilson")) == ends(number(report, "grpo"))
    paired = stats.ttest_rel(1.0 * (np.arange(20) < 9), 1.0 * (np.arange(20) < 5)).confidence_interval()
    assert tuple(paired) == ends(number(report, "pcsd", "grpo"))
    assert number(report, "grpo", measure="score")["mean"] == "0.5"
    assert "leaves out how training varies by seed" in report.split_table("seen").caption


def test_the_last_checkpoint_counts_and_checkpoints_are_never_averaged(tmp_path):
    write_run(tmp_path / "a", 19, update=5)
    write_run(tmp_path / "a", 2, update=10)
    write_run(tmp_path / "b", 7, {"seed": 1}, update=5)
    assert number(report_of(tmp_path), "pcsd update=10")["mean"] == "0.1"
    assert number(report_of(tmp_path), "pcsd update=5")["seeds"] == "1"
    assert float(number(report_of(tmp_path, update=5), "pcsd")["mean"]) == pytest.approx(0.65)


def test_rows_are_named_by_what_differs(tmp_path):
    write_run(tmp_path / "a", 1)
    write_run(tmp_path / "b", 1, {"pcsd.gamma": 0.0})
    write_run(tmp_path / "b", 2, {"pcsd.gamma": 0.0}, skills=True)
    write_run(tmp_path / "c", 1, {"method": "sdar"}, name="mine")
    write_run(tmp_path / "d", 1, {"method": "sdar", "teacher": "live", "seed": 1}, name="mine")
    assert [setting.name for setting in report_of(tmp_path).settings] == [
        "pcsd pcsd.gamma=0.3 teacher=frozen",
        "pcsd pcsd.gamma=0.0 teacher=frozen",
        "pcsd pcsd.gamma=0.0 teacher=frozen with skills",
        "mine teacher=frozen",
        "mine teacher=live",
    ]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"fields": {"seed": 1}, "tasks": "other"}, "different tasks"),
        ({"fields": {"seed": 1}, "repeats": 2}, "same --repeats"),
        ({}, "share settings and seed"),
    ],
)
def test_runs_that_cannot_be_compared_are_refused(tmp_path, second, message):
    write_run(tmp_path / "a", 1)
    write_run(tmp_path / "b", 1, **second)
    with pytest.raises(UserError, match=message):
        report_of(tmp_path)


def test_the_most_repeats_that_all_have_are_used(tmp_path):
    for name, seed, counts in (("a", 0, (1, 2, 4)), ("b", 1, (1, 2))):
        for repeats in counts:
            write_run(tmp_path / name, 5, {"seed": seed}, repeats=repeats)
    assert number(report_of(tmp_path), "pcsd")["episodes"] == "40"


def test_runs_without_an_evaluation_are_named_and_never_mixed_in(tmp_path):
    write_run(tmp_path / "a", None)
    report = report_of(tmp_path)
    row = number(report, "pcsd")
    assert (row["split"], row["episodes"], row["mean"], row["low"]) == ("validation in training", "128", "0.5", "")
    assert "No run is evaluated in full" in report.comparison.notes[0]
    write_run(tmp_path / "b", 4, {"seed": 1})
    report = report_of(tmp_path)
    assert number(report, "pcsd")["mean"] == "0.2" and "a (update 10)" in report.comparison.notes[0]
    with pytest.raises(UserError, match="no row 'pscd'"):
        report_of(tmp_path, against=["pscd"])


def test_a_row_that_cannot_be_paired_is_named(tmp_path):
    write_run(tmp_path / "a", 1, {"method": "grpo"})
    write_run(tmp_path / "b", 2, {"seed": 1})
    assert report_of(tmp_path).notes == ["These share no seed with grpo, so no difference is given: pcsd."]


def test_cells_show_no_rounding_residue():
    assert cell(Estimate(-1e-17, -0.1, 0.1), 100, "z.1f") == "0.0 ± 10.0"
    assert cell(Estimate(np.nan, np.nan, np.nan)) == "undefined"


def test_names_stay_text():
    table = Table("t", "c", ["name", "x"], [[HOSTILE, "1 ± 2"], ["[step_mean", ""]])
    assert r"| =\_a\|b \<i\> \$\\frac\$ 50% \& \#1 | 1 ± 2 |" in table.markdown()
    assert r"| \[step_mean " in table.markdown()
    latex = r"=\_a\textbar{}b \textless{}i\textgreater{} \$\textbackslash{}frac\$ 50\% \& \#1  & 1 ± 2 \\"
    assert latex + "\n{[}step\\_mean" in table.latex()
    assert latex_text("--update=5") == "-{}-update=5"
    assert csv_text([{"a": "=1+1", "b": 'a,"b', "c": -0.5}]) == 'a,b,c\n\'=1+1,"a,""b",-0.5\n'


def test_the_command_writes_every_file_without_jax(tmp_path):
    write_run(tmp_path / "a", 3, name=HOSTILE)  # as mathematics, its $\frac$ would stop matplotlib
    code = "import sys; from pcsd_jax.commands import main; main(); assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "report", tmp_path], check=True, capture_output=True)
    files = sorted(file.name for file in (tmp_path / "report").iterdir())
    pictures = [f"{name}.{kind}" for name in ("bars", "curves", "radar") for kind in ("pdf", "png")]
    assert files == [*pictures, "report.csv", "report.md", "report.tex"]
    assert (tmp_path / "report/bars.pdf").read_bytes().startswith(b"%PDF")


def test_standard_deviations_and_each_seeds_value(tmp_path):
    for seed, wins in enumerate((4, 10)):
        write_run(tmp_path / f"grpo{seed}", wins, {"method": "grpo", "seed": seed})
        write_run(tmp_path / f"pcsd{seed}", wins + 1 + 2 * seed, {"seed": seed})
    report = Report(compare([str(tmp_path)]), None, (), spread="sd", each_seed=True)
    table = report.split_table("seen")
    rows = [(row[0], row[-1]) for row in table.rows[:3]]
    assert rows == [("grpo", "35.0 ± 21.2"), ("grpo, seed 0", "20.0"), ("grpo, seed 1", "50.0")]
    assert "standard deviation" in table.caption and "t interval" not in table.caption
    assert [row[3] for row in report.tables()[-1].rows] == ["+10.0 ± 7.1", "+5.0", "+15.0"]
    row = number(report, "grpo")
    assert (float(row["sd"]), row["by_seed"]) == (pytest.approx(0.3 / np.sqrt(2)), "0:0.2 1:0.5")
    assert "--spread=sd" in report_of(tmp_path).split_table("seen").caption


@pytest.mark.parametrize(("spread", "lines"), [("interval", []), ("sd", [[0.1, 0.6]])])
def test_bars_show_each_seed_and_no_interval_of_two(spread, lines):
    split = figures.Panel("seen", "success", ["Overall"], {"grpo": [(Estimate(0.35, 0.1, 0.6), [0.2, 0.5])]})
    (panel,) = figures.bars([split], spread).axes
    assert list(panel.lines[0].get_ydata()) == [0.2, 0.5]
    assert [drawn.get_segments()[0][:, 1].tolist() for drawn in panel.collections] == lines


def test_seeds_with_different_best_checkpoints_share_a_row_only_on_request(tmp_path):
    for seed, best in enumerate((5, 10)):
        write_run(tmp_path / str(seed), 10, {"seed": seed}, update=best)
        write_run(tmp_path / str(seed), 2, {"seed": seed}, update=15)
        write_curve(tmp_path / str(seed), {update: float(update == best) for update in (0, 5, 10, 15)})
    last, best = (number(report_of(tmp_path, update), "pcsd") for update in (None, "best"))
    assert (last["update"], last["mean"], best["update"], best["mean"]) == ("15", "0.1", "best", "0.5")
    (tmp_path / "0/checkpoints/15").mkdir(parents=True)
    with pytest.raises(UserError, match="only the checkpoints"):
        report_of(tmp_path, "best")


def test_a_fingerprint_that_an_older_run_lacks_neither_splits_seeds_nor_joins_other_games(tmp_path):
    write_run(tmp_path / "old", 1)
    write_run(tmp_path / "new", 1, {"seed": 1}, fingerprints={"games": "aaa"})
    assert number(report_of(tmp_path), "pcsd")["seeds"] == "2"
    write_run(tmp_path / "other", 1, {"seed": 2}, fingerprints={"games": "bbb"})
    report = report_of(tmp_path)
    assert [setting.name for setting in report.settings] == [
        "pcsd games_hash=aaa",
        "pcsd games_hash=unknown",
        "pcsd games_hash=bbb",
    ]
    assert any("differ in their games" in note for note in report.notes)


def test_an_earlier_validation_never_stands_in_for_a_missing_row(tmp_path):
    write_run(tmp_path / "a", None, update=5)
    (tmp_path / "a/checkpoints/10").mkdir(parents=True)
    with pytest.raises(UserError, match=r"No run has a result at that checkpoint: a \(update 10\)"):
        report_of(tmp_path)


def write_evaluation(folder, model, wins, split="seen", repeats=1):
    """What evaluate writes for a model that belongs to no run."""
    episodes = [{"task": f"{x:02}", "type": "abcd"[x % 4], "won": x < wins, "score": x < wins} for x in range(20)]
    result = {"model": model, "temperature": 0.4, "max_turns": 50, "update": 0, "skills": False, "split": split}
    result |= {"repeats": repeats, "type_labels": {"b": "B"}, "episodes": episodes * repeats}
    Workdir(folder).write_json(f"evaluations/{split}-update0-x{repeats}.json", result)


def test_each_evaluation_outside_a_run_gets_a_row(tmp_path):
    folder = tmp_path / "evaluations"
    write_evaluation(folder / "a1", "small", 4)
    write_evaluation(folder / "a2", "small", 5, "unseen")
    write_evaluation(folder / "b1", "large", 10)
    write_evaluation(folder / "b2", "large", 12)
    write_evaluation(folder / "c1", "small", 6, repeats=2)
    report = report_of(folder)
    found = {split: [(row[0], row[-1][:4]) for row in report.split_table(split).rows] for split in report.splits}
    assert found == {
        "seen": [("small", "20.0"), ("large (b1)", "50.0"), ("large (b2)", "60.0")],
        "unseen": [("small", "25.0")],
        "seen (2)": [("small", "30.0")],
    }
    assert report.pictures()["bars"] and len(report.tables()) == 4

    write_run(tmp_path / "run", 15)
    beside_a_run = Report(compare([str(tmp_path / "run"), str(folder / "a1")]), None, ["small"])
    assert float(number(beside_a_run, "pcsd", "small")["mean"]) == pytest.approx(0.55)
    assert [setting.name for setting in report_of(tmp_path).settings] == ["pcsd"]


def test_latex_holds_only_letters_that_pdflatex_can_set():
    assert latex_text("λ=0.1, Δ×2, Zoe\u0308 中") == r"$\lambda$=0.1, $\Delta$×2, Zoë (U+4E2D)"


@pytest.mark.parametrize(
    ("x_axis", "expected"), [("updates", [1, 3]), ("tokens", [1920 + 50, 3 * 1970]), ("hours", [2, 5])]
)
def test_any_metric_is_drawn_against_what_was_spent(tmp_path, monkeypatch, x_axis, expected):
    """An update has 128 episodes. The second seed takes twice the turns and time, and the row of update 2 is lost."""
    for seed in (0, 1):
        write_run(tmp_path / str(seed), 5, {"seed": seed}, update=3)
        costs = {"train/turns": 2 * (seed + 1), "train/response_tokens": 5, "refill/extra_tokens": 50}
        rows = [{"update": 0, "time/total": 1800}]
        rows += [{"update": x, "time/total": 3600 * (seed + 1), "train/env/odd": x + seed, **costs} for x in (1, 3)]
        Workdir(tmp_path / str(seed)).write("metrics.jsonl", "".join(json.dumps(x) + "\n" for x in rows).encode())
    drawn = []
    monkeypatch.setattr(figures, "_finish", lambda figure, *_: drawn.extend(figure.axes))
    main(["report", str(tmp_path), "--metric=train/env/odd", f"--x-axis={x_axis}"])
    (panel,) = (x for x in drawn if x.get_title() == "train/env/odd")
    assert panel.lines[0].get_xdata() == pytest.approx(expected)
    assert panel.lines[0].get_ydata() == pytest.approx([1.5, 3.5])


def test_a_metric_that_no_run_logged_is_refused_before_anything_is_written(tmp_path):
    write_run(tmp_path / "run", 5)
    with pytest.raises(UserError, match="Did you mean val/score"):
        write_report([str(tmp_path)], Workdir(tmp_path / "out"), metrics=["val/scor"])
    assert not (tmp_path / "out").exists()


def write_scored(folder, rows, results, **fields):
    """A run with these rows of metrics. `results` has each split's (type, won, score) for one task after another."""
    write_run(folder, None, fields)
    run = Workdir(folder)
    run.write("metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows).encode())
    for split, outcomes in results.items():
        episodes = [
            {"task": str(n), "type": x, "won": won, "score": score} for n, (x, won, score) in enumerate(outcomes)
        ]
        result = {"split": split, "update": rows[-1]["update"], "skills": False, "repeats": 1, "type_labels": {}}
        run.write_json(f"evaluations/{result_name(result)}.json", result | {"episodes": episodes})


@pytest.fixture
def panels(monkeypatch):
    """The axes of the figures, in place of their files."""
    drawn = []
    monkeypatch.setattr(figures, "_finish", lambda figure, *_: drawn.extend(figure.axes))
    return drawn


def test_without_a_success_the_score_is_given_on_its_own_scale(tmp_path, panels):
    for method, shift in (("grpo", 0), ("pcsd", 10)):
        rows = [{"update": x, "val/score": score + shift} for x, score in ((0, 5), (2, 95), (4, 45))]
        scores = [("abc"[n % 3], None, x + shift) for n, x in enumerate((5, 55, 90, 95))]
        write_scored(tmp_path / method, rows, {"valid": [*scores, ("a", None, None)]}, method=method)
    text = write_report([str(tmp_path)], Workdir(tmp_path / "out"))
    assert "uccess" not in text and "out of 100" not in text
    by_type, overall, differences = report_of(tmp_path).tables()
    assert by_type.rows[0][:2] == ["grpo", "4"]  # the last checkpoint, though an earlier one was better
    assert [x.split()[0] for x in by_type.rows[0][3:]] == ["50.0", "55.0", "90.0", "65.0", "61.2"]
    assert [row[-1] for row in overall.rows] == ["60.0", "70.0"]  # (2 × 50 + 2 × 70) / 4
    assert differences.rows[0][3:] == ["+10.0 (+10.0 to +10.0)", "+10.0"]
    curve, bars, radar = panels
    assert (curve.get_title(), list(curve.lines[0].get_ydata())) == ("Validation score", [5, 95, 45])
    assert [bar.get_height() for bar in bars.patches[:4]] == [50, 55, 90, 61.25] and bars.get_ylim()[1] > 100
    assert radar.get_ylim()[1] >= 100


def test_an_unscored_episode_is_not_won(tmp_path):
    write_scored(tmp_path, [{"update": 1}], {"valid": [("a", True, 1), *[("a", None, None)] * 3]})
    assert [number(report_of(tmp_path), "pcsd", measure=x)["mean"] for x in ("success", "score")] == ["0.25", "1.0"]


@pytest.mark.parametrize(
    ("reward", "score", "measures"),
    [("a.py:correct,a.py:format", 1, {"score"}), ("a.py:essay", 5, {"score"}), ("a.py:correct", 1, {"success"})],
)
def test_wins_that_an_earlier_release_made_up_are_ignored(tmp_path, reward, score, measures):
    write_scored(tmp_path, [{"update": 1}], {"valid": [("a", True, score)]})
    stored = Workdir(tmp_path).read_json("config.json")
    stored["config"] = load_config("dataset", {"env.reward": reward}).to_dict()
    Workdir(tmp_path).write_json("config.json", stored)
    assert {line["measure"] for line in report_of(tmp_path).csv_lines()} == measures


def test_a_success_that_stopped_is_ignored_in_all_runs_of_the_report(tmp_path):
    wins = {"valid": [("a", True, 1.0), ("a", False, 0.5)]}
    start = {"update": 0, "val/success": 0.0, "val/score": 0.69}
    write_scored(
        tmp_path / "a", [start, {"update": 1, "train/score": 1.5}, start | {"update": 2, "val/score": 0.98}], wins
    )
    write_scored(tmp_path / "b", [start, start | {"update": 2}], wins, seed=1)
    report = report_of(tmp_path)
    assert {line["measure"] for line in report.csv_lines()} == {"score", "score area"}
    assert number(report, "pcsd", measure="score area")["by_seed"] == "0:0.835 1:0.69"
    assert report.tables()[0].rows[0][-1] == "0.750 ± 0.000"


@pytest.mark.parametrize("is_evaluated", [True, False])
def test_each_part_of_a_mixture_has_its_own_table_and_curve(tmp_path, panels, is_evaluated):
    def row(update):
        scores = {"train/score": 0, "val/score": 0, "train/essays/score": 0, "val/essays/score": 20 + 10 * update}
        house = {f"{stage}/house/{name}": update / 4 for stage in ("train", "val") for name in ("success", "score")}
        return {"update": update, "val/env/score": 1, **scores, **house}

    results = {"house/seen": [("a", True, 1), ("a", False, 0)], "essays/valid": [("b", None, 30), ("b", None, 50)]}
    write_scored(tmp_path / "run", [row(0), row(2)], results if is_evaluated else {})
    report = report_of(tmp_path)
    *by_split, overall = report.tables()
    found = {table.title.split(",")[0]: table.rows[0][-1].split()[0] for table in by_split}
    if is_evaluated:
        assert found == {"house/seen": "50.0", "essays/valid": "40.0"}
    else:
        assert found == {"house in training": "50.0", "essays in training": "40.0", "validation in training": "0.00"}
    areas = dict(zip(overall.header, overall.rows[0], strict=True))
    assert (areas["house curve area"], areas["essays score curve area"]) == ("25.0", "30.0")
    report.pictures()
    curves = {panel.get_title(): list(panel.lines[0].get_ydata()) for panel in panels if panel.get_xlabel() == "update"}
    assert (curves["Validation success: house"], curves["Validation score: essays"]) == ([0, 0.5], [20, 40])
    assert not any("env" in title for title in curves)


def test_each_validation_set_has_its_own_curve_area(tmp_path):
    def row(update):
        by_set = {"val": update * 0.15, "val/a": update * 0.1, "val/b": update * 0.2}
        return {"update": update} | {f"{x}/{name}": y for x, y in by_set.items() for name in ("success", "score")}

    write_scored(tmp_path / "run", [row(0), row(2)], {})
    areas = {x["split"]: x["mean"] for x in report_of(tmp_path).csv_lines() if x["measure"] == "area"}
    assert areas == pytest.approx({"validation in training": 0.15, "a in training": 0.1, "b in training": 0.2})


@pytest.mark.parametrize("stored_as", ["a%2Fb", "a/b"])  # by this release, and by earlier ones
def test_a_split_with_a_slash_is_found(tmp_path, stored_as):
    write_scored(tmp_path, [{"update": 1}], {"a/b": [("a", True, 1)]})
    (file,) = tmp_path.glob("evaluations/*")
    target = file.parent / f"{stored_as}-update1-x1.json"
    target.parent.mkdir(exist_ok=True)
    file.rename(target)
    assert report_of(tmp_path).splits == ["a/b"]


def test_runs_and_evaluations_are_found_in_a_folder_named_with_brackets(tmp_path):
    write_run(tmp_path / "[2027] agents/[a]", 5)
    assert number(report_of(tmp_path / "[2027] agents"), "pcsd")["mean"] == "0.25"


def test_escape_codes_in_names_reach_no_terminal_and_no_file(tmp_path, panels, capsys):
    code = "\x1b[2J\x9b\r"
    write_scored(tmp_path, [{"update": 1, code: 1}], {f"split{code}": [(f"type{code}", True, 1)]})
    Workdir(tmp_path).write_json("sweep.json", {"name": f"name{code}"})
    main(["report", str(tmp_path), f"--metric={code}"])
    files = [(tmp_path / f"report/report.{kind}").read_bytes().decode() for kind in ("md", "tex", "csv")]
    for text in (capsys.readouterr().out, *files):
        assert "2J" in text and text.replace("\n", "").isprintable()


def test_report_and_view_run_no_code_that_a_run_names(tmp_path, panels):
    ran, code = tmp_path / "ran", tmp_path / "mine.py"
    source = f"open({str(ran)!r}, 'w')"
    code.write_text(source)
    run = viewer_run.write_run(tmp_path / "run")
    write_run(run, 3, dict.fromkeys(("method", "advantage", "env.name", "dialogue.parser"), f"{code}:mine"))
    Workdir(run).write("code/method.py", source.encode())
    main(["report", run])
    main(["view", run])
    assert (tmp_path / "run/episodes.html").exists() and not ran.exists()
