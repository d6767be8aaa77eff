"""A complete environment: find a hidden number from hints."""

from pathlib import Path

from pcsd_jax.envs.protocol import Observation, Task


class GuessGame:
    def __init__(self, lowest: int, secret: int) -> None:
        self.secret = secret
        self.goal = f"Find the hidden number, from {lowest} to {lowest + 7}."
        self.guesses = {f"guess {number}": number for number in range(lowest, lowest + 8)}

    def reset(self) -> Observation:
        return self.observe("Make your first guess.")

    def step(self, action: str) -> Observation:
        if action not in self.guesses:
            return self.observe("That is not a guess.", accepted=False)
        number = self.guesses[action]
        if number == self.secret:
            return Observation(self.goal, "Correct.", (), done=True, won=True, score=1.0)
        return self.observe(f"It is {'higher' if self.secret > number else 'lower'} than {number}.")

    def observe(self, text: str, accepted: bool = True) -> Observation:
        return Observation(self.goal, text, tuple(self.guesses), accepted)

    def close(self) -> None:
        pass


class Guess:
    template = Path(__file__).with_name("prompt.txt")
    skills_dir = Path(__file__).with_name("skills")
    validation_splits = ("valid",)

    def __init__(self) -> None:
        self.type_labels = {"guess": "Guess"}

    def tasks(self, split: str) -> list[Task]:
        starts = {"train": range(1, 41), "valid": range(50, 66)}[split]
        return [Task(f"{start}-{start + offset}", "guess") for start in starts for offset in range(8)]

    def open(self, task: Task) -> GuessGame:
        lowest, secret = task.id.split("-")
        return GuessGame(int(lowest), int(secret))
