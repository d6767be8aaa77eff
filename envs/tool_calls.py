"""Finds the tool calls in a reply, in whichever form the model's chat template has taught it."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pcsd_jax.envs.protocol import valid_unicode

_TAGGED = re.compile(r"<tool_call>(?:(?!<tool_call>).)*?</tool_call>", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # Qwen3.5's template writes these as Python does.


def parse_tool_call(reply: str, tools: Sequence[Mapping[str, Any]]) -> tuple[str, bool]:
    """The reply's first call as the JSON text {"name": ..., "arguments": {...}}, and whether it has a well-formed one.

    Qwen2.5 and Qwen3 write JSON in <tool_call> tags, Qwen3.5 writes XML there, and Llama 3.1 replies with bare JSON.
    XML has only text, so the schemas in `tools` say which arguments are strings.
    """
    text = reply
    if "<tool_call>" in reply:
        text, closing_tag, _ = reply.partition("<tool_call>")[2].partition("</tool_call>")
        if not closing_tag:
            return "", False
    function = _FUNCTION.fullmatch(text.strip())
    match _xml_call(function[1], function[2], tools) if function else _value(text):
        case {"name": str(name), "arguments": dict(arguments)} | {"name": str(name), "parameters": dict(arguments)}:
            if name:
                # JSON can spell half a character, which no client could send back.
                return valid_unicode(json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)), True
    return "", False


def split_tool_calls(reply: str, tools: Sequence[Mapping[str, Any]]) -> tuple[str, list[dict[str, Any]]]:
    """Returns the reply's other text, and each well-formed call's name and arguments. A malformed one stays text."""
    calls = []
    for text in _TAGGED.findall(reply) or [reply]:
        call, is_valid = parse_tool_call(text, tools)
        if is_valid:
            calls.append(json.loads(call))
            reply = reply.replace(text, "", 1)
    return reply.strip() if calls else reply, calls


def _xml_call(name: str, body: str, tools: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
    functions = [tool.get("function", tool) for tool in tools]
    parameters = {function.get("name"): function.get("parameters") or {} for function in functions}
    schemas = parameters.get(name, {}).get("properties", {})
    arguments, position = {}, 0
    while parameter := _PARAMETER.match(body, position):
        key, text = parameter.groups()
        arguments[key], position = _argument(text, _types(schemas.get(key, {}))), parameter.end()
    return None if body[position:].strip() else {"name": name, "arguments": arguments}


def _argument(text: str, types: set[str]) -> Any:
    value = _value(text)
    return text if "string" in types and not (value is None and "null" in types) else value


def _types(schema: Mapping[str, Any]) -> set[str]:
    """The JSON types that a schema allows."""
    named = schema.get("type", [])
    types = {named} if isinstance(named, str) else set(named)
    types |= {"string" for choice in schema.get("enum", ()) if isinstance(choice, str)}
    return types.union(*map(_types, [*schema.get("anyOf", ()), *schema.get("oneOf", ())]))


def _value(text: str) -> Any:
    """What the text spells, or else the text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _PYTHON_WORDS.get(text.strip(), text)
