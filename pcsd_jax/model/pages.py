"""The form in which the model reads many sequences at once.

A *row* is one sequence: a prompt, then its response. Rows are cut into *pages* of a few tokens, and rows that begin
alike share the pages of their common beginning. The distinct pages lie end to end in one flat array, so the model
computes each of them once. `learning/packing.py` chooses the rows and builds these values.

Shared pages make the rows a tree, which is laid out depth first. The tokens that may attend to token j are therefore
one unbroken range: those from j up to, but not including, `ends[j]`. A recurrent layer runs `tree_scan` instead,
in which each page starts from the state that its parent left.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

PAGE = 16  # Short rows get smaller pages, unless the model has recurrent layers.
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
    """Returns the pages of one row, `ids` [length], whose length is a multiple of PAGE."""
    pages = jnp.arange(len(ids) // PAGE)
    return Pages(ids, jnp.arange(len(ids)), jnp.full(len(ids), len(ids)), pages[None], pages[None], pages)


# (states [wave, ...], the pages' inputs [wave, ...]) → (the states after those pages, their outputs [wave, ...])
PageStep = Callable[[Array, Any], tuple[Array, Array]]


class Tree(NamedTuple):
    """Pages at the same depth do not depend on each other, so a *wave* of them is computed at a time."""

    parent: Array  # [pages] The parent of a row's first page is one past the last page.
    waves: Array  # [pages, wave] the pages of each wave, then NO_PAGE
    wave_count: Array  # []


def tree_of(pages: Pages, wave: int) -> Tree:
    depth = pages.positions[::PAGE] // PAGE
    page = jnp.arange(len(depth))
    # In depth-first order, a page's parent is the last page before it that is one step higher.
    above = (page < page[:, None]) & (depth == depth[:, None] - 1)
    parent = jnp.where(depth == 0, len(page), jnp.where(above, page, 0).max(axis=1))
    place = jnp.sum((page < page[:, None]) & (depth == depth[:, None]), axis=1)  # among the pages of its depth
    waves_above = jnp.sum((depth < depth[:, None]) & (place % wave == 0), axis=1)
    number = waves_above + place // wave
    return Tree(parent, jnp.full((len(page), wave), NO_PAGE).at[number, place % wave].set(page), number.max() + 1)


# The number of waves is known only at run time, and JAX cannot differentiate such a loop by itself.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def tree_scan(step: PageStep, tree: Tree, first: Array, inputs: Any) -> tuple[Array, Array]:
    """Returns the state after the last page, and the outputs [pages, ...]. Every row starts from the state `first`.

    Gradients flow only from the outputs to the inputs: the first and the last state are a prefix's, which gets none.
    Every page's state is kept while one layer runs, because its children and the backward pass both need it.
    """
    return _forward(step, tree, first, inputs)[0]


def _take(arrays: Any, pages: Array) -> Any:
    """NO_PAGE gives another page's values. Whatever is computed from them is dropped when it is written."""
    return jax.tree.map(lambda x: x.at[pages].get(mode="clip"), arrays)


def _put(arrays: Any, pages: Array, values: Any) -> Any:
    return jax.tree.map(lambda x, new: x.at[pages].set(new, mode="drop", unique_indices=True), arrays, values)


def _wave(tree: Tree, number: Array) -> tuple[Array, Array]:
    pages = tree.waves[number]
    return pages, tree.parent.at[pages].get(mode="fill", fill_value=NO_PAGE)


def _forward(step: PageStep, tree: Tree, first: Array, inputs: Any) -> tuple[tuple[Array, Array], tuple]:
    def one_wave(number: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        pages, parents = _wave(tree, number)
        # The barrier ends the read before the write, which can then be done in place.
        states = lax.optimization_barrier(_take(results[0], parents))
        return _put(results, pages, step(states, _take(inputs, pages)))

    states = jnp.broadcast_to(first, (len(tree.parent) + 1, *first.shape))  # All but the last will be overwritten.
    _, outputs = jax.eval_shape(lambda: step(states[:-1], inputs))
    with jax.named_scope("page_waves"):
        states, outputs = lax.fori_loop(0, tree.wave_count, one_wave, (states, jnp.zeros_like(outputs)))
    return (states[-2], outputs), (tree, states, inputs)


def _backward(step: PageStep, saved: tuple, grads: tuple[Array, Array]) -> tuple:
    (tree, states, inputs), (_, d_outputs) = saved, grads

    def one_wave(done: Array, sums: tuple[Array, Any]) -> tuple[Array, Any]:
        (d_states, d_inputs), (pages, parents) = sums, _wave(tree, tree.wave_count - 1 - done)
        _, backward = jax.vjp(step, _take(states, parents), _take(inputs, pages))
        d_parents, d_own = backward(lax.optimization_barrier(_take((d_states, d_outputs), pages)))
        return d_states.at[parents].add(d_parents, mode="drop"), _put(d_inputs, pages, d_own)

    start = jax.tree.map(jnp.zeros_like, (states, inputs))
    with jax.named_scope("page_waves"):
        _, d_inputs = lax.fori_loop(0, tree.wave_count, one_wave, start)
    return None, None, d_inputs


tree_scan.defvjp(_forward, _backward)
