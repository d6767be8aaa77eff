"""The optimiser step: the loss, its gradient, Optax, and their mapping over the devices.

`TrainStep` is one device's pure work, in two halves, because a mini-batch does not fit in memory at once. `accumulate`
adds a micro-batch's gradient to a sum over tokens, and `apply` divides that sum by their count. The loss is therefore a
true mean over the mini-batch, however it is split. `Learner` maps both halves over the devices, and feeds them.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import PartitionSpec
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from pcsd_jax.errors import UserError
from pcsd_jax.hardware.compiling import Call, Program
from pcsd_jax.hardware.devices import compiler_options
from pcsd_jax.hardware.layout import AXIS, EACH, SAME, STACK, Layout, placed, role_of, unstacked, weight_path
from pcsd_jax.learning.packing import Collator, MicroBatch, Shape
from pcsd_jax.learning.samples import (
    Sample,
    StepMetrics,
    TeacherTargets,
    TokenValues,
    idle_values,
    minibatches,
    padded_columns,
    summarise_steps,
)
from pcsd_jax.model.logprobs import LanguageModel, LastLayer, Variables, divergences
from pcsd_jax.model.pages import Pages, Responses
from pcsd_jax.objective.losses import Sum, Tokens, check_shape, is_clipped, kl, mean_terms
from pcsd_jax.objective.methods import Method
from pcsd_jax.rollout.task_source import ROW_ORDER

FINAL_RATE_SHARE = 0.1  # This share of the learning rate is left once it has decayed.


class State(NamedTuple):
    """Everything on the devices that a step changes."""

    trained: Variables  # float32: {"params": ...}, or {"lora": ...}
    optimizer: Any
    skipped_in_a_row: Array  # [] steps without a finite gradient
    learned: Any = None  # the method's own parameters, whole on every device
    learned_optimizer: Any = None


class Sums(NamedTuple):
    """One device's sums over the tokens of a mini-batch."""

    grads: Variables
    learned_grads: Any
    divisor: Array  # [] of the mean; usually the number of tokens


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """What one device computes. It meets the other devices only in collectives over AXIS."""

    model: LanguageModel
    method: Method
    config: ConfigDict

    def accumulate(
        self, trained: Variables, base: Variables, learned: Any, sums: Sums, batch: tuple, teacher_head: Any
    ) -> tuple[Sums, dict[str, Array]]:
        """Adds one micro-batch to `sums`, and returns all devices' `token_values`, each [devices, rows, T]."""
        pages, responses, columns, teacher_hidden = batch
        model, method, config = self.model, self.method, self.config
        if model.compute.unrolled:  # Each layer then has a gradient of its own, and `Linear` reads the stacks.
            base = {"stacks": unstacked(trained, lambda stack, layer: (stack, layer))["params"]}
            trained = unstacked(trained)

        def summed_loss(trained: Variables) -> tuple[Array, tuple[Tokens, dict]]:
            output = model.forward(base | trained, pages)
            logp, entropy = model.score(output, pages, responses)
            tokens = tokens_of(responses.mask, logp, entropy, columns, learned)
            if method.divergence:
                layers = LastLayer(output.hidden, output.head), LastLayer(teacher_hidden, teacher_head)
                taught = tokens.mask & tokens.has_teacher
                tokens = tokens._replace(divergence=divergences(model, self._divergence, responses, taught, *layers))
            tokens = method.weighted(tokens, config)
            values = token_values(method, tokens, config)  # This is where the method's loss is computed.
            # By default the factor is 1 on response tokens, and the count is their number.
            return (values["factor"] * values["loss/total"]).sum(), (tokens, values)

        # This is `sums.grads + jax.grad(summed_loss)(trained)`. Given references to the sums, the backward pass adds
        # each layer's gradient in place, so that the device never holds a second gradient.
        vjp: Any = jax.vjp  # JAX's annotations do not know `with_refs`.
        _, backward, (tokens, values) = vjp(summed_loss, trained, has_aux=True)
        references = jax.tree.map(jax.new_ref, sums.grads)
        backward.with_refs(references)(jnp.ones(()))
        sums = Sums(jax.tree.map(jax.freeze, references), sums.learned_grads, sums.divisor + values["count"].sum())

        if method.learned:
            loss, backward = jax.vjp(lambda params: learned_loss(method, tokens, params, config), learned)
            sums = sums._replace(learned_grads=optax.tree.add(sums.learned_grads, *backward(values["factor"])))
            values["method/learned_loss"] = loss
        return sums, lax.all_gather(values, AXIS)

    def mean_gradient(self, sums: Sums, specs: Variables) -> tuple[Variables, Array]:
        """Returns the gradient of the mean over all devices' tokens, and its norm. `specs` says what is sharded."""
        # Dividing the gradient by the count would make XLA keep a second copy of it on a CPU. Multiplying does not.
        share = 1 / _total_count(sums)

        def mean(grad: Array, spec: Any) -> Array:
            # A shard's gradient is already summed over the devices, by the backward pass of its gather.
            return (lax.psum(grad, AXIS) if spec == SAME else grad) * share

        def own_share_of_squares(grad: Array, spec: Any) -> Array:
            return jnp.sum(grad * grad) / (lax.axis_size(AXIS) if spec == SAME else 1)

        grads = sums.grads
        if self.model.compute.unrolled:
            rest = dict(grads["params"])
            layers = [rest.pop(f"{STACK}_{layer}") for layer in range(self.model.spec.periods)]
            grads = {"params": rest | {STACK: jax.tree.map(lambda *parts: jnp.stack(parts), *layers)}}
        grads = jax.tree.map(mean, grads, specs)
        squares = sum(jax.tree.leaves(jax.tree.map(own_share_of_squares, grads, specs)))
        return grads, jnp.sqrt(lax.psum(squares, AXIS))

    def apply(self, state: State, sums: Sums, learning_rate: Array, specs: Variables) -> tuple[State, Array]:
        """Clips the gradient and takes an optimiser step, or none if it is not finite. It also returns the norm."""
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

    def _divergence(self, student: Array, teacher: Array) -> Array:
        assert self.method.divergence
        divergence = self.method.divergence(student, teacher, self.config)
        if (shape := getattr(divergence, "shape", None)) != student.shape[:1]:
            raise UserError(
                f"The divergence of {self.config.method} must have the shape [tokens], which is {student.shape[:1]} "
                f"here, but it has {shape}. Sum over the vocabulary, which is the last axis."
            )
        return divergence


def _total_count(sums: Sums) -> Array:
    """Where a method counts no token of a mini-batch, the gradient is 0 and not 0 / 0."""
    return jnp.maximum(lax.psum(sums.divisor, AXIS), 1)


def tokens_of(mask: Array, logp: Array, entropy: Array, columns: Mapping[str, Any], params: Any) -> Tokens:
    """Joins the policy's scores and the samples' columns. A column named values/NAME comes from a method's `credit`."""
    values = {name.removeprefix("values/"): x for name, x in columns.items() if name.startswith("values/")}
    fields = {name: x for name, x in columns.items() if not name.startswith("values/")}
    return Tokens(mask, logp, entropy, values=values, params=params, **fields)


def token_values(method: Method, tokens: Tokens, config: ConfigDict) -> dict[str, Array]:
    """Computes the loss as "loss/total", its mean's "factor" and "count", and all that is logged, each [rows, T]."""
    terms = method.loss.terms if isinstance(method.loss, Sum) else {}
    values = {"logp": tokens.logp, "gap": tokens.gap, "weight": tokens.weight, "policy/entropy": tokens.entropy}
    for name, loss in (*terms.items(), ("total", method.loss)):
        values[f"loss/{name}"] = check_shape(loss(tokens, config), tokens, f"The {name} loss of {config.method}")
    if tokens.ref_logp is not None:
        values["policy/kl"] = kl(tokens)
    if tokens.old_logp is not None and ("policy" in terms or not terms):
        values["policy/clip_share"] = is_clipped(tokens, config)

    metrics = method.metrics(tokens, config) if method.metrics else {}
    if not isinstance(metrics, Mapping):
        raise UserError(
            f"The metrics of {config.method} are a {type(metrics).__name__}. Return a dictionary of arrays."
        )
    for name, value in metrics.items():
        values[f"method/{name}"] = check_shape(value, tokens, f"The metric {name!r} of {config.method}")

    counted = tokens.mask & method.counted(tokens) if method.counted else tokens.mask
    values["factor"], values["count"] = mean_terms(counted.astype(jnp.float32), method.mean, config)
    return {name: jnp.where(tokens.mask, value, 0.0) for name, value in values.items() if value is not None}


def learned_loss(method: Method, tokens: Tokens, params: Any, config: ConfigDict) -> Array:
    """Returns the objective [rows, T] of the method's own parameters, which alone get its gradient."""
    assert method.learned
    loss = method.learned.loss(lax.stop_gradient(tokens)._replace(params=params), config)
    return jnp.where(tokens.mask, check_shape(loss, tokens, f"The learned loss of {config.method}"), 0.0)


def make_optimizer(config: ConfigDict, learning_rate: Array | float) -> optax.GradientTransformation:
    train = config.train
    if train.optimizer == "adamw":
        return optax.adamw(learning_rate, train.adam_b1, train.adam_b2, train.adam_eps, weight_decay=train.weight_decay)

    def matrix_axes(keys: jax.tree_util.KeyPath, _: Array) -> optax.contrib.MuonDimensionNumbers | None:
        # Muon's matrices are stacked [layers, outputs, inputs]. None leaves a weight to Adam.
        return optax.contrib.MuonDimensionNumbers(2, 1) if role_of(weight_path(keys)).muon else None

    return optax.contrib.muon(
        learning_rate,
        beta=train.adam_b1,
        eps=train.adam_eps,
        weight_decay=train.weight_decay,
        adam_b1=train.adam_b1,
        adam_b2=train.adam_b2,
        muon_weight_dimension_numbers=lambda tree: jax.tree.map_with_path(matrix_axes, tree),
    )


def learning_rate(train: ConfigDict, update: int) -> float:
    """The rate rises linearly over the warm-up, and then decays until `train.decay_updates`. Updates count from 1."""
    if update <= train.warmup_updates:
        return train.learning_rate * update / train.warmup_updates
    if train.decay == "constant":
        return train.learning_rate
    done = min((update - train.warmup_updates) / (train.decay_updates - train.warmup_updates), 1)
    left = 1 - done if train.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    return train.learning_rate * (FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * left)


def map_over_devices(layout: Layout, work: Callable, inputs: tuple, outputs: tuple, donate: tuple = ()) -> Program:
    """Runs `work` on every device: with `jax.pmap` if the weights are whole, and with `jax.shard_map` under fsdp.

    `inputs` and `outputs` describe its arguments and results. One that is EACH has a leading device axis, of which a
    device sees its own slice. One that is SAME is whole on every device. Weights are described by `layout.specs`.
    """
    options = compiler_options(layout.platform)
    if layout.parallel == "pmap":
        in_axes, out_axes = (tuple(0 if x is EACH else None for x in side) for side in (inputs, outputs))
        mapped = jax.pmap(work, AXIS, in_axes=in_axes, out_axes=out_axes, devices=layout.devices, donate_argnums=donate)
        return Program(mapped, options)

    def on_each(change: Callable, values: tuple, kinds: tuple) -> tuple:
        return tuple(jax.tree.map(change, x) if kind is EACH else x for x, kind in zip(values, kinds, strict=True))

    def on_shards(*args: Any) -> tuple:
        # pmap removes the device axis, but shard_map leaves it there with the length 1.
        return on_each(lambda x: x[None], work(*on_each(lambda x: x[0], args, inputs)), outputs)

    on_shards.__name__ = work.__name__
    in_specs, out_specs = (tuple(PartitionSpec(AXIS) if x is EACH else x for x in side) for side in (inputs, outputs))
    sharded = jax.shard_map(on_shards, mesh=layout.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    return Program(jax.jit(sharded, donate_argnums=donate), options)


class Diverged(Exception):
    """Too many steps in a row had a gradient that was not finite."""

    def __init__(self, samples: Sequence[Sample], rows: np.ndarray) -> None:
        self.samples, self.rows = samples, rows  # all of the update's, and the numbers of the last mini-batch's


class Learner:
    """Runs the step on all devices. `base` is LoRA's frozen weights, or empty. `state` and `columns` give shapes."""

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
            if step.model.compute.unrolled:
                grads = jax.vmap(unstacked)(grads)
            return Sums(grads, learned_grads, jnp.zeros(len(layout.devices)))

        def apply(state: State, sums: Sums, rate: jax.Array) -> tuple[State, jax.Array]:
            return step.apply(state, sums, rate, specs.trained)

        def mean_gradient(sums: Sums) -> tuple[Variables, jax.Array]:
            return step.mean_gradient(sums, specs.trained)

        inputs = specs.trained, layout.specs(base), SAME, EACH, EACH, SAME
        self._zero_sums = Program(jax.jit(zero_sums, out_shardings=layout.each))
        self._accumulate = map_over_devices(layout, step.accumulate, inputs, (EACH, SAME), donate=(3,))
        self._apply = map_over_devices(layout, apply, (specs, EACH, EACH), (specs, SAME), donate=(0,))
        self._mean_gradient = map_over_devices(layout, mean_gradient, (EACH,), (specs.trained, SAME))
        self._sum_shapes = placed(jax.eval_shape(zero_sums), layout.each)

    def optimise(
        self, state: State, samples: Sequence[Sample], update: int, teacher: Any = None
    ) -> tuple[State, StepMetrics]:
        """Shuffles an update's samples into mini-batches, and takes one step for each.

        The new state reuses the memory of the given one. Only a `divergence` reads the weights in `teacher`.
        """
        config, batches = self.step.config, []
        for epoch in range(config.train.epochs):
            batches += minibatches(samples, config.train.minibatch_rows, (ROW_ORDER, config.seed, update, epoch))
        if config.loss.skip_cut_replies:
            is_whole = np.array([not sample.is_cut for sample in samples])
            batches = [rows[is_whole[rows]] for rows in batches if is_whole[rows].any()]
        return self.take_steps(state, samples, batches, update, self._teacher_head(teacher))

    def take_steps(
        self, state: State, samples: Sequence[Sample], batches: Sequence[np.ndarray], update: int, head: Any = None
    ) -> tuple[State, StepMetrics]:
        """Takes one step for each of `batches`, which list numbers of samples. `head` is the teacher's output layer."""
        config, devices = self.step.config, len(self.collator.layout.devices)
        rate = learning_rate(config.train, update)
        steps, tokens_before = [], self.collator.tokens.copy()
        for rows in tqdm(batches, "learning", unit="step", leave=False, disable=None):
            sums, values = self.accumulate(state, [samples[row] for row in rows], update, head)
            state, norm = self._apply(state, sums, self.collator.distribute([np.float32(rate)] * devices))
            del sums  # It is as large as the weights, and the next mini-batch makes its own.
            steps.append((values, float(norm)))
            if int(state.skipped_in_a_row) >= config.train.max_skipped_steps:
                raise Diverged(samples, rows)
        return state, summarise_steps(steps, self.step.method, config, rate, self.collator.tokens - tokens_before)

    def accumulate(
        self, state: State, samples: Sequence[Sample], update: int, head: Any = None
    ) -> tuple[Sums, TokenValues]:
        """Runs `TrainStep.accumulate` over a whole mini-batch. Returns the sums, and each sample's `token_values`."""
        method, config, sums = self.step.method, self.step.config, self._zero_sums()
        values: dict[Any, Any] = {}
        if method.skips_idle_rows(config):
            # A row without an advantage is not computed. Its tokens still count in the divisor, shared by the devices.
            values = {x: idle_values(x, method, config) for x in samples if not np.any(x.columns["advantage"])}
            share = sum(x["count"].sum() for x in values.values()) / len(sums.divisor)
            sums = sums._replace(divisor=self.collator.distribute([np.float32(share)] * len(sums.divisor)))

        def add(batch: MicroBatch, pages: Pages, responses: Responses) -> Mapping[str, jax.Array]:
            nonlocal sums
            columns = self.collator.distribute([self._padded(rows, batch.shape, update) for rows in batch.bins])
            inputs = pages, responses, columns, self.targets.hidden(batch.bins, batch.shape) if self.targets else None
            sums, computed = self._accumulate(state.trained, self._base, state.learned, sums, inputs, head)
            return computed

        values |= self.collator.run([sample for sample in samples if sample not in values], add)
        return sums, {sample: values[sample] for sample in samples}

    def gradient(
        self, state: State, samples: Sequence[Sample], update: int, teacher: Any = None
    ) -> tuple[Variables, jax.Array, TokenValues]:
        """Returns a mini-batch's gradient before clipping, its norm and `token_values`. It takes no step."""
        sums, values = self.accumulate(state, samples, update, self._teacher_head(teacher))
        grads, norm = self._mean_gradient(sums)
        return grads, norm, values

    def calls(self) -> list[Call]:
        """Lists the programs to compile ahead. Those named "accumulate" are in the order of `packer.shapes`."""
        state, sums, collator = self._state_shapes, self._sum_shapes, self.collator
        calls = []
        for shape in collator.packer.shapes:
            hidden, head = self.targets.shapes(shape) if self.targets else (None, None)
            batch = *collator.abstract_batch(shape), collator.abstract(self._padded([], shape, 0)), hidden
            arguments = state.trained, self._base, state.learned, sums, batch, head
            calls.append(Call("accumulate", self._accumulate, arguments))
        apply = Call("apply", self._apply, (state, sums, collator.abstract(np.float32(0))), has_layers=False)
        return [*calls, apply, Call("zero sums", self._zero_sums, (), has_layers=False)]

    def _teacher_head(self, teacher: Any) -> jax.Array | None:
        return self.targets.head(teacher) if self.targets else None

    def _padded(self, samples: Any, shape: Shape, update: int) -> dict[str, Any]:
        return padded_columns(samples, self.columns, shape.rows) | {"update": np.int32(update)}
