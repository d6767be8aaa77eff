"""One pass over an update's samples, with one optimiser step for each mini-batch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from pcsd_jax.episodes import TEACHER, Sample
from pcsd_jax.hardware.compiling import Call, Program
from pcsd_jax.hardware.layout import EACH, SAME, placed
from pcsd_jax.learning.feeding import Feeder
from pcsd_jax.learning.packing import MicroBatch, Row, Shape
from pcsd_jax.learning.schedule import learning_rate
from pcsd_jax.learning.step import Fixed, State, Sums, TrainStep
from pcsd_jax.learning.step_metrics import StepMetrics, StepResult, TokenValues, report_steps
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.model.pages import Pages, Responses
from pcsd_jax.rollout.tasks import ROW_ORDER, shuffled


class Diverged(Exception):
    """Too many steps in a row had a gradient that was not finite."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples = samples  # the last mini-batch


def minibatches(rows: int, most: int, seed: int, update: int) -> list[np.ndarray]:
    """Row numbers, shuffled and split evenly. The result does not depend on the hardware."""
    return np.array_split(shuffled(rows, (ROW_ORDER, seed, update)), math.ceil(rows / most))


class Learner:
    """The step on all devices. `state` gives only shapes and shardings; `base` is LoRA's frozen weights, or empty."""

    def __init__(self, step: TrainStep, feeder: Feeder, state: State, base: Variables) -> None:
        self.step, self.feeder, self._state_shapes, self._base = step, feeder, state, base
        layout = feeder.layout
        specs = jax.tree.map(lambda x: x.sharding.spec, state)

        def zero_sums() -> Sums:
            def zeros(x: Any) -> jax.Array:
                return jnp.zeros((len(layout.devices), *x.sharding.shard_shape(x.shape)))

            grads, learned_grads = jax.tree.map(zeros, (state.trained, state.learned))
            return Sums(grads, learned_grads, jnp.zeros(len(layout.devices), jnp.int32))

        def apply(state: State, sums: Sums, rate: jax.Array) -> tuple[State, jax.Array]:
            return step.apply(state, sums, rate, specs.trained)

        inputs = specs.trained, layout.specs(base), SAME, EACH, EACH
        self._zero_sums = Program(jax.jit(zero_sums, out_shardings=layout.each))
        self._accumulate = layout.map(step.accumulate, inputs, (EACH, SAME), donate=(3,))
        self._apply = layout.map(apply, (specs, EACH, EACH), (specs, SAME), donate=(0,))
        self._sum_shapes = placed(jax.eval_shape(zero_sums), layout.each)

    def optimise(self, state: State, samples: Sequence[Sample], update: int) -> tuple[State, StepMetrics]:
        """The new state reuses the memory of the given one, which can no longer be used."""
        config = self.step.config
        batches = minibatches(len(samples), config.train.minibatch_rows, config.seed, update)
        return self.take_steps(state, [[samples[index] for index in members] for members in batches], update)

    def take_steps(self, state: State, batches: Sequence[Sequence[Sample]], update: int) -> tuple[State, StepMetrics]:
        """Like `optimise`, for mini-batches that the caller has chosen."""
        config, devices = self.step.config, len(self.feeder.layout.devices)
        rate = learning_rate(config.train, update)
        steps, tokens_before = [], self.feeder.tokens.copy()
        for minibatch in tqdm(batches, "learning", unit="step", leave=False, disable=None):
            sums, values = self.accumulate(state, minibatch, update)
            state, norm = self._apply(state, sums, self.feeder.distribute([np.float32(rate)] * devices))
            del sums  # It is as large as the weights, and the next mini-batch makes its own.
            steps.append(StepResult(values, float(norm)))
            if int(state.skipped_in_a_row) >= config.train.max_skipped_steps:
                raise Diverged(minibatch)
        tokens = self.feeder.tokens - tokens_before
        return state, report_steps(steps, self.step.method, rate, tokens)

    def accumulate(self, state: State, samples: Sequence[Sample], update: int) -> tuple[Sums, TokenValues]:
        """A mini-batch's summed gradients, and each sample's per-token values."""
        sums = self._zero_sums()
        by_row = {Row(sample.turn.prompt_ids, sample.turn.response_ids): sample for sample in samples}

        def add(batch: MicroBatch, pages: Pages, responses: Responses) -> Mapping[str, jax.Array]:
            nonlocal sums
            fixed = [self._fixed([by_row[row] for row in rows], batch.shape, update) for rows in batch.bins]
            inputs = pages, responses, self.feeder.distribute(fixed)
            sums, values = self._accumulate(state.trained, self._base, state.learned, sums, inputs)
            return values

        values = self.feeder.run(list(by_row), add)
        return sums, {sample: values[row] for row, sample in by_row.items()}

    def calls(self) -> list[Call]:
        """The step's programs. Those called "accumulate" follow `packer.shapes`."""
        state, sums, feeder = self._state_shapes, self._sum_shapes, self.feeder
        calls = []
        for shape in feeder.packer.shapes:
            batch = *feeder.abstract_batch(shape), feeder.abstract(self._fixed([], shape, 0))
            calls.append(Call("accumulate", self._accumulate, (state.trained, self._base, state.learned, sums, batch)))
        apply = Call("apply", self._apply, (state, sums, feeder.abstract(np.float32(0))), has_layers=False)
        return [*calls, apply, Call("zero sums", self._zero_sums, (), has_layers=False)]

    def _fixed(self, samples: Sequence[Sample], shape: Shape, update: int) -> Fixed:
        """One bin's samples as padded host arrays."""
        method, turns = self.step.method, [sample.turn for sample in samples]

        def padded(rows: Sequence[Any], width: int = self.feeder.max_response) -> np.ndarray:
            array = np.zeros((shape.rows, width), np.float32)
            for index, row in enumerate(rows):
                array[index, : len(row)] = row
            return array

        return Fixed(
            advantage=padded([x.advantage for x in samples], self.feeder.max_response if method.credit else 1),
            old_logp=padded([turn.old_logp for turn in turns]),
            ref_logp=padded([turn.ref_logp for turn in turns]),
            teacher_logp=padded([turn.teacher_logp if TEACHER in turn.views else [] for turn in turns]),
            has_teacher=padded([[TEACHER in turn.views] for turn in turns], 1).astype(bool),
            values={name: padded([x.values[name] for x in samples]) for name in method.value_names},
            update=np.int32(update),
        )
