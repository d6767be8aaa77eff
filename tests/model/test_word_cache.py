"""The cache never changes an id, whatever the tokenizer does with spaces."""

import random
from unittest import mock

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from pcsd_jax.model.chat import WordCache

QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PARTS = [
    *[" of", " the", "a", " "] * 3,
    "\n",
    "\n\n",
    "'s",
    "12",
    ".",
    "B",
    "\u0301",
    "é",
    "猫",
    "\xa0",
    "<|end|>",
    "go",
]
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
END = AddedToken("<|end|>", lstrip=True, rstrip=True)
# The normaliser, the pre-tokenizer, an added token, and whether words can be tokenised alone.
KINDS = {
    "qwen": (
        normalizers.NFC(),
        pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(QWEN), "isolated"), BYTES]),
        END,
        True,
    ),
    "gpt2": (None, GPT2, END, True),
    "metaspace": (None, pre_tokenizers.Metaspace(prepend_scheme="first"), END, True),
    "merges across spaces": (None, BYTES, END, False),
    "no pre-tokenizer": (normalizers.Replace(" ", "▁"), None, END, False),
    "marks the start": (normalizers.Prepend("B"), GPT2, END, False),
    "a token of two words": (None, GPT2, AddedToken("go of"), False),
    "a word that swallows spaces": (None, GPT2, AddedToken("go", rstrip=True), False),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_ids_are_the_tokenizers_own(kind):
    dice, tokenizer = random.Random(0), Tokenizer(models.BPE())
    texts = ["".join(dice.choices(PARTS, k=dice.randrange(40))) for _ in range(400)]
    tokenizer.normalizer, tokenizer.pre_tokenizer, added, is_cached = KINDS[kind]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=300, show_progress=False))
    tokenizer.add_tokens([added])
    spy = mock.Mock(wraps=tokenizer, pre_tokenizer=tokenizer.pre_tokenizer)
    cache = WordCache(spy)
    for text in texts:
        assert cache.ids(text).tolist() == tokenizer.encode(text).ids
    cache.ids("a of the")
    spy.reset_mock()
    cache.ids("a the of")
    assert spy.encode.called != is_cached
