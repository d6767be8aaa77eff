"""Reports the questions of a held-out file that the training file has too."""

import logging
from collections.abc import Iterable, Sequence

logger = logging.getLogger(__name__)


def warn_of_shared_questions(train: Iterable[str], held_out: Sequence[str]) -> None:
    trained = {text.casefold() for text in train}
    if shared := [text for text in held_out if text.casefold() in trained]:
        logger.warning(
            "%d of %d held-out questions (%.1f%%) are training questions too, so their scores will reward memorising. "
            "The first is %.200r.",
            len(shared),
            len(held_out),
            100 * len(shared) / len(held_out),
            shared[0],
        )
