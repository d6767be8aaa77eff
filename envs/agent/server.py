"""Speaks OpenAI's chat protocol on loopback: it reads requests, and writes replies and errors."""

import contextlib
import dataclasses
import http.server
import json
import socketserver
import threading
import time
from collections.abc import Callable
from typing import Any

from pcsd_jax.envs.messages import MAX_CHARACTERS, Fields, Message, as_string, read_messages, read_tools
from pcsd_jax.envs.protocol import Call, Move, PromptTooLong, valid_unicode
from pcsd_jax.envs.tool_calls import split_tool_calls
from pcsd_jax.errors import UserError

MODEL, HELPER_MODEL = "policy", "helper"
MAX_BYTES = 6 * MAX_CHARACTERS  # JSON may spell a character with six.
_UNSUPPORTED = ("logit_bias", "logprobs", "functions", "audio")
_IGNORED = ("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "seed")

# This answers one episode's requests. It takes the path, the body, and the number of a retry or "".
Answer = Callable[[str, bytes, str], Fields | list[Fields]]


@dataclasses.dataclass(frozen=True)
class ChatRequest:
    call: Call
    messages: list[Message]
    may_call_tools: bool
    streams: bool
    notes: tuple[str, ...]


def read_request(path: str, body: bytes) -> ChatRequest:
    """Raises a UserError that says what to change."""
    if path != "/v1/chat/completions":
        raise UserError(f"{path:.60} is not served. Use chat completions, as with OpenAIChatCompletionsModel.")
    try:
        given = json.loads(body) if len(body) <= MAX_BYTES else {}
        fields = {name: value for name, value in given.items() if value is not None}
        form = fields.get("response_format", {}).get("type", "text")
    except (AttributeError, RecursionError, ValueError) as error:
        raise UserError("The request is not a JSON object in OpenAI's form. Send one.") from error
    if len(body) > MAX_BYTES or len(str(fields)) > MAX_CHARACTERS:
        raise PromptTooLong(f"The request has over {MAX_CHARACTERS:,} characters. Shorten it.")
    if fields.get("n", 1) != 1:
        raise UserError("A call gets one reply. Leave out n, and call again for each further reply.")
    if form != "text":
        raise UserError("No response_format can be enforced. Leave it out, and ask for JSON in the prompt.")
    if names := [name for name in _UNSUPPORTED if fields.get(name)]:
        raise UserError(f"The parameter {names[0]} is not supported. Leave it out.")
    stop, most = fields.get("stop", []), fields.get("max_completion_tokens", fields.get("max_tokens"))
    if not (most is None or (isinstance(most, int) and most > 0)):
        raise UserError(f"max_tokens is {most!r:.40}. Make it a whole number above 0.")
    sent = fields.get("messages", [])
    for message in sent if isinstance(sent, list) else ():
        if isinstance(message, dict) and message.get("content", "") is None:  # A tool may return None.
            message["content"] = ""
    if not (messages := read_messages(sent)):
        raise UserError("The request has no messages. Give it at least one.")
    privileged = fields.get("privileged")
    call = Call(
        prompt=tuple((x.role, x.content, *x.tool_calls) for x in messages),
        tools=tuple(read_tools(fields)),
        stop=tuple(as_string(x, "A stop string") for x in (stop if isinstance(stop, list) else [stop]) if x != ""),
        max_tokens=most,
        privileged=None if privileged is None else valid_unicode(as_string(privileged, "privileged")),
        is_trained=fields.get("model") != HELPER_MODEL,
    )
    reason = "The run's own settings are used, because the sampler's log-probs must be the policy's."
    notes = tuple(f"The agent sets {name}, which is ignored. {reason}" for name in _IGNORED if name in fields)
    may_call_tools = bool(call.tools) and fields.get("tool_choice") != "none"
    return ChatRequest(call, messages, may_call_tools, bool(fields.get("stream")), notes)


def reply_message(request: ChatRequest, move: Move) -> Message:
    """Takes the reasoning, the stop string and the tool calls out of the reply's content."""
    reasoning = move.reply.removesuffix(move.action).strip().removeprefix("<think>").removesuffix("</think>").strip()
    text = min([move.action, *(move.action.partition(stop)[0] for stop in request.call.stop)], key=len)
    text, calls = split_tool_calls(text, request.call.tools) if request.may_call_tools else (text, [])
    return Message("assistant", text, tuple({"type": "function", "function": call} for call in calls), reasoning)


def completion(request: ChatRequest, move: Move, reply: Message, number: int) -> Fields | list[Fields]:
    """Returns the answer, or a stream's events. No id is random, because some agents write ids into later prompts."""
    message: Fields = {"role": "assistant", "content": reply.content or (None if reply.tool_calls else "")}
    for index, call in enumerate(reply.tool_calls):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        named = {"id": f"call_{number}_{index}", "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(named | ({"index": index} if request.streams else {}))
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    ending = {"index": 0, "finish_reason": "length" if move.is_cut else "tool_calls" if reply.tool_calls else "stop"}
    usage = {"prompt_tokens": move.prompt_tokens, "completion_tokens": len(move.reply_ids)}
    usage["total_tokens"] = sum(usage.values())
    model = MODEL if request.call.is_trained else HELPER_MODEL
    head = {"id": f"chatcmpl-{number}", "created": int(time.time()), "model": model}
    if not request.streams:
        return head | {"object": "chat.completion", "choices": [ending | {"message": message}], "usage": usage}
    head["object"] = "chat.completion.chunk"
    return [
        head | {"choices": [{"index": 0, "finish_reason": None, "delta": message}]},
        head | {"choices": [ending | {"delta": {}}], "usage": usage},
    ]


class Server(socketserver.ThreadingTCPServer):
    """Serves all the episodes of a process, and tells them apart by their keys."""

    daemon_threads, request_queue_size = True, 4096

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}/v1"
        self.episodes: dict[str, Answer] = {}
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Server
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # A client may give up waiting.
            super().handle()

    def do_POST(self) -> None:
        length = self.headers.get("content-length", "")
        body = self.rfile.read(min(int(length), MAX_BYTES + 1)) if length.isdecimal() else b""
        self.close_connection |= self.command == "POST" and str(len(body)) != length  # The rest was not read.
        path = self.path.partition("?")[0]
        answer = self.server.episodes.get(self.headers.get("authorization", "").removeprefix("Bearer "))
        if answer is None:
            self._refuse(401, "invalid_api_key", "The key is wrong, or its episode has ended. Use endpoint.api_key.")
        elif path == "/v1/models":
            models = [{"id": x, "object": "model", "created": 0, "owned_by": "pcsd"} for x in (MODEL, HELPER_MODEL)]
            self._send(200, {"object": "list", "data": models})
        else:
            try:
                self._send(200, answer(path, body, self.headers.get("x-stainless-retry-count", "").lstrip("0")))
            except PromptTooLong as error:  # Some clients know this case by its code, and others by these words.
                self._refuse(400, "context_length_exceeded", f"This model's maximum context length is passed. {error}")
            except UserError as error:
                self._refuse(400, "invalid_request", str(error))

    do_GET = do_POST

    def log_message(self, *arguments: Any) -> None:
        pass

    def _refuse(self, status: int, code: str, message: str) -> None:
        self._send(
            status, {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}
        )

    def _send(self, status: int, answer: Fields | list[Fields]) -> None:
        kind, text = "application/json", json.dumps(answer)
        if isinstance(answer, list):
            kind, text = "text/event-stream", "".join(f"data: {x}\n\n" for x in (*map(json.dumps, answer), "[DONE]"))
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())
