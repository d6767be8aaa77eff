"""Turns text into ids and back, through the checkpoint's tokenizer and chat template.

A *control token* is a special token that frames messages or ends them, such as `<|im_start|>`. Other special tokens,
such as tags that were added to the vocabulary, are ordinary text here.
"""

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
from pcsd_jax.model.chat_template import ChatTemplate, Messages, Tools
from pcsd_jax.model.folder import generation_settings, tokenizer_folder

# A template may write these tags, and a checkpoint may list one as an end token. A parser must still see them.
_TAG = re.compile(r"</?(think|action|answer|search|tools?|tool_call|tool_response)>", re.IGNORECASE)
_BETWEEN_WORDS = re.compile(r"(?<=[a-z])(?= [a-z])")
_LONGEST_WORD = 64
_NO_MARKER = (
    "The model's chat template starts a user message with no special token, so a teacher's text cannot be put among "
    "the messages. Use a method that puts it before the prompt."
)

log = logging.getLogger(__name__)


class WordCache:
    """Gives the same ids as a `tokenizers.Tokenizer`, but faster, since prompts repeat their words."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._cached = functools.lru_cache(2**17)(self._encode)
        self._words_stand_alone = self._tokenises_words_alone()

    def ids(self, text: str) -> np.ndarray:
        encoded = self._word_by_word(text) if self._words_stand_alone else self._encode(text)
        return np.frombuffer(encoded, np.int32).copy()

    def _word_by_word(self, text: str) -> bytes:
        cached, words = self._cached, _BETWEEN_WORDS.split(text)
        return b"".join([cached(word) if len(word) <= _LONGEST_WORD else self._encode(word) for word in words])

    def _encode(self, text: str) -> bytes:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, np.int32).tobytes()

    def _tokenises_words_alone(self) -> bool:
        """Qwen's and Llama 3's tokenizers do. Others merge across spaces, or mark the start of every text."""
        splitter = self._tokenizer.pre_tokenizer
        if splitter is None or len(splitter.pre_tokenize_str("of the")) != 2:
            return False
        added = [token.content for token in self._tokenizer.get_added_tokens_decoder().values()]
        text = " and ".join(["one of", *added, "the rest"])
        return self._word_by_word(text) == self._encode(text)


class Chat:
    def __init__(self, folder: Path, thinking: bool = False) -> None:
        tokenizer = _load_tokenizer(tokenizer_folder(folder))
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._words, self._added = WordCache(self._backend), tokenizer.added_tokens_decoder
        self.template = template = ChatTemplate(tokenizer, folder, thinking)
        self.folder, self.size, self.thinking = folder, len(tokenizer), thinking

        self.think_in_prompt = "<think>" in template.after_message or "</think>" in template.after_message
        self.opens_think = self.think_in_prompt and "</think>" not in template.after_message
        if thinking and not ("enable_thinking" in template.source or self.opens_think):
            log.warning("dialogue.thinking changes no prompt, since the template of %s has no such switch.", folder)

        # A model that was tuned from a base model may not list the token with which its template closes a reply.
        closing = list(filter(self._is_marker, self.verbatim(template.after_reply.lstrip())[:1].tolist()))
        listed = _listed_end_ids(folder)
        ends = [token for token in (*closing, tokenizer.eos_token_id, *listed) if token is not None]
        if not ends:
            raise UserError(f"The model in {folder} names no end token. Add eos_token_id to its config.json.")
        self.end_ids: tuple[int, ...] = tuple(sorted(set(ends)))
        self.end_of_turn: int = ends[0]  # A well-behaved reply ends with this.
        self._learnt_end = next(token for token in ends if token in listed or not listed)  # A base model's differs.
        self._end_text = self._backend.id_to_token(self.end_of_turn)

        named = {tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id, *ends}
        markup = template.markup + template.source
        self._controls = {
            token_id: token.content
            for token_id, token in self._added.items()
            if token_id in closing or (token.special and (token_id in named or token.content in markup))
            if not _TAG.fullmatch(token.content)
        }
        self._control_text = re.compile("|".join(map(re.escape, self._controls.values())) or "(?!)")

        # Llama 3's start token stands apart from any message. SmolLM2's is the marker that opens each message.
        start, chat = tokenizer.bos_token, template.sample_chat
        is_apart = start and chat.startswith(start) and chat.count(start) == 1
        self._start = np.array([tokenizer.bos_token_id] if is_apart else [], np.int32)
        self._marker_ids = self.verbatim(template.generation_prompt)
        self.prefix = functools.lru_cache(256)(self._prefix)  # Many turns share one.

    def opening(self, messages: Messages, tools: Tools = ()) -> np.ndarray:
        """Returns the ids of a chat, up to where the reply begins."""
        return self.verbatim(self.template.opening(self._escaped(messages), self._escaped_json(tools)))

    def prompt(self, message: str) -> np.ndarray:
        """Returns the opening of a chat that has one user message, which is stripped."""
        return self.opening([("user", message.strip())])

    def plain_opening(self, text: str) -> np.ndarray:
        """Returns the ids of a prompt that gets no chat template. A model that has a start token still needs that."""
        ids = self.verbatim(text)
        return np.concatenate([self._start, ids[_common_length(ids, self._start) :]])

    def follow_up(self, reply_ids: np.ndarray, messages: Messages) -> np.ndarray:
        """Returns the ids that go after a reply. They close it, add the messages, and ask for the next reply."""
        text = self.template.follow_up(self._escaped(messages), self._end_text)
        if len(reply_ids) and reply_ids[-1] == self.end_of_turn and text.lstrip().startswith(self._end_text):
            text = text.lstrip().removeprefix(self._end_text)
        return self.verbatim(text)

    def reply_ids(self, reply: str) -> np.ndarray:
        """Returns the ids of a reply that was written rather than sampled, with its end token."""
        return np.append(self.verbatim(self.as_text(reply)), np.int32(self.end_of_turn))

    def written_reply(self, prompt_ids: np.ndarray, reply: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the prompt's and the reply's ids, tokenised as one text, as `apply_chat_template` does it.

        `reply` starts at any think tags that end the prompt. If it lacks them, they are taken off the prompt.
        """
        tags, marker_ids = self.template.think_tags, self._marker_ids
        header = self.template.generation_prompt.removesuffix(tags)
        in_prompt = _common_length(prompt_ids[::-1], marker_ids[::-1])
        merged = len(marker_ids) - in_prompt  # These have merged with the message before the marker.
        ids = np.append(self.verbatim(header + reply), np.int32(self.end_of_turn))
        start = max(_common_length(ids, marker_ids if reply.startswith(tags) else self.verbatim(header)), merged)
        return np.concatenate([prompt_ids[: len(prompt_ids) - in_prompt], ids[merged:start]]), ids[start:]

    def as_text(self, text: str) -> str:
        """Breaks up spelt-out control tokens, so that no action or page can end the user's turn."""
        return self._control_text.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)

    def marker_in(self, text: str) -> str:
        """Returns the first of the chat template's own control tokens that the text spells out, or ""."""
        return next((token for token in self._control_text.findall(text) if token in self.template.markup), "")

    def verbatim(self, text: str) -> np.ndarray:
        """Returns the ids of text as it is. Control tokens that it spells out stay control tokens."""
        return self._words.ids(valid_unicode(text))

    def paragraph(self, text: str) -> np.ndarray:
        """Returns the ids of a text and a blank line, or none if the text is blank."""
        return self.verbatim(self.as_text(text.strip()) + "\n\n" if text.strip() else "")

    def in_context(self, prompt_ids: np.ndarray, context: Context) -> tuple[np.ndarray, np.ndarray]:
        """Returns what a teacher reads in place of a student's prompt: a prefix, and then a prompt.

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
        shown = [token for token in ids.tolist() if controls or token not in self._controls]
        return self._backend.decode(shown, skip_special_tokens=False)

    def whole_reply(self, ids: np.ndarray) -> str:
        """Returns a reply's text, which starts with the think tag if the prompt has opened one."""
        opening = (self.template.think_tags or "<think>") if self.opens_think else ""
        return opening + self.text(ids)

    def pieces(self, ids: np.ndarray) -> list[str]:
        """Returns each token's text. A character that spans tokens goes to the last of them."""
        from tokenizers.decoders import DecodeStream

        stream, pieces = DecodeStream(skip_special_tokens=False), []
        for token in ids.tolist():
            try:
                pieces.append(stream.step(self._backend, token) or "")
            except Exception:  # With byte fallback, a stray byte can spoil text that was already given out.
                stream = DecodeStream(skip_special_tokens=False)
                pieces.append(self._backend.decode([token], skip_special_tokens=False))
        return pieces

    def check_teacher(self, teacher: "Chat") -> None:
        """Raises unless the teacher can score this model's replies. Their chat templates may differ."""
        merges = [json.loads(chat._backend.to_str())["model"].get("merges") for chat in (self, teacher)]
        if merges[0] != merges[1] or self._backend.get_vocab() != teacher._backend.get_vocab():
            raise UserError(
                f"The teacher {teacher.folder} has another tokenizer than {self.folder}, so it cannot score the "
                "student's tokens. Set teacher_path to a model of the same family."
            )
        if teacher._learnt_end != self._learnt_end:
            theirs, ours = (self._backend.id_to_token(chat._learnt_end) for chat in (teacher, self))
            raise UserError(
                f"The teacher {teacher.folder} ends a reply with {theirs}, and {self.folder} with {ours}, so the "
                "student would be taught never to stop. Choose a teacher with the same end token. If both do end "
                "with one token, list it as eos_token_id in the generation_config.json of each."
            )

    def _escaped(self, messages: Messages) -> Messages:
        return [(role, self.as_text(text), *map(self._escaped_json, calls)) for role, text, *calls in messages]

    def _escaped_json(self, value: Any) -> Any:
        return json.loads(self.as_text(json.dumps(value, ensure_ascii=False)))

    def _prefix(self, text: str) -> np.ndarray:
        """Returns the ids of a text that stands before all messages, after the start token if that stands apart."""
        ids = self.paragraph(text)
        return np.concatenate([self._start, ids]) if len(ids) else ids

    def _with_only_message(self, prompt_ids: np.ndarray, message: str) -> np.ndarray:
        """Keeps the prompt's system message and tools, and puts `message` in place of all the others."""
        header = self._user_header
        header_ids = self.verbatim(header.rstrip())  # White space can have merged with the message.
        starts = np.flatnonzero(prompt_ids == header_ids[0]).tolist()
        first = next((x for x in starts if _common_length(prompt_ids[x:], header_ids) == len(header_ids)), 0)
        tools = self.template.tools_in_message(self.text(prompt_ids[first:], controls=True)[len(header) :], header)
        text = header + tools + self._turns([("user", message.strip())]).removeprefix(header)
        return np.concatenate([prompt_ids[:first], self.verbatim(text + self.template.generation_prompt)])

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
        return self.template.turns(self._escaped(messages), self._user_header, self._end_text)

    @functools.cached_property
    def _user_header(self) -> str:
        """This opens a user message that follows a reply, such as "<|im_start|>user\\n"."""
        text = self.template.before_later_message(self._end_text)
        for token in self.verbatim(text).tolist():
            if self._is_marker(token) and token not in self.end_ids:
                return text[text.index(self._added[token].content) :]
        raise UserError(_NO_MARKER)

    def _insert_in_last_message(self, ids: np.ndarray, text_ids: np.ndarray) -> np.ndarray:
        # A user message's header starts at a token such as <|im_start|>, and may go on with plain text: "user\n".
        before = self.verbatim(self.template.before_message)
        markers = [index for index, token in enumerate(before.tolist()) if self._is_marker(token)]
        if not markers:
            raise UserError(_NO_MARKER)
        header = before[markers[-1] :]
        start = _last_message_start(ids, header)
        # The header's last newline can have merged with the message into one token. It is then written again.
        intact = _common_length(ids[start:], header)
        return np.concatenate([ids[:start], header, text_ids, ids[start + intact :]])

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


def _listed_end_ids(folder: Path) -> list[int]:
    settings = generation_settings(folder)
    listed = (settings | settings.get("text_config", {})).get("eos_token_id")
    return sorted(token for token in (listed if isinstance(listed, list) else [listed]) if token is not None)


def _last_message_start(ids: np.ndarray, header: np.ndarray) -> int:
    starts = np.flatnonzero(ids == header[0])
    if not len(starts):
        raise UserError(
            "The teacher's text is to go among the messages, but the prompt is plain text. Put it before the prompt "
            "or the reply, or make a message with env.prompt={prompt}."
        )
    return int(starts[-1])


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Counts the ids that the two have in common at their start."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
