"""Turns packed rows into arrays, runs a program on them, and hands its results back by row."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from pcsd_jax.hardware.layout import Layout
from pcsd_jax.learning.packing import Bin, MicroBatch, Packer, Row, Shape
from pcsd_jax.model.pages import NO_PAGE, PAGE, Pages, Responses


def lay_out(rows: Bin, shape: Shape, max_response: int) -> tuple[Pages, Responses]:
    """One bin as host arrays. The rows must be in depth-first order."""
    page_count = shape.tokens // PAGE
    ids, positions = np.zeros((2, page_count, PAGE), np.int32)
    last_page_below = np.arange(page_count, dtype=np.int32)  # An unused page is seen only by itself.
    table, owned = np.full((2, shape.rows, shape.length // PAGE), NO_PAGE, np.int32)
    owner = np.full(page_count, NO_PAGE, np.int32)

    # These arrays have one entry for each page of each row.
    placed: dict[int, int] = {}  # A page's number in the tree → its place in this bin.
    page = np.array([placed.setdefault(number, len(placed)) for path in rows.values() for number in path], int)
    page_counts = np.array([len(path) for path in rows.values()], int)
    row, depth = np.nonzero(np.arange(table.shape[1]) < page_counts[:, None])

    # Where rows share a page that one of them ends in, the longer row comes later, and so its ids are kept.
    ids[page] = np.concatenate([ids[:0], *(member.paged_ids() for member in rows)])
    positions[page] = depth[:, None] * PAGE + np.arange(PAGE)
    table[row, depth] = page
    np.maximum.at(last_page_below, page, table[row, page_counts[row] - 1])
    _, first = np.unique(page, return_index=True)
    owned[row[first], depth[first]] = page[first]
    owner[page[first]] = row[first] * table.shape[1] + depth[first]
    ends = np.repeat((last_page_below + 1) * PAGE, PAGE)
    pages = Pages(ids.ravel(), positions.ravel(), ends, table, owned, owner)
    return pages, _find_responses(list(rows), table, shape.tokens, max_response)


def _find_responses(rows: Sequence[Row], table: np.ndarray, tokens: int, max_response: int) -> Responses:
    prompt_lengths = np.array([len(row.prompt_ids) for row in rows], int)
    response_lengths = np.array([len(row.response_ids) for row in rows], int)
    # These arrays have one entry for each response token of each row.
    row, step = np.nonzero(np.arange(max_response) < response_lengths[:, None])
    position = prompt_lengths[row] + step
    token, before = (table[row, x // PAGE] * PAGE + x % PAGE for x in (position, position - 1))

    is_response = np.zeros(tokens, bool)
    is_response[token] = True
    index = np.cumsum(is_response)[token] - 1  # among the distinct ones
    distinct, previous = np.zeros((2, tokens), np.int32)
    place = np.full((len(table), max_response), -1, np.int32)
    distinct[index], previous[index], place[row, step] = token, before, index
    return Responses(distinct, previous, np.int32(is_response.sum()), place)


@dataclasses.dataclass(frozen=True)
class Feeder:
    """Feeds the devices, for scoring and for the step alike."""

    layout: Layout
    packer: Packer
    max_response: int
    check_stop: Callable[[], None] = lambda: None  # Called between micro-batches. It raises to stop the run.
    # Running totals of the rows' "real" tokens, of those "computed" for them, and of the "unused" among those.
    tokens: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    def run(
        self,
        rows: Sequence[Row],
        call: Callable[[MicroBatch, Pages, Responses], Any],
        on_host: Callable[[Any], Any] = lambda result: result,
    ) -> dict[Row, Any]:
        """Each row's part of `on_host(call(...))`: a tree of arrays [devices, rows, T] becomes one of [response]."""
        results = {}
        for batch, result in self._one_ahead(rows, call):
            leaves, structure = jax.tree.flatten(on_host(jax.device_get(result)))
            for device, members in enumerate(batch.bins):
                for index, row in enumerate(members):
                    own = [x[device, index, : len(row.response_ids)] for x in leaves]
                    results[row] = jax.tree.unflatten(structure, own)
            self.tokens.update(computed=batch.tokens, unused=batch.padding)
            if jax.process_count() == 1:  # On a pod the check waits for the devices, which would then idle.
                self.check_stop()
        self.check_stop()
        self.tokens["real"] += sum(row.length for row in rows)
        return results

    def abstract(self, tree: Any) -> Any:
        """The shapes and shardings that one device's host arrays have once all devices' are distributed."""
        devices, sharding = len(self.layout.devices), self.layout.each
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((devices, *x.shape), x.dtype, sharding=sharding), tree)

    def abstract_batch(self, shape: Shape) -> tuple[Pages, Responses]:
        return self.abstract(lay_out({}, shape, self.max_response))

    def distribute(self, by_device: Sequence[Any]) -> Any:
        """Puts one tree of host arrays on each device."""
        return self.layout.distribute(jax.tree.map(lambda *arrays: np.stack(arrays), *by_device))

    def _one_ahead(self, rows: Sequence[Row], call: Callable) -> Iterator[tuple[MicroBatch, Any]]:
        """Starts each micro-batch before it yields the one before, so that the devices never wait for the host."""
        started: collections.deque = collections.deque()
        for batch in self.packer.split(rows):
            arrays = self.distribute([lay_out(members, batch.shape, self.max_response) for members in batch.bins])
            started.append((batch, call(batch, *arrays)))
            if len(started) > 1:
                yield started.popleft()
        yield from started
