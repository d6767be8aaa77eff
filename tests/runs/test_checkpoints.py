"""Checkpoints of named trees and records, without a trainer."""

import logging
import resource
import shutil
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from pcsd_jax.commands import quieten_orbax
from pcsd_jax.errors import UserError
from pcsd_jax.runs.checkpoints import Checkpoints, _checksum
from pcsd_jax.runs.folder import Workdir

WEIGHTS = {"w": jnp.arange(6.0).reshape(2, 3)}
ODD_TYPES = {
    "flags": jnp.array([True, False, True]),
    "bytes": jnp.array([-1, 2, 3], jnp.int8),
    "half": jnp.array([0.5, 1.5, 2.5], jnp.bfloat16),
    "half_scalar": jnp.bfloat16(3),
    "count": jnp.int32(7),
}
TREES = {"weights": WEIGHTS, "optimizer": {"state": optax.adamw(0.1).init(WEIGHTS)}, "method": ODD_TYPES}
RECORDS = {"row": {"update": 1}, "notes": ["é", None]}


def targets_of(trees):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), trees)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    checkpoints = Checkpoints(Workdir(folder))
    for update in (1, 2):
        checkpoints.save(update, TREES, RECORDS)
        checkpoints.wait()
    return folder


@pytest.fixture
def workdir(saved, tmp_path, monkeypatch):
    """A relative path, as the default folder is."""
    monkeypatch.chdir(tmp_path)
    return Workdir(shutil.copytree(saved, "run"))


def test_trees_of_any_type_and_records_come_back(workdir):
    found = Checkpoints(workdir).resume(targets_of(TREES), list(RECORDS))
    assert (found.update, found.records) == (2, RECORDS)
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), found.trees, TREES)
    chosen = Checkpoints(workdir).read(targets_of({"method": ODD_TYPES}), ["notes"], update=1)
    assert (chosen.update, list(chosen.trees), list(chosen.records)) == (1, ["method"], ["notes"])


def test_the_checksum_adds_up_every_bit():
    expected = sum(int(np.asarray(x).reshape(-1).view(f"u{x.itemsize}").sum()) for x in jax.tree.leaves(TREES))
    assert int(_checksum(TREES)) == expected % 2**32


@pytest.mark.parametrize(
    ("trees", "records", "message"),
    [
        ({"weights": {"w": jnp.zeros((2, 4))}}, [], r"weights/w is float32\[2, 3\] there and float32\[2, 4\] here"),
        ({"weights": {"w": jnp.zeros((2, 3), jnp.bfloat16)}}, [], "bfloat16"),
        ({"weights": WEIGHTS | {"gate": jnp.zeros(1)}}, [], "weights/gate is absent there"),
        ({"teacher": WEIGHTS}, [], "it has no teacher"),
        ({"weights": WEIGHTS}, ["method_state"], "it has no method_state"),
    ],
)
def test_another_structure_is_not_damage(workdir, trees, records, message):
    with pytest.raises(UserError, match=f"another structure.*{message}"):
        Checkpoints(workdir).resume(targets_of(trees), records)
    assert sorted(x.name for x in (workdir.path / "checkpoints").iterdir()) == ["1", "2"]


@pytest.mark.parametrize("lost", ["weights", "weights/_METADATA", "weights/manifest.ocdbt", "notes", "checksums"])
def test_a_lost_file_is_damage(workdir, lost):
    path = workdir.path / "checkpoints/2" / lost
    path.rmtree() if path.is_dir() else path.unlink()
    assert Checkpoints(workdir).resume(targets_of(TREES), list(RECORDS)).update == 1
    assert len(list((workdir.path / "checkpoints").glob("damaged-2-*"))) == 1


def test_a_save_to_a_full_disk_gives_one_message_and_keeps_the_older_checkpoints(workdir, caplog):
    """A limit on the size of files fails TensorStore's own writes, in its own threads, as a full disk does."""
    quieten_orbax()
    checkpoints = Checkpoints(workdir)
    large = {"weights": {name: jax.random.normal(jax.random.key(0), (300_000,)) for name in "abc"}}
    _checksum(large["weights"])  # Compiling may write files too.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(UserError, match="Earlier checkpoints are kept: make room"):
            checkpoints.save(3, large, RECORDS)
            checkpoints.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING] == []
    assert Checkpoints(workdir).resume(targets_of(TREES), list(RECORDS)).update == 2


def test_a_save_that_cannot_be_read_back_is_an_error_at_once(workdir):
    checkpoints = Checkpoints(workdir)
    checkpoints.save(3, TREES, RECORDS)
    while not checkpoints.has_finished():
        time.sleep(0.01)
    (workdir.path / "checkpoints/3/weights/manifest.ocdbt").unlink()
    with pytest.raises(UserError, match="only just saved"):
        checkpoints.wait()


def test_a_run_that_was_moved_into_a_folder_with_brackets_is_read(saved, tmp_path):
    moved = Workdir(shutil.copytree(saved, tmp_path / "[2027] agents"))
    update, weights = Checkpoints(moved).weights(targets_of(WEIGHTS))
    assert update == 2 and np.array_equal(weights["w"], WEIGHTS["w"])
