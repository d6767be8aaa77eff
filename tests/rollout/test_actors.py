import collections
import concurrent.futures
import contextlib
import dataclasses
import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from pcsd_jax.envs.protocol import Observation, Task
from pcsd_jax.errors import Stopped, UserError
from pcsd_jax.rollout.actors import Actors, GameRestarted
from pcsd_jax.rollout.game_server import Move

ECHO = f"{Path(__file__).with_name('faulty_environment.py')}:Echo"


def echo_actors(folder, processes=1, timeout=60.0, threads=1, **options):
    return Actors(ECHO, {"folder": str(folder), **options}, processes, timeout, threads)


def start(actors, key, task_type="echo"):
    actors.start(key, Task(str(key), task_type))
    return actors.result(key).text


def step(actors, key, action):
    actors.act(key, Move(action))
    return actors.result(key).text


def pid_of(actors, key):
    return int(step(actors, key, "pid").rpartition("|")[2])


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("threads", [1, 4])
def test_a_thousand_large_requests_may_be_outstanding(tmp_path, threads):
    keys = [("game", index) for index in range(1000)]
    with echo_actors(tmp_path, processes=2, threads=threads) as actors:
        for key in keys:
            actors.start(key, Task(str(key), "echo"))
            actors.act(key, Move("x" * 5000))
        for key in reversed(keys):
            assert actors.result(key).text == str(key)
            assert actors.result(key).text == f"{key}|{'x' * 5000}"
        assert list(collections.Counter(pid_of(actors, key) for key in keys).values()) == [500, 500]


def test_a_finished_game_is_closed_and_its_key_is_free(tmp_path):
    with echo_actors(tmp_path) as actors:
        start(actors, "a", "leaves a mark")
        with pytest.raises(ValueError, match="no reply pending"):
            actors.result("a")
        with pytest.raises(ValueError, match="already open"):
            start(actors, "a")
        actors.act("a", Move("never read"))
        actors.finish("a")
        assert start(actors, "a") == "a"
        assert (tmp_path / "closed a").exists()


@pytest.mark.parametrize(
    ("fault", "warning"), [("crash", "exit status 9"), ("hang", "no progress for 1 s"), ("raise", "boom")]
)
def test_games_go_on_after_a_failure(tmp_path, caplog, fault, warning):
    with echo_actors(tmp_path, timeout=1.0 if fault == "hang" else 60.0) as actors:
        for key in ("before", "culprit", "after", "idle"):
            start(actors, key)
            step(actors, key, "1")
        actors.act("before", Move("2"))
        actors.act("culprit", Move(f"{fault} once"))
        actors.act("after", Move("2"))
        assert actors.result("after").text == "after|1|2"
        assert actors.result("before").text == "before|1|2"
        assert actors.result("culprit").text == f"culprit|1|{fault} once"
        assert step(actors, "idle", "2") == "idle|1|2"
    assert "the task culprit" in caplog.text and warning in caplog.text


@pytest.mark.parametrize("fault", ["crash", "raise"])
def test_repeated_failure_names_the_task_at_fault(tmp_path, caplog, fault):
    with echo_actors(tmp_path) as actors:
        start(actors, "innocent")
        start(actors, "culprit")
        actors.act("culprit", Move(f"{fault} always"))
        assert step(actors, "innocent", "1") == "innocent|1"
        with pytest.raises(UserError, match="3 times while playing the task culprit") as error:
            actors.result("culprit")
    assert "Traceback" not in str(error.value)
    assert len(caplog.records) == 2 and caplog.text.count("Traceback") == (fault == "raise")


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_an_actor_that_stops_reading_cannot_block_the_trainer(tmp_path, caplog, signal_number):
    with echo_actors(tmp_path, timeout=1.0) as actors:
        start(actors, "probe")
        start(actors, "a")
        pid = pid_of(actors, "probe")
        actors.finish("probe")
        step(actors, "a", "1")
        os.kill(pid, signal_number)
        assert step(actors, "a", "x" * 500_000) == "a|1|" + "x" * 500_000
        assert not psutil.pid_exists(pid)
    assert "Replacing an actor" in caplog.text


def test_time_spent_elsewhere_is_not_a_hang(tmp_path, caplog):
    with echo_actors(tmp_path, timeout=0.5) as actors:
        start(actors, "a")
        actors.act("a", Move("1"))
        time.sleep(0.6)
        assert actors.result("a").text == "a|1"
    assert not caplog.records


def test_a_replay_that_goes_differently_is_an_error(tmp_path):
    with echo_actors(tmp_path) as actors:
        start(actors, "a")
        pid_of(actors, "a")
        with pytest.raises(UserError, match="task a went differently when it was replayed, at step 1"):
            step(actors, "a", "crash once")


def test_a_user_error_comes_through_as_it_is(tmp_path, caplog):
    with echo_actors(tmp_path) as actors:
        start(actors, "a")
        with pytest.raises(UserError, match=r"^Fix your data\.$"):
            step(actors, "a", "refuse always")
    assert not caplog.records


@pytest.mark.parametrize(
    ("fault", "message"), [("refuse", r"^Fix your data\.$"), ("raise", "3 times while loading.*boom")]
)
def test_an_environment_that_cannot_load_is_reported(tmp_path, fault, message):
    with echo_actors(tmp_path, fault=fault) as actors, pytest.raises(UserError, match=message):
        start(actors, "a")


def test_actors_ignore_ctrl_c_and_see_no_accelerator(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with echo_actors(tmp_path) as actors:
        start(actors, "a")
        os.kill(pid_of(actors, "a"), signal.SIGINT)
        assert step(actors, "a", "devices").endswith("('cpu', '', False)")
    assert not caplog.records


def test_actors_outlive_the_thread_that_started_them(tmp_path, caplog):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        actors = thread.submit(echo_actors, tmp_path).result()
        start(actors, "a")
    with actors:
        assert [step(actors, "a", "1") for _ in range(100)][-1] == "a" + "|1" * 100
    assert not caplog.records


@pytest.mark.parametrize(("threads", "fault"), [(1, "hang"), (2, "sleep")])
def test_closing_leaves_no_process_and_no_open_file(tmp_path, threads, fault):
    open_files = psutil.Process().num_fds()
    with echo_actors(tmp_path, processes=2, threads=threads) as actors:
        start(actors, "healthy", "leaves a mark")
        start(actors, "stuck")
        pids = [pid_of(actors, key) for key in ("healthy", "stuck")]
        actors.act("stuck", Move(f"{fault} always"))
    assert not any(map(psutil.pid_exists, pids))
    assert psutil.Process().num_fds() <= open_files
    assert (tmp_path / "closed healthy").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can kill a stuck child with its parent")
def test_actors_die_with_a_killed_parent_even_when_stuck(tmp_path):
    script = f"""
from pcsd_jax.envs.protocol import Observation, Task
from pcsd_jax.rollout.actors import Actors, GameRestarted
from pcsd_jax.rollout.game_server import Move
actors = Actors({ECHO!r}, {{"folder": {str(tmp_path)!r}}}, 2, 60)
actors.start(0, Task("0", "echo"))
actors.act(0, Move("hang once"))
actors.result(0), actors.result(0)
"""
    with psutil.Popen([sys.executable, "-c", script]) as parent:
        wait_until((tmp_path / "failed").exists)
        children = parent.children()
        parent.kill()
    assert len(children) == 2
    wait_until(lambda: all(is_gone(child.pid) for child in children))


def test_observations_arrive_with_plain_types_and_valid_text(tmp_path):
    with echo_actors(tmp_path) as actors:
        start(actors, "a")
        actors.act("a", Move("numpy"))
        seen = actors.result("a")
        assert json.dumps(dataclasses.astuple(seen)) == '["", "a", ["b", "c"], true, true, true, 0.5, {"n": 2.0}]'
        actors.act("a", Move("surrogates"))
        assert actors.result("a") == Observation("😀", "caf\ufffd", ("\ufffd",))


@pytest.mark.parametrize("oddity", ["nan", "infinity", "no score", "bytes", "nan metric", "text metric"])
def test_an_unusable_observation_names_its_task(tmp_path, oddity):
    with echo_actors(tmp_path) as actors:
        start(actors, "odd one")
        with pytest.raises(UserError, match="The task odd one gave"):
            step(actors, "odd one", oddity)


def test_a_request_to_stop_ends_the_wait_for_a_hung_actor(tmp_path, caplog):
    signals = iter([0, 0, signal.SIGTERM])
    with echo_actors(tmp_path, timeout=20.0) as actors:
        start(actors, "a")
        pid = pid_of(actors, "a")
        actors.act("a", Move("hang always"))
        with pytest.raises(Stopped) as stopped:
            actors.result("a", lambda: next(signals))
    assert stopped.value.signal_number == signal.SIGTERM
    assert not caplog.records and is_gone(pid)  # No time-out passed, and the actor was still ended.


def test_games_that_cannot_be_replayed_start_again(tmp_path):
    with echo_actors(tmp_path, replayable=False) as actors:
        for key in ("culprit", "idle"):
            start(actors, key)
            pid_of(actors, key)  # A replay would give another pid.
        for key, action in (("culprit", "crash once"), ("idle", "too late")):
            with pytest.raises(GameRestarted):
                step(actors, key, action)
            assert actors.result(key).text == key
            assert step(actors, key, "1") == f"{key}|1"
        with pytest.raises(GameRestarted):
            step(actors, "culprit", "crash always")
        actors.result("culprit")
        with pytest.raises(UserError, match="3 times while playing the task culprit"):
            step(actors, "culprit", "crash always")


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_an_exception_restarts_only_its_own_game(tmp_path, caplog, threads, fault):
    with echo_actors(tmp_path, threads=threads, replayable=False) as actors:
        start(actors, "culprit", "leaves a mark")
        start(actors, "innocent")
        pid = pid_of(actors, "innocent")
        with pytest.raises(GameRestarted):
            step(actors, "culprit", f"{fault} once")
        assert actors.result("culprit").text == "culprit"
        assert step(actors, "innocent", "pid") == f"innocent|{pid}|{pid}"
        wait_until((tmp_path / "closed culprit").exists)
    assert len(caplog.records) == 1 and "restarting one game" in caplog.text


def test_a_waiting_game_holds_up_no_other_and_each_keeps_to_one_thread(tmp_path):
    with echo_actors(tmp_path, threads=2) as actors:
        for key in "abc":
            start(actors, key)
        actors.act("a", Move("await go"))
        for _ in range(20):
            thread_names = step(actors, "b", "thread").split("|")[1:]
        assert len(set(thread_names)) == 1
        actors.act("b", Move("await go"))
        wait_until(lambda: len(list(tmp_path.glob("waiting *"))) == 2)
        actors.act("c", Move("1"))
        assert actors.arrived("abc", 0.2) == []  # Both threads are taken.
        (tmp_path / "go").touch()
        wait_until(lambda: actors.arrived("abc", 0.1) == ["a", "b", "c"])


def test_one_thread_is_the_main_thread(tmp_path):
    with echo_actors(tmp_path) as actors:
        start(actors, "a")
        assert step(actors, "a", "thread") == "a|MainThread"


def test_a_hung_thread_is_noticed_while_other_games_answer(tmp_path, caplog):
    with echo_actors(tmp_path, timeout=0.5, threads=2) as actors:
        start(actors, "hung")
        start(actors, "busy")
        actors.act("hung", Move("sleep once"))
        wait_until(lambda: step(actors, "busy", "1") and actors.arrived(["hung"], 0.05))
        assert actors.result("hung").text == "hung|sleep once"
    assert "the task hung, it made no progress" in caplog.text


def test_a_game_that_fails_to_close_costs_only_a_warning(tmp_path, caplog):
    with echo_actors(tmp_path) as actors:
        start(actors, "a", "cannot close")
        start(actors, "b")
        pid = pid_of(actors, "b")
        actors.finish("a")
        assert pid_of(actors, "b") == pid
    assert "Closing a game of the task a raised" in caplog.text
