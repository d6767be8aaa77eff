import dataclasses
import json
import random

import numpy as np
import pytest
import tiny

from pcsd_jax.configs.quickstart import get_config
from pcsd_jax.envs.conformance import check_environment
from pcsd_jax.envs.prompts import parse_response
from pcsd_jax.errors import UserError
from pcsd_jax.model.folder import find_folder, read_spec
from pcsd_jax.quickstart.build import build, next_moves
from pcsd_jax.quickstart.environment import Quickstart
from pcsd_jax.quickstart.imitation import build_from_flags
from pcsd_jax.rollout.dialogue import Dialogue
from pcsd_jax.rollout.task_source import validation_jobs
from pcsd_jax.training.agent import Agent
from pcsd_jax.training.environments import Environments


@pytest.fixture(scope="module", autouse=True)
def private_cache(tmp_path_factory):
    """The games are generated afresh, as on first use, and stay out of the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def environments():
    return Environments(get_config())


def test_training_improves_the_policy(tmp_path, monkeypatch):
    for name in ("JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS"):  # This run computes for longer than it compiles.
        monkeypatch.delenv(name, raising=False)
    flags = ["--config=configs/quickstart.py", "--config.train.updates=5", "--config.eval.episodes=64"]
    result = tiny.launch("train", *flags, f"--workdir={tmp_path}", cwd=tiny.ROOT)
    assert result.returncode == 0, result.stderr
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert rows[-1]["val/success"] > rows[0]["val/success"] + 0.15


class SkillsFirst(Dialogue):
    """Puts the skills where the teacher reads them: before the chat template."""

    def prompt(self, past, now, skills=""):
        ids, cut = super().prompt(past, now)
        return np.concatenate([self.chat.prefix(skills), ids]), cut


@pytest.mark.slow
def test_the_base_model_plays_poorly_alone_and_better_with_skills_in_either_place():
    with Agent(get_config(), shows_skills=True) as agent:
        jobs = validation_jobs(agent.tasks("valid_unseen"), seed=0, episodes=48)

        def success(shows_skills):
            return np.mean([episode.won for episode in agent.play_jobs(jobs, 0.4, shows_skills)])

        assert 0.1 < success(False) < 0.45
        assert success(True) > 0.6
        own = agent.player.dialogues[""]
        teachers = SkillsFirst(own.chat, own.prompt_format, own.history, own.max_tokens)
        agent.player = dataclasses.replace(agent.player, dialogues={"": teachers})
        assert success(True) > 0.6


def test_the_careful_script_wins_nearly_every_game_within_the_configs_limits(environments):
    """It has no memory, so its search can be unlucky."""
    dice, wins = random.Random(0), []
    config, chat, environment = environments.config, environments.chat, environments.parts[""].environment
    for task in environment.tasks("valid_unseen"):
        game = environment.open(task)
        seen = game.reset()
        for _ in range(config.env.max_turns):
            assert not environments.parts[""].dialogue.prompt([], seen)[1], "the prompt was cut"
            moves = next_moves(seen, carelessness=0)
            reasoning, command = dice.choices(list(moves), list(moves.values()))[0]
            ids = chat.prompt(f"<think> {reasoning}</think><action>{command}</action>")[1:-1]
            assert len(ids) < config.rollout.max_response_tokens
            assert parse_response(chat.text(ids)) == (command, True)
            if (seen := game.step(command)).done:
                break
        wins.append(seen.won)
    assert np.mean(wins) > 0.9


def test_the_environment_keeps_the_protocol(environments):
    check_environment(environments.parts[""].environment)


def test_a_folder_of_other_games_is_refused_and_kept(tmp_path):
    (theirs := tmp_path / "json_2.1.1" / "train").mkdir(parents=True)
    with pytest.raises(UserError, match="other than those asked for"):
        Quickstart(str(tmp_path)).tasks("train")
    assert list(theirs.parent.iterdir()) == [theirs]


def test_the_tokenizer_keeps_any_text(environments):
    text = "Skills of your own: don't put 3 Apples in the café!\n\tgo to shelf 12"
    assert environments.chat.text(environments.chat.prompt(text)) == text


def test_the_bundled_folder_is_small():
    assert sum(file.stat().st_size for file in find_folder("quickstart").iterdir()) < 3e6


def test_the_builder_overwrites_no_other_model(tmp_path, monkeypatch, capsys):
    (tmp_path / "model.safetensors").write_text("mine")
    monkeypatch.setattr("sys.argv", ["build", f"--output={tmp_path}"])
    with pytest.raises(SystemExit):
        build_from_flags("quickstart", build, steps=1)
    assert "is not empty" in capsys.readouterr().err and (tmp_path / "model.safetensors").read_text() == "mine"


@pytest.mark.slow
def test_the_builder_learns_and_writes_a_model_like_the_bundled_one(tmp_path):
    losses = build(tmp_path, steps=8)
    assert losses[-1] < losses[0] - 1
    assert read_spec(str(tmp_path)) == read_spec("quickstart")
    assert len({(x / "model.safetensors").read_bytes() for x in (find_folder("quickstart"), tmp_path)}) == 2
    bundled, built = (json.loads((x / "tokenizer.json").read_text()) for x in (find_folder("quickstart"), tmp_path))
    assert built["added_tokens"] == bundled["added_tokens"], "the words have changed: rebuild the bundled model"
