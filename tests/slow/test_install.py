"""Installs the package outside the checkout. Its dependencies are borrowed from this environment, to save minutes."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from tiny import ROOT

from pcsd_jax.runs.folder import Workdir

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, without what git ignores."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-co", "--exclude-standard", "-z", cwd=ROOT).split("\0")[:-1]:
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    for command in ("init", "add .", "-c user.name=test -c user.email= -c commit.gpgsign=false commit -m test"):
        run("git", *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", f"--wheel-dir={folder}", repository)
    return next(folder.glob("*.whl"))


def borrow_packages(site_packages, leave_out):
    """Links this environment's packages into another, except those whose names start with one of `leave_out`."""
    borrowed = site_packages / "borrowed"
    borrowed.mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.lower().startswith(leave_out):
            (borrowed / package.name).symlink_to(package)
    (site_packages / "borrowed.pth").write_text(str(borrowed))


def train_with(source, folder, leave_out=()):
    """Runs `pcsd train` in a new environment, and returns the run."""
    venv.create(folder / "env")
    programs = folder / "env/bin"
    variables = os.environ | {"PYTHONPATH": "", "JAX_NUM_CPU_DEVICES": "1", "XDG_CACHE_HOME": str(folder / "cache")}
    there = {"cwd": folder, "env": variables}
    run(sys.executable, "-m", "pip", f"--python={programs / 'python'}", "install", "--no-deps", source, **there)
    borrow_packages(next(folder.glob("env/lib/*/site-packages")), leave_out)
    where = run(programs / "python", "-c", "import pcsd_jax.envs as x; print(x.__file__)", **there)
    assert folder in Path(where).parents
    flags = "--config=quickstart", "--config.train.updates=1", "--config.eval.episodes=8"
    printed = run(programs / "pcsd", "train", *flags, **there)
    assert "after update 1" in printed and "pcsd evaluate --workdir=runs/quickstart-pcsd-seed0-" in printed
    return Workdir(next(folder.glob("runs/*")))


def test_the_wheel_holds_every_file_of_the_package_and_no_other_top_level_name(repository, wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    tracked = run("git", "ls-files", "pcsd_jax", "envs", "configs", cwd=repository).splitlines()
    files = [name for name in tracked if not (repository / name).is_symlink()]
    assert names == {f"pcsd_jax/{name.removeprefix('pcsd_jax/')}" for name in files}


def test_the_wheel_trains_without_textworld(wheel, tmp_path):
    """As on aarch64, where the packages that come with TextWorld are not installed."""
    absent = ("alfworld", "textworld", "mementos", "jericho", "fast_downward", "tatsu", "networkx", "termcolor")
    stored = train_with(wheel, tmp_path, leave_out=absent).read_json("config.json")
    assert stored["commit"] is None and "jax" in stored["versions"] and "alfworld" not in stored["versions"]
    assert "pddl_domain" not in next(tmp_path.glob("cache/**/game.tw-pddl")).read_text()


def test_an_install_from_a_git_url_trains_and_records_its_commit(repository, tmp_path):
    commit = run("git", "rev-parse", "HEAD", cwd=repository).strip()
    assert train_with(f"git+{repository.as_uri()}", tmp_path).read_json("config.json")["commit"] == commit
