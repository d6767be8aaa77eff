import json

import pytest

from pcsd_jax.envs.tool_calls import parse_tool_call

TYPES = {
    "part": {"type": "string"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "count": {"type": "integer"},
    "urgent": {"type": "boolean"},
    "sizes": {"type": "object"},
}
TOOLS = [{"type": "function", "function": {"name": "order", "parameters": {"type": "object", "properties": TYPES}}}]
ARGUMENTS = {"part": "12", "note": " Zoë\n\nsaid so", "count": 12, "urgent": True, "sizes": {"M4": [1, 2]}}


def xml(**texts):
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function=order>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("reply", "arguments"),
    [
        (f"So.\n<tool_call>\n{json.dumps({'name': 'order', 'arguments': ARGUMENTS})}\n</tool_call>", ARGUMENTS),
        (json.dumps({"name": "order", "parameters": ARGUMENTS}), ARGUMENTS),
        ("So.\n\n" + xml(**ARGUMENTS | {"sizes": '{"M4": [1, 2]}'}) + xml(count=1), ARGUMENTS),
        (xml(part="None", note="None", count="many"), {"part": "None", "note": None, "count": "many"}),
        (xml(), {}),
    ],
)
def test_every_form_of_call_gives_the_same_action(reply, arguments):
    action, valid = parse_tool_call(reply, TOOLS)
    assert valid and json.loads(action) == {"name": "order", "arguments": arguments}


@pytest.mark.parametrize(
    "reply",
    ["", "12", "<tool_call>[</tool_call>", "[" * 10**5, xml(count=1)[:-1], xml(count=1).replace("</parameter>", "")],
    ids=range(6),
)
def test_a_broken_call_is_invalid(reply):
    assert parse_tool_call(reply, TOOLS) == ("", False)
