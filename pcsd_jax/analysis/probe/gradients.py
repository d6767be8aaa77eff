"""Each loss term's gradient, from training's own step and on training's own mini-batches."""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from pcsd_jax.episodes import Episode, turns_of
from pcsd_jax.hardware.layout import EACH, SAME
from pcsd_jax.learning.samples import Sample, minibatches, padded_columns, sample_of
from pcsd_jax.learning.step import Learner, Sums
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.objective import in_step, methods
from pcsd_jax.objective.losses import Loss, Sum, Tokens, base_loss
from pcsd_jax.rollout.task_source import ROW_ORDER
from pcsd_jax.runs.checkpoints import Snapshot
from pcsd_jax.training.state import snapshot_shapes
from pcsd_jax.training.trainer import Trainer

POLICY, WHOLE = "policy", "total"  # Terms' names, as in the metrics loss/NAME.
MOST_STEPS = 8
ROUNDING = 1e-8  # A smaller norm is rounding error, as is the KL penalty's before any step, and counts as zero.
_CHOICE = "probed_term"  # A sample's column that says which term counts, so that one compiled step serves them all.


class Gradient(NamedTuple):
    norm: float  # The root mean square over the mini-batches.
    cosine: float | None  # With the policy term's gradient. None if there is none, or if either is zero.


def terms_of(loss: Loss) -> Mapping[str, Loss]:
    return loss.terms if isinstance(loss, Sum) else {WHOLE: loss}


def distillation_term(loss: Loss) -> str | None:
    """The term named distillation, or else the only one that GRPO's loss lacks."""
    added = [name for name in loss.terms if name not in base_loss.terms] if isinstance(loss, Sum) else []
    if "distillation" in added:
        return "distillation"
    return added[0] if len(added) == 1 else None


def first_minibatches(trainer: Trainer, snapshot: Snapshot, scored: Sequence[Episode]) -> list[list[Sample]]:
    """A gradient's norm depends on the size of its batch, so the episodes are dealt out as in successive updates."""
    config, credit = trainer.config, methods.checked_credit(trainer.method, scored, trainer.next_update())
    per_update, batches = config.rollout.tasks * config.rollout.group_size, []
    for update, start in enumerate(range(0, max(len(scored) - per_update, 0) + 1, per_update), 1):
        samples = [sample_of(turn, credit) for turn in turns_of(scored[start : start + per_update])]
        dealt = minibatches(samples, config.train.minibatch_rows, (ROW_ORDER, config.seed, update))
        batches += [(place, [samples[row] for row in rows]) for place, rows in enumerate(dealt)]
    # Every update's first mini-batch comes before any second one, so that all the tasks count.
    return [samples for _, samples in sorted(batches, key=lambda batch: batch[0])[:MOST_STEPS]]


def term_gradients(trainer: Trainer, snapshot: Snapshot, batches: Sequence[Sequence[Sample]]) -> dict[str, Gradient]:
    """At most three gradients exist at a time. They fit where training keeps one and Adam's two moments."""
    names, learner = list(terms_of(trainer.experiment.method.loss)), _choosing_learner(trainer)
    layout = learner.collator.layout
    specs = layout.specs(snapshot.state.trained)
    head = learner.targets.head(trainer.teacher_weights()) if learner.targets else None

    def mean_gradient(sums: Sums) -> tuple[Variables, Array]:
        return learner.step.mean_gradient(sums, specs)

    mean = layout.map(mean_gradient, (EACH,), (specs, SAME))

    def gradient(name: str, samples: Sequence[Sample]) -> tuple[Variables, Array]:
        choice = {f"values/{_CHOICE}": np.array([names.index(name)])}
        chosen = [dataclasses.replace(sample, columns={**sample.columns, **choice}) for sample in samples]
        sums, _ = learner.accumulate(snapshot.state, chosen, snapshot.update + 1, head)
        return mean(sums)

    squares, products = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0)
    for samples in tqdm(batches, "gradients", unit="step", leave=False, disable=None):
        of_policy = None
        for name in sorted(names, key=lambda name: name != POLICY):
            grads, norm = gradient(name, samples)
            of_policy = grads if name == POLICY else of_policy
            squares[name] += 0.0 if float(norm) < ROUNDING else float(norm) ** 2
            products[name] += float(_dot(grads, of_policy)) if of_policy else 0.0
            del grads

    def cosine(name: str) -> float | None:
        scale = math.sqrt(squares[name] * squares.get(POLICY, 0.0))
        return products[name] / scale if scale > 0 else None

    return {name: Gradient(math.sqrt(squares[name] / len(batches)), cosine(name)) for name in names}


def is_proportional_to_coef(trainer: Trainer, snapshot: Snapshot, scored: Sequence[Episode], name: str) -> bool:
    """Whether doubling `pcsd.coef` doubles the term. The method's credit may apply the coefficient, as in `opd`."""
    method, columns = trainer.experiment.method, trainer.programs.learner.columns
    turns = sorted(turns_of(scored), key=lambda turn: not turn.views)[:64]
    lengths = np.array([[len(turn.response_ids)] for turn in turns])
    mask = np.arange(trainer.config.rollout.max_response_tokens) < lengths

    def term(coef: float) -> np.ndarray:
        config = copy.deepcopy(trainer.config)
        config.pcsd.coef = coef
        credit = methods.checked_credit(method, scored, dataclasses.replace(trainer.next_update(), config=config))
        padded = padded_columns([sample_of(turn, credit) for turn in turns], columns, len(turns))

        @jax.jit
        def values(padded: dict, learned: object) -> Array:
            ones = jnp.ones(mask.shape)  # in place of what only the model could give
            tokens = in_step.tokens_of(jnp.asarray(mask), padded["old_logp"] - 0.1, ones, padded, learned)
            tokens = in_step.with_weights(method, tokens._replace(divergence=ones), config)
            return terms_of(method.loss)[name](tokens, config)

        return np.asarray(values(padded | {"update": np.int32(1)}, jax.device_get(snapshot.state.learned)))[mask]

    once, twice = term(1.0), term(2.0)
    return bool(np.linalg.norm(twice - 2 * once) < 1e-3 * np.linalg.norm(once))


def _choosing_learner(trainer: Trainer) -> Learner:
    """Training's learner, but its loss is the one term that each sample names."""
    experiment, learner = trainer.experiment, trainer.programs.learner
    terms = terms_of(experiment.method.loss).values()

    def chosen_term(tokens: Tokens, config: ConfigDict) -> Array:
        choice = tokens.values[_CHOICE]
        own = tokens._replace(values={name: x for name, x in tokens.values.items() if name != _CHOICE})
        # Tracing the method's own loss makes a mistake in it fail with training's message.
        in_step.token_values(experiment.method, own, config)
        return jnp.select([choice == index for index in range(len(terms))], [term(own, config) for term in terms])

    step = dataclasses.replace(learner.step, method=dataclasses.replace(experiment.method, loss=chosen_term))
    columns = {**learner.columns, f"values/{_CHOICE}": jax.ShapeDtypeStruct((1,), np.int32)}
    base = trainer.frozen if trainer.config.model.lora_rank else {}
    state = snapshot_shapes(experiment.plan, experiment.method).state
    return Learner(step, learner.collator, state, base, columns, learner.targets)


@jax.jit
def _dot(first: Variables, second: Variables) -> Array:
    return sum(jax.tree.leaves(jax.tree.map(lambda x, y: jnp.sum(x * y), first, second)), jnp.zeros(()))
