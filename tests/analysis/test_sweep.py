import dataclasses

import pytest
from tiny import ROOT

from pcsd_jax.analysis import sweep_runner
from pcsd_jax.analysis.sweeps import Sweep, load_sweep, plan
from pcsd_jax.commands import launch
from pcsd_jax.envs.skills import SkillLibrary
from pcsd_jax.errors import UserError
from pcsd_jax.quickstart.environment import Quickstart
from pcsd_jax.runs.identity import record
from pcsd_jax.settings import flatten

CORRIDOR = str(ROOT / "tests/corridor/config.py")
TWO = {"a": {"method": "grpo"}, "b": {"method": "sdar"}}


def two_by_two(folder, **overrides):
    return plan(Sweep([CORRIDOR], TWO, seeds=2), str(folder), overrides)[0]


def test_runs_go_seed_by_seed_and_go_on_when_given_more_updates(tmp_path, trained):
    for updates in (2, 2, 3):
        sweep_runner.work_through(two_by_two(tmp_path, **{"train.updates": updates}))
    assert trained == ["a-seed0", "b-seed0", "a-seed1", "b-seed1"] * 2


def test_finished_runs_are_evaluated_again_when_the_sweep_asks_for_other_episodes(tmp_path, trained, monkeypatch):
    asked = []
    monkeypatch.setattr(
        sweep_runner, "evaluate", lambda _, splits, repeats, **__: asked.append((tuple(splits), repeats))
    )
    for fields in ({}, {}, {"repeats": 3}, {"repeats": 3}, {"repeats": 3, "splits": ["unseen"]}):
        sweep_runner.work_through(plan(Sweep([CORRIDOR], {"a": {}}, seeds=1, **fields), str(tmp_path), {})[0])
    assert asked == [((), 1), ((), 3), (("unseen",), 3)]


def test_claimed_runs_are_passed_over_and_hold_back_the_report(tmp_path, trained):
    runs = two_by_two(tmp_path)
    with sweep_runner._claimed(runs[0].workdir), runs[3].workdir.claim():  # another sweep, and the train command
        assert sweep_runner.work_through(runs) == []
        sweep_runner.conclude(runs)
    assert trained == ["b-seed0", "a-seed1"] and not (tmp_path / "config/report").exists()
    sweep_runner.work_through(runs)
    assert trained[2:] == ["a-seed0", "b-seed1"]


def test_a_sweep_that_is_split_by_seed_is_reported_by_its_last_part(tmp_path, tiny_model, trained, monkeypatch):
    reports, file = [], tmp_path / "two.py"
    monkeypatch.setattr(sweep_runner, "write_report", lambda *args: reports.append(args) or "")
    file.write_text(f"from pcsd_jax.analysis.sweeps import Sweep\nsweep = Sweep({[CORRIDOR]}, {TWO}, seeds=3)")
    flags = [f"--sweep={file}", f"--workdir={tmp_path}/runs", f"--config.model.path={tiny_model}"]
    launch("sweep", [*flags, "--only-seed=2", "--only-seed=1"])
    assert trained == ["a-seed1", "b-seed1", "a-seed2", "b-seed2"] and not reports
    launch("sweep", [*flags, "--only-seed=0"])
    assert trained[4:] == ["a-seed0", "b-seed0"] and len(reports) == 1


def test_one_failure_stops_no_other_run(tmp_path, trained, monkeypatch):
    def train(config, workdir):
        if (config.method, config.seed) == ("sdar", 0):
            raise UserError("diverged")

    monkeypatch.setattr(sweep_runner, "train", train)
    runs = two_by_two(tmp_path)
    assert sweep_runner.work_through(runs) == [f"{runs[1].workdir.path}: diverged"]
    assert list(map(sweep_runner.is_finished, runs)) == [True, False, True, True]


@pytest.mark.parametrize(
    ("last", "flags", "message"),
    [
        ({"method": "pscd"}, ["--dry-run"], "In the setting 'z': There is no method 'pscd'"),
        ({"pcsd.n_min": 9}, ["--dry-run"], "n_min <= n_max"),
        ({"pcsd.gama": 0.0}, [], "Did you mean pcsd.gamma?"),
        ({"env.skills_dir": "nowhere"}, [], "There is no skill_mapping.json"),
        ({"seed": 3}, [], "--seeds=N"),
        ({}, ["--config.method=opsd"], "sets method itself"),
        ({}, ["--only=c"], "no setting 'c'"),
        ({}, ["--seeds=2", "--only-seed=2"], "seeds 0 to 1, not 2"),
        ("grpo", [], "Make it fields by name"),
    ],
)
def test_a_bad_setting_stops_the_sweep_before_its_first_run(
    tmp_path, tiny_model, trained, capsys, last, flags, message
):
    file = tmp_path / "bad.py"
    file.write_text(f"from pcsd_jax.analysis.sweeps import Sweep\nsweep = Sweep({[CORRIDOR]}, {TWO | {'z': last}})")
    with pytest.raises(SystemExit, match="2"):
        launch("sweep", [f"--sweep={file}", f"--workdir={tmp_path}/runs", f"--config.model.path={tiny_model}", *flags])
    assert message in capsys.readouterr().err
    assert trained == [] and not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"analyze": "a"}, "saves no gaps"),
        ({"analyze": "c", "untrained": {"c": True}}, "saves no gaps"),
        ({"analyze": "b", "settings": {"b": {"log.groups": 0}}}, "saves no gaps"),
        ({"analyze": ["b"]}, "one name"),
        ({"against": "a"}, "list of names"),
        ({"comparisons": ("a", "b")}, "pairs of rows"),
        ({"comparisons": [("a", "c")]}, "no setting 'c'"),
        ({"splits": "valid"}, "list of names"),
        ({"repeats": 0}, "above 0"),
        ({"first_seed": -1}, "whole number from 0"),
        ({"untrained": ["vanilla"]}, "is shown skills"),
        ({"settings": {0.05: {}}}, "fields by name"),
    ],
)
def test_a_bad_sweep_is_refused_in_a_dry_run(tmp_path, fields, message):
    with pytest.raises(UserError, match=message):
        sweep_runner.check(plan(Sweep([CORRIDOR], **{"settings": TWO, **fields}), str(tmp_path), {})[0], in_full=False)


def test_the_report_follows_baselines_that_were_edited_after_the_runs(tmp_path, trained, monkeypatch):
    monkeypatch.setattr(sweep_runner, "write_report", lambda *args: "")
    for baseline in "ab":
        (runs,) = plan(Sweep([CORRIDOR], TWO, seeds=1, against=[baseline]), str(tmp_path), {})
        sweep_runner.work_through(runs)
        sweep_runner.conclude(runs)
    assert len(trained) == 2
    assert [run.workdir.read_json("sweep.json")["is_baseline"] for run in runs] == [False, True]


def test_a_pods_other_hosts_join_the_analyses_but_not_the_report(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(sweep_runner.pod, "is_leader", lambda: False)
    monkeypatch.setattr(sweep_runner.pod, "exchange", lambda mine: [True, mine])
    for name in ("write_report", "write_analyses"):
        monkeypatch.setattr(sweep_runner, name, lambda *args, name=name: calls.append(name))
    sweep_runner.conclude(plan(Sweep([CORRIDOR], TWO, analyze="b"), str(tmp_path), {})[0])
    assert calls == ["write_analyses"] and not any(tmp_path.iterdir())


def start(folder, sweep, row):
    """Records the first seed of one row, as if it had begun to train."""
    ((run, *_),) = plan(sweep, str(folder), {}, [row])
    record(run.workdir, run.config, {}, "")


def test_fields_for_an_environment_reach_all_of_its_rows_and_no_others(tmp_path):
    published = load_sweep("table1_published")
    sweep = dataclasses.replace(published, configs=["alfworld", "webshop_qwen3", "quickstart"])
    layouts = [{run.config.dialogue.layout for run in runs} for runs in plan(sweep, str(tmp_path), {})]
    assert layouts == [{"reference"}, {"reference"}, {"standard"}]


def test_a_bundled_sweep_goes_on_as_it_was_started_after_an_upgrade(tmp_path):
    today = dataclasses.replace(load_sweep("table1_published"), configs=["alfworld"])
    settings = {name: x | {"train.old_logp": "auto"} for name, x in today.settings.items()}
    start(tmp_path, dataclasses.replace(today, settings=settings, by_environment={}), "sdar")

    (runs,) = plan(today, str(tmp_path), {"train.updates": 200}, is_bundled=True)
    sweep_runner.check(runs, in_full=False)
    for config in (run.config for run in runs):
        assert (config.dialogue.layout, config.train.old_logp) == ("standard", "auto")
        assert config.train.updates == 200
    assert {(run.name, run.config.teacher) for run in runs} > {("pcsd", "frozen"), ("sdar", "live")}

    # What the user changes, by a flag or in a sweep file of their own, is not undone behind their back.
    for overrides, is_bundled in (({"dialogue.layout": "reference"}, True), ({}, False)):
        with pytest.raises(UserError, match=r"dialogue\.layout: 'standard' → 'reference'"):
            sweep_runner.check(plan(today, str(tmp_path), overrides, is_bundled=is_bundled)[0], in_full=False)


def test_code_that_is_edited_in_the_middle_of_a_sweep_trains_no_later_run(tmp_path, monkeypatch, trained):
    file = tmp_path / "mine.py"
    file.write_text("def advantage(group, config): ...")
    monkeypatch.setattr(sweep_runner, "_checked_inputs", lambda *args: {})
    monkeypatch.setattr(sweep_runner, "train", lambda *args: file.write_text("def advantage(group, config): 1"))
    sweep = Sweep([CORRIDOR], {"a": {"advantage": f"{file}:advantage"}}, seeds=2)
    (failure,) = sweep_runner.run_all(plan(sweep, str(tmp_path), {}))
    assert "a-seed1" in failure and "was edited while the sweep ran" in failure


def test_names_stay_inside_the_folder_and_apart(tmp_path):
    ((run,),) = plan(Sweep([CORRIDOR], {"../a/b": {}}, seeds=1), str(tmp_path), {})
    assert run.workdir.path.parent == tmp_path / "config"
    with pytest.raises(UserError, match="share the folder"):
        plan(Sweep([CORRIDOR], {"a b": {}, "A/b": {}}), str(tmp_path), {})


@pytest.mark.parametrize(
    ("name", "count", "varied"),
    [
        ("study", 45, {"method", "pcsd.n_min", "pcsd.n_max", "pcsd.n_trend", "pcsd.gamma", "pcsd.alpha"}),
        ("alfworld_small", 12, {"method"}),
        ("reward_and_teacher", 132, {"method", "env.max_turns", "env.skills_dir", "pcsd.coef"}),
        ("distil_search", 36, {"method", "pcsd.coef"}),
        ("distil_quickstart", 130, {"method", "pcsd.coef", "env.skills_dir"}),
        ("distil_reading", 48, {"method", "pcsd.coef"}),
        ("table1_controlled", 120, {"method"}),
        ("table1_published", 120, {"method", "teacher", "advantage", "train.old_logp"}),
        ("table2", 15, {"pcsd.n_min", "pcsd.n_max", "pcsd.n_trend", "pcsd.gamma", "pcsd.alpha"}),
        ("table3", 12, {"pcsd.coef"}),
        ("followups", 36, {"method", "teacher", "loss.clip_high"}),
    ],
)
def test_bundled_sweeps_vary_only_what_they_say(tmp_path, name, count, varied):
    by_config = plan(load_sweep(name), str(tmp_path), {})
    assert sum(map(len, by_config)) == count
    for runs in by_config:
        sweep_runner.check(runs, in_full=False)
        fields = [flatten(run.config) for run in runs]
        assert {key for x in fields for key in x if x[key] != fields[0][key]} == varied | {"seed"}


def test_the_studys_search_has_seeds_of_its_own(tmp_path):
    def seeds(name):
        return {run.config.seed for runs in plan(load_sweep(name), str(tmp_path), {}) for run in runs}

    assert seeds("distil_search") == {100, 101, 102}
    assert seeds("distil_quickstart") | seeds("distil_reading") == set(range(10))


def test_the_unreliable_teacher_has_the_quickstarts_skills_followed_by_another_tasks_goal():
    good = SkillLibrary.load(Quickstart.skills_dir)
    other = SkillLibrary.load(load_sweep("reward_and_teacher").settings["sparse pcsd unreliable"]["env.skills_dir"])
    assert other.general == good.general
    assert other.by_type == {kind: f"{skill}\nTask: put a hot egg in fridge." for kind, skill in good.by_type.items()}
