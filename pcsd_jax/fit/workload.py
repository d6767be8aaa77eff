"""A seeded stand-in for one update's episodes: random tokens with realistic lengths and shared beginnings.

The lengths are those of an early update in SDAR's published ALFWorld logs. The sharing was measured with
SmolLM2's tokenizer on 16 real games, each played 8 times with random admissible actions. A real policy repeats
itself more than that, and so shares more.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.learning.packing import Row
from pcsd_jax.sampling.dry_run import DryStream
from pcsd_jax.sampling.requests import Request
from pcsd_jax.sampling.sampler import Stream
from pcsd_jax.setup.memory import SKILLS_TOKENS

PROMPT_SHARE = 500 / 2048  # the mean prompt, as a share of rollout.max_prompt_tokens
RESPONSE_TOKENS = 130
SKILL_TEXTS = 6

# How many tokens at the start of two prompts are the same. A group's first prompts are the same throughout.
SHARED_BY_ALL = 48  # the chat template and the instructions
SHARED_BY_GROUP = 62  # and the task
SHARED_BY_TURN = 74  # and the count of steps
SHARED_EARLY = 230  # and, in the second and third turns, the first observation

# Standard deviations of the logarithm of a length. The responses' is a guess.
TASK_SPREAD, PROMPT_SPREAD, RESPONSE_SPREAD = 0.19, 0.10, 0.4
WIN_RATE = 0.22  # of the untrained model. The other episodes run to env.max_turns.


@dataclasses.dataclass(frozen=True)
class Workload:
    episodes: list[list[Row]]  # a group's episodes are neighbours
    skills: list[np.ndarray]  # for each episode, what the teacher reads first

    def describe(self) -> str:
        lengths = np.array([(len(x.prompt_ids), len(x.response_ids)) for episode in self.episodes for x in episode])
        prompt, response = lengths.mean(axis=0)
        return f"{len(lengths)} turns of {prompt:.0f} + {response:.0f} tokens"


def synthetic_workload(
    config: ConfigDict,
    vocab: int,
    prompt_tokens: int | None = None,
    response_tokens: int | None = None,
    skills_tokens: int | None = None,
) -> Workload:
    """The three lengths are means. Those not given follow from the config's caps."""
    rollout, max_turns = config.rollout, config.env.max_turns
    mean_prompt = prompt_tokens or PROMPT_SHARE * rollout.max_prompt_tokens
    mean_response = response_tokens or min(RESPONSE_TOKENS, rollout.max_response_tokens / 2)
    random = np.random.default_rng(0)

    def tokens(count: int) -> np.ndarray:
        return random.integers(vocab, size=count, dtype=np.int32)

    def around(mean: float, spread: float) -> float:
        return mean * random.lognormal(-(spread**2) / 2, spread)

    def text(beginning: np.ndarray, mean: float, spread: float, cap: int) -> np.ndarray:
        length = int(np.clip(round(around(mean, spread)), 1, cap))
        beginning = beginning[: length // 2]  # Short prompts must not be mostly shared.
        return np.concatenate([beginning, tokens(length - len(beginning))])

    header, library = tokens(SHARED_BY_ALL), [tokens(skills_tokens or SKILLS_TOKENS) for _ in range(SKILL_TEXTS)]
    task_scales = np.array([around(1, TASK_SPREAD) for _ in range(rollout.tasks)])
    episodes, skills = [], []
    for group, mean in enumerate(mean_prompt * task_scales / task_scales.mean()):
        task = np.concatenate([header, tokens(SHARED_BY_GROUP - SHARED_BY_ALL)])
        shared = [SHARED_EARLY if turn in (1, 2) else SHARED_BY_TURN for turn in range(max_turns)]
        beginnings = [np.concatenate([task, tokens(length - SHARED_BY_GROUP)]) for length in shared]
        first_prompt = text(task, mean, PROMPT_SPREAD, rollout.max_prompt_tokens)
        for _ in range(rollout.group_size):
            wins = random.random() < WIN_RATE
            turns = max(1, round(max_turns * random.uniform(0.2, 0.9))) if wins else max_turns
            prompts = [text(x, mean, PROMPT_SPREAD, rollout.max_prompt_tokens) for x in beginnings[1:turns]]
            episodes.append(
                [
                    Row(prompt, text(tokens(0), mean_response, RESPONSE_SPREAD, rollout.max_response_tokens))
                    for prompt in (first_prompt, *prompts)
                ]
            )
            skills.append(library[group % SKILL_TEXTS])
    return Workload(episodes, skills)


def play(stream: Stream | DryStream, episodes: Sequence[list[Row]], slots: int) -> Iterator[None]:
    """Asks for the episodes' responses as the `Player` would, and yields after each launch.

    An episode's next request comes one visit to the host after its response, which is the time that its actor has.
    """
    unstarted = collections.deque(enumerate(episodes))
    live: dict[int, collections.deque[Row]] = {}
    stepping: list[int] = []
    while unstarted or live:
        while unstarted and len(live) < 2 * slots:
            index, episode = unstarted.popleft()
            live[index] = collections.deque(episode)
            stepping.append(index)
        stream.launch()
        yield
        for index in stepping:
            if live[index]:
                row = live[index].popleft()
                stream.submit(Request(index, row.prompt_ids, (index, len(live[index])), len(row.response_ids)))
            else:
                del live[index]
        stepping = [response.tag for response in stream.collect()]
