"""How a data set's rows become tasks, and which of them are held out."""

import json
import pickle
import unicodedata

import pytest

from pcsd_jax.envs.conformance import check_environment
from pcsd_jax.envs.dataset import Dataset
from pcsd_jax.envs.protocol import Reply
from pcsd_jax.errors import UserError

ROWS = [
    {"question": "Who?", "answer": "Zoë", "notes": {"hints": ["A name."]}},
    {"question": "What is {x}?", "answer": "007"},
]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}]
PAIRS = (("system", "Be brief."), ("user", "Who?"))
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"default": None}}}


def correct(completions, answer):
    return [reply[0]["content"] == right for reply, right in zip(completions, answer, strict=True)]


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text(unicodedata.normalize("NFD", "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)))
    return str(path)


def options_of(folder, rows=ROWS, **options):
    path = write(folder / "rows.jsonl", rows)
    return {
        "train_data": path,
        "reward": f"{__name__}:correct",
        "valid_data": path,
        "prompt": "Q: {question}",
    } | options


def dataset(folder, rows=ROWS, **options):
    return Dataset(**options_of(folder, rows, **options))


def asking(*questions):
    return [{"question": question, "answer": "x"} for question in questions]


def questions(environment, split):
    return [task.data["question"] for task in environment.tasks(split)]


def test_templates_are_filled_from_the_columns(tmp_path):
    environment = dataset(tmp_path, prompt="{question} Use \\boxed{{}}.", privileged="{notes[hints][0]} {answer}")
    first, second = environment.tasks("train")
    assert (first.prompt, first.privileged) == ((("user", "Who? Use \\boxed{}."),), "A name. Zoë")
    assert (second.text, second.privileged) == ("What is {x}? Use \\boxed{}.", "")
    check_environment(environment)


@pytest.mark.parametrize("gap", [{}, {"ANSWER": ""}, {"ANSWER": " "}, {"ANSWER": float("nan")}])
def test_typed_rows_are_tidied_and_a_blank_cell_is_none(tmp_path, caplog, gap):
    rows = [{"Question": " Where?", "ANSWER": "New\xa0York ", "code": "  a\n  b"}, {"Question": "Total"} | gap]
    first, second = dataset(tmp_path, rows).tasks("train")
    assert (first.text, first.data["code"], first.data["answer"]) == ("Q: Where?", "  a\n  b", "New York")
    assert second.data["answer"] is None
    (warning,) = caplog.messages
    assert "'answer'" in warning and "line 2" in warning


def test_a_blank_cell_is_still_empty_text_in_a_prompt(tmp_path):
    rows = [{"question": "Who?", "input": "", "answer": "x"}]
    assert dataset(tmp_path, rows, prompt="{question}[{input}]").tasks("train")[0].text == "Who?[]"


@pytest.mark.parametrize(
    ("row", "template"),
    [
        ({"prompt": CHAT}, "{prompt}"),
        ({"chat": json.dumps(CHAT)}, "{chat}"),
        ({"prompt": "Who?", "system": "Be brief."}, ""),
        ({"prompt": "Who?", "System": "Be brief."}, "{prompt}"),
        ({"prompt": [CHAT[0] | {"content": ""}, CHAT[1]], "system": "Be brief."}, ""),
        ({"prompt": CHAT, "system": "Be brief."}, ""),
        ({"prompt": [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, CHAT[1]]}, ""),
    ],
)
def test_messages_and_the_columns_system_and_tools_reach_the_prompt(tmp_path, row, template):
    rows = [row | {"answer": "x", "tools": tools} for tools in ([TOOL], json.dumps([TOOL]), "")]
    tasks = dataset(tmp_path, rows, prompt=template).tasks("train")
    assert [(task.prompt, task.tools) for task in tasks] == [(PAIRS, (TOOL,)), (PAIRS, (TOOL,)), (PAIRS, ())]


def test_a_column_named_system_that_the_template_shows_is_no_system_prompt(tmp_path):
    (task,) = dataset(tmp_path, [{"system": "Linux", "answer": "x"}], prompt="Describe {system}.").tasks("train")
    assert task.prompt == (("user", "Describe Linux."),)


def test_an_actor_scores_without_the_file(tmp_path):
    task, in_actor = dataset(tmp_path).tasks("train")[1], dataset(tmp_path)
    (tmp_path / "rows.jsonl").unlink()
    assert in_actor.score_group(pickle.loads(pickle.dumps(task)), [Reply("007", [], False)])[0].won


def test_validation_questions_are_left_out_of_training_and_counted(tmp_path, caplog):
    valid = write(tmp_path / "valid.jsonl", asking("who  IS it ?", "Where?"))
    environment = dataset(tmp_path, asking("Who is it?", "Why?", "WHO is it?"), valid_data=valid)
    assert questions(environment, "train") == ["Why?"] and "2 of 3" in caplog.text
    assert [task.type for task in environment.tasks("valid")] == ["row", "row"]


def test_a_validation_file_that_a_pattern_takes_in_is_left_out_too(tmp_path):
    valid = write(tmp_path / "valid.jsonl", asking("Where?"))
    environment = dataset(tmp_path, asking("Why?"), train_data=f"{tmp_path}/*.jsonl", valid_data=valid)
    assert questions(environment, "train") == ["Why?"]


def test_validating_on_the_training_file_is_allowed_and_its_results_say_so(tmp_path):
    (tmp_path / "sub").mkdir()
    environment = dataset(tmp_path, valid_data=f"{tmp_path}/sub/../rows.jsonl")
    assert len(environment.tasks("train")) == 2
    assert [environment.type_labels[task.type] for task in environment.tasks("valid")] == ["Training rows"] * 2


@pytest.mark.parametrize(
    ("files", "names"),
    [(("a.jsonl", "b.v2.json"), ("a", "b.v2")), (("x/test.json", "y/test.json"), ("x_test", "y_test"))],
)
def test_several_validation_files_are_splits_with_their_names(tmp_path, files, names):
    valid = ",".join(write(tmp_path / file, asking(text)) for file, text in zip(files, "AB", strict=True))
    environment = dataset(tmp_path, asking(*"ABC"), valid_data=valid)
    assert environment.validated_splits == environment.validation_splits == names
    assert [questions(environment, split) for split in (*names, "train")] == [["A"], ["B"], ["C"]]


def test_held_out_questions_are_never_trained_on_in_any_spelling(tmp_path):
    rows = asking(*(form.format(number) for number in range(50) for form in ("is it {}", "Is  it {}")))
    forwards = dataset(tmp_path, rows, valid_data="")
    train, valid = ({text.split()[-1] for text in questions(forwards, split)} for split in ("train", "valid"))
    assert (len(train), len(valid), len(train | valid), len(forwards.tasks("valid"))) == (45, 5, 50, 10)
    backwards = dataset(tmp_path, rows[::-1], valid_data="")
    assert questions(backwards, "valid") == questions(forwards, "valid")[::-1]


def test_prompts_that_end_alike_are_held_out_one_by_one(tmp_path):
    chats = [[("user", str(n)), ("assistant", "Hm."), ("user", "Go on." if n % 20 else "Why?")] for n in range(200)]
    rows = [{"prompt": [{"role": role, "content": text} for role, text in chat], "answer": "x"} for chat in chats]
    assert len(dataset(tmp_path, rows, prompt="", valid_data="").tasks("valid")) == 20


@pytest.mark.parametrize(("is_old", "place"), [(False, "rows.jsonl"), (True, "rows.jsonl"), (False, "moved.jsonl")])
def test_another_template_is_evaluated_on_the_runs_own_held_out_rows(tmp_path, is_old, place):
    trained = options_of(tmp_path, asking(*map(str, range(300))), prompt="{question}", valid_data="")
    run = Dataset(**trained)
    run.split_as_in(trained, is_old)
    held_out, data = questions(run, "valid"), (tmp_path / "rows.jsonl").rename(tmp_path / place)
    evaluated = Dataset(**trained | {"train_data": str(data), "prompt": "Say: {question}"})
    evaluated.split_as_in(trained, is_old)
    assert [task.text for task in evaluated.tasks("valid")] == [f"Say: {question}" for question in held_out]
    assert {task.type for task in evaluated.tasks("valid")} == {"row"}


@pytest.mark.parametrize("template", ["Q: {question}", "Say: {question}", "{answer}, {question}", "Solve {problem}"])
def test_a_later_evaluation_says_which_of_its_rows_were_trained_on(tmp_path, template):
    trained = options_of(tmp_path, asking("A", "B"), valid_data=write(tmp_path / "valid.jsonl", asking("B")))
    rows = [{"problem" if "problem" in template else "question": text, "answer": "x"} for text in "aBC"]
    changes = {"valid_data": write(tmp_path / "test.jsonl", rows), "prompt": template}
    evaluated = Dataset(**trained | changes)
    evaluated.split_as_in(trained, is_old=False)
    assert [evaluated.type_labels[task.type] for task in evaluated.tasks("valid")] == ["Training rows", "Rows", "Rows"]


def test_a_system_prompt_tells_questions_apart_only_if_the_rows_differ_by_it(tmp_path):
    hinted = [row | {"system": hint} for row in asking(*"ABC") for hint in ("Think.", "Guess.")]
    valid = write(tmp_path / "valid.jsonl", asking("A"))
    assert questions(dataset(tmp_path, hinted, valid_data=valid), "train") == [*"BBCC"]
    documents = [row | {"system": f"Document {n}"} for n, row in enumerate(asking(*["Sum it up."] * 30))]
    assert len(dataset(tmp_path, documents, valid_data="").tasks("valid")) == 3


def test_rows_need_neither_a_reward_nor_a_prompt(tmp_path):
    environment = dataset(tmp_path, [{"seed": n} for n in range(10)], reward=None, prompt=None, valid_data="")
    (task,) = environment.tasks("valid")
    assert (task.prompt, json.loads(task.text), len(environment.tasks("train"))) == ("", task.data, 9)


def test_an_old_run_keeps_the_rows_that_it_trained_on(tmp_path):
    trained = options_of(tmp_path, asking("A", "B"), valid_data=write(tmp_path / "valid.jsonl", asking("B", "C")))
    resumed = Dataset(**trained)
    resumed.split_as_in(trained, is_old=True)
    assert questions(resumed, "train") == ["A", "B"]
    assert [resumed.type_labels[task.type] for task in resumed.tasks("valid")] == ["Training rows", "Rows"]


def with_prompt(value, prompt="", **more):
    return {"prompt": prompt, "rows": [{"prompt": "Who?", "answer": ""}, {"prompt": value, **more}]}


MISTAKES = {
    "env.prompt needs the column 'query', .*'question', 'answer', 'notes'": {"prompt": "{query}"},
    "env.privileged needs the column 'solution'": {"privileged": "{solution}"},
    "env.privileged is the word 'Answer'": {"privileged": "Answer"},
    "env.prompt is the word 'question'": {"prompt": "question"},
    "env.prompt.*brace": {"prompt": "{question} \\boxed{}"},
    "Jinja": {"prompt": "{{ question }}"},
    "Without a template .* needs the column 'prompt'": {"prompt": ""},
    "correct needs the column 'answer'": {"rows": [{"question": "Who?"}]},
    "line 2: It lacks a value for env.prompt": {"prompt": "{question} {notes}"},
    "line 3: It lacks a value for env.prompt": {"rows": [*ROWS, {"question": " "}]},
    "line 1: It does not fit env.privileged": {"privileged": "{notes.hints}"},
    "line 1: .* one letter of the text": {"rows": [ROWS[0] | {"answer": "['Paris']"}], "privileged": "{answer[0]}"},
    "line 2: Its prompt is empty": with_prompt(None),
    "line 2: Its messages are not valid JSON": with_prompt(str(CHAT)),
    "line 2: It has a list of messages where env.prompt needs text": with_prompt(CHAT, "Q: {prompt}"),
    "line 2: .* does not end with a message from the user": with_prompt(CHAT[:1]),
    "line 2: .* Only text": with_prompt([{"role": "user", "content": [{"type": "image"}]}]),
    "line 2: .* Only those can be shown": with_prompt([CHAT[1] | {"images": ["a.png"]}]),
    "line 2: .* another system message": with_prompt(CHAT, system="Be long."),
    "line 2: Its images cannot reach": with_prompt(CHAT, images=[{"path": "a.png"}]),
    "line 2: Its chat_template_kwargs cannot": with_prompt(CHAT, chat_template_kwargs={"enable_thinking": True}),
    "one object of columns": {"rows": [{"question": {"0": "Who?", "1": "Why?"}, "answer": ["Me", "So"]}]},
    "none can be held out": {"rows": ROWS[:1], "valid_data": ""},
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_mistakes_are_named_before_any_play(tmp_path, cause):
    with pytest.raises(UserError, match=cause):
        dataset(tmp_path, **MISTAKES[cause]).tasks("train")


@pytest.mark.parametrize("text", ["question,\x1b[2Jnote\nWho?,x\n", "question,\x1b[2Jnote\nWho?\n"])
def test_escape_codes_in_a_columns_name_stay_text(tmp_path, text):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(UserError, match="2Jnote") as refusal:
        dataset(tmp_path, train_data=str(tmp_path / "rows.csv")).tasks("train")
    assert str(refusal.value).isprintable()
