"""What a method is made of. docs/extending.md has an example of each part."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import optax
from jax import Array
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import Context, Episode, Group, ScoredTurn
from pcsd_jax.errors import UserError
from pcsd_jax.objective.gates import persistent_gate
from pcsd_jax.objective.losses import Loss, Tokens, distilled_loss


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
