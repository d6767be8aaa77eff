"""Turns a demonstration into ids: those of the chat template, but with each prompt extending the last, as in RL."""

import functools
import json
import re
from typing import Any

import numpy as np

from pcsd_jax.episodes import Context
from pcsd_jax.errors import UserError
from pcsd_jax.learning.packing import Row
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.chat_template import Messages
from pcsd_jax.supervised.records import Completion, Conversation, Message

_EMPTY_REASONING = re.compile(r"\A\s*<think>\s*</think>\s*")


class Transcriber:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        # Most of a file's rows have the same system prompt and tools.
        self._frame = functools.lru_cache(256)(lambda system, tools: chat.frame(system, json.loads(tools)))
        self._check_role = functools.cache(chat.template.check_role)
        self._end_tokens = [chat.text(np.array([token]), controls=True) for token in chat.end_ids]
        self._end_of_turn = chat.text(np.array([chat.end_of_turn]), controls=True)

    def rows(self, demonstration: Conversation | Completion) -> list[Row]:
        """One row for each reply that is to be learnt."""
        if isinstance(demonstration, Conversation):
            return self._chat_rows(demonstration)
        return [self._plain_row(demonstration)] if demonstration.learnt else []

    def _plain_row(self, plain: Completion) -> Row:
        chat = self._chat
        prompt_ids = np.concatenate(chat.in_context(chat.verbatim(plain.prompt), Context(plain.prefix)))
        if not len(prompt_ids):
            raise UserError("Its prompt is empty. Give it at least one token.")
        is_ended = plain.completion.rstrip().endswith(tuple(self._end_tokens))
        response_ids = chat.verbatim(plain.completion.rstrip() if is_ended else plain.completion)
        if not len(response_ids) or response_ids[-1] not in chat.end_ids:
            response_ids = np.append(response_ids, np.int32(chat.end_of_turn))
        return Row(prompt_ids, response_ids)

    def _chat_rows(self, conversation: Conversation) -> list[Row]:
        parts, learnt = list[np.ndarray](), []  # the chat's ids in parts, and which of the parts are learnt
        before: list[tuple[str, str]] = []  # the messages since the last reply
        for message in conversation.messages:
            if message.role != "assistant":
                before.append((message.role, message.content))
                continue
            if parts:
                asking = self._follow_up(parts[-1], before)
            else:
                opening = self._opening(before, conversation.tools)
                asking = np.concatenate(self._chat.in_context(opening, Context(conversation.prefix)))
            parts += self._chat.written_reply(asking, self._reply(message))
            if message.learnt:
                learnt.append(len(parts) - 1)
            before = []
        # The rows are views of one array, so a chat's memory grows only with its length.
        ids, ends = np.concatenate(parts), np.cumsum([len(part) for part in parts])
        return [Row(ids[: ends[part - 1]], ids[ends[part - 1] : ends[part]]) for part in learnt]

    def _opening(self, messages: Messages, tools: list) -> np.ndarray:
        system = messages[0][1] if messages and messages[0][0] == "system" else ""
        frame = self._frame(system, json.dumps(tools))  # It raises if the template would leave either out.
        if [role for role, _ in messages] == (["system", "user"] if system else ["user"]):
            return self._chat.opening(frame, messages[-1][1])
        if not messages:
            raise UserError("It starts with a reply. Put a system or user message before that.")
        for role, _ in messages[1:]:
            self._check_role(role)
        return self._chat.opening_of(messages, tools)

    def _follow_up(self, reply_ids: np.ndarray, messages: Messages) -> np.ndarray:
        for role, _ in messages:
            self._check_role(role)
        return self._chat.follow_up_of(reply_ids, messages)

    def _reply(self, message: Message) -> str:
        """The reply as the template writes a chat's last one, from its think tags to before its end token."""
        chat, content = self._chat, message.content
        for token in self._end_tokens:  # Some datasets spell one out.
            if content.rstrip().endswith(token) and chat.as_text(token) != token:
                content = content.rstrip().removesuffix(token)
        content = chat.as_text(content)
        fields: dict[str, Any] = {"role": "assistant", "content": content}
        if message.tool_calls:
            fields["tool_calls"] = json.loads(chat.as_text(json.dumps(message.tool_calls, ensure_ascii=False)))
        if message.reasoning:
            fields["reasoning_content"] = chat.as_text(message.reasoning)
        text = chat.template.reply(fields, self._end_of_turn)

        reasoning, closing_tag, _ = content.rpartition("</think>")
        if closing_tag not in text:  # Some templates hide even the last reply's reasoning.
            text = reasoning + closing_tag + text
        return self._following_the_prompts_think_tags(text)

    def _following_the_prompts_think_tags(self, text: str) -> str:
        """A prompt may end with <think>, or with a whole empty block, which not every template writes in a reply."""
        tags = self._chat.template.think_tags
        if text.startswith(tags):
            return text
        if self._chat.opens_think:
            began_in_prompt = "</think>" in text and not text.lstrip().startswith("<think>")
            return tags + text if began_in_prompt else text
        text = _EMPTY_REASONING.sub("", text)
        if text.lstrip().startswith("<think>"):
            raise UserError(
                "A reply in it has reasoning, but this model's prompts already end with an empty <think> block. "
                "Set dialogue.thinking=True, or remove the reasoning."
            )
        return tags + text
