"""Lucene's English analyser and BM25 ranking, down to its rounding, because near-ties decide what a page shows."""

import collections
import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np
import regex
from nltk.stem.porter import PorterStemmer

from pcsd_jax.envs.webshop.data import Product

K1, B = np.float32(0.9), np.float32(0.4)
MAX_RESULTS = 50
STOP_WORDS = """
    a an and are as at be but by for if in into is it no not of on or such that the their then there these
    they this to was will with
""".split()  # noqa: SIM905
MAX_TOKEN_CHARS = 255  # Lucene cuts longer tokens into pieces.


def _any_of(*word_break_classes: str) -> str:
    return "[" + "".join(rf"\p{{WB={name}}}" for name in word_break_classes) + "]"


# The word-break rules of Unicode's UAX #29. Marks and joiners belong to the character before them (WB4).
_MARK = _any_of("Extend", "Format", "ZWJ")
_HEBREW = f"{_any_of('Hebrew_Letter')}{_MARK}*"
_LETTER = _any_of("ALetter", "Hebrew_Letter")
_DIGIT = _any_of("Numeric")
_LETTERS = (  # WB5 to WB7c
    f"(?:{_LETTER}+{_MARK}*(?:{_any_of('MidLetter', 'MidNumLet', 'Single_Quote')}{_MARK}*(?={_LETTER})"
    f"""|(?=['"])(?<={_HEBREW})(?:'{_MARK}*|"{_MARK}*(?={_HEBREW})))?)"""
)
_DIGITS = (  # WB8, WB11, WB12
    f"(?:{_DIGIT}+{_MARK}*(?:{_any_of('MidNum', 'MidNumLet', 'Single_Quote')}{_MARK}*(?={_DIGIT}))?)"
)
_RUN = f"(?:(?:{_LETTERS}|{_DIGITS})++|(?:{_any_of('Katakana')}{_MARK}*)++)"  # WB9, WB10, WB13
_UNDERSCORE = f"(?:{_any_of('ExtendNumLet')}{_MARK}*)"
_WORD = f"{_UNDERSCORE}*+{_RUN}(?:{_UNDERSCORE}++{_RUN})*{_UNDERSCORE}*"  # WB13a, WB13b

# Lucene's Unicode is older than regex's, and counts the listed ranges as pictographs too.
_PICTOGRAPH = (
    r"[\p{Extended_Pictographic}"
    r"\u2600-\u2605\u2607-\u2612\u2614-\u2685\u2690-\u2705\u2708-\u2712\u2763-\u2767]"
)
_EMOJI_MARK = rf"[{_MARK}--[\ufe0e\ufe0f]]"
_ONE_EMOJI = rf"{_PICTOGRAPH}{_EMOJI_MARK}*\ufe0f?"
_EMOJI = (
    rf"\u200d*{_ONE_EMOJI}(?:(?:(?<=\u200d)|\u200d+){_ONE_EMOJI})*"  # WB3c
    rf"|(?:{_any_of('Regional_Indicator')}{_MARK}*){{2}}"  # a flag
    rf"|[#*]\ufe0f?\u20e3{_EMOJI_MARK}*"  # a keycap
)
_UNSPACED = rf"[\p{{Script=Han}}\p{{Script=Hiragana}}]{_MARK}*|(?:\p{{Line_Break=Complex_Context}}{_MARK}*)+"
_NO_TOKEN = rf"{_UNDERSCORE}+|\u200d+"  # Skipping these runs whole avoids quadratic time on long ones.
_TOKEN = regex.compile(f"({_WORD}|{_EMOJI}|{_UNSPACED})|{_NO_TOKEN}", regex.VERSION1)

_STEMMER = PorterStemmer(PorterStemmer.MARTIN_EXTENSIONS)


def tokens(text: str) -> Iterator[str]:
    for token in _TOKEN.findall(text):
        for start in range(0, len(token), MAX_TOKEN_CHARS):
            yield token[start : start + MAX_TOKEN_CHARS]


def terms(text: str) -> list[str]:
    return [term for token in tokens(text.lower()) if (term := _term(token))]


@functools.lru_cache(maxsize=2**16)
def _term(token: str) -> str:
    """Returns the stem of a lower-case token, or "" for a stop word."""
    if token.endswith(("'s", "’s", "＇s")):
        token = token[:-2]
    return "" if token in STOP_WORDS else _STEMMER.stem(token)


class SearchIndex:
    """A term scores idf × tf / (tf + k1 (1 − b + b n / mean n)), idf = ln(1 + (D − df + ½) / (df + ½))."""

    def __init__(self, products: Iterable[Product]) -> None:
        by_asin = sorted(products, key=lambda product: product.asin)  # Ties are ranked in this order.
        self._asins = [product.asin for product in by_asin]
        postings = collections.defaultdict(list)
        lengths = []
        for row, product in enumerate(by_asin):
            counts = collections.Counter(terms(_indexed_text(product)))
            lengths.append(counts.total())
            for term, count in counts.items():
                postings[term].append((row, count))
        # Term → [2, products that have it]: their rows, and how often each has the term.
        self._postings = {term: np.array(pairs, np.int32).T for term, pairs in postings.items()}
        self._documents = int(np.count_nonzero(lengths))
        mean_length = np.float32(sum(lengths) / self._documents if self._documents else 1)
        stored = np.array([stored_length(length) for length in lengths], np.float32)
        self._inverse_norms = 1 / (K1 * (1 - B + B * stored / mean_length))

    def rank(self, query: str) -> dict[str, float]:
        """Returns the scores of the best matching products by asin, best first."""
        totals = np.zeros(len(self._asins))
        for term, repeats in collections.Counter(terms(query)).items():
            if term in self._postings:
                rows, counts = self._postings[term]
                idf = math.log(1 + (self._documents - len(rows) + 0.5) / (len(rows) + 0.5))
                weight = np.float32(idf) * repeats
                # This is the formula above, in the order of operations that gives Lucene's float32 result.
                totals[rows] += weight - weight / (1 + counts.astype(np.float32) * self._inverse_norms[rows])
        scores = totals.astype(np.float32)
        matches = np.flatnonzero(scores)
        best = matches[np.argsort(-scores[matches], kind="stable")[:MAX_RESULTS]]
        return {self._asins[row]: float(scores[row]) for row in best.tolist()}


def stored_length(length: int) -> int:
    """Lucene keeps a length in one byte: exact below 24, and beyond that the top 4 bits of the excess."""
    if length < 24:
        return length
    dropped_bits = max(0, (length - 24).bit_length() - 4)
    return 24 + ((length - 24) >> dropped_bits << dropped_bits)


def _indexed_text(product: Product) -> str:
    options = ", and ".join(f"{name}: {', '.join(values)}" for name, values in product.options.items())
    return " ".join([product.title, product.description, *product.bullets[:1], options])
