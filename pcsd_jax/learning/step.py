"""The optimiser step, written once as one device's pure work over a named axis.

It has two halves, because a mini-batch does not fit in memory at once. `accumulate` adds a micro-batch's gradient to
sums over tokens, and `apply` divides by their count. The loss is therefore a true mean over the mini-batch, however
that is split over micro-batches and devices.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from ml_collections import ConfigDict

from pcsd_jax.hardware.layout import AXIS, SAME, weight_path
from pcsd_jax.hardware.weight_roles import role_of
from pcsd_jax.model.divergence import LastLayer, divergences
from pcsd_jax.model.logprobs import LanguageModel, Variables
from pcsd_jax.objective import in_step
from pcsd_jax.objective.interface import Method
from pcsd_jax.objective.losses import Tokens
from pcsd_jax.objective.means import mean_of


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
