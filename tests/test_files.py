import concurrent.futures

import filelock
import pytest

from pcsd_jax.files import printable, staged


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path):
    target = tmp_path / "notes.txt"
    target.write_text("old")
    with pytest.raises(ZeroDivisionError), staged(target) as draft:
        draft.write_text("half")
        raise ZeroDivisionError
    assert list(tmp_path.iterdir()) == [target] and target.read_text() == "old"


def test_a_folder_appears_whole_and_without_what_a_killed_writer_left(tmp_path):
    target = tmp_path / "model"
    (tmp_path / "model.unfinished/model/half").mkdir(parents=True)
    with staged(target) as draft:
        (draft / "whole").mkdir(parents=True)
        assert not target.exists()
        with pytest.raises(filelock.Timeout), staged(target, wait=False):
            pass
    assert sorted(tmp_path.rglob("*")) == [target, target / "whole"]


def test_writers_take_turns(tmp_path):
    target = tmp_path / "count"
    target.write_text("0")

    def add_one(_):
        with staged(target) as draft:
            draft.write_text(str(int(target.read_text()) + 1))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(40)))
    assert target.read_text() == "40"


def test_escape_codes_stay_text():
    assert printable("red\x1b[31m\x9b\nnow") == "red [31m  now"
    assert printable("abcdef", 4) == "abc…"
