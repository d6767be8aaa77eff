"""Search-QA's files as people save them, and their download from a local server."""

import gzip
import hashlib
import json
import unicodedata

import pyarrow.parquet
import pytest
from hub_files import serving_hub

from pcsd_jax.envs.search_qa import SearchQA, data, prepare
from pcsd_jax.envs.search_qa.data import Question, read_questions
from pcsd_jax.envs.search_qa.index import PassageIndex
from pcsd_jax.errors import UserError

# The published files repeat ids between sources.
RECORDS = [
    {"id": "test_0", "question": "Who kept\u2028the light?", "golden_answers": ["Zoë", "Z"], "data_source": "nq"},
    {"id": "test_0", "question": "When?", "golden_answers": ["1984"], "data_source": "popqa"},
]
QUESTIONS = [Question("Who kept\u2028the light?", ("Zoë", "Z"), "nq"), Question("When?", ("1984",), "popqa")]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def saved(folder, content, name="train.jsonl"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def write_parquet(path, records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    return path


def as_published(record):
    return record | {
        "prompt": [{"role": "user", "content": "Answer this."}],
        "reward_model": {"style": "rule", "ground_truth": {"target": record["golden_answers"]}},
        "extra_info": {"split": "test", "index": 0},
        "metadata": {"level": "hard"},
    }


def as_verl_rewrites_it(record):
    return {
        "data_source": "searchR1_" + record["data_source"],
        "reward_model": as_published(record)["reward_model"],
        "extra_info": {"question": record["question"], "index": 0},
    }


SAME_QUESTIONS = {
    "byte order mark": LINES.encode("utf-8-sig"),
    "crlf": LINES.replace("\n", "\r\n"),
    "blank lines": "\n" + LINES.replace("\n", "\n \n").rstrip(),
    "decomposed accents": unicodedata.normalize("NFD", LINES),
    "no-break spaces": LINES.replace("Who kept", "Who\xa0kept"),
    "array": "\n" + json.dumps(RECORDS, indent=2),
    "number": LINES.replace('["1984"]', "[1984]"),
    "single answer": LINES.replace('["1984"]', '" 1984 "'),
    "single number": LINES.replace('["1984"]', "1984"),
    "other names": LINES.replace("golden_answers", "answer").replace("data_source", "source").replace("nq", "NQ"),
}


@pytest.mark.parametrize("form", SAME_QUESTIONS)
def test_the_same_questions_in_another_form(tmp_path, form):
    assert read_questions(saved(tmp_path, SAME_QUESTIONS[form])) == QUESTIONS


@pytest.mark.parametrize("layout", [as_published, as_verl_rewrites_it])
def test_parquet(tmp_path, layout):
    write_parquet(tmp_path / "test.parquet", [layout(record) for record in RECORDS])
    saved(tmp_path, '{"contents": "Light"}', "corpus.jsonl")
    assert read_questions(tmp_path / "test.parquet") == QUESTIONS
    assert [task.id for task in SearchQA(str(tmp_path)).tasks("test")] == ["test-1", "test-2"]


@pytest.mark.parametrize(("written", "answers"), [("3.10", ("3.10",)), ("1984.0", ("1984.0", "1984")), ("0", ("0",))])
def test_numbers_keep_their_meaning(tmp_path, written, answers):
    path = saved(tmp_path, f'{{"question": "How many?", "golden_answers": {written}}}')
    assert read_questions(path) == [Question("How many?", answers, "unlabelled")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.jsonl.gz", gzip.compress(b'{"question": "When?", "answer": "007"}')),
        ("train.csv", "question,answer\nWhen?,007"),
    ],
    ids=["gzip", "csv"],
)
def test_an_archive_or_a_table_is_read_unless_a_plain_copy_is_beside_it(tmp_path, name, content):
    saved(tmp_path, content, name)
    assert read_questions(data.questions_file(tmp_path, "train")) == [Question("When?", ("007",), "unlabelled")]
    saved(tmp_path, LINES)
    assert read_questions(data.questions_file(tmp_path, "train")) == QUESTIONS


def test_a_spreadsheets_headings_and_numbers_keep_their_meaning(tmp_path):
    path = saved(tmp_path, "QUESTION;Golden Answers;Data Source\nWhen?;1984.0;NQ", "train.csv")
    assert read_questions(path) == [Question("When?", ("1984.0", "1984"), "nq")]
    corpus = PassageIndex(saved(tmp_path, "Title\ttext\nVarn\tA light", "corpus.tsv"))
    assert corpus.search("light", 1) == ['"Varn"\nA light']


def with_shared_question(folder):
    saved(folder, LINES)
    saved(folder, LINES.replace("Who", "What").replace("When?", "when ?"), "test.jsonl")
    saved(folder, '{"contents": "Light"}', "corpus.jsonl")
    return SearchQA(str(folder))


def test_test_questions_are_left_out_of_training_and_counted(tmp_path, warnings):
    environment = with_shared_question(tmp_path)
    assert [task.id for task in environment.tasks("train")] == ["train-1"]
    assert len(environment.tasks("test")) == 2 and "1 of 2 training questions" in warnings.text


def test_a_run_of_an_earlier_release_keeps_its_training_questions(tmp_path):
    environment = with_shared_question(tmp_path)
    environment.split_as_in({}, is_old=True)
    assert [task.id for task in environment.tasks("train")] == ["train-1", "train-2"]


def test_a_blank_answer_is_reported_and_never_matches(tmp_path, warnings):
    saved(tmp_path, LINES.replace("1984", " "), "test.jsonl")
    saved(tmp_path, '{"contents": "Light"}', "corpus.jsonl")
    environment = SearchQA(str(tmp_path))
    assert not environment.open(environment.tasks("test")[1]).step("<answer></answer>").won
    assert "'When?'" in warnings.text


BAD_QUESTIONS = {
    "has no rows": "\n",
    "line 2, is not valid JSON": LINES[:-9],
    "line 1, is not valid JSON.*on each line": json.dumps(RECORDS[0], indent=1),
    "line 4, is not valid JSON": "\n[\n{},\n}",
    "line 3: it is not a JSON object": LINES + '"Why?"',
    "row 2: it has no text": json.dumps([RECORDS[0], {}]),
    'no text under "question" .its fields are id, Question': LINES.replace("question", "Question"),
    "line 2: it has no answers": LINES.replace('["1984"]', "[]"),
    "answer True is neither": LINES.replace('"1984"', "true"),
    "answer nan is neither": LINES.replace('"1984"', "NaN"),
    "answer None is neither": LINES.replace('"1984"', "null"),
    "list written inside a string": LINES.replace('["1984"]', "\"['1984', '84']\""),
    "Save it as UTF-8": LINES.encode("cp1252", "ignore"),
    "not UTF-8 text": gzip.compress(LINES.encode()),
}


@pytest.mark.parametrize("cause", BAD_QUESTIONS)
def test_bad_questions_are_refused_with_their_place(tmp_path, cause):
    with pytest.raises(UserError, match=cause):
        read_questions(saved(tmp_path, BAD_QUESTIONS[cause]))


def test_bad_parquet_is_refused(tmp_path):
    path = write_parquet(tmp_path / "train.parquet", [{"prompt": "When?"}])
    with pytest.raises(UserError, match="none of the columns"):
        read_questions(path)
    with pytest.raises(UserError, match="as Parquet"):
        read_questions(saved(tmp_path, path.read_bytes()[:-9], path.name))


def test_a_corpus_may_have_titles_apart(tmp_path):
    records = [{"title": "Lorn", "text": "A light."}, {"title": "", "text": "Two bright lights."}]
    for path in (saved(tmp_path, json.dumps(records), "a.json"), write_parquet(tmp_path / "b.parquet", records)):
        assert PassageIndex(path).search("light", 3) == ['"Lorn"\nA light.', "Two bright lights."]


def test_a_bad_corpus_leaves_no_index_that_could_be_used(tmp_path):
    corpus = saved(tmp_path, '{"contents": "Light"}\n{"body": "Dark"}', "corpus.jsonl")
    for _ in range(2):
        with pytest.raises(UserError, match='line 2: it has no text under "contents"'):
            PassageIndex(corpus)


def test_missing_and_doubled_files_are_named(tmp_path):
    with pytest.raises(UserError, match=r"no corpus\.jsonl.*env\.retriever_url"):
        SearchQA(str(tmp_path)).tasks("train")
    saved(tmp_path, '{"contents": "Light"}', "corpus.jsonl")
    with pytest.raises(UserError, match=f"no train.jsonl.*pcsd prepare search_qa --data_dir={tmp_path}"):
        SearchQA(str(tmp_path)).tasks("train")
    saved(tmp_path, LINES)
    write_parquet(tmp_path / "train.parquet", RECORDS)
    with pytest.raises(UserError, match=r"both train\.jsonl and train\.parquet"):
        SearchQA(str(tmp_path)).tasks("train")


@pytest.fixture
def published(tmp_path, monkeypatch):
    """The folder in which a local server has the published files."""
    folder = tmp_path / "hub/datasets" / data.DATASET / "resolve" / data.REVISION
    folder.mkdir(parents=True)
    for split in data.SPLITS:
        path = write_parquet(folder / f"{split}.parquet", [as_published(record) for record in RECORDS])
        monkeypatch.setitem(data.SHA256, split, hashlib.sha256(path.read_bytes()).hexdigest())
    with serving_hub(tmp_path / "hub", monkeypatch):
        yield folder


def test_prepare_fetches_only_what_is_missing(published, tmp_path):
    (tmp_path / "mine").mkdir()
    own = saved(tmp_path / "mine", LINES.replace("When?", "In which year?"))
    folder = prepare(tmp_path / "mine")
    assert read_questions(folder / "test.jsonl") == QUESTIONS
    assert "In which year?" in own.read_text()
    assert {path.name for path in folder.iterdir()} == {"train.jsonl", "test.jsonl"}


def test_the_default_folder_fills_itself(published, tmp_path):
    assert read_questions(data.questions_file("", "train")) == QUESTIONS
    assert (tmp_path / "cache/pcsd-jax/search_qa/test.jsonl").is_file()


def test_prepare_refuses_another_file(published, tmp_path):
    write_parquet(published / "test.parquet", RECORDS[:1])
    with pytest.raises(UserError, match="SHA-256"):
        prepare(tmp_path / "new")
    assert {path.name for path in (tmp_path / "new").iterdir()} == {"train.jsonl"}
