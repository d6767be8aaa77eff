"""The host's record of what each slot of the cache holds, and the choice of a slot for a prompt."""

import numpy as np

from pcsd_jax.sampling.shape import SamplerShape

NO_TOKEN = -1


class SlotTable:
    """Slots are numbered over the whole host, device by device. A slot keeps its tokens after it is released."""

    def __init__(self, shape: SamplerShape, devices: int) -> None:
        count = shape.slots * devices
        self.shape, self.devices = shape, devices
        self.device = np.arange(count) // shape.slots
        self.tokens = np.full((count, shape.capacity), NO_TOKEN, np.int32)
        self.length = np.zeros(count, int)  # of the slot's tokens
        self.cached = np.zeros(count, int)  # how many of them the cache holds; the others wait for a prefill
        self.free = np.ones(count, bool)
        self._prompt_length = np.zeros(count, int)
        self._released_at = np.full(count, -np.inf)  # counted in syncs

    def shared_lengths(self, tokens: np.ndarray, slots: np.ndarray | slice = slice(None)) -> np.ndarray:
        """[slots]: how long a beginning each slot has in common with `tokens`."""
        ends_in_a_mismatch = np.append(tokens, NO_TOKEN - 1).astype(np.int32)
        return np.argmax(self.tokens[slots, : len(tokens) + 1] != ends_in_a_mismatch, axis=1)

    def copyable_lengths(self, shared: np.ndarray) -> np.ndarray:
        """[slots]: how much of their `shared_lengths` a copy can take. A recurrent state is saved at one place only."""
        if not self.shape.recurrent:
            return shared
        saved_at = np.maximum(self._prompt_length - 1, 0)
        return np.where(shared >= saved_at, saved_at, 0)

    def continued_by(self, prompt: np.ndarray) -> int | None:
        """The free slot whose last prompt this one extends, as a chat's next turn does."""
        (slots,) = np.nonzero(self.free & (self._prompt_length > 0) & (self._prompt_length < len(prompt)))
        shared = self.shared_lengths(prompt[:-1], slots)
        (continued,) = np.nonzero(shared >= self._prompt_length[slots])
        best = min(continued.tolist(), key=lambda index: (-shared[index], self.length[slots[index]]), default=None)
        return None if best is None else int(slots[best])

    def choose(self, prompt: np.ndarray, backlog: np.ndarray, sync: int) -> int:
        """A free slot on the device that would have the prompt prefilled first.

        `backlog` is [devices]: the tokens that wait for a prefill.
        """
        # A slot that was released at the last sync is taken last, because a chat's next turn may be on its way.
        rested = self.free & (self._released_at < sync - 1)
        (slots,) = np.nonzero(rested if rested.any() else self.free)
        reusable = self.copyable_lengths(self.shared_lengths(prompt[:-1])).reshape(self.devices, -1).max(axis=1)
        missing = (len(prompt) - 1 - reusable)[self.device[slots]]
        finish = backlog[self.device[slots]] + missing
        return int(slots[np.lexsort((self._released_at[slots], missing, finish))[0]])

    def occupy(self, slot: int, prompt: np.ndarray) -> tuple[int, int] | None:
        """Gives the slot a prompt. If its beginning is to be copied, returns the source slot and the length.

        The prompt's last token is left to decoding, so a prefill needs no logits.
        """
        tokens, chunk = prompt[:-1], self.shape.chunk
        shared = self.shared_lengths(tokens)
        copyable = self.copyable_lengths(shared)
        # A live state can only go on, and a prefill must follow to save it. Otherwise the slot copies its saved one.
        goes_on = not self.shape.recurrent or shared[slot] == self.length[slot] < len(tokens)
        kept = shared[slot] if goes_on else 0
        # Another slot's copy must save at least a chunk, and waiting for that slot's own prefill must save another.
        worth = copyable - chunk - chunk * (copyable > self.cached)
        worth[self.device != self.device[slot]] = -1
        source = int(worth.argmax()) if worth.max() >= max(kept, copyable[slot]) else slot
        self.tokens[slot, : self.length[slot]] = NO_TOKEN
        self.tokens[slot, : len(tokens)] = tokens
        self.length[slot], self.cached[slot] = len(tokens), kept
        self.free[slot], self._prompt_length[slot] = False, len(prompt)
        return (source, int(copyable[source])) if copyable[source] > kept else None

    def extend(self, slots: np.ndarray, tokens: np.ndarray, counts: np.ndarray) -> None:
        """Records the first `counts` [rows] of `tokens` [rows, steps], which decoding has read into the cache."""
        rows, steps = np.nonzero(np.arange(tokens.shape[1]) < counts[:, None])
        self.tokens[slots[rows], self.length[slots[rows]] + steps] = tokens[rows, steps]
        self.length[slots] = self.cached[slots] = self.length[slots] + counts

    def release(self, slot: int, sync: int) -> None:
        self.free[slot], self._released_at[slot] = True, sync
