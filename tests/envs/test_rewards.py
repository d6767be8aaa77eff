"""Reward functions as they are written for TRL and for verl, and what counts as a win."""

import asyncio
import json
import math

import numpy as np
import pytest

from pcsd_jax.envs.dataset import Dataset
from pcsd_jax.envs.protocol import EpisodeFailed, Reply
from pcsd_jax.errors import UserError

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}]
VERL_ROW = {"data_source": "names", "reward_model": {"ground_truth": "Zoë"}, "extra_info": {"index": 3}}
CALLS = []


def spy(**arguments):
    CALLS.append(arguments)
    return [None] * len(arguments["completions"])


def first(completions):
    """Each reply is a JSON list, with its value for `first` and for `second`."""
    return [json.loads(reply[0]["content"])[0] for reply in completions]


async def second(completions, log_metric, **columns):
    log_metric("calls\x1b[2J", 1)
    return np.array([json.loads(reply[0]["content"])[1] for reply in completions], float)


def echo(completions, **columns):
    return eval(completions[0][0]["content"])


def says_answer(completions, answer):
    return [float(right in reply[0]["content"]) for reply, right in zip(completions, answer, strict=True)]


def by_length(completion_ids):
    return [-len(ids) / 8 for ids in completion_ids]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    CALLS.append((data_source, solution_str, ground_truth, extra_info))
    return {"score": float(solution_str == ground_truth), "acc": np.bool_(solution_str == ground_truth), "pred": "x"}


async def short_score(solution_str, ground_truth, level, method="strict"):
    return None if method != "strict" else level * (solution_str == ground_truth)


def signed(solution_str, ground_truth):
    return {"score": 1 if ground_truth in solution_str else -1, "acc": ground_truth in solution_str}


def annealed(completions, trainer_state):
    return [trainer_state.global_step] * len(completions)


@pytest.fixture
def score(tmp_path):
    def score_replies(rewards, *replies, row=(), is_cut=False, **options):
        path = tmp_path / "rows.jsonl"
        path.write_text(json.dumps({"prompt": CHAT} | dict(row)))
        paths = [name if ":" in name else f"{__name__}:{name}" for name in rewards.split()]
        environment = Dataset(str(path), paths, str(path), **options)
        texts = [reply if isinstance(reply, str) else json.dumps(reply) for reply in replies]
        seen = environment.score_group(environment.tasks("train")[0], [Reply(x, [7] * len(x), is_cut) for x in texts])
        return asyncio.run(seen) if asyncio.iscoroutine(seen) else seen

    return score_replies


@pytest.mark.parametrize(
    ("column", "template", "prompt"), [("Who?", "", "Who?"), (CHAT, "", CHAT), ("Who?", "{prompt}", CHAT[1:])]
)
def test_a_trl_function_gets_the_whole_group_in_one_call(score, column, template, prompt):
    CALLS.clear()
    score("spy", "Me", "You", row={"prompt": column, "level": 2, "answer": ""}, prompt=template)
    (call,) = CALLS
    assert {name: value for name, value in call.items() if not name.startswith("log_")} == {
        "prompts": [prompt] * 2,
        "completions": [x if prompt == "Who?" else [{"role": "assistant", "content": x}] for x in ("Me", "You")],
        "completion_ids": [[7, 7], [7, 7, 7]],
        "prompt": [column] * 2,
        "level": [2, 2],
        "answer": [None, None],
    }


def test_rewards_are_weighted_and_none_or_nan_adds_nothing(score):
    seen = score("first second", [1, 3], [None, 3], [1, math.nan], [None, math.nan], reward_weights=("2", 0.5))
    assert [x.score for x in seen] == [3.5, 1.5, 2, None]
    assert seen[0].metrics == {"reward/first": 1, "reward/second": 3, "calls [2J": 1}
    assert "reward/first" not in seen[1].metrics


@pytest.mark.parametrize(
    ("rewards", "options", "won"),
    [
        ("first", {}, [False, True, None, None]),
        ("first", {"reward_weights": (5,)}, [False, True, None, None]),
        ("first", {"won_at": 50}, [False, False, True, False]),
        ("first second", {}, [None] * 4),
        ("first second", {"won_by": "first"}, [False, True, None, None]),
        ("first second", {"won_by": "first", "won_at": 0.5}, [True, True, True, False]),
        ("first second", {"won_at": 2}, [False, True, True, False]),
    ],
)
def test_success_is_only_what_the_user_defined(score, rewards, options, won):
    assert [x.won for x in score(rewards, [0.5, 1], [1, 1], [95, 1], [-1, 1], **options)] == won


def test_a_reply_that_is_cut_inside_its_reasoning_earns_nothing_but_keeps_its_penalty(score):
    options = {"row": {"answer": "5"}, "is_cut": True, "won_by": "says_answer"}
    draft, answer = score("says_answer by_length", "<think>5", "<think></think>5", **options)
    assert (draft.won, draft.score, answer.won, answer.score) == (False, -1, True, 1 - 2)


def test_a_right_draft_earns_no_more_than_a_wrong_answer(score):
    draft, wrong = score("signed", "<think>Zoë", "<think></think>Me", row=VERL_ROW, is_cut=True)
    assert draft.score == wrong.score == -1 and "acc" not in draft.metrics


def test_the_numbers_of_several_verl_functions_are_logged_apart(score):
    (seen,) = score("signed compute_score", "It is Zoë", row=VERL_ROW)
    assert (seen.metrics["signed/acc"], seen.metrics["compute_score/acc"]) == (1, 0)


def test_a_verl_function_is_called_as_verl_calls_it(score):
    CALLS.clear()
    right, wrong = score("compute_score", "Zoë", "Me", row=VERL_ROW)
    assert CALLS == [("names", reply, "Zoë", {"index": 3}) for reply in ("Zoë", "Me")]  # noqa: SIM300
    assert (right.won, right.metrics, wrong.score) == (True, {"reward/compute_score": 1, "acc": 1}, 0)
    seen = score("short_score", "Zoë", "Me", row={"ground_truth": "Zoë", "level": 0.5, "method": "other"})
    assert [x.score for x in seen] == [0.5, 0]


@pytest.mark.parametrize(
    "returned", ["1", "[]", "[1, 1]", "['1']", "[math.inf]", "[[1]]", "None", "{0: 0.75}", "{1}", "[{'acc': 1}]"]
)
def test_a_bad_result_is_refused(score, returned):
    with pytest.raises(EpisodeFailed, match=r":echo returned .* train/1"):
        score("echo", returned)


@pytest.mark.parametrize(("reward", "reply"), [("echo", "getattr(math, '\\x1b[2J')"), ("second", "{")])
def test_a_failing_reward_is_named_with_its_row_and_may_be_tried_again(score, reward, reply):
    with pytest.raises(RuntimeError, match=f":{reward} failed on the task train/1 .*Error") as failure:
        score(reward, reply)
    assert str(failure.value).isprintable()


@pytest.mark.parametrize(
    ("rewards", "options", "cause"),
    [
        ("", {}, "Name one reward function"),
        ("CHAT", {}, "CHAT is not a function"),
        ("first second", {"reward_weights": (1,)}, "a number for each"),
        ("first", {"reward_weights": ("nan",)}, "a number for each"),
        ("first second", {"won_by": "third"}, "Choose from first, second"),
        ("compute_score", {"row": {"data_source": "names"}}, "needs a ground truth"),
        ("compute_score", {"row": {"ground_truth": "Zoë"}}, "needs the column 'data_source'"),
        ("annealed", {}, "trainer_state, which is not passed"),
    ],
)
def test_mistakes_are_named_before_any_play(score, rewards, options, cause):
    with pytest.raises(UserError, match=cause):
        score(rewards, **options)


@pytest.mark.slow
def test_trls_own_rewards_work_unchanged(score, tmp_path):
    from trl import rewards

    (tmp_path / "mine.py").write_text(
        "from trl.rewards import get_soft_overlong_punishment\nshort = get_soft_overlong_punishment(20, 4)"
    )
    replies = ["<think>Hm.</think>Me", "Me"]
    seen = score(f"trl.rewards:think_format_reward {tmp_path}/mine.py:short", *replies)
    penalties = rewards.get_soft_overlong_punishment(20, 4)([range(len(reply)) for reply in replies])
    assert [x.score for x in seen] == [1 + penalties[0], penalties[1]] and penalties[0] < 0
