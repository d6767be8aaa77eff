"""Brings the teacher's last hidden states from scoring to the step, for a method with a `divergence`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pcsd_jax.hardware.compiling import Program
from pcsd_jax.hardware.layout import Layout
from pcsd_jax.learning.packing import Shape
from pcsd_jax.model.divergence import LastLayer
from pcsd_jax.model.logprobs import LanguageModel, Variables


@dataclasses.dataclass(frozen=True)
class HiddenStates:
    """A scored micro-batch's, which can be indexed as if they were [devices, rows, T, width]."""

    distinct: np.ndarray  # [devices, tokens, width]
    place: np.ndarray  # [devices, rows, T] as in `Responses`

    def __getitem__(self, index: tuple) -> np.ndarray:
        return self.distinct[index[0], self.place[index]]


class TeacherTargets:
    """`teacher` is the teacher's model, which may be wider than the student."""

    def __init__(self, teacher: LanguageModel, layout: Layout, max_response: int) -> None:
        self._teacher, self._layout, self._max_response = teacher, layout, max_response
        self._copy = Program(jax.jit(lambda x: jnp.copy(x).astype(teacher.compute.dtype), out_shardings=layout.same))

    def head(self, weights: Variables) -> jax.Array:
        """A whole copy on each device. The step overwrites the weights of a live teacher."""
        return self._copy(weights["params"]["embed_tokens" if self._teacher.spec.tied else "lm_head"]["weight"])

    def hidden(self, bins: Sequence[Any], shape: Shape) -> jax.Array:
        """[devices, padded tokens, width] for bins of samples. A host gathers only those of its own devices."""
        by_device = [[x.teacher_hidden for x in samples if x.teacher_hidden is not None] for samples in bins]
        wanted = self.shapes(shape, max(sum(map(len, arrays)) for arrays in by_device)).hidden

        def on_device(index: Any) -> np.ndarray:
            arrays = by_device[index[0].start or 0]
            padding = np.zeros((wanted.shape[1] - sum(map(len, arrays)), wanted.shape[2]), wanted.dtype)
            return np.concatenate([*arrays, padding])[None]

        return jax.make_array_from_callback(wanted.shape, self._layout.each, on_device)

    def shapes(self, shape: Shape, response_tokens: int = 0) -> Any:
        """What the step is given. Rows that share their responses can have more of those tokens than a bin holds."""
        spec, compute, layout = self._teacher.spec, self._teacher.compute, self._layout
        tokens = min(shape.tokens, shape.rows * self._max_response)
        tokens += -tokens % compute.logit_chunk
        while tokens < response_tokens:
            tokens *= 2
        hidden = jax.ShapeDtypeStruct((len(layout.devices), tokens, spec.width), compute.dtype, sharding=layout.each)
        head = jax.ShapeDtypeStruct((spec.vocab, spec.width), compute.dtype, sharding=layout.same)
        return LastLayer(hidden, head)  # type: ignore[arg-type]
