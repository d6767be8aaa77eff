"""The player with scripted replies, on the tool-calling example of docs/dialogue.md."""

import dataclasses
import json
import re
import signal
import threading
from pathlib import Path

import pytest
import transformers
from chat_models import ScriptedSampler, write_chat_model
from tiny import ROOT

from pcsd_jax.envs.conformance import check_environment
from pcsd_jax.envs.protocol import Reply, Task, load_environment
from pcsd_jax.episodes import summarise
from pcsd_jax.errors import Stopped, UserError
from pcsd_jax.model.chat import Chat
from pcsd_jax.rollout.actors import Actors
from pcsd_jax.rollout.dialogue import build_dialogue
from pcsd_jax.rollout.player import Player
from pcsd_jax.rollout.task_source import Job, validation_jobs
from pcsd_jax.settings import load_config

EXAMPLE = ROOT / "docs/examples/tools"
ECHO = f"{Path(__file__).with_name('faulty_environment.py')}:Echo"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"))


def player_of(model, script, actors, parser=None, **fields):
    longer = {"rollout.max_prompt_tokens": 2048, "rollout.max_response_tokens": 200}  # Each token is one byte here.
    config, chat = load_config(str(EXAMPLE / "config.py"), longer | fields), Chat(model)
    dialogue = build_dialogue(config, load_environment(config.env.name, {}), chat)
    if parser:
        dialogue.prompt_format = dataclasses.replace(dialogue.prompt_format, parser=parser)
    return Player(config, {"": dialogue}, ScriptedSampler(chat, script), actors)


def as_it_is(reply):
    return reply, True


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call> And on and on."


def half_right(prompt):
    """Looks up the first part, forgets to call a tool, and then reports that part alone."""
    part = re.search(r"stock of (\S+) and", prompt)[1]
    if not (found := re.search(r"<tool_response>\n(.*)", prompt)):
        return call("look_up", part=part)
    return call("report", counts=json.loads(found[1])) if "Hm." in prompt else "Hm."


@pytest.mark.parametrize(("signal_name", "reward"), [("score", 5.0), ("won", 0.0)])
def test_the_example_calls_tools_by_exact_names_and_earns_a_fraction(model, signal_name, reward):
    name = f"{EXAMPLE}/environment.py:Stock"
    environment = load_environment(name, {})
    jobs = validation_jobs(environment.tasks("valid"), 0, 6)
    with Actors({"": (name, {})}, 1, 60) as actors:
        episodes, _ = player_of(model, half_right, actors, **{"reward.signal": signal_name}).play({}, jobs, 1.0)
    assert {(episode.score, episode.won, episode.reward) for episode in episodes} == {(0.5, False, reward)}
    assert any(turn.action != turn.action.lower() for episode in episodes for turn in episode.turns)

    episode, game = episodes[0], environment.open(jobs[0].task)
    assert [(turn.valid_format, turn.admissible, turn.response_cut) for turn in episode.turns] == [
        (True, True, False),
        (False, False, False),
        (True, True, False),
    ]
    part = game.wanted[0]
    messages = [
        {"role": "system", "content": environment.system_prompt},
        {"role": "user", "content": f"{game.goal} The stock list is open."},
        {"role": "assistant", "tool_calls": [{"function": {"name": "look_up", "arguments": {"part": part}}}]},
        {"role": "tool", "content": json.dumps({part: game.stock[part]})},
        {"role": "assistant", "content": "Hm."},
        {"role": "user", "content": game.step("").text},
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    expected = tokenizer.apply_chat_template(messages, tools=list(environment.tools), add_generation_prompt=True)
    assert episode.turns[2].prompt_ids.tolist() == expected["input_ids"]


def test_the_example_keeps_the_protocol():
    check_environment(load_environment(f"{EXAMPLE}/environment.py:Stock", {}))


def test_a_lost_episode_is_played_again_and_counted(model, tmp_path):
    def script(prompt):
        return "crash once" if "<tool_response>" in prompt else "pid"

    jobs = [Job(Task(name, "echo"), 0, (0,)) for name in "ab"]
    with Actors({"": (ECHO, {"folder": str(tmp_path), "replayable": False})}, 1, 60) as actors:
        player = player_of(model, script, actors, as_it_is, **{"env.max_turns": 2})
        episodes, statistics = player.play({}, jobs, 1.0)
    assert statistics["restarted_episodes"] == 2 and statistics["waiting_seconds"] > 0
    for name, episode in zip("ab", episodes, strict=True):
        assert re.fullmatch(rf"{name}\|\d+\|crash once", episode.last_observation)
        assert [turn.observation for turn in episode.turns] == [name, episode.last_observation.rpartition("|")[0]]


def test_a_signal_stops_play_while_an_actor_hangs(model, tmp_path, caplog):
    def script(prompt):
        threading.Timer(0.2, setattr, (player.stop, "requested", signal.SIGTERM)).start()
        return "hang always"

    with Actors({"": (ECHO, {"folder": str(tmp_path)})}, 1, 20) as actors, pytest.raises(Stopped):
        player = player_of(model, script, actors, as_it_is)
        player.play({}, [Job(Task("a", "echo"), 0, (0,))], 1.0)
    assert not caplog.records


def test_with_threads_an_episode_goes_on_while_others_wait(model, tmp_path):
    """The waiting games outnumber twice the slots, and end only after the last game's third turn."""

    def script(prompt):
        return "await go" if "waiter" in prompt else "go" if "|1|1" in prompt else "1"

    jobs = [Job(Task(name, "echo"), 0, (0,)) for name in [*(f"waiter{n}" for n in range(5)), "quick"]]
    with Actors({"": (ECHO, {"folder": str(tmp_path)})}, 2, 10, threads=3) as actors:
        episodes, _ = player_of(model, script, actors, as_it_is, **{"env.max_turns": 3}).play({}, jobs, 1.0)
    expected = [f"waiter{n}" + "|await go" * 3 for n in range(5)]
    assert [episode.last_observation for episode in episodes] == [*expected, "quick|1|1|go"]


def test_a_game_reads_replies_rewards_turns_and_hears_of_the_turn_limit(model, tmp_path):
    def script(prompt):
        return "stop" if "quitter" in prompt and "<tool_response>" in prompt else "on"

    jobs = [Job(Task(name, "judged"), 0, (0,)) for name in ("quitter", "stayer")]
    with Actors({"": (ECHO, {"folder": str(tmp_path)})}, 1, 60) as actors:
        player = player_of(model, script, actors, as_it_is, **{"env.max_turns": 2, "reward.signal": "score"})
        ended, cut = episodes = player.play({}, jobs, 1.0)[0]
    last = ended.turns[-1]
    assert ended.last_observation == repr((last.response, last.response_ids.tolist()))
    assert (cut.last_observation, cut.reward, cut.turns[-1].admissible) == ("judged", -25.0 + 3, False)
    assert [[turn.reward for turn in episode.turns] for episode in episodes] == [[0.5, 0.5], [0.5, 2.5]]
    logged = {name: x for name, x in summarise(episodes, {}).items() if name.startswith("env/")}
    assert logged == {"env/steps": 2, "env/first": 7, "env/judge": 3}


def play_once(model, folder, environment, groups, threads=1):
    """`groups` maps a task's id to its episodes' replies. Each episode has one turn."""
    replies = iter([reply for group in groups.values() for reply in group])
    jobs = [Job(Task(name, "echo"), group, (0,)) for group, name in enumerate(groups) for _ in groups[name]]
    with Actors({"": (ECHO.replace("Echo", environment), {"folder": str(folder)})}, 1, 20, threads) as actors:
        fields = {"env.max_turns": 1, "rollout.max_response_tokens": 20, "reward.signal": "won"}
        return player_of(model, lambda prompt: next(replies), actors, as_it_is, **fields).play({}, jobs, 1.0)[0]


def test_a_failed_episode_is_named_counted_and_lost(model, tmp_path, caplog, short_pauses):
    episodes = play_once(model, tmp_path, "Echo", {"fine": ["1", "2"], "broken": ["raise always", "3"]})
    assert [bool(episode.failure) for episode in episodes] == [False, False, True, False]
    assert "boom" in episodes[2].failure and not episodes[2].turns and episodes[2].won is False
    assert summarise(episodes, {})["failed"] == 1 and "1 of 4 episodes failed" in caplog.text
    assert "'broken'" in caplog.records[-1].getMessage()


def test_if_most_episodes_fail_play_stops_with_the_cause(model, tmp_path, short_pauses):
    with pytest.raises(UserError, match=r"Most episodes failed: 2 of 3.*'broken'.*boom"):
        play_once(model, tmp_path, "Echo", {"fine": ["1"], "broken": ["raise always"] * 2})


def test_a_group_is_scored_in_one_call_without_its_failed_episodes(model, tmp_path, short_pauses):
    groups = {"plain": ["aa", "raise always", "a", "a" * 30], "unsure": ["aa", "a"], "raise": ["a", "aa"]}
    episodes = play_once(model, tmp_path, "GroupJudge", groups)
    assert [episode.score for episode in episodes] == [1, 0, 2, 0, 0, 1, 0, 0]
    assert [episode.reward for episode in episodes] == [10 * episode.score for episode in episodes]
    assert [index for index, episode in enumerate(episodes) if episode.failure] == [1, 6, 7]
    assert [index for index, episode in enumerate(episodes) if episode.unscored] == [4]
    cut = episodes[3]
    assert cut.last_observation == repr(Reply("a" * 20, cut.turns[0].response_ids.tolist(), True))
    means = summarise(episodes, {})
    assert (means["score"], means["score/echo"], means["unscored"], means["failed"]) == (4 / 7, 4 / 7, 1 / 8, 3)
    assert not [name for name in means if "success" in name]


@pytest.mark.parametrize("threads", [1, 4])
def test_async_groups_overlap_and_a_judge_can_use_signals(model, tmp_path, caplog, threads):
    episodes = play_once(model, tmp_path, "GroupJudge", {f"async {n}": ["a", "a"] for n in range(3)}, threads)
    assert [episode.last_observation[:14] for episode in episodes] == ["Reply(text='a'"] * 6 and not caplog.records
