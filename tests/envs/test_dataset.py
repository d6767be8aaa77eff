"""Tasks from a file of rows, and reward functions with TRL's signature."""

import asyncio
import json
import pickle
import unicodedata

import numpy as np
import pytest

from pcsd_jax.envs.conformance import check_environment
from pcsd_jax.envs.dataset import Dataset
from pcsd_jax.errors import UserError

ROWS = [
    {"question": "Who?", "answer": "Zoë", "notes": {"hints": ["A name."]}},
    {"question": "What is {x}?", "answer": "007"},
]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}]
CALLS = []


def spy(**arguments):
    CALLS.append(arguments)
    return [None]


def correct(completions, answer):
    return np.array([reply[0]["content"] == right for reply, right in zip(completions, answer, strict=True)])


async def judge(completion_ids, log_metric, **columns):
    await asyncio.sleep(0)
    log_metric("calls", 1)
    return [-0.25 * len(ids) for ids in completion_ids]


def echo(completions, **columns):
    return json.loads(completions[0][0]["content"])


def dataset(folder, rows=ROWS, reward="correct", holds_out=False, **options):
    path = folder / "rows.jsonl"
    path.write_text(unicodedata.normalize("NFD", "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)))
    paths = ",".join(f"{__name__}:{name}" for name in reward.split())
    options = {"prompt": "Q: {question}", "valid_data": "" if holds_out else str(path)} | options
    return Dataset(str(path), paths, **options)


def reply(environment, text, ids=(), row=0):
    game = environment.open(environment.tasks("train")[row])
    game.read_reply(text, list(ids))
    return game.step(text)


def test_templates_are_filled_from_the_columns(tmp_path):
    environment = dataset(tmp_path, prompt="{question} Use \\boxed{{}}.", privileged="{notes[hints][0]} {answer}")
    first, second = environment.tasks("train")
    assert (first.prompt, first.privileged) == ((("user", "Who? Use \\boxed{}."),), "A name. Zoë")
    assert (second.text, second.privileged) == ("What is {x}? Use \\boxed{}.", "")
    assert len({first, second, pickle.loads(pickle.dumps(first))}) == 2
    check_environment(environment)


@pytest.mark.parametrize(
    ("column", "template", "prompt", "completion"),
    [
        ("Who?", "", "Who?", "Me"),
        (CHAT, "", CHAT, [{"role": "assistant", "content": "Me"}]),
        ("Who?", "{prompt}", CHAT[1:], [{"role": "assistant", "content": "Me"}]),
    ],
)
def test_a_reward_gets_what_trl_would_give(tmp_path, column, template, prompt, completion):
    rows = [{"prompt": column, "level": 2}, {"prompt": column, "late": True}]
    seen = reply(dataset(tmp_path, rows, "spy", prompt=template), "Me", [5, 0])
    given = {name: value for name, value in CALLS.pop().items() if not name.startswith("log_")}
    expected = {"prompts": prompt, "completions": completion, "completion_ids": [5, 0], "level": 2, "late": None}
    assert given == {name: [value] for name, value in (expected | {"prompt": column}).items()}
    assert (seen.done, seen.won, seen.score, seen.metrics) == (True, False, 0, {})


def test_rewards_add_up_and_each_is_logged(tmp_path):
    environment = dataset(tmp_path, reward="correct judge spy")
    seen = reply(environment, "Zoë", [1, 2, 3, 4, 5, 6])
    assert (seen.score, seen.won) == (-0.5, False)
    assert seen.metrics == {"reward/correct": 1, "reward/judge": -1.5, "calls": 1}
    assert reply(environment, "007", row=1).won


@pytest.mark.parametrize("gap", [{}, {"ANSWER": ""}, {"ANSWER": float("nan")}])
def test_typed_rows_are_tidied_and_gaps_are_named(tmp_path, monkeypatch, gap):
    warnings = []
    monkeypatch.setattr("pcsd_jax.envs.dataset.table.log.warning", lambda text, *parts: warnings.append(text % parts))
    rows = [{"Question": " Where?", "ANSWER": "New\xa0York ", "code": "  a\n  b"}, {"Question": "Total"} | gap]
    environment = dataset(tmp_path, rows)
    first = environment.tasks("train")[0]
    assert (first.text, first.data["code"]) == ("Q: Where?", "  a\n  b") and reply(environment, "New York").won
    (warning,) = warnings
    assert "'answer'" in warning and "line 2" in warning


def test_validation_rows_that_are_trained_on_are_reported(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("pcsd_jax.envs.overlap.logger.warning", lambda *parts: warnings.append(parts))
    (tmp_path / "valid.csv").write_text("question,answer\nWhere?,Lorn\nWho?,Zoë", "utf-8")
    dataset(tmp_path, valid_data=str(tmp_path / "valid.csv")).check_splits(["train", "valid"])
    assert [parts[1:] for parts in warnings] == [(1, 2, 50, "Q: Who?")]


def test_an_actor_plays_without_the_file(tmp_path):
    task = dataset(tmp_path).tasks("train")[1]
    in_actor = dataset(tmp_path)
    (tmp_path / "rows.jsonl").unlink()
    assert in_actor.open(pickle.loads(pickle.dumps(task))).step("007").won


def test_held_out_prompts_are_never_trained_on(tmp_path):
    rows = [{"question": number % 50, "answer": "x"} for number in range(100)]
    forwards = dataset(tmp_path, rows, holds_out=True)
    train, valid = ({task.text for task in forwards.tasks(split)} for split in ("train", "valid"))
    assert (len(train), len(valid), len(train | valid), len(forwards.tasks("valid"))) == (45, 5, 50, 10)
    assert {task.text for task in dataset(tmp_path, rows[::-1], holds_out=True).tasks("valid")} == valid


@pytest.mark.parametrize("returned", ["1", "[]", "[1, 1]", '["1"]', "[NaN]", "[[1]]", "null"])
def test_a_bad_result_is_named_with_its_row(tmp_path, returned):
    with pytest.raises(UserError, match=r":echo returned .* row 2 of .*rows\.jsonl"):
        reply(dataset(tmp_path, reward="echo"), returned, row=1)


def test_a_failing_reward_is_named_with_its_row(tmp_path):
    with pytest.raises(RuntimeError, match=r":echo failed on row 2 of .*JSONDecodeError"):
        reply(dataset(tmp_path, reward="echo"), "{", row=1)


def with_prompt(value):
    return {"prompt": "", "rows": [{"prompt": "Who?", "answer": ""}, {"prompt": value}]}


MISTAKES = {
    "env.prompt needs the column 'query', .* only question, answer, notes": {"prompt": "{query}"},
    "env.privileged needs the column 'solution'": {"privileged": "{solution}"},
    "braces without a column": {"prompt": "{question} \\boxed{}"},
    "not Jinja": {"prompt": "{{ question }}"},
    "no valid template": {"prompt": "{question"},
    "Without a template .* needs the column 'prompt'": {"prompt": ""},
    "correct needs the column 'answer'": {"rows": [{"question": "Who?"}]},
    "Name one reward function": {"reward": ""},
    "ROWS is not a function": {"reward": "ROWS"},
    "line 2: it has no value for .notes": {"prompt": "{question} {notes}"},
    "line 3: it has no value for .question": {"rows": [*ROWS, {"question": " "}]},
    "line 1: it does not fit env.privileged": {"privileged": "{notes.hints}"},
    "line 2: .* None, which is neither": with_prompt(None),
    "line 2: .* written inside a string": with_prompt(str(CHAT)),
    "line 2: .* ends with a message of the system": with_prompt(CHAT[:1]),
    "line 2: .* Only text": with_prompt([{"role": "user", "content": [{"type": "image"}]}]),
    "none can be held out": {"rows": ROWS[:1], "holds_out": True},
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_mistakes_are_named_before_any_play(tmp_path, cause):
    with pytest.raises(UserError, match=cause):
        dataset(tmp_path, **MISTAKES[cause]).tasks("train")


@pytest.mark.slow
def test_trls_own_rewards_work_unchanged(tmp_path):
    from trl import rewards

    (tmp_path / "mine.py").write_text(
        "from trl.rewards import get_soft_overlong_punishment\nshort = get_soft_overlong_punishment(10, 4)"
    )
    (tmp_path / "rows.csv").write_text("question\nWho?\n")
    path, names = str(tmp_path / "rows.csv"), ("trl.rewards:think_format_reward", f"{tmp_path}/mine.py:short")
    environment = Dataset(path, names, path, "{question}")
    assert reply(environment, "<think>Hm.</think>Me", range(3)).won
    (penalty,) = rewards.get_soft_overlong_punishment(10, 4)([range(8)])
    assert reply(environment, "Me", range(8)).metrics == {"reward/think_format_reward": 0, "reward/short": penalty}
    assert penalty < 0
