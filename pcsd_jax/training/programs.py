"""Builds the sampler, the scorers and the train step. They need only shapes, so `fit` can build them too."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Sequence

from pcsd_jax.hardware.compiling import COMPILE_CLOCK, Call, compile_all
from pcsd_jax.learning.packing import Collator
from pcsd_jax.learning.samples import column_shapes
from pcsd_jax.learning.scoring import Scorer
from pcsd_jax.learning.step import Learner, TrainStep
from pcsd_jax.model.logprobs import LanguageModel, Variables
from pcsd_jax.objective.methods import Method
from pcsd_jax.sampling.sampler import Sampler
from pcsd_jax.training.experiment import Experiment
from pcsd_jax.training.plan import Plan, kept_skill_texts
from pcsd_jax.training.state import snapshot_shapes

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Programs:
    sampler: Sampler
    reference: Scorer
    old_policy: Scorer | None  # None unless train.old_logp is "recompute"
    teacher: Scorer
    kept_prefixes: int  # how many skill texts the teacher keeps from one update to the next
    learner: Learner
    calls: list[Call]  # every program with each of its shapes, in the order of an update; some occur twice


def build_programs_for(
    experiment: Experiment, frozen: Variables, check_stop: Callable[[], None] = lambda: None
) -> Programs:
    """Builds the programs with the sizes that the experiment's tokenizer, prompts and skills need."""
    environments, sees_skills = experiment.environments, experiment.method.student_sees_skills
    chat = environments.chat
    return build_programs(
        experiment.plan,
        experiment.method,
        frozen,
        known_ids=chat.size,
        end_ids=chat.end_ids,
        max_prompt=environments.max_prompt(environments.played_tasks() if sees_skills else ()),
        longest_skills=max((len(chat.prefix(text)) for text in environments.skill_texts(sees_skills)), default=0),
        check_stop=check_stop,
    )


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
    """Compiles nothing yet. `frozen` is the initial model's weights, or only their shapes, or empty if unused.

    `known_ids` is the tokenizer's size, and `max_prompt` and `longest_skills` count tokens.
    """
    frozen = frozen or plan.frozen_shapes()
    config, model = plan.config, plan.model(known_ids)
    max_response = config.rollout.max_response_tokens
    state = snapshot_shapes(plan, method).state
    base = {"params": frozen["params"]} if config.model.lora_rank else {}
    policy = base | state.trained
    packer = plan.packer(max_prompt + max_response)
    collator = Collator(plan.layout, packer, max_response, check_stop)

    def scorer(model: LanguageModel, variables: Variables, keeps_hidden: bool = False) -> Scorer:
        whole = plan.scores_with_whole_weights(model.spec, max(shape.tokens for shape in packer.shapes))
        return Scorer(model, collator, variables, whole, longest_skills, keeps_hidden)

    # A scorer serves all weights of one structure, so the three roles share programs wherever they can.
    reference = scorer(model, frozen)
    policy_scorer = scorer(model, policy) if base else reference
    old_policy = policy_scorer if config.train.old_logp == "recompute" else None
    teacher, teacher_weights = (reference, frozen) if config.teacher == "frozen" else (policy_scorer, policy)
    if plan.teacher_spec:
        teacher_weights = plan.frozen_shapes(plan.teacher_spec)
    if plan.teacher_spec or method.divergence:
        teacher = scorer(plan.model(known_ids, plan.teacher_spec), teacher_weights, bool(method.divergence))

    sampler = plan.sampler(model, end_ids, max_prompt, max_response)
    step = TrainStep(model, method, config)
    learner = Learner(step, collator, state, base, column_shapes(method, config), teacher.targets)

    calls = sampler.calls(policy)
    if method.needs_reference(config):
        calls += reference.calls("reference", frozen, with_prefix=False)
    if old_policy:
        calls += old_policy.calls("old log-probs", policy, with_prefix=False)
    if method.has_teacher:
        reads_skills_first = longest_skills > 0 and config.teacher_place == "before_template"
        calls += teacher.calls("teacher", teacher_weights, with_prefix=reads_skills_first)
    # Cache the skills' keys and values only if the teacher is frozen.
    kept_prefixes = kept_skill_texts(longest_skills) if method.has_teacher and config.teacher == "frozen" else 0
    return Programs(sampler, reference, old_policy, teacher, kept_prefixes, learner, calls + learner.calls())


def compile_ahead(calls: Sequence[Call], plan: Plan) -> None:
    """Compiles the programs side by side before the first update, so that a mistake in a method shows early."""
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
