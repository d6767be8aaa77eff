"""Demonstrations, teachers' contexts and tool calls on the real chat templates, of which TRL ships copies."""

import importlib.util
import json
import random
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from chat_models import write_chat_model
from transformers import AutoTokenizer

from pcsd_jax.envs.tool_calls import parse_tool_call
from pcsd_jax.episodes import Context
from pcsd_jax.model.chat import Chat
from pcsd_jax.settings import load_config
from pcsd_jax.training.demonstrations import read_demonstrations

pytestmark = pytest.mark.slow

QWEN_WITH_THINKING = ("qwen3", "qwen3_5_think", "qwen3_5_nothink")
CASES = [(name, False) for name in ("qwen2_5", "llama3", "llama3_1", "llama3_2", *QWEN_WITH_THINKING)]
CASES += [(name, True) for name in QWEN_WITH_THINKING]
MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|begin_of_text|>", "<|eot_id|>"]
MARKERS += ["<|start_header_id|>", "<|end_header_id|>"]
WORDS = ["go", "north", "Zoë", "猫", "12", '"', "<", "{", ".", " ", " ", "  ", "\n", "\n", "\n\n", "\t"]
TYPES = {"place": "string", "steps": "integer", "fast": "boolean", "via": "array"}
PARAMETERS = {"type": "object", "properties": {name: {"type": kind} for name, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "walk", "parameters": PARAMETERS}}]


def text(dice):
    return "".join(dice.choices(WORDS, k=dice.randint(1, 6)))


def call(dice):
    arguments = {"place": text(dice), "steps": dice.randint(0, 99), "fast": dice.random() < 0.5, "via": [text(dice)]}
    arguments = dict(dice.sample(list(arguments.items()), dice.randint(0, 4)))
    return {"type": "function", "function": {"name": "walk", "arguments": arguments}}


def write_model(folder, name):
    """Its tokenizer merges white space across the edges of messages, as the real ones do."""
    (trl,) = importlib.util.find_spec("trl").submodule_search_locations
    template = Path(trl, "chat_templates", f"{name}.jinja").read_text()
    ends = {"eos": "<|eot_id|>", "bos": "<|begin_of_text|>"} if "llama" in name else {}
    write_chat_model(folder, template, MARKERS[3:], **ends)
    tokenizer, dice = tokenizers.Tokenizer(tokenizers.models.BPE()), random.Random(0)
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\s*\n+| ?\w+| ?[^\s\w]+\n*|\s+"), "isolated")
    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, initial_alphabet=as_bytes.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([text(dice) for _ in range(2000)], trainer)
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text("{}")
    return AutoTokenizer.from_pretrained(folder)


def random_chat(dice, name, thinking):
    has_tools = name != "llama3" and dice.random() < 0.5
    messages = [{"role": "system", "content": text(dice)}] * dice.randint(0, 1)
    following = ["user"]
    for _ in range(dice.randint(1, 4)):
        messages += [{"role": role, "content": text(dice)} for role in following]
        reply = {"role": "assistant", "content": text(dice)}
        following = ["user"] * dice.choice([1, 1, 2])
        if has_tools and dice.random() < 0.6:
            count = 1 if "llama" in name else dice.randint(1, 2)
            reply["tool_calls"], following = [call(dice) for _ in range(count)], ["tool"] * count
            reply["content"] *= "llama" not in name and dice.random() < 0.5
        may_reason = thinking or name not in QWEN_WITH_THINKING
        if dice.random() < 0.4 and not ("llama" in name and "tool_calls" in reply):
            reply["content"] = f"<think>{text(dice) * may_reason}</think>{reply['content']}"
        elif thinking and dice.random() < 0.5:
            reply["reasoning_content"] = text(dice)
        messages.append(reply)
    return {"messages": messages, "tools": TOOLS if has_tools else None}


def keeping_earlier_reasoning(template):
    """The template with every reply written as the last one is."""
    for condition in ("loop.index0 > ns.last_query_index", "loop.last or (not loop.last and reasoning_content)"):
        template = template.replace(condition, "true")
    return template


@pytest.mark.parametrize(("name", "thinking"), CASES)
def test_the_learnt_ids_are_those_of_apply_chat_template(tmp_path, name, thinking):
    tokenizer, dice = write_model(tmp_path, name), random.Random(name)
    records = [random_chat(dice, name, thinking) for _ in range(50)]
    (tmp_path / "chats.json").write_text(json.dumps(records))
    config = load_config("sft", {"sft.data": (str(tmp_path / "chats.json"),), "rollout.max_prompt_tokens": 9999})
    rows = iter(read_demonstrations(config, Chat(tmp_path, thinking)).rows)

    for record in records:
        places = [number for number, message in enumerate(record["messages"]) if message["role"] == "assistant"]
        for place in places:
            template = tokenizer.chat_template
            options = {"tools": record["tools"], "enable_thinking": thinking, "date_string": "26 Jul 2024"}
            options["chat_template"] = template if place == places[0] else keeping_earlier_reasoning(template)
            asked = tokenizer.apply_chat_template(record["messages"][:place], add_generation_prompt=True, **options)
            whole = tokenizer.apply_chat_template(record["messages"][: place + 1], **options)["input_ids"]
            row = next(rows)
            assert [*row.prompt_ids, *row.response_ids] == whole[
                : len(whole) - whole[::-1].index(tokenizer.eos_token_id)
            ]
            # Only a last token that merges with the reply moves out of the prompt.
            prompt = asked["input_ids"]
            assert row.prompt_ids.tolist() == (prompt if whole[: len(prompt)] == prompt else prompt[:-1])
    assert next(rows, None) is None


@pytest.mark.parametrize(("name", "thinking"), CASES)
def test_a_teacher_reads_earlier_turns_as_the_template_writes_them(tmp_path, name, thinking):
    tokenizer, chat = write_model(tmp_path, name), Chat(tmp_path, thinking)
    context = Context("Tip.", earlier_turns=(("user", "A"), ("assistant", "B")), prompt="C", earlier_reply="D")
    ids = np.concatenate(chat.in_context(chat.opening([("system", "S"), ("user", "Who?")]), context))
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    messages = [{"role": role, "content": content} for role, content in zip(roles, "SABCDC", strict=True)]
    options = {"enable_thinking": thinking, "date_string": "26 Jul 2024", "add_generation_prompt": True}
    written, start = tokenizer.apply_chat_template(messages, tokenize=False, **options), tokenizer.bos_token or ""
    assert ids.tolist() == tokenizer.encode(f"{start}Tip.\n\n{written.removeprefix(start)}")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "llama3_1", "llama3_2"])
def test_a_teachers_own_prompt_keeps_the_tools(tmp_path, name):
    """Llama 3.1 and 3.2 write them into the first user message."""
    write_model(tmp_path, name)
    chat = Chat(tmp_path)
    for tools in (TOOLS, TOOLS * 2, []):
        students, expected = (chat.opening([("system", "S"), ("user", x)], tools) for x in ("Who?", "Mine."))
        assert chat.in_context(students, Context(prompt="Mine."))[1].tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1"])
def test_a_call_is_read_back_as_the_template_wrote_it(tmp_path, name):
    tokenizer, dice = write_model(tmp_path, name), random.Random(0)
    question = [{"role": "user", "content": "Go."}]
    options = {"tools": TOOLS, "tokenize": False, "enable_thinking": False}
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, **options)
    for made in [call(dice) for _ in range(50)]:
        reply = {"role": "assistant", "content": "", "tool_calls": [made]}
        written = tokenizer.apply_chat_template([*question, reply], **options).removeprefix(prompt)
        action, valid = parse_tool_call(written.partition(tokenizer.eos_token)[0], TOOLS)
        assert valid and json.loads(action) == made["function"]
