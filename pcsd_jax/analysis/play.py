"""Lets a person play one task at the terminal, and look at the prompts that a model would get in their place."""

import asyncio
import contextlib
import inspect
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pcsd_jax.envs.prompts import parse_response
from pcsd_jax.envs.protocol import Observation, Reply, Task, plain_observation, plain_scores
from pcsd_jax.episodes import Episode, ScoredTurn
from pcsd_jax.errors import UserError
from pcsd_jax.files import printable
from pcsd_jax.objective.methods import Update, teacher_views
from pcsd_jax.rollout.game_server import Move, as_listed, make_move
from pcsd_jax.runs.checkpoints import Checkpoints
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import checkpoint_updates
from pcsd_jax.training.environments import Environments, Part
from pcsd_jax.training.experiment import load_method
from pcsd_jax.user_code import encode_state


def play_by_hand(environments: Environments, task: Task, workdir: Workdir | None = None) -> None:
    """With a `workdir`, the teacher's context comes from the method's state in that run's last checkpoint."""
    part, moves = environments.parts[task.source], list[Move]()
    max_turns, scores_groups = part.config.env.max_turns, hasattr(part.environment, "score_group")
    views: dict[str, Callable] = {"/student": _student_reads, "/teacher": partial(_teacher_reads, workdir=workdir)}
    with contextlib.closing(part.environment.open(as_listed(task))) as game, contextlib.suppress(EOFError):
        seen = [plain_observation(game.reset(), task)]
        _show(f"{task.id}\nTask: {seen[0].goal}\n\n{seen[0].text}")
        while not seen[-1].done and len(moves) < max_turns:
            if seen[-1].admissible:
                _show(f"Admissible: {' | '.join(seen[-1].admissible)}")
            typed = input(f"\n{len(moves) + 1}> ").strip()
            if typed.lower() == "/quit":
                return
            if view := views.get(typed.lower()):
                try:
                    _show(view(part, task, seen, moves))
                except UserError as error:  # The game can go on without a tokenizer.
                    _show(f"error: {error}")
                continue
            reply, action = _read(typed, part.prompt_format.parser)
            ids = part.dialogue.chat.reply_ids(reply).tolist() if scores_groups or hasattr(game, "read_reply") else []
            moves.append(Move(action, reply, ids, len(moves) + 1 == max_turns))
            seen.append(make_move(game, task, moves[-1]))
            _show(seen[-1].text)
        last = _score_alone(part, task, moves[-1]) if scores_groups and moves else seen[-1]
        outcome = {True: "Won", False: "Lost", None: "Ended"}[last.won]
        score = "no score" if last.score is None else f"a score of {last.score:.2f}"
        print(f"\n{outcome} in {len(moves)} steps, with {score}.")


def _read(typed: str, parser: Callable[[str], tuple[str, bool]] | None) -> tuple[str, str]:
    """Returns the reply and the action. A person may type a whole reply, or only the action."""
    if parser is None:
        action, has_tags = parse_response(typed, think_in_prompt=True)
        return (typed, action) if has_tags else (f"<action>{typed}</action>", typed.lower())
    action, valid = parser(typed)
    # SDAR's parser calls a reply without think tags invalid, but still plays its action.
    return typed, action if valid or "</action>" in typed.lower() else typed


def _score_alone(part: Part, task: Task, move: Move) -> Observation:
    replies = [Reply(move.reply, list(move.reply_ids), False)]
    scores = part.environment.score_group(as_listed(task), replies)
    if inspect.isawaitable(scores):
        scores = asyncio.run(asyncio.wait_for(scores, None))
    return plain_scores(scores, task, replies)[0]


def _episode(part: Part, task: Task, seen: Sequence[Observation], moves: Sequence[Move]) -> Episode:
    """Returns the game so far as if a model had played it, with a last turn whose reply is still empty.

    No model is loaded, so every log-prob is 0 and every advantage is 1.
    """
    skills = part.skills_for(task) if load_method(part.config).student_sees_skills else ""
    turns: list[ScoredTurn] = []
    for now, move, result in zip(seen, [*moves, Move("")], [*seen[1:], seen[-1]], strict=True):
        prompt_ids, cut = part.dialogue.task_prompt(task, turns, now, skills)
        ids = part.dialogue.chat.reply_ids(move.reply)
        zeros = np.zeros(len(ids), np.float32)
        played = (now.text, prompt_ids, ids, zeros, move.reply, move.action, True, result.accepted, cut)
        turns.append(ScoredTurn(*played, advantage=1.0, entropy=zeros, old_logp=zeros, ref_logp=zeros))
    return Episode(task, 0, seen[-1].goal, tuple(turns), seen[-1].text, score=seen[-1].score or 0.0)


def _student_reads(part: Part, task: Task, seen: list[Observation], moves: list[Move]) -> str:
    return part.dialogue.chat.text(_episode(part, task, seen, moves).turns[-1].prompt_ids, controls=True)


def _teacher_reads(part: Part, task: Task, seen: list[Observation], moves: list[Move], workdir: Workdir | None) -> str:
    """Returns what the teacher would read in the latest turn that it scores, if this game were a whole group."""
    config, method = part.config, load_method(part.config)
    if not method.has_teacher:
        return f"The method {config.method} has no teacher."
    chat, episode = part.dialogue.chat, _episode(part, task, seen, moves)
    done, state = 0, encode_state(method.initial_state(config) if method.initial_state else None, config.method)
    if method.initial_state and workdir and checkpoint_updates(workdir):
        checkpoint = Checkpoints(workdir).read({}, ["method_state"])
        done, state = checkpoint.update, checkpoint.records["method_state"]["json"]
    update = Update(done + 1, config, part.skills_for, json.loads(state), _placeholders, chat.text, chat.reply_ids)
    views = teacher_views(method, [episode], update)
    for number, turn in reversed(list(enumerate(episode.turns, 1))):
        if contexts := views.get(turn):
            read = {name: np.concatenate(chat.in_context(turn.prompt_ids, x)) for name, x in contexts.items()}
            return "\n\n".join(f"Turn {number}, view {x!r}:\n{chat.text(read[x], controls=True)}" for x in read)
    return (
        f"The method {config.method} shows its teacher no turn of this game so far. It may need more turns, or a whole "
        "group of episodes. The command `view` shows what the teacher read in training."
    )


def _placeholders(messages: Sequence[str], **limits: Any) -> list[str]:
    return ["[In training, the policy writes this text.]"] * len(messages)


def _show(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))))
