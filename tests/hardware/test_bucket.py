"""gs:// workdirs through the real gcsfs, TensorStore and Orbax, against a server on the loopback interface."""

import contextlib
import logging
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bucket_server import BUCKET, BucketServer, use_server
from tiny import ROOT, reproducible

from pcsd_jax.commands import main
from pcsd_jax.errors import UserError, as_user_error
from pcsd_jax.runs import folder as workdirs
from pcsd_jax.runs.checkpoints import Checkpoints
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import read_metrics

pytestmark = pytest.mark.slow
RUN = f"gs://{BUCKET}/run"
WEIGHTS = {"weights": {"w": jnp.arange(2000.0)}}


@pytest.fixture(scope="module")
def server():
    """One server for all tests, because the clients keep the first address that they are given."""
    with BucketServer() as server, pytest.MonkeyPatch.context() as patch:
        use_server(server.address, patch)
        yield server
        server.shutdown()


@pytest.fixture
def bucket(server):
    server.objects.clear()
    server.forbids = lambda action, name: False
    return server


@pytest.fixture
def two_checkpoints(bucket):
    Workdir(RUN).write("config.json", b"{}")
    with contextlib.closing(Checkpoints(Workdir(RUN), keep=2)) as checkpoints:
        for update in (1, 2):
            checkpoints.save(update, WEIGHTS, {"row": {"update": update}})


def resume():
    targets = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), WEIGHTS)
    return Checkpoints(Workdir(RUN), keep=2).resume(targets, ["row"])


def train(model, workdir, *flags):
    config = [f"--config={ROOT}/tests/corridor/config.py", f"--config.model.path={model}"]
    main(["train", *config, f"--workdir={workdir}", "--config.checkpoint.keep=1", *flags])


def untimed(workdir):
    return [reproducible(row) for row in read_metrics(Workdir(workdir))]


def test_a_run_in_a_new_bucket_trains_resumes_and_is_read_as_on_a_disk(bucket, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "mine.py").write_text((ROOT / "docs/examples/own_weighting.py").read_text())
    method = f"--config.method={tmp_path}/mine.py:method"
    train(tiny_model, RUN, method, "--config.train.updates=1")
    train(tiny_model, RUN, method, "--config.train.updates=2")
    train(tiny_model, tmp_path / "run", method, "--config.train.updates=2")
    assert untimed(RUN)[2] == untimed(tmp_path / "run")[2] and len(untimed(RUN)) == 3
    assert {name.split("/")[2] for name in bucket.objects if name.startswith("run/checkpoints/")} == {"2"}

    (tmp_path / "mine.py").unlink()
    for command in (["evaluate", f"--workdir={RUN}"], ["view", RUN], ["report", RUN]):
        main(command)
    written = {"run/evaluations/valid-update2-x1.json", "run/episodes.html", "run/report/report.md"}
    assert written < bucket.objects.keys()
    for name, workdir in (("from_bucket", RUN), ("from_disk", tmp_path / "run")):
        main(["export", f"--workdir={workdir}", f"--out={tmp_path / name}"])
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("from_bucket", "from_disk")}) == 1


@pytest.mark.parametrize(
    ("workdir", "forbidden"), [(RUN, "list read write delete"), (RUN, "write"), (RUN, "list"), ("gs://absent/run", "")]
)
def test_a_bucket_that_refuses_gives_one_message(bucket, tiny_model, capfd, workdir, forbidden):
    bucket.forbids = lambda action, name: action in forbidden.split()
    with pytest.raises(SystemExit, match="2"):
        train(tiny_model, workdir)
    errors = capfd.readouterr().err
    assert errors.startswith("error: A request to the bucket failed") and errors.count("\n") == 1


@pytest.mark.parametrize(
    "part", ["", "_CHECKPOINT_METADATA", "weights/_METADATA", "weights/manifest", "weights/ocdbt", "row"]
)
def test_a_checkpoint_that_may_not_be_read_is_not_damaged(bucket, two_checkpoints, part):
    before = dict(bucket.objects)
    bucket.forbids = lambda action, name: action != "delete" and name.startswith(f"run/checkpoints/2/{part}")
    with pytest.raises(Exception) as raised:
        resume()
    assert as_user_error(raised.value) and "damaged" not in str(raised.value)
    assert bucket.objects == before


@pytest.mark.parametrize("damage", ["overwritten", "lost"])
def test_a_damaged_checkpoint_is_set_aside(bucket, two_checkpoints, damage):
    for name in list(bucket.objects):
        if damage == "overwritten" and name.startswith("run/checkpoints/2/weights/") and "/d/" in name:
            bucket.put(name, b"rubbish")
        if damage == "lost" and name == "run/checkpoints/2/row/metadata":
            del bucket.objects[name]
    checkpoint = resume()
    assert checkpoint.records == {"row": {"update": 1}}
    np.testing.assert_array_equal(checkpoint.trees["weights"]["w"], WEIGHTS["weights"]["w"])
    kept, set_aside = sorted(folder.name for folder in (Workdir(RUN).path / "checkpoints").iterdir())
    assert kept == "1" and set_aside.startswith("damaged-2-")


def test_a_refused_save_gives_one_message_and_keeps_the_older_checkpoints(bucket, two_checkpoints, caplog):
    bucket.forbids = lambda action, name: action == "write" and "/weights/" in name
    checkpoints = Checkpoints(Workdir(RUN), keep=1)
    with pytest.raises(UserError, match=r"Earlier checkpoints are kept.*credentials"):
        checkpoints.save(3, WEIGHTS, {"row": {}})
        checkpoints.wait()
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []
    bucket.forbids = lambda action, name: False
    assert resume().update == 2


def test_files_that_another_process_writes_are_seen(bucket):
    run = Workdir(RUN)
    run.write("first", b"")
    assert [file.name for file in run.path.iterdir()] == ["first"]
    bucket.put("run/second", b"")
    assert (run.path / "second").exists()


def test_a_live_run_keeps_a_second_out_and_an_ended_or_killed_one_does_not(bucket, monkeypatch):
    workdir = Workdir(RUN)
    monkeypatch.setattr(workdirs, "LEASE_SECONDS", 2.0)
    with workdir.claim():
        time.sleep(2.2)  # past the first lease
        with pytest.raises(UserError, match=f"Another run is using {RUN}"), workdir.claim():
            pass
    assert not (workdir.path / ".lease").exists()
    workdir.write_json(".lease", {"until": time.time() - 1})
    with workdir.claim():
        assert workdir.read_json(".lease")["until"] > time.time() - 1
