"""Everything that needs a sweep that really ran. It is all in one file, so that only one test process runs it."""

import csv
import dataclasses
import json
import shutil
import textwrap

import jax
import numpy as np
import pytest
from tiny import ROOT, plain_scores, reproducible
from viewer_run import data_of

from pcsd_jax.analysis import robustness, sweep_runner
from pcsd_jax.analysis.gaps import weigher
from pcsd_jax.analysis.robustness import Rescorer
from pcsd_jax.analysis.sweeps import Sweep, load_sweep, plan
from pcsd_jax.commands import launch
from pcsd_jax.errors import UserError
from pcsd_jax.objective.builtin import METHODS
from pcsd_jax.runs.episode_log import read_records
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import read_metrics
from pcsd_jax.settings import override
from pcsd_jax.training.environments import Environments

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "docs/examples"


@pytest.fixture(scope="module")
def swept(tiny_model, tmp_path_factory):
    """A real sweep's flags and its folder of runs. The setting `own` uses all four examples of docs/extending.md."""
    folder = tmp_path_factory.mktemp("sweep")
    source = f"""
        from pcsd_jax.analysis.sweeps import Sweep
        from pcsd_jax.user_code import import_object
        from pcsd_jax.objective.methods import Method

        own = Method(
            loss=import_object("{EXAMPLES}/own_loss.py:method").loss,
            weighting=import_object("{EXAMPLES}/own_weighting.py:method").weighting,
            context=import_object("{EXAMPLES}/own_context.py:method").context,
        )
        sweep = Sweep(
            configs=["{ROOT}/tests/corridor/config.py"],
            untrained={{"skill_prompt": True}},
            settings={{
                "pcsd": {{"method": "pcsd"}},
                "own": {{"method": __file__ + ":own", "advantage": "{EXAMPLES}/own_advantage.py:leave_one_out"}},
            }},
            seeds=1,
            against=["pcsd"],
            analyze="pcsd",
        )
    """
    (folder / "mine.py").write_text(textwrap.dedent(source))
    flags = [f"--sweep={folder}/mine.py", f"--workdir={folder}", f"--config.model.path={tiny_model}"]
    flags += ["--config.train.updates=1", "--config.log.groups=3"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sweep_runner, "_free_memory", lambda: None)  # It is slow, and later tests reuse what JAX cached.
        launch("sweep", flags)
    return flags, folder / "config"


@pytest.fixture(scope="module")
def rescoring(swept):
    """The teacher of the `pcsd` run, and that run's saved turns."""
    run = Workdir(swept[1] / "pcsd-seed0")
    return Rescorer(run.config(), [run], weigher(run.config())), robustness.read_turns(run, 1)


def edited_copy(run, folder, **fields):
    stored = json.loads((run / "config.json").read_text())
    stored["config"] |= fields
    (shutil.copytree(run, folder) / "config.json").write_text(json.dumps(stored))
    return Workdir(folder)


def test_every_run_is_evaluated_on_every_split_and_reported(swept):
    _, folder = swept
    files = {run.name: sorted(x.name for x in run.glob("evaluations/*")) for run in folder.glob("*-seed0")}
    assert files == {
        "pcsd-seed0": ["unseen-update1-x1.json", "valid-update1-x1.json"],
        "own-seed0": ["unseen-update1-x1.json", "valid-update1-x1.json"],
        "skill_prompt-seed0": ["unseen-update0-x1-skills.json", "valid-update0-x1-skills.json"],
    }
    assert not (folder / "skill_prompt-seed0/checkpoints").exists()
    report = (folder / "report/report.md").read_text()
    assert "Differences from pcsd" in report and "|skill_prompt|0|" in report.replace(" ", "")
    assert json.loads((folder / "report/robustness.json").read_text())["runs"] == [str(folder / "pcsd-seed0")]


def test_a_finished_sweep_trains_nothing_and_refuses_other_settings(swept, trained, monkeypatch, capsys):
    flags, _ = swept
    monkeypatch.setattr(sweep_runner, "conclude", lambda *args: None)
    launch("sweep", flags)
    launch("sweep", [*flags, "--dry-run", "--seeds=2", "--only=pcsd"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["finished", "new"]
    with pytest.raises(SystemExit):
        launch("sweep", [*flags, "--seeds=2", "--config.train.learning_rate=0.5"])
    assert "config.train.learning_rate: 0.001 → 0.5" in capsys.readouterr().err
    assert trained == []


def test_a_run_broken_before_its_evaluation_is_finished_from_its_checkpoint(swept, tmp_path):
    flags, folder = swept
    run = shutil.copytree(folder / "pcsd-seed0", tmp_path / "config/pcsd-seed0")
    shutil.rmtree(run / "evaluations")
    (run / "sweep.json").unlink()
    overrides = dict(flag.removeprefix("--config.").split("=") for flag in flags[2:])
    (runs,) = plan(load_sweep(flags[0].removeprefix("--sweep=")), str(tmp_path), overrides, ["pcsd"])
    assert sweep_runner.work_through(runs) == [] and sweep_runner.is_finished(runs[0])
    for name in ("metrics.jsonl", "evaluations/valid-update1-x1.json"):  # the metrics hold timings
        assert (run / name).read_text() == (folder / "pcsd-seed0" / name).read_text()


def test_training_used_the_weighting_and_the_advantage_on_the_same_episodes_as_pcsd(swept):
    own, pcsd = (read_records(Workdir(swept[1] / f"{name}-seed0"), 1) for name in ("own", "pcsd"))
    assert [[turn["tokens"] for turn in x["turns"]] for x in own] == [[y["tokens"] for y in x["turns"]] for x in pcsd]
    for record in own:
        others = [x["won"] for x in own if x["group"] == record["group"] and x is not record]
        for turn in record["turns"]:
            assert turn["weight"] == list(np.array(turn["gap"]) > np.mean(turn["gap"]))
            assert turn["advantage"] == pytest.approx(record["won"] - np.mean(others))


def test_the_page_of_a_real_run_shows_the_weights_that_trained(swept, tmp_path):
    launch("view", [str(swept[1] / "pcsd-seed0"), f"--out={tmp_path}/page.html"])
    turns = [turn for x in data_of((tmp_path / "page.html").read_text())["episodes"] for turn in x["turns"]]
    assert len(turns) >= 12
    for turn in turns:
        assert turn["pcsd"] == pytest.approx(turn["weight"], abs=1e-3) and len(turn["pcsd"]) == len(turn["tokens"])


def test_without_skills_the_teacher_is_the_model_that_sampled_the_first_update(rescoring):
    rescorer, saved = rescoring
    changes = rescorer.changes(saved)
    turns = list(saved)
    # Whole sequences, skills first, in place of the cached prefix.
    chat = rescorer.experiment.environments.chat
    skills = [chat.prefix(rescorer.experiment.environments.skills_for(x.task)) for x, _ in saved.values()]
    whole = [(np.r_[ids, x.prompt_ids], x.response_ids) for x, ids in zip(turns, skills, strict=True)]
    teacher = plain_scores(rescorer.experiment.plan.model(chat.size), jax.device_get(rescorer.weights), whole)[0]
    shifts = [turn.sampler_logp - row[: len(turn.gap)] for turn, row in zip(turns, np.array(teacher), strict=True)]
    moved = [
        np.mean(1 / (1 + np.exp(-5 * (turn.gap + shift))) - 1 / (1 + np.exp(-5 * turn.gap)))
        for turn, shift in zip(turns, shifts, strict=True)
    ]
    quality, weight = changes["skills removed"]["SDAR"]
    assert quality == pytest.approx([shift.mean() for shift in shifts], abs=1e-4)
    assert weight == pytest.approx(moved, abs=1e-4)
    other = changes["another type's skills"]["SDAR"][0]
    assert np.abs(other).min() > 0 and np.abs(other - quality).max() > 0.01


def test_a_method_with_views_is_rescored_from_its_saved_contexts(rescoring, monkeypatch):
    """This run's saved contexts are its skills, so removing them must come to the same as removing the skills."""
    rescorer, saved = rescoring
    expected = rescorer.changes(saved)["skills removed"]["PCSD"]
    monkeypatch.setattr(rescorer, "experiment", dataclasses.replace(rescorer.experiment, method=METHODS["ocsd"]))
    changes = rescorer.changes(saved)
    np.testing.assert_allclose(changes["context removed"]["PCSD"], expected, atol=1e-6)
    assert np.abs(changes["another task's context"]["PCSD"][0]).min() > 0


def test_the_runs_own_weighting_is_analysed_from_the_users_file_and_never_from_the_runs_copy(swept, tmp_path):
    run = edited_copy(swept[1] / "own-seed0", tmp_path / "run", teacher="live", method=f"{tmp_path}/gone.py:own")
    with pytest.raises(UserError, match=r"gone\.py"):
        robustness.write_analyses([run], run)
    (tmp_path / "edited.py").write_text((swept[1].parent / "mine.py").read_text() + "own = Method()")
    with pytest.raises(UserError, match="have changed since"):
        robustness.write_analyses([run], run, overrides={"method": f"{tmp_path}/edited.py:own"})

    text = robustness.write_analyses([run], run, overrides={"method": f"{swept[1].parent}/mine.py:own"})
    spikes = run.read_json("robustness.json")["spikes"]
    assert list(spikes)[:3] == ["mine.py:own", "PCSD", "SDAR"] and "only for comparison" not in text
    assert 0 < spikes["mine.py:own"]["10%"]["mean"] < 1
    assert spikes["mine.py:own"] not in (spikes["PCSD"], spikes["SDAR"])


def test_a_live_teacher_gets_only_the_spikes(swept, tmp_path, capsys):
    edited_copy(swept[1] / "pcsd-seed0", tmp_path / "live", teacher="live")
    launch("analyze", [str(tmp_path / "live")])
    assert "Teacher quality is not analysed" in capsys.readouterr().out
    numbers = json.loads((tmp_path / "live/report/robustness.json").read_text())
    assert numbers["spikes"] == json.loads((swept[1] / "report/robustness.json").read_text())["spikes"]
    assert "teacher_quality" not in numbers


def test_mixed_settings_and_changed_skills_are_refused(swept, tmp_path):
    run, own = Workdir(swept[1] / "pcsd-seed0"), Workdir(swept[1] / "own-seed0")
    with pytest.raises(UserError, match="Give seeds of one setting"):
        robustness.write_analyses([run, own], Workdir(tmp_path))
    skills = shutil.copytree(Environments(run.config()).parts[""].environment.skills_dir, tmp_path / "skills")
    (skills / "far.md").write_text("left")
    config = override(run.config(), {"env.skills_dir": str(skills)})
    with pytest.raises(UserError, match="skills have changed"):
        Rescorer(config, [run], None)


@pytest.mark.slow
def test_a_seed_that_reuses_the_programs_of_another_is_the_same_as_alone(tiny_model, tmp_path):
    sweep = Sweep([str(ROOT / "tests/corridor/config.py")], {"pcsd": {"model.lora_rank": 2}}, seeds=2, repeats=2)
    (shared,), (alone,) = (plan(sweep, str(tmp_path / name), {"model.path": str(tiny_model)}) for name in "ab")
    assert sweep_runner.work_through(shared) == sweep_runner.work_through(alone[1:]) == []

    def results(run):
        evaluation = run.workdir.read_json("evaluations/valid-update2-x2.json")
        return [reproducible(row) for row in read_metrics(run.workdir)], evaluation["episodes"]

    assert results(shared[1]) == results(alone[1]) != results(shared[0])


def test_a_mixture_with_a_part_that_has_only_a_score_is_swept_reported_and_analysed(tiny_model, tmp_path):
    source = f"""
        import pcsd_jax as pcsd

        class Essay:
            def __init__(self, task):
                self.score = 5.0 + 30 * int(task.id[-1])

            def reset(self):
                return pcsd.Observation("wait", "left", ())

            def step(self, action):
                return pcsd.Observation("wait", "left", (), done=True, won=None, score=self.score)

            def close(self):
                pass

        class Essays:
            validation_splits, type_labels, open = ("valid",), dict(essay="Essay"), Essay

            def tasks(self, split):
                return [pcsd.Task(split + str(number), "essay", privileged="right") for number in range(4)]

        def get_config():
            corridor, essays = (pcsd.load_config("{ROOT}/tests/corridor/config.py") for _ in range(2))
            essays.env.name = __file__ + ":Essays"
            return pcsd.mix(dict(corridor=corridor, essays=essays))
    """
    (tmp_path / "mixed.py").write_text(textwrap.dedent(source))
    sweep = Sweep([str(tmp_path / "mixed.py")], {"pcsd": {"train.updates": 1}}, seeds=1, analyze="pcsd")
    assert sweep_runner.run_all(plan(sweep, str(tmp_path), {"model.path": str(tiny_model)})) == []

    report = tmp_path / "mixed/report"
    lines = list(csv.DictReader((report / "report.csv").read_text().splitlines()))
    means = {(x["split"], x["measure"]): float(x["mean"]) for x in lines if x["type"] == "Overall"}
    assert means["essays/valid", "score"] == means["essays in training", "score area"] == 50
    assert {("corridor/valid", "success"), ("corridor/unseen", "success"), ("corridor in training", "area")} < {*means}
    assert ("essays/valid", "success") not in means and "5000" not in (report / "report.md").read_text()
    assert "skills removed" in json.loads((report / "robustness.json").read_text())["teacher_quality"]
