"""What the builders of the bundled models share: a script's demonstrations, and the command line."""

import argparse
import contextlib
import random
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pcsd_jax.commands.console import set_up_console
from pcsd_jax.commands.flags import positive
from pcsd_jax.envs.protocol import Observation
from pcsd_jax.errors import Stopped, UserError
from pcsd_jax.hardware.devices import start_jax
from pcsd_jax.model.folder import BUNDLED
from pcsd_jax.rollout.dialogue import load_prompt_format
from pcsd_jax.training.experiment import Experiment

Demonstration = dict[str, Any]  # one turn, as a line of sft.py's data holds it
# (what the agent sees, whether it has its task's skills, dice) → the reply, and the command in it
Script = Callable[[Observation, bool, random.Random], tuple[str, str]]


def demonstrations(experiment: Experiment, script: Script, turns: int, detour_share: float) -> Iterator[Demonstration]:
    """The turns of episode after episode of the training games, each of at most `turns`.

    Only a task's own skills make the script careful; another type's do not. In `detour_share` of the turns, a random
    command is played in place of the script's, so that the script shows how to recover.
    """
    prompt_format, dice = load_prompt_format(experiment.config, experiment.environment), random.Random(0)
    while True:
        task = dice.choice(experiment.tasks("train"))
        own = experiment.skills_for(task)
        skills = dice.choices(["", own, dice.choice(experiment.skill_texts)], [0.4, 0.4, 0.2])[0]
        with contextlib.closing(experiment.environment.open(task)) as game:
            seen = game.reset()
            for _ in range(turns):
                reply, command = script(seen, skills == own, dice)
                message = prompt_format.message(0, [], seen)
                if skills and dice.random() < 0.5:  # where a student reads skills
                    prefix, message = "", f"{skills.lstrip()}\n\n{message}"
                else:  # where a teacher does
                    prefix = skills
                messages = [{"role": "user", "content": message}, {"role": "assistant", "content": reply}]
                yield {"prefix": prefix, "messages": messages}
                seen = game.step(dice.choice(["", *seen.admissible]) if dice.random() < detour_share else command)
                if seen.done:
                    break


def build_from_flags(name: str, build: Callable[[Path, int], object], steps: int) -> None:
    """Calls `build(output, steps)` for the bundled model `name`."""
    parser = argparse.ArgumentParser(description=f"Trains the bundled model {name} from random weights.")
    parser.add_argument("--output", type=Path, default=BUNDLED[name], help="default: the bundled folder")
    parser.add_argument("--steps", type=positive, default=steps)
    flags = parser.parse_args()
    try:
        flags.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make --output: {error}")
    if any(flags.output.iterdir()) and not flags.output.samefile(BUNDLED[name]):
        parser.error(f"{flags.output} is not empty. Give a new folder as --output.")
    untouched = f"A build starts afresh each time. {flags.output} is as it was.\n"
    set_up_console()
    start_jax()
    print("Writing the demonstrations, and then training on them.", flush=True)
    try:
        build(flags.output, flags.steps)
    except Stopped as stop:
        parser.exit(128 + stop.signal_number, untouched)
    except KeyboardInterrupt:
        parser.exit(128 + signal.SIGINT, untouched)
    except UserError as error:
        parser.exit(1, f"error: {error}\n")
    print(f"The model is in {flags.output}")
