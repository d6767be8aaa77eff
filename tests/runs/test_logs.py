"""What a run writes and prints, without training: metrics, the log file, loggers, progress lines and episode logs."""

import gzip
import importlib.util
import json
import logging
import shutil
import socket
import subprocess
import sys
import threading
import time

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from tiny import ROOT

from pcsd_jax.errors import UserError
from pcsd_jax.runs import logs as loggers
from pcsd_jax.runs import progress
from pcsd_jax.runs.episode_log import read_records, saved_updates
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import append_row, best_update, main_measure, read_metrics, rewind
from pcsd_jax.settings import load_config

RELEASED_LOG = ROOT / "tests/released/runs/config-pcsd-seed0-129fdf/episodes/000001.jsonl.gz"


@pytest.fixture
def workdir(tmp_path):
    return Workdir(tmp_path)


@pytest.fixture
def logger(monkeypatch):
    """The package's logger as a program finds it, before any command has set it up."""
    logger = logging.getLogger("pcsd_jax")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    logger.setLevel(logging.NOTSET)
    return logger


def session(workdir, resumed, rows):
    rewind(workdir, resumed)
    events = f"events.out.tfevents.{time.time_ns()}"
    for row in rows:
        append_row(workdir, row, events)


def test_a_reader_that_keeps_the_metrics_open_sees_new_rows_even_after_a_kill(workdir, tmp_path):
    file = tmp_path / "metrics.jsonl"
    session(workdir, 0, [{"update": 0}])
    with file.open("rb", buffering=0) as follower:
        follower.read()
        session(workdir, 0, [{"update": 1, "loss": 0.5}])
        assert follower.read() == b'{"update": 1, "loss": 0.5}\n'
        with file.open("a") as writer:
            writer.write('{"update": 2, "lo')
        assert [row["update"] for row in read_metrics(workdir)] == [0, 1]
        session(workdir, 1, [{"update": 2}])
        assert follower.read() == b'{"update": 2}\n'
    session(workdir, 0, [{"update": 1}])
    assert file.read_text() == '{"update": 0}\n{"update": 1}\n'


def test_edited_metrics_are_read_or_the_bad_line_is_named(workdir, tmp_path):
    file = tmp_path / "metrics.jsonl"
    file.write_bytes(b'\xef\xbb\xbf{"update":0}\r\n\r\n{"update":1}')
    session(workdir, 1, [{"update": 2}])
    assert read_metrics(workdir) == [{"update": 0}, {"update": 1}, {"update": 2}]
    for bad in ('{"upd', "[1]", '{"loss": 1}'):
        file.write_text(f'{{"update": 0}}\n{bad}\n')
        with pytest.raises(UserError, match="Line 2 of"):
            read_metrics(workdir)


def curve(folder, tag):
    """Reads the events as TensorBoard's server does."""
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Tensors(tag)
    return [(event.step, float(make_ndarray(event.tensor_proto))) for event in events]


def test_tensorboard_shows_each_update_once_after_resumes(workdir):
    tag = "val/success/Pick two: à la carte"
    session(workdir, 0, [{"update": update, tag: 0.25} for update in range(5)])
    session(workdir, 2, [{"update": 3, tag: 0.5}])
    assert curve(workdir.path, tag) == [(0, 0.25), (1, 0.25), (2, 0.25), (3, 0.5)]


@pytest.mark.parametrize("resumed", [0, 1])
def test_tensorboard_continues_the_curves_of_an_earlier_release(tmp_path, resumed):
    workdir = Workdir(shutil.copytree(RELEASED_LOG.parents[1], tmp_path / "run"))
    before = [(row["update"], pytest.approx(row["val/success"])) for row in read_metrics(workdir)]
    session(workdir, resumed, [{"update": resumed + 1, "val/success": 7.0}])
    assert curve(workdir.path, "val/success") == [*before[: resumed + 1], (resumed + 1, 7.0)]


def test_results_without_a_checkpoint_are_set_aside_whole(tmp_path):
    original = RELEASED_LOG.parents[1]
    workdir = Workdir(shutil.copytree(original, tmp_path / "[run]", ignore=shutil.ignore_patterns("checkpoints")))
    assert [row["update"] for row in rewind(workdir, 0)] == [0]
    (aside,) = workdir.glob("set-aside/*")
    for file in (original / "metrics.jsonl", *original.glob("e*/*"), *original.glob("tensorboard/*")):
        assert (aside / file.relative_to(original)).read_bytes() == file.read_bytes()
    assert workdir.glob("episodes/*") == workdir.glob("evaluations/*") == []


def test_the_log_file_has_early_warnings_and_the_error_and_only_text(workdir, logger, capsys):
    logger.propagate = False  # pytest has handlers of its own above.
    log_file = loggers.LogFile()
    with pytest.raises(ValueError), log_file.collecting():
        logger.warning("early")
        with log_file.writing_to(workdir):
            logger.info("quiet \ud800 \x1b[2J")
            raise ValueError("a bug")
    text = (workdir.path / "log.txt").read_text()
    assert "  warning: early\n" in text and "  quiet    [2J\n" in text and "ValueError: a bug" in text
    assert capsys.readouterr() == ("", "early\n") and logger.handlers == []


def test_the_widest_line_fits_120_columns():
    row = dict.fromkeys([*progress.DETAILS, "train/score", "val/score"], -12345.678) | {"time/total": 4000.0}
    line = progress.line([row | {"update": 1000}], 10_000, "score")
    assert len(line) <= 120 and line.startswith("update 1000/10000  score -12345.678  val -12345.678") and "ETA" in line


def test_without_a_success_in_every_row_the_score_takes_its_place(workdir):
    config = load_config("quickstart")
    rows = [{"update": 1, "val/success": 1.0, "val/score": 1.0}, {"update": 2, "val/success": 0.0, "val/score": 2.0}]
    assert main_measure(rows, config) == "success" and best_update(rows, config, [1, 2]) == 1
    rows.append({"update": 3, "train/score": 61.25, "train/mixed_groups": 0.0})
    assert main_measure(rows, config) == "score" and best_update(rows, config, [1, 2]) == 2
    assert "Validation score: 1.000 after update 1, 2.000" in progress.summary(rows, [], config, workdir)
    assert "had the same score" in progress.obstacles(rows[2], [], config)[0]


def test_shortened_prompts_are_blamed_and_not_the_tasks():
    text = " ".join(
        progress.obstacles({"train/prompt_cut": 0.92, "train/mixed_groups": 0}, [], load_config("quickstart"))
    )
    assert "rollout.max_prompt_tokens" in text and "too hard" not in text


def test_only_update_zero_is_called_before_training(workdir):
    rows = [{"update": update, "val/success": update / 10, "val/score": 0.5} for update in (0, 2, 4)]
    config = load_config("quickstart")
    assert "0.0% before training, 40.0% after update 4." in progress.summary(rows, [], config, workdir)
    assert ": 20.0% after update 2, 40.0% after update 4." in progress.summary(rows[1:], [], config, workdir)
    assert ": 40.0% after update 4." in progress.summary(rows[2:], [], config, workdir)


def test_the_console_follows_the_reward_signal(workdir):
    row = {"update": 1, "train/success": 0.0, "train/score": 0.25, "val/success": 0.0, "val/score": 0.5}
    row |= {"train/valid_format": 1.0, "train/mixed_groups": 0.0, "time/total": 1.0}
    by_wins, by_score = load_config("quickstart"), load_config("quickstart", {"reward.signal": "score"})
    assert "score 0.250  val 0.500" in progress.line([row], 1, "score")
    assert "Validation score: 0.500 after update 1." in progress.summary([row], [], by_score, workdir)
    assert "reward.signal=score" in progress.obstacles(row, [], by_wins)[0]
    assert "had the same score" in progress.obstacles(row, [], by_score)[0]


def test_replies_that_are_cut_off_from_the_start_get_a_warning_of_their_own():
    row = {"train/valid_format": 1.0, "train/mixed_groups": 0.5, "train/response_cut": 0.97}
    (warning,) = progress.obstacles(row, [], load_config("quickstart"))
    assert "rollout.max_response_tokens" in warning


def test_loggers_that_fail_or_hang_stop_nothing(workdir, logger, caplog, monkeypatch):
    received, release = [], threading.Event()

    class Flaky:
        def __init__(self, *arguments):
            pass

        def log(self, metrics, update):
            if update < 2:
                raise ConnectionError("down")
            received.append(metrics)

    monkeypatch.setattr(loggers, "CLOSING_SECONDS", 1.0)
    makers = {"stuck": lambda *_: release.wait(), "broken": lambda *_: 1 / 0, "flaky": Flaky}
    with loggers.open_loggers(makers, load_config("quickstart"), workdir) as send:
        for update in range(3):
            send({"update": update})
    assert received == [{"update": 2}] and caplog.text.count("flaky failed") == 1
    assert "broken failed to start" in caplog.text and "stuck is stuck" in caplog.text
    release.set()


def logged_session(workdir, make, resumed, updates):
    rows = rewind(workdir, resumed)
    with loggers.open_loggers({"mine.py:Logger": make}, load_config("quickstart"), workdir, rows) as send:
        for update in updates:
            workdir.append("metrics.jsonl", b'{"update": %d}\n' % update)
            send({"update": update})


def test_a_logger_gets_the_rows_that_it_missed_once_and_in_order(workdir, logger):
    received, failures = [], [ConnectionError()] * 3

    class Service:
        def __init__(self, *arguments):
            pass

        def log(self, metrics, update):
            if update >= 3 and failures:
                raise failures.pop()
            received.append(update)

    logged_session(workdir, lambda *_: 1 / 0, 0, [0, 1])
    logged_session(workdir, Service, 1, [2, 3, 4, 5])
    assert received == [0, 1, 2, 3, 4, 5]
    logged_session(workdir, lambda *_: 1 / 0, 4, [5, 6])  # Update 5 had no checkpoint.
    logged_session(workdir, Service, 6, [])
    assert received[6:] == [5, 6]


def test_rows_that_a_logger_never_flushed_are_sent_again(workdir, logger):
    flushed = []

    class Buffering:
        def __init__(self, *arguments):
            self.rows = []

        def log(self, metrics, update):
            self.rows.append(update)

        def close(self):
            flushed.extend(self.rows)

    class Killed(Buffering):
        def close(self):
            raise SystemExit

    for make, resumed, updates in [(Buffering, 0, [0, 1]), (Killed, 1, [2, 3]), (Killed, 3, [4]), (Buffering, 4, [5])]:
        logged_session(workdir, make, resumed, updates)
    assert flushed == [0, 1, 2, 3, 4, 5]


def test_wandb_without_its_package_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install wandb"):
        loggers.find_logger("wandb")


@pytest.mark.slow
def test_wandb_gets_the_rows_and_nothing_private_and_a_resume_continues_its_run(tmp_path, logger, caplog, monkeypatch):
    import wandb

    workdir, config = Workdir(tmp_path / "run"), load_config("quickstart", {"model.path": "/home/private/model"})
    with config.unlocked():
        config.env.judge = "http://user:private@127.0.0.1/v1"
    monkeypatch.setattr(sys, "argv", ["train.py", f"--config.env.judge={config.env.judge}"])
    with socket.create_server(("127.0.0.1", 0)) as server:  # Any request would arrive here.
        for name in ("WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.getsockname()[1]}")
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            monkeypatch.setenv(name, str(tmp_path / "wandb"))
        monkeypatch.setenv("WANDB_MODE", "offline")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setattr(loggers, "CLOSING_SECONDS", 300.0)
        for update, value in ((0, 0.123456), (1, 0.654321)):
            with loggers.open_loggers({"wandb": loggers.find_logger("wandb")}, config, workdir) as send:
                send({"update": update, "val/success": value})
        wandb.teardown()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "The logger" not in caplog.text
    files = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{workdir.read_json('run_id.json')['id']}.wandb"] * 2
    assert b"0.123456" in files[0].read_bytes() and b"0.654321" in files[1].read_bytes()
    sent = b"".join(file.read_bytes() for file in [*files, *(tmp_path / "run/wandb").glob("offline-run-*/files/*")])
    assert b"learning_rate" in sent
    assert [x for x in ("private", str(tmp_path), str(ROOT), sys.prefix) if x.encode() in sent] == []


def edited(change):
    record = json.loads(gzip.decompress(RELEASED_LOG.read_bytes()).splitlines()[0])
    change(record)
    return gzip.compress(json.dumps(record).encode())


@pytest.mark.parametrize(
    "content",
    [
        RELEASED_LOG.read_bytes()[:200],
        RELEASED_LOG.read_bytes()[:10] + b"\xff" * 200,
        b"",
        b"not gzip",
        gzip.compress(b"3\n"),
        gzip.compress(b'{"format": 1}\n'),
        edited(lambda record: record.update(turns=[None])),
    ],
    ids=["cut", "bad stream", "empty", "plain", "number", "no fields", "null turn"],
)
def test_a_damaged_episode_log_is_named(workdir, content):
    workdir.write("episodes/000001.jsonl.gz", content)
    with pytest.raises(UserError, match=r"000001\.jsonl\.gz is damaged"):
        read_records(workdir, 1)


def test_other_files_among_the_episodes_are_not_taken_for_updates(workdir, tmp_path):
    (tmp_path / "episodes").mkdir()
    for name in ("000002", "000002 (copy)", "evaluation-valid-update2-x1"):
        shutil.copy(RELEASED_LOG, tmp_path / f"episodes/{name}.jsonl.gz")
    assert saved_updates(workdir) == [2]


def test_an_earlier_releases_episodes_load_from_a_plain_path_without_jax():
    program = f"""
import sys
from pcsd_jax.runs.episode_log import load_episodes
turn = load_episodes({str(RELEASED_LOG.parents[1])!r})[0].turns[0]
assert len(turn.gap) == len(turn.old_logp) == len(turn.response_ids) and not turn.views and "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
