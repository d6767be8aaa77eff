"""A scan over the tree of pages (see `pages.py`), in which a page starts from the state that its parent left.

Pages at the same depth do not depend on each other, so a *wave* of them is computed at a time. The state after every
page is kept for as long as one layer runs, because its children and the backward pass both need it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pcsd_jax.model.pages import NO_PAGE, PAGE, Pages

# (states [wave, ...], the pages' inputs [wave, ...]) → (the states after those pages, their outputs [wave, ...])
PageStep = Callable[[Array, Any], tuple[Array, Array]]


class Tree(NamedTuple):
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
    """The state after the last page, and the outputs [pages, ...]. Every row starts from the state `first`.

    Gradients flow only from the outputs to the inputs: the first and the last state are a prefix's, which gets none.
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
