"""Packs rows into micro-batches, and feeds those to the devices. Scoring and the step both call `Collator.run`.

A row is cut into *pages* of a few tokens. Rows that begin alike share their first pages, so the pages form a tree, and
a shared page is computed once. A *micro-batch* is what the devices compute in one call: one *bin* of rows for each
device. A bin has one of a few shapes, since each shape is a program to compile.

`Packer` chooses each bin's shape and rows, and `lay_out` writes a bin as arrays. Neither changes the result beyond
rounding, so a reader who follows an update can skip to `Collator` at the end.
"""

import bisect
import collections
import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pcsd_jax.hardware.compiling import Launcher
from pcsd_jax.hardware.layout import Layout
from pcsd_jax.model.pages import MOST_MASKED_TOKENS, NO_PAGE, PAGE, ROW_COPIES, Pages, Responses

WINDOW = 48  # This many waiting rows are tried for the last places in a bin.
REPEATED_PAGES = 8  # A bin loses about this many pages to gaps, and to beginnings that other bins compute too.
FULL_ENOUGH = 0.75  # A shape whose rows would run out before this share of its pages is filled is passed over.


class Shape(NamedTuple):
    """The size of one device's bin."""

    tokens: int
    rows: int
    length: int  # of the longest row that it takes
    page: int = PAGE  # All of a packer's shapes have the same.


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    prompt_ids: np.ndarray  # [prompt]
    response_ids: np.ndarray  # [response]

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.response_ids)

    def extends(self, earlier: "Row") -> bool:
        """Whether this row's prompt begins with all of the earlier row, as a chat's next turn does."""
        prompt = len(earlier.prompt_ids)
        has_response = np.array_equal(self.prompt_ids[prompt : earlier.length], earlier.response_ids)
        return has_response and np.array_equal(self.prompt_ids[:prompt], earlier.prompt_ids)

    def paged_ids(self, page: int = PAGE) -> np.ndarray:
        """[pages, page], with zeros after the response."""
        padding = np.zeros(-self.length % page, np.int32)
        return np.concatenate([self.prompt_ids, self.response_ids, padding], dtype=np.int32).reshape(-1, page)


# A row as its path through the tree of pages. Two rows have the same number where they share a page.
Path = tuple[int, ...]
Bin = dict[Row, Path]


@dataclasses.dataclass(frozen=True)
class MicroBatch:
    shape: Shape
    bins: Sequence[Bin]  # One for each device. Each is in depth-first order, and may be empty.

    @property
    def tokens(self) -> int:
        """The devices compute this many tokens, padding included."""
        return self.shape.tokens * len(self.bins)

    @property
    def padding(self) -> int:
        """This many of the computed tokens belong to no row."""
        used = 0
        for rows in self.bins:
            inner = set().union(*(path[:-1] for path in rows.values()))
            gaps = {path[-1]: -row.length % self.shape.page for row, path in rows.items() if path[-1] not in inner}
            used += self.shape.page * len(inner | gaps.keys()) - sum(gaps.values())
        return self.tokens - used


def bin_shapes(tokens: int, longest_row: int, multiple: int, *, pads_rows: bool, several: bool) -> tuple[Shape, ...]:
    """Returns the shapes for a budget of `tokens`, the main one first. Their sizes are multiples of `multiple`.

    With `several`, bins of 7/8 and 3/8 of the budget are added, with which nearly any total can be met without padding.
    `pads_rows` is for a kernel that copies pages into rows of one length. The small bin then takes the long rows, so
    that the others can have short ones, and one more bin takes many rows that share most of their pages.
    """

    def round_up(size: float) -> int:
        return math.ceil(size / multiple) * multiple

    longest = round_up(longest_row)
    budgets = [round_up(tokens * eighths / 8) for eighths in ((8, 7, 3) if several else (8,))]

    def with_many_rows(budget: int) -> Shape:
        # A row that shares most of its pages adds few tokens, as a chat's turn does. Unused rows cost almost nothing.
        # So a bin has room for a row in every 128 tokens, and a small bin for one in every 24, up to 64 rows.
        return Shape(budget, max(budget // 128, min(budget // 24, 64), 1), min(longest, budget))

    def with_padded_rows(budget: int, length: int) -> Shape:
        return Shape(budget, ROW_COPIES * budget // min(length, budget), min(length, budget))

    if not pads_rows:
        shapes = [with_many_rows(budget) for budget in (*budgets, max(budgets[0], longest))]
    elif not several:
        shapes = [with_padded_rows(max(budgets[0], longest), longest)]
    else:
        usual = max(round_up(0.4 * longest), min(longest, 1024))  # Most rows are shorter than this.
        small = max(budgets.pop(), longest)
        shapes = [with_padded_rows(budget, usual) for budget in budgets]
        shapes += [with_padded_rows(small, longest), with_many_rows(min(small, round_up(MOST_MASKED_TOKENS)))]
    return tuple(dict.fromkeys(shapes))


def chat_shapes(tokens: int, longest_row: int, multiple: int) -> tuple[Shape, ...]:
    """Returns the shapes for chats, largest first. Each has room for many short turns.

    There are more sizes than for other rows, because one or two chats may fill a bin, and splitting a chat over two
    bins would compute its beginning twice.
    """
    longest, largest = (math.ceil(size / multiple) * multiple for size in (longest_row, max(tokens, longest_row)))
    step = math.ceil(max(largest / 8, 512) / multiple) * multiple
    return tuple(Shape(size, max(size // 24, 1), min(longest, size)) for size in range(largest, largest // 4, -step))


@dataclasses.dataclass(frozen=True)
class Packer:
    devices: int
    shapes: tuple[Shape, ...]  # from `bin_shapes`, or with `for_chats` from `chat_shapes`
    for_chats: bool = False

    def split(self, rows: Sequence[Row]) -> Iterator[MicroBatch]:
        """Puts every row into exactly one bin. The result depends on nothing but the rows."""
        waiting = _Waiting(rows, self.shapes[0].page)
        while waiting.paths:
            shape = self._next_shape(waiting)
            yield MicroBatch(shape, [self._fill(shape, waiting) for _ in range(self.devices)])

    def _next_shape(self, waiting: "_Waiting") -> Shape:
        """Finds the mix of shapes that holds the waiting pages with the least padding, and returns its largest."""
        longest, page = max(waiting.lengths), self.shapes[0].page
        long_enough = [shape for shape in self.shapes if shape.length >= longest]
        if not long_enough:
            # A teacher's context can make a row longer than any that was sampled. Doubling keeps such shapes few.
            length = max(shape.length for shape in self.shapes)
            while length < longest:
                length *= 2
            rows = max(self.shapes[0].tokens // length, 1)
            return Shape(rows * length, ROW_COPIES * rows, length, page)  # More rows fit if they share that context.
        if self.for_chats:
            return max(self.shapes, key=lambda shape: self._finished_pages(shape, waiting) / shape.tokens)
        # Short replies to one prompt add few tokens each, so a bin may run out of rows first.
        per_row = page * waiting.pages / len(waiting.paths)
        filled = {shape: shape.rows * per_row / shape.tokens for shape in long_enough}
        enough = min(FULL_ENOUGH, max(filled.values()))
        usable = {shape.tokens // page: shape for shape in reversed(long_enough) if filled[shape] >= enough}
        extra_bins = waiting.pages // max(usable) + self.devices - 1
        pages = math.ceil((waiting.pages + extra_bins * REPEATED_PAGES) / self.devices)
        if pages > 8 * max(usable):
            return usable[max(usable)]
        return usable[max(_cheapest_cover(pages, tuple(usable)))]

    def _finished_pages(self, shape: Shape, waiting: "_Waiting") -> int:
        """Counts the pages that no waiting row would need any more after a micro-batch of this shape."""
        trial = waiting.copy()
        for _ in range(self.devices):
            self._fill(shape, trial)
        return waiting.pages - trial.pages

    def _fill(self, shape: Shape, waiting: "_Waiting") -> Bin:
        """Takes rows from `waiting` until a bin of this shape is full."""
        chosen: Bin = {}
        pages: set[int] = set()

        def take(row: Row) -> None:
            chosen[row] = waiting.remove(row)
            pages.update(chosen[row])

        def cost(row: Row) -> int:
            path = waiting.paths[row]  # The bin may have its first pages already, and only the others cost room.
            return len(path) - bisect.bisect(path, False, key=lambda page: page not in pages)

        def room() -> int:
            return shape.tokens // shape.page - len(pages) if len(chosen) < shape.rows else -1

        if shape.length > self.shapes[0].length:  # This shape is here for the rows that the main one cannot take.
            for row in [row for row in waiting.paths if row.length > self.shapes[0].length]:
                if cost(row) <= room():
                    take(row)
        while window := list(itertools.islice(waiting.paths, WINDOW)):
            # Rows are taken in the tree's order, which shares the most, until there is room for only about two more.
            typical = sum([len(waiting.paths[row]) for row in window]) / len(window)
            next_cost = cost(window[0])
            if room() - next_cost >= 1.5 * typical or next_cost <= min(room(), typical / 2):
                take(window[0])
                continue
            gains = [waiting.pages_used_only_by(row) for row in window]
            best = _best_fit([cost(row) for row in window], gains, room())
            if best is None:
                break
            take(window[best])
        # Of rows that end in the same page, the longest must come last: `lay_out` keeps its ids.
        return dict(sorted(chosen.items(), key=lambda item: (item[1], item[0].length)))


class _Waiting:
    """The rows that are in no bin yet, in depth-first order."""

    def __init__(self, rows: Sequence[Row], size: int) -> None:
        numbers: dict[tuple[int, bytes], int] = {}  # (the page before, the page's ids) → the page's number
        paths = {}
        for row in rows:
            path, page = [], -1
            for ids in row.paged_ids(size).view(f"V{4 * size}").ravel().tolist():  # each page's ids as bytes
                page = numbers.setdefault((page, ids), len(numbers))
                path.append(page)
            paths[row] = tuple(path)
        # A turn of a chat needs no last page of its own: the next turn's page begins with the same tokens.
        for later, row in itertools.pairwise(reversed(rows)):
            if len(paths[later]) > len(paths[row]) and later.extends(row):
                paths[row] = paths[later][: len(paths[row])]
        self.paths = collections.OrderedDict(sorted(paths.items(), key=lambda item: item[1]))
        self.lengths = collections.Counter(row.length for row in paths)
        self._uses = np.bincount(np.fromiter(itertools.chain(*paths.values()), int)).tolist()  # by page
        self.pages = len(self._uses) - self._uses.count(0)  # how many distinct ones the rows have

    def copy(self) -> "_Waiting":
        other = copy.copy(self)
        other.paths, other.lengths, other._uses = self.paths.copy(), self.lengths.copy(), self._uses.copy()
        return other

    def pages_used_only_by(self, row: Row) -> int:
        """Counts the pages that no other waiting row has. Rows share only beginnings, so these end the path."""
        path = self.paths[row]
        return len(path) - bisect.bisect(path, False, key=lambda page: self._uses[page] == 1)

    def remove(self, row: Row) -> Path:
        self.pages -= self.pages_used_only_by(row)
        path = self.paths.pop(row)
        for page in path:
            self._uses[page] -= 1
        self.lengths[row.length] -= 1
        if not self.lengths[row.length]:
            del self.lengths[row.length]
        return path


def _best_fit(costs: Sequence[int], gains: Sequence[int], room: int) -> int | None:
    """Returns the index of the row that fits and, alone or with a second one, gains the most, or else None."""
    cost, gain = np.array(costs), np.array(gains)
    if cost.min() > room:
        return None
    pair_fits = (cost[:, None] + cost <= room) & ~np.eye(len(cost), dtype=bool)
    with_best_partner = gain + np.where(pair_fits, gain, 0).max(axis=1)
    return int(np.argmax(np.where(cost <= room, with_best_partner, -1)))


@functools.cache
def _cheapest_cover(pages: int, sizes: tuple[int, ...]) -> tuple[int, ...]:
    """Returns bin sizes that add up to at least `pages`. Each bin counts a little extra, so fewer are preferred."""
    if pages <= 0:
        return ()
    covers = [(size, *_cheapest_cover(pages - size, sizes)) for size in sizes]
    return min(covers, key=lambda cover: sum(cover) + REPEATED_PAGES * len(cover))


def lay_out(rows: Bin, shape: Shape, max_response: int) -> tuple[Pages, Responses]:
    """Writes one bin as host arrays, which `Pages` explains. The rows must be in depth-first order."""
    size, page_count = shape.page, shape.tokens // shape.page
    ids, positions = np.zeros((2, page_count, size), np.int32)
    last_page_below = np.arange(page_count, dtype=np.int32)  # the last page that can see each one
    table, owned = np.full((2, shape.rows, shape.length // size), NO_PAGE, np.int32)
    owner = np.full(page_count, NO_PAGE, np.int32)

    # These arrays have one entry for each page of each row.
    placed: dict[int, int] = {}  # A page's number in the tree → its place in this bin.
    page = np.array([placed.setdefault(number, len(placed)) for path in rows.values() for number in path], int)
    page_counts = np.array([len(path) for path in rows.values()], int)
    row, depth = np.nonzero(np.arange(table.shape[1]) < page_counts[:, None])

    # Where rows share a page that one of them ends in, the longer row comes later, and so its ids are kept.
    ids[page] = np.concatenate([ids[:0], *(member.paged_ids(size) for member in rows)])
    positions[page] = depth[:, None] * size + np.arange(size)
    table[row, depth] = page
    np.maximum.at(last_page_below, page, table[row, page_counts[row] - 1])
    _, first = np.unique(page, return_index=True)
    owned[row[first], depth[first]] = page[first]
    owner[page[first]] = row[first] * table.shape[1] + depth[first]
    ends = np.repeat((last_page_below + 1) * size, size)
    pages = Pages(ids.ravel(), positions.ravel(), ends, table, owned, owner)
    return pages, _find_responses(list(rows), table, shape, max_response)


def _find_responses(rows: Sequence[Row], table: np.ndarray, shape: Shape, max_response: int) -> Responses:
    tokens, size = shape.tokens, shape.page
    prompt_lengths = np.array([len(row.prompt_ids) for row in rows], int)
    response_lengths = np.array([len(row.response_ids) for row in rows], int)
    # These arrays have one entry for each response token of each row.
    row, step = np.nonzero(np.arange(max_response) < response_lengths[:, None])
    position = prompt_lengths[row] + step
    token, before = (table[row, x // size] * size + x % size for x in (position, position - 1))

    is_response = np.zeros(tokens, bool)
    is_response[token] = True
    index = np.cumsum(is_response)[token] - 1  # among the distinct ones
    distinct, previous = np.zeros((2, tokens), np.int32)
    place = np.full((len(table), max_response), -1, np.int32)
    distinct[index], previous[index], place[row, step] = token, before, index
    return Responses(distinct, previous, np.int32(is_response.sum()), place)


@dataclasses.dataclass(frozen=True)
class Collator:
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
        """Packs the rows, calls `call` on each micro-batch, and returns each row's part of the results.

        `on_host(call(...))` must be a tree of arrays [devices, rows, T]. A row gets that tree with arrays [response].
        """
        results = {}
        with Launcher(self.layout.choices.launch_blocks) as launcher:
            for batch, started in self._one_ahead(rows, functools.partial(launcher.submit, call)):
                leaves, structure = jax.tree.flatten(on_host(jax.device_get(started.result())))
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
        """Returns the shapes and shardings that `distribute` would give if every device had a tree like this."""
        devices, sharding = len(self.layout.devices), self.layout.each
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((devices, *x.shape), x.dtype, sharding=sharding), tree)

    def abstract_batch(self, shape: Shape) -> tuple[Pages, Responses]:
        return self.abstract(lay_out({}, shape, self.max_response))

    def distribute(self, by_device: Sequence[Any]) -> Any:
        """Puts one tree of host arrays on each device."""
        return self.layout.distribute(jax.tree.map(lambda *arrays: np.stack(arrays), *by_device))

    def _one_ahead(self, rows: Sequence[Row], start: Callable) -> Iterator[tuple[MicroBatch, Any]]:
        """Starts each micro-batch before it yields the one before, so that the devices never wait for the host."""
        started: collections.deque = collections.deque()
        for batch in self.packer.split(rows):
            arrays = self.distribute([lay_out(members, batch.shape, self.max_response) for members in batch.bins])
            started.append((batch, start(batch, *arrays)))
            if len(started) > 1:
                yield started.popleft()
        yield from started
