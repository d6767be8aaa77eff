"""What a method is made of, and how the trainer calls its parts. docs/extending.md has an example of each part.

An update calls `teacher_views` to learn what the teacher reads, and `checked_credit` once all turns are scored. Both
run on the host. The weighting and the loss run inside the compiled step, in `learning/step.py`.
"""

import dataclasses
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import TEACHER, Context, Episode, Group, ScoredTurn, groups_of, has_success, turns_of
from pcsd_jax.errors import UserError
from pcsd_jax.objective.losses import Loss, Tokens, base_loss, check_shape, distilled_loss
from pcsd_jax.weighting import PCSDConfig, pcsd_weights

# A weighting turns the gaps δ = log π_T − log π_θ into weights. The gaps, their mask and the weights are [rows, T].


def pcsd_config(config: ConfigDict) -> PCSDConfig:
    return PCSDConfig(**{field.name: config.pcsd[field.name] for field in dataclasses.fields(PCSDConfig)})


def persistent_gate(gap: Array, mask: Array, config: ConfigDict) -> Array:
    """PCSD's weighting, `pcsd_weights` in weighting.py."""
    return pcsd_weights(gap, mask, pcsd_config(config))


def token_gate(gap: Array, mask: Array, config: ConfigDict) -> Array:
    """sigmoid(β δ), which is SDAR's gate."""
    return jax.nn.sigmoid(config.pcsd.beta * gap)


def response_gate(gap: Array, mask: Array, config: ConfigDict) -> Array:
    """sigmoid(β mean δ), which is one gate for the whole response."""
    mean = jnp.where(mask, gap, 0).sum(-1, keepdims=True) / jnp.maximum(mask.sum(-1, keepdims=True), 1)
    return jnp.broadcast_to(token_gate(mean, mask, config), gap.shape)


def constant_gate(gap: Array, mask: Array, config: ConfigDict) -> Array:
    return jnp.full_like(gap, 0.5)


def skills_context(episode: Episode, group: Group, skills: str) -> str:
    """PCSD's teacher reads the task's privileged text, or else its skills."""
    return skills


def winners(group: Group) -> list[Episode]:
    """Returns the episodes that won. Where there is no success, those with the highest score win, unless all tie."""
    scored = [episode for episode in group if not episode.unscored]
    if has_success(scored):
        return [episode for episode in scored if episode.won]
    scores = {episode.score for episode in scored}
    return [episode for episode in scored if len(scores) > 1 and episode.score == max(scores)]


class Generate(Protocol):
    def __call__(
        self, messages: Sequence[str], *, max_prompt_tokens: int, max_tokens: int, temperature: float = 1.0
    ) -> list[str]:
        """Returns the current policy's reply to each user message. A message that is too long loses its beginning."""


@dataclasses.dataclass(frozen=True)
class Update:
    """What a method's `views` and `credit` can use, besides the episodes."""

    number: int  # counted from 1
    config: ConfigDict
    skills_for: Callable[[Task], str]
    state: Any  # a copy of the method's host state, as the previous update left it
    generate: Generate
    decode: Callable[[Any], str]  # token ids → text, without control tokens
    encode: Callable[[str], Any]  # text → token ids, with an end token after them, as in a reply


ByTurn = Mapping[ScoredTurn, ArrayLike]  # Each turn has one number, or one for each token of its response.
Views = Mapping[ScoredTurn, Mapping[str, Context]]  # The teacher scores each turn once in each of its named contexts.


@dataclasses.dataclass(frozen=True)
class Credit:
    """What a method makes of an update's scored episodes. It holds only what the method changes."""

    advantages: ByTurn = dataclasses.field(default_factory=dict)  # A turn that is left out keeps `turn.advantage`.
    values: Mapping[str, ByTurn] = dataclasses.field(default_factory=dict)  # A turn that is left out gets zeros.
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)  # They are logged as method/NAME.
    state: Any = None  # The next update gets this as its host state. None keeps the previous one.


@dataclasses.dataclass(frozen=True)
class Learned:
    """Parameters of a method's own. They reach its functions as `tokens.params`, and only `loss` trains them."""

    init: Callable[[Array, ConfigDict], Any]  # (random key, config) → a tree of float32 arrays
    loss: Loss  # Its gradient goes to these parameters alone, and never to the policy.
    optimizer: Callable[[ConfigDict], optax.GradientTransformation]


@dataclasses.dataclass(frozen=True)
class Method:
    """The defaults are PCSD, so a new method gives only what differs."""

    loss: Loss = distilled_loss
    # (gap, mask, config) → `tokens.weight`. It also gets the Tokens if it has a parameter named `tokens`.
    weighting: Callable[..., Array] | None = persistent_gate
    # (episode, its group, its skills or a call's own text) → the teacher's text. With context=None there is no teacher.
    context: Callable[[Episode, Group, str], str] | None = skills_context
    student_sees_skills: bool = False

    # `views` takes the place of `context`. It says which turns the teacher scores, and in which contexts.
    views: Callable[[Sequence[Group], Update], Views] | None = None
    # `credit` sees whole scored episodes, before their turns are shuffled into mini-batches.
    credit: Callable[[Sequence[Group], Update], Credit] | None = None
    value_names: tuple[str, ...] = ()  # The step is compiled in advance for these keys of `Credit.values`.
    initial_state: Callable[[ConfigDict], Any] | None = None  # Host state is anything that JSON can hold.
    learned: Learned | None = None
    # `metrics` returns named arrays [rows, T], whose means over the response tokens are logged as method/NAME.
    metrics: Callable[[Tokens, ConfigDict], Mapping[str, Array]] | None = None
    # False promises that only the KL penalty reads `ref_logp`, which is then not computed if loss.kl_coef is 0.
    reads_reference: bool = True
    # (the student's log-probs, the teacher's, config), both [tokens, vocabulary] → [tokens], for `tokens.divergence`.
    divergence: Callable[[Array, Array, ConfigDict], Array] | None = None
    counted: Callable[[Tokens], Array] | None = None  # The loss's mean is over these tokens. None means all.
    mean: str = "tokens"  # loss.mean=auto stands for this: tokens, responses or constant.

    def __post_init__(self) -> None:
        if isinstance(self.value_names, str):
            raise UserError(f"A Method's value_names is a tuple of names. Write ({self.value_names!r},).")
        if self.value_names and self.credit is None:
            raise UserError("This Method has value_names, but no credit that returns those values. Give it one.")
        if self.divergence and not self.has_teacher:
            raise UserError("This Method has a divergence, but no teacher to diverge from. Give it a context or views.")
        if self.mean not in ("tokens", "responses", "constant"):
            raise UserError(f"A Method's mean is {self.mean!r}. Make it tokens, responses or constant.")
        if not isinstance(self.learned, Learned | None):
            raise UserError("A Method's learned must be a Learned(init, loss, optimizer). Give it one.")

    @property
    def has_teacher(self) -> bool:
        return self.views is not None or self.context is not None

    @property
    def reads_skills(self) -> bool:
        """Whether the teacher reads just the task's own text, which is known before any episode is played."""
        return self.views is None and self.context is skills_context

    @property
    def weighting_reads_tokens(self) -> bool:
        return self.weighting is not None and "tokens" in inspect.signature(self.weighting).parameters

    def needs_reference(self, config: ConfigDict) -> bool:
        return self.reads_reference or config.loss.kl_coef > 0

    def needs_frozen_model(self, config: ConfigDict) -> bool:
        """Whether the initial model serves as the KL reference, the teacher or LoRA's base."""
        teaches = self.has_teacher and config.teacher == "frozen" and not config.teacher_path
        return self.needs_reference(config) or teaches or config.model.lora_rank > 0

    def skips_idle_rows(self, config: ConfigDict) -> bool:
        """Whether the loss is the policy term alone. A turn whose advantage is 0 then needs no computing."""
        is_policy_alone = self.loss is base_loss and not config.loss.kl_coef and not config.loss.entropy_coef
        reads_every_row = self.has_teacher or self.credit or self.learned or self.metrics or self.counted
        return is_policy_alone and not reads_every_row and not config.train.every_row

    def turns_to_score(self, turns: Sequence[Any], config: ConfigDict) -> Sequence[Any]:
        return [turn for turn in turns if turn.advantage] if self.skips_idle_rows(config) else turns

    def weighted(self, tokens: Tokens, config: ConfigDict) -> Tokens:
        """Returns `tokens` with their `weight`. No gradient flows through a weight."""
        if self.weighting is None:
            return tokens
        fixed = lax.stop_gradient(tokens)
        gap = jnp.where(tokens.mask, fixed.gap, 0)
        if self.weighting_reads_tokens:
            weight, used = self.weighting(gap, tokens.mask, config, tokens=fixed), tokens.mask
        else:  # A weighting of the gaps alone has nothing to go by in a turn that no teacher scored.
            weight, used = self.weighting(gap, tokens.mask, config), tokens.mask & tokens.has_teacher
        if not isinstance(weight, numbers.Real) and getattr(weight, "shape", None) != (len(gap), 1):
            check_shape(weight, tokens, f"The weighting of {config.method}")
        return tokens._replace(weight=lax.stop_gradient(jnp.where(used, weight, 0.0)))


def teacher_views(method: Method, episodes: Sequence[Episode], update: Update) -> Views:
    """Returns the turns that the teacher is to score, each with its named contexts."""
    name, groups = update.config.method, groups_of(episodes)
    if method.views:
        views = method.views(groups, update)
        _check_keys(views, episodes, f"The views of {name}")
        # The order decides how rows are packed. It must be the same on all hosts, even if the method used a set.
        return {turn: _checked_contexts(views[turn], name) for turn in turns_of(episodes) if turn in views}
    if method.context is None:
        return {}
    by_turn: dict[ScoredTurn, dict[str, Context]] = {}
    for group in groups:
        for episode in group:
            for own in dict.fromkeys(turn.privileged for turn in episode.turns if turn.privileged != ""):
                text = method.context(episode, group, own or update.skills_for(episode.task))
                if not isinstance(text, str):
                    raise UserError(f"The context of {name} returned {text!r:.80}. Return a string.")
                context = placed_context(text, update.config)
                by_turn |= {turn: {TEACHER: context} for turn in episode.turns if turn.privileged == own}
    return by_turn


def placed_context(text: str, config: ConfigDict) -> Context:
    """Puts a teacher's text in the place that `teacher_place` names."""
    part = "earlier_reply" if config.teacher_place == "earlier_turn" else config.teacher_place
    return Context(**{part: text})  # type: ignore[arg-type]


def checked_credit(method: Method, episodes: Sequence[Episode], update: Update) -> Credit:
    """Returns the method's `credit`, with an array [response] for every turn and the next update's state."""
    if method.credit is None:
        return Credit(state=update.state)
    credit, what = method.credit(groups_of(episodes), update), f"The credit of {update.config.method}"
    if not isinstance(credit, Credit):
        raise UserError(f"{what} returned {credit!r:.80}. Return a Credit(...).")
    if set(credit.values) != set(method.value_names):
        raise UserError(f"{what} returned the values {list(credit.values)}. List just those in its value_names.")
    if credit.state is not None and method.initial_state is None:
        raise UserError(f"{what} returned a state. Give the Method an initial_state, so that it is saved.")
    for key, value in credit.metrics.items():
        if np.ndim(value) != 0:
            raise UserError(f"{what} gave the metric {key!r}, which must have the shape (), but has {np.shape(value)}.")
    return Credit(
        _per_token(credit.advantages, episodes, lambda turn: turn.advantage, f"{what}, in its advantages,"),
        {key: _per_token(x, episodes, lambda _: 0, f"{what}, in its {key!r},") for key, x in credit.values.items()},
        {key: float(value) for key, value in credit.metrics.items()},
        update.state if credit.state is None else credit.state,
    )


def scaled_advantages(factors: Callable[[Group, Update], ByTurn], **parts: Any) -> Method:
    """GRPO on Â = A × factor. `factors` sees one scored group at a time, and a turn that it leaves out keeps A.

    The factors are logged and shown as the method's weights. `parts` are further parts of the Method, such as `views`.
    """

    def credit(groups: Sequence[Group], update: Update) -> Credit:
        by_turn: dict[ScoredTurn, np.ndarray] = {}
        scaled = 0
        for group in groups:
            given = factors(group, update)
            by_turn |= _per_token(given, group, lambda _: 1, f"The factors of {update.config.method}")
            scaled += len(given)
        advantages = {turn: turn.advantage * factor for turn, factor in by_turn.items()}
        return Credit(advantages, {"factor": by_turn}, {"scaled_turns": scaled / len(by_turn)})

    return Method(loss=base_loss, weighting=_factor, credit=credit, value_names=("factor",), **parts)


def _factor(gap: Array, mask: Array, config: ConfigDict, tokens: Tokens) -> Array:
    return tokens.values["factor"]


def _check_keys(by_turn: object, episodes: Sequence[Episode], what: str) -> None:
    if not isinstance(by_turn, Mapping) or not by_turn.keys() <= set(turns_of(episodes)):
        raise UserError(f"{what} must be a dictionary whose keys are the turns that the function was given.")


def _per_token(given: ByTurn, episodes: Sequence[Episode], default: Callable, what: str) -> dict[Any, np.ndarray]:
    """Gives every turn a float32 array [response]. A turn that `given` leaves out gets `default(turn)`."""
    _check_keys(given, episodes, what)
    arrays = {}
    for turn in turns_of(episodes):
        value, shape = given.get(turn, default(turn)), turn.response_ids.shape
        if np.asarray(value).dtype.kind in "OSU":
            raise UserError(f"{what} must give a turn numbers, but gave it {value!r:.80}.")
        if np.shape(value) not in ((), shape):
            raise UserError(f"{what} must give a turn the shape () or {shape}, but gave it {np.shape(value)}.")
        arrays[turn] = np.broadcast_to(np.asarray(value, np.float32), shape)
    return arrays


def _checked_contexts(contexts: Any, name: str) -> dict[str, Context]:
    """Returns a turn's contexts in the order of their names."""

    def is_context(x: object) -> bool:
        return isinstance(x, Context) and all(isinstance(v, str) for k, v in vars(x).items() if k != "earlier_turns")

    if not isinstance(contexts, Mapping) or not all(map(is_context, contexts.values())):
        raise UserError(
            f"The views of {name} gave a turn {contexts!r:.80}. Give it a dictionary of Contexts of strings, "
            f'such as {{"{TEACHER}": Context(before_template=text)}}.'
        )
    for messages in (context.earlier_turns for context in contexts.values()):
        roles = [x[0] if len(x) == 2 and isinstance(x[1], str) else None for x in messages]
        if roles != ["user", "assistant"] * (len(roles) // 2):
            raise UserError(
                f"The views of {name} gave the earlier_turns {messages!r:.80}. Let the user and the assistant take "
                'turns, as in (("user", question), ("assistant", answer)).'
            )
    return dict(sorted(contexts.items()))
