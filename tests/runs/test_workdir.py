"""What a run's folder refuses, and how it is written."""

import errno
import os
from pathlib import Path

import pytest

from pcsd_jax.errors import UserError, gist
from pcsd_jax.runs.folder import Workdir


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
