"""What a run's folder refuses, and how it is written."""

import errno
import os
from pathlib import Path

import pytest

from pcsd_jax.errors import UserError, gist
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.identity import default_workdir
from pcsd_jax.settings import load_config


@pytest.mark.parametrize("text", ["", "[]", '{"model_type": "qwen2"}', '{"format": 1}', '{"format": 1, "config": 3}'])
def test_a_config_that_is_not_a_runs_gives_a_message(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UserError, match=r"config\.json"):
        Workdir(tmp_path).config()


def test_escape_codes_in_someone_elses_error_stay_text():
    assert gist(ValueError("bad\n\x1b[2J")) == "bad  [2J"


def test_a_write_to_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def half_written(file, content):
        file.write_text("ne")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Workdir(tmp_path).write("file", b"old")
    monkeypatch.setattr(Path, "write_bytes", half_written)
    with pytest.raises(UserError, match="Make room"):
        Workdir(tmp_path).write("file", b"new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_search_qa_keeps_the_default_folder_of_earlier_releases():
    assert default_workdir("search_qa", load_config("search_qa")) == "runs/search_qa-pcsd-seed0-86bdaa"
    assert default_workdir("search_qa", load_config("search_qa", {"env.max_turns": 8})).endswith("-cc8efa")
