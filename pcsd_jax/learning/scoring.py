"""Log-probs of sampled responses without gradients: the reference's, the teacher's and the old policy's."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pcsd_jax.hardware.compiling import Call, Program
from pcsd_jax.hardware.layout import AXIS, EACH, SAME, placed, weight_path
from pcsd_jax.hardware.weight_roles import STACK, role_of
from pcsd_jax.learning.feeding import Feeder
from pcsd_jax.learning.packing import Row
from pcsd_jax.learning.teacher_targets import HiddenStates
from pcsd_jax.model.attention import TILE
from pcsd_jax.model.logprobs import LanguageModel, Prefix, Variables
from pcsd_jax.model.memory import memory_shapes
from pcsd_jax.model.pages import Pages, Responses


class Scores(NamedTuple):
    logp: np.ndarray  # [response]
    entropy: np.ndarray  # [response]
    hidden: Any = None  # [response, width] the last layer's, if they were asked for


class Scorer:
    """The scoring programs for weights with the structure of `variables`.

    Under fsdp every micro-batch gathers all the weights again. With `whole`, each device holds a whole copy for as long
    as it scores, which takes more memory and leaves the links between the devices idle.
    """

    def __init__(
        self,
        model: LanguageModel,
        feeder: Feeder,
        variables: Variables,
        whole: bool,
        usual_prefix: int,
        keeps_hidden: bool = False,
    ) -> None:
        layout, dtype = feeder.layout, model.compute.dtype
        self.model, self.feeder, self._usual_prefix = model, feeder, usual_prefix
        self.weight_shapes = layout.sharded_shapes(variables, dtype)
        if whole:
            model = dataclasses.replace(model, compute=dataclasses.replace(model.compute, sharded=False))
            self.weight_shapes = placed(self.weight_shapes, layout.same)

        def score(weights: Variables, pages: Pages, responses: Responses, prefix: Prefix | None) -> tuple[Scores]:
            output = model.forward(weights, pages, prefix)
            hidden = (output.hidden[responses.previous], responses.place) if keeps_hidden else None
            return (lax.all_gather(Scores(*model.score(output, pages, responses), hidden), AXIS),)  # type: ignore[arg-type]

        def read_prefix(weights: Variables, ids: Array, length: Array) -> tuple[Prefix]:
            return (model.read_prefix(weights, ids, length),)

        def gathered(weight: Array) -> Array:
            return lax.with_sharding_constraint(weight.astype(dtype), layout.same)

        def converted(keys: jax.tree_util.KeyPath, weight: Array) -> Array:
            if not whole:
                return weight.astype(dtype)
            # Stacked matrices go layer by layer. A TPU would otherwise gather into a second whole copy first.
            path = weight_path(keys)
            return lax.map(gathered, weight) if STACK in path and role_of(path).fsdp_axes else gathered(weight)

        def convert(variables: Variables) -> Variables:
            return jax.tree.map_with_path(converted, variables)

        specs = jax.tree.map(lambda x: x.sharding.spec, self.weight_shapes)
        self._score = layout.map(score, (specs, EACH, EACH, SAME), (SAME,))
        self._read_prefix = layout.map(read_prefix, (specs, EACH, EACH), (SAME,))
        self._convert = Program(jax.jit(convert, out_shardings=jax.tree.map(lambda x: x.sharding, self.weight_shapes)))

    def prepare(self, variables: Variables) -> Variables:
        """The weights as the programs take them. This makes a copy, unless they are so already."""
        return self._convert(variables) if self._needs_copy(variables) else variables

    def read_prefix(self, weights: Variables, ids: np.ndarray) -> Prefix | None:
        """Reads `ids` [length] once, for all the rows that follow them."""
        if not len(ids):
            return None
        padded = np.pad(ids, (0, self._padded_length(len(ids)) - len(ids))).astype(np.int32)
        inputs = self.feeder.distribute([(padded, np.int32(len(ids)))] * len(self.feeder.layout.devices))
        return self._read_prefix(weights, *inputs)[0]

    def score(self, weights: Variables, rows: Sequence[Row], prefix: Prefix | None = None) -> dict[Row, Scores]:
        def by_row(scores: Scores) -> Scores:
            return scores._replace(hidden=HiddenStates(*scores.hidden)) if scores.hidden else scores

        return self.feeder.run(rows, lambda _, *batch: self._score(weights, *batch, prefix)[0], by_row)

    def prefix_shapes(self) -> Prefix:
        memory = memory_shapes(self.model.spec, self._padded_length(self._usual_prefix), self.model.compute.dtype)
        return placed(Prefix(memory, jax.ShapeDtypeStruct((), jnp.int32)), self.feeder.layout.same)  # type: ignore[arg-type]

    def calls(self, name: str, variables: Variables, with_prefix: bool) -> list[Call]:
        """The programs that scoring with weights like `variables` runs. Those called `name` follow `packer.shapes`."""
        prefix = self.prefix_shapes() if with_prefix else None
        calls = [
            Call(name, self._score, (self.weight_shapes, *self.feeder.abstract_batch(shape), prefix))
            for shape in self.feeder.packer.shapes
        ]
        if with_prefix:
            ids = self.feeder.abstract((np.zeros(self._padded_length(self._usual_prefix), np.int32), np.int32(0)))
            calls.append(Call("read prefix", self._read_prefix, (self.weight_shapes, *ids)))
        if self._needs_copy(variables):
            calls.append(Call("copy weights", self._convert, (variables,), has_layers=False))
        return calls

    def _needs_copy(self, variables: Variables) -> bool:
        pairs = zip(jax.tree.leaves(variables), jax.tree.leaves(self.weight_shapes), strict=True)
        return any(x.dtype != to.dtype or not x.sharding.is_equivalent_to(to.sharding, x.ndim) for x, to in pairs)

    def _padded_length(self, length: int) -> int:
        """The usual length, doubled as often as needed. Each padded length has programs of its own."""
        padded = TILE * max(math.ceil(self._usual_prefix / TILE), 1)
        while padded < length:
            padded *= 2
        return padded
