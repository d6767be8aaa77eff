"""The optimiser step, written once as one device's pure work over a named axis.

It has two halves, because a mini-batch does not fit in memory at once. `accumulate` adds a micro-batch's gradient to
sums over tokens, and `apply` divides by their count. The loss is therefore a true mean over the mini-batch, however
that is split over micro-batches and devices.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from pcsd_jax.hardware.compiling import Call, Program
from pcsd_jax.hardware.layout import AXIS, EACH, SAME, placed, role_of, weight_path
from pcsd_jax.learning.packing import Collator, MicroBatch, Shape
from pcsd_jax.learning.samples import (
    Sample,
    StepMetrics,
    StepResult,
    TokenValues,
    minibatches,
    padded_columns,
    summarise_steps,
)
from pcsd_jax.learning.scoring import TeacherTargets
from pcsd_jax.model.logprobs import LanguageModel, LastLayer, Variables, divergences
from pcsd_jax.model.pages import Pages, Responses
from pcsd_jax.objective import in_step
from pcsd_jax.objective.in_step import mean_of
from pcsd_jax.objective.losses import Tokens
from pcsd_jax.objective.methods import Method
from pcsd_jax.rollout.task_source import ROW_ORDER


class State(NamedTuple):
    """Everything on the devices that a step changes."""

    trained: Variables  # float32: {"params": ...}, or {"lora": ...}
    optimizer: Any
    skipped_in_a_row: Array  # [] steps without a finite gradient
    learned: Any = None  # The method's own parameters, whole on every device.
    learned_optimizer: Any = None


class Sums(NamedTuple):
    """One device's sums over the tokens of a mini-batch."""

    grads: Variables
    learned_grads: Any
    divisor: Array  # [] of the mean; usually the number of tokens


def _muon_axes(keys: jax.tree_util.KeyPath, _: Array) -> optax.contrib.MuonDimensionNumbers | None:
    """Muon's matrices are stacked [layers, outputs, inputs]. None leaves a weight to Adam."""
    return optax.contrib.MuonDimensionNumbers(2, 1) if role_of(weight_path(keys)).muon else None


def make_optimizer(config: ConfigDict, learning_rate: Array | float) -> optax.GradientTransformation:
    train = config.train
    if train.optimizer == "muon":
        return optax.contrib.muon(
            learning_rate,
            beta=train.adam_b1,
            eps=train.adam_eps,
            weight_decay=train.weight_decay,
            adam_b1=train.adam_b1,
            adam_b2=train.adam_b2,
            muon_weight_dimension_numbers=lambda tree: jax.tree.map_with_path(_muon_axes, tree),
        )
    return optax.adamw(learning_rate, train.adam_b1, train.adam_b2, train.adam_eps, weight_decay=train.weight_decay)


@dataclasses.dataclass(frozen=True)
class TrainStep:
    model: LanguageModel
    method: Method
    config: ConfigDict

    def accumulate(
        self, trained: Variables, base: Variables, learned: Any, sums: Sums, batch: tuple, teacher_head: Array | None
    ) -> tuple[Sums, dict[str, Array]]:
        """Adds one micro-batch. `base` holds the weights that are not trained, if any.

        Also returns every device's per-token values, each [devices, rows, T].
        """
        pages, responses, columns, teacher_hidden = batch

        def summed_loss(trained: Variables) -> tuple[Array, tuple[Tokens, dict]]:
            output = self.model.forward(base | trained, pages)
            logp, entropy = self.model.score(output, pages, responses)
            tokens = in_step.tokens_of(responses.mask, logp, entropy, columns, learned)
            if self.method.divergence:
                divergence = functools.partial(in_step.checked_divergence, self.method, self.config)
                layers = LastLayer(output.hidden, output.head), LastLayer(teacher_hidden, teacher_head)  # type: ignore[arg-type]
                mask = tokens.mask & tokens.has_teacher
                tokens = tokens._replace(divergence=divergences(self.model, divergence, responses, mask, *layers))
            tokens = in_step.with_weights(self.method, tokens, self.config)
            values = in_step.token_values(self.method, tokens, self.config)
            values["factor"], values["count"] = mean_of(self.method, tokens, self.config)
            return (values["factor"] * values["loss/total"]).sum(), (tokens, values)

        # Given references, the backward pass adds each layer's gradient in place, so no second copy of it exists.
        vjp: Any = jax.vjp  # JAX's annotations do not know `with_refs`.
        _, backward, (tokens, values) = vjp(summed_loss, trained, has_aux=True)
        references = jax.tree.map(jax.new_ref, sums.grads)
        backward.with_refs(references)(jnp.ones(()))
        sums = Sums(jax.tree.map(jax.freeze, references), sums.learned_grads, sums.divisor + values["count"].sum())

        if self.method.learned:
            loss, backward = jax.vjp(lambda x: in_step.learned_loss(self.method, tokens, x, self.config), learned)
            sums = sums._replace(learned_grads=optax.tree.add(sums.learned_grads, *backward(values["factor"])))
            values["method/learned_loss"] = loss
        return sums, lax.all_gather(values, AXIS)

    def mean_gradient(self, sums: Sums, specs: Variables) -> tuple[Variables, Array]:
        """The gradient of the mean over all devices' tokens, and its global norm. `specs` says what is sharded."""
        count = _total_count(sums)

        def mean(grad: Array, spec: Any) -> Array:
            # A shard's gradient is already summed over the devices, by the backward pass of its gather.
            return (lax.psum(grad, AXIS) if spec == SAME else grad) / count

        def own_share_of_squares(grad: Array, spec: Any) -> Array:
            return jnp.sum(grad * grad) / (lax.axis_size(AXIS) if spec == SAME else 1)

        grads = jax.tree.map(mean, sums.grads, specs)
        squares = sum(jax.tree.leaves(jax.tree.map(own_share_of_squares, grads, specs)))
        return grads, jnp.sqrt(lax.psum(squares, AXIS))

    def apply(self, state: State, sums: Sums, learning_rate: Array, specs: Variables) -> tuple[State, Array]:
        """Clips the gradient and takes an optimiser step, or none if it is not finite. Also returns its norm."""
        grads, norm = self.mean_gradient(sums, specs)
        clipped = optax.tree.scale(jnp.minimum(1, self.config.train.max_grad_norm / norm), grads)
        changes, optimizer = make_optimizer(self.config, learning_rate).update(clipped, state.optimizer, state.trained)
        stepped = State(optax.apply_updates(state.trained, changes), optimizer, jnp.zeros((), jnp.int32))

        if self.method.learned:
            grads = optax.tree.scale(1 / _total_count(sums), lax.psum(sums.learned_grads, AXIS))
            own_optimizer = self.method.learned.optimizer(self.config)
            changes, optimizer = own_optimizer.update(grads, state.learned_optimizer, state.learned)
            stepped = stepped._replace(learned=optax.apply_updates(state.learned, changes), learned_optimizer=optimizer)
            norm = jnp.where(jnp.isfinite(optax.tree.norm(grads)), norm, jnp.nan)

        skipped = state._replace(skipped_in_a_row=state.skipped_in_a_row + 1)
        return jax.tree.map(lambda new, old: jnp.where(jnp.isfinite(norm), new, old), stepped, skipped), norm


def _total_count(sums: Sums) -> Array:
    """Where a method counts no token of a mini-batch, the gradient is 0 and not 0 / 0."""
    return jnp.maximum(lax.psum(sums.divisor, AXIS), 1)


FLOOR = 0.1  # The share of the learning rate that is left once it has decayed.


def learning_rate(train: ConfigDict, update: int) -> float:
    """Rises linearly over the warm-up, then decays until update `train.decay_updates`. Updates count from 1."""
    if update <= train.warmup_updates:
        return train.learning_rate * update / train.warmup_updates
    if train.decay == "constant":
        return train.learning_rate
    done = min((update - train.warmup_updates) / (train.decay_updates - train.warmup_updates), 1)
    left = 1 - done if train.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    return train.learning_rate * (FLOOR + (1 - FLOOR) * left)


class Diverged(Exception):
    """Too many steps in a row had a gradient that was not finite."""

    def __init__(self, samples: Sequence[Sample], rows: np.ndarray) -> None:
        self.samples, self.rows = samples, rows  # all of the update's, and the numbers of the last mini-batch's


class Learner:
    """The step on all devices. `base` is LoRA's frozen weights, or empty. `state` and `columns` give only shapes."""

    def __init__(
        self,
        step: TrainStep,
        collator: Collator,
        state: State,
        base: Variables,
        columns: Mapping[str, jax.ShapeDtypeStruct],
        targets: TeacherTargets | None = None,
    ) -> None:
        self.step, self.collator, self.columns, self.targets = step, collator, columns, targets
        self._state_shapes, self._base = state, base
        layout = collator.layout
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
        config, devices = self.step.config, len(self.collator.layout.devices)
        rate = learning_rate(config.train, update)
        steps, tokens_before = [], self.collator.tokens.copy()
        for rows in tqdm(batches, "learning", unit="step", leave=False, disable=None):
            sums, values = self.accumulate(state, [samples[row] for row in rows], update, teacher_head)
            state, norm = self._apply(state, sums, self.collator.distribute([np.float32(rate)] * devices))
            del sums  # It is as large as the weights, and the next mini-batch makes its own.
            steps.append(StepResult(values, float(norm)))
            if int(state.skipped_in_a_row) >= config.train.max_skipped_steps:
                raise Diverged(samples, rows)
        tokens = self.collator.tokens - tokens_before
        return state, summarise_steps(steps, self.step.method, rate, tokens)

    def accumulate(
        self, state: State, samples: Sequence[Sample], update: int, teacher_head: Any = None
    ) -> tuple[Sums, TokenValues]:
        """A mini-batch's summed gradients, and each sample's per-token values."""
        sums = self._zero_sums()

        def add(batch: MicroBatch, pages: Pages, responses: Responses) -> Mapping[str, jax.Array]:
            nonlocal sums
            columns = self.collator.distribute([self._padded(rows, batch.shape, update) for rows in batch.bins])
            inputs = pages, responses, columns, self.targets.hidden(batch.bins, batch.shape) if self.targets else None
            sums, values = self._accumulate(state.trained, self._base, state.learned, sums, inputs, teacher_head)
            return values

        values = self.collator.run(samples, add)
        return sums, {sample: values[sample] for sample in samples}

    def calls(self) -> list[Call]:
        """The step's programs. Those called "accumulate" follow `packer.shapes`."""
        state, sums, collator = self._state_shapes, self._sum_shapes, self.collator
        calls = []
        for shape in collator.packer.shapes:
            hidden, head = self.targets.shapes(shape) if self.targets else (None, None)
            batch = *collator.abstract_batch(shape), collator.abstract(self._padded([], shape, 0)), hidden
            arguments = state.trained, self._base, state.learned, sums, batch, head
            calls.append(Call("accumulate", self._accumulate, arguments))
        apply = Call("apply", self._apply, (state, sums, collator.abstract(np.float32(0))), has_layers=False)
        return [*calls, apply, Call("zero sums", self._zero_sums, (), has_layers=False)]

    def _padded(self, samples: Any, shape: Shape, update: int) -> dict[str, Any]:
        return padded_columns(samples, self.columns, shape.rows) | {"update": np.int32(update)}
