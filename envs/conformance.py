"""Checks that an environment keeps the promises which the trainer relies on."""

import contextlib
import dataclasses
import inspect
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pcsd_jax.envs.event_loop import await_in_background
from pcsd_jax.envs.prompts import Template
from pcsd_jax.envs.protocol import Environment, Observation, Reply, Task, check_members, plain_observation, plain_scores
from pcsd_jax.envs.skills import SkillLibrary, skills_for
from pcsd_jax.errors import UserError

NONSENSE = ("", " ", "xyzzy", "[]{}%s \\ \"'", "first\nsecond", "é衬😀", "x" * 5000)


class _Transcript(NamedTuple):
    task: Task
    actions: list[str]
    observations: list[Observation]  # That of the reset, and then one for each action.


def check_environment(
    environment: Environment, games_per_split: int = 3, steps: int = 12, sample_actions: Sequence[str] = ()
) -> None:
    """Raises a UserError that names the first broken rule.

    Every task's id, type and skills are checked. A few games of each split are played at random, with the actions
    that they list and with `sample_actions`, which go to `step` as they are. A game that lists no actions needs
    samples, given here or as the environment's own `sample_actions`.
    """
    samples = sample_actions or getattr(environment, "sample_actions", ())
    if min(games_per_split, steps) < 1 or isinstance(samples, str):
        raise UserError("Make games_per_split and steps 1 or more, and sample_actions a list of strings.")
    splits = _checked_tasks(environment)
    _check_texts(environment, list(itertools.chain(*splits)))

    rng = random.Random(0)
    played = [task for tasks in splits for task in rng.sample(tasks, min(games_per_split, len(tasks)))]
    with _rule("playable"):
        # Random play might miss a sample. Some samples may be legal only later in a game, but not all of them.
        accepted = [_play(environment, task, [action])[-1].accepted for task in played for action in samples]
        _require(any(accepted) or not samples, f"no game accepts any of {samples!r:.200} as its first action.")
        transcripts = [_play_at_random(environment, task, steps, samples, rng) for task in played]
    with _rule("nonsense is harmless"):
        for task, nonsense in itertools.product(played, NONSENSE):
            _play(environment, task, [nonsense])
    if getattr(environment, "replayable", True):
        _check_replays(environment, transcripts)
        if getattr(environment, "forgives_nonsense", True):
            for transcript in transcripts:
                _check_that_nonsense_changes_nothing(environment, *transcript)
    if hasattr(environment, "score_group"):
        _check_group_scores(environment, transcripts)


def _checked_tasks(environment: Environment) -> list[list[Task]]:
    """Returns the tasks of each split."""
    splits, split_of_id = [], dict[str, str]()
    with _rule("protocol"):
        check_members(environment)
        for split in ("train", *environment.validation_splits):
            tasks = list(environment.tasks(split))
            are_text = all(isinstance(x, str) for task in tasks for x in (task.id, task.type, task.text))
            _require(bool(tasks) and are_text, f"tasks({split!r}) must give one Task or more, with strings as fields.")
            _require(tasks == list(environment.tasks(split)), f"tasks({split!r}) changed. Sort or seed it.")
            for task in tasks:
                _require(task.id not in split_of_id, f"{task.id!r} is in {split_of_id.get(task.id)!r} and {split!r}.")
                _require(task.type in environment.type_labels, f"add {task.type!r} to type_labels.")
                split_of_id[task.id] = split
            splits.append(tasks)
    return splits


def _check_texts(environment: Environment, tasks: Sequence[Task]) -> None:
    """Checks the template, the skills and the parser, of which each is optional."""
    if template := getattr(environment, "template", None):
        with _rule("template loads"):
            Template.load_for(environment, template)
    if skills_dir := getattr(environment, "skills_dir", None):
        with _rule("skills for every task"):
            library = SkillLibrary.load(skills_dir)
            for task in tasks:
                skills_for(task, library)
    if hasattr(environment, "parse"):
        with _rule("the parser takes any reply"):
            for parsed in map(environment.parse, NONSENSE):
                is_valid = isinstance(parsed, tuple) and len(parsed) == 2 and isinstance(parsed[0], str)
                _require(is_valid, f"it gave {parsed!r:.200}. Return (action, valid), the action a string.")


def _play(environment: Environment, task: Task, actions: Sequence[str]) -> list[Observation]:
    with contextlib.closing(environment.open(task)) as game:
        return [plain_observation(seen, task) for seen in (game.reset(), *map(game.step, actions))]


def _play_at_random(
    environment: Environment, task: Task, steps: int, samples: Sequence[str], rng: random.Random
) -> _Transcript:
    with contextlib.closing(environment.open(task)) as game:
        actions, seen = list[str](), [plain_observation(game.reset(), task)]
        _require(not seen[0].done, f"{task.id!r} is done at its reset. Leave such tasks out.")
        _require(bool(seen[0].admissible or samples), f"{task.id!r} lists no actions. Give some sample_actions.")
        while len(actions) < steps and not seen[-1].done and (seen[-1].admissible or samples):
            listed = [x if hasattr(environment, "parse") else x.strip().lower() for x in seen[-1].admissible]
            actions.append(rng.choice([*listed, *samples]))
            seen.append(plain_observation(game.step(actions[-1]), task))
            _require(
                seen[-1].accepted or actions[-1] not in listed,
                f"{task.id!r} lists {actions[-1]!r} but does not accept it. The default parser's actions arrive "
                "stripped, in lower case.",
            )
        _require(all(x.done or not x.won for x in seen), f"{task.id!r} is won but not done. Set both.")
    return _Transcript(task, actions, seen)


def _check_replays(environment: Environment, transcripts: Sequence[_Transcript]) -> None:
    """Replays each game alone, and then two of each with their steps in turn, as a group of episodes takes them."""
    advice = "Restore and seed all of its state in reset(), or declare replayable = False."
    for task, actions, expected in transcripts:
        with _rule("replay"), contextlib.closing(environment.open(task)) as game:
            for which in ("a new game", "a game that was reset"):
                seen = [plain_observation(x, task) for x in (game.reset(), *map(game.step, actions))]
                _require(seen == expected, f"{which} of {task.id!r} answered {actions} differently. {advice}")
    with _rule("independent games"), contextlib.ExitStack() as stack:
        games = [(stack.enter_context(contextlib.closing(environment.open(x.task))), x) for x in 2 * list(transcripts)]
        for turn in range(max(len(transcript.observations) for transcript in transcripts)):
            for game, (task, actions, expected) in games:
                if turn < len(expected):
                    now = plain_observation(game.step(actions[turn - 1]) if turn else game.reset(), task)
                    _require(now == expected[turn], f"{task.id!r} changed beside others. Give each game its own state.")


def _check_that_nonsense_changes_nothing(
    environment: Environment, task: Task, actions: list[str], expected: list[Observation]
) -> None:
    """Replays a game with nonsense before every action. Only the text and the reward for the nonsense may differ."""
    advice = "If the game's rules punish nonsense, declare forgives_nonsense = False."
    with _rule("nonsense is harmless"), contextlib.closing(environment.open(task)) as game:
        game.reset()
        for turn, (action, before, after) in enumerate(zip(actions, expected, expected[1:], strict=False)):
            # The first turn gets every kind of nonsense, and each later turn one kind.
            for nonsense in NONSENSE if turn == 0 else [NONSENSE[turn % len(NONSENSE)]]:
                seen = plain_observation(game.step(nonsense), task)
                detail = f"{task.id!r} took {nonsense[:20]!r} for an action. Only set text and accepted=False. {advice}"
                _require(
                    seen == dataclasses.replace(before, text=seen.text, accepted=False, reward=seen.reward), detail
                )
            detail = f"{task.id!r} answered {action!r} differently after nonsense. Keep its state. {advice}"
            _require(plain_observation(game.step(action), task) == after, detail)


def _check_group_scores(environment: Any, transcripts: Sequence[_Transcript]) -> None:
    with _rule("groups are scored"):
        for task, actions, _ in transcripts:
            replies = [Reply(text, [0], False) for text in (actions[-1], *NONSENSE)]
            if inspect.isawaitable(result := environment.score_group(task, replies)):
                result = await_in_background(result).result()
            plain_scores(result, task, replies)


def _require(holds: bool, detail: str) -> None:
    if not holds:
        raise UserError(detail)


@contextlib.contextmanager
def _rule(rule: str) -> Iterator[None]:
    """Reports whatever is raised inside as a breach of this rule."""
    try:
        yield
    except Exception as error:
        detail = error if isinstance(error, UserError) else f"it raised {error!r:.200}."
        raise UserError(f'The environment breaks the rule "{rule}": {detail} See docs/environments.md.') from error
