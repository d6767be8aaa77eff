"""The official engine: TextWorld's PddlEnv under alfworld's AlfredDemangler."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import mementos.core
import textworld
from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
from textworld.envs.pddl import PddlEnv, logic

from pcsd_jax.envs.alfworld.games import GameState, names_its_dialect, package_rules, read_game
from pcsd_jax.errors import UserError

# Each engine loads its own copy of the planner, which is never freed, so engines are reused.
_idle_engines: list[AlfredDemangler] = []


class OfficialGame:
    """One game file on the official engine. `close` hands the engine on to the next game that is opened."""

    def __init__(self, path: str | Path) -> None:
        game = read_game(path)
        if names_its_dialect(game):
            game |= package_rules(game["task"])
        self._path = path
        # TextWorld keeps every fact that it has ever made. Facts compare by value, so they can be forgotten.
        mementos.core._memento_cache.clear()
        self._engine: Any = _idle_engines.pop() if _idle_engines else _new_engine()
        try:
            with self._loading():
                self._engine.load(game)
        except BaseException:
            self.close()
            raise
        self._untouched = True

    def reset(self) -> GameState:
        with self._loading():
            if not self._untouched:
                return _game_state(self._engine.reset())
            # PddlEnv.reset would spend a second on translating the problem that load has just translated.
            with mock.patch.object(logic, "PddlState", lambda *_: self._engine.unwrapped._pddl_state):
                return _game_state(self._engine.reset())

    def step(self, command: str) -> GameState:
        self._untouched = False
        return _game_state(self._engine.step(command)[0])

    def close(self) -> None:
        if self._engine is not None:
            _idle_engines.append(self._engine)
            self._engine = None

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        """Turns TextWorld's errors into ones that name the file, and restores `sys.argv`, which it overwrites."""
        arguments = sys.argv
        try:
            yield
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:  # Its PDDL translator exits on some faults.
            cause = f"{type(error).__name__}: {str(error)[:300]}"
            raise UserError(f"TextWorld cannot load {self._path} ({cause}). Fix or replace it.") from error
        finally:
            sys.argv = arguments


def _new_engine() -> AlfredDemangler:
    return AlfredDemangler(PddlEnv(textworld.EnvInfos(won=True, admissible_commands=True)), shuffle=False)


def _game_state(state: textworld.GameState) -> GameState:
    return GameState(state["feedback"], tuple(state["admissible_commands"]), bool(state["won"]))
