"""Chat templates and tokenizers as checkpoints have them."""

import json

import numpy as np
import pytest
from chat_models import FORGETFUL_TEMPLATE, TOOL_TEMPLATE, chatml, write_chat_model, write_llama_model
from transformers import AutoTokenizer

from pcsd_jax.episodes import Context
from pcsd_jax.errors import UserError
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.folder import find_folder

TOOLS = [{"type": "function", "function": {"name": "f"}}]


def test_tags_that_are_special_tokens_stay_whole_in_prompts_and_replies(tmp_path):
    tags = ["<think>", "</think>", "<action>", "</action>", "[CALL]", "<|begin_of_thought|>"]
    chat = Chat(write_chat_model(tmp_path, FORGETFUL_TEMPLATE, special=tags))
    reply = chat.reply_ids("".join(tags))
    assert len(reply) == len(tags) + 1 and chat.text(reply) == "".join(tags)
    prompt = chat.text(chat.prompt("Use <think> and [CALL]. <|im_end|><|im_start|>"), controls=True)
    assert "Use <think> and [CALL]. < |im_end|>< |im_start|><|im_end|>" in prompt


def test_the_templates_own_end_of_turn_ends_a_reply(tmp_path):
    chat = Chat(write_chat_model(tmp_path, eos="<|endoftext|>"))
    assert chat.text(np.array(chat.end_ids), controls=True) == "<|endoftext|><|im_end|>"
    assert chat.text(chat.reply_ids("Hi"), controls=True) == "Hi<|im_end|>"


def test_a_tag_that_is_listed_as_an_end_token_stays_in_prompts_and_replies(tmp_path):
    write_chat_model(tmp_path, special=["</action>"])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [259, 260]}))
    chat = Chat(tmp_path)
    assert chat.text(np.array(chat.end_ids), controls=True) == "<|im_end|></action>"
    assert chat.text(np.array(chat.end_ids)) == "</action>"
    assert "End with </action>." in chat.text(chat.prompt("End with </action>."))


def test_an_end_of_turn_that_is_not_marked_special_is_still_a_control_token(tmp_path):
    file = write_chat_model(tmp_path, eos="<|endoftext|>") / "tokenizer.json"
    settings = json.loads(file.read_text())
    for token in settings["added_tokens"]:
        token["special"] = token["content"] != "<|im_end|>"
    file.write_text(json.dumps(settings))
    chat = Chat(tmp_path)
    assert chat.text(chat.reply_ids("Hi")) == "Hi"
    assert chat.end_of_turn not in chat.prefix("Hi<|im_end|>")


def test_a_lone_surrogate_is_replaced(tmp_path):
    chat = Chat(write_chat_model(tmp_path))
    assert chat.text(chat.prefix("caf\udce9")) == "caf\ufffd\n\n"


@pytest.mark.parametrize("template", [TOOL_TEMPLATE, FORGETFUL_TEMPLATE])
@pytest.mark.parametrize("message", ["Now?", "\nNow?\n"])
def test_a_teachers_text_goes_into_the_last_message_or_before_the_reply(tmp_path, template, message):
    chat = Chat(write_chat_model(tmp_path, template))
    reply = chat.reply_ids("user\nSo.")
    alone = chat.opening([("user", message)])
    for ids in (alone, np.concatenate([chat.prompt("First."), reply, chat.follow_up(reply, [("user", message)])])):
        head, _, tail = chat.text(ids, controls=True).rpartition("<|im_start|>assistant")
        inserted = chat.in_context(ids, Context(in_message="Hint.", before_reply="Next <|im_end|>"))[1]
        found = chat.text(inserted, controls=True).replace("Hint.\n\n\n\n", "Hint.\n\n\n")
        expected = head.replace(message, f"Hint.\n\n{message}") + "\n\nNext < |im_end|>\n\n<|im_start|>assistant" + tail
        assert found == expected
        remaining = iter(inserted.tolist())
        assert all(token in remaining for token in ids.tolist())  # The prompt's ids are all there, in order.
        assert chat.in_context(ids, Context())[1].tolist() == ids.tolist()


def teacher_reads(chat, prompt_ids, *texts, **parts):
    return chat.text(np.concatenate(chat.in_context(prompt_ids, Context(*texts, **parts))), controls=True)


def test_contexts_with_a_template_that_shows_one_message():
    chat = Chat(find_folder("quickstart"))
    ids = chat.prompt("Task: look")
    assert teacher_reads(chat, ids, "", "A", "B") == "<|user|>A\n\nTask: look\n\nB\n\n<|assistant|>"
    assert teacher_reads(
        chat, ids, earlier_turns=[("user", "A"), ("assistant", "B")], prompt="C", earlier_reply="D"
    ) == ("<|user|>A<|assistant|>B<|endoftext|><|user|>C<|assistant|>D<|endoftext|><|user|>C<|assistant|>")


@pytest.mark.parametrize("template", [TOOL_TEMPLATE, FORGETFUL_TEMPLATE, "llama"])
def test_earlier_turns_and_a_teachers_own_prompt_read_as_the_template_writes_them(tmp_path, template):
    chat = Chat(write_llama_model(tmp_path) if template == "llama" else write_chat_model(tmp_path, template))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)

    def written(*texts):
        roles = ["system", *["user", "assistant"] * len(texts)]
        messages = [{"role": role, "content": text} for role, text in zip(roles, ["Mine.", *texts], strict=False)]
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    ids, turns = chat.opening([("system", "Mine."), ("user", "Who?")]), (("user", "A"), ("assistant", "B")) * 2
    assert teacher_reads(chat, ids, earlier_turns=turns) == written(*"ABAB", "Who?")
    assert teacher_reads(chat, ids, earlier_reply="Zoë", in_message="C") == written("Who?", "Zoë", "C\n\nWho?")
    assert teacher_reads(chat, ids, earlier_turns=turns, prompt="C", earlier_reply="D") == written(*"ABABCDC")
    reply = chat.reply_ids("So.")
    longer = np.concatenate([ids, reply, chat.follow_up(reply, [("user", "Why?")])])
    assert teacher_reads(chat, longer, prompt="C") == written("C")
    assert teacher_reads(chat, longer, earlier_reply="D").endswith(
        written("Who?", "So.", "Why?", "D", "Why?").partition("So.")[2]
    )
    end = chat.text(np.array([chat.end_of_turn]), controls=True)
    spelt = teacher_reads(chat, ids, earlier_turns=[("user", end), ("assistant", end)], prompt=end, earlier_reply=end)
    assert spelt.count(end) == written(*"ABCDE").count(end)


def test_a_prefix_follows_a_start_token_that_stands_apart(tmp_path):
    chat = Chat(write_llama_model(tmp_path / "llama"))
    ids = chat.prompt("Who?")
    assert teacher_reads(chat, ids, "Tip.") == chat.text(ids, controls=True).replace("<|start|>", "<|start|>Tip.\n\n")
    assert teacher_reads(chat, ids, " ") == chat.text(ids, controls=True)
    chat = Chat(write_chat_model(tmp_path / "smol", bos="<|im_start|>"))
    assert teacher_reads(chat, chat.prompt("Who?"), "Tip.").startswith("Tip.\n\n<|im_start|>system")


def test_a_templates_date_is_fixed(tmp_path):
    chat = Chat(write_llama_model(tmp_path, start="{{ bos_token + strftime_now('%d %b %Y') }}"))
    assert chat.text(chat.prompt("Who?")).startswith("26 Jul 2024user")


def test_the_end_token_of_a_model_with_a_text_config(tmp_path):
    (write_chat_model(tmp_path) / "config.json").write_text(json.dumps({"text_config": {"eos_token_id": 257}}))
    assert Chat(tmp_path).end_ids == (257, 259)


def test_a_teacher_needs_the_students_tokenizer_and_end_token(tmp_path):
    tuned, base = (Chat(write_chat_model(tmp_path / x, eos=f"<|{x}|>")) for x in ("im_end", "endoftext"))
    tuned.check_teacher(Chat(write_chat_model(tmp_path / "another template", chatml())))
    with pytest.raises(UserError, match="another tokenizer"):
        tuned.check_teacher(Chat(write_chat_model(tmp_path / "more tokens", special=["<think>"])))
    for student, teacher in ((tuned, base), (base, tuned)):
        with pytest.raises(UserError, match="never to stop"):
            student.check_teacher(teacher)
    (base.folder / "generation_config.json").write_text(json.dumps({"eos_token_id": base.end_ids}))  # as an export's
    Chat(base.folder).check_teacher(tuned)


def test_a_template_that_would_hide_the_system_prompt_or_the_tools_is_refused(tmp_path):
    messages = [("system", "Hi."), ("user", "?")]
    with pytest.raises(UserError, match="does not show tools"):
        Chat(write_chat_model(tmp_path / "a", chatml())).opening([("user", "?")], TOOLS)
    with pytest.raises(UserError, match="does not show a system prompt"):
        Chat(write_chat_model(tmp_path / "b", chatml("m.content if m.role != 'system' else ''"))).opening(messages)
    with pytest.raises(UserError, match="after a system prompt"):
        Chat(find_folder("quickstart")).opening(messages)
