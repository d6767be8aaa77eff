"""Checks that an environment keeps the promises which the trainer relies on."""

import collections
import contextlib
import dataclasses
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence

from pcsd_jax.envs.prompts import Template
from pcsd_jax.envs.protocol import MEMBERS, Environment, Observation, Task
from pcsd_jax.envs.skills import SkillLibrary, skills_for
from pcsd_jax.errors import UserError

NONSENSE = ("", " ", "xyzzy", "[]{}%s \\ \"'", "first\nsecond", "é衬😀", "x" * 5000)


@dataclasses.dataclass(frozen=True)
class _Transcript:
    task: Task
    actions: list[str]
    observations: list[Observation]  # That of the reset, and then one for each action.


class _BrokenRule(UserError):
    def __init__(self, rule: str, detail: str) -> None:
        super().__init__(f'The environment breaks the rule "{rule}": {detail} See docs/environments.md.')


def check_environment(
    environment: Environment, games_per_split: int = 3, steps: int = 12, sample_actions: Sequence[str] = ()
) -> None:
    """Raises a UserError that names the first broken rule.

    Every task's id, type and skills are checked. A few games of each split are played at random, with the actions
    that they list and with `sample_actions`, which go to `step` as they are. A game that lists no actions needs
    samples, given here or as the environment's own `sample_actions`.
    """
    if games_per_split < 1 or steps < 1:
        raise UserError("check_environment needs games_per_split and steps of 1 or more.")
    samples = sample_actions or getattr(environment, "sample_actions", ())
    if isinstance(samples, str) or not _are_strings(*samples):
        raise UserError(f"sample_actions is {samples!r:.200}. Make it a list of strings.")
    _check_members(environment)
    splits = _check_tasks(environment)
    _check_texts(environment, splits)

    rng = random.Random(0)
    played = [task for tasks in splits.values() for task in rng.sample(tasks, min(games_per_split, len(tasks)))]
    _check_samples(environment, played, samples)
    transcripts = [_play_at_random(environment, task, steps, samples, rng) for task in played]
    is_replayable = getattr(environment, "replayable", True)
    if is_replayable:
        for transcript in transcripts:
            _check_replay(environment, transcript)
        _check_interleaved(environment, transcripts)
    for transcript in transcripts:
        if is_replayable and getattr(environment, "forgives_nonsense", True):
            _check_that_nonsense_changes_nothing(environment, transcript)
        else:
            for nonsense in NONSENSE:
                _after_one_action(environment, transcript.task, nonsense, "nonsense is harmless")


def _check_members(environment: Environment) -> None:
    for member in MEMBERS:
        _require(hasattr(environment, member), "protocol", f"it has no `{member}`. Define it.")
    labels = environment.type_labels
    detail = f"type_labels is {labels!r:.200}. Make it a dict of task type → heading."
    _require(isinstance(labels, Mapping), "protocol", detail)
    names = environment.validation_splits
    is_valid = isinstance(names, tuple | list) and len(names) > 0 and "train" not in names
    _require(is_valid, "protocol", f'validation_splits is {names!r}. Make it a tuple such as ("valid",).')


def _check_tasks(environment: Environment) -> Mapping[str, list[Task]]:
    """Returns the tasks of each split."""
    splits: dict[str, list[Task]] = {}
    split_of_id: dict[str, str] = {}
    for split in ("train", *environment.validation_splits):
        with _errors_break("protocol"):
            tasks, again = list(environment.tasks(split)), list(environment.tasks(split))
        is_valid = bool(tasks) and all(
            isinstance(task, Task) and _are_strings(task.id, task.type, task.text, task.privileged) for task in tasks
        )
        _require(is_valid, "protocol", f"tasks({split!r}) must give one Task or more, with strings in all fields.")
        _require(tasks == again, "stable tasks", f"tasks({split!r}) changed between calls. Sort or seed it.")
        repeated, count = collections.Counter(task.id for task in tasks).most_common(1)[0]
        _require(count == 1, "unique task ids", f"{split!r} has {repeated!r} {count} times. Rename them.")
        for task in tasks:
            first = split_of_id.setdefault(task.id, split)
            _require(first == split, "disjoint splits", f"{task.id!r} is in {first!r} and {split!r}. Keep one.")
            _require(task.type in environment.type_labels, "labelled types", f"add {task.type!r} to type_labels.")
        splits[split] = tasks
    return splits


def _check_texts(environment: Environment, splits: Mapping[str, list[Task]]) -> None:
    """Checks the template, the skills and the parser, of which each is optional."""
    if template := getattr(environment, "template", None):
        with _errors_break("template loads"):
            Template.load_for(environment, template)
    if skills_dir := getattr(environment, "skills_dir", None):
        with _errors_break("skills for every task"):
            library = SkillLibrary.load(skills_dir)
            for task in itertools.chain(*splits.values()):
                skills_for(task, library)
    if hasattr(environment, "parse"):
        with _errors_break("the parser takes any reply"):
            for reply in NONSENSE:
                parsed = environment.parse(reply)
                is_valid = isinstance(parsed, tuple) and len(parsed) == 2 and isinstance(parsed[0], str)
                detail = f"parse({reply[:20]!r}) gave {parsed!r:.200}. Return (action, valid), the action a string."
                _require(is_valid, "the parser takes any reply", detail)


def _check_samples(environment: Environment, tasks: Sequence[Task], samples: Sequence[str]) -> None:
    """Plays every sample, which random play might not. Some may be legal only later in a game, but not all."""
    results = [_after_one_action(environment, task, action, "playable") for task in tasks for action in samples]
    if results and not any(seen.accepted for seen in results):
        detail = f"no game accepts any of {list(samples)!r:.200} as its first action. Check them, and step()."
        raise _BrokenRule("a sample action is accepted", detail)


def _after_one_action(environment: Environment, task: Task, action: str, rule: str) -> Observation:
    with _errors_break(rule, task), contextlib.closing(environment.open(task)) as game:
        game.reset()
        return _checked(game.step(action), task)


def _play_at_random(
    environment: Environment, task: Task, steps: int, samples: Sequence[str], rng: random.Random
) -> _Transcript:
    actions: list[str] = []
    with _errors_break("playable", task), contextlib.closing(environment.open(task)) as game:
        seen = [_checked(game.reset(), task)]
        _require(not seen[0].done, "playable", f"{task.id!r} is done at its reset. Leave such tasks out.")
        detail = f"{task.id!r} lists no actions, so none can be tried. Give check_environment some sample_actions."
        _require(bool(seen[0].admissible or samples), "playable", detail)
        while len(actions) < steps and not seen[-1].done:
            listed = [_as_the_trainer_passes_it(environment, action) for action in seen[-1].admissible]
            if not listed and not samples:
                break
            action = rng.choice([*listed, *samples])
            actions.append(action)
            seen.append(_checked(game.step(action), task))
            detail = f"{task.id!r} lists {action!r} but does not accept it."
            if not hasattr(environment, "parse"):
                detail += " Actions arrive stripped, in lower case."
            _require(seen[-1].accepted or action not in listed, "listed actions are accepted", detail)
    return _Transcript(task, actions, seen)


def _as_the_trainer_passes_it(environment: Environment, action: str) -> str:
    """The default parser strips an action and lower-cases it. An environment's own parser need not."""
    return action if hasattr(environment, "parse") else action.strip().lower()


def _checked(seen: Observation, task: Task) -> Observation:
    is_valid = (
        isinstance(seen, Observation)
        and isinstance(seen.admissible, tuple)
        and _are_strings(seen.goal, seen.text, *seen.admissible)
    )
    detail = f"{task.id!r} gave {seen!r:.200}. Return an Observation of strings, its actions in a tuple."
    _require(is_valid, "protocol", detail)
    _require(math.isfinite(seen.score), "finite score", f"{task.id!r} scored {seen.score}. Return a finite number.")
    _require(seen.done or not seen.won, "a win ends the game", f"{task.id!r} is won but not done. Set both.")
    return seen


def _check_replay(environment: Environment, transcript: _Transcript) -> None:
    task, actions = transcript.task, transcript.actions
    with _errors_break("replay", task), contextlib.closing(environment.open(task)) as game:
        for which in ("a new game", "a game that was reset"):
            seen = [game.reset(), *map(game.step, actions)]
            detail = (
                f"{which} of {task.id!r} answered {actions} differently. Restore and seed all of its state in reset(), "
                "or declare replayable = False."
            )
            _require(seen == transcript.observations, "replay", detail)


def _check_interleaved(environment: Environment, transcripts: Sequence[_Transcript]) -> None:
    """Opens two games of every task, as a group of episodes does, and lets them take their steps in turn."""
    with _errors_break("independent games"), contextlib.ExitStack() as stack:
        games = [
            (transcript, stack.enter_context(contextlib.closing(environment.open(transcript.task))))
            for transcript in [*transcripts, *transcripts]
        ]
        for turn in range(max(len(transcript.observations) for transcript in transcripts)):
            for transcript, game in games:
                if turn < len(transcript.observations):
                    seen = game.reset() if turn == 0 else game.step(transcript.actions[turn - 1])
                    detail = f"{transcript.task.id!r} changed when played beside others. Give each game its own state."
                    _require(seen == transcript.observations[turn], "independent games", detail)


def _check_that_nonsense_changes_nothing(environment: Environment, transcript: _Transcript) -> None:
    """Replays a game with nonsense before every action. Only the text in reply to the nonsense may differ."""
    rule = "nonsense is harmless"
    task, actions, expected = transcript.task, transcript.actions, transcript.observations
    advice = "If the game's rules punish nonsense, declare forgives_nonsense = False."
    with _errors_break(rule, task), contextlib.closing(environment.open(task)) as game:
        game.reset()
        for turn, before in enumerate(expected):
            if before.done:
                break
            # The first turn gets every kind of nonsense, and each later turn one kind.
            for nonsense in NONSENSE if turn == 0 else [NONSENSE[turn % len(NONSENSE)]]:
                seen = _checked(game.step(nonsense), task)
                detail = f"{task.id!r} took {nonsense[:20]!r} for an action. Only set text and accepted=False. {advice}"
                _require(seen == dataclasses.replace(before, text=seen.text, accepted=False), rule, detail)
            if turn < len(actions):
                detail = f"{task.id!r} answered {actions[turn]!r} differently after nonsense. Keep its state. {advice}"
                _require(game.step(actions[turn]) == expected[turn + 1], rule, detail)


def _are_strings(*values: object) -> bool:
    return all(isinstance(value, str) for value in values)


def _require(holds: bool, rule: str, detail: str) -> None:
    if not holds:
        raise _BrokenRule(rule, detail)


@contextlib.contextmanager
def _errors_break(rule: str, task: Task | None = None) -> Iterator[None]:
    """Reports whatever the environment raises inside as a breach of this rule."""
    try:
        yield
    except _BrokenRule:
        raise
    except UserError as error:
        raise _BrokenRule(rule, str(error)) from error
    except Exception as error:
        culprit = repr(task.id) if task else "it"
        raise _BrokenRule(rule, f"{culprit} raised {error!r:.200}.") from error
