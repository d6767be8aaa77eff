"""How many tokens do scoring and the step compute for each real one, on real ALFWorld at the paper's batch sizes?

    python benchmarks/pages.py [--config.a.b=VALUE ...]

The games in $ALFWORLD_DATA are played with random admissible actions, and their prompts go through SmolLM2's tokenizer.
Responses are random tokens of log-normal lengths, so they share nothing. The real packer then packs the rows. No model
runs, so this takes about a minute.
"""

import collections
import json
import random
import sys
from collections.abc import Iterator

import numpy as np
from measuring import SMALL_MODEL, response_lengths

from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import Turn
from pcsd_jax.errors import UserError
from pcsd_jax.fit.workload import RESPONSE_TOKENS
from pcsd_jax.learning.learner import minibatches
from pcsd_jax.learning.packing import Packer, Row, bin_shapes
from pcsd_jax.model.attention import TILE
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.folder import TOKENIZER_FILES, find_folder
from pcsd_jax.rollout.dialogue import Dialogue, build_dialogue
from pcsd_jax.rollout.tasks import training_jobs
from pcsd_jax.settings.loading import load_config, parse_overrides
from pcsd_jax.setup.inputs import Inputs

# The devices, the tokens that each takes at a time, and whether the attention kernel pads rows.
HARDWARE = {"v5e-8": (8, 10240, False), "v6e-4": (4, 10240, False), "H100": (1, 3072, True), "CPU": (1, 4096, False)}


def random_prompts(inputs: Inputs, dialogue: Dialogue, task: Task, dice: random.Random) -> Iterator[np.ndarray]:
    game, turns, no_ids = inputs.environment.open(task), list[Turn](), np.zeros(0, np.int32)
    seen = game.reset()
    while not seen.done and len(turns) < inputs.config.env.max_turns:
        prompt_ids, action = dialogue.prompt(turns, seen)[0], dice.choice(seen.admissible)
        yield prompt_ids
        turns.append(Turn(seen.text, prompt_ids, no_ids, no_ids, "", action, valid_format=True))
        seen = game.step(action)
    game.close()


def main() -> None:
    config = load_config("alfworld", {"model.path": SMALL_MODEL} | parse_overrides(sys.argv[1:]))
    inputs, rollout = Inputs(config), config.rollout
    chat = Chat(find_folder(config.model.path, TOKENIZER_FILES))
    dialogue, dice = build_dialogue(config, inputs.environment, chat), random.Random(0)
    jobs = training_jobs(inputs.tasks("train"), config.seed, 1, rollout.tasks, rollout.group_size)
    prompts = [(job.task, ids) for job in jobs for ids in random_prompts(inputs, dialogue, job.task, dice)]

    rows, by_skills, tokens = [], collections.defaultdict(list), np.random.default_rng(0)
    lengths = response_lengths(len(prompts), RESPONSE_TOKENS, rollout.max_response_tokens)
    for (task, prompt_ids), length in zip(prompts, lengths, strict=True):
        rows.append(Row(prompt_ids, tokens.integers(chat.size, size=length)))
        by_skills[inputs.skills_for(task)].append(rows[-1])
    steps = minibatches(len(rows), config.train.minibatch_rows, config.seed, 1)
    batches = {
        "reference": [rows],
        "teacher": list(by_skills.values()),
        "step": [[rows[index] for index in members] for members in steps],
    }

    real = sum(row.length for row in rows)
    result: dict = {"turns": len(rows), "real_tokens": real}
    longest = rollout.max_prompt_tokens + rollout.max_response_tokens
    for name, (devices, budget, pads_rows) in HARDWARE.items():
        packer = Packer(devices, bin_shapes(budget, longest, TILE, pads_rows=pads_rows, several=True))
        result[name] = {
            phase: round(sum(micro.tokens for batch in parts for micro in packer.split(batch)) / real, 3)
            for phase, parts in batches.items()
        }
    print(json.dumps(result))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
