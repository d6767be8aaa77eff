import os
import unicodedata

import pytest

from pcsd_jax.envs.text_files import read_json_object, read_text
from pcsd_jax.errors import UserError

TEXT = "Café {x}\n\n“second” line\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_byte_order_mark_and_line_ends_change_nothing(tmp_path, encoding, newline):
    path = tmp_path / "my nötes.txt"
    path.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path, "note") == TEXT


def test_decomposed_accents_read_the_same(tmp_path):
    (tmp_path / "a").write_bytes(unicodedata.normalize("NFD", TEXT).encode())
    assert read_text(tmp_path / "a", "note") == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("one\ncafé".encode("cp1252"), "not UTF-8 text"),
        ("plain".encode("utf-16"), "not UTF-8 text"),
        (b"x" * 101, "over the limit of 100 bytes"),
    ],
)
def test_text_that_cannot_be_read_surely_is_refused(tmp_path, data, cause):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(UserError, match=cause):
        read_text(tmp_path / "a", "note", max_bytes=100)


def test_a_file_at_the_limit_is_read_whole(tmp_path):
    (tmp_path / "a").write_text("x" * 100)
    assert read_text(tmp_path / "a", "note", max_bytes=100) == "x" * 100


def test_what_is_not_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [("absent", "does not exist"), (".", "not a file"), ("pipe", "not a file")]:
        with pytest.raises(UserError, match=cause):
            read_text(tmp_path / name, "note")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": 1,\n}', "not valid JSON.*line"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "no JSON object"),
        ('{"a": {"b": 1, "b": 2}}', "'b' twice"),
    ],
    ids=["comma", "nesting", "list", "repeat"],
)
def test_bad_json_is_refused(tmp_path, text, cause):
    (tmp_path / "a").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_json_object(tmp_path / "a", "mapping")
