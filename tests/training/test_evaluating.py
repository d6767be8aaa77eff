"""What `evaluate` prints and saves, and that other data never replaces a run's own result."""

import itertools
import json
import shlex
from unittest.mock import Mock

import numpy as np
import pytest
from tiny import ROOT, tiny_config

from pcsd_jax.commands import main
from pcsd_jax.errors import UserError
from pcsd_jax.runs.episode_log import read_episode_file
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.scores import summarise_records
from pcsd_jax.training import agent as evaluation
from pcsd_jax.training.agent import changes_from_run, replaces_other_result, split_fingerprints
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
    workdir.record(config, set_up(config).fingerprints(), "")
    return workdir


@pytest.mark.parametrize(
    ("temperature", "options", "warns"),
    [(0.0, {"repeats": 2}, True), (0.0, {"top_p": 0.9}, True), (0.0, {}, False), (0.5, {"repeats": 2}, False)],
)
def test_options_that_need_sampling_are_questioned_when_replies_are_greedy(monkeypatch, temperature, options, warns):
    monkeypatch.setattr(evaluation.log, "warning", warning := Mock())
    with pytest.raises(UserError, match="no such model"):  # The warning comes before any work.
        evaluation.evaluate(tiny_config("/no such model", eval__temperature=temperature), **options)
    assert warning.called == warns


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


def test_moved_data_is_the_runs_own_and_edited_data_or_settings_are_not(run, tmp_path):
    def changes(data_dir, temperature=1.0):
        config = run.config()
        config.env.data_dir, config.eval.temperature = data_dir, temperature
        return changes_from_run(config, set_up(config, trains=False), run, shows_skills=False)

    assert changes(write_data(tmp_path / "moved")) == []
    assert changes(write_data(tmp_path / "moved"), temperature=0.0) == ["config.eval.temperature"]
    assert changes(write_data(tmp_path / "other", valid="second release")) == ["the games"]
    assert changes(write_data(tmp_path / "data", valid="edited in place")) == ["the games"]


def test_a_result_without_fingerprints_is_replaced_only_from_the_runs_own_folder(run, tmp_path):
    config = run.config()
    episodes = {"episodes": [{"task": "unseen/0"}]}
    result = episodes | {"fingerprints": split_fingerprints(set_up(config, trains=False), "unseen", False)}
    run.write_json("old.json", episodes)
    run.write_json("new.json", result)
    assert not replaces_other_result(config, run, "old.json", result)
    assert replaces_other_result(config, run, "old.json", result | {"episodes": [{"task": "unseen/1"}]})
    config.env.data_dir = write_data(tmp_path / "moved")
    assert replaces_other_result(config, run, "old.json", result)
    assert not replaces_other_result(config, run, "new.json", result)


def test_too_many_repeats_are_refused(run, capsys):
    with pytest.raises(SystemExit):
        main(["evaluate", f"--workdir={run.path}", f"--repeats={10**9}"])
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
