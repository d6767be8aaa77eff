"""Turns text into ids and back, through the checkpoint's tokenizer and chat template."""

import functools
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from pcsd_jax.envs.protocol import valid_unicode
from pcsd_jax.episodes import Context
from pcsd_jax.errors import UserError
from pcsd_jax.model.chat_template import ChatTemplate, Frame, Messages, Tools
from pcsd_jax.model.folder import folder_with, read_json, tokenizer_folder

_BETWEEN_WORDS = re.compile(r"(?<=[a-z])(?= [a-z])")
_MOST_WORDS, _LONGEST_WORD = 2**17, 64


class WordCache:
    """Gives the same ids as `tokenizer`, a `tokenizers.Tokenizer`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._known: dict[str, bytes] = {}
        self._words_stand_alone = self._tokenises_words_alone()

    def ids(self, text: str) -> np.ndarray:
        encoded = self._word_by_word(text) if self._words_stand_alone else self._encode(text)
        return np.frombuffer(encoded, np.int32).copy()

    def _word_by_word(self, text: str) -> bytes:
        known = self._known
        return b"".join([known.get(word) or self._learn(word) for word in _BETWEEN_WORDS.split(text)])

    def _learn(self, word: str) -> bytes:
        encoded = self._encode(word)
        if len(word) <= _LONGEST_WORD:
            if len(self._known) >= _MOST_WORDS:
                self._known.clear()
            self._known[word] = encoded
        return encoded

    def _encode(self, text: str) -> bytes:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, np.int32).tobytes()

    def _tokenises_words_alone(self) -> bool:
        """True for Qwen's and Llama 3's. Others merge across spaces, or mark the start of every text."""
        splitter = self._tokenizer.pre_tokenizer
        if splitter is None or len(splitter.pre_tokenize_str("of the")) != 2:
            return False
        added = [token.content for token in self._tokenizer.get_added_tokens_decoder().values()]
        text = " and ".join(["one of", *added, "the rest"])
        return self._word_by_word(text) == self._encode(text)


# Text to ids and back, through the checkpoint's tokenizer and chat template.
#
# A *control token* is a special token that frames messages or ends them, such as `<|im_start|>`. Other special tokens,
# such as tags that were added to the vocabulary, are ordinary text here.


log = logging.getLogger(__name__)

# A template may write these tags, and a checkpoint may list one as an end token. A parser must still see them.
_TAG = re.compile(r"</?(think|action|answer|search|tools?|tool_call|tool_response)>", re.IGNORECASE)
_NO_MARKER = (
    "The model's chat template starts a user message with no special token, so a teacher's text cannot be put among "
    "the messages. Use a method that puts it before the prompt."
)


class Chat:
    """`system_prompt` and `tools` are the dialogue's. They stay when a teacher is given a prompt of its own."""

    def __init__(self, folder: Path, thinking: bool = False, system_prompt: str = "", tools: Tools = ()) -> None:
        tokenizer = _load_tokenizer(tokenizer_folder(folder))
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._words = WordCache(self._backend)
        self._added = tokenizer.added_tokens_decoder
        self.template = ChatTemplate(tokenizer, folder, thinking)
        self.size, self.thinking = len(tokenizer), thinking
        self._system_prompt, self._tools = system_prompt, tools

        after_message = self.template.plain.after
        self.think_in_prompt = "<think>" in after_message or "</think>" in after_message
        self.opens_think = self.think_in_prompt and "</think>" not in after_message
        if thinking and not (self.template.has_thinking_switch or self.opens_think):
            log.warning(
                "dialogue.thinking does not change the prompts of %s, whose template has no such switch.", folder
            )

        template_end = self._template_end_id()
        self.end_ids = _end_ids(folder, tokenizer.eos_token_id, template_end)
        # The token with which a well-behaved reply ends.
        choices = (template_end, tokenizer.eos_token_id, *self.end_ids)
        self.end_of_turn: int = next(token for token in choices if token is not None)

        named = {tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id, *self.end_ids}
        markup = self.template.markup + str(tokenizer.chat_template)
        controls = {
            token_id: token.content
            for token_id, token in self._added.items()
            if token_id == template_end or (token.special and (token_id in named or token.content in markup))
            if not _TAG.fullmatch(token.content)
        }
        self._control_ids = frozenset(controls)
        self._control_text = re.compile("|".join(map(re.escape, controls.values())) or "(?!)")

        # Llama 3's start token stands apart from any message. SmolLM2's is the marker that opens each message.
        apart = tokenizer.bos_token and self.template.starts_once_with(tokenizer.bos_token)
        self._start = np.array([tokenizer.bos_token_id] if apart else [], np.int32)
        self._marker_ids = self.verbatim(self.template.generation_prompt)
        self.prefix = functools.lru_cache(256)(self._prefix)  # Many turns share one.

    def prompt(self, message: str) -> np.ndarray:
        """The ids of one stripped user message, up to where the reply begins."""
        return self.opening(self.template.plain, message.strip())

    def frame(self, system_prompt: str, tools: Tools) -> Frame:
        """What `opening` puts around a message."""
        return self.template.frame(self.as_text(system_prompt), tools)

    def opening(self, frame: Frame, message: str) -> np.ndarray:
        """The ids of a chat's first user message, up to where the reply begins."""
        return self.verbatim(frame.around(self.as_text(message)))

    def opening_of(self, messages: Messages, tools: Tools) -> np.ndarray:
        """Like `opening`, for any messages."""
        return self.verbatim(self.template.opening([(role, self.as_text(text)) for role, text in messages], tools))

    def plain_opening(self, text: str) -> np.ndarray:
        """The ids of a prompt that gets no chat template. A model that has a start token still needs that."""
        ids = self.verbatim(text)
        return np.concatenate([self._start, ids[_common_length(ids, self._start) :]])

    def follow_up(self, reply_ids: np.ndarray, role: str, message: str) -> np.ndarray:
        """The ids that go after a reply: they close it, add one message, and ask for the next reply."""
        return self.follow_up_of(reply_ids, [(role, message)])

    def follow_up_of(self, reply_ids: np.ndarray, messages: Messages) -> np.ndarray:
        """Like `follow_up`, for any number of messages."""
        end_of_turn = self._backend.id_to_token(self.end_of_turn)
        text = self.template.follow_up([(role, self.as_text(text)) for role, text in messages], end_of_turn)
        if len(reply_ids) and reply_ids[-1] == self.end_of_turn and text.lstrip().startswith(end_of_turn):
            text = text.lstrip().removeprefix(end_of_turn)
        return self.verbatim(text)

    def reply_ids(self, reply: str) -> np.ndarray:
        """The ids of a reply that was written rather than sampled, with its end token."""
        return np.append(self.verbatim(self.as_text(reply)), np.int32(self.end_of_turn))

    def written_reply(self, prompt_ids: np.ndarray, reply: str) -> tuple[np.ndarray, np.ndarray]:
        """The prompt's and the reply's ids when the two are tokenised as one text, as `apply_chat_template` does it.

        `reply` starts at any think tags that end the prompt. If it lacks them, they are taken off the prompt.
        """
        tags, marker_ids = self.template.think_tags, self._marker_ids
        header = self.template.generation_prompt.removesuffix(tags)
        in_prompt = _common_length(prompt_ids[::-1], marker_ids[::-1])
        merged = len(marker_ids) - in_prompt  # with the message before the marker
        ids = np.append(self.verbatim(header + reply), np.int32(self.end_of_turn))
        start = max(_common_length(ids, marker_ids if reply.startswith(tags) else self.verbatim(header)), merged)
        return np.concatenate([prompt_ids[: len(prompt_ids) - in_prompt], ids[merged:start]]), ids[start:]

    def as_text(self, text: str) -> str:
        """Breaks up spelt-out control tokens, so that no action or page can end the user's turn."""
        return self._control_text.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)

    def verbatim(self, text: str) -> np.ndarray:
        """The ids of text as it is. Control tokens that it spells out stay control tokens."""
        return self._words.ids(valid_unicode(text))

    def paragraph(self, text: str) -> np.ndarray:
        """The ids of a text and a blank line, or none if the text is blank."""
        return self.verbatim(self.as_text(text.strip()) + "\n\n" if text.strip() else "")

    def in_context(self, prompt_ids: np.ndarray, context: Context) -> tuple[np.ndarray, np.ndarray]:
        """What a teacher reads in place of a student's prompt: a prefix, and then a prompt.

        The prefix is `self.prefix(context.before_template)`. Those of the student's ids that stay are never tokenised
        again.
        """
        if context.prompt.strip():
            prompt_ids = self._with_only_message(prompt_ids, context.prompt)
        if context.earlier_turns or context.earlier_reply or context.in_message or context.before_reply:
            prompt_ids = self._with_insertions(prompt_ids, context)
        prefix_ids = self.prefix(context.before_template)
        if len(prefix_ids):
            prompt_ids = prompt_ids[_common_length(prompt_ids, self._start) :]
        return prefix_ids, prompt_ids

    def text(self, ids: np.ndarray, controls: bool = False) -> str:
        shown = [token for token in ids.tolist() if controls or token not in self._control_ids]
        return self._backend.decode(shown, skip_special_tokens=False)

    def pieces(self, ids: np.ndarray) -> list[str]:
        """Each token's text. A character that spans tokens goes to the last of them."""
        from tokenizers.decoders import DecodeStream

        stream, pieces = DecodeStream(skip_special_tokens=False), []
        for token in ids.tolist():
            try:
                pieces.append(stream.step(self._backend, token) or "")
            except Exception:  # With byte fallback, a stray byte can spoil text that was already given out.
                stream = DecodeStream(skip_special_tokens=False)
                pieces.append(self._backend.decode([token], skip_special_tokens=False))
        return pieces

    def same_tokenizer(self, other: "Chat") -> bool:
        """Whether every id means the same token in both. Chat templates and end tokens may differ."""
        return self._backend.get_vocab() == other._backend.get_vocab() and self._merges() == other._merges()

    def _merges(self) -> Any:
        return json.loads(self._backend.to_str())["model"].get("merges")

    def _prefix(self, text: str) -> np.ndarray:
        """The ids of a text that stands before all messages, with the start token if that stands apart from them."""
        ids = self.paragraph(text)
        return np.concatenate([self._start, ids]) if len(ids) else ids

    def _with_only_message(self, prompt_ids: np.ndarray, message: str) -> np.ndarray:
        """The prompt's system message, if it has one, and then `message`."""
        text = self._turns([("user", message.strip())]).removeprefix(self._user_header)
        ids = self.verbatim(self._first_user_header + text + self.template.generation_prompt)
        header = self.verbatim(self._user_header.rstrip())  # White space can have merged with the message.
        starts = np.flatnonzero(prompt_ids == header[0]).tolist()
        first = next((x for x in starts if _common_length(prompt_ids[x:], header) == len(header)), 0)
        return np.concatenate([prompt_ids[:first], ids])

    def _with_insertions(self, prompt_ids: np.ndarray, context: Context) -> np.ndarray:
        marker_start = len(prompt_ids) - _common_length(prompt_ids[::-1], self._marker_ids[::-1])
        messages, marker = prompt_ids[:marker_start], prompt_ids[marker_start:]
        if context.earlier_turns or context.earlier_reply.strip():
            messages = self._with_earlier_turns(messages, context.earlier_turns, context.earlier_reply.strip())
        if context.in_message.strip():
            messages = self._insert_in_last_message(messages, self.paragraph(context.in_message))
        if context.before_reply.strip():
            messages = np.append(messages, self.verbatim(f"\n\n{self.as_text(context.before_reply.strip())}\n\n"))
        return np.concatenate([messages, marker])

    def _with_earlier_turns(self, ids: np.ndarray, turns: Messages, reply: str) -> np.ndarray:
        start = _last_message_start(ids, self.verbatim(self._user_header))
        parts, last_message = [ids[:start]], ids[start:]
        if turns:
            parts.append(self.verbatim(self._turns(turns)))
        if reply:
            answered = self._turns([("user", "?"), ("assistant", reply)])
            parts += [last_message, self.verbatim(answered.removeprefix(self._turns([("user", "?")])))]
        return np.concatenate([*parts, last_message])

    def _turns(self, messages: Messages) -> str:
        """The text of messages, the first of them the user's, as they stand in the middle of a chat."""
        messages = [(role, self.as_text(text)) for role, text in messages]
        return self.template.turns(messages, self._user_header, self._backend.id_to_token(self.end_of_turn))

    @functools.cached_property
    def _user_header(self) -> str:
        """What opens a user message that follows a reply, such as "<|im_start|>user\\n"."""
        text = self.template.before_later_message(self._backend.id_to_token(self.end_of_turn))
        for token in self.verbatim(text).tolist():
            if self._is_marker(token) and token not in self.end_ids:
                return text[text.index(self._added[token].content) :]
        raise UserError(_NO_MARKER)

    @functools.cached_property
    def _first_user_header(self) -> str:
        """With what the template writes into the first user message, as Llama 3.1's does the tools."""
        _, found, written = self.frame(self._system_prompt, self._tools).before.rpartition(self._user_header)
        return self._user_header + (written if found else "")

    def _insert_in_last_message(self, ids: np.ndarray, text_ids: np.ndarray) -> np.ndarray:
        # A user message's header starts at a token such as <|im_start|>, and may go on with plain text: "user\n".
        before = self.verbatim(self.template.plain.before)
        markers = [index for index, token in enumerate(before.tolist()) if self._is_marker(token)]
        if not markers:
            raise UserError(_NO_MARKER)
        header = before[markers[-1] :]
        start = _last_message_start(ids, header)
        # The header's last newline can have merged with the message into one token. It is then written again.
        intact = _common_length(ids[start:], header)
        return np.concatenate([ids[:start], header, text_ids, ids[start + intact :]])

    def _template_end_id(self) -> int | None:
        """The token with which the template closes a reply. A model tuned from a base model may not list it."""
        closing = self.verbatim(self.template.after_reply.lstrip()).tolist()
        return closing[0] if closing and self._is_marker(closing[0]) else None

    def _is_marker(self, token: int) -> bool:
        """Some checkpoints add their templates' markers to the vocabulary without calling them special."""
        return token in self._added and (self._added[token].special or self._added[token].content.startswith("<"))


def _load_tokenizer(folder: Path) -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would warn that PyTorch is missing.
    from transformers import AutoTokenizer

    if not (folder / "tokenizer.json").is_file() and not (folder / "vocab.json").is_file():
        raise UserError(f"The model folder {folder} has no tokenizer.json. Copy the model again, whole.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise UserError(f"Cannot load the tokenizer in {folder}: {error}. Copy the model again.") from error
    if not tokenizer.chat_template:
        raise UserError(f"The model in {folder} has no chat template. Use an instruction-tuned model.")
    return tokenizer


def _end_ids(folder: Path, *others: int | None) -> tuple[int, ...]:
    folder = folder_with(folder, "generation_config.json", "config.json")
    name = "generation_config.json" if (folder / "generation_config.json").is_file() else "config.json"
    settings = read_json(folder, name)
    listed = (settings | settings.get("text_config", {})).get("eos_token_id")
    ids = {*(listed if isinstance(listed, list) else [listed]), *others}
    if ids == {None}:
        raise UserError(f"The model in {folder} names no end token. Add eos_token_id to its {name}.")
    return tuple(sorted(token for token in ids if token is not None))


def _last_message_start(ids: np.ndarray, header: np.ndarray) -> int:
    starts = np.flatnonzero(ids == header[0])
    if not len(starts):
        raise UserError(
            "The teacher's text is to go among the messages, but the prompt is plain text. Put it before the prompt "
            "or the reply, or make a message with env.prompt={prompt}."
        )
    return int(starts[-1])


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many ids the two have in common at their start."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
