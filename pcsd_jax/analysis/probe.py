"""Plays, scores and takes gradients as a run's first update would, but changes no weights and writes nothing."""

import contextlib
import copy
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from pcsd_jax.analysis.probe_findings import MISMATCHED, POLICY, STUDENT, Findings, Gradient, Reading
from pcsd_jax.episodes import TEACHER, Context, Episode, groups_of, turns_of
from pcsd_jax.learning.samples import Sample, minibatches, padded_columns, sample_of, why_no_gradient
from pcsd_jax.learning.step import Learner, token_values, tokens_of
from pcsd_jax.mixtures import part_weights
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.objective.controls import contexts_by_turn, other_contexts
from pcsd_jax.objective.losses import Loss, Sum, Tokens, base_loss
from pcsd_jax.objective.methods import checked_credit, placed_context
from pcsd_jax.rollout.task_source import ROW_ORDER, Job, training_jobs
from pcsd_jax.sampling.sampler import Request
from pcsd_jax.settings import check_update_size
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.state import initial_snapshot, snapshot_shapes
from pcsd_jax.training.trainer import Trainer

log = logging.getLogger(__name__)

LEAST_EPISODES, LEAST_TASKS = 128, 16  # of the default sample
MOST_STEPS = 8
ROUNDING = 1e-8  # A smaller norm is rounding error, as is the KL penalty's before any step, and counts as zero.
_CHOICE = "probed_term"  # This column of a sample says which term counts, so that one compiled step serves them all.
_SPARE_TOKENS = 8  # Tokens may split differently where two texts meet.


def probe(config: ConfigDict, tasks: int | None = None, devices: Sequence[Any] | None = None) -> Findings:
    """Plays a group of episodes on each of the first `tasks` tasks that training would draw."""
    check_update_size({"--tasks": tasks or 1, "config.rollout.group_size": config.rollout.group_size})
    experiment = set_up(config, devices)
    config, rollout, environments = experiment.config, config.rollout, experiment.environments
    tasks = tasks or max(rollout.tasks, LEAST_TASKS, math.ceil(LEAST_EPISODES / rollout.group_size))
    jobs = training_jobs(environments.tasks("train"), config.seed, 1, tasks, rollout.group_size, part_weights(config))
    snapshot = initial_snapshot(experiment.plan, experiment.method, experiment.tensors, experiment.start)
    # No step is taken, so the optimiser's memory is free for gradients and for the teacher's longer prompts.
    snapshot = dataclasses.replace(snapshot, state=snapshot.state._replace(optimizer=None))

    with Trainer(experiment, snapshot=snapshot) as trainer:
        log.info("Compiling, then playing %d episodes as the student, on %s.", len(jobs), experiment.plan.describe())
        skills = environments.skills_for if trainer.method.student_sees_skills else None
        student = trainer.score(trainer.player.play(trainer.policy(), jobs, rollout.temperature, skills)[0])
        reading, taught = _play_with_contexts(trainer, jobs, student)

        log.info("Taking the gradient of each term of the loss.")
        scored = [episode for episode in student if not episode.failure]
        gradients, counted_tokens = _term_gradients(trainer, _first_minibatches(trainer, scored))
        term = distillation_term(trainer.method.loss)
        follows_coef = term is not None and _is_proportional_to_coef(trainer, scored, term)
    cause = why_no_gradient(scored, config, counted_tokens)
    return Findings(config, reading, {STUDENT: student} | taught, gradients, term, follows_coef, cause)


def distillation_term(loss: Loss) -> str | None:
    """The term named distillation, or else the only one that GRPO's loss lacks."""
    added = [name for name in loss.terms if name not in base_loss.terms] if isinstance(loss, Sum) else []
    if "distillation" in added:
        return "distillation"
    return added[0] if len(added) == 1 else None


def _play_with_contexts(
    trainer: Trainer, jobs: Sequence[Job], scored: Sequence[Episode]
) -> tuple[Reading, dict[str, list[Episode]]]:
    """Lets the teacher play with the weights and the prompts with which it scores, and then with another task's."""
    if not trainer.method.has_teacher:
        return "no teacher", {}
    config, environments, groups = trainer.config, trainer.environments, groups_of(scored)
    own = contexts_by_turn(groups, trainer.next_update())
    # Any other context than the task's own text may tell how an episode ended, which no player can know.
    for episode in scored:
        for turn, contexts in zip(episode.turns, own, strict=False):
            read = turn.views[TEACHER].context if TEACHER in turn.views else None
            if turn.privileged != "" and read != contexts[episode.group]:
                return "after the episode", {}
    spare = [placed_context(text, config) for text in environments.skill_texts()]
    others = [other_contexts(contexts, spare) for contexts in own]

    plan, chat, student = trainer.experiment.plan, environments.chat, trainer.programs.sampler.shape

    def longest_prompt(context: Context) -> int:
        copies = 2 if context.earlier_reply else 1  # The student's last message is then sent twice.
        return sum(map(len, chat.in_context(chat.prompt("?"), context))) + copies * student.max_prompt + _SPARE_TOKENS

    max_prompt = max(map(longest_prompt, set().union(*own, *others)))
    plan = dataclasses.replace(plan, spec=plan.teacher_spec or plan.spec)
    sampler = plan.sampler(plan.model(chat.size), chat.end_ids, max_prompt, student.max_response)

    def play(contexts: Sequence[Sequence[Context]]) -> list[Episode]:
        def in_context(request: Request) -> Request:
            job = jobs[request.tag]
            turn, *is_helper = request.seed[len(job.seed) :]
            context = Context() if is_helper else contexts[min(turn, len(contexts) - 1)][job.group]
            prompt = chat.in_context(request.prompt, context)
            return dataclasses.replace(request, prompt=np.concatenate(prompt))

        player = dataclasses.replace(trainer.player, sampler=_Rewriting(sampler, in_context))  # type: ignore[arg-type]
        skills = environments.skills_for if trainer.method.student_sees_skills else None
        return player.play(trainer.teacher_weights(), jobs, config.rollout.temperature, skills)[0]

    log.info("Playing them as the teacher.")
    taught = play(own)
    if all(context.is_empty for contexts in others for context in contexts):
        return "nothing" if all(x[0].is_empty for x in own) else "the same for every task", {
            TEACHER: taught,
            MISMATCHED: taught,
        }
    log.info("Playing them with another task's context.")
    return "by task", {TEACHER: taught, MISMATCHED: play(others)}


@dataclasses.dataclass(frozen=True)
class _Rewriting:
    """A sampler, or its stream, that changes each request on its way in.

    The turns so keep the student's prompts, on which a chat's next prompt builds.
    """

    inner: Any
    rewrite: Callable[[Request], Request]

    @contextlib.contextmanager
    def open(self, variables: Variables, temperature: float) -> Iterator["_Rewriting"]:
        with self.inner.open(variables, temperature) as stream:
            yield _Rewriting(stream, self.rewrite)

    def submit(self, request: Request) -> None:
        self.inner.submit(self.rewrite(request))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


def _first_minibatches(trainer: Trainer, scored: Sequence[Episode]) -> list[list[Sample]]:
    """A gradient's norm depends on the size of its batch, so the episodes are dealt out as in successive updates."""
    config, credit = trainer.config, checked_credit(trainer.method, scored, trainer.next_update())
    per_update, batches = config.rollout.tasks * config.rollout.group_size, []
    for update, start in enumerate(range(0, max(len(scored) - per_update, 0) + 1, per_update), 1):
        samples = [sample_of(turn, credit) for turn in turns_of(scored[start : start + per_update])]
        dealt = minibatches(samples, config.train.minibatch_rows, (ROW_ORDER, config.seed, update))
        batches += [(place, [samples[row] for row in rows]) for place, rows in enumerate(dealt)]
    # Every update's first mini-batch comes before any second one, so that all the tasks count.
    return [samples for _, samples in sorted(batches, key=lambda batch: batch[0])[:MOST_STEPS]]


def _term_gradients(trainer: Trainer, batches: Sequence[Sequence[Sample]]) -> tuple[dict[str, Gradient], int]:
    """Each term's gradient, and the tokens that the loss counts.

    At most three gradients exist at a time, so they fit where training keeps one and Adam's two moments.
    """
    names, learner = list(_terms_of(trainer.method.loss)), _choosing_learner(trainer)
    squares, products, counted = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0), 0
    for samples in tqdm(batches, "gradients", unit="step", leave=False, disable=None):
        of_policy = None
        for name in sorted(names, key=lambda name: name != POLICY):
            choice = {f"values/{_CHOICE}": np.array([names.index(name)])}
            chosen = [dataclasses.replace(sample, columns={**sample.columns, **choice}) for sample in samples]
            grads, norm, values = learner.gradient(trainer.snapshot.state, chosen, 1, trainer.teacher_weights())
            of_policy = grads if name == POLICY else of_policy
            squares[name] += 0.0 if float(norm) < ROUNDING else float(norm) ** 2
            products[name] += float(_dot(grads, of_policy)) if of_policy else 0.0
            del grads
        counted += sum(int(np.count_nonzero(x["count"])) for x in values.values())

    def cosine(name: str) -> float | None:
        scale = math.sqrt(squares[name] * squares.get(POLICY, 0.0))
        return products[name] / scale if scale > 0 else None

    return {name: Gradient(math.sqrt(squares[name] / len(batches)), cosine(name)) for name in names}, counted


def _choosing_learner(trainer: Trainer) -> Learner:
    """Training's learner, but its loss is the one term that each sample names."""
    method, learner = trainer.method, trainer.programs.learner
    terms = _terms_of(method.loss).values()

    def chosen_term(tokens: Tokens, config: ConfigDict) -> Array:
        choice = tokens.values[_CHOICE]
        own = tokens._replace(values={name: x for name, x in tokens.values.items() if name != _CHOICE})
        token_values(method, own, config)  # A mistake in the method's own loss then fails with training's message.
        return jnp.select([choice == index for index in range(len(terms))], [term(own, config) for term in terms])

    step = dataclasses.replace(learner.step, method=dataclasses.replace(method, loss=chosen_term))
    columns = {**learner.columns, f"values/{_CHOICE}": jax.ShapeDtypeStruct((1,), np.int32)}
    base = {"params": trainer.frozen["params"]} if trainer.config.model.lora_rank else {}
    state = snapshot_shapes(trainer.experiment.plan, method).state
    return Learner(step, learner.collator, state, base, columns, learner.targets)


def _is_proportional_to_coef(trainer: Trainer, scored: Sequence[Episode], name: str) -> bool:
    """Whether doubling `pcsd.coef` doubles the term. The method's credit may apply the coefficient, as in `opd`."""
    method, turns = trainer.method, sorted(turns_of(scored), key=lambda turn: not turn.views)[:64]
    lengths = np.array([[len(turn.response_ids)] for turn in turns])
    mask = np.arange(trainer.config.rollout.max_response_tokens) < lengths

    def term(coef: float) -> np.ndarray:
        config = copy.deepcopy(trainer.config)
        config.pcsd.coef = coef
        credit = checked_credit(method, scored, dataclasses.replace(trainer.next_update(), config=config))
        padded = padded_columns([sample_of(x, credit) for x in turns], trainer.programs.learner.columns, len(turns))

        @jax.jit
        def values(padded: dict, learned: object) -> Array:
            ones = jnp.ones(mask.shape)  # This stands for what only the model could give.
            tokens = tokens_of(jnp.asarray(mask), padded["old_logp"] - 0.1, ones, padded, learned)
            return _terms_of(method.loss)[name](method.weighted(tokens._replace(divergence=ones), config), config)

        learned = jax.device_get(trainer.snapshot.state.learned)
        return np.asarray(values(padded | {"update": np.int32(1)}, learned))[mask]

    once, twice = term(1.0), term(2.0)
    return bool(np.linalg.norm(twice - 2 * once) < 1e-3 * np.linalg.norm(once))


def _terms_of(loss: Loss) -> Mapping[str, Loss]:
    return loss.terms if isinstance(loss, Sum) else {"total": loss}


@jax.jit
def _dot(first: Variables, second: Variables) -> Array:
    return sum(jax.tree.leaves(jax.tree.map(lambda x, y: jnp.sum(x * y), first, second)), jnp.zeros(()))
