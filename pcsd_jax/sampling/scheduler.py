"""Decides what the devices do next. The result depends on the order of requests, but never on timing.

A request gets a slot of the KV cache. As much of its prompt as some slot holds already is kept or copied, the rest is
prefilled in chunks, and then the slot decodes with all the others until its response ends.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from pcsd_jax.hardware.devices import Choices
from pcsd_jax.sampling.work import Copy, Decode, Prefill, Request, Response, Sampled, SamplerShape, Statistics, Work

NO_TOKEN = -1
FULL_ENOUGH = 0.75  # A prefill runs at once if more than this share of its chunks are real.
PATIENCE = 32  # Otherwise a prompt waits up to this many decode steps for the other devices to get prompts too,
BUSY_SLOTS = 4  # provided that this many slots of an average device are decoding, so that prompts will come.


@dataclasses.dataclass
class Unread:
    """A request that has a slot, and whose prompt is not yet in the cache."""

    admitted_at: int  # counted in syncs
    copy: tuple[int, int] | None  # the slot and the length of a beginning that is still to be copied


class Scheduler:
    """A sync is one `plan`, whose work is done in order, and one `finish` if that work ends with a `Decode`."""

    def __init__(self, shape: SamplerShape, choices: Choices, devices: int) -> None:
        self.shape, self.devices = shape, devices
        self.statistics = Statistics()
        self._prefill_sizes, self._decode_widths = shape.prefill_sizes(choices, devices), shape.decode_widths(choices)
        self._table = SlotTable(shape, devices)
        self._waiting: collections.deque[Request] = collections.deque()
        self._active: dict[int, Request] = {}  # by slot, in the order of admission
        self._unread: dict[int, Unread] = {}  # likewise
        self._responses = PartialResponses(shape.slots * devices, shape.max_response)
        self._decoded = self._rows = np.zeros(0, int)  # the slots in the last `Decode`, and the row of each
        self._sync = 0

    def submit(self, request: Request) -> None:
        shape = self.shape
        if not (0 < len(request.prompt) <= shape.max_prompt and 0 < request.max_tokens <= shape.max_response):
            raise ValueError(f"{len(request.prompt)} + {request.max_tokens} tokens do not fit {shape}")
        self._waiting.append(request)
        self.statistics.prompt_tokens += len(request.prompt)

    def plan(self) -> Iterator[Work]:
        """Yields its work piece by piece, so that the devices can start while the rest is planned."""
        self._sync += 1
        decoding = len(self._active) - len(self._unread)
        may_wait = self.devices > 1 and decoding >= BUSY_SLOTS * self.devices
        self._admit()
        yield from self._copies()
        while size := self._next_prefill_size(may_wait):
            yield self._prefill(size)
            yield from self._copies()
        if ready := [slot for slot in self._active if slot not in self._unread]:
            yield self._decode(np.array(ready))

    def finish(self, sampled: Sampled) -> list[Response]:
        """Takes the result of the last `Decode`, and returns the responses that have ended."""
        counts = np.sum(sampled.ids >= 0, axis=1)
        self.statistics.decode_steps += int(counts.max())
        slots, own = self._decoded, Sampled(*(array[self._rows] for array in sampled))
        counts = counts[self._rows]
        self._table.extend(slots, np.column_stack([self._responses.last_token[slots], own.ids]), counts)
        self._responses.extend(slots, own)
        responses = []
        for slot, count, ended in zip(slots.tolist(), counts.tolist(), own.ended.tolist(), strict=True):
            request = self._active[slot]
            stop_length = self._responses.stop_length(slot, request.stop, count) if request.stop else None
            if ended or stop_length is not None:
                responses.append(self._responses.take(slot, request.tag, stop_length))
                del self._active[slot]
                self._table.release(slot, self._sync)
        self.statistics.generated_tokens += sum(len(response.ids) for response in responses)
        return responses

    def _admit(self) -> None:
        """Gives free slots to waiting requests: first to those that continue one, then in the order of arrival."""
        table, others = self._table, []
        if not table.free.any():
            return
        for _ in range(min(len(self._waiting), len(table.free))):
            request = self._waiting.popleft()
            slot = table.continued_by(request.prompt)
            if slot is None:
                others.append(request)
            else:
                self._occupy(slot, request)
        self._waiting.extendleft(reversed(others))
        while self._waiting and table.free.any():
            request = self._waiting.popleft()
            self._occupy(table.choose(request.prompt, self._backlog(), self._sync), request)

    def _occupy(self, slot: int, request: Request) -> None:
        copy = self._table.occupy(slot, request.prompt)
        self._active[slot] = request
        self._responses.begin(slot, request)
        self._unread[slot] = Unread(self._sync, copy)
        self._note_cached(slot, self._table.cached[slot])

    def _note_cached(self, slot: int, length: int) -> None:
        self._table.cached[slot] = length
        if length == self._table.length[slot]:
            del self._unread[slot]

    def _backlog(self) -> np.ndarray:
        """Counts each device's tokens that wait for a prefill."""
        table = self._table
        missing = table.length - table.cached
        for slot, unread in self._unread.items():
            if unread.copy:
                missing[slot] = table.length[slot] - unread.copy[1]
        return missing.reshape(self.devices, -1).sum(axis=1)

    def _copies(self) -> Iterator[Copy]:
        """Yields the copies whose sources are ready.

        They run in the order of admission. So a free slot is read before a later request overwrites it, and
        `cached` is not asked about it, because it already describes that later request.
        """
        table, copies = self._table, self._lists()
        admitted_earlier = set()
        for slot, unread in list(self._unread.items()):
            if unread.copy:
                source, length = unread.copy
                if source not in admitted_earlier or table.cached[source] >= length:
                    copies[table.device[slot]].append((source % self.shape.slots, slot % self.shape.slots, length))
                    unread.copy = None
                    self._note_cached(slot, length)
            admitted_earlier.add(slot)
        if any(copies):
            yield Copy(*_columns(copies, self.shape.slots, fields=3))

    def _unread_chunks(self) -> list[list[tuple[int, range]]]:
        """Lists each device's slots that could be prefilled now, oldest first, with the starts of their chunks."""
        table, chunk, chunks = self._table, self.shape.chunk, self._lists()
        for slot, unread in self._unread.items():
            if not unread.copy:
                chunks[table.device[slot]].append((slot, range(table.cached[slot], table.length[slot], chunk)))
        return chunks

    def _next_prefill_size(self, may_wait: bool) -> int | None:
        """Chooses the largest prefill that is full enough, or the smallest if a prompt cannot wait any longer."""
        counts = np.array([sum(len(starts) for _, starts in slots) for slots in self._unread_chunks()])
        if not counts.any():
            return None
        for size in self._prefill_sizes:
            room = size // self.shape.chunk
            if np.minimum(counts, room).mean() > FULL_ENOUGH * room:
                return size
        oldest = next(iter(self._unread.values()))
        if may_wait and (self._sync - oldest.admitted_at) * self.shape.sync_tokens < PATIENCE:
            return None
        return self._prefill_sizes[-1]

    def _prefill(self, size: int) -> Prefill:
        table, chunk = self._table, self.shape.chunk
        room = size // chunk
        chunks, ids = self._lists(), np.zeros((self.devices, room * chunk), np.int32)
        for device, unread in enumerate(self._unread_chunks()):
            for slot, starts in unread:
                if not (starts := starts[: room - len(chunks[device])]):
                    break
                end, offset = min(starts.stop, int(table.length[slot])), len(chunks[device]) * chunk
                ids[device, offset : offset + end - starts.start] = table.tokens[slot, starts.start : end]
                chunks[device] += [(slot % self.shape.slots, start, min(chunk, end - start)) for start in starts]
                self._note_cached(slot, end)
        slots, starts, lengths = _columns(chunks, room, fields=3)
        self.statistics.prefill_tokens += int(lengths.sum())
        self.statistics.prefill_padding += ids.size - int(lengths.sum())
        return Prefill(slots, starts, lengths, ids.reshape(-1, chunk))

    def _decode(self, slots: np.ndarray) -> Decode:
        """Decodes these slots in the narrowest program that holds them."""
        table, per_device = self._table, self.shape.slots
        most = np.bincount(table.device[slots]).max()
        width = min(width for width in self._decode_widths if width >= most)
        rows = slots
        if width < per_device:
            next_row = [itertools.count(device * width) for device in range(self.devices)]
            rows = np.array([next(next_row[device]) for device in table.device[slots]])
        self._decoded, self._rows = slots, rows
        size, responses = self.devices * width, self._responses
        work = Decode(*(np.zeros(size, np.int32) for _ in range(4)), np.zeros((size, 2), np.uint32))  # type: ignore[call-arg]
        work.slot[rows], work.position[rows] = slots % per_device, table.length[slots]
        work.token[rows], work.budget[rows] = responses.last_token[slots], responses.budget[slots]
        work.key[rows] = responses.key[slots]
        return work

    def _lists(self) -> list[list]:
        return [[] for _ in range(self.devices)]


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
        """Returns how long a beginning each slot has in common with `tokens`."""
        ends_in_a_mismatch = np.append(tokens.astype(np.int32), np.int32(NO_TOKEN - 1))
        return np.argmax(self.tokens[slots, : len(tokens) + 1] != ends_in_a_mismatch, axis=1)

    def copyable_lengths(self, shared: np.ndarray) -> np.ndarray:
        """Returns how much of each `shared` length a copy can take. A recurrent state is saved at one place only."""
        if not self.shape.recurrent:
            return shared
        saved_at = np.maximum(self._prompt_length - 1, 0)
        return np.where(shared >= saved_at, saved_at, 0)

    def continued_by(self, prompt: np.ndarray) -> int | None:
        """Finds the free slot whose last prompt this one extends, as a chat's next turn does."""
        (slots,) = np.nonzero(self.free & (self._prompt_length > 0) & (self._prompt_length < len(prompt)))
        shared = self.shared_lengths(prompt[:-1], slots)
        (continued,) = np.nonzero(shared >= self._prompt_length[slots])
        best = min(continued.tolist(), key=lambda index: (-shared[index], self.length[slots[index]]), default=None)
        return None if best is None else int(slots[best])

    def choose(self, prompt: np.ndarray, backlog: np.ndarray, sync: int) -> int:
        """Chooses a free slot on the device that would have the prompt prefilled first.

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


class PartialResponses:
    """What each slot has sampled so far, and what it needs to go on."""

    def __init__(self, slots: int, max_response: int) -> None:
        self.last_token, self.budget, self._length = np.zeros((3, slots), np.int32)
        self.key = np.zeros((slots, 2), np.uint32)
        self._ids = np.zeros((slots, max_response), np.int32)
        self._logp, self._entropy = np.zeros((2, slots, max_response), np.float32)

    def begin(self, slot: int, request: Request) -> None:
        self.last_token[slot], self.budget[slot], self._length[slot] = request.prompt[-1], request.max_tokens, 0
        self.key[slot] = np.random.SeedSequence(request.seed).generate_state(2)

    def extend(self, slots: np.ndarray, sampled: Sampled) -> None:
        """`sampled` has one row for each of `slots`."""
        is_new = sampled.ids >= 0
        rows, steps = np.nonzero(is_new)
        places = slots[rows], self._length[slots[rows]] + steps
        self._ids[places], self._logp[places] = sampled.ids[is_new], sampled.logp[is_new]
        self._entropy[places] = sampled.entropy[is_new]
        self._length[slots] += is_new.sum(axis=1)
        self.budget[slots] -= is_new.sum(axis=1)
        self.last_token[slots] = self._ids[slots, self._length[slots] - 1]

    def stop_length(self, slot: int, stop: Callable[[np.ndarray], int | None], new_tokens: int) -> int | None:
        """Returns how many ids a request's stop rule keeps, if it has stopped."""
        ids = self._ids[slot, : self._length[slot]].copy()
        if stop(ids) is None:
            return None
        # The earliest stop counts, so that the result does not depend on how often the host looks.
        answers = (stop(ids[:length]) for length in range(len(ids) - new_tokens + 1, len(ids) + 1))
        return next(answer for answer in answers if answer is not None)

    def take(self, slot: int, tag: int, length: int | None) -> Response:
        """Returns the slot's response, or only its first `length` tokens."""
        arrays = (self._ids, self._logp, self._entropy)
        return Response(tag, *(array[slot, : self._length[slot]][:length].copy() for array in arrays))


def _columns(by_device: list[list[tuple[int, ...]]], room: int, fields: int) -> np.ndarray:
    """Pads each device's tuples with zeros to `room`, and returns an array [fields, devices * room]."""
    columns = np.zeros((fields, len(by_device), room), np.int32)
    for device, entries in enumerate(by_device):
        columns[:, device, : len(entries)] = np.reshape(entries, (-1, fields)).T
    return columns.reshape(fields, -1)
