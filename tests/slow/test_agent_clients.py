"""Real clients and agent frameworks against the endpoint, and its ids and log-probs against transformers."""

import importlib.util
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from agent_stage import Stage
from chat_models import write_chat_model
from plain_agents import TOOLS, ask, tagged, user
from transformers import AutoModelForCausalLM, AutoTokenizer

import pcsd_jax as pcsd
from pcsd_jax.episodes import turns_of

pytestmark = pytest.mark.slow

# The Agents SDK uploads traces by default, and LangChain does if the user's shell says so.
QUIET = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING_V2": "false", "HF_HUB_OFFLINE": "1"}


def real_template(name):
    (trl,) = importlib.util.find_spec("trl").submodule_search_locations
    return Path(trl, "chat_templates", f"{name}.jinja").read_text()


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    from http.server import BaseHTTPRequestHandler

    from loopback import loopback_server

    folder = write_chat_model(tmp_path_factory.mktemp("model"), real_template("qwen2_5"))
    # This proxy refuses everything, so a client fails if it goes through a proxy to the endpoint.
    with loopback_server(BaseHTTPRequestHandler) as proxy, pytest.MonkeyPatch.context() as patch:
        proxies = dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), proxy.url)
        for name, value in (QUIET | proxies | {"no_proxy": "", "NO_PROXY": ""}).items():
            patch.setenv(name, value)
        stage = Stage(folder, folder, timeout=300, **{"rollout.max_prompt_tokens": 20_000})
        with stage.actors:
            yield stage


def adds_then_answers(prompt):
    return "It is 579." if "579" in prompt else '<tool_call>{"name":"add", "arguments":{"a":123,"b":456}}</tool_call>'


def assert_one_growing_chat(turns):
    first, second = turns
    so_far = [*first.prompt_ids, *first.response_ids]
    assert second.prompt_ids[: len(so_far)].tolist() == so_far


@pytest.mark.parametrize("streams", [False, True])
def test_the_openai_client(stage, streams):
    def agent(endpoint):
        import openai

        client, messages = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key), [user("Add.")]
        fields = {"model": client.models.list().data[0].id, "messages": messages, "tools": TOOLS}
        while True:
            if streams:
                with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
                    completion = stream.get_final_completion()
            else:
                completion = client.chat.completions.create(**fields)
                type(completion).model_validate(completion.model_dump())
            messages.append(reply := completion.choices[0].message)
            if not reply.tool_calls:
                return reply.content, completion.usage.completion_tokens
            for call in reply.tool_calls:
                total = sum(json.loads(call.function.arguments).values())
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})

    answer, turns = stage.run(agent, adds_then_answers)
    assert answer == ("It is 579.", 11)
    assert_one_growing_chat(turns)


def test_the_openai_client_knows_the_refusals_and_its_retries_are_one_turn(stage):
    import time

    def agent(endpoint):
        import openai

        client, errors = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key), []
        for own, text in ((client, "x" * 30_000), (client.with_options(api_key="wrong"), "?")):
            try:
                own.chat.completions.create(model=endpoint.model, messages=[user(text)])
            except openai.APIStatusError as error:
                errors.append((type(error).__name__, error.code))
        impatient = client.with_options(timeout=0.2, max_retries=8).chat.completions.with_raw_response
        return errors, impatient.create(model=endpoint.model, messages=[user("?")]).retries_taken

    (errors, retries), turns = stage.run(agent, lambda prompt: time.sleep(2) or "Late.")
    assert errors == [("BadRequestError", "context_length_exceeded"), ("AuthenticationError", "invalid_api_key")]
    assert retries > 0 and len(turns) == 1


@pytest.mark.parametrize("streams", [False, True])
def test_the_agents_sdk(stage, streams):
    async def agent(endpoint):
        import agents
        import openai

        @agents.function_tool
        def add(a: int, b: int) -> int:
            return a + b

        client = openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        model = agents.OpenAIChatCompletionsModel(endpoint.model, client)
        adder = agents.Agent("adder", instructions="Use the tool.", tools=[add], model=model)
        if not streams:
            return (await agents.Runner.run(adder, "Add.")).final_output == "It is 579."
        result = agents.Runner.run_streamed(adder, "Add.")
        async for _ in result.stream_events():
            pass
        return result.final_output == "It is 579."

    for episode in stage.play([agent] * 3, adds_then_answers):
        assert episode.won, episode.failure
        assert_one_growing_chat(episode.turns)


@pytest.mark.parametrize("is_async", [False, True])
def test_langgraph(stage, is_async):
    def graph(endpoint):
        from langchain_openai import ChatOpenAI
        from langgraph.graph import START, MessagesState, StateGraph
        from langgraph.prebuilt import ToolNode, tools_condition

        def add(a: int, b: int) -> int:
            """Adds."""
            return a + b

        model = ChatOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, model=endpoint.model).bind_tools([add])
        steps = StateGraph(MessagesState)
        steps.add_node("model", (lambda state: state["messages"]) | model | (lambda reply: {"messages": [reply]}))
        steps.add_node("tools", ToolNode([add]))
        steps.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
        return steps.compile()

    def plain(endpoint):
        return graph(endpoint).invoke({"messages": [user("Add.")]})["messages"][-1].content == "It is 579."

    async def awaiting(endpoint):
        return (await graph(endpoint).ainvoke({"messages": [user("Add.")]}))["messages"][-1].content == "It is 579."

    for episode in stage.play([awaiting if is_async else plain] * 3, adds_then_answers):
        assert episode.won, episode.failure
        assert_one_growing_chat(episode.turns)


def test_smolagents(stage):
    def agent(endpoint):
        import smolagents

        class Add(smolagents.Tool):
            name, description, output_type = "add", "Adds.", "integer"
            inputs = {name: {"type": "integer", "description": "A number."} for name in "ab"}  # noqa: RUF012

            def forward(self, a, b):
                return a + b

        model = smolagents.OpenAIModel(endpoint.model, api_base=endpoint.base_url, api_key=endpoint.api_key)
        return str(smolagents.ToolCallingAgent([Add()], model, verbosity_level=-1).run("Add."))

    def script(prompt):
        return tagged("final_answer", answer="579") if "579" in prompt else tagged(a=123, b=456)

    answer, (_, second) = stage.run(agent, script)
    assert answer == "579" and "Observation:\n579" in stage.text(second.prompt_ids)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink"])
def test_the_trained_ids_and_log_probs_are_those_of_transformers(tmp_path, name):
    import torch

    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
    history = [{"role": "system", "content": "Count."}, user("Add."), {"role": "assistant", "content": ""}]
    history[-1]["tool_calls"] = [call, call]
    history += [{"role": "tool", "content": "3"}] * 2

    def agent(row, endpoint):
        reply = ask(endpoint, history, tools=TOOLS)
        return len(str(ask(endpoint, [*history, reply, user("Again.")], tools=TOOLS))) % 2

    model = write_chat_model(tmp_path, real_template(name), family="qwen3")
    fields = {"model.path": str(model), "env.actors": 1, "rollout.tasks": 1, "rollout.group_size": 2}
    fields |= {"rollout.max_prompt_tokens": 2000, "rollout.max_response_tokens": 6, "rollout.slots": 2}
    config = pcsd.load_config("agent", fields | {"train.old_logp": "recompute", "env.privileged": "{question}"})
    config.env.update(agent=agent, train_data=[{"question": "a"}, {"question": "b"}])
    with pcsd.Trainer(config, jax.devices()[:1]) as trainer:
        episodes = trainer.score(trainer.play())

    tokenizer, reference = AutoTokenizer.from_pretrained(model), AutoModelForCausalLM.from_pretrained(model)
    options = {"tools": TOOLS, "add_generation_prompt": True, "enable_thinking": False}
    for first, second in (episode.turns for episode in episodes):
        assert first.prompt_ids.tolist() == tokenizer.apply_chat_template(history, **options)["input_ids"]
        assert_one_growing_chat((first, second))
        whole = [*history, {"role": "assistant", "content": "@"}, user("Again.")]
        after = tokenizer.apply_chat_template(whole, tokenize=False, **options).partition("@")[2]
        kept = len(first.prompt_ids) + len(first.response_ids) - (first.response_ids[-1] == tokenizer.eos_token_id)
        assert second.prompt_ids[kept:].tolist() == tokenizer(after)["input_ids"]
    for turn in turns_of(episodes):
        with torch.no_grad():
            logits = reference.float()(torch.tensor([[*turn.prompt_ids, *turn.response_ids]])).logits
        logp = logits[0, len(turn.prompt_ids) - 1 : -1, : len(tokenizer)].log_softmax(-1).numpy()
        expected = logp[np.arange(len(logp)), turn.response_ids]
        np.testing.assert_allclose([turn.sampler_logp, turn.old_logp], [expected] * 2, atol=1e-4)
