"""A gs:// workdir on a fake bucket in memory. Orbax writes checkpoints by its own means, which this leaves out."""

import time

import fsspec
import pytest
from etils.epath import backend, gpath
from fsspec.implementations.memory import MemoryFileSystem
from tiny import tiny_config

from pcsd_jax.errors import UserError
from pcsd_jax.runs import workdir as workdirs
from pcsd_jax.runs.episode_log import episodes_file, saved_updates
from pcsd_jax.runs.metrics import MetricsLog, read_metrics


class Bucket(MemoryFileSystem):
    """Like a real one, it can neither append nor rename, and has no empty folders."""

    protocol, cachable = "gs", False

    def __init__(self):
        super().__init__()
        self.store, self.pseudo_dirs = {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gs://"))

    def _open(self, path, mode="rb", **options):
        assert mode in ("rb", "wb")
        return super()._open(path, mode, **options)

    def mv(self, *_, **__):
        pytest.fail("a bucket cannot rename")

    def mkdir(self, *_, **__):
        pass

    def glob(self, path, **options):
        return [name.lstrip("/") for name in super().glob(path, **options)]


@pytest.fixture
def workdir(monkeypatch):
    bucket = Bucket()
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: bucket)
    monkeypatch.setattr(fsspec, "filesystem", lambda *_, **__: pytest.fail("a real file system was asked for"))
    return workdirs.Workdir("gs://bucket/run")


def test_a_run_is_recorded_logged_and_resumed(workdir):
    config = tiny_config("model")
    workdir.record(config, {}, "a pod")
    log = MetricsLog(workdir, 0, writes=True)
    for update in range(4):
        log.add({"update": update, "loss/total": 1.0})
    workdir.write(episodes_file(3), b"")
    MetricsLog(workdir, 1, writes=True).add({"update": 2, "loss/total": 0.5})

    assert [row["loss/total"] for row in read_metrics(workdir)] == [1.0, 1.0, 0.5]
    assert len(list((workdir.path / "tensorboard").glob("events*"))) == 3
    assert saved_updates(workdir) == [3]
    workdir.check_unchanged(config, {})
    with pytest.raises(UserError, match="seed"):
        workdir.check_unchanged(tiny_config("model", seed=1), {})


def test_a_live_run_keeps_a_second_out_and_an_ended_or_killed_one_does_not(workdir, monkeypatch):
    monkeypatch.setattr(workdirs, "LEASE_SECONDS", 1.0)
    with workdir.claim():
        time.sleep(1.2)  # past the first lease
        with pytest.raises(UserError, match="Another run is using gs://bucket/run"), workdir.claim():
            pass
    assert not (workdir.path / ".lease").exists()
    workdir.write_json(".lease", {"until": time.time() - 1})
    with workdir.claim():
        assert workdir.read_json(".lease")["until"] > time.time() - 1
