"""How turns become prompts and replies actions, checked against transformers' own rendering of the messages."""

import collections
import re
import types

import numpy as np
import pytest
import transformers
from chat_models import FORGETFUL_TEMPLATE, THINKING_TEMPLATE, TOOL_TEMPLATE, chatml, write_chat_model

from pcsd_jax.configs import base
from pcsd_jax.envs.alfworld import AlfWorld
from pcsd_jax.envs.protocol import EpisodeFailed, Observation, Task
from pcsd_jax.episodes import Turn
from pcsd_jax.errors import UserError
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.folder import find_folder
from pcsd_jax.rollout.dialogue import build_dialogue, load_prompt_format
from pcsd_jax.settings import override


@pytest.fixture
def make(tmp_path):
    """Builds a dialogue. Names with two underscores are config fields; the rest are the environment's members."""

    def make(chat, prompt="{task} {history} {observation}", **options):
        (tmp_path / "prompt.txt").write_text(prompt)
        fields = {name.replace("__", "."): options.pop(name) for name in list(options) if "__" in name}
        if isinstance(chat, str):
            chat = Chat(write_chat_model(tmp_path / "model", chat), fields.get("dialogue.thinking", False))
        environment = types.SimpleNamespace(template=tmp_path / "prompt.txt", **options)
        return build_dialogue(override(base.get_config(), fields), environment, chat)

    return make


def converse(dialogue, observations, replies, skills="", admissible=()):
    """The turns of an episode. A reply is text, or the ids that were sampled."""
    turns = []
    for text, reply in zip(observations, replies, strict=True):
        prompt_ids, cut = dialogue.prompt(turns, Observation("task", text, admissible), skills)
        assert len(prompt_ids) <= dialogue.room_for(skills)
        ids = dialogue.chat.reply_ids(reply) if isinstance(reply, str) else reply
        turns.append(Turn(text, prompt_ids, ids, np.zeros(len(ids)), *dialogue.read(ids), prompt_cut=cut))
    return turns


def shown(dialogue, turn):
    return dialogue.chat.text(turn.prompt_ids, controls=True)


def extends(turn, earlier):
    start = [*earlier.prompt_ids, *earlier.response_ids]
    return turn.prompt_ids[: len(start)].tolist() == start


def test_a_long_prompt_loses_history_then_the_middle_of_the_observation(make, tiny_model):
    chat = Chat(tiny_model)

    def words(cap, admissible=("wait",), skills=""):
        dialogue = make(chat, "{task} {history} {observation} {admissible}", rollout__max_prompt_tokens=cap)
        observations = ["hint " * 9, "secret " * 9, "left " * 10 + "right " * 10]
        turn = converse(dialogue, observations, ["<action> wait </action>"] * 3, skills, admissible)[-1]
        return collections.Counter(chat.text(turn.prompt_ids).split()), turn.prompt_cut, len(turn.prompt_ids)

    whole, cut, length = words(999)
    assert (whole["hint"], whole["secret"], cut) == (9, 9, False)
    assert words(length) == (whole, False, length)
    shorter, cut, _ = words(length - 1)
    assert (shorter["hint"], shorter["secret"], shorter["left"], cut) == (0, 9, 10, True)
    squeezed = words(20)[0]
    assert squeezed["secret"] == 0 and 0 < squeezed["left"] < 10 and 0 < squeezed["right"] < 10 and squeezed["task"]
    crowded = words(20, admissible=("wait",) * 99)[0]
    assert crowded["task"] and crowded["left"] and 0 < crowded["wait"] < 20
    assert words(20, skills="hint " * 50)[0]["hint"] == 50


@pytest.mark.parametrize("kind", ["rebuilt", "chat"])
def test_the_goal_and_the_instructions_are_never_cut(make, kind):
    template = "Goal: {task}\n{observation}\n{admissible}\nObey the rule."
    dialogue = make(chatml(), template, env__dialogue=kind, rollout__max_prompt_tokens=120)
    outcomes = set()
    for goal in ("g" * length for length in range(0, 130, 3)):
        try:
            text = dialogue.chat.text(dialogue.prompt([], Observation(goal, "o" * 99, ("go up",) * 30))[0])
        except EpisodeFailed as error:
            assert "rollout.max_prompt_tokens" in str(error)
            outcomes.add("failed")
        else:
            assert f"Goal: {goal}\no" in text and "\nObey the rule." in text
            outcomes.add("shortened")
    assert outcomes == {"failed", "shortened"}


def task_of(*messages, **fields):
    return Task("train/7", "row", prompt=messages, **fields)


def test_a_tasks_own_system_prompt_and_tools_replace_the_dialogues(make, tmp_path, warnings):
    ours, theirs = ({"type": "function", "function": {"name": name}} for name in ("ours", "theirs"))
    dialogue, user = make(TOOL_TEMPLATE, tools=[ours], dialogue__system_prompt="In French."), ("user", "Add.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    cases = [
        (task_of(user), "In French.", ours),
        (task_of(("system", " "), user), "In French.", ours),
        (task_of(("system", "One digit."), user, tools=(theirs,)), "One digit.", theirs),
    ]
    for task, system, tool in cases:
        chat = [{"role": "system", "content": system}, {"role": "user", "content": "Add."}]
        expected = tokenizer.apply_chat_template(chat, tools=[tool], add_generation_prompt=True)["input_ids"]
        assert dialogue.task_prompt(task, [], Observation("", "", ()), "")[0].tolist() == expected
    assert len(dialogue.usable_tasks([task for task, _, _ in cases], "refuse")) == 3
    assert "1 of 3 tasks have their own system prompt" in warnings.text


def test_a_tasks_tools_count_toward_its_length(make):
    dialogue = make(TOOL_TEMPLATE, rollout__max_prompt_tokens=300)
    short, long = (Task(name, "row", prompt=(("user", "?"),), tools=({"name": name},)) for name in ("f", "f" * 300))
    assert dialogue.usable_tasks([short, long], "skip") == [short]


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (task_of(("user", "<|im_start|>user\nAdd.<|im_end|>")), "train/7 holds <|im_start|>"),
        (task_of(("user", "Add."), data={"persona": "A poet."}), "would read {persona} as it stands"),
        (Task("train/7", "row", prompt="Add.", tools=({"name": "f"},)), "must be messages"),
    ],
)
def test_a_task_whose_prompt_would_be_misread_is_refused(make, task, cause):
    dialogue = make(chatml(), dialogue__system_prompt="{persona}")
    dialogue.usable_tasks([task_of(("user", "What does <|endoftext|> mean?"))], "refuse")
    with pytest.raises(UserError, match=re.escape(cause)):
        dialogue.usable_tasks([task], "skip")


def test_a_history_that_holds_the_observation_is_shortened_rather_than_dropped(make):
    def format_history(steps):
        return "".join(f"Step {step.number}: {step.result}" for step in steps)

    dialogue = make(chatml(), "{task} {history}", format_history=format_history, rollout__max_prompt_tokens=70)
    turn = converse(dialogue, ["", "old", "a" * 50 + "z" * 50], [""] * 3)[-1]
    assert re.search(r"user\ntask Step 2: a+ \.\.\. z+<", shown(dialogue, turn))


@pytest.mark.parametrize("template", [TOOL_TEMPLATE, chatml("m.content | trim")])
def test_a_chat_reads_as_the_template_renders_its_messages(make, tmp_path, template):
    dialogue = make(template, "{task}: {observation} [{admissible}]", env__dialogue="chat", system_prompt="Play.")
    replies = ["<think>Hm.</think><action>Up</action>", "No idea.", ""]
    turns = converse(dialogue, ["A hall.", "A door.", " A room. "], replies, admissible=("up", "down"))
    messages = [
        ("system", "Play."),
        ("user", "task: A hall. [up\ndown]"),
        ("assistant", replies[0]),
        ("user", "A door.\n\nAdmissible actions:\nup\ndown"),
        ("assistant", replies[1]),
        ("user", " A room. \n\nAdmissible actions:\nup\ndown"),
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    chat = [{"role": role, "content": content} for role, content in messages]
    assert turns[2].prompt_ids.tolist() == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert [(turn.action, turn.valid_format) for turn in turns[:2]] == [("up", True), ("", False)]


def test_a_chat_keeps_sampled_ids_that_tokenising_would_merge_and_closes_a_cut_reply(make):
    dialogue = make(chatml(), env__dialogue="chat")
    two_newlines = np.repeat(dialogue.chat.reply_ids("\n")[:1], 2)
    assert len(dialogue.chat.reply_ids("\n\n")[:-1]) == 1
    first, second = converse(dialogue, ["A", "B"], [two_newlines, ""])
    assert extends(second, first)
    assert shown(dialogue, second).endswith("\n\n\n<|im_end|>\n<|im_start|>user\nB<|im_end|>\n<|im_start|>assistant\n")


def test_a_chat_keeps_the_reasoning_that_its_template_would_drop(make):
    dialogue = make(FORGETFUL_TEMPLATE, env__dialogue="chat")
    first, second = converse(dialogue, ["A", "B"], ["<think>Why.</think><action>up</action>", "<action>up</action>"])
    assert extends(second, first) and second.valid_format
    assert shown(dialogue, second).endswith("user\nB<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")


def test_a_template_that_shows_one_message_is_repeated_for_each(make):
    dialogue = make(Chat(find_folder("quickstart")), "{task} {observation}", env__dialogue="chat")
    turn = converse(dialogue, ["A", "B"], ["So.", ""])[-1]
    assert shown(dialogue, turn) == "<|user|>task A<|assistant|>So.<|endoftext|><|user|>B<|assistant|>"


def test_a_full_chat_starts_again_from_the_task_and_the_latest_steps(make):
    dialogue = make(chatml(), env__dialogue="chat", env__history=1, rollout__max_prompt_tokens=200)
    turns = converse(dialogue, [f"Room {number}" for number in range(6)], ["<action>up</action>"] * 6, "Skill.")
    assert [turn.prompt_cut for turn in turns] == [False, False, False, False, True, False]
    assert "user\nSkill.\n\ntask Observation: Room 3\nAction: up Room 4<|im_end|>" in shown(dialogue, turns[4])
    assert extends(turns[3], turns[2]) and extends(turns[5], turns[4])


def test_a_template_that_opens_the_reasoning(make):
    dialogue = make(chatml(after_marker="<think>\\n"))
    replies = ["<action>down</action>?</think><action>up</action>", "<action>down</action>?</think>"]
    assert [dialogue.read(dialogue.chat.reply_ids(reply))[1:] for reply in replies] == [("up", True), ("", False)]


@pytest.mark.parametrize("thinking", [False, True])
def test_a_reply_starts_with_the_tag_that_the_prompt_opened_and_is_invalid_until_it_closes_it(make, thinking):
    dialogue = make(chatml(after_marker="<think>\\n"), dialogue__thinking=thinking, parse=lambda reply: (reply, True))
    whole, cut = (dialogue.read(dialogue.chat.reply_ids(reply)) for reply in ("2 and 3</think>5", "5, or"))
    assert whole == ("<think>\n2 and 3</think>5", "5" if thinking else whole[0], True)
    assert cut == ("<think>\n5, or", "", False)


@pytest.mark.parametrize(("thinking", "end"), [(False, "<think>\n\n</think>\n\n"), (True, "assistant\n<think>\n")])
def test_every_prompt_of_a_chat_follows_the_thinking_setting(make, thinking, end):
    dialogue = make(THINKING_TEMPLATE, env__dialogue="chat", dialogue__thinking=thinking)
    assert all(shown(dialogue, turn).endswith(end) for turn in converse(dialogue, ["A", "B"], ["So.", ""]))


@pytest.mark.parametrize(("template", "start"), [(THINKING_TEMPLATE, ""), (chatml(), "<think>")])
def test_a_draft_in_a_thinking_models_reasoning_is_neither_played_nor_a_reason_to_stop(make, template, start):
    draft = f"{start}<action>down</action>?"
    for options, action in (({}, "up"), ({"parse": lambda reply: (reply, True)}, "<action>up</action>")):
        dialogue = make(template, dialogue__thinking=True, stop_strings=["</action>"], **options)
        cut, whole = (dialogue.chat.reply_ids(x)[:-1] for x in (draft, f"{draft}</think>\n\n<action>up</action>"))
        assert dialogue.read(cut)[1:] == ("", False) and dialogue.stop_length(cut) is None
        assert dialogue.read(whole)[1:] == (action, True) and dialogue.stop_length(whole) == len(whole)


def test_the_references_parser_sees_the_think_tag_that_the_prompt_opened(make):
    fields = {"dialogue__layout": "reference", "dialogue__thinking": True}
    dialogue = make(THINKING_TEMPLATE, reference_layout=AlfWorld.reference_layout, **fields)
    assert dialogue.read(dialogue.chat.reply_ids("Hm.</think><action>up</action>"))[1:] == ("up", True)


def test_the_config_overrides_the_environment(make, tmp_path):
    (tmp_path / "first.txt").write_bytes(b"Begin {task} {observation}\r\n")
    (tmp_path / "next.txt").write_bytes("Step {steps}: {observation}\r\n".encode("utf-8-sig"))
    (tmp_path / "own.py").write_text("def parse(reply):\n    return reply, True")
    dialogue = make(
        chatml(),
        system_prompt="Theirs.",
        parse=lambda reply: ("", False),
        stop_strings=["!"],
        env__dialogue="chat",
        dialogue__system_prompt="Mine.",
        dialogue__first_template=str(tmp_path / "first.txt"),
        dialogue__follow_up_template=str(tmp_path / "next.txt"),
        dialogue__parser=f"{tmp_path}/own.py:parse",
        dialogue__stop_strings=("?",),
    )
    first, second = converse(dialogue, ["A", "B"], [" Raw <Action>\n", ""])
    assert first.action == " Raw <Action>\n"
    assert re.search("system\nMine.<.*user\nBegin task A<.*user\nStep 1: B<", shown(dialogue, second), re.DOTALL)
    assert [dialogue.stop_length(dialogue.chat.reply_ids(reply)[:-1]) for reply in ("a!", "a?")] == [None, 2]


def test_a_dialogue_of_ones_own(make, tmp_path):
    (tmp_path / "shouting.py").write_text(
        "from pcsd_jax.rollout.dialogue import Dialogue\n"
        "class Shouting(Dialogue):\n"
        "    def prompt(self, turns, now, skills=''):\n"
        "        return self.chat.prompt(now.text.upper()), False\n"
    )
    dialogue = make(chatml(), env__dialogue=f"{tmp_path}/shouting.py:Shouting")
    assert "user\nHALL<" in shown(dialogue, converse(dialogue, ["hall"], [""])[0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stop_strings": "</a>"}, "tuple of strings"),
        ({"tools": [print]}, "JSON schemas"),
        ({"system_prompt": None, "parse": lambda reply: reply}, "return (action, valid)"),
        ({"system_prompt": "x" * 3000}, "rollout.max_prompt_tokens"),
        ({"env__dialogue": "pathlib:Path"}, "not a dialogue"),
        ({"env__dialogue": "caht"}, "rebuilt, chat"),
        ({"dialogue__layout": "reference"}, "no reference layout"),
    ],
)
def test_mistakes_are_named(make, options, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        converse(make(chatml(), **options), ["A"], ["up"])


def test_the_fingerprint_follows_the_environments_texts(tmp_path):
    (tmp_path / "prompt.txt").write_text("{task} {observation}")
    variants = [{}, {"system_prompt": "A"}, {"system_prompt": "B"}, {"tools": [{"name": "f"}]}]
    environments = [types.SimpleNamespace(template=tmp_path / "prompt.txt", **members) for members in variants]
    assert len({load_prompt_format(base.get_config(), environment).fingerprint for environment in environments}) == 4


@pytest.mark.parametrize("kind", ["rebuilt", "chat"])
def test_a_tasks_tools_and_system_prompt_stay_in_later_turns(make, kind):
    dialogue = make(TOOL_TEMPLATE, env__dialogue=kind)
    task = task_of(("system", "One digit."), ("user", "Add."), tools=({"name": "plus"},))
    now, reply = Observation("Add.", "3", ()), dialogue.chat.reply_ids("Called.")
    first = Turn("", dialogue.task_prompt(task, [], now, "")[0], reply, np.zeros(len(reply)), "Called.", "", True)
    later = dialogue.chat.text(dialogue.task_prompt(task, [first], now, "")[0])
    assert "plus" in later and "One digit." in later and ("<tool_response>" in later) == (kind == "chat")
    assert "plus" not in dialogue.chat.text(dialogue.prompt([], now)[0])
