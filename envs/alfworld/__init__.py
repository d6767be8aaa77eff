"""ALFWorld: household tasks as text games."""

import hashlib
import json
import logging
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from pcsd_jax.envs.alfworld.fast import FastGame, rules_and_task
from pcsd_jax.envs.alfworld.games import (
    BANNER,
    GAMES_FOLDER,
    GENERATED_FILE,
    SPLIT_SIZES,
    TYPE_LABELS,
    GameState,
    RawGame,
    data_folder,
    list_tasks,
    package_folder,
    prepare,
    read_game,
)
from pcsd_jax.envs.prompts import ReferenceLayout
from pcsd_jax.envs.protocol import Game, Observation, Task
from pcsd_jax.errors import UserError, command_line

_GOAL_MARK = "Your task is to:"

logger = logging.getLogger(__name__)


def open_game(path: str | Path, engine: str = "official") -> RawGame:
    """Opens a game.tw-pddl file, ready for `reset()`. Close the game, so that its engine can be reused."""
    _check_engine(engine)
    if engine == "fast":
        return FastGame(path)
    from pcsd_jax.envs.alfworld.official import OfficialGame  # TextWorld is slow to import, and may be absent.

    return OfficialGame(path)


def _check_engine(engine: str) -> None:
    if engine not in ("official", "fast"):
        raise UserError(f'There is no ALFWorld engine {engine!r}. Set env.engine to "official" or "fast".')
    if engine == "official" and package_folder() is None:
        raise UserError(
            "ALFWorld's official engine needs the packages alfworld and TextWorld, which install only on x86_64. "
            "Set env.engine=fast, which gives the same text, or run: pip install alfworld"
        )


def _reference_observation(text: str, goal: str, is_first: bool) -> str:
    """Puts back what our observations leave out: the banner and the task, and the newline that ends the help."""
    if is_first:
        return f"{BANNER}\n\n{text}\n\n{_GOAL_MARK} {goal}"
    return f"{text}\n" if text.startswith("Available commands:") else text


class AlfWorld:
    """ALFWorld's games in a folder. For games of your own, override the class attributes and `default_folder`."""

    template = Path(__file__).with_name("prompt.txt")
    skills_dir = Path(__file__).with_name("skills")
    # This is how SDAR and verl-agent show ALFWorld to the model.
    reference_layout = ReferenceLayout(
        first_template=Path(__file__).with_name("reference_first.txt"),
        later_template=Path(__file__).with_name("reference_later.txt"),
        actions_slot="admissible_actions",
        format_actions=lambda commands: "\n ".join(f"'{command}'" for command in commands if command != "help"),
        format_observation=_reference_observation,
        tail_length=30,
    )
    validation_splits: tuple[str, ...] = ("valid_seen", "valid_unseen")
    type_labels: Mapping[str, str] = TYPE_LABELS

    def __init__(self, data_dir: str = "", engine: str = "fast") -> None:
        _check_engine(engine)
        self.engine = engine
        self.thread_safe = engine == "fast"  # TextWorld's parsers and caches are global.
        self.folder = data_folder(data_dir) if data_dir else self.default_folder()
        self._uses_default_folder = not data_dir
        self._tasks: dict[str, tuple[Task, ...]] = {}
        self._fingerprints: dict[str, str] = {}

    def default_folder(self) -> Path:
        return data_folder("")

    def tasks(self, split: str) -> Sequence[Task]:
        splits = ("train", *self.validation_splits)
        if split not in splits:
            raise UserError(f"There is no split {split!r}. Choose one of {', '.join(splits)}.")
        if split not in self._tasks:
            # Only the default folder is filled unasked. An empty folder that the user named is likely a mistake.
            if self._uses_default_folder and not any((self.folder / GAMES_FOLDER).glob("*")):
                prepare(str(self.folder))
            self._tasks[split] = self._list(split)
        return self._tasks[split]

    def open(self, task: Task) -> Game:
        return _Episode(open_game(self._game_file(task), self.engine), task)

    def check_splits(self, splits: Sequence[str]) -> None:
        """Loads every game, so that one that the fast engine refuses is named now and not when it is drawn."""
        if self.engine == "fast":
            for split in splits:
                for file in self._game_files(split):
                    FastGame(file)

    def fingerprint(self, split: str) -> str:
        """Hashes each game's rules, wording, task and room, since ALFWorld's releases share their task ids."""
        if split not in self._fingerprints:
            digest = hashlib.sha256()
            for game in map(read_game, self._game_files(split)):
                digest.update(json.dumps(rules_and_task(game)).encode())
                digest.update(game["pddl_problem"].encode(errors="surrogatepass"))
            self._fingerprints[split] = digest.hexdigest()[:16]
        return self._fingerprints[split]

    def _game_files(self, split: str) -> list[Path]:
        self.tasks(split)
        # A subclass may rename the tasks or add its own, so this takes the ones that were found on disk.
        return [self._game_file(task) for task in self._tasks.get(split, ())]

    def _game_file(self, task: Task) -> Path:
        return self.folder / GAMES_FOLDER / task.id

    def _list(self, split: str) -> tuple[Task, ...]:
        generated = (self.folder / GAMES_FOLDER / GENERATED_FILE).exists()
        command = f"{command_line('prepare')} alfworld --data_dir={shlex.quote(str(self.folder))}"
        fix = "Generate the games again." if generated else f"To download the files that are missing, run: {command}"
        try:
            tasks = tuple(list_tasks(self.folder, split))
        except UserError as error:
            raise UserError(f"{error} {fix}") from error
        place = self.folder / GAMES_FOLDER / split
        if not tasks:
            raise UserError(f"There are no ALFWorld games in {place}. {fix}")
        if not generated and split in SPLIT_SIZES and len(tasks) != SPLIT_SIZES[split]:
            logger.warning(
                "%s holds %d games, where the benchmark has %d. %s", place, len(tasks), SPLIT_SIZES[split], fix
            )
        return tasks


class _Episode:
    """Turns an engine's text into observations. The task sentence is kept apart, and the banner is dropped."""

    def __init__(self, game: RawGame, task: Task) -> None:
        self._game = game
        self._task = task

    def reset(self) -> Observation:
        state = self._game.reset()
        scene, mark, goal = state.text.partition(_GOAL_MARK)
        if not mark:
            raise UserError(f"The game {self._task.id} never says {_GOAL_MARK!r}. Fix or replace it.")
        self._goal = goal.strip()
        return self._observe(state, scene.replace(BANNER, ""), accepted=True)

    def step(self, action: str) -> Observation:
        accepted = action.strip() in self._admissible
        state = self._game.step(action)
        return self._observe(state, state.text, accepted)

    def close(self) -> None:
        self._game.close()

    def _observe(self, state: GameState, text: str, accepted: bool) -> Observation:
        self._admissible = state.admissible
        return Observation(
            goal=self._goal,
            text=text.strip(),
            admissible=tuple(command for command in state.admissible if command != "help"),
            accepted=accepted,
            done=state.won,
            won=state.won,
            score=float(state.won),
        )
