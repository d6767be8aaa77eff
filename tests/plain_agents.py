"""Agents for tests, and the chat client that they use, which needs only the standard library."""

import contextlib
import http.client
import json
import urllib.parse

import cloudpickle

ADD = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": ADD}}]


def send(endpoint, body, path="/chat/completions", headers=None):
    """Returns the status and the text of the answer. Without a body the request is a GET."""
    url = urllib.parse.urlsplit(endpoint.base_url)
    with contextlib.closing(http.client.HTTPConnection(url.netloc)) as connection:
        headers = {"authorization": f"Bearer {endpoint.api_key}"} | (headers or {})
        text = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", url.path + path, text, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def post(endpoint, messages, headers=None, **fields):
    messages = [user(messages)] if isinstance(messages, str) else messages
    status, text = send(endpoint, {"model": endpoint.model, "messages": messages} | fields, headers=headers)
    return json.loads(text) | {"status": status}


def ask(endpoint, messages, **fields):
    return post(endpoint, messages, **fields)["choices"][0]["message"]


def user(text):
    return {"role": "user", "content": text}


def tagged(name="add", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def three_calls(row, endpoint):
    """The first call has the row's text, the second none, and the third its own."""
    messages = [user(row["question"])]
    for privileged in (None, "", f"own {row['answer']}"):
        messages += [ask(endpoint, messages, privileged=privileged), user("more")]
    ask(endpoint, "sum up", model=endpoint.helper_model)
    return sum(str(messages).encode()) % 2


def from_the_row(row, endpoint):
    return cloudpickle.loads(row["code"])(endpoint)
