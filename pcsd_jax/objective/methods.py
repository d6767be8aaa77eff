"""What a method is made of, and how its parts are called. docs/extending.md has an example of each part."""

import dataclasses
import inspect
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import TEACHER, Context, Episode, Group, ScoredTurn, Turn, groups_of, turns_of
from pcsd_jax.errors import UserError
from pcsd_jax.objective.advantages import Advantage
from pcsd_jax.objective.losses import Loss, Tokens, base_loss, distilled_loss
from pcsd_jax.weighting import PCSDConfig, pcsd_weights


def pcsd_config(config: ConfigDict) -> PCSDConfig:
    return PCSDConfig(**{field.name: config.pcsd[field.name] for field in dataclasses.fields(PCSDConfig)})


def persistent_gate(gap: Array, mask: Array, config: ConfigDict) -> Array:
    """PCSD's weights; see `weighting.py`."""
    return pcsd_weights(gap, mask, pcsd_config(config))


def token_gate(gap: Array, mask: Array, config: ConfigDict) -> Array:
    """sigmoid(β δ)"""
    return jax.nn.sigmoid(config.pcsd.beta * gap)


def response_gate(gap: Array, mask: Array, config: ConfigDict) -> Array:
    """sigmoid(β mean δ), one gate for the whole response."""
    mean = jnp.where(mask, gap, 0).sum(-1, keepdims=True) / jnp.maximum(mask.sum(-1, keepdims=True), 1)
    return jnp.broadcast_to(token_gate(mean, mask, config), gap.shape)


def constant_gate(gap: Array, mask: Array, config: ConfigDict) -> Array:
    return jnp.full_like(gap, 0.5)


class Generate(Protocol):
    def __call__(
        self, messages: Sequence[str], *, max_prompt_tokens: int, max_tokens: int, temperature: float = 1.0
    ) -> list[str]:
        """The current policy's reply to each user message. A message that is too long loses its beginning."""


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


@dataclasses.dataclass(frozen=True)
class Credit:
    """What a method makes of an update's scored episodes. Give only what it changes."""

    # One number, or one for each response token. A turn that is left out keeps `turn.advantage`.
    advantages: Mapping[ScoredTurn, ArrayLike] = dataclasses.field(default_factory=dict)
    # For each of `Method.value_names`, numbers of the same kind. A turn that is left out gets zeros.
    values: Mapping[str, Mapping[ScoredTurn, ArrayLike]] = dataclasses.field(default_factory=dict)
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)  # logged as method/NAME
    state: Any = None  # The host state for the next update. None keeps the previous one.


@dataclasses.dataclass(frozen=True)
class Learned:
    """Parameters of a method's own. They reach its functions as `tokens.params`, and only `loss` trains them."""

    init: Callable[[Array, ConfigDict], Any]  # (random key, config) → a tree of float32 arrays
    loss: Loss  # Its gradient goes to the parameters alone, and never to the policy.
    optimizer: Callable[[ConfigDict], optax.GradientTransformation]


Views = Mapping[ScoredTurn, Mapping[str, Context]]


def placed_context(text: str, config: ConfigDict) -> Context:
    """A teacher's text, in the place that `teacher_place` names."""
    part = "earlier_reply" if config.teacher_place == "earlier_turn" else config.teacher_place
    return Context(**{part: text})  # type: ignore[arg-type]


def skills_context(episode: Episode, group: Group, skills: str) -> str:
    return skills


@dataclasses.dataclass(frozen=True)
class Method:
    """The defaults are PCSD, so a new method gives only what differs."""

    loss: Loss = distilled_loss
    # (gap, mask, config) → `tokens.weight`. If it has a parameter named `tokens`, it is given the Tokens too.
    weighting: Callable[..., Array] = persistent_gate
    # (episode, its group, its task's skills) → the teacher's text. None means no teacher.
    context: Callable[[Episode, Group, str], str] | None = skills_context
    student_sees_skills: bool = False

    # Takes the place of `context`: which turns the teacher scores, and in which named contexts.
    views: Callable[[Sequence[Group], Update], Views] | None = None
    # Runs on the host, after scoring and before the turns are shuffled into mini-batches.
    credit: Callable[[Sequence[Group], Update], Credit] | None = None
    value_names: tuple[str, ...] = ()  # The keys of `Credit.values`. The step is compiled for them in advance.
    initial_state: Callable[[ConfigDict], Any] | None = None  # Host state is anything that JSON can hold.
    learned: Learned | None = None
    # Named arrays [rows, T], whose means over the response tokens are logged as method/NAME.
    metrics: Callable[[Tokens, ConfigDict], Mapping[str, Array]] | None = None
    # False promises that only the KL penalty reads `ref_logp`. With loss.kl_coef at 0, it is then not computed.
    reads_reference: bool = True
    # (the student's log-probs, the teacher's, config), both [tokens, vocabulary] → [tokens], for `tokens.divergence`.
    divergence: Callable[[Array, Array, ConfigDict], Array] | None = None
    counted: Callable[[Tokens], Array] | None = None  # Which tokens the loss's mean is over, if not all.
    mean: str = "tokens"  # What loss.mean=auto stands for: tokens, responses or constant.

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

    def needs_reference(self, config: ConfigDict) -> bool:
        return self.reads_reference or config.loss.kl_coef > 0

    def needs_frozen_model(self, config: ConfigDict) -> bool:
        """Whether the initial model serves as the KL reference, the teacher or LoRA's base."""
        teaches = self.has_teacher and config.teacher == "frozen" and not config.teacher_path
        return self.needs_reference(config) or teaches or config.model.lora_rank > 0

    @property
    def weighting_reads_tokens(self) -> bool:
        return "tokens" in inspect.signature(self.weighting).parameters


def with_advantages(episodes: Sequence[Episode], advantage: Advantage, config: ConfigDict) -> list[Episode]:
    """The same episodes, with `turn.advantage` set."""
    by_turn: dict[Turn, float] = {}
    for group in groups_of(episodes):
        values, expected = advantage(group, config), [(len(episode.turns),) for episode in group]
        shapes = [np.shape(x) for x in values] if np.iterable(values) else repr(values)
        if shapes != expected:
            raise UserError(
                f"{config.advantage} must return, for each episode, one number per turn. For this group those are the "
                f"shapes {expected}, but it returned {shapes}."
            )
        by_turn |= dict(zip(turns_of(group), np.concatenate(list(values)).tolist(), strict=True))
    return [x.map_turns(lambda turn: dataclasses.replace(turn, advantage=float(by_turn[turn]))) for x in episodes]


def teacher_views(method: Method, episodes: Sequence[Episode], update: Update) -> Views:
    """The turns that the teacher is to score, each with its named contexts."""
    name, groups = update.config.method, groups_of(episodes)
    if method.views:
        views = method.views(groups, update)
        check_keys(views, episodes, f"The views of {name}")
        for contexts in views.values():
            if not isinstance(contexts, Mapping) or not all(map(_is_context, contexts.values())):
                raise UserError(
                    f"The views of {name} gave a turn {contexts!r:.80}. Give it a dictionary of Contexts of strings, "
                    f'such as {{"{TEACHER}": Context(before_template=text)}}.'
                )
            for context in contexts.values():
                _check_earlier_turns(context.earlier_turns, name)
        # The order decides how rows are packed. It must be the same on all hosts, even if the method used a set.
        return {turn: dict(sorted(views[turn].items())) for turn in turns_of(episodes) if turn in views}
    if method.context is None:
        return {}
    by_turn: dict[ScoredTurn, dict[str, Context]] = {}
    for group in groups:
        for episode in group:
            text = method.context(episode, group, update.skills_for(episode.task))
            if not isinstance(text, str):
                raise UserError(f"The context of {name} returned {text!r:.80}. Return a string.")
            by_turn |= {turn: {TEACHER: placed_context(text, update.config)} for turn in episode.turns}
    return by_turn


def checked_credit(method: Method, episodes: Sequence[Episode], update: Update) -> Credit:
    """The method's `credit`, with an array [response] for every turn, and the state that the next update gets."""
    if method.credit is None:
        return Credit(state=update.state)

    name, turns, credit = update.config.method, turns_of(episodes), method.credit(groups_of(episodes), update)
    if not isinstance(credit, Credit):
        raise UserError(f"The credit of {name} returned {credit!r:.80}. Return a Credit(...).")
    if set(credit.values) != set(method.value_names):
        raise UserError(
            f"The credit of {name} returned the values {sorted(credit.values)}, but its value_names are "
            f"{sorted(method.value_names)}. Make them agree."
        )
    if credit.state is not None and method.initial_state is None:
        raise UserError(
            f"The credit of {name} returned a state. Give the Method an initial_state, so that it is saved."
        )

    check_keys(credit.advantages, episodes, f"The advantages of {name}")
    for key, given in credit.values.items():
        check_keys(given, episodes, f"The values {key!r} of {name}")
    advantages = {x: per_token(credit.advantages.get(x, x.advantage), x, f"The advantages of {name}") for x in turns}
    values = {
        key: {turn: per_token(given.get(turn, 0), turn, f"The values {key!r} of {name}") for turn in turns}
        for key, given in credit.values.items()
    }
    for key, value in credit.metrics.items():
        if np.ndim(value) != 0:
            raise UserError(f"The metric {key!r} of {name} must have the shape (), but has {np.shape(value)}.")
    metrics = {key: float(value) for key, value in credit.metrics.items()}
    return Credit(advantages, values, metrics, update.state if credit.state is None else credit.state)


def encode_state(state: Any, config: ConfigDict) -> str:
    """A method's host state as JSON. It is kept so between all updates, so that a resume changes nothing."""

    def plain(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"it holds a {type(value).__name__}")
        return value.tolist()

    try:
        return json.dumps(state, default=plain)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"The state of {config.method} cannot be saved: {error}. Use dictionaries, lists, strings and numbers."
        ) from error


def _is_context(context: object) -> bool:
    if not isinstance(context, Context):
        return False
    return all(isinstance(text, str) for name, text in vars(context).items() if name != "earlier_turns")


def _check_earlier_turns(turns: Any, name: str) -> None:
    def is_message(message: object, role: str) -> bool:
        match message:
            case (given, str()):
                return given == role
        return False

    whole_rounds = isinstance(turns, list | tuple) and len(turns) % 2 == 0
    if not whole_rounds or not all(map(is_message, turns, itertools.cycle(["user", "assistant"]))):
        raise UserError(
            f"The views of {name} gave the earlier_turns {turns!r:.80}. Let the user and the assistant take turns, as "
            'in (("user", question), ("assistant", answer)).'
        )


def check_keys(by_turn: object, episodes: Sequence[Episode], what: str) -> None:
    if not isinstance(by_turn, Mapping) or not by_turn.keys() <= set(turns_of(episodes)):
        raise UserError(f"{what} must be a dictionary whose keys are the turns that the function was given.")


def per_token(value: ArrayLike, turn: ScoredTurn, what: str) -> np.ndarray:
    """One number, or one for each token, as float32 [response]."""
    expected = turn.response_ids.shape
    if np.asarray(value).dtype.kind in "OSU":
        raise UserError(f"{what} must give this turn numbers, but gave it {value!r:.80}.")
    if np.shape(value) not in ((), expected):
        raise UserError(f"{what} must give this turn the shape () or {expected}, but gave it {np.shape(value)}.")
    return np.broadcast_to(np.asarray(value, np.float32), expected)


Factors = Mapping[ScoredTurn, ArrayLike]  # One number for a turn, or one for each of its tokens.


def scaled_advantages(factors: Callable[[Group, Update], Factors], **parts: Any) -> Method:
    """GRPO on Â = A × factor. `factors` sees one scored group at a time, and a turn that it leaves out keeps A.

    The factors are logged and shown as the method's weights. `parts` are further parts of the Method, such as `views`.
    """

    def credit(groups: Sequence[Group], update: Update) -> Credit:
        what, scaled = f"The factors of {update.config.method}", 0
        by_turn: dict[ScoredTurn, np.ndarray] = {}
        for group in groups:
            given = factors(group, update)
            check_keys(given, group, what)
            by_turn |= {turn: per_token(given.get(turn, 1), turn, what) for turn in turns_of(group)}
            scaled += len(given)
        return Credit(
            advantages={turn: turn.advantage * factor for turn, factor in by_turn.items()},
            values={"factor": by_turn},
            metrics={"scaled_turns": scaled / len(by_turn)},
        )

    return Method(loss=base_loss, weighting=_factor, credit=credit, value_names=("factor",), **parts)


def _factor(gap: Array, mask: Array, config: ConfigDict, tokens: Tokens) -> Array:
    return tokens.values["factor"]
