"""gs:// workdirs through the real gcsfs, TensorStore and Orbax, against a server on the loopback interface."""

import concurrent.futures
import contextlib
import logging
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bucket_server import BUCKET, BucketServer, use_server
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import ROOT, reproducible

from pcsd_jax.analysis import sweep_runner
from pcsd_jax.analysis.sweeps import Sweep, plan
from pcsd_jax.commands import main, quieten_orbax
from pcsd_jax.errors import UserError, as_user_error
from pcsd_jax.runs import lease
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
    checkpoints = Checkpoints(Workdir(RUN))
    for update in (1, 2):
        checkpoints.save(update, WEIGHTS, {"row": {"update": update}})
        checkpoints.wait()


def resume():
    targets = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), WEIGHTS)
    return Checkpoints(Workdir(RUN)).resume(targets, ["row"])


def train(model, workdir, *flags):
    config = [f"--config={ROOT}/tests/corridor/config.py", f"--config.model.path={model}"]
    main(
        [
            "train",
            *config,
            f"--workdir={workdir}",
            "--config.checkpoint.keep=1",
            "--config.checkpoint.keep_best=false",
            *flags,
        ]
    )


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

    for name in (name for name in bucket.objects if name.startswith("run/tensorboard/")):
        Workdir(tmp_path / "events").write(name.rpartition("/")[2], bucket.objects[name][1])
    assert [x.step for x in EventAccumulator(str(tmp_path / "events")).Reload().Scalars("time/total")] == [0, 1, 2]
    assert b"update 1/1" in bucket.objects["run/log.txt"][1] and b"update 2/2" in bucket.objects["run/log.txt"][1]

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


@pytest.mark.parametrize("part", ["", "weights/_METADATA", "weights/manifest", "weights/ocdbt", "row"])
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
    quieten_orbax()
    checkpoints = Checkpoints(Workdir(RUN))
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
    monkeypatch.setattr(lease, "SECONDS", 2.0)
    with workdir.claim():
        time.sleep(2.2)  # past the first lease
        with pytest.raises(UserError, match=f"Another run is using {RUN}"), workdir.claim():
            pass
    assert not (workdir.path / ".lease").exists()
    workdir.write_json(".lease", {"until": time.time() - 1})
    with workdir.claim():
        assert workdir.read_json(".lease")["until"] > time.time() - 1


@pytest.mark.parametrize("folder", [RUN, f"{RUN}/.sweep"])
@pytest.mark.parametrize("after_a_kill", [False, True])
def test_of_runs_that_all_find_the_folder_free_one_gets_it(bucket, monkeypatch, folder, after_a_kill):
    if after_a_kill:
        Workdir(folder).write_json(".lease", {"until": time.time() - 1})
    all_have_read, write = threading.Barrier(4), lease.Lease._write

    def write_together(self, generation):
        if not self._until:
            all_have_read.wait(30)
        return write(self, generation)

    monkeypatch.setattr(lease.Lease, "_write", write_together)
    with contextlib.ExitStack() as held, concurrent.futures.ThreadPoolExecutor(4) as pool:
        claims = [pool.submit(held.enter_context, Workdir(folder).claim()) for _ in range(4)]
        assert sorted(isinstance(claim.exception(), lease.Busy) for claim in claims) == [False, True, True, True]


def test_a_run_that_slept_through_its_lease_stops_writing(bucket, two_checkpoints, monkeypatch):
    first, now = Workdir(RUN), time.time
    with contextlib.ExitStack() as second:
        with first.claim():
            monkeypatch.setattr(time, "time", lambda: now() + 2 * lease.SECONDS)
            first.write("nobody came", b"")
            monkeypatch.setattr(time, "time", lambda: now() + 4 * lease.SECONDS)
            second.enter_context(Workdir(RUN).claim())
            before, checkpoints = dict(bucket.objects), Checkpoints(first)
            for write in (
                lambda: first.append("metrics.jsonl", b"{}"),
                lambda: checkpoints.save(3, WEIGHTS, {}),
                lambda: checkpoints.delete_all_but([]),
            ):
                with pytest.raises(lease.Busy, match="taken over"):
                    write()
        assert bucket.objects == before


def test_a_save_that_was_killed_is_no_checkpoint_and_is_cleared(bucket, two_checkpoints):
    del bucket.objects["run/checkpoints/2/commit_success.txt"]
    assert resume().update == 1
    Checkpoints(Workdir(RUN)).delete_all_but([1])
    assert {name.split("/")[2] for name in bucket.objects if "/checkpoints/" in name} == {"1"}


def test_sweeps_that_share_a_bucket_train_each_run_once(bucket, monkeypatch):
    trained, starting = [], threading.Barrier(3)
    monkeypatch.setattr(sweep_runner, "train", lambda config, workdir: trained.append(workdir))
    for name in ("evaluate", "_free_memory"):
        monkeypatch.setattr(sweep_runner, name, lambda *args, **options: None)
    sweep = Sweep([f"{ROOT}/tests/corridor/config.py"], {"a": {}, "b": {"method": "grpo"}}, seeds=2)
    copies = [plan(sweep, RUN, {})[0] for _ in range(starting.parties)]
    # Threads stand for processes here, and in Python 3.11 two of them must not parse source code at once.
    monkeypatch.setattr(sweep_runner.identity, "code_fingerprints", lambda config: copies[0][0].code)

    def work(runs):
        starting.wait()
        return sweep_runner.work_through(runs)

    with concurrent.futures.ThreadPoolExecutor(starting.parties) as pool:
        assert not any(list(pool.map(work, copies)))
    assert sorted(trained) == sorted(str(run.workdir.path) for run in copies[0])
    assert all(map(sweep_runner.is_finished, copies[0]))
