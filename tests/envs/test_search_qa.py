"""Search-QA's rules, its index and its server client. test_search_qa_files.py has the reading of its files."""

import concurrent.futures
import itertools
import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from pcsd_jax.envs.conformance import check_environment
from pcsd_jax.envs.protocol import Task
from pcsd_jax.envs.search_qa import SearchQA, exact_match, index
from pcsd_jax.envs.search_qa import server as client
from pcsd_jax.envs.skills import SkillLibrary
from pcsd_jax.errors import UserError
from pcsd_jax.rollout.dialogue import load_prompt_format
from pcsd_jax.settings import load_config, override, restore_config
from pcsd_jax.training.environments import Environments
from pcsd_jax.user_code import import_file

serving = import_file(Path(__file__).with_name("retrieval_server.py")).serving

PASSAGES = [
    '"Lorn lighthouse"\nThe Lorn lighthouse is 41 metres tall. Its keeper was Zoë Brook.',
    '"Lorn harbour"\nAda Brook built the harbour of Lorn.',
    '"Tides"\nThe moon causes tides.',
]
QUESTIONS = {
    "train": [{"question": "How tall is the Lorn lighthouse?", "golden_answers": ["41 metres"], "data_source": "nq"}],
    "test": [{"question": "Who built Lorn harbour?", "golden_answers": ["Ada Brook"], "data_source": "my_set"}],
}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_corpus(folder, passages):
    return write_lines(folder / "corpus.jsonl", [{"id": str(n), "contents": text} for n, text in enumerate(passages)])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(client, "_FIRST_PAUSE_SECONDS", 0.001)
    for split, records in QUESTIONS.items():
        write_lines(tmp_path / f"{split}.jsonl", records)
    write_corpus(tmp_path, PASSAGES)
    return tmp_path


@pytest.fixture
def server():
    with serving(lambda query, count: [f" {query} {number}\n" for number in range(count)]) as server:
        yield server


def start(environment):
    game = environment.open(environment.tasks("train")[0])
    game.reset()
    return game


def test_replies_and_answers_are_judged_as_the_reference_judges_them(expected_dir):
    expected = json.loads((expected_dir / "search_qa.json").read_text())
    replies, answers = expected["replies"], expected["exact_match"]
    assert [SearchQA.parse(case["reply"]) for case in replies] == [(case["action"], case["valid"]) for case in replies]
    assert [exact_match(case["prediction"], case["targets"]) for case in answers] == [c["reward"] for c in answers]


def test_a_single_target_is_not_read_letter_by_letter():
    assert (exact_match("The Lorn.", "lorn"), exact_match("l", "lorn")) == (1, 0)


def test_a_search_and_an_answer(folder):
    game = start(SearchQA(str(folder)))
    seen = game.step("<search>lighthouses of Lorn</search>")
    lines = f"Doc 1: {PASSAGES[0]}\nDoc 2: {PASSAGES[1]}\n"
    assert seen.text == "<information>" + json.dumps({"result": lines}).replace("\\u00eb", "ë") + "</information>"
    assert (seen.goal, seen.accepted, seen.done) == ("How tall is the Lorn lighthouse?", True, False)
    for answer, score in [("The 41 Metres.", 1), ("41", 0)]:
        game.reset()
        seen = game.step(f"<answer>{answer}</answer>")
        assert (seen.done, seen.won, seen.score) == (True, bool(score), score)


def test_the_game_has_no_limit_of_its_own_and_sends_no_empty_query(folder, server):
    game = start(SearchQA(str(folder), server.url))
    server.requests.clear()
    seen = [game.step(action) for action in ["", "<search></search>", *["<search>a</search>"] * 6]]
    assert (seen[0].text, seen[0].accepted) == ("", False)
    assert not any(observation.done for observation in seen) and "Doc 1: a 0" in seen[-1].text
    assert [request["query"] for request in server.requests] == ["a"] * 6


def test_the_prompt_shows_each_action_with_its_result(folder):
    environment = SearchQA(str(folder))
    game = start(environment)
    first, second = game.step("<search>tides</search>"), game.step("<search>harbour</search>")
    history = [("", "<search>tides</search>"), (first.text, "<search>harbour</search>")]
    message = load_prompt_format(load_config("search_qa"), environment).message(2, history, second)
    assert f"Step 1:<search>tides</search> {first.text}\n\nStep 2:<search>harbour</search> {second.text}" in message
    assert message.count(second.text) == 1


def test_a_run_that_was_stored_with_the_games_own_limit_has_one_limit(folder):
    config = load_config("search_qa", {"env.data_dir": str(folder)})
    stored = json.loads(json.dumps(config.to_dict()))
    stored["env"]["turn_limit"] = 4
    assert restore_config(stored).env.to_dict() == config.env.to_dict()
    game = start(Environments(override(restore_config(stored), {"env.max_turns": 8})).parts[""].environment)
    assert not any(game.step("<search>tides</search>").done for _ in range(7))
    stored["env"]["max_turns"] = 8
    assert restore_config(stored).env.max_turns == 4


def test_it_conforms_with_either_retriever(folder, server):
    for url in ("", server.url):
        environment = SearchQA(str(folder), url)
        check_environment(environment)
        assert environment.type_labels["my_set"] == "my_set"


def test_skills_follow_the_source():
    sources = ["nq", "triviaqa", "popqa", "hotpotqa", "2wikimultihopqa", "musique", "bamboogle", "my_set"]
    counts = SkillLibrary.load(SearchQA.skills_dir).tasks_per_skill(Task("id", source, "Who?") for source in sources)
    assert counts == {"direct_lookup": 2, "entity_attribute": 1, "multi_hop": 5}


def test_the_fingerprint_follows_questions_answers_and_passages(folder):
    def fingerprint():
        return SearchQA(str(folder)).fingerprint("train")

    seen = [fingerprint()]
    (folder / "corpus.jsonl").write_text((folder / "corpus.jsonl").read_text() + "\n", encoding="utf-8-sig")
    assert fingerprint() == seen[0]
    for change in ({"question": "How high?"}, {"golden_answers": ["40 metres"]}):
        write_lines(folder / "train.jsonl", [QUESTIONS["train"][0] | change])
        seen.append(fingerprint())
    write_corpus(folder, PASSAGES[:2])
    assert len({*seen, fingerprint()}) == 4


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("ZOE", [0]),
        ("Zoe\u0308", [0]),
        ('text:"harbours" AND -(', [1]),
        ("the of", []),
        ("🙂", []),
        ("tide " * 9000, [2]),
    ],
    ids=["case", "decomposed", "syntax", "stop words", "symbol", "long"],
)
def test_any_text_is_a_query(folder, query, best):
    assert index.PassageIndex(folder / "corpus.jsonl").search(query, 3) == [PASSAGES[row] for row in best]


def test_ties_keep_the_order_of_the_corpus(folder):
    passages = [f"gull {number}" for number in range(3000)]
    passages[2500] = "gull gull"
    assert index.PassageIndex(write_corpus(folder, passages)).search("gull", 3) == ["gull gull", "gull 0", "gull 1"]


def test_the_index_is_built_once_and_again_when_the_corpus_changes(folder, monkeypatch):
    builds, write_index = [], index._write_index
    monkeypatch.setattr(index, "_write_index", lambda *paths: builds.append(write_index(*paths)))
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        first, *_ = pool.map(index.PassageIndex, [folder / "corpus.jsonl"] * 3)
    assert len(builds) == 1
    second = index.PassageIndex(write_corpus(folder, ["Spring tides"]))
    assert (len(builds), second.search("tides", 3)) == (2, ["Spring tides"])
    assert list(first.folder.parent.iterdir()) == [second.folder]


def test_a_damaged_index_is_named(folder):
    built = index.PassageIndex(folder / "corpus.jsonl").folder
    (built / "meta.json").write_text("{")
    with pytest.raises(UserError, match=f"{built}.*Delete that folder"):
        SearchQA(str(folder)).tasks("train")


def test_an_actor_plays_without_jax_or_arrow(folder):
    program = (
        "import sys; from pcsd_jax.envs.search_qa import SearchQA; from pcsd_jax.envs.protocol import Task;"
        "print(SearchQA(sys.argv[1]).open(Task('train-1', 'nq', data=['41'])).step('<search>moon</search>').text);"
        "assert not {'jax', 'pyarrow'} & set(sys.modules)"
    )
    assert "causes tides" in subprocess.check_output([sys.executable, "-c", program, folder], text=True)


@pytest.mark.parametrize("gives_scores", [True, False])
@pytest.mark.parametrize("field", ["query", "queries"])
def test_both_dialects(folder, server, field, gives_scores):
    server.field, server.gives_scores = field, gives_scores
    (folder / "corpus.jsonl").unlink()
    seen = start(SearchQA(str(folder), server.url.removesuffix("retrieve"))).step("<search>Zoë</search>")
    lines = "Doc 1: Zoë 0\\nDoc 2: Zoë 1\\nDoc 3: Zoë 2\\n"
    assert seen.text == f'<information>{{"result": "{lines}"}}</information>'


def test_passing_failures_are_tried_again(folder, server):
    game = start(SearchQA(str(folder), server.url))
    server.failures = iter([500, 502, "hang up", "cut short", 503, 504, 429])
    assert "Doc 1: tides 0" in game.step("<search>tides</search>").text


def test_a_server_that_stays_down_is_an_error_and_never_an_observation(folder, server):
    game = start(SearchQA(str(folder), server.url, retriever_wait=0.5))
    server.failures = itertools.repeat(503)
    with pytest.raises(UserError, match=f"{server.url} gave no result for 0.5 s"):
        game.step("<search>tides</search>")


def test_a_query_that_the_server_refuses_fails_only_its_episode(folder, server):
    game = start(SearchQA(str(folder), server.url))
    server.failures = iter([422])
    with pytest.raises(RuntimeError, match="status 422"):  # A UserError would stop the run, and again on each resume.
        game.step("<search>tides</search>")


@pytest.mark.parametrize("listens", [False, True], ids=["refuses", "silent"])
def test_a_dead_address_is_reported_before_any_game(folder, listens):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listens:
            dead.listen()
        url = f"http://127.0.0.1:{dead.getsockname()[1]}/retrieve"
        with pytest.raises(UserError, match=f"{url} gave no result"):
            SearchQA(str(folder), url, retriever_wait=0.1).tasks("train")


def test_a_wrong_server_is_not_tried_again(folder, server):
    with pytest.raises(UserError, match=r"/search refused a search.*404"):
        SearchQA(str(folder), server.url.replace("retrieve", "search")).tasks("train")
    replies = [b"<html>", b'{"hits": []}', b'{"result": [[{"document": {"contents": null}}]]}']
    for server.fixed_reply in replies:
        with pytest.raises(UserError, match="not a list of passages"):
            SearchQA(str(folder), server.url).tasks("train")
    assert len(server.requests) == 4


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "file:///corpus", "http://", "http://127.0.0.1:port"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(UserError, match="not a web address"):
        SearchQA(retriever_url=url)


@pytest.mark.parametrize("name", ["Zoë Brännström", "Zoe\u0308 Bra\u0308nnstro\u0308m", "Достоевский", "𠮷田"])
def test_an_answer_that_is_copied_from_a_passage_wins(folder, server, name):
    write_lines(folder / "train.jsonl", [{"question": "Who lit Varn?", "golden_answers": [name]}])
    write_corpus(folder, [f"Varn was lit by {name}."])
    server.search = lambda query, count: [f"Varn was lit by {name}."]
    for url in ("", server.url):
        game = start(SearchQA(str(folder), url))
        copied = game.step("<search>Varn</search>").text.partition("lit by ")[2].partition(".")[0]
        assert game.step(f"<answer>{copied}</answer>").won


def test_skills_may_be_keyed_by_the_kind_of_question(folder):
    kinds = ["direct_retrieval", "multi_hop_reasoning", "entity_attribute_lookup", "compare"]
    for name in ["general_skills", *kinds]:
        (folder / f"{name}.md").write_text(name if name in kinds else "")
    files = {name: f"{name}.md" for name in ["general_skills", *kinds]}
    write_lines(folder / "skill_mapping.json", [{"skill_files": files, "task_to_skill": {x: x for x in kinds}}])
    library = SkillLibrary.load(folder)
    sources = ["nq", "triviaqa", "popqa", "hotpotqa", "musique", "my_set"]
    for question, last in [("Which is older, Lorn or Varn?", 3), ("Which harbour is Lorn known for?", 1)]:
        found = [library.for_task(Task("id", source, question)) for source in sources]
        assert found == [kinds[number] for number in (0, 0, 2, 1, last, last)]


@pytest.mark.parametrize(
    "fields",
    [
        {"error": "index not loaded"},
        {"errors": ["index not loaded"]},
        {"detail": "index not loaded"},
        {"status": "failed", "message": "index not loaded"},
        {"code": 503, "message": "index not loaded"},
        {"success": False, "message": "index not loaded"},
        {"result": ["index not loaded"]},
        {"result": [[{"error": "index not loaded"}]]},
    ],
    ids=str,
)
def test_an_error_with_the_status_200_is_quoted_and_an_empty_result_is_none(server, fields):
    retriever = client.RetrievalServer(server.url, wait=60)
    server.fixed_reply = json.dumps({"result": [[]], "error": None, "status": "ok", "details": [1]}).encode()
    assert retriever.search("tides", 3) == []
    server.fixed_reply = json.dumps({"result": [[]]} | fields).encode()
    with pytest.raises(UserError, match="index not loaded"):
        retriever.search("tides", 3)


def test_documents_may_be_plain_strings_or_have_a_title(server):
    hits = ['"A"\nOne', {"document": '"A"\nOne', "score": 1}, {"document": {"title": "A", "text": "One"}}]
    server.fixed_reply = json.dumps({"result": [hits]}).encode()
    assert client.RetrievalServer(server.url, wait=60).search("tides", 3) == ['"A"\nOne'] * 3


def test_a_password_in_the_address_stays_out_of_messages(server, warnings):
    server.failures = itertools.repeat(503)
    url = server.url.replace("//", "//me:secret@") + "?key=secret"
    with pytest.raises(UserError, match=server.url) as error:
        client.RetrievalServer(url, wait=0.5).search("tides", 1)
    assert server.url in warnings.text and "secret" not in str(error.value) + warnings.text


def test_a_redirect_is_followed_or_named(server):
    assert client.RetrievalServer(server.url.replace("retrieve", "307"), wait=60).search("tides", 1) == ["tides 0"]
    with pytest.raises(UserError, match="405 after a redirect to /retrieve"):
        client.RetrievalServer(server.url.replace("retrieve", "301"), wait=60).search("tides", 1)


def test_a_proxy_is_used_only_for_other_machines_and_is_named_in_errors(server, monkeypatch):
    with serving(lambda query, count: ["from the proxy"]) as proxy:
        address = f"127.0.0.1:{proxy.server_port}"
        monkeypatch.setenv("http_proxy", f"http://me:secret@{address}")
        monkeypatch.setenv("no_proxy", "")
        assert client.RetrievalServer(server.url, wait=60).search("tides", 1) == ["tides 0"]
        elsewhere = client.RetrievalServer("http://retriever.invalid", wait=60)
        assert elsewhere.search("tides", 1) == ["from the proxy"]
        proxy.failures = iter([403])
        with pytest.raises(UserError, match=f"403.*through the proxy {address}; .*no_proxy"):
            elsewhere.search("tides", 1)
