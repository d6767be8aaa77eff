"""What a run's folder refuses, and the copies of the user's code that it keeps."""

import errno
import importlib.machinery
import importlib.metadata
import os
import shutil
from pathlib import Path

import pytest

from pcsd_jax.errors import UserError
from pcsd_jax.runs import folder as workdirs
from pcsd_jax.runs.folder import Workdir, default_workdir
from pcsd_jax.settings import load_config
from pcsd_jax.user_code import import_object


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The folder that the user trains in."""
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    monkeypatch.syspath_prepend(tmp_path / "home")
    return tmp_path / "home"


def started(folder, **fields):
    config, run = load_config("quickstart", fields), Workdir(folder)
    run.record(config, {"model": "abc"}, "a CPU")
    return config, run


@pytest.mark.parametrize("left", ["checkpoints/5/weights", "metrics.jsonl", "evaluations/valid.json"])
def test_no_config_adopts_results_whose_config_is_gone(tmp_path, left):
    config, run = started(tmp_path)
    run.write(left, b"")
    run.check_unchanged(config, {})
    (tmp_path / "config.json").unlink()
    with pytest.raises(UserError, match=r"no config\.json"):
        run.check_unchanged(config, {})


@pytest.mark.parametrize("text", ["", "[]", '{"model_type": "qwen2"}', '{"format": 1}', '{"format": 1, "config": 3}'])
def test_a_config_that_is_not_a_runs_gives_a_message(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UserError, match=r"config\.json"):
        Workdir(tmp_path).check_unchanged(load_config("quickstart"), {})


def test_a_fingerprint_counts_only_if_the_run_stored_it(tmp_path):
    config, run = started(tmp_path)
    run.check_unchanged(config, {"model": "abc", "added later": "def"})
    with pytest.raises(UserError, match="contents of the model"):
        run.check_unchanged(config, {"model": "def"})


@pytest.mark.parametrize(
    ("field", "source"), [("method", "mine.py"), ("advantage", "mine"), ("dialogue.parser", "mine.py")]
)
def test_edited_code_resumes_only_once_the_user_has_replaced_the_copy(home, field, source):
    Path("mine.py").write_text("value = 1")
    config, run = started("run", **{field: f"{source}:value"})
    run.check_unchanged(config, {})
    Path("mine.py").write_text("value = 2")
    with pytest.raises(UserError, match=f"the run's {field}, was edited.*copy it over run/code/{field}.py"):
        run.check_unchanged(config, {})
    shutil.copy("mine.py", f"run/code/{field}.py")
    run.check_unchanged(config, {})


def test_the_runs_own_code_is_found_after_an_edit_and_from_another_folder(home, monkeypatch):
    Path("mine.py").write_text("value = 1")
    config, run = started(home / "run", method="mine.py:value")
    assert run.with_stored_code(config).method == "mine.py:value"
    assert import_object(config.method) == 1
    Path("mine.py").write_text("value = 2")
    assert import_object(config.method) == 2
    assert import_object(run.with_stored_code(config).method) == 1
    chosen = load_config("quickstart", {"method": "./mine.py:value"})
    assert import_object(run.with_stored_code(chosen).method) == 2
    monkeypatch.chdir(home.parent)
    assert import_object(run.with_stored_code(run.config()).method) == 1


def write_project(folder, number):
    """A method that imports a module, a package and, only when it is called, another module."""
    (folder / "kit").mkdir(parents=True)
    (folder / "mine.py").write_text(
        "import json\nfrom pathlib import Path\nimport helpers\nfrom kit import part\n"
        "def value():\n    import late\n"
        "    return helpers.number, part.number, late.number, int(Path(__file__).with_name('n.txt').read_text())\n"
    )
    (folder / "kit/__init__.py").touch()
    (folder / "kit/part.py").write_text(
        "from pathlib import Path\nfrom .inner import number\nassert Path(__file__).with_name('table.txt').exists()"
    )
    for name in ("helpers.py", "late.py", "kit/inner.py", "kit/table.txt", "unused.py"):
        (folder / name).write_text(f"number = {number}")
    (folder / "n.txt").write_text(str(number))


def test_each_file_imports_the_modules_beside_it(home):
    for number in (1, 2):
        write_project(home / f"project{number}", number)
    for number in (1, 2, 1):
        assert import_object(f"project{number}/mine.py:value")() == (number,) * 4
    Path("project1/kit/inner.py").write_text("number = 33")
    assert import_object("project1/mine.py:value")() == (1, 33, 1, 1)


def test_a_file_named_as_an_installed_package_does_not_hide_it(home):
    (home / "configs").mkdir()
    Path("configs/colorsys.py").write_text("import colorsys\nvalue = colorsys.ONE_THIRD")
    assert import_object("configs/colorsys.py:value") == 1 / 3
    assert not importlib.machinery.PathFinder.find_spec("colorsys").origin.startswith(str(home))


@pytest.mark.parametrize("edited", ["mine.py", "helpers.py", "late.py", "kit/inner.py"])
def test_a_run_keeps_the_modules_and_still_finds_the_files_beside_its_code(home, monkeypatch, edited):
    write_project(home / "project", 1)
    config, run = started(home / "run", method="project/mine.py:value")
    kept = {file.relative_to("run/code/method").as_posix() for file in Path("run/code/method").rglob("*.*")}
    assert kept == {"helpers.py", "late.py", "kit/__init__.py", "kit/part.py", "kit/inner.py"}
    assert import_object(config.method)() == (1, 1, 1, 1)
    Path("project", edited).write_text("number = 22")
    with pytest.raises(UserError, match=f"{edited}, .*was edited"):
        run.check_unchanged(config, {})
    for folder in (home, home.parent):
        monkeypatch.chdir(folder)
        assert import_object(run.with_stored_code(config).method)() == (1, 1, 1, 1)
    assert (home / "project" / edited).read_text() == "number = 22"


def test_an_edited_file_still_finds_what_is_in_the_folder_above(home):
    Path("methods").mkdir()
    Path("n.txt").write_text("5")
    Path("methods/mine.py").write_text("import os\nvalue = open(os.path.dirname(__file__) + '/../n.txt').read()")
    config, run = started("run", method="methods/mine.py:value")
    Path("methods/mine.py").write_text("value = 0")
    assert import_object(run.with_stored_code(config).method) == "5"


def test_a_run_outlives_its_projects_folder_and_names_a_file_that_it_lacks(home):
    Path("project").mkdir()
    Path("project/mine.py").write_text("from helpers import value")
    Path("project/helpers.py").write_text("value = 5")
    Path("project/reader.py").write_text("value = open(__file__.replace('reader.py', 'n.txt')).read()")
    config, run = started("run", method="project/mine.py:value", advantage="project/reader.py:value")
    shutil.rmtree("project")
    config = run.with_stored_code(config)
    assert import_object(config.method) == 5
    with pytest.raises(UserError, match=r"reader\.py needs a file .*n\.txt"):
        import_object(config.advantage)


@pytest.mark.parametrize("rewards", ["mine.py:one,other.py:two", ("mine.py:one", "other.py:two")])
def test_rewards_are_kept_and_may_share_a_file_with_the_config(home, rewards):
    source = "one = 1\n\ndef get_config():\n    return 'updates: 5'\n"
    Path("mine.py").write_text(source)
    Path("other.py").write_text("two = 2")
    config, run = load_config("dataset", {"env.reward": rewards}), Workdir("run")
    run.record(config, {}, "a CPU")
    Path("mine.py").write_text(source.replace("5", "50"))
    run.check_unchanged(config, {})
    Path("mine.py").write_text(source.replace("1", "10"))
    Path("other.py").unlink()
    with pytest.raises(UserError, match=r"mine\.py.*was edited"):
        run.check_unchanged(config, {})
    assert [import_object(path) for path in run.with_stored_code(run.config()).env.reward] == [1, 2]


def test_a_run_without_copies_uses_the_file_itself(home):
    Path("mine.py").write_text("value = 1")
    config, run = started("run", method="mine.py:value")
    shutil.rmtree("run/code")
    run.check_unchanged(config, {})
    assert run.with_stored_code(config).method == "mine.py:value"


def test_an_absent_package_has_no_version(tmp_path, monkeypatch):
    monkeypatch.setattr(workdirs, "PACKAGES", ("jax", "a-package-that-is-not-installed"))
    versions = started(tmp_path)[1].read_json("config.json")["versions"]
    assert versions.keys() == {"jax", "pcsd-jax", "python"} and versions["jax"] == importlib.metadata.version("jax")


def test_a_write_to_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def half_written(file, content):
        file.write_text("ne")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Workdir(tmp_path).write("file", b"old")
    monkeypatch.setattr(Path, "write_bytes", half_written)
    with pytest.raises(UserError, match="Make room"):
        Workdir(tmp_path).write("file", b"new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_later_field_changes_the_default_folder_only_when_it_is_set():
    def folder(**fields):
        return default_workdir("quickstart", load_config("quickstart", fields))

    assert folder() == folder(teacher_decay=0.99) != folder(teacher_decay=0.9)
