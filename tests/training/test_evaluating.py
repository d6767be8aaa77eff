"""What `evaluate` prints and saves, and that other data never replaces a run's own result."""

import itertools
import json
import shlex

import numpy as np
import pytest
from tiny import ROOT, tiny_config

from pcsd_jax.commands import main
from pcsd_jax.runs import identity
from pcsd_jax.runs.episode_log import read_episode_file
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.scores import summarise_records
from pcsd_jax.training.evaluation import evaluate
from pcsd_jax.training.experiment import set_up

SOURCE = f"""
from dataclasses import replace
from pathlib import Path
from pcsd_jax.user_code import import_object

class FromFolder(import_object("{ROOT}/tests/corridor/environment.py:Corridor")):
    def __init__(self, data_dir):
        self.folder = Path(data_dir)

    def fingerprint(self, split):
        return (self.folder / split).read_text()

    def open(self, task):
        game = super().open(task)
        observe = game.observe
        game.observe = lambda accepted: replace(observe(accepted), metrics=dict(number=int(task.id[-1]) ** 2))
        return game
"""


def write_data(folder, **changed):
    folder.mkdir(exist_ok=True)
    for split in ("train", "valid", "unseen"):
        (folder / split).write_text(changed.get(split, "first release"))
    return str(folder)


@pytest.fixture
def run(tiny_model, tmp_path):
    """A run that has not trained, on games whose contents are in a folder."""
    (tmp_path / "environment.py").write_text(SOURCE)
    config = tiny_config(tiny_model, env__name=f"{tmp_path}/environment.py:FromFolder")
    with config.unlocked():
        config.env.data_dir = write_data(tmp_path / "data")
    workdir = Workdir(tmp_path / "run")
    identity.record(workdir, config, set_up(config).fingerprints(), "")
    return workdir


def test_episodes_are_saved_for_the_viewer_and_other_games_are_kept_apart(run, tmp_path, capsys):
    command = ["evaluate", f"--workdir={run.path}", "--update=0", "--split=unseen", "--repeats=2"]
    main(command)
    printed = capsys.readouterr().out
    file = run.path / "episodes/evaluation-unseen-update0-x2.jsonl.gz"
    records = read_episode_file(file)
    turns = [turn for record in records for turn in record["turns"]]
    assert len(records) == 6 and 0 < sum(turn["response_cut"] for turn in turns) < len(turns)
    for words, field in (("valid format", "valid_format"), ("reply cut off", "response_cut")):
        assert f"{words} {sum(turn[field] for turn in turns) / len(turns):.1%}" in printed
    assert "pass@2" in printed and "Mean number: 1.67" in printed  # of 0, 1 and 4
    main(["view", shlex.split(printed.splitlines()[-1])[-1]])
    page = (run.path / "episodes/evaluation-unseen-update0-x2.html").read_text()
    assert json.dumps(turns[0]["tokens"], separators=(",", ":")).replace("<", "\\u003c") in page

    # Training's fingerprints do not cover this split, and its task ids are the same.
    result = run.path / "evaluations/unseen-update0-x2.json"
    before = result.read_bytes()
    main([*command, f"--config.env.data_dir={write_data(tmp_path / 'other', unseen='second release')}"])
    assert "Not saved as the run's result" in capsys.readouterr().out and result.read_bytes() == before
    assert len(list(run.path.glob("other-evaluations/*/evaluations/unseen-update0-x2.json"))) == 1


def changes(run, **overrides):
    return evaluate(run.path, "unseen", update=0, overrides=overrides)[0]["changes"]


def test_moved_data_is_the_runs_own_and_edited_data_or_settings_are_not(run, tmp_path):
    assert changes(run, **{"env.data_dir": write_data(tmp_path / "moved")}) == []
    assert changes(run, **{"eval.temperature": 0.0}) == ["config.eval.temperature"]
    write_data(tmp_path / "data", valid="edited in place")
    assert changes(run) == ["the games"]


def test_another_folder_is_not_the_runs_own_without_a_fingerprint_of_the_games(run, tmp_path):
    stored = run.read_json("config.json")
    del stored["fingerprints"]["games"]
    run.write_json("config.json", stored)
    assert changes(run, **{"env.data_dir": write_data(tmp_path / "moved")}) == ["the data folder"]


def test_a_result_stays_when_the_rule_for_winning_is_edited(run, tmp_path):
    assert changes(run) == []
    before = (run.path / "evaluations/unseen-update0-x1.json").read_bytes()
    (tmp_path / "environment.py").write_text(SOURCE.replace("metrics=", "won=True, metrics="))
    (result,) = evaluate(run.path, "unseen", update=0)
    assert result["changes"] == ["the env.name code"] and result["summary"]["Overall"]["success"] == 1
    assert (run.path / "evaluations/unseen-update0-x1.json").read_bytes() == before


def test_a_result_that_differs_for_an_unknown_reason_is_set_aside(run):
    changes(run)
    changes(run)
    assert not (run.path / "set-aside").exists()
    earlier = run.read_json("evaluations/unseen-update0-x1.json")
    earlier["episodes"][0]["score"] = 7
    run.write_json("evaluations/unseen-update0-x1.json", earlier)
    assert changes(run) == []
    assert [json.loads(file.read_text()) for file in run.path.glob("set-aside/*/evaluations/*")] == [earlier]


def test_a_run_that_lost_its_success_in_training_has_none_in_its_evaluation(run):
    run.write("metrics.jsonl", json.dumps({"update": 1, "train/score": 3.0}).encode())
    assert "success" not in evaluate(run.path, "unseen", update=0)[0]["summary"]["Overall"]


def test_greedy_repeats_have_no_pass_at_k(run):
    (result,) = evaluate(run.path, "unseen", update=0, repeats=4, overrides={"eval.temperature": 0.0})
    assert "success" in result["summary"]["Overall"] and "pass@" not in json.dumps(result)


def test_too_many_repeats_are_refused(run, capsys):
    with pytest.raises(SystemExit):
        main(["evaluate", f"--workdir={run.path}", "--update=0", f"--repeats={10**9}"])
    assert "over the limit" in capsys.readouterr().err


def test_pass_at_k_is_the_mean_over_every_choice_of_k_tries():
    wins = np.random.default_rng(0).random((9, 6)) < np.linspace(0, 1, 9)[:, None]
    records = [{"task": x, "type": "a", "won": wins[x, n], "score": 0} for n in range(6) for x in range(9)]
    passes = {name: x for name, x in summarise_records(records, {})["Overall"].items() if "@" in name}
    choices = {k: itertools.combinations(range(6), k) for k in (2, 4, 6)}
    expected = {f"pass@{k}": np.mean([wins[:, list(x)].any(axis=1) for x in choices[k]]) for k in choices}
    assert passes == pytest.approx(expected)


def test_top_k_of_one_plays_greedily_and_is_kept_apart_from_the_runs_results(run, capsys):
    main(["evaluate", f"--workdir={run.path}", "--update=0", "--split=unseen", "--repeats=2", "--top-k=1"])
    assert ", top_k 1" in capsys.readouterr().out and not (run.path / "evaluations").exists()
    (file,) = run.path.glob("other-evaluations/*/episodes/*.gz")
    turns = [turn for record in read_episode_file(file) for turn in record["turns"]]
    assert {value for turn in turns for value in turn["sampler_logp"]} == {0}
