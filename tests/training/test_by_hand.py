"""What `play` shows a person of the model's and the teacher's prompts."""

import io
import json
import sys

import numpy as np
import pytest
from chat_models import write_chat_model
from tiny import ROOT

from pcsd_jax.commands import main
from pcsd_jax.runs import identity
from pcsd_jax.runs.checkpoints import Checkpoints
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.settings import load_config

METHOD = """
from pcsd_jax.objective.methods import Context, Method

def views(groups, update):
    *earlier, last = groups[0][0].turns
    return {x: {"hindsight": Context(update.state, "Inside.", last.observation)} for x in earlier}

method = Method(views=views, initial_state=lambda config: "At first.")
"""
CONFIG = ROOT / "docs/examples/tools/config.py"
CALL = '{"name": "look_up", "arguments": {"part": "Nut-X"}}'


@pytest.fixture
def play(monkeypatch, capsys):
    def play(typed, *flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        main(["play", *flags])
        return capsys.readouterr().out

    return play


def test_an_action_keeps_its_case_and_a_whole_reply_is_parsed(play):
    printed = play(f"{CALL}\n<tool_call>{CALL}</tool_call>\n/teacher\n", f"--config={CONFIG}", "--config.method=grpo")
    assert printed.count('{"Nut-X": ') == 2 and "grpo has no teacher" in printed


def test_a_tagged_action_is_played_though_the_parser_also_wants_reasoning(play, tmp_path):
    (tmp_path / "strict.py").write_text(
        "def parse(reply):\n    return reply.removeprefix('<action>').removesuffix('</action>'), '<think>' in reply"
    )
    parser = f"--config.dialogue.parser={tmp_path}/strict.py:parse"
    assert '{"Nut-X": ' in play(f"<action>{CALL}</action>\n", f"--config={CONFIG}", parser)


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_data_sets_reply_is_scored_by_its_reward(play, tmp_path, kind):
    (tmp_path / "rows.csv").write_text("question\nOne?\nTwo?\n")
    (tmp_path / "own.py").write_text(f"{kind} polite(completions, **_): return [float('please' in str(completions))]")
    fields = {"env.train_data": tmp_path / "rows.csv", "env.reward": f"{tmp_path}/own.py:polite"}
    fields |= {"env.prompt": "{question}", "model.path": write_chat_model(tmp_path / "model")}
    flags = ["--config=dataset", *(f"--config.{name}={value}" for name, value in fields.items())]
    assert "Won in 1 steps, with a score of 1.00" in play("please\n", *flags)
    assert "Lost in 1 steps, with a score of 0.00" in play("no\n", *flags)


def test_the_teacher_reads_what_the_runs_own_method_gives_it(play, tmp_path):
    (tmp_path / "own.py").write_text(METHOD)
    fields = {"method": f"{tmp_path}/own.py:method", "model.path": str(write_chat_model(tmp_path / "model"))}
    workdir = Workdir(tmp_path / "run")
    identity.record(workdir, load_config(str(CONFIG), fields | {"rollout.max_prompt_tokens": 2048}), {}, "")
    checkpoints = Checkpoints(workdir)
    checkpoints.save(3, {"weights": {"w": np.ones(1)}}, {"method_state": {"json": json.dumps("Evolved.")}})
    checkpoints.wait()

    before, _, after = play(f"/teacher\n{CALL}\n/teacher\n", f"--workdir={workdir.path}").partition("Turn 1, view")
    assert "no turn of this game so far" in before
    assert "'hindsight':\nEvolved.\n\n<|im_start|>system" in after and "user\nInside.\n\nReport the stock" in after
    assert '<|im_end|>\n\n\n{"Nut-X": ' in after
