"""The form in which the model reads many sequences at once.

A *row* is one sequence: a prompt, then its response. Rows are cut into *pages* of 16 tokens, and rows that begin
alike share the pages of their common beginning. The distinct pages lie end to end in one flat array, so the model
computes each of them once. `learning/packing.py` chooses the rows, and `learning/feeding.py` builds these values.

Shared pages make the rows a tree, which is laid out depth first. The tokens that may attend to token j are therefore
one unbroken range: those from j up to, but not including, `ends[j]`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

PAGE = 16
NO_PAGE = 2**24  # Out of range on purpose: gathering from it gives zeros, and scattering to it does nothing.
ROW_COPIES = 4  # A kernel that copies pages into plain rows does so only if they take at most this many times the room.
MOST_MASKED_TOKENS = 4096  # Otherwise it uses a dense mask, which is costly, for at most this many queries at a time.


class Pages(NamedTuple):
    ids: Any  # [tokens]
    positions: Any  # [tokens] index of each token in its rows
    ends: Any  # [tokens] one past the last token that may attend to this one
    # The same tree by row, for kernels that take only plain causal rows.
    table: Any  # [rows, pages in a row] the pages of each row, then NO_PAGE
    owned: Any  # [rows, pages in a row] the same, but a shared page appears only in its first row
    owner: Any  # [pages] index of each page in the flattened `owned`


class Responses(NamedTuple):
    """The tokens to score. Each is listed once, even if several rows share it."""

    tokens: Any  # [tokens] the first `count` entries are the flat indices of the response tokens
    previous: Any  # [tokens] the flat index of the token that comes before each of those in its row
    count: Any  # []
    place: Any  # [rows, T] index into `tokens` of each row's response tokens, then -1

    @property
    def mask(self) -> Any:
        """[rows, T] true for a response's tokens. An unused row is all false."""
        return self.place >= 0


def single_row(ids: Array) -> Pages:
    """The pages of one row, `ids` [length], whose length is a multiple of PAGE."""
    pages = jnp.arange(len(ids) // PAGE)
    return Pages(ids, jnp.arange(len(ids)), jnp.full(len(ids), len(ids)), pages[None], pages[None], pages)
