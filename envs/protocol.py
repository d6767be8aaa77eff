"""What the trainer asks of an environment."""

import dataclasses
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from pcsd_jax.errors import UserError
from pcsd_jax.user_code import import_object

# Messages, each a role, its text and then any tool calls; or else plain text that gets no chat template.
Prompt = tuple[tuple[Any, ...], ...] | str


@dataclasses.dataclass(frozen=True)
class Task:
    id: str  # unique, and the same on every machine
    type: str  # results are reported, and skills chosen, by type
    text: str = ""  # where it is known before play; searched for the skills' keywords
    _: dataclasses.KW_ONLY
    privileged: str = ""  # what the teacher reads, in place of a library's skills
    # Anything that can be pickled. It reaches `open` in an actor, and is neither compared nor logged.
    data: Any = dataclasses.field(default=None, compare=False, repr=False)
    # The whole first prompt, in place of the template's. It is never cut.
    prompt: Prompt = dataclasses.field(default="", compare=False, repr=False)
    # JSON schemas that the chat template shows in every turn, in place of the environment's `tools`.
    tools: tuple[Mapping[str, Any], ...] = dataclasses.field(default=(), compare=False, repr=False)
    source: str = ""  # the name of the mixture's part that the task comes from; the trainer sets it


@dataclasses.dataclass(frozen=True)
class Call:
    """A whole prompt that no template writes: a task's own, or one that an agent sends. It is never cut."""

    prompt: Prompt
    tools: tuple[Mapping[str, Any], ...] = ()
    # The index of an earlier turn, and how many of these messages are that turn's and its reply. Its ids are kept.
    extends: tuple[int, int] | None = None
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    privileged: str | None = None  # as in `Turn`
    is_trained: bool = True  # If False, the policy replies, but the episode gets no turn.


@dataclasses.dataclass(frozen=True)
class Observation:
    goal: str  # what the agent is asked to do
    text: str
    admissible: tuple[str, ...]  # the actions that the prompt lists
    accepted: bool = True  # whether the action that led here was admissible
    done: bool = False
    won: bool | None = False  # None if the environment has a score but no notion of success
    score: float | None = 0.0  # the episode's score if it ended here, usually from 0 to 1; None if it has none
    # Named numbers for the log. An episode keeps each name's last value, and the log has the mean over those with one.
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)
    reward: float = 0.0  # for the action that led here; it adds to the episode's reward
    call: Call | None = None  # what an agent asks of the model; its game must have `take_move`
    notes: tuple[str, ...] = ()  # warnings, each of which the run logs once


@dataclasses.dataclass(frozen=True)
class Step:
    """One earlier turn, as a prompt's history shows it."""

    number: int  # counted from 1 in the episode
    observation: str  # the text that the agent saw before it acted
    action: str
    result: str  # the text that the action produced


class Reply(NamedTuple):
    """An episode's last reply, as `score_group` is given it."""

    text: str  # It includes any reasoning, with the opening think tag even if the prompt held that.
    ids: list[int]
    is_cut: bool  # whether it reached rollout.max_response_tokens


class Move(NamedTuple):
    """What a game is told of one turn."""

    action: str
    reply: str = ""
    reply_ids: Sequence[int] = ()
    is_last: bool = False  # whether the turn limit allows no other
    is_cut: bool = False
    prompt_tokens: int = 0
    refusal: UserError | None = None  # why a Call got no reply


class EpisodeFailed(UserError):
    """One episode cannot be played. The player makes the message its `failure`, and plays the others."""


class PromptTooLong(UserError):
    """A Call does not fit rollout.max_prompt_tokens."""


class Game(Protocol):
    """One episode. The same actions give the same observations, unless the environment is not `replayable`.

    These further methods are optional:

        read_reply(text: str, ids: list[int]) -> None  is given the whole reply, before `step` is given its action
        truncate() -> Observation | None               is called when env.max_turns ends the episode; an Observation
                                                       that it returns replaces the last step's, and their rewards add
        take_move(move: Move) -> Observation           is called in place of those two and `step`
    """

    def reset(self) -> Observation: ...

    def step(self, action: str) -> Observation:
        """Takes any text and never raises. Nonsense changes nothing, unless `forgives_nonsense` is False."""

    def close(self) -> None: ...


class Environment(Protocol):
    """Built once in the trainer and once in each actor. Many of its games are open at a time.

    These further members are optional, and docs/dialogue.md and docs/environments.md describe them:

        template: Path                                 the default prompt template
        skills_dir: Path                               the default skill library
        parse(reply: str) -> tuple[str, bool]          the action in a raw reply, and whether its format is valid
        format_history(steps: Sequence[Step]) -> str   the text of the template's {history} slot
        stop_strings: Sequence[str]                    a reply ends with the first of these that it contains
        system_prompt: str
        tools: Sequence[Mapping]                       JSON schemas, shown by the model's chat template
        follow_up_template: Path                       the messages after the first, when env.dialogue is chat
        reference_layout: ReferenceLayout              what dialogue.layout=reference selects
        replayable: bool                               if False, a game that fails is started again, not replayed
        thread_safe: bool                              if False, rollout.threads above 1 is refused
        makes_calls: bool                              if True, games give Calls, and each has a thread to wait in
        check_splits(splits: Sequence[str]) -> None    raises or warns, before these splits' tasks are played
        forgives_nonsense: bool                        if False, a meaningless action may change the game
        sample_actions: Sequence[str]                  what `check_environment` plays if the games list no actions
        validated_splits: Sequence[str]                the splits that training validates on, if not just the first
        fingerprint(split: str) -> str                 a digest of the split's games; a resume refuses another
        no_success_note: str                           is logged once, when an episode first has a score but no `won`
        question_of(task: Task) -> str                 keeps a mixture's other parts from training on what it holds out
        split_as_in(options: Mapping, is_old: bool)    is called with a stored run's options, to keep its held-out tasks

    So is `score_group(task, replies: list[Reply]) -> list[Observation]`, which may be async. It gets the last reply of
    each episode in a group, and its Observations replace those episodes' last ones.
    """

    validation_splits: tuple[str, ...]  # training validates on the first
    type_labels: Mapping[str, str]  # task type → its name in tables, in their order

    def tasks(self, split: str) -> Sequence[Task]:
        """Returns the tasks of "train" or of a validation split, in an order that never changes."""

    def open(self, task: Task) -> Game: ...


def load_environment(name: str, options: Mapping[str, Any]) -> Environment:
    """Calls the class or function at the import path `name` with `options` as keywords.

    The name may also lead to an environment that is built already, if there are no options.
    """
    factory = import_object(name)
    if not callable(factory):
        if options:
            raise UserError(f"{name} is built already, so it cannot take env.{next(iter(options))}. Name its class.")
        check_members(factory)
        return factory
    try:
        inspect.signature(factory).bind(**options)
    except TypeError as error:
        raise UserError(f"{name} does not fit the config's env fields: {error}. Make them agree.") from error
    environment = factory(**options)
    check_members(environment)
    return environment


def check_members(environment: Any) -> None:
    name = type(environment).__name__
    for member in ("validation_splits", "type_labels", "tasks", "open"):
        if not hasattr(environment, member):
            raise UserError(f"The environment {name} has no `{member}`. Define it.")
    splits = environment.validation_splits
    if not isinstance(splits, tuple | list) or not splits:
        raise UserError(f'The validation_splits of {name} are {splits!r}. Make them a tuple such as ("valid",).')
    if not isinstance(environment.type_labels, Mapping):
        raise UserError(f"The type_labels of {name} must be a dict of task type → heading.")


def plain_observation(observation: Observation, task: Task) -> Observation:
    """Returns a copy with built-in types and valid Unicode, which tokenizers and JSON both accept."""
    try:
        if isinstance(observation.admissible, str):
            raise TypeError("One string would be read as a list of letters.")
        plain = Observation(
            goal=valid_unicode(observation.goal),
            text=valid_unicode(observation.text),
            admissible=tuple(map(valid_unicode, observation.admissible)),
            accepted=bool(observation.accepted),
            done=bool(observation.done),
            won=None if observation.won is None else bool(observation.won),
            score=None if observation.score is None else float(observation.score),
            reward=float(observation.reward),
            metrics={valid_unicode(name): float(value) for name, value in observation.metrics.items()},
            call=observation.call,
            notes=tuple(observation.notes),
        )
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"The task {task.id} gave {observation!r:.200}. Make its game return an Observation whose goal and text "
            "are strings, whose actions are a tuple of strings, and whose score and metrics are numbers."
        ) from error
    for name, value in (("score", plain.score or 0.0), ("reward", plain.reward), *plain.metrics.items()):
        if not math.isfinite(value):
            raise UserError(f"The task {task.id} gave the {name} {value}. Make its game return a finite {name}.")
    return plain


def plain_scores(observations: Any, task: Task, replies: Sequence[Reply]) -> list[Observation]:
    """Checks and copies what `score_group` gave for these replies."""
    if not isinstance(observations, Sequence) or len(observations) != len(replies):
        raise UserError(f"score_group gave {observations!r:.200} for {task.id}. Return one Observation for each reply.")
    return [plain_observation(observation, task) for observation in observations]


def valid_unicode(text: str) -> str:
    """Replaces lone surrogates, which `os.fsdecode` and `json.loads` can produce, by U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
