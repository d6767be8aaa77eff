"""The sampler's requests and responses, the sizes of its programs, and the work that the scheduler hands to them.

The scheduler fills `Copy`, `Prefill` and `Decode` with NumPy arrays. Their first axis has an equal part for each of the
host's devices, and a slot is numbered within its device.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pcsd_jax.hardware.devices import Choices

CACHE_BLOCK = 256  # positions that are read or copied at a time


@dataclasses.dataclass(frozen=True)
class Request:
    tag: int  # the caller's name for it, which the response repeats
    prompt: np.ndarray  # [tokens]
    seed: tuple[int, ...]  # A token's random numbers depend on this and on its position, and on nothing else.
    max_tokens: int
    # Given the ids sampled so far, returns how many to keep (at least 1), or None to go on. Once it stops
    # some ids, it must also stop all that begin with them.
    stop: Callable[[np.ndarray], int | None] | None = None


@dataclasses.dataclass(frozen=True)
class Response:
    tag: int
    ids: np.ndarray  # [tokens], up to and including the first end token
    logp: np.ndarray  # [tokens]
    entropy: np.ndarray  # [tokens], of the distribution that each token was drawn from


@dataclasses.dataclass
class Statistics:
    """What a stream has done so far, summed over this host's devices."""

    prompt_tokens: int = 0  # in the requests
    prefill_tokens: int = 0  # those of them that the cache did not hold, and that were computed
    prefill_padding: int = 0  # computed beside them, to fill the programs' shapes
    decode_steps: int = 0  # in sequence; a step samples one token for every busy slot
    generated_tokens: int = 0  # in the responses
    prefill_seconds: float = 0.0  # The seconds are complete once the stream is closed.
    decode_seconds: float = 0.0


@dataclasses.dataclass(frozen=True)
class SamplerShape:
    """A slot is the room in the KV cache for one prompt and its response."""

    slots: int  # on each device
    max_prompt: int
    max_response: int
    sync_tokens: int = 8  # decoded between visits to the host
    recurrent: bool = False  # whether the model has recurrent layers, whose slots cannot be rewound to any token

    @property
    def is_small(self) -> bool:
        """Whether a slot is a single block. Then compiling takes longer than sampling, so programs are few."""
        return self.max_prompt + self.max_response <= CACHE_BLOCK

    @property
    def chunk(self) -> int:
        """Prompts are prefilled in chunks of this many tokens, and only a prompt's last chunk is padded."""
        return 16 if self.is_small else 32

    @property
    def capacity(self) -> int:
        """Positions in a slot. The padding of a prompt's last chunk must fit too."""
        longest = self.max_prompt + max(self.max_response, self.chunk)
        return longest + -longest % min(CACHE_BLOCK, longest)

    def prefill_sizes(self, choices: Choices, devices: int) -> tuple[int, ...]:
        """Returns the tokens that each device takes in a prefill program, largest first.

        The largest is just enough that multiplying by the weights takes longer than reading them.
        """
        if self.is_small:
            return (256,)
        if choices.samples_few_rows:
            return 256, 64
        return (1024 // devices, 256) if devices <= 2 else (256,)

    def decode_widths(self, choices: Choices) -> tuple[int, ...]:
        """Returns the slots that each device takes in a decode program, largest first.

        An accelerator spends its time on reading the weights, so fewer slots would be no faster there. A CPU takes
        as long for 2 rows as for 8, but little more than half of that for a single one.
        """
        if self.is_small or not choices.samples_few_rows:
            return (self.slots,)
        return self.slots, *(width for width in (max(8, self.slots // 4), 1) if width < self.slots)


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
