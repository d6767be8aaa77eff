"""Finds validation tasks that training deals too. Another seed need not mean another question."""

import logging
import time
from collections.abc import Callable, Iterator

logger = logging.getLogger(__name__)


def warn_of_overlap(name: str, opening: Callable[[int], int], train: range, valid: range, seconds: float) -> None:
    """`opening` gives a hash of the text with which a seed's game starts. A slow game is compared only in part."""
    start = time.monotonic()
    validated = [opening(seed) for seed in _until(valid, start + seconds / 4)]
    only_validated, trained = set(validated), 0
    for seed in _until(train, start + seconds):
        only_validated.discard(opening(seed))
        trained += 1
        if not only_validated:
            break
    shared = sum(text not in only_validated for text in validated)
    if len(validated) < len(valid) or (only_validated and trained < len(train)):
        message = "%s is slow to start, so only %d of its validation tasks were compared with %d training tasks."
        logger.info(message, name, len(validated), trained)
    if len(validated) > 1 and len(set(validated)) == 1:
        logger.info("All validation tasks of %s start with one text, so they cannot be told from training's.", name)
    elif shared:
        logger.warning(
            "%d of %d validation tasks (%.0f%%) of %s start with the same text as a training task. Unless the game "
            "hides part of its puzzle, validation will reward memorising. Give the game more questions, or lower "
            "env.train_seeds.",
            shared,
            len(validated),
            100 * shared / len(validated),
            name,
        )


def _until(seeds: range, deadline: float) -> Iterator[int]:
    for seed in seeds:
        yield seed
        if time.monotonic() > deadline:
            return
