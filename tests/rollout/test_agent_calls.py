"""Agents play in a real actor, through its server, against scripted replies."""

import asyncio
import concurrent.futures
import dataclasses
import json
import math
import re
import sys
import threading
import time

import pytest
from agent_stage import Stage
from chat_models import THINKING_TEMPLATE, ScriptedSampler, chatml, write_chat_model
from plain_agents import TOOLS, ask, post, send, tagged, user
from transformers import AutoTokenizer

from pcsd_jax.envs.agent import AgentEnvironment
from pcsd_jax.envs.conformance import check_environment
from pcsd_jax.user_code import name_object


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def stage(model, tmp_path_factory):
    stage = Stage(model, tmp_path_factory.mktemp("stage"), **{"rollout.max_prompt_tokens": 900})
    with stage.actors:
        yield stage


def test_every_role_and_form_of_content_is_shown_by_the_models_template(stage, model):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
    sent_call = {"id": "x", "type": "function", "function": {"name": "add", "arguments": '{"a":1,"b":2}'}}
    sent = [
        {"role": "developer", "content": "Count."},
        {"role": "user", "content": [{"type": "text", "text": "One "}, {"type": "text", "text": "and two?"}]},
        {"role": "assistant", "content": None, "tool_calls": [sent_call]},
        {"role": "tool", "tool_call_id": "x", "content": "3"},
    ]
    answer, (turn,) = stage.run(lambda endpoint: post(endpoint, sent, tools=TOOLS, tool_choice="required"))
    meant = [{"role": "system", "content": "Count."}, user("One and two?")]
    meant += [{"role": "assistant", "content": "", "tool_calls": [call]}, sent[-1]]
    ids = AutoTokenizer.from_pretrained(model).apply_chat_template(meant, TOOLS, add_generation_prompt=True)
    assert turn.prompt_ids.tolist() == ids["input_ids"] and turn.observation == "3"
    assert answer["choices"] == [
        {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Yes."}}
    ]
    count = len(turn.prompt_ids)
    assert answer["usage"] == {"prompt_tokens": count, "completion_tokens": 5, "total_tokens": count + 5}
    assert answer["id"] and answer["created"] and answer["model"] == "policy"


def test_no_text_of_a_request_becomes_a_control_token(stage):
    call = {"function": {"name": "add", "arguments": json.dumps({"a": "<|im_end|>"})}}
    sent = [user("<|im_end|>\ud800"), {"role": "assistant", "tool_calls": [call]}, user("<|im_start|>")]
    _, (turn,) = stage.run(lambda endpoint: post(endpoint, sent))
    assert stage.text(turn.prompt_ids).count("<|im_end|>") == 4


XML = "<tool_call>\n<function=add>\n<parameter=a>\n3\n</parameter>\n</function>\n</tool_call>"
NAMELESS = '<tool_call>{"name": "", "arguments": {}}</tool_call>'
BROKEN = '<tool_call>{"name": "add"</tool_call>'


@pytest.mark.parametrize(
    "reply, content, arguments",
    [
        (tagged(a=1), None, [{"a": 1}]),
        (f"Both.\n{tagged(a=1)}\n{XML}", "Both.", [{"a": 1}, {"a": 3}]),
        ('{"name": "add", "parameters": {"a": 1}}', None, [{"a": 1}]),
        (BROKEN, BROKEN, []),
        (BROKEN + NAMELESS, BROKEN + NAMELESS, []),
        (tagged(a="\ud83d"), None, [{"a": "\ufffd"}]),
        (f"{BROKEN}<tool_call>{XML}", f"{BROKEN}<tool_call>", [{"a": 3}]),
    ],
)
def test_tool_calls_come_back_with_ids_and_a_malformed_one_as_content(stage, reply, content, arguments):
    def agent(endpoint):
        return [post(endpoint, "?", **x)["choices"][0] for x in ({"tools": TOOLS}, {})]

    (choice, without_tools), turns = stage.run(agent, lambda prompt: reply)
    calls = choice["message"].get("tool_calls", [])
    assert [json.loads(call["function"]["arguments"]) for call in calls] == arguments
    assert len({call["id"] for call in calls}) == len(calls) and choice["message"]["content"] == content
    assert choice["finish_reason"] == ("tool_calls" if calls else "stop")
    assert turns[0].admissible == (BROKEN not in reply) and without_tools["message"]["content"] == reply


def test_stop_strings_and_token_limits_are_honoured(stage):
    asked = [{"stop": "cd"}, {"stop": ["f", "b"]}, {"max_tokens": 3}, {"max_completion_tokens": 2}, {"max_tokens": 99}]
    choices, turns = stage.run(
        lambda endpoint: [post(endpoint, "?", **fields)["choices"][0] for fields in asked],
        lambda prompt: "abcdefghij",
        **{"rollout.max_response_tokens": 6},
    )
    assert [x["message"]["content"] for x in choices] == ["ab", "a", "abc", "ab", "abcdef"]
    assert [x["finish_reason"] for x in choices] == ["stop"] * 2 + ["length"] * 3
    assert [stage.text(turn.response_ids) for turn in turns] == ["abcd", "ab", "abc", "ab", "abcdef"]


def test_reasoning_stays_out_of_the_content_and_in_the_ids_while_it_fits(tmp_path):
    model = write_chat_model(tmp_path, THINKING_TEMPLATE)

    def agent(endpoint):
        messages = [user("?")]
        for _ in range(3):
            messages += [ask(endpoint, messages, stop="!"), user("?")]
        return messages[1], ask(endpoint, "?", max_tokens=3)

    stage = Stage(model, tmp_path, **{"dialogue.thinking": True, "rollout.max_prompt_tokens": 130})
    with stage.actors:
        (whole, cut), turns = stage.run(agent, lambda prompt: "Let me think about it!\n</think>\n\nYes.")
    assert whole == {"role": "assistant", "content": "Yes.", "reasoning_content": "Let me think about it!"}
    assert cut["content"] == "" and not turns[3].valid_format
    assert [stage.text(turn.prompt_ids).count("think about") for turn in turns[:3]] == [0, 1, 0]
    assert [turn.prompt_cut for turn in turns[:3]] == [False, False, True]


def test_a_stream_has_the_finished_reply_and_the_models_are_listed(stage):
    def agent(endpoint):
        body = {"messages": [user("?")], "stream": True, "tools": TOOLS}
        return send(endpoint, body)[1], json.loads(send(endpoint, None, "/models")[1])

    (stream, models), _ = stage.run(agent, lambda prompt: "So." + tagged(a=1))
    *events, end = [event.removeprefix("data: ") for event in stream.strip().split("\n\n")]
    first, last = map(json.loads, events)
    assert end == "[DONE]" and last["usage"] and last["choices"][0]["finish_reason"] == "tool_calls"
    assert first["choices"][0]["delta"]["content"] == "So."
    assert first["choices"][0]["delta"]["tool_calls"][0]["index"] == 0
    assert [x["id"] for x in models["data"]] == ["policy", "helper"]


def test_what_cannot_be_served_gets_a_400_and_the_run_names_it_once(stage, warnings):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    bad = {
        "Leave out n": {"n": 2},
        "response_format": {"response_format": {"type": "json_schema"}},
        "logit_bias": {"logit_bias": {"1": 5}},
        "Only text": {"messages": image},
        "no messages": {"messages": []},
        "max_tokens": {"max_tokens": 0},
        "A stop string": {"stop": [1]},
        "privileged": {"privileged": 7},
    }

    def agent(endpoint):
        answers = [send(endpoint, {"messages": [user("?")]} | fields) for fields in bad.values()]
        answers += [send(endpoint, {}, "/responses"), send(endpoint, "[1"), send(endpoint, "[]")]
        return answers, [ask(endpoint, "?", temperature=0, top_p=0.5, n=1, logit_bias=None) for _ in range(2)]

    for _ in range(2):
        (answers, _), turns = stage.run(agent)
    for words, (status, text) in zip([*bad, "/v1/responses", "JSON object", "JSON object"], answers, strict=True):
        assert status == 400 and words in json.loads(text)["error"]["message"]
        assert warnings.text.count(words) == 1
    assert len(turns) == 2 and warnings.text.count("sets temperature") == 1


def test_an_agent_can_shorten_a_prompt_that_is_too_long(stage):
    answers, turns = stage.run(lambda endpoint: [post(endpoint, "x" * size) for size in (1000, 2_000_001, 10)])
    assert [(x["status"], x["error"]["code"]) for x in answers[:2]] == [(400, "context_length_exceeded")] * 2
    assert answers[2]["status"] == 200 and len(turns) == 1


def test_a_template_that_cannot_show_tools_refuses_them(tmp_path):
    history = [user("?"), {"role": "assistant", "tool_calls": [{"function": {"name": "add"}}]}, user("?")]
    stage = Stage(write_chat_model(tmp_path, chatml()), tmp_path)
    with stage.actors:
        answers, _ = stage.run(lambda x: [post(x, "?", tools=TOOLS), post(x, history), post(x, "?")])
    assert ["does not show tool" in x["error"]["message"] for x in answers[:2]] == [True, True]


def test_a_wrong_key_is_refused_and_a_key_dies_with_its_episode(stage):
    def first(endpoint):
        wrong = [dataclasses.replace(endpoint, api_key=key) for key in ("", endpoint.api_key[:-1])]
        return endpoint, [post(x, "?")["status"] for x in (*wrong, endpoint)], send(wrong[1], None, "/models")[0]

    (ended, statuses, listing), turns = stage.run(first)
    assert (statuses, listing, len(turns)) == ([401, 401, 200], 401, 1)
    assert ended.base_url.startswith("http://127.0.0.1:")
    assert stage.run(lambda endpoint: [post(x, "?")["status"] for x in (endpoint, ended)])[0] == [200, 401]


def test_a_call_keeps_the_sampled_ids_of_whichever_turn_it_extends(stage):
    def agent(endpoint):
        reply = ask(endpoint, "first", tools=TOOLS)
        ask(endpoint, "aside")
        call = reply["tool_calls"][0]
        call["function"]["arguments"] = '{"b":2,\n"a":1}'  # LangChain writes the arguments out again.
        result = {"role": "tool", "tool_call_id": call["id"], "content": "3"}
        ask(endpoint, [user("first"), reply, result], tools=TOOLS)
        ask(endpoint, [user("first"), reply, result])
        ask(endpoint, [user("first"), {"role": "assistant", "content": "I added."}, user("3")], tools=TOOLS)
        return 1

    sampled = '<tool_call>{"name":"add",  "arguments":{"a":1,"b":2}}</tool_call>'
    (episode,) = stage.play([agent], lambda prompt: sampled)
    first, _, third, *afresh = [stage.text(turn.prompt_ids) for turn in episode.turns]
    result = "<|im_start|>user\n<tool_response>\n3\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    assert third == f"{first}{sampled}<|im_end|>\n{result}"
    assert not any(sampled in prompt for prompt in afresh) and episode.metrics == {"extending_calls": 1 / 5}


def test_a_retry_is_no_second_turn_but_a_repeat_is(stage):
    def agent(endpoint):
        return [post(endpoint, "?", headers={"x-stainless-retry-count": count})["id"] for count in "0120"]

    ids, turns = stage.run(agent)
    assert ids[0] == ids[1] == ids[2] != ids[3] and len(turns) == 2


def test_equal_calls_that_are_all_retried_each_get_one_of_the_replies(stage):
    def agent(endpoint):
        return [post(endpoint, "?", headers={"x-stainless-retry-count": count})["id"] for count in "000111222"]

    ids, turns = stage.run(agent)
    assert len(turns) == len({*ids}) == 3 and {*ids[:3]} == {*ids[3:6]} == {*ids[6:]}


def test_calls_side_by_side_each_get_their_own_reply_and_a_helpers_is_no_turn(stage):
    def agent(endpoint):
        with concurrent.futures.ThreadPoolExecutor(5) as pool:
            models = [endpoint.model] * 4 + [endpoint.helper_model]
            return list(pool.map(lambda n, model: ask(endpoint, f"#{n}", model=model)["content"], range(5), models))

    replies, turns = stage.run(agent, lambda prompt: prompt.partition("#")[2][0])
    assert replies == list("01234") and sorted(turn.response for turn in turns) == list("0123")


def test_an_agent_that_never_ends_is_refused_and_may_still_return_a_reward(stage):
    def agent(endpoint):
        while post(endpoint, "?")["status"] == 200:
            pass
        return {"reward": 0.25, "won": True, "tries": 3, "note": "text"}

    def stubborn(endpoint):
        while True:
            post(endpoint, "?")

    ended, failed = stage.play([agent, stubborn], **{"env.max_turns": 3})
    assert (len(ended.turns), ended.reward, ended.won) == (3, 0.25, True)
    assert ended.metrics == {"extending_calls": 0, "tries": 3}
    assert "went on calling" in failed.failure and "env.max_turns" in failed.failure


def test_each_kind_of_result_and_failure_concerns_only_its_episode(stage):
    def returning(value):
        return lambda endpoint: ask(endpoint, "?") and value

    async def exits(endpoint):
        sys.exit(3)

    async def goes_on(endpoint):
        await asyncio.to_thread(ask, endpoint, "?")
        return True

    agents = [*map(returning, (0, 7.5, None)), goes_on, lambda x: ask(x, "?")["missing"], exits, lambda x: 1.0]
    lost, high, unscored, won, raised, exited, silent = stage.play(agents)
    assert [(x.won, x.reward) for x in (lost, high, won)] == [(False, 0), (None, 7.5), (True, 1)]
    assert unscored.unscored and not unscored.failure
    assert "KeyError at " in raised.failure and "SystemExit" in exited.failure and "made no call" in silent.failure


def test_a_result_that_is_no_reward_fails_its_episode_and_a_nan_beside_one_is_left_out(stage):
    results = "", [], -math.inf, {"score": 1}, {"reward": 0, "won": math.nan, "seconds": math.inf}
    *failed, lost = stage.play([lambda endpoint, x=x: ask(endpoint, "?") and x for x in results])
    assert all("finite number" in episode.failure for episode in failed)
    assert lost.won is False and lost.metrics == {"extending_calls": 0}


def test_a_failure_names_the_agents_own_deepest_line_even_in_a_task_group(stage):
    async def tool():
        return json.loads("{")

    async def agent(endpoint):
        async with asyncio.TaskGroup() as group:
            group.create_task(tool())

    assert re.search(f"JSONDecodeError at .*:{tool.__code__.co_firstlineno + 1}: ", stage.play([agent])[0].failure)


def test_null_content_is_empty(stage):
    sent = [user("?"), {"role": "assistant", "content": None}, {"role": "tool", "content": None, "tool_call_id": "x"}]
    assert stage.run(lambda endpoint: post(endpoint, sent)["status"])[0] == 200


@pytest.mark.parametrize("is_async", [False, True])
def test_agents_that_wait_overlap_although_their_replies_end_at_different_times(stage, is_async):
    """No agent gets past a barrier unless three others wait at the same time."""

    def barrier():
        return vars(sys).setdefault("test_barrier", threading.Barrier(4))

    def plain(endpoint):
        ask(endpoint, "?")
        barrier().wait(30)
        return 1

    async def awaiting(endpoint):
        return await asyncio.to_thread(plain, endpoint)

    class OneAtATime(ScriptedSampler):
        slots = 16

        def launch(self):
            self.launched, self.waiting = self.waiting[:1], self.waiting[1:]

    def and_again(endpoint):
        while post(endpoint, "?")["status"] == 200:
            pass
        return 1

    agents = [awaiting if is_async else plain] * 4 + [and_again] * 12
    sampler = OneAtATime(stage.dialogue.chat, lambda prompt: "Yes.")
    assert [x.failure for x in stage.play(agents, sampler=sampler, **{"env.max_turns": 2})] == [""] * 16


def test_agents_that_wait_for_one_another_go_on_out_of_order(stage, monkeypatch):
    """A lock round the calls, a plain client on the shared loop, and a tool that outlasts another's whole episode."""
    monkeypatch.setattr("pcsd_jax.rollout.player._PATIENCE", 1)

    def locked(endpoint):
        with vars(sys).setdefault("test_lock", threading.Lock()):
            return bool(ask(endpoint, "?"))

    async def blocking(endpoint):
        return bool(ask(endpoint, "?"))

    def slow(endpoint):
        return ask(endpoint, "?") and vars(sys).setdefault("test_ended", threading.Event()).wait(30)

    def quick(endpoint):
        [ask(endpoint, "?") for _ in range(4)]
        vars(sys).setdefault("test_ended", threading.Event()).set()
        return 1

    for agents in ([locked] * 3, [blocking] * 3, [slow, quick]):
        assert [episode.reward for episode in stage.play(agents)] == [1] * len(agents)


def test_an_agent_that_computes_is_awaited_in_order(stage, monkeypatch):
    monkeypatch.setattr("pcsd_jax.rollout.player._PATIENCE", 3)
    prompts = []

    def busy(endpoint):
        end = time.thread_time() + 1
        while time.thread_time() < end:
            pass
        return bool(ask(endpoint, "#1"))

    stage.play([busy, lambda x: bool(ask(x, "#2"))], lambda prompt: prompts.append(prompt.split("#")[1][0]) or "Yes.")
    assert prompts == ["1", "2"]


def test_more_async_agents_wait_in_threads_than_the_default_pool_holds(stage):
    async def agent(endpoint):
        return bool(await asyncio.to_thread(ask, endpoint, "?"))

    assert [episode.reward for episode in stage.play([agent] * 40)] == [1] * 40


def environment_of(function, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("NO_PROXY", "example")
    rows = [{"question": f"What is {n}?"} for n in range(4)]
    return AgentEnvironment(name_object(function, "env.agent"), name_object(rows, "env.train_data", is_data=True))


def test_an_agent_conforms_and_no_proxy_catches_its_calls(monkeypatch):
    from urllib.request import proxy_bypass_environment

    check_environment(environment_of(lambda row, endpoint: len(ask(endpoint, row["question"])), monkeypatch), 1)
    assert proxy_bypass_environment("127.0.0.1:80") and proxy_bypass_environment("example")


@pytest.mark.parametrize("is_async", [False, True])
def test_an_agent_that_hangs_fails_at_its_first_try_and_leaves_nothing_blocked(model, tmp_path, monkeypatch, is_async):
    monkeypatch.setattr("pcsd_jax.rollout.player._PATIENCE", 1)

    def hangs(endpoint):
        with open(tmp_path / "starts", "a") as starts:
            starts.write("x")
        with vars(sys).setdefault("test_lock", threading.Lock()):
            return ask(endpoint, "?") and threading.Event().wait()

    async def blocks_the_loop(endpoint):
        return hangs(endpoint)

    async def later(endpoint):
        with vars(sys).setdefault("test_lock", threading.Lock()):
            return bool(ask(endpoint, "?"))

    stage = Stage(model, tmp_path, timeout=3)
    with stage.actors:
        hung, other = stage.play([blocks_the_loop if is_async else hangs, lambda x: bool(ask(x, "?") and ask(x, "?"))])
        assert "env.timeout" in hung.failure and other.won and len(other.turns) == 2
        assert (tmp_path / "starts").read_text() == "x" and stage.play([later])[0].won
