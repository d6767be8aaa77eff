"""The reading task: its download, its passages and its reward."""

import functools
import hashlib
import http.server
import json

import pytest
from loopback import loopback_server

from pcsd_jax.envs.dataset import reading
from pcsd_jax.envs.protocol import Reply
from pcsd_jax.errors import UserError
from pcsd_jax.settings import load_config

SENTENCE = "Dr. J. Lorn built the light at St. Ives."
CONTEXT = f'It was "dark." {SENTENCE} It is {"very " * 50}tall.'


def article(number):
    def question(answer):
        answers = [{"text": answer, "answer_start": CONTEXT.index(answer)}]
        return {"id": f"{number}{answer}", "question": f"What {number}?", "answers": answers}

    return {"paragraphs": [{"context": CONTEXT, "qas": [question("the light"), question("tall")]}]}


def environment_in(folder):
    config = load_config("reading", {"env.data_dir": str(folder)})
    return reading.Reading(config.env.data_dir, config.env.reward, config.env.prompt, config.env.privileged)


@pytest.fixture
def published(tmp_path, monkeypatch):
    file = tmp_path / "published.json"
    file.write_text(json.dumps({"data": [article(number) for number in range(1, 6)]}))
    with loopback_server(functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        monkeypatch.setattr(reading, "URL", f"{server.url}/{file.name}")
        monkeypatch.setattr(reading, "SHA256", hashlib.sha256(file.read_bytes()).hexdigest())
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield file


def test_each_question_has_its_sentence_and_every_fourth_article_is_held_out(published, tmp_path):
    environment = environment_in(tmp_path / "data")
    assert [task.data["question"] for task in environment.tasks("train")] == [f"What {x}?" for x in (1, 2, 3, 5)]
    published.unlink()
    (task,) = environment.tasks("valid")
    assert (task.text, task.privileged) == (f"{SENTENCE}\n\nQuestion: What 4?\nAnswer in a few words.", "the light")
    for reply, exact, contains in [("Light.", 1, 1), ("He built a light.", 0, 1), ("Lightning", 0, 0)]:
        (seen,) = environment.score_group(task, [Reply(reply, [], False)])
        assert (seen.won, seen.metrics) == (exact, {"reward/correct": exact, "contains_answer": contains})


def test_another_file_is_not_kept(published, tmp_path):
    published.write_text("{}")
    with pytest.raises(UserError, match="SHA-256"):
        environment_in(tmp_path / "data").tasks("train")
    assert not list((tmp_path / "data").iterdir())


@pytest.mark.slow
def test_the_real_file(real_data):
    assert hashlib.sha256((real_data / "reading/xquad.en.json").read_bytes()).hexdigest() == reading.SHA256
    environment = environment_in(real_data / "reading")
    train, valid = ([task.data for task in environment.tasks(split)] for split in ("train", "valid"))
    assert all(row["answer"] in row["passage"] for row in train + valid)
    assert not {row["passage"] for row in train} & {row["passage"] for row in valid}
    assert len(train) > 700 and len(valid) > 200
