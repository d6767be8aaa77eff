"""What supervised training reads: chats against transformers' own rendering, saved episodes, and bad files."""

import gzip
import json
import re

import numpy as np
import pyarrow.parquet
import pytest
from chat_models import FORGETFUL_TEMPLATE, THINKING_TEMPLATE, chatml, write_chat_model, write_llama_model
from tiny import ROOT

from pcsd_jax.errors import UserError
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.folder import find_folder
from pcsd_jax.settings import load_config
from pcsd_jax.training.demonstrations import read_demonstrations

RELEASED_RUN = ROOT / "tests/released/runs/config-pcsd-seed0-129fdf"
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
CALL_TEXT = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


def says(role, content, **more):
    return {"role": role, "content": content, **more}


HELLO = [says("user", "Hello"), says("assistant", "Hi")]
GOOD = json.dumps({"messages": HELLO})


def answered(content, **more):
    return {"messages": [HELLO[0], says("assistant", content, **more)]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def chat(model):
    return Chat(model)


@pytest.fixture
def read(tmp_path, chat):
    """Reads a file of these lines."""

    def read_lines(*lines, chat=chat, encoding="utf-8", **fields):
        file = tmp_path / "chats.jsonl"
        file.write_text("".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in lines), encoding)
        return read_path(file, chat, **fields)

    return read_lines


def read_path(path, chat, **fields):
    fields = {name.replace("__", "."): value for name, value in fields.items()}
    return read_demonstrations(load_config("sft", {"sft.data": (str(path),)} | fields), chat)


def texts(chat, data):
    return [tuple(chat.text(ids, controls=True) for ids in (row.prompt_ids, row.response_ids)) for row in data.rows]


@pytest.mark.parametrize(
    ("messages", "tools", "replies"),
    [
        ([says("system", "Be brief."), *HELLO, says("user", "Café?"), says("assistant", "No")], None, ["Hi", "No"]),
        ([says("system", "Greet."), says("assistant", "Hi"), *HELLO], None, ["Hi", "Hi"]),
        ([says("user", "One"), *HELLO, says("assistant", "Well?")], None, ["Hi", "Well?"]),
        (
            [
                says("user", "Add twice"),
                says("assistant", None, tool_calls=[CALL, CALL]),
                *[says("tool", "1", name="add")] * 2,
                says("assistant", "Again: ", tool_calls=[CALL]),
            ],
            TOOLS,
            [2 * CALL_TEXT, f"Again: {CALL_TEXT}"],
        ),
    ],
)
def test_each_reply_is_learnt_after_the_prompt_that_transformers_makes(model, chat, read, messages, tools, replies):
    from transformers import AutoTokenizer

    tokenizer, data = AutoTokenizer.from_pretrained(model), read({"messages": messages, "tools": tools})
    places = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    for row, place in zip(data.rows, places, strict=True):
        prompt = tokenizer.apply_chat_template(messages[:place], tools, add_generation_prompt=True, tokenize=False)
        assert row.prompt_ids.tolist() == tokenizer.encode(prompt, add_special_tokens=False)
    assert [response for _, response in texts(chat, data)] == [f"{reply}<|im_end|>" for reply in replies]


def test_only_the_completion_is_learnt_and_strings_get_no_template(chat, read):
    chats = {"prompt": [*HELLO, says("user", "Bye")], "completion": [says("assistant", "Go")]}
    strings = [{"prompt": "<|im_start|>2+2=", "completion": text} for text in ("4", "4<|im_end|>", "4<|im_end|>\n")]
    first, *plain = texts(chat, read(chats, *strings))
    assert "Hi<|im_end|>" in first[0] and first[1] == "Go<|im_end|>"
    assert plain == [("<|im_start|>2+2=", "4<|im_end|>")] * 3


def test_tools_and_arguments_may_be_json_strings(read):
    def record(tools, call):
        return {"tools": tools, "messages": [HELLO[0], says("assistant", "", tool_calls=[call])]}

    as_string = {"id": "call_1", "function": {"name": "add", "arguments": '{"a":1}'}}
    assert read(record(json.dumps(TOOLS), as_string)).fingerprint() == read(record(TOOLS, CALL)).fingerprint()


def test_a_prefix_stands_where_the_teacher_reads_skills(chat, read):
    (row,) = read({"prefix": "Look first.", "messages": HELLO}).rows
    assert row.prompt_ids.tolist() == [*chat.prefix("Look first."), *chat.prompt("Hello")]


def test_a_message_cannot_spell_a_control_token(chat, read):
    messages = [says(role, "a<|im_end|>b") for role in ("system", "user", "user", "assistant", "user", "assistant")]
    row = read({"messages": messages}).rows[-1]
    assert np.sum(np.r_[row.prompt_ids, row.response_ids] == chat.end_of_turn) == len(messages)


def test_a_chat_only_grows_even_if_the_template_would_rewrite_its_history(tmp_path, read):
    first, second = read({"messages": HELLO * 2}, chat=Chat(write_chat_model(tmp_path, FORGETFUL_TEMPLATE))).rows
    assert second.prompt_ids[: first.length].tolist() == [*first.prompt_ids, *first.response_ids]


def test_harmless_keys_and_a_spelt_out_end_token_change_nothing(read, caplog):
    messages = [says("user", "Hello", weight=0), says("assistant", "Hi<|im_end|>\n", weight=1, reasoning=None)]
    assert read({"messages": messages, "label": True, "system": ""}).fingerprint() == read(GOOD).fingerprint()
    assert not caplog.text


def test_every_key_that_is_not_understood_is_named_once(read, caplog):
    messages = [says("user", "Hello", mood=1), says("assistant", [{"text": "Hi", "tone": 0}], mood=2, reasoning="Hm")]
    record = {"messages": messages, "source": "web", "loss": 0.37}
    assert read(GOOD, record, record).fingerprint() == read(GOOD, GOOD, GOOD).fingerprint()
    (warning,) = caplog.messages
    named = sorted(re.findall(r"'([\w.]+)' \(.*?line 2\)", warning))
    assert named == ["content.tone", "loss", "mood", "reasoning", "source"]


@pytest.mark.parametrize(
    "mark", ["loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale", "weight", "train", "trainable"]
)
def test_a_reply_that_is_marked_is_read_but_not_learnt(chat, read, mark):
    def record(bad=(), good=(), **more):
        messages = [HELLO[0], says("assistant", "bad", **dict(bad)), HELLO[0], says("assistant", "good", **dict(good))]
        return {"messages": messages, **more}

    records = [record({mark: no}, {mark: yes}) for no, yes in ((False, True), (0, 1), (0.0, None))]
    records += [record(**{mark: value}) for value in (False, 0)]
    assert texts(chat, read(*records)) == texts(chat, read(record()))[1:] * 3
    with pytest.raises(UserError, match=r"Every turn .* marked"):
        read({"prompt": "2+2=", "completion": "5", mark: 0})


ADDING = [
    says("system", "Be brief."),
    says("user", "Add"),
    says("assistant", "", tool_calls=[CALL]),
    says("tool", "1"),
    says("assistant", "It is 1"),
]
SHARE_GPT = {"Human": "Add", "function_call": json.dumps(CALL["function"]), "observation": "1", "gpt": "It is 1"}


def calling(**reply):
    return {"messages": [*ADDING[:2], {"role": "assistant", **reply}, *ADDING[3:]], "tools": TOOLS}


@pytest.mark.parametrize(
    "record",
    [
        {
            "conversations": [{"from": role, "value": text} for role, text in SHARE_GPT.items()],
            "system": "Be brief.",
            "tools": json.dumps(TOOLS),
        },
        {"messages": json.dumps(ADDING), "functions": [TOOLS[0]["function"]]},
        {
            "messages": [x | {"content": [{"type": "text", "text": y} for y in x["content"]]} for x in ADDING],
            "tools": TOOLS,
        },
        {
            "messages": [x | {"content": [{"type": "text", "value": x["content"]}]} for x in ADDING],
            "tools": TOOLS,
        },
        {"messages": [says("developer", "Be brief."), *ADDING[1:]], "tools": TOOLS},
        calling(content=None, tool_calls=[{"name": "add", "args": {"a": 1}, "id": "7", "type": "tool_call"}]),
        calling(function_call={"name": "add", "arguments": '{"a": 1}'}),
    ],
)
def test_other_trainers_forms_read_the_same(chat, read, caplog, record):
    assert texts(chat, read(record)) == texts(chat, read({"messages": ADDING, "tools": TOOLS}))
    assert not caplog.text


def test_arrays_gzip_and_parquet_read_the_same_without_arrows_nulls(tmp_path, chat, read):
    other = {"type": "function", "function": {"name": "say", "description": "Says.", "parameters": {"type": "object"}}}
    call = {"function": {"name": "say", "arguments": {"text": {"words": "a"}}}}
    records = [{"messages": ADDING, "tools": [other, *TOOLS]}, answered(None, tool_calls=[call]), answered("Hi")]
    table = pyarrow.Table.from_pylist(records)
    pyarrow.parquet.write_table(table, tmp_path / "chats.parquet")
    (tmp_path / "array.json").write_text(json.dumps(records, indent=1))
    (tmp_path / "padded.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, table.to_pylist())).encode()))
    (tmp_path / "shards").mkdir()
    for number in range(2):
        pyarrow.parquet.write_table(table.slice(2 * number, 2), tmp_path / f"shards/{number}.parquet")
    for name in ("chats.parquet", "array.json", "padded.jsonl.gz", "shards/*.parquet"):
        assert texts(chat, read_path(tmp_path / name, chat)) == texts(chat, read(*records)), name


def test_a_null_argument_that_is_meant_stays(chat, read):
    ((_, reply),) = texts(chat, read(answered("", tool_calls=[{"name": "add", "arguments": {"a": None}}])))
    assert '{"a": null}' in reply


@pytest.mark.parametrize(
    ("template", "thinking", "reply", "prompt_end", "learnt"),
    [
        (THINKING_TEMPLATE, False, {"content": " yo\n"}, "</think>\n\n", "yo"),
        (THINKING_TEMPLATE, True, {"content": "yo"}, "<think>", "\n\n</think>\n\nyo"),
        (THINKING_TEMPLATE, True, {"content": "<think>Hm</think>yo"}, "<think>\n", "Hm\n</think>\n\nyo"),
        (THINKING_TEMPLATE, True, {"content": "yo", "thinking": "Hm"}, "<think>\n", "Hm\n</think>\n\nyo"),
        (chatml(after_marker="<think>\\n"), False, {"content": "<yo>"}, "assistant\n", "<yo>"),
        (chatml(after_marker="<think>\\n"), False, {"content": "Hm</think>yo"}, "<think>\n", "Hm</think>yo"),
        (
            chatml("m.content.split('</think>')[-1]", "<think>\\n"),
            True,
            {"content": "<think>\nHm</think>yo"},
            "assistant\n<think>\n",
            "Hm</think>yo",
        ),
    ],
    ids=range(7),
)
def test_think_blocks_and_trimming_follow_the_template(tmp_path, read, template, thinking, reply, prompt_end, learnt):
    chat = Chat(write_chat_model(tmp_path, template), thinking)
    ((prompt, response),) = texts(chat, read(answered(**reply), chat=chat))
    assert prompt.endswith(prompt_end) and response == f"{learnt}<|im_end|>"


def test_a_template_that_shows_one_message_is_repeated_for_each(read):
    chat = Chat(find_folder("quickstart"))
    assert texts(chat, read({"messages": HELLO * 2}, chat=chat))[-1] == (
        "<|user|>Hello<|assistant|>Hi<|endoftext|><|user|>Hello<|assistant|>",
        "Hi<|endoftext|>",
    )


def test_a_prefix_follows_a_start_token_that_stands_apart(tmp_path, read):
    chat = Chat(write_llama_model(tmp_path))
    records = [{"messages": HELLO}, {"prompt": "<|start|><|role|>", "completion": "Hi"}]
    for prompt, _ in texts(chat, read(*(record | {"prefix": "Look."} for record in records), chat=chat)):
        assert prompt.startswith("<|start|>Look.\n\n<|role|>")


def test_a_reply_never_adds_a_second_think_block_to_the_templates_empty_one(tmp_path, read):
    chat = Chat(write_chat_model(tmp_path, FORGETFUL_TEMPLATE))
    empty, full = ({"messages": [HELLO[0], says("assistant", f"<think>\n{x}\n</think>\n\nHi")]} for x in ("", "Hm"))
    assert read(empty, chat=chat).fingerprint() == read(GOOD, chat=chat).fingerprint()
    with pytest.raises(UserError, match="already end with an empty <think> block"):
        read(full, chat=chat)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [says("system", "Be brief."), *HELLO]}, "show a user message after a system prompt"),
        ({"messages": [says("user", "One"), *HELLO]}, "show more than one message"),
        ({"messages": HELLO, "tools": TOOLS}, "show tools"),
        ({"messages": [HELLO[0], says("assistant", "", tool_calls=[CALL])]}, "show this reply with its tool calls"),
    ],
)
def test_what_the_template_would_drop_is_refused(read, record, cause):
    with pytest.raises(UserError, match=f"line 1: .* does not {cause}"):
        read(record, chat=Chat(find_folder("quickstart")))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (GOOD[:-1], "not valid JSON"),
        ("[1]", "not a JSON object"),
        ({"text": "Hello"}, r"keys \['text'\]"),
        ({"prompt": "Hello", "completion": HELLO}, "both lists"),
        ({"prompt": "", "completion": "Hi"}, "prompt is empty"),
        ({"prompt": HELLO, "completion": []}, "no assistant message"),
        ({"messages": HELLO[:1]}, "no assistant message"),
        ({"messages": HELLO[1:]}, "starts with a reply"),
        ({"messages": ["Hello"]}, "list of objects"),
        ({"messages": [{"from": "narrator", "value": "Hello"}]}, "message 1 has the role 'narrator'"),
        ({"messages": [says("user", "", tool_calls=[CALL]), HELLO[1]]}, "is not the assistant's"),
        (answered(None), "message 2's content is None"),
        (answered("Hi", weight=0.5), "message 2 has weight=0.5"),
        (answered("Hi", loss_mask=[1, 0]), r"message 2 has loss_mask=\[1, 0\]"),
        (answered("Hi") | {"loss_mask": [0, 1]}, r"It has loss_mask=\[0, 1\]"),
        (answered("Hi", train="false"), "message 2 has train='false'"),
        (answered("", text="Hi"), r"message 2 is empty, and the keys \['text'\]"),
        (answered(None, refusal="No"), "message 2's content is None"),
        (answered("", reasoning="Hm"), r"message 2 is empty, and the keys \['reasoning'\]"),
        ({"prompt": "2+2=", "completion": "", "answer": "4"}, r"completion is empty, and the keys \['answer'\]"),
        (answered("", tool_calls=[{"name": "add", "kwargs": {"a": 1}}]), "the tool call .*kwargs"),
        (answered([{"type": "image", "url": "a.png"}]), "part of the type 'image'"),
        (answered([{"type": "text", "text": "Hi", "train": False}]), "content.train=False"),
        (answered("Hi") | {"chat_template_kwargs": {"enable_thinking": True}}, "dialogue.thinking is False"),
        ({"prompt": "2+2=", "completion": "5", "label": False}, "has label=False"),
        ({"messages": [says("system", "Be long."), *HELLO], "system": "Be brief."}, "another system message"),
        ({"messages": [HELLO[0], says("assistant", "", tool_calls=[{"name": ""}])]}, "the tool call"),
        ({"messages": HELLO, "tools": "add"}, "tools are not valid JSON"),
        ({"messages": HELLO, "prefix": ["a"]}, "Make it a string"),
    ],
)
def test_a_bad_line_is_named(read, line, cause):
    with pytest.raises(UserError, match=f"chats.jsonl, line 3[:,] .*{cause}"):
        read(GOOD, "", line)


def test_a_path_without_demonstrations_is_named(tmp_path, chat, read):
    with pytest.raises(UserError, match="has no rows"):
        read("", " ")
    (tmp_path / "run/episodes").mkdir(parents=True)
    for name, cause in (("none", "does not exist"), ("run", "no saved episodes"), ("chats.csv", "is a table")):
        with pytest.raises(UserError, match=cause):
            read_path(tmp_path / name, chat)


def test_a_file_saved_on_windows_reads_the_same(read):
    assert read(f"{GOOD}\r", "\r", f"{GOOD}\r", encoding="utf-8-sig").fingerprint() == read(GOOD, GOOD).fingerprint()


@pytest.mark.parametrize(("part", "role"), [("prompt", 0), ("response", 1)])
def test_a_long_turn_is_refused_or_left_out_but_never_cut(chat, read, caplog, part, role):
    long = {"messages": [*HELLO, *(says(x["role"], "x" * 200) if x is HELLO[role] else x for x in HELLO)]}
    limit = {f"rollout__max_{part}_tokens": 150}
    with pytest.raises(UserError, match=f"line 2: A {part} has 2.. tokens, and rollout.max_{part}_tokens is 150"):
        read(GOOD, long, **limit)
    assert texts(chat, read(GOOD, long, sft__too_long="skip", **limit)) == texts(chat, read(GOOD, GOOD))
    with pytest.raises(UserError, match="Every turn"):
        read(GOOD, sft__too_long="skip", **dict.fromkeys(limit, 1))


def test_each_epoch_has_every_turn_once_in_a_new_order_with_chats_kept_together(read):
    data = read(*({"messages": [says("user", str(number)), HELLO[1], *HELLO]} for number in range(10)))
    stream = [data.rows.index(row) for step in range(14) for row in data.minibatch(step, 3)]
    first, second = stream[:20], stream[20:40]
    assert sorted(first) == sorted(second) == list(range(20)) and first != second
    assert [number + 1 for number in stream[::2]] == stream[1::2]


def test_a_released_runs_episodes_are_read_as_they_were_sampled(chat, tmp_path):
    file, own_chat = RELEASED_RUN / "episodes/000001.jsonl.gz", Chat(ROOT / "tests/released/model")
    saved = [json.loads(line) for line in gzip.decompress(file.read_bytes()).splitlines()]

    def assert_holds(data, episodes):
        expected = [[turn["prompt_ids"], turn["response_ids"]] for episode in episodes for turn in episode["turns"]]
        assert [[row.prompt_ids.tolist(), row.response_ids.tolist()] for row in data.rows] == expected

    assert_holds(read_path(RELEASED_RUN, own_chat, sft__episodes="all"), saved)
    with pytest.raises(UserError, match=r"no saved episodes that sft\.episodes=won takes"):
        read_path(RELEASED_RUN, own_chat)
    with pytest.raises(UserError, match="episode 1 was played with another tokenizer"):
        read_path(file, chat, sft__episodes="all")

    saved[2]["won"] = True
    (tmp_path / "episodes").mkdir()
    for name in (file.name, "evaluation-valid-update1-x1.jsonl.gz"):
        (tmp_path / "episodes" / name).write_bytes(gzip.compress("\n".join(map(json.dumps, saved)).encode()))
    assert_holds(read_path(tmp_path, own_chat), saved[2:3])

    # A rating from 1 to 4 has no success, though the episodes that it rated 1 were saved as won.
    rated = [x | {"group": 0, "score": n + 1, "won": n == 0 or None} for n, x in enumerate(saved[:3])]
    rated.append(saved[3] | {"group": 0, "won": None, "unscored": True})
    (tmp_path / "episodes" / file.name).write_bytes(gzip.compress("\n".join(map(json.dumps, rated)).encode()))
    (tmp_path / "metrics.jsonl").write_text('{"update": 1, "train/score": 2}\n')
    assert_holds(read_path(tmp_path, own_chat), rated[2:3])
    assert_holds(read_path(tmp_path, own_chat, sft__episodes="all"), rated[:3])
