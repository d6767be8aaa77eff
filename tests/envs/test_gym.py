"""The adapter, on a small game of our own and on GEM's."""

import random
import re
from pathlib import Path

import numpy as np
import pytest

from pcsd_jax.envs.conformance import check_environment
from pcsd_jax.envs.gym import GymEnvironment
from pcsd_jax.envs.protocol import load_environment
from pcsd_jax.errors import UserError
from pcsd_jax.settings import load_config
from pcsd_jax.training.trainer import Trainer

TOP = {"max_return": 1}
DOCS = Path(__file__).parents[2] / "docs"


class Dice:
    """Like GEM's games, it seeds and draws from the global generators. An action is the reward that it asks for."""

    def __init__(self, name="dice", sides=1000):
        self.name, self.sides = name, sides

    def reset(self, seed=None):
        random.seed(seed)
        np.random.seed(seed)
        return f"Play {self.name} with {self.sides} sides.", {"suffix": "Roll."}

    def step(self, action):
        roll = f"{random.randrange(self.sides)} and {np.random.randint(self.sides)}"
        reward = next(iter(re.findall(r"-?[\d.]+|nan", action)), 0)
        info = {"is_success": False} if "cheat" in action else {}
        return roll, np.float32(reward), "Stop" in action, "Late" in action, {"suffix": "Again.", **info}


class OldGym(Dice):
    def step(self, action):
        return "text", 0.0, False, {}


class Pixels(Dice):
    def reset(self, seed=None):
        return np.zeros(3), {}


class Quiz:
    def __init__(self, questions=1000, **outcome):
        self.questions, self.outcome = questions, {"reward": 1.0, "terminated": True, "truncated": False} | outcome

    def reset(self, seed=None):
        return f"What is twice {seed % self.questions}?", {"suffix": self.outcome.get("suffix")}

    def step(self, action):
        return "", self.outcome["reward"], self.outcome["terminated"], self.outcome["truncated"], self.outcome


def dice(game_class="Dice", **options):
    return GymEnvironment(f"{__file__}:{game_class}", **{"train_seeds": 4, "valid_seeds": 2} | options)


def last_observation(environment, actions):
    game = environment.open(environment.tasks("train")[0])
    game.reset()
    return [game.step(action) for action in actions][-1]


def test_interleaved_games_draw_what_each_would_alone_and_leave_the_global_generators_be():
    environment = dice()
    games = [environment.open(task) for task in environment.tasks("train")]
    before = random.getstate(), np.random.get_state()[1].tolist()
    for game in games:
        game.reset()
    texts = [[game.step("roll").text for game in games] for _ in range(3)]
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    for seed in range(4):
        alone = Dice()
        alone.reset(seed)
        assert [turn[seed] for turn in texts] == [alone.step("roll")[0] + "\nAgain." for _ in range(3)]


def test_games_and_options_reach_the_factory_and_it_conforms():
    environment = dice(games=("toy:red", "toy:blue"), sides=6)
    assert environment.type_labels == {"toy:red": "red", "toy:blue": "blue"}
    seen = environment.open(environment.tasks("valid")[-1]).reset()
    assert (seen.goal, seen.text) == ("Play toy:blue with 6 sides.", "Roll.")
    assert environment.parse(" Hm.\n\\boxed{A} ") == (" Hm.\n\\boxed{A} ", True)
    check_environment(environment, sample_actions=["0.05", "Stop"])


@pytest.mark.parametrize(
    ("actions", "options", "score", "done", "won"),
    [
        (["0.25", "0.25"], TOP, 0.5, False, False),
        (["0.25", "0.25 Late"], TOP, 0.5, True, False),
        (["0.1"] * 9 + ["0.1 Stop"], TOP, 1.0, True, True),
        (["0.7", "0.2", "0.1 Stop"], TOP, 1.0, True, True),
        (["1"], TOP, 1.0, False, False),
        (["1 Stop cheat"], TOP, 1.0, True, False),
        (["5 Stop"], {"min_return": -10, "max_return": 10}, 0.75, True, False),
        (["8", "6 Stop"], {"max_return": 7}, 2.0, True, True),
        (["1 Stop"], {}, 1.0, True, None),
        (["10 Stop"], {}, 10.0, True, None),
        (["-3 Stop"], {}, -3.0, True, None),
        (["-25", "-25"], {}, -50.0, False, None),
        (["1 cheat", "2"], {}, 3.0, False, False),
    ],
)
def test_scores_are_not_clipped_and_a_win_is_only_what_the_user_defined(actions, options, score, done, won):
    seen = last_observation(dice(**options), actions)
    assert (seen.score, seen.done, seen.won) == (score, done, won)


def test_each_step_passes_its_reward_on_in_the_units_of_the_score():
    environment = dice(min_return=-10, max_return=10)
    game = environment.open(environment.tasks("train")[0])
    game.reset()
    assert [game.step(action).reward for action in ("5", "0", "-2 Stop")] == [0.25, 0.0, -0.1]


def test_mistakes_are_named():
    for options, cause in [
        ({"colour": "red"}, "cannot start 'game'.*colour"),
        ({"game_class": "Pixels"}, "reset.. returned .*string as the observation"),
        ({"max_return": 0}, "first lower"),
        ({"valid_seeds": 0}, "1 or more"),
    ]:
        with pytest.raises(UserError, match=cause):
            dice(**options)
    with pytest.raises(UserError, match="terminated, truncated"):
        last_observation(dice("OldGym"), ["roll"])


@pytest.mark.parametrize(
    ("outcome", "won"),
    [
        ({"success": None}, True),
        ({"success": None, "reward": 0}, False),
        ({"is_success": None, "success": False}, False),
        ({"is_success": np.float32(1), "reward": np.array(0.5), "terminated": np.True_}, True),
        ({"reward": True, "terminated": 0, "truncated": 1}, True),
    ],
    ids=str,
)
def test_none_means_not_given_and_flags_may_be_numbers(outcome, won):
    environment = dice("Quiz", **TOP, **outcome)
    game = environment.open(environment.tasks("train")[0])
    assert (game.reset().text, game.step("2").won) == ("", won)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("success", ["False", "", 0.3, [False], np.ones(2), float("nan")]),
        ("terminated", ["False", {"agent": False}]),
        ("truncated", ["False"]),
    ],
)
def test_a_value_of_the_wrong_type_is_named(name, values):
    for value in values:
        with pytest.raises(UserError, match=f"gave .*{name}.*{type(value).__name__}"):
            last_observation(dice("Quiz", **{name: value}), ["2"])


def openings(environment, split):
    return [environment.open(task).reset() for task in environment.tasks(split)]


def test_a_validation_question_is_never_trained_on_and_its_seeds_are_counted():
    environment = dice("Quiz", questions=23, train_seeds=46, valid_seeds=8)
    held_out, trained = {x.goal for x in openings(environment, "valid")}, openings(environment, "train")
    assert len(held_out) == 8 and held_out.isdisjoint(x.goal for x in trained)
    plain = [Quiz(23).reset(seed)[0] for seed in range(46)]
    assert [x.metrics["dealt_again"] for x in trained] == [question in held_out for question in plain]
    assert all(x.goal == question for x, question in zip(trained, plain, strict=True) if question not in held_out)
    check_environment(environment, sample_actions=["2"])


def test_a_game_whose_questions_are_all_held_out_is_refused():
    with pytest.raises(UserError, match=r"Lower env\.valid_seeds"):
        openings(dice("Quiz", questions=7, valid_seeds=8), "train")


def test_results_are_marked_where_validation_could_not_be_held_out():
    few, many = dice("Quiz", questions=3, valid_seeds=8), dice("Quiz", valid_seeds=8)
    assert few.tasks("valid") and few.tasks("train") and many.tasks("valid")
    assert (few.type_labels, many.type_labels) == ({"game": "game (starts as in training)"}, {"game": "game"})


@pytest.mark.parametrize(("ways", "is_named"), [(1, False), (3, True)])
def test_a_game_that_hides_its_puzzle_is_played_as_it_is(ways, is_named, warnings):
    trained = openings(dice("Quiz", questions=ways, valid_seeds=8), "train")
    assert [x.goal for x in trained] == [Quiz(ways).reset(seed)[0] for seed in range(4)]
    assert ("start in only 3 ways" in warnings.text) == is_named


class Lengths(Quiz):
    def step(self, action):
        return "Again.", sum(action.encode()) % 50 - 20, False, False, {}


@pytest.mark.slow
def test_a_run_learns_the_same_from_score_and_turn_rewards_as_from_the_turn_rewards_alone():
    def scored(win):
        config = load_config(str(DOCS / "examples/gem_games.py"), {"model.path": "quickstart", "method": "grpo"})
        config.env.update(make=f"{__file__}:Lengths", games=(), dialogue="rebuilt", max_turns=2, actors=1)
        with config.unlocked():
            del config.env.max_return
        config.rollout.update(tasks=2, group_size=4, max_prompt_tokens=512, max_response_tokens=4, temperature=2.0)
        config.reward.update(win=win, format_penalty=0.0)
        with Trainer(config) as trainer:
            return trainer.score(trainer.play())

    both, alone = scored(10.0), scored(0.0)
    assert all(x.won is None and x.reward == x.score == sum(turn.reward for turn in x.turns) for x in alone)
    advantages = [[turn.advantage for episode in run for turn in episode.turns] for run in (both, alone)]
    assert np.ptp(advantages[0]) > 1 and advantages[0] == pytest.approx(advantages[1], abs=1e-5)


def test_the_page_shows_the_example_as_it_is():
    assert (DOCS / "examples/gem_games.py").read_text() in (DOCS / "gymnasium.md").read_text()


@pytest.fixture
def gem():
    return pytest.importorskip("gem", reason="GEM is not installed; `make install-dev` adds it")


# 2048 and Minesweeper draw random numbers during play, and the others at their reset.
MOVES = {
    "game:Game2048-v0-easy": ["up", "left", "down", "right"] * 3,
    "game:GuessTheNumber-v0-random": ["10", "12", "15", "9", "20"],
    "game:Mastermind-v0-easy": ["1 2", "3 4", "5 6", "2 1"],
    "game:Minesweeper-v0-easy": ["reveal 2 2", "flag 0 0", "reveal 4 4", "reveal 0 4"],
    "game:Sudoku-v0-easy": ["1 1 1", "2 2 2", "3 3 3", "4 4 4"],
    "game:TowerofHanoi-v0-easy": ["A C", "A B", "C B", "A C", "B A", "B C", "A C"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MOVES)
def test_interleaved_gem_games_equal_gem_played_alone(gem, name):
    environment = GymEnvironment("gem:make", name, train_seeds=4, valid_seeds=2)
    actions = [f"I think so. \\boxed{{{move}}}" for move in MOVES[name]]
    recordings = []
    for seed in range(4):
        alone = gem.make(name)
        rules, steps = alone.reset(seed=seed)[0], []
        while len(steps) < len(actions) and not (steps and any(steps[-1][2:4])):
            steps.append(alone.step(actions[len(steps)]))
        recordings.append((rules, steps))
    assert max(len(steps) for _, steps in recordings) > 2

    games = [environment.open(task) for task in environment.tasks("train")]
    assert [game.reset().goal for game in games] == [rules for rules, _ in recordings]
    for turn, action in enumerate(actions):
        for game, (_, steps) in zip(games, recordings, strict=True):
            if turn < len(steps):
                text, _, terminated, truncated, info = steps[turn]
                seen = game.step(action)
                assert seen.done == (terminated or truncated)
                assert seen.text == (text if seen.done else f"{text}\n{info['suffix']}")
                assert seen.score == pytest.approx(sum(step[1] for step in steps[: turn + 1]))
                assert seen.reward == steps[turn][1]
    check_environment(environment, games_per_split=2, sample_actions=actions[:4])


@pytest.mark.slow
def test_the_example_config_has_games_that_can_be_won(gem):
    config = load_config(str(DOCS / "examples/gem_games.py"))
    environment = load_environment(config.env.name, {x: config.env[x] for x in ("make", "games", "max_return")})
    guessing, sudoku = environment.tasks("valid")[0], environment.tasks("valid")[-1]

    game = environment.open(guessing)
    seen = game.reset()
    low, high = map(int, re.search(r"between (\d+) and (\d+)", seen.goal).groups())
    while not seen.done:
        guess = (low + high) // 2
        seen = game.step(f"\\boxed{{{guess}}}")
        low, high = (guess + 1, high) if "higher" in seen.text else (low, guess - 1)
    assert (seen.won, seen.score) == (True, 1.0)

    solved = gem.make(sudoku.type)
    solved.reset(seed=int(sudoku.id.rpartition("/")[2]))
    game = environment.open(sudoku)
    game.reset()
    empty = np.argwhere(np.array(solved.board) == 0)
    seen = [game.step(f"\\boxed{{{row + 1} {column + 1} {solved.full_grid[row][column]}}}") for row, column in empty]
    assert 0 < seen[0].score < 1 and (seen[-1].won, seen[-1].score) == (True, 1.0)
