"""Keeps validation questions out of training."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from pcsd_jax.errors import UserError

logger = logging.getLogger(__name__)

T = TypeVar("T")


def question_key(text: str) -> str:
    """Two questions count as the same if they differ only in letter case or spacing."""
    return "".join(text.casefold().split())


def without_held_out(train: Sequence[T], held_out: Iterable[str], question: Callable[[T], str]) -> list[T]:
    """Returns the training items whose `question` is not among the `held_out` ones, and logs how many are."""
    keys = set(map(question_key, held_out))
    kept, shared = list[T](), list[T]()
    for item in train:
        (shared if question_key(question(item)) in keys else kept).append(item)
    if shared and not kept:
        raise UserError("Every training question is a validation question too. Validate on other questions.")
    if shared:
        logger.warning(
            "%d of %d training questions are validation questions too, and are left out of training. The first is "
            "%.200r.",
            len(shared),
            len(train),
            question(shared[0]),
        )
    return kept
