"""Builds the sampler, the scorers, the train step and the first training state."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from pcsd_jax.hardware.compiling import COMPILE_CLOCK, Call, compile_all
from pcsd_jax.hardware.layout import placed
from pcsd_jax.learning.packing import Collator
from pcsd_jax.learning.samples import column_shapes
from pcsd_jax.learning.scoring import Scorer, TeacherTargets
from pcsd_jax.learning.step import Learner, State, TrainStep, make_optimizer
from pcsd_jax.model.logprobs import LanguageModel, Variables
from pcsd_jax.model.weights import TensorFiles, param_shapes, random_adapters
from pcsd_jax.objective.methods import Method, encode_state
from pcsd_jax.runs.checkpoints import Snapshot
from pcsd_jax.sampling.sampler import Sampler
from pcsd_jax.training.plan import Plan, kept_skill_texts


def trained_shapes(plan: Plan) -> Variables:
    """The shapes and shardings of the weights that are trained."""
    if plan.config.model.lora_rank:
        return plan.layout.sharded_shapes(jax.eval_shape(lambda: _adapters(plan)))
    return plan.layout.sharded_shapes({"params": param_shapes(plan.spec)})


def snapshot_shapes(plan: Plan, method: Method) -> Snapshot:
    """A snapshot with shapes and shardings in place of its arrays."""
    trained = trained_shapes(plan)
    optimizer = plan.layout.sharded_shapes(jax.eval_shape(make_optimizer(plan.config, 0).init, trained))
    whole = placed(jax.eval_shape(lambda: _unsharded_parts(plan, method)), plan.layout.same)
    return _first_snapshot(plan, method, State(trained, optimizer, *whole), trained)


def initial_snapshot(plan: Plan, method: Method, tensors: TensorFiles) -> Snapshot:
    layout = plan.layout
    if plan.config.model.lora_rank:
        trained = layout.create(lambda: _adapters(plan))
    else:
        trained = {"params": tensors.load(trained_shapes(plan)["params"])}
    optimizer = layout.create(make_optimizer(plan.config, 0).init, trained)
    whole = jax.jit(lambda: _unsharded_parts(plan, method), out_shardings=layout.same)()
    # The average needs memory of its own, because the step overwrites the trained weights.
    average = layout.create(lambda x: jax.tree.map(jnp.copy, x), trained) if plan.config.teacher == "ema" else None
    return _first_snapshot(plan, method, State(trained, optimizer, *whole), average)


def _first_snapshot(plan: Plan, method: Method, state: State, average: Variables | None) -> Snapshot:
    config = plan.config
    method_state = encode_state(method.initial_state(config), config) if method.initial_state else None
    task_state = "" if config.rollout.task_source else None
    return Snapshot(0, state, average if config.teacher == "ema" else None, method_state, {"update": 0}, task_state)


def _adapters(plan: Plan) -> Variables:
    return {"lora": random_adapters(plan.spec, plan.config.model.lora_rank, jax.random.key(plan.config.seed))}


def _unsharded_parts(plan: Plan, method: Method) -> tuple:
    """The last three fields of a new State."""
    skipped = jnp.zeros((), jnp.int32)
    if method.learned is None:
        return skipped, None, None
    key = jax.random.split(jax.random.key(plan.config.seed))[1]  # The seed's own key makes the adapters.
    params = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), method.learned.init(key, plan.config))
    return skipped, params, method.learned.optimizer(plan.config).init(params)


log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Programs:
    sampler: Sampler
    reference: Scorer
    old_policy: Scorer | None  # None unless train.old_logp is "recompute"
    teacher: Scorer
    kept_prefixes: int  # how many skill texts the teacher keeps from one update to the next
    learner: Learner
    calls: list[Call]  # Every program with each of its shapes, in the order of an update. Some may occur twice.


def build_programs(
    plan: Plan,
    method: Method,
    frozen: Variables,
    *,
    known_ids: int,
    end_ids: tuple[int, ...],
    max_prompt: int,
    longest_skills: int,
    check_stop: Callable[[], None] = lambda: None,
) -> Programs:
    """Compiles nothing yet. `frozen` is the initial model's weights, or only their shapes, or empty if unused."""
    frozen = frozen or plan.frozen_shapes()
    config, model = plan.config, plan.model(known_ids)
    max_response = config.rollout.max_response_tokens
    state = snapshot_shapes(plan, method).state
    base = frozen if config.model.lora_rank else {}
    policy = base | state.trained
    packer = plan.packer(max_prompt + max_response)
    collator = Collator(plan.layout, packer, max_response, check_stop)

    def scorer(model: LanguageModel, variables: Variables, keeps_hidden: bool = False) -> Scorer:
        whole = plan.scores_with_whole_weights(model.spec, max(shape.tokens for shape in packer.shapes))
        return Scorer(model, collator, variables, whole, longest_skills, keeps_hidden)

    sampler = plan.sampler(model, end_ids, max_prompt, max_response)
    reference = scorer(model, frozen)
    # Without adapters the policy has the frozen model's structure, and so shares its programs.
    policy_scorer = scorer(model, policy) if base else reference
    old_policy = policy_scorer if config.train.old_logp == "recompute" else None
    teacher, teacher_weights = (reference, frozen) if config.teacher == "frozen" else (policy_scorer, policy)
    if plan.teacher_spec:
        teacher_weights = plan.frozen_shapes(plan.teacher_spec)
    if plan.teacher_spec or method.divergence:
        teacher = scorer(plan.model(known_ids, plan.teacher_spec), teacher_weights, bool(method.divergence))
    targets = TeacherTargets(teacher.model, plan.layout, max_response) if method.divergence else None
    learner = Learner(TrainStep(model, method, config), collator, state, base, column_shapes(method, config), targets)

    calls = sampler.calls(policy)
    if method.needs_reference(config):
        calls += reference.calls("reference", frozen, with_prefix=False)
    if old_policy:
        calls += old_policy.calls("old log-probs", policy, with_prefix=False)
    if method.has_teacher:
        reads_skills_first = longest_skills > 0 and config.teacher_place == "before_template"
        calls += teacher.calls("teacher", teacher_weights, with_prefix=reads_skills_first)
    # Only for a frozen teacher does what it has read stay valid.
    kept_prefixes = kept_skill_texts(longest_skills) if method.has_teacher and config.teacher == "frozen" else 0
    return Programs(sampler, reference, old_policy, teacher, kept_prefixes, learner, calls + learner.calls())


def compile_ahead(calls: Sequence[Call], plan: Plan) -> None:
    if plan.layout.parallel == "pmap" and len(plan.local.devices) < len(plan.layout.devices):
        log.info("Compiling each program when it is first needed, because pmap on a pod cannot compile from shapes.")
        return
    if not plan.layout.choices.compiles_every_shape:
        # A run on a CPU is small, and uses few of a program's shapes. Those are compiled when they are first needed.
        shapes = collections.Counter(call.name for call in calls if call.has_layers)
        calls = [call for call in calls if shapes[call.name] <= 1]
    log.info("Compiling %d programs. For a large model, this can take some minutes.", len(calls))
    before = COMPILE_CLOCK.seconds
    compile_all(calls)
    log.info("Compiled in %.0f s.", COMPILE_CLOCK.seconds - before)
