"""The reference's layout and parser, against prompts recorded from its own code."""

import dataclasses
import json
import re

import pytest

from pcsd_jax.configs import base
from pcsd_jax.envs.alfworld import AlfWorld
from pcsd_jax.envs.protocol import Observation
from pcsd_jax.envs.webshop import WebShop, format_page
from pcsd_jax.errors import UserError
from pcsd_jax.rollout.dialogue import load_prompt_format

ENVIRONMENTS = {"alfworld": AlfWorld, "webshop": WebShop}


def wording_of(environment, first="", later=""):
    config = base.get_config()
    config.dialogue.update(layout="reference", first_template=str(first))
    config.env.template = str(later)
    return load_prompt_format(config, environment)


def as_we_observe(step, goal):
    """What our environments make of the original's output."""
    if "admissible" in step:
        text = step["observation"].partition("Your task is to:")[0].removeprefix("-= Welcome to TextWorld, ALFRED! =-")
        return Observation(goal, text.strip(), tuple(x for x in step["admissible"] if x != "help"))
    clicks = [f"click[{label}]" for label in step["clickables"] if label != "search"]
    search = ["search[<your query>]"] if step["has_search_bar"] else []
    return Observation(goal, step["observation"].partition(f"{goal} [SEP] ")[2], (*search, *clicks))


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_every_recorded_prompt_and_reply(name, expected_dir, tmp_path):
    recorded = json.loads((expected_dir / "reference_prompts.json").read_text())[name]
    for kind, text in recorded["templates"].items():
        (tmp_path / kind).write_text(text)
    wording = wording_of(ENVIRONMENTS[name], tmp_path / "first", tmp_path / "later")
    for case in recorded["replies"]:
        assert wording.parser(case["reply"]) == (case["action"], case["valid"])

    for episode in recorded["episodes"]:
        message, steps = wording.message, episode["steps"]
        observations = [as_we_observe(step, episode["task"]) for step in steps]
        if episode["name"] == "page without the goal":  # Our shop has no such page, so these are the original's.
            observations = [
                dataclasses.replace(x, text=y["observation"]) for x, y in zip(observations, steps, strict=True)
            ]
            layout = dataclasses.replace(WebShop.reference_layout, format_observation=lambda *x: format_page(*x[:2]))
            original_shop = type("OriginalShop", (), {"reference_layout": layout})
            message = wording_of(original_shop, tmp_path / "first", tmp_path / "later").message
        past = []
        for number, (step, now) in enumerate(zip(steps, observations, strict=True)):
            if number:
                assert wording.parser(step["reply"]) == (step["action"], step["valid"])
                past.append((observations[number - 1].text, step["action"]))
            assert message(number, past[max(number - episode["history_length"], 0) :], now) == step["prompt"]


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_the_bundled_templates_have_the_references_slots_in_its_order(name):
    templates = wording_of(ENVIRONMENTS[name]).texts
    first, later = (re.findall(r"\{(\w+)\}", templates[x]) for x in ("dialogue.first_template", "env.template"))
    last = ["current_observation", "admissible_actions" if name == "alfworld" else "available_actions"]
    assert later == ["task_description", "step_count", "history_length", "action_history", "current_step", *last]
    assert first == (last if name == "alfworld" else ["task_description", *last])


def test_templates_read_the_same_however_they_were_saved(tmp_path):
    text = "\nCafé {{x}}\n{current_observation} {admissible_actions}\n"
    (tmp_path / "prompts.py").write_text(f'TEXT = """{text}"""')
    (tmp_path / "windows.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "pasted.txt").write_bytes((text.strip() + "\n\n\n").encode("utf-8"))
    for source in ("prompts.py:TEXT", "windows.txt", "pasted.txt"):
        wording = wording_of(AlfWorld, tmp_path / source, tmp_path / source)
        assert wording.message(3, [], Observation("", "{a}", ("up",))) == "\nCafé {x}\n{a} 'up'\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{task} {observation}", "unknown slot {task}"),
        ("{current_observation} {available_actions}", "unknown slot {available_actions}"),
        ("{current_observation} {", "stray brace"),
        ("{task_description}", "no {current_observation} slot"),
        ("{current_observation} {action_history}", "unknown slot {action_history}"),
    ],
)
def test_a_bad_template_is_refused_at_load(tmp_path, text, cause):
    (tmp_path / "prompt.txt").write_text(text)
    with pytest.raises(UserError, match=re.escape(cause)):
        wording_of(AlfWorld, tmp_path / "prompt.txt", tmp_path / "prompt.txt")


def test_one_template_of_the_two_is_refused():
    with pytest.raises(UserError, match="only one was given"):
        wording_of(AlfWorld, later=AlfWorld.reference_layout.later_template)
