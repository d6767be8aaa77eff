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

from pcsd_jax.runs.workdir import Workdir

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


def train_with(source, folder):
    """Runs `pcsd train` in a new environment, and returns the run."""
    venv.create(folder / "env")
    programs = folder / "env/bin"
    run(sys.executable, "-m", "pip", f"--python={programs / 'python'}", "install", "--no-deps", source)
    (next(folder.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = run(programs / "python", "-c", "import pcsd_jax.envs as x; print(x.__file__)", cwd=folder)
    assert folder in Path(where).parents
    flags = "--config=quickstart", "--config.train.updates=1", "--config.eval.episodes=8"
    printed = run(programs / "pcsd", "train", *flags, cwd=folder, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"})
    assert "after update 1" in printed and "pcsd evaluate --workdir=runs/quickstart-pcsd-seed0-" in printed
    return Workdir(next(folder.glob("runs/*")))


def test_the_wheel_holds_every_file_of_the_package_and_no_other_top_level_name(repository, wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    tracked = run("git", "ls-files", "pcsd_jax", "envs", "configs", cwd=repository).splitlines()
    files = [name for name in tracked if not (repository / name).is_symlink()]
    assert names == {f"pcsd_jax/{name.removeprefix('pcsd_jax/')}" for name in files}


def test_the_wheel_trains(wheel, tmp_path):
    assert train_with(wheel, tmp_path).read_json("config.json")["commit"] is None


def test_an_install_from_a_git_url_trains_and_records_its_commit(repository, tmp_path):
    commit = run("git", "rev-parse", "HEAD", cwd=repository).strip()
    assert train_with(f"git+{repository.as_uri()}", tmp_path).read_json("config.json")["commit"] == commit
