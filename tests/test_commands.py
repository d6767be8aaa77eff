"""The command line: help, mistakes and play."""

import io
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from tiny import ROOT

from pcsd_jax.commands import COMMANDS, launch, main
from pcsd_jax.hardware.pod import StopRequest
from pcsd_jax.runs.run import Run
from pcsd_jax.settings import load_config, parse_overrides

CORRIDOR = f"--config={ROOT}/tests/corridor/config.py"


def test_help_shows_our_flags_without_importing_jax():
    script = """
import contextlib, sys
from pcsd_jax.commands import COMMANDS, main
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert not {"jax", "transformers", "matplotlib"} & set(sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert printed.count("usage: pcsd") == len(COMMANDS)
    assert all((ROOT / "launch" / f"{command}.py").is_file() for command in COMMANDS)


def test_flags_take_their_fields_types():
    flags = ["--config.pcsd.n_trend=4", "--config.pcsd.coef", "0", "--config.reward.gigpo_divides_by_std=False"]
    config = load_config("alfworld", parse_overrides([*flags, "--config.env.data_dir=a=b c"]))
    assert (config.pcsd.n_trend, repr(config.pcsd.coef), config.reward.gigpo_divides_by_std) == (4, "0.0", False)
    assert config.env.data_dir == "a=b c"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config=alfwrld", "Did you mean alfworld?"),
        ("--config=TMP/typo.py", "updates"),
        ("--config=TMP/empty.py", "get_config"),
        ("--config.rollout.task=2", "Did you mean rollout.tasks?"),
        ("--config.rollout.tasks=two", "a whole number"),
        ("--config.rollout.tasks=0", "above 0"),
        ("--config.rollout.tasks", "no value"),
        ("--config.rollout.max_prompt_tokens=2", "max_prompt_tokens"),
        ("--config.train.learning_rate=nan", "finite"),
        ("--config.pcsd.n_min=9", "n_min <= n_max"),
        ("--config.method=pscd", "Did you mean pcsd?"),
        ("--config.method=TMP/empty.py:mine", "defines no 'mine'"),
        ("--config.env.name=\x1b[2Jabsent.py:Game", " [2Jabsent.py"),
        ("--config.advantage=step", "episode, dr_grpo, turn, gigpo"),
        ("--config.parallel=ddp", "pmap or fsdp"),
        ("--config.log.loggers=tensorboard", "always written"),
        ("--config.log.loggers=TMP/empty.py:Mine", "defines no 'Mine'"),
        ("--seed=1", "--config.a.b=VALUE"),
        ("--config.model.path=TMP/absent", "no model folder"),
        ("--config.model.path=TMP", "config.json"),
        ("--config.env.name=absent:Game", "Cannot import"),
        ("--config.env.name=builtins:object", "has no `validation_splits`"),
        ("--config.env.skills_dir=~no-such-user/skills", "unknown home folder"),
        ("--config.env.skills_dir=TMP/absent", "absent"),
        ("--config.env.skills_dir=TMP/partial", "far.md"),
        ("--config.env.template=TMP/prompt.txt", "{histroy}"),
        ("--config=alfworld --config.env.data_dir=TMP", "alfworld --data_dir="),
        ("--config=alfworld --config.env.engine=quick", "official"),
        ("--workdir=TMP/empty.py", "--workdir"),
    ],
)
def test_a_mistake_gives_one_message_before_any_work(tiny_model, tmp_path, capsys, flags, message):
    (tmp_path / "empty.py").touch()
    (tmp_path / "prompt.txt").write_text("{task} {histroy} {observation}")
    (tmp_path / "typo.py").write_text(
        "from pcsd_jax.configs import base\ndef get_config(): base.get_config().train.update_s = 1"
    )
    (shutil.copytree(ROOT / "tests/corridor/skills", tmp_path / "partial") / "far.md").unlink()
    usual = [CORRIDOR, f"--config.model.path={tiny_model}", f"--workdir={tmp_path}/run"]
    with pytest.raises(SystemExit) as stop:
        main(["train", *usual, *(flag.replace("TMP", str(tmp_path)) for flag in flags.split())])
    errors = capsys.readouterr().err
    assert stop.value.code == 2 and errors.startswith("error: ") and errors.count("\n") == 1 and message in errors
    assert not (tmp_path / "run").exists()


def test_a_person_can_play_and_see_both_prompts(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("/student\nLeft\n/teacher\nright\n"))
    main(["play", CORRIDOR, f"--config.model.path={tiny_model}", "--task=1"])
    printed = capsys.readouterr().out
    student, teacher = (line for line in printed.splitlines() if "<|assistant|>" in line)
    assert "secret" not in student and "secret hint secret right right hint<|user|>" in teacher.replace(" <", "<")
    assert "Won in 2 steps" in printed


def test_a_loss_that_returns_one_number_is_a_mistake_with_status_2(tiny_model, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "from pcsd_jax.objective.methods import Method\nmethod = Method(loss=lambda tokens, config: tokens.logp.mean())"
    )
    flags = [CORRIDOR, f"--config.model.path={tiny_model}", f"--config.method={tmp_path}/mine.py:method"]
    with pytest.raises(SystemExit) as stop:
        launch("train", [*flags, f"--workdir={tmp_path}/run"])
    assert stop.value.code == 2 and "one number for each token" in capsys.readouterr().err
    assert "one number for each token" in (tmp_path / "run/log.txt").read_text()


def test_a_closed_pipe_ends_a_run_quietly_with_its_last_update_saved(tiny_model, tmp_path, monkeypatch, capsys):
    reader, writer = os.pipe()
    add_row = Run.add_row

    def leaving_in_update_one(self, metrics):
        if metrics["update"] == 1:
            os.close(reader)
        add_row(self, metrics)

    flags = [CORRIDOR, f"--config.model.path={tiny_model}", "--config.checkpoint.every=0", f"--workdir={tmp_path}"]
    with open(writer, "w") as pipe, monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(Run, "add_row", leaving_in_update_one)
        patch.setattr(sys, "stdout", pipe)
        launch("train", flags)
    assert stop.value.code == 128 + signal.SIGPIPE and "error" not in capsys.readouterr().err
    assert [folder.name for folder in (tmp_path / "checkpoints").iterdir()] == ["1"]


def test_a_character_that_the_terminal_lacks_ends_no_command(monkeypatch):
    screen = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", screen)
    monkeypatch.setitem(COMMANDS, "report", (lambda parser: None, lambda flags: print("café \ud800")))
    launch("report", [])
    assert screen.buffer.getvalue() == b"caf\\xe9 \\ud800\n"


def test_the_help_says_what_each_command_does_and_leads_to_the_fields(capsys):
    for arguments in (["--help"], ["train", "--help"], ["train", "--config=reading", "--fields"]):
        with pytest.raises(SystemExit):
            main(arguments)
    printed = capsys.readouterr().out
    assert all(re.search(rf"^  {name} +[A-Z]\w+s .{{5,106}}\.$", printed, re.MULTILINE) for name in COMMANDS)
    assert "--fields" in printed and "--config.rollout.group_size=4\n    Episodes played" in printed


@pytest.mark.parametrize(("before", "noted"), [(lambda *_: None, signal.SIGHUP), (signal.SIG_IGN, 0)])
def test_a_hang_up_asks_a_run_to_stop_except_under_nohup(before, noted):
    stop, original = StopRequest(), signal.signal(signal.SIGHUP, before)
    try:
        with stop.listening():
            signal.raise_signal(signal.SIGHUP)
        assert stop.requested == noted and signal.getsignal(signal.SIGHUP) == before
    finally:
        signal.signal(signal.SIGHUP, original)
