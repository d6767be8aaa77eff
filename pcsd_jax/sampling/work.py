"""The work that the scheduler hands to the programs.

The scheduler fills these with NumPy arrays. The first axis has an equal part for each of the host's devices,
and a slot is numbered within its device.
"""

from typing import Any, NamedTuple


class Copy(NamedTuple):
    """Copies the beginnings of slots to other slots of the same device, one after another.

    Recurrent layers start from the source's saved state, so a copy of a slot to itself rewinds it.
    """

    source: Any  # [copies]
    target: Any  # [copies]
    length: Any  # [copies] positions to copy; 0 for padding, which comes last


class Prefill(NamedTuple):
    """Reads chunks of prompts into their slots. A slot's chunks are consecutive."""

    slot: Any  # [chunks]
    start: Any  # [chunks] position of the chunk's first token
    length: Any  # [chunks] real tokens in the chunk; 0 for padding
    ids: Any  # [chunks, chunk]


class Decode(NamedTuple):
    """Samples up to `sync_tokens` tokens in each row. With a row for every slot, row i is slot i."""

    slot: Any  # [rows]
    token: Any  # [rows] the last token of the sequence, which the cache does not hold yet
    position: Any  # [rows] index of that token in its sequence
    budget: Any  # [rows] tokens that may still be sampled; 0 for padding
    key: Any  # [rows, 2] random key


class Sampled(NamedTuple):
    """The result of a `Decode`."""

    ids: Any  # [rows, sync_tokens], and -1 after a row's end
    logp: Any  # [rows, sync_tokens]
    entropy: Any  # [rows, sync_tokens]
    ended: Any  # [rows] whether the row met an end token or spent its budget


Work = Copy | Prefill | Decode
