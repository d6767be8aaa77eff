"""A person plays one task at the terminal, and can look at the prompts that a model would get in their place."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from pcsd_jax.envs.prompts import parse_response
from pcsd_jax.envs.protocol import Observation, Task, plain_observation
from pcsd_jax.episodes import Episode, ScoredTurn
from pcsd_jax.errors import UserError
from pcsd_jax.objective.methods import Update, teacher_views
from pcsd_jax.rollout.dialogue import Dialogue
from pcsd_jax.rollout.environments import Environments
from pcsd_jax.rollout.game_server import Move, as_listed, make_move
from pcsd_jax.runs.checkpoints import Checkpoints
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.progress import printable
from pcsd_jax.training.experiment import load_method
from pcsd_jax.user_code import encode_state


@dataclasses.dataclass(frozen=True)
class _Played:
    seen: Observation
    reply: str  # what a model would have written
    action: str
    result: Observation


def play_by_hand(environments: Environments, task: Task, workdir: Workdir | None = None) -> None:
    """With a `workdir`, the teacher's context comes from the method's state in that run's last checkpoint."""
    part = environments.parts[task.source]
    parser = part.prompt_format.parser
    prompts = _Prompts(environments, task, workdir)
    moves: list[_Played] = []
    with contextlib.closing(part.environment.open(as_listed(task))) as game, contextlib.suppress(EOFError):
        seen = plain_observation(game.reset(), task)
        _show(f"{task.id}\nTask: {seen.goal}\n\n{seen.text}")
        while not seen.done and len(moves) < part.config.env.max_turns:
            if seen.admissible:
                _show(f"Admissible: {' | '.join(seen.admissible)}")
            typed = input(f"\n{len(moves) + 1}> ").strip()
            if typed.lower() == "/quit":
                return
            if typed.lower() in ("/student", "/teacher"):
                try:
                    _show(prompts.teacher(moves, seen) if typed.lower() == "/teacher" else prompts.student(moves, seen))
                except UserError as error:  # The game can go on without a tokenizer.
                    _show(f"error: {error}")
                continue
            reply, action = _read(typed, parser)
            ids = prompts.reply_ids(reply) if hasattr(game, "read_reply") else []
            is_last = len(moves) + 1 == part.config.env.max_turns
            result = make_move(game, task, Move(action, reply, ids, is_last))
            moves.append(_Played(seen, reply, action, result))
            seen = result
            _show(seen.text)
        print(f"\n{'Won' if seen.won else 'Lost'} in {len(moves)} steps, with a score of {seen.score:.2f}.")


def _read(typed: str, parser: Any) -> tuple[str, str]:
    """The reply and the action. A person may type a whole reply, or only the action."""
    if parser is None:
        action, has_tags = parse_response(typed, think_in_prompt=True)
        return (typed, action) if has_tags else (f"<action>{typed}</action>", typed.lower())
    action, valid = parser(typed)
    # SDAR's parser calls a reply without think tags invalid, but still plays its action.
    is_whole_reply = valid or "</action>" in typed.lower()
    return typed, action if is_whole_reply else typed


def _placeholders(messages: Sequence[str], **limits: Any) -> list[str]:
    return ["[In training, the policy writes this text.]"] * len(messages)


def _show(text: str) -> None:
    print("\n".join(printable(line, len(line)) for line in text.split("\n")))


class _Prompts:
    """The tokenizer is loaded only when a prompt is first asked for."""

    def __init__(self, environments: Environments, task: Task, workdir: Workdir | None) -> None:
        self._environments, self._task, self._workdir = environments, task, workdir

    def reply_ids(self, reply: str) -> list[int]:
        return self._dialogue.chat.reply_ids(reply).tolist()

    def student(self, moves: list[_Played], seen: Observation) -> str:
        return self._dialogue.chat.text(self._episode(moves, seen).turns[-1].prompt_ids, controls=True)

    def teacher(self, moves: list[_Played], seen: Observation) -> str:
        """What the teacher would read in the latest turn that it scores, if this game were a whole group."""
        method, name = load_method(self._environments.config), self._environments.config.method
        if not method.has_teacher:
            return f"The method {name} has no teacher."
        chat, episode = self._dialogue.chat, self._episode(moves, seen)
        views = teacher_views(method, [episode], self._update())
        scored = [(number, turn) for number, turn in enumerate(episode.turns, 1) if views.get(turn)]
        if not scored:
            return (
                f"The method {name} shows its teacher no turn of this game so far. It may need more turns, or a whole "
                "group of episodes. launch/view.py shows what the teacher read in training."
            )
        number, turn = scored[-1]
        prompts = []
        for view, context in views[turn].items():
            ids = np.concatenate(chat.in_context(turn.prompt_ids, context))
            prompts.append(f"Turn {number}, view {view!r}:\n{chat.text(ids, controls=True)}")
        return "\n\n".join(prompts)

    def _update(self) -> Update:
        config, chat = self._environments.config, self._dialogue.chat
        initial_state = load_method(self._environments.config).initial_state
        number, state = 1, encode_state(initial_state(config) if initial_state else None, config.method)
        if initial_state and self._workdir and any(self._workdir.glob("checkpoints/[0-9]*")):
            checkpoint = Checkpoints(self._workdir).read({}, ["method_state"])
            number, state = checkpoint.update + 1, checkpoint.records["method_state"]["json"]
        skills_for = self._environments.skills_for
        return Update(number, config, skills_for, json.loads(state), _placeholders, chat.text, chat.reply_ids)

    @functools.cached_property
    def _dialogue(self) -> Dialogue:
        return self._environments.parts[self._task.source].dialogue

    def _episode(self, moves: list[_Played], seen: Observation) -> Episode:
        """The game so far, as if a model had played it, with a last turn whose reply is still empty.

        No model is loaded, so every log-prob is 0 and every advantage is 1.
        """
        skills = (
            self._environments.skills_for(self._task)
            if load_method(self._environments.config).student_sees_skills
            else ""
        )
        turns: list[ScoredTurn] = []
        for move in [*moves, _Played(seen, "", "", seen)]:
            prompt_ids, cut = self._dialogue.task_prompt(self._task, turns, move.seen, skills)
            reply_ids = self._dialogue.chat.reply_ids(move.reply)
            zeros = np.zeros(len(reply_ids), np.float32)
            turns.append(
                ScoredTurn(
                    observation=move.seen.text,
                    prompt_ids=prompt_ids,
                    response_ids=reply_ids,
                    sampler_logp=zeros,
                    response=move.reply,
                    action=move.action,
                    valid_format=True,
                    admissible=move.result.accepted,
                    prompt_cut=cut,
                    advantage=1.0,
                    entropy=zeros,
                    old_logp=zeros,
                    ref_logp=zeros,
                )
            )
        return Episode(self._task, 0, seen.goal, tuple(turns), seen.text, score=seen.score)
