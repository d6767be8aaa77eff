"""What has been sampled so far in each slot. It is held in arrays, so that a sync costs no work for each slot."""

from collections.abc import Callable

import numpy as np

from pcsd_jax.sampling.requests import Request, Response
from pcsd_jax.sampling.work import Sampled


class PartialResponses:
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
        """How many ids a request's stop rule keeps, if it has stopped."""
        ids = self._ids[slot, : self._length[slot]].copy()
        if stop(ids) is None:
            return None
        # The earliest stop counts, so that the result does not depend on how often the host looks.
        answers = (stop(ids[:length]) for length in range(len(ids) - new_tokens + 1, len(ids) + 1))
        return next(answer for answer in answers if answer is not None)

    def take(self, slot: int, tag: int, length: int | None) -> Response:
        """The slot's response, or only its first `length` tokens."""
        arrays = (self._ids, self._logp, self._entropy)
        return Response(tag, *(array[slot, : self._length[slot]][:length].copy() for array in arrays))
