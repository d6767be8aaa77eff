"""Tokenises text word by word, and remembers each word's ids. An update's prompts repeat the same few words."""

import re
from typing import Any

import numpy as np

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
