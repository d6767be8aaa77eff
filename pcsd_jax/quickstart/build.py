"""Trains the quickstart's base model from random weights, on a script's play of the training games.

    python -m pcsd_jax.quickstart.build --output=DIR

The script knows only what the prompt shows. It has a careless habit at each stage of a task, and skills make the
habits rare. That is the whole reason why the base model plays better with skills.
"""

import collections
import itertools
import random
import re
from collections.abc import Iterable
from pathlib import Path

from pcsd_jax.configs.quickstart import get_config
from pcsd_jax.envs.alfworld.generate import ALL_OBJECTS, APPLIANCES, FURNITURE, GROUP, LAMP
from pcsd_jax.envs.protocol import Observation
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.quickstart.environment import ADJECTIVES, USEFUL_VERBS
from pcsd_jax.quickstart.imitation import BATCH_ROWS, build_from_flags, demonstrations, train_from_scratch
from pcsd_jax.training.environments import Environments

SPEC = ModelSpec("qwen3", layers=2, width=64, mlp_width=128, heads=4, kv_heads=2, head_size=16, rope_base=1e4)
STEPS = 800
# These say how often each habit takes over. With skills, all four are multiplied by WITH_SKILLS.
SEARCHES_ANYWHERE, OVERLOOKS_OBJECT, SKIPS_TREATMENT, DELIVERS_ANYWHERE = 1.0, 0.5, 0.55, 1.0
WITH_SKILLS = 0.2

_GOAL = re.compile(r"(?:put a|put two|look at) (?:(\w+) )?(\w+) (?:in|under the) (\w+)")
_CARRIED = re.compile(r"You carry a (?:(\w+) )?(\w+) \d")
_PHRASES = (
    *("<think>", "</think>", "<action>", "</action>", "\n\n"),
    *("Task:", " put a", " put two", " look at", " in", " under the", " from", " to", " with"),
    *(".\nYou are in the middle of a room", ". Looking quickly around you", ".\nNothing happens"),
    *(".\nYou arrive at", ". On the", ", you see a", ", you see nothing", ", a", ", and a", ". You carry a"),
    *(f". You carry a {adjective}" for adjective in ADJECTIVES.values()),
    *(f".\nYou {verb} the" for verb in ("pick up", "move", "turn on", *ADJECTIVES)),
    *(" from the", " to the", " using the"),
)

Chances = dict[tuple[str, str], float]  # Each move is the script's reasoning and its command.


def build(output: Path, steps: int = STEPS, spec: ModelSpec = SPEC) -> list[float]:
    """Writes a Hugging Face folder, once training has ended. Returns each update's loss."""
    environments = Environments(get_config())
    turns = itertools.islice(demonstrations(environments, _script, turns=10, detour_share=0.08), steps * BATCH_ROWS)
    return train_from_scratch(spec, _words(environments.skill_texts()), turns, output, steps, micro_tokens=512)


def _script(seen: Observation, has_skills: bool, dice: random.Random) -> tuple[str, str]:
    moves = next_moves(seen, WITH_SKILLS if has_skills else 1)
    return dice.choices(list(moves), list(moves.values()))[0]


def next_moves(seen: Observation, carelessness: float) -> Chances:
    """Says what the script may do next. `carelessness` scales its habits: 0 is flawless, 1 is without skills."""
    adjective, wanted, target = _GOAL.findall(seen.goal)[0]
    state, held = next(iter(_CARRIED.findall(seen.text)), ("", ""))

    def any_of(plan: str, *starts: str) -> Chances:
        commands = [command for command in seen.admissible if command.startswith(starts)]
        return {(f"{wanted}: {plan}", command): 1 / len(commands) for command in commands}

    def go(plan: str, *places: str) -> Chances:
        return any_of(plan, *(f"go to {place} " for place in places))

    def either(careful: Chances, careless: Chances, habit: float) -> Chances:
        chances: Chances = collections.defaultdict(float)
        for moves, share in ((careful, 1 - habit * carelessness), (careless, habit * carelessness)):
            for move, chance in moves.items():
                chances[move] += share * chance
        return chances

    furniture = [name for group in FURNITURE for name in group]
    if not held:
        # In a task for two, what lies at the target has been delivered.
        takes = {} if "two" in seen.goal and not go("find", target) else any_of("take", f"take {wanted} ")
        if takes:
            return either(takes, go("find", *furniture), OVERLOOKS_OBJECT)
        search = go("find", *FURNITURE[GROUP[wanted]]) or go("find", *(name for name in furniture if name != target))
        return either(search, go("find", *furniture), SEARCHES_ANYWHERE)
    if held != wanted:
        return any_of("drop", "move") or go("drop", *furniture)

    finish, places = ("use", FURNITURE[-1]) if target == LAMP else (f"move {wanted}", (target,))
    on_the_way = go("deliver", *places)
    deliver = (
        either(on_the_way, go("deliver", *furniture), DELIVERS_ANYWHERE) if on_the_way else any_of("deliver", finish)
    )
    if adjective in ("", state):
        return deliver
    verb = next(verb for verb in ADJECTIVES if ADJECTIVES[verb] == adjective)
    return either(any_of(verb, verb) or go(verb, APPLIANCES[verb]), deliver, SKIPS_TREATMENT)


def _words(skills: Iterable[str]) -> list[str]:
    """The tokenizer has a token for each word or stock phrase of the games."""
    places = [name for group in (*FURNITURE, APPLIANCES.values(), [LAMP]) for name in group]
    things = [*(f"{name} 1" for name in places), *(f"{name} {number}" for name in ALL_OBJECTS for number in (1, 2))]
    return [
        *_PHRASES,
        *(start + verb for verb in USEFUL_VERBS for start in ("", "\n")),
        *(f": {plan}" for plan in ("find", "take", "drop", "deliver", *ADJECTIVES)),
        *(f" {name}" for name in (*places, *ALL_OBJECTS, *things, *ADJECTIVES.values())),
        # With a token for each, one attention head can look up whether a command is on offer.
        *(f"\n{'go to' if thing.split()[0] in places else 'take'} {thing}" for thing in things),
        *(word for text in skills for word in re.findall(r" ?\w\w+", text)),
    ]


if __name__ == "__main__":
    build_from_flags("quickstart", build, STEPS)
