"""Reads what supervised training imitates, turns it into ids, and deals it into mini-batches."""

import functools
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from pcsd_jax.envs.messages import Message
from pcsd_jax.envs.rows import is_csv, is_parquet, read_rows
from pcsd_jax.episodes import Context
from pcsd_jax.errors import UserError
from pcsd_jax.learning.packing import Row
from pcsd_jax.model.chat import Chat
from pcsd_jax.rollout.task_source import ROW_ORDER, shuffled
from pcsd_jax.runs.episode_log import episodes_file, read_episode_file, saved_updates
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.training.records import Completion, Conversation, read_record

_EMPTY_REASONING = re.compile(r"\A\s*<think>\s*</think>\s*")


class Transcriber:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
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
        for message, is_learnt in zip(conversation.messages, conversation.learnt, strict=True):
            if message.role != "assistant":
                before.append((message.role, message.content))
                continue
            if parts:
                asking = self._chat.follow_up(parts[-1], before)
            elif not before:
                raise UserError("It starts with a reply. Put a system or user message before that.")
            else:
                opening = self._chat.opening(before, conversation.tools)
                asking = np.concatenate(self._chat.in_context(opening, Context(conversation.prefix)))
            parts += self._chat.written_reply(asking, self._reply(message))
            if is_learnt:
                learnt.append(len(parts) - 1)
            before = []
        # The rows are views of one array, so a chat's memory grows only with its length.
        ids, ends = np.concatenate(parts), np.cumsum([len(part) for part in parts])
        return [Row(ids[: ends[part - 1]], ids[ends[part - 1] : ends[part]]) for part in learnt]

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


log = logging.getLogger(__name__)

MOST_NAMED_KEYS = 100

Found = tuple[str, list[Row]]  # where a chat stands in the data, and its turns


class Demonstrations:
    """An endless stream of turns. Each epoch shuffles the chats, and keeps a chat's turns together to share pages."""

    def __init__(self, chats: Sequence[Sequence[Row]], seed: int) -> None:
        self._chats, self._seed = chats, seed
        self.rows = [row for chat in chats for row in chat]
        self._epoch = functools.lru_cache(2)(self._shuffled)

    def minibatch(self, step: int, size: int) -> list[Row]:
        """The turns of an optimiser step, counted from 0. No position is carried along, so a resume loses none."""
        places = (divmod(index, len(self.rows)) for index in range(step * size, (step + 1) * size))
        return [self._epoch(epoch)[place] for epoch, place in places]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for chat in self._chats:
            lengths = [(len(row.prompt_ids), len(row.response_ids)) for row in chat]
            # A chat's last turn holds all the earlier ones.
            digest.update(repr(lengths).encode() + chat[-1].paged_ids().tobytes())
        return digest.hexdigest()[:16]

    def _shuffled(self, epoch: int) -> list[Row]:
        order = shuffled(len(self._chats), (ROW_ORDER, self._seed, epoch))
        return [row for index in order for row in self._chats[index]]


def read_demonstrations(config: ConfigDict, chat: Chat) -> Demonstrations:
    """Everything in `sft.data`, checked and tokenised."""
    chats, skipped, unlearnt, ignored = [], [], [], dict[str, str]()
    for path in config.sft.data:
        for where, rows in _read(path, chat, config.sft.episodes, ignored):
            if not rows:
                unlearnt.append(where)
            fitting = []
            for row in rows:
                if not (excess := _excess(row, config)):
                    fitting.append(row)
                elif config.sft.too_long == "skip":
                    skipped.append(f"{where}: {excess}")
                else:
                    raise UserError(f"{where}: {excess} Raise that, or leave such turns out with sft.too_long=skip.")
            if fitting:
                chats.append(fitting)
    if ignored:
        keys = [f"{key!r:.60} ({place})" for key, place in itertools.islice(ignored.items(), MOST_NAMED_KEYS)]
        log.warning("Keys of the demonstrations that are not understood, and are ignored: %s", "; ".join(keys))
    if not chats and not skipped:
        raise UserError("Every reply in sft.data is marked as not to be learnt. Check keys such as loss and weight.")
    if not chats:
        raise UserError(f"Every turn in sft.data is too long. The first is in {skipped[0]} Raise that.")
    if skipped:
        log.warning("Turns that are left out as too long: %d. The first is in %s", len(skipped), skipped[0])
    if unlearnt:
        log.warning(
            "Rows whose replies are all marked as not to be learnt: %d. The first is %s.", len(unlearnt), unlearnt[0]
        )
    return Demonstrations(chats, config.seed)


def _excess(row: Row, config: ConfigDict) -> str:
    for part, ids in (("prompt", row.prompt_ids), ("response", row.response_ids)):
        if len(ids) > (limit := config.rollout[f"max_{part}_tokens"]):
            return f"A {part} has {len(ids)} tokens, and rollout.max_{part}_tokens is {limit}."
    return ""


def _read(path: str, chat: Chat, episodes: str, ignored: dict[str, str]) -> list[Found]:
    source = Workdir(path)
    if path.endswith(".jsonl.gz") and source.path.parent.name == "episodes":
        files = [source.path]
    elif source.path.is_dir():
        files = [source.path / episodes_file(update) for update in saved_updates(source)]
        if not files:
            raise UserError(f"{path} is a folder without saved episodes. Give a file of chats, or an RL run.")
    elif source.is_remote:
        raise UserError(f"{path} is no run's folder, and chats are read only from this machine. Copy the file here.")
    else:
        return _read_chats(path, chat, ignored)
    found = [x for file in files for x in _read_episodes(file, chat, only_won=episodes == "won")]
    if not found:
        raise UserError(f"No saved episode in {path} was won. Give another run, or set sft.episodes=all.")
    return found


def _read_chats(path: str, chat: Chat, ignored: dict[str, str]) -> list[Found]:
    """Adds the keys that were not understood to `ignored`, each with the place where it first stood."""
    if is_csv(path):
        raise UserError(f"{path} is a table, whose cells lose the spaces at their ends. Save it as JSON or Parquet.")
    transcriber, found = Transcriber(chat), []
    for place, record in read_rows(path, "file of demonstrations"):
        where = f"{path}, {place}"
        try:
            demonstration, keys = read_record(record, chat.template, padded=is_parquet(path))
            found.append((where, transcriber.rows(demonstration)))
        except UserError as error:
            raise UserError(f"{where}: {error}") from error
        for key in keys:
            ignored.setdefault(key, f"first in {where}")
    return found


def _read_episodes(file: epath.Path, chat: Chat, only_won: bool) -> Iterator[Found]:
    """The ids are used as they were sampled. Turns form a chat for as long as each extends the one before."""
    for number, episode in enumerate(read_episode_file(file), 1):
        if only_won and not episode["won"]:
            continue
        where, chats = f"{file}, episode {number}", list[list[Row]]()
        for turn in episode["turns"]:
            row = Row(np.array(turn["prompt_ids"], np.int32), np.array(turn["response_ids"], np.int32))
            if not _means_the_same(row, turn, chat):
                raise UserError(f"{where} was played with another tokenizer. Set model.path to the model of that run.")
            if chats and row.extends(chats[-1][-1]):
                chats[-1].append(row)
            else:
                chats.append([row])
        yield from ((where, rows) for rows in chats)


def _means_the_same(row: Row, turn: dict, chat: Chat) -> bool:
    """Whether this tokenizer reads the ids as the texts that were saved beside them."""
    ids = row.paged_ids()
    if ids.min() < 0 or ids.max() >= chat.size:
        return False
    return (
        chat.text(row.prompt_ids, controls=True) == turn["prompt"] and chat.pieces(row.response_ids) == turn["tokens"]
    )
