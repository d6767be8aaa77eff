"""Goes over an update's samples, with one optimiser step for each mini-batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from pcsd_jax.hardware.compiling import Call, Program
from pcsd_jax.hardware.layout import EACH, SAME, placed
from pcsd_jax.learning.feeding import Feeder
from pcsd_jax.learning.packing import MicroBatch, Shape
from pcsd_jax.learning.samples import Sample, minibatches, padded_columns
from pcsd_jax.learning.schedule import learning_rate
from pcsd_jax.learning.step import State, Sums, TrainStep
from pcsd_jax.learning.step_metrics import StepMetrics, StepResult, TokenValues, summarise_steps
from pcsd_jax.learning.teacher_targets import TeacherTargets
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.model.pages import Pages, Responses
from pcsd_jax.rollout.tasks import ROW_ORDER


class Diverged(Exception):
    """Too many steps in a row had a gradient that was not finite."""

    def __init__(self, samples: Sequence[Sample], rows: np.ndarray) -> None:
        self.samples, self.rows = samples, rows  # all of the update's, and the numbers of the last mini-batch's


class Learner:
    """The step on all devices. `base` is LoRA's frozen weights, or empty. `state` and `columns` give only shapes."""

    def __init__(
        self,
        step: TrainStep,
        feeder: Feeder,
        state: State,
        base: Variables,
        columns: Mapping[str, jax.ShapeDtypeStruct],
        targets: TeacherTargets | None = None,
    ) -> None:
        self.step, self.feeder, self.columns, self.targets = step, feeder, columns, targets
        self._state_shapes, self._base = state, base
        layout = feeder.layout
        specs = jax.tree.map(lambda x: x.sharding.spec, state)

        def zero_sums() -> Sums:
            def zeros(x: Any) -> jax.Array:
                return jnp.zeros((len(layout.devices), *x.sharding.shard_shape(x.shape)))

            grads, learned_grads = jax.tree.map(zeros, (state.trained, state.learned))
            return Sums(grads, learned_grads, jnp.zeros(len(layout.devices)))

        def apply(state: State, sums: Sums, rate: jax.Array) -> tuple[State, jax.Array]:
            return step.apply(state, sums, rate, specs.trained)

        inputs = specs.trained, layout.specs(base), SAME, EACH, EACH, SAME
        self._zero_sums = Program(jax.jit(zero_sums, out_shardings=layout.each))
        self._accumulate = layout.map(step.accumulate, inputs, (EACH, SAME), donate=(3,))
        self._apply = layout.map(apply, (specs, EACH, EACH), (specs, SAME), donate=(0,))
        self._sum_shapes = placed(jax.eval_shape(zero_sums), layout.each)

    def optimise(
        self, state: State, samples: Sequence[Sample], update: int, teacher: Any = None
    ) -> tuple[State, StepMetrics]:
        """The new state reuses the memory of the given one. Only a `divergence` reads the teacher's weights."""
        config, batches = self.step.config, []
        for epoch in range(config.train.epochs):
            seed = (ROW_ORDER, config.seed, update, epoch) if epoch else (ROW_ORDER, config.seed, update)
            batches += minibatches(samples, config.train.minibatch_rows, seed)
        return self.take_steps(state, samples, batches, update, self.targets.head(teacher) if self.targets else None)

    def take_steps(
        self,
        state: State,
        samples: Sequence[Sample],
        batches: Sequence[np.ndarray],
        update: int,
        teacher_head: Any = None,
    ) -> tuple[State, StepMetrics]:
        """Like `optimise`, for mini-batches that the caller has chosen. Each lists numbers of samples."""
        config, devices = self.step.config, len(self.feeder.layout.devices)
        rate = learning_rate(config.train, update)
        steps, tokens_before = [], self.feeder.tokens.copy()
        for rows in tqdm(batches, "learning", unit="step", leave=False, disable=None):
            sums, values = self.accumulate(state, [samples[row] for row in rows], update, teacher_head)
            state, norm = self._apply(state, sums, self.feeder.distribute([np.float32(rate)] * devices))
            del sums  # It is as large as the weights, and the next mini-batch makes its own.
            steps.append(StepResult(values, float(norm)))
            if int(state.skipped_in_a_row) >= config.train.max_skipped_steps:
                raise Diverged(samples, rows)
        tokens = self.feeder.tokens - tokens_before
        return state, summarise_steps(steps, self.step.method, rate, tokens)

    def accumulate(
        self, state: State, samples: Sequence[Sample], update: int, teacher_head: Any = None
    ) -> tuple[Sums, TokenValues]:
        """A mini-batch's summed gradients, and each sample's per-token values."""
        sums = self._zero_sums()

        def add(batch: MicroBatch, pages: Pages, responses: Responses) -> Mapping[str, jax.Array]:
            nonlocal sums
            columns = self.feeder.distribute([self._padded(rows, batch.shape, update) for rows in batch.bins])
            inputs = pages, responses, columns, self.targets.hidden(batch.bins, batch.shape) if self.targets else None
            sums, values = self._accumulate(state.trained, self._base, state.learned, sums, inputs, teacher_head)
            return values

        values = self.feeder.run(samples, add)
        return sums, {sample: values[sample] for sample in samples}

    def calls(self) -> list[Call]:
        """The step's programs. Those called "accumulate" follow `packer.shapes`."""
        state, sums, feeder = self._state_shapes, self._sum_shapes, self.feeder
        calls = []
        for shape in feeder.packer.shapes:
            hidden, head = self.targets.shapes(shape) if self.targets else (None, None)
            batch = *feeder.abstract_batch(shape), feeder.abstract(self._padded([], shape, 0)), hidden
            arguments = state.trained, self._base, state.learned, sums, batch, head
            calls.append(Call("accumulate", self._accumulate, arguments))
        apply = Call("apply", self._apply, (state, sums, feeder.abstract(np.float32(0))), has_layers=False)
        return [*calls, apply, Call("zero sums", self._zero_sums, (), has_layers=False)]

    def _padded(self, samples: Any, shape: Shape, update: int) -> dict[str, Any]:
        return padded_columns(samples, self.columns, shape.rows) | {"update": np.int32(update)}
