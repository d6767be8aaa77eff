"""How a user's files and objects are found, and how a run knows that they are still the same."""

import concurrent.futures
import functools
import importlib.machinery
import multiprocessing
import pickle
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from pcsd_jax import user_code
from pcsd_jax.errors import UserError
from pcsd_jax.objective.methods import Method, scaled_advantages, token_gate
from pcsd_jax.runs import identity
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.settings import load_config, resolved
from pcsd_jax.user_code import import_object


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """The folder that the user trains in."""
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return tmp_path / "home"


def started(folder, name="quickstart", **fields):
    config, run = resolved(load_config(name, fields)), Workdir(folder)
    identity.record(run, config, {"model": "abc"}, "a CPU")
    return config, run


def write_project(folder, number):
    """A function that imports a module, a package and, only when it is called, another module."""
    (folder / "kit").mkdir(parents=True)
    (folder / "mine.py").write_text(
        "import helpers\nfrom kit import part\nfrom .marks import number\n"
        "def value():\n    import late\n    return helpers.number, part.number, late.number, number\n"
    )
    (folder / "kit/__init__.py").touch()
    (folder / "kit/part.py").write_text("from .inner import number")
    for name in ("helpers.py", "late.py", "marks.py", "kit/inner.py", "credentials.py"):
        (folder / name).write_text(f"number = {number}")


def test_a_file_runs_once_with_its_modules_and_a_child_process_can_call_it(home):
    write_project(home / "project", 1)
    value = import_object("project/mine.py:value")
    assert value is import_object(f"{home}/project/mine.py:value")
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(value).result() == value() == (1, 1, 1, 1)


def test_files_may_share_a_name_but_an_old_or_foreign_module_is_never_used(home):
    for number in (1, 2):
        write_project(home / f"project{number}", number)
    assert [import_object(f"project{number}/credentials.py:number") for number in (1, 2)] == [1, 2]
    import_object("project1/mine.py:value")
    with pytest.raises(UserError, match=r"project1/helpers\.py, which hides .*project2/helpers\.py"):
        import_object("project2/mine.py:value")
    Path("project1/kit/inner.py").write_text("number = 3")
    with pytest.raises(UserError, match=r"inner\.py, which was edited"):
        import_object("project1/mine.py:value")


def test_a_file_named_as_an_installed_package_does_not_hide_it(home):
    Path("colorsys.py").write_text("import colorsys\nvalue = colorsys.ONE_THIRD")
    assert import_object("colorsys.py:value") == 1 / 3
    assert not importlib.machinery.PathFinder.find_spec("colorsys").origin.startswith(str(home))


@pytest.mark.parametrize("field", ["method", "advantage", "dialogue.parser", "env.name"])
def test_edited_code_resumes_only_once_the_user_has_replaced_the_copy(field):
    Path("mine.py").write_text("value = 1")
    config, run = started("run", **{field: "mine.py:value"})
    identity.check_unchanged(run, config, {})
    Path("mine.py").write_text("value = 2")
    with pytest.raises(UserError, match=f"the file of config.{field}.*copy it over run/code/{field}.py"):
        identity.check_unchanged(run, config, {})
    shutil.copy("mine.py", f"run/code/{field}.py")
    identity.check_unchanged(run, config, {})


@pytest.mark.parametrize("edited", ["helpers.py", "late.py", "marks.py", "kit/inner.py"])
def test_imported_modules_are_hashed_and_not_copied(home, edited):
    write_project(home / "project", 1)
    config, run = started("run", method="project/mine.py:value")
    assert [file.name for file in Path("run/code").iterdir()] == ["method.py"]
    Path("project/credentials.py").write_text("number = 2")
    identity.check_unchanged(run, config, {})
    Path("project", edited).write_text("number = 2")
    with pytest.raises(UserError, match=r"a module that config\.method imports"):
        identity.check_unchanged(run, config, {})


def test_the_modules_of_a_users_package_count_by_path_as_an_object_and_from_a_cell(home):
    Path("own_package").mkdir()
    Path("own_package/__init__.py").touch()
    Path("own_package/rules.py").write_text("def check(): return 0")
    Path("own_package/rewards.py").write_text("from own_package import rules\ndef reward(): return rules.check()")
    sys.path.append(str(home))
    config, run = started("run", "dataset", **{"env.reward": import_object("own_package.rewards:reward")})
    cell = "from own_package import rewards\nmethod = lambda: rewards.reward()"
    before = name_of(cell)
    assert config.env.reward == "own_package.rewards:reward"
    Path("own_package/rules.py").write_text("def check(): return 1")
    assert name_of(cell) != before
    with pytest.raises(UserError, match=r"a module that config\.env\.reward\.1 imports"):
        identity.check_unchanged(run, config, {})


@pytest.mark.parametrize("rewards", ["other.py:two,mine.py:one", ("other.py:two", "mine.py:one")])
def test_rewards_may_share_a_file_with_the_config_and_are_found_from_another_folder(home, monkeypatch, rewards):
    source = "one = 1\n\ndef get_config():\n    return 'updates: 5'\n"
    Path("mine.py").write_text(source)
    Path("other.py").write_text("two = 2")
    Path("rows.csv").touch()
    config, run = started(home / "run", "dataset", **{"env.reward": rewards, "env.train_data": "rows.csv,r*.csv"})
    Path("mine.py").write_text(source.replace("5", "50"))
    identity.check_unchanged(run, config, {})
    Path("mine.py").write_text(source.replace("1", "10"))
    with pytest.raises(UserError, match=r"the file of config\.env\.reward\.2"):
        identity.check_unchanged(run, config, {})

    monkeypatch.chdir(home.parent)
    Path("other.py").write_text("two = 22")  # The current folder comes first.
    found = identity.located(run, run.config())
    assert [import_object(path) for path in identity.code_paths(found).values() if ".py:" in path] == [22, 10]
    assert found.env.train_data == f"{home}/rows.csv,{home}/r*.csv"


def test_nothing_in_a_runs_folder_is_run(home):
    Path("mine.py").write_text("value = 1")
    _, run = started("run", method="mine.py:value")
    Path("mine.py").unlink()
    with pytest.raises(UserError, match=r"no Python file .*home/mine\.py"):
        import_object(identity.located(run, run.config()).method)

    stored, path = run.read_json("config.json") | {"began_in": str(home / "run")}, "code/method.py:value"
    for fields in ({"method": path}, {"env": {"template": path}}):
        run.write_json("config.json", stored | {"config": fields})
        with pytest.raises(UserError, match="in its own folder"):
            identity.located(run, run.config())


@pytest.mark.parametrize("left", ["checkpoints/5/weights", "metrics.jsonl", "evaluations/valid.json"])
def test_no_config_adopts_results_whose_config_is_gone(left):
    config, run = started("run")
    run.write(left, b"")
    identity.check_unchanged(run, config, {})
    Path("run/config.json").unlink()
    with pytest.raises(UserError, match=r"no config\.json"):
        identity.check_unchanged(run, config, {})


def test_a_fingerprint_counts_only_if_the_run_stored_it():
    config, run = started("run")
    identity.check_unchanged(run, config, {"model": "abc", "added later": "def"})
    with pytest.raises(UserError, match="contents of the model"):
        identity.check_unchanged(run, config, {"model": "def"})


def test_a_later_field_changes_the_default_folder_only_when_it_is_set():
    def folder(**fields):
        return identity.default_workdir("quickstart", load_config("quickstart", fields))

    assert folder() == folder(teacher_decay=0.99) != folder(teacher_decay=0.9)


def test_an_object_that_lives_in_a_file_is_named_by_its_path(home):
    Path("mine.py").write_text("from pcsd_jax import Method\nmethod = Method()\ndef advantage(group, config): ...")
    fields = {"method": import_object("mine.py:method"), "advantage": import_object("mine.py:advantage")}
    config = resolved(load_config("quickstart", fields | {"dialogue.parser": shutil.which}))
    assert (config.method, config.advantage) == (f"{home}/mine.py:method", f"{home}/mine.py:advantage")
    assert config.dialogue.parser == "shutil:which" and import_object(config.method) is fields["method"]


CELL = """
LIMIT, TABLE, UNUSED = 1, np.arange(5000), 1
CHECKER, memoryview_class = make_checker(7), memoryview
def helper(x): return x in {"a", "b", "c"} or x > LIMIT
def gate(gap, mask, config, scale=2): return scale * helper(gap) + TABLE[0] + CHECKER(memoryview_class)
class Factors:
    def __init__(self): self.size = 3
    def __call__(self, group, update): return self.size + 4
method = Method(weighting=gate, credit=scaled_advantages(Factors()).credit, loss=functools.partial(token_gate, 5))
"""


def make_checker(level):
    """Makes a callable instance of a library's class, as TRL's reward factories do."""
    return np.vectorize(abs, doc=str(level))


def name_of(cell):
    names = {"__name__": "__main__", "np": np, "functools": functools, "Method": Method, "make_checker": make_checker}
    names |= {"scaled_advantages": scaled_advantages, "token_gate": token_gate}
    exec(cell, names)
    return user_code.name_object(names["method"], "method")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("UNUSED = 1,", "UNUSED = 2,"),
        ("np.arange(5000)", "np.arange(5000) * (np.arange(5000) != 2500)"),
        ("x > LIMIT", "x < LIMIT"),
        ("mask, config,", "config, mask,"),
        ("make_checker(7)", "make_checker(8)"),
        ("scale=2", "scale=3"),
        ("size = 3", "size = 9"),
        ("size + 4", "size - 4"),
        ("token_gate, 5", "token_gate, 6"),
    ],
)
def test_the_name_of_an_object_from_a_cell_follows_its_code_and_the_values_that_it_uses(old, new):
    assert name_of(CELL) == name_of(f"\n# A comment.\n{CELL.replace('5000), 1', '5000), 2')}")
    assert name_of(CELL) != name_of(CELL.replace(old, new))


def test_an_actor_gets_a_reward_from_a_cell_that_grades_in_a_child_but_not_the_data_or_jax():
    cell = "from concurrent.futures import ProcessPoolExecutor as Pool\ndef grade(): return 42"
    exec(cell + "\ndef reward(): return Pool(1).submit(grade).result()", names := {"__name__": "__main__"})
    fields = {"env.reward": names["reward"], "env.train_data": [{"prompt": "Hi"}]}
    config = resolved(load_config("dataset", fields | {"method": Method(weighting=lambda: 1)}))
    assert import_object(config.env.train_data) is fields["env.train_data"]
    sent = user_code.objects_for_actors()
    assert config.env.train_data not in pickle.loads(sent)
    script = "import sys; from pcsd_jax.user_code import *; receive_objects(sys.stdin.buffer.read())\n"
    script += f"assert import_object({config.env.reward!r})() == 42 and 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], input=sent, check=True)

    lock = threading.Lock()
    with pytest.raises(UserError, match="cannot be sent"):
        resolved(load_config("dataset", {"env.reward": lambda: lock}))
