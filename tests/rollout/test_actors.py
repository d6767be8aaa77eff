import collections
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

from pcsd_jax.envs.protocol import EpisodeFailed, Observation, Task
from pcsd_jax.errors import Stopped, UserError
from pcsd_jax.rollout.actors import Actors, GameRestarted
from pcsd_jax.rollout.game_server import Move

ECHO = f"{Path(__file__).with_name('faulty_environment.py')}:Echo"


pytestmark = pytest.mark.usefixtures("short_pauses")


def echo_actors(folder, processes=1, timeout=60.0, threads=1, **options):
    return Actors({"": (ECHO, {"folder": str(folder), **options})}, processes, timeout, threads)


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
        actors.act("a", Move("never read"))
        actors.finish("a")
        assert start(actors, "a") == "a"
        assert (tmp_path / "closed a").exists()


@pytest.mark.parametrize(
    ("fault", "warning"), [("crash", "exit status 9"), ("hang", "env.timeout, 1 s"), ("raise", "boom")]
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
    assert "the task 'culprit'" in caplog.text and warning in caplog.text


@pytest.mark.parametrize(("fault", "cause"), [("crash", "exit status 9"), ("raise", "boom")])
def test_a_game_that_always_fails_fails_alone_and_its_error_stays_text(tmp_path, caplog, fault, cause):
    with echo_actors(tmp_path) as actors:
        start(actors, "innocent")
        start(actors, "culprit")
        actors.act("culprit", Move(f"{fault} always"))
        with pytest.raises(EpisodeFailed, match=f"4 tries.*{cause}") as error:
            actors.result("culprit")
        assert step(actors, "innocent", "1") == "innocent|1"
    assert len(caplog.records) == 1 and caplog.text.count("Traceback") == (fault == "raise")
    assert "\x1b" not in caplog.records[0].getMessage() + str(error.value)


def test_the_tries_outlast_a_judge_that_is_away_for_a_second(tmp_path, monkeypatch):
    monkeypatch.undo()
    with echo_actors(tmp_path) as actors:
        start(actors, "a")
        assert step(actors, "a", "outage") == "a|outage"


def test_waiting_for_a_thread_does_not_count_as_a_games_time(tmp_path, caplog):
    """A step takes a quarter of the time-out, and the last game waits for twice the time-out."""
    with echo_actors(tmp_path, timeout=1.0, threads=16) as actors:
        for key in range(128):
            start(actors, key)
        for key in range(128):
            actors.act(key, Move("slow"))
        assert [actors.result(key).text for key in range(128)] == [f"{key}|slow" for key in range(128)]
    assert not caplog.records


def test_a_crash_is_not_charged_to_the_games_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("pcsd_jax.rollout.actors.PAUSES", ())  # One failure is then a game's last.
    with echo_actors(tmp_path, threads=4) as actors:
        for key in ("a", "b", "c", "culprit"):
            start(actors, key)
        for key in "abc":
            actors.act(key, Move("await go"))
        actors.act("culprit", Move("crash beside others"))
        with pytest.raises(EpisodeFailed, match="exit status 9"):
            actors.result("culprit")
        assert [actors.result(key).text for key in "abc"] == [f"{key}|await go" for key in "abc"]


def test_a_games_children_end_on_sigterm_and_none_outlives_the_actor(tmp_path):
    with echo_actors(tmp_path) as actors:
        start(actors, "a")
        assert step(actors, "a", "end children") == "a|(-15, -15)"
        orphan = int(step(actors, "a", "leave a child").rpartition("|")[2])
        assert not is_gone(orphan)
    assert is_gone(orphan) or sys.platform != "linux"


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
    assert "An actor is being replaced" in caplog.text


def test_time_spent_elsewhere_is_not_a_hang(tmp_path, caplog):
    with echo_actors(tmp_path, timeout=0.5) as actors:
        start(actors, "a")
        actors.act("a", Move("1"))
        time.sleep(0.6)
        assert actors.result("a").text == "a|1"
    assert not caplog.records


def test_a_replay_that_goes_differently_starts_again(tmp_path, caplog):
    with echo_actors(tmp_path) as actors:
        start(actors, "a")
        pid_of(actors, "a")
        with pytest.raises(GameRestarted):
            step(actors, "a", "crash once")
        assert actors.result("a").text == "a"
    assert "went differently" in caplog.text


def test_a_user_error_comes_through_as_it_is(tmp_path, caplog):
    with echo_actors(tmp_path) as actors:
        start(actors, "a")
        with pytest.raises(UserError, match=r"^Fix your data\.$"):
            step(actors, "a", "refuse always")
    assert not caplog.records


@pytest.mark.parametrize(
    ("fault", "message"), [("refuse", r"^Fix your data\.$"), ("raise", "4 times before it could play.*boom")]
)
def test_an_environment_that_cannot_load_is_reported(tmp_path, fault, message):
    with echo_actors(tmp_path, fault=fault) as actors, pytest.raises(UserError, match=message):
        start(actors, "a")


def test_actors_are_out_of_reach_of_ctrl_c_and_see_no_accelerator(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with echo_actors(tmp_path) as actors:
        start(actors, "a")
        assert os.getsid(pid_of(actors, "a")) != os.getsid(0)
        assert step(actors, "a", "devices").endswith("('cpu', '', False)")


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


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can adopt orphans")
def test_stuck_actors_and_their_children_die_with_a_killed_trainer(tmp_path):
    script = f"""
from pcsd_jax.envs.protocol import Observation, Task
from pcsd_jax.rollout.actors import Actors, GameRestarted
from pcsd_jax.rollout.game_server import Move
actors = Actors({{"": ({ECHO!r}, {{"folder": {str(tmp_path)!r}}})}}, 2, 60)
actors.start(0, Task("0", "echo"))
actors.act(0, Move("leave a child"))
actors.act(0, Move("hang once"))
actors.result(0), actors.result(0), actors.result(0)
"""
    with psutil.Popen([sys.executable, "-c", script]) as parent:
        wait_until((tmp_path / "failed").exists)
        wait_until(lambda: len(parent.children(recursive=True)) == 5)  # Each actor has a supervisor.
        children = parent.children(recursive=True)
        parent.kill()
    wait_until(lambda: all(is_gone(child.pid) for child in children))


def test_observations_arrive_with_plain_types_and_valid_text(tmp_path):
    with echo_actors(tmp_path) as actors:
        start(actors, "a")
        actors.act("a", Move("numpy"))
        seen = actors.result("a")
        assert (
            json.dumps(dataclasses.astuple(seen))
            == '["", "a", ["b", "c"], true, true, true, 0.5, {"n": 2.0}, 0.0, null, []]'
        )
        actors.act("a", Move("surrogates"))
        assert actors.result("a") == Observation("😀", "caf\ufffd", ("\ufffd",))


@pytest.mark.parametrize("oddity", ["nan", "infinity", "nan reward", "bytes", "nan metric", "text metric"])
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
        for _ in range(2):
            with pytest.raises(GameRestarted):
                step(actors, "culprit", "crash always")
            actors.result("culprit")
        with pytest.raises(EpisodeFailed, match="4 tries"):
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
    assert len(caplog.records) == 1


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
    assert "gave no answer" in caplog.text


def test_a_game_that_fails_to_close_costs_only_a_warning(tmp_path, caplog):
    with echo_actors(tmp_path) as actors:
        start(actors, "a", "cannot close")
        start(actors, "b")
        pid = pid_of(actors, "b")
        actors.finish("a")
        assert pid_of(actors, "b") == pid
    assert "Closing a game raised" in caplog.text
