import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pcsd_jax.envs.alfworld import AlfWorld
from pcsd_jax.envs.prompts import Template, parse_response
from pcsd_jax.errors import UserError

VALUES = {
    "task": "boil an egg",
    "steps": 7,
    "history": [("A hall.", "go north"), ("A door.", "")],
    "observation": "A kitchen.",
    "admissible": ["wait", "take egg"],
}


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "prompt.txt").write_bytes(text.encode(encoding))
    return Template.load(tmp_path / "prompt.txt")


def test_every_slot_is_filled(tmp_path):
    template = load(tmp_path, "{task}|{ steps }|{history}|{observation}\r\n{admissible}|{task}\r\n", "utf-8-sig")
    assert template.render(**VALUES) == (
        "boil an egg|7|Observation: A hall.\nAction: go north\nObservation: A door.\nAction: "
        "|A kitchen.\nwait\ntake egg|boil an egg"
    )


def test_other_braces_and_all_values_stay_text(tmp_path):
    template = load(tmp_path, '{"a": {"b": 1}} {} {0} } { {{word}} {task} {observation} {history}')
    values = {**VALUES, "task": r"{observation} \1 \g<0>", "observation": "{{task}} %s", "history": []}
    expected = r'{"a": {"b": 1}} {} {0} } { {word} {observation} \1 \g<0> {{task}} %s none'
    assert template.render(**values) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{task} {observation} {tsak}", "unknown slot {tsak}"),
        ("{Task} {observation}", "unknown slot {Task}"),
        ("{{task}} {observation}", "no {task} slot"),
        ("{task}", "no {observation} slot"),
        ("", "no {task} slot"),
        ("{{ task }} {{ observation }}", "not Jinja. Write {task}"),
        ("{task_description} {current_observation}", "dialogue.layout=reference"),
    ],
)
def test_a_bad_template_is_refused_at_load(tmp_path, text, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        load(tmp_path, text)


def test_the_alfworld_template_shows_everything_in_order():
    prompt = Template.load(AlfWorld.template).render(**VALUES)
    parts = ["boil an egg", "7", "A hall.", "go north", "A kitchen.", "take egg", "<think>", "<action>"]
    assert re.search(".*".join(parts), prompt, re.DOTALL)


@pytest.mark.parametrize(
    ("text", "action", "valid", "valid_with_think_in_prompt"),
    [
        ("<think>hm</think>\n<action> Go To Desk 1\n</action>", "go to desk 1", True, True),
        ("<action>look</action><action>wait</action>", "look", False, True),
        ("</action><think></think><action>look</action>", "look", True, True),
        ("</think><think><action>look</action>", "look", False, True),
        ("<think>hm</think><action></action>", "", True, True),
        ("<think>hm</think><action>look", "", False, False),
        ("<think>hm</think> look", "", False, False),
        ("", "", False, False),
        ("<THINK>hm</Think><Action>Go to shelf 2</ACTION>", "go to shelf 2", True, True),
        ("<think>Maybe <action>wait</action>?</think><action>look</action>", "look", True, True),
        ("<think>I need an <action> tag.</think><action>look</action>", "look", True, True),
        ("<think>Maybe <action>wait</action>?</think>", "", False, False),
        ("<think>a</think><think><action>wait</action></think><action>look</action>", "look", True, True),
        ("<think>a</think><action>look</action><think>b</think><action>wait</action>", "look", True, True),
        ("Maybe <action>wait</action>?</think><action>look</action>", "look", False, True),
        ("<action>look</action><think>Or <action>wait</action>.</think>", "look", True, True),
        ("<think>Never closed. <action>look</action>", "look", False, True),
    ],
)
def test_responses(text, action, valid, valid_with_think_in_prompt):
    assert parse_response(text) == (action, valid)
    assert parse_response(text, think_in_prompt=True) == (action, valid_with_think_in_prompt)


PIECES = st.sampled_from(["<action>", "</action>", "<Action>", "<think>", "<", "action>", " ", "\n", "Go"])
NOISE = st.lists(PIECES | st.text("<>/a{İß\0\r\u2028😀", max_size=3), max_size=12).map("".join)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(NOISE, NOISE)
def test_nothing_in_the_reasoning_or_after_the_action_changes_it(reasoning, afterthought):
    assert parse_response(f"<think>{reasoning}</think><action>Look</action>{afterthought}") == ("look", True)


def test_a_flood_of_open_tags_is_no_action():
    assert parse_response("<think><action>" * 500_000) == ("", False)


def test_an_environments_own_history_gets_numbered_steps_with_their_results(tmp_path):
    class Searching:
        def format_history(self, steps):
            return " ".join(f"{step.number}:{step.observation}>{step.action}>{step.result}" for step in steps)

    (tmp_path / "prompt.txt").write_text("{task} {history}")
    template = Template.load_for(Searching(), tmp_path / "prompt.txt")
    assert template.render(**VALUES) == "boil an egg 6:A hall.>go north>A door. 7:A door.>>A kitchen."
    (tmp_path / "prompt.txt").write_text("{task} {steps}")
    with pytest.raises(UserError, match="never see"):
        Template.load_for(Searching(), tmp_path / "prompt.txt")
