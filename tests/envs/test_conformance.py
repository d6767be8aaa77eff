import dataclasses
import itertools
import re
from pathlib import Path

import pytest
from tiny import launch

from pcsd_jax.envs.alfworld import AlfWorld
from pcsd_jax.envs.alfworld.generate import generate_games
from pcsd_jax.envs.conformance import check_environment
from pcsd_jax.envs.protocol import Observation, Task, load_environment
from pcsd_jax.envs.webshop import WebShop
from pcsd_jax.errors import UserError
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import read_metrics
from pcsd_jax.user_code import import_file

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLE = DOCS / "examples" / "guess" / "environment.py"
example = import_file(EXAMPLE)


def test_webshop_conforms(tmp_path):
    folder = import_file(Path(__file__).with_name("webshop_catalogue.py")).write_catalogue(tmp_path)
    assert check_environment(WebShop(str(folder)), games_per_split=10, steps=30) is None


def test_alfworld_conforms(tmp_path):
    generate_games(tmp_path, 0, {"train": 6, "valid_seen": 2, "valid_unseen": 2})
    assert check_environment(AlfWorld(str(tmp_path), engine="fast")) is None


def test_the_example_conforms():
    assert check_environment(load_environment(f"{EXAMPLE}:Guess", {})) is None


def test_the_examples_skill_wins_within_four_guesses():
    environment = example.Guess()
    for task in environment.tasks("valid"):
        game = environment.open(task)
        left = game.reset().admissible
        for _ in range(4):
            middle = len(left) // 2
            seen = game.step(left[middle])
            if seen.done:
                break
            left = left[middle + 1 :] if "higher" in seen.text else left[:middle]
        assert seen.won


def test_the_page_shows_the_example_as_it_is():
    page = (DOCS / "environments.md").read_text()
    assert EXAMPLE.read_text() in page and (EXAMPLE.parent / "skills/skill_mapping.json").read_text() in page


def test_the_pages_check_runs(monkeypatch):
    monkeypatch.chdir(DOCS.parent)
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "environments.md").read_text(), re.DOTALL)
    (check,) = [block for block in blocks if "check_environment(" in block]
    exec(check, {})


@pytest.mark.slow
def test_the_pages_command_trains(tmp_path):
    (config,) = re.findall(r"^python launch/train.py (\S+)$", (DOCS / "environments.md").read_text(), re.MULTILINE)
    smaller = ["train.updates=1", "rollout.tasks=1", "rollout.group_size=2", "env.max_turns=1", "eval.episodes=2"]
    flags = [config, f"--workdir={tmp_path}", *(f"--config.{field}" for field in smaller)]
    result = launch("train", *flags, cwd=DOCS.parent)
    assert result.returncode == 0, result.stderr
    row = read_metrics(Workdir(tmp_path))[-1]
    assert (row["update"], row["train/prompt_cut"]) == (1, 0)
    assert {"loss/total", "distill/gap_mean", "val/success/Guess"} <= set(row)


def breaks(rule, environment, detail=""):
    with pytest.raises(UserError, match=f'breaks the rule "{rule}".*{detail}'):
        check_environment(environment)


def guess_with(**members):
    environment = example.Guess()
    vars(environment).update(members)
    return environment


def playing(game_class):
    return guess_with(open=lambda task: game_class(*map(int, task.id.split("-"))))


def test_protocol():
    breaks("protocol", object(), "no `validation_splits`")
    breaks("protocol", guess_with(validation_splits="valid"), "tuple")
    breaks("protocol", guess_with(validation_splits=("test",)), "KeyError")
    breaks("protocol", guess_with(tasks=lambda split: []), "one Task or more")
    breaks("protocol", guess_with(tasks=lambda split: [Task(split, ["guess"])]), "strings")
    breaks("protocol", guess_with(type_labels=["guess"]), "dict")
    with pytest.raises(UserError, match="1 or more"):
        check_environment(example.Guess(), games_per_split=0)


def test_task_rules():
    counter = itertools.count()
    breaks("protocol", guess_with(tasks=lambda split: [Task(str(next(counter)), "guess")]), "changed")
    breaks("protocol", guess_with(tasks=lambda split: [Task(split, "guess")] * 2), "in 'train' and 'train'")
    breaks("protocol", guess_with(tasks=lambda split: [Task("1-2", "guess")]), "'1-2'")
    breaks("protocol", guess_with(type_labels={}), "'guess'")


def test_template_and_skills(tmp_path):
    (tmp_path / "prompt.txt").write_text("{task} {observation} {inventory}")
    breaks("template loads", guess_with(template=tmp_path / "prompt.txt"), "inventory")
    breaks("skills for every task", guess_with(skills_dir=tmp_path), "skill_mapping.json")
    odd_one_out = guess_with(
        tasks=lambda split: [*example.Guess().tasks(split), Task(split, "riddle")],
        type_labels={"guess": "Guess", "riddle": "Riddle"},
    )
    breaks("skills for every task", odd_one_out, "riddle")


@pytest.mark.parametrize(
    ("rule", "detail", "change"),
    [
        ("playable", "finite score", {"score": float("inf")}),
        ("playable", "finite reward", {"reward": float("nan")}),
        ("playable", "won but not done", {"won": True}),
        ("playable", "done at its reset", {"done": True}),
        ("playable", "are strings", {"text": None}),
        ("playable", "tuple of strings", {"admissible": "guess 1"}),
        ("playable", "does not accept", {"admissible": ("give up",)}),
        ("nonsense is harmless", "for an action", {"accepted": True}),
    ],
)
def test_observation_rules(rule, detail, change):
    class Game(example.GuessGame):
        def observe(self, *args, **kwargs):
            return dataclasses.replace(super().observe(*args, **kwargs), **change)

    breaks(rule, playing(Game), detail)


def test_listed_actions_are_stripped_as_the_trainer_strips_them():
    class Padded(example.GuessGame):
        def __init__(self, *args):
            super().__init__(*args)
            self.guesses = {f"{action} ": number for action, number in self.guesses.items()}

    breaks("playable", playing(Padded), "stripped")


def test_a_game_that_cannot_open():
    breaks("playable", guess_with(open=lambda task: 1 / 0), "ZeroDivisionError")


def test_replay():
    counter = itertools.count()

    class Unseeded(example.GuessGame):
        def reset(self):
            return self.observe(str(next(counter)))

    class Remembers(example.GuessGame):
        text = "Fresh."

        def reset(self):
            seen, self.text = self.observe(self.text), "Used."
            return seen

    breaks("replay", playing(Unseeded), "a new game")
    breaks("replay", playing(Remembers), "a game that was reset")


def test_games_that_share_state():
    guesses = []

    class Game(example.GuessGame):
        def reset(self):
            guesses.clear()
            return super().reset()

        def step(self, action):
            guesses.append(action)
            return dataclasses.replace(super().step(action), text=f"{len(guesses)} guesses")

    breaks("independent games", playing(Game))


def test_harmful_nonsense():
    class RaisesOnEmpty(example.GuessGame):
        def step(self, action):
            return super().step(action[0] + action[1:])

    class Forfeits(example.GuessGame):
        def step(self, action):
            seen = super().step(action)
            return dataclasses.replace(seen, done=seen.done or not seen.accepted)

    class MovesTheSecret(example.GuessGame):
        def step(self, action):
            if action not in self.guesses:
                self.secret = -1
            return super().step(action)

    breaks("nonsense is harmless", playing(RaisesOnEmpty), "IndexError")
    breaks("nonsense is harmless", playing(Forfeits), "for an action")
    breaks("nonsense is harmless", playing(MovesTheSecret), "after nonsense")


class FreeText(example.GuessGame):
    """It lists no actions, as a game of tool calls would not."""

    def observe(self, *args, **kwargs):
        return dataclasses.replace(super().observe(*args, **kwargs), admissible=())

    def step(self, action):
        return self.call(action) if action.startswith("Call") else self.observe("What?", accepted=False)

    def call(self, action):
        return self.observe(f"You said {action}.")


def test_a_game_that_lists_no_actions_needs_samples():
    breaks("playable", playing(FreeText), "sample_actions")
    check_environment(playing(FreeText), sample_actions=["Call A", "something that is refused"])
    with pytest.raises(UserError, match="no game accepts"):
        check_environment(playing(FreeText), sample_actions=["call a"])
    with pytest.raises(UserError, match="list of strings"):
        check_environment(playing(FreeText), sample_actions="Call A")


def test_one_raising_call_among_many_samples_is_found():
    class Raises(FreeText):
        def call(self, action):
            return self.observe(str(1 / int(action.split()[1])))

    environment = playing(Raises)
    environment.sample_actions = [f"Call {number}" for number in range(100)]
    breaks("playable", environment, "ZeroDivisionError")


def test_declared_exceptions_lift_their_own_rules_and_no_others():
    counter = itertools.count()

    class Unseeded(example.GuessGame):
        def reset(self):
            return self.observe(str(next(counter)))

    class Forfeits(example.GuessGame):
        def step(self, action):
            seen = super().step(action)
            return dataclasses.replace(seen, done=seen.done or not seen.accepted)

    class RaisesOnEmpty(example.GuessGame):
        def step(self, action):
            return super().step(action[0] + action[1:])

    def declaring(member, game_class):
        environment = playing(game_class)
        setattr(environment, member, False)
        return environment

    check_environment(declaring("replayable", Unseeded))
    check_environment(declaring("forgives_nonsense", Forfeits))
    breaks("replay", declaring("forgives_nonsense", Unseeded))
    for member in ("replayable", "forgives_nonsense"):
        breaks("nonsense is harmless", declaring(member, RaisesOnEmpty), "IndexError")


def test_an_own_parser_is_checked_and_keeps_the_case_of_listed_actions():
    class Shouts(example.GuessGame):
        def __init__(self, *args):
            super().__init__(*args)
            self.guesses = {action.upper(): number for action, number in self.guesses.items()}

    environment = playing(Shouts)
    breaks("playable", environment, "lower case")
    environment.parse = lambda reply: (reply, True)
    check_environment(environment)
    breaks("the parser takes any reply", guess_with(parse=lambda reply: (reply.split()[0], True)), "IndexError")
    breaks("the parser takes any reply", guess_with(parse=lambda reply: reply), "action, valid")


def test_group_scores_are_checked_whether_or_not_they_are_awaited():
    def score_all(task, replies):
        return [Observation("", "", (), won=None, score=None) for _ in replies]

    async def forget_one(task, replies):
        return score_all(task, replies[1:])

    check_environment(guess_with(score_group=score_all))
    breaks("groups are scored", guess_with(score_group=forget_one), "one Observation for each")
    breaks(
        "groups are scored", guess_with(score_group=lambda task, replies: [x.text[0] for x in replies]), "IndexError"
    )
