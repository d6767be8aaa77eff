"""The work that both sides of update.py do, and what each reports."""

import dataclasses
from pathlib import Path

import numpy as np

from pcsd_jax.episodes import Episode, Turn
from pcsd_jax.model.spec import ModelSpec

PHASES = ("generation", "old log-probs", "reference", "skills", "teacher", "training")


@dataclasses.dataclass
class Work:
    config: dict
    folder: Path
    spec: ModelSpec
    known_ids: int
    episodes: list[Episode]
    skills: list[np.ndarray]  # what the teacher reads before each turn
    minibatches: list[np.ndarray]
    platform: str
    hardware: str
    dtype: str
    micro_tokens: int  # for the baseline
    recomputes_layers: bool  # in the backward pass, for want of memory

    @property
    def turns(self) -> list[Turn]:
        return [turn for episode in self.episodes for turn in episode.turns]

    @property
    def prompts(self) -> set[tuple[int, ...]]:
        return {tuple(turn.prompt_ids) for turn in self.turns}


@dataclasses.dataclass
class Side:
    seconds: dict[str, float]
    loss: float  # the mean over tokens
    grad_norm: float  # the mean over steps
    computed_per_token: float  # in the step
    matmul_rate: float


def useful_flops(work: Work) -> dict[str, float]:
    """They count a forward pass as the trainer's metrics do, with attention, and three of those for training.
    Identical prompts are prefilled once and skills read once. Padding and recomputation count for nothing.
    """
    from pcsd_jax.training.speed import forward_flops

    def read(tokens: int, before: int = 0) -> float:
        return forward_flops(work.spec, tokens, 0, tokens * (before + (tokens + 1) / 2))

    logits = forward_flops(work.spec, 0, sum(len(turn.response_ids) for turn in work.turns))
    one_pass = logits + sum(read(turn.length) for turn in work.turns)
    decoding = logits + sum(read(len(turn.response_ids), len(turn.prompt_ids)) for turn in work.turns)
    return {
        "generation": decoding + sum(read(len(prompt)) for prompt in work.prompts),
        "old log-probs": 0,
        "reference": one_pass,
        "skills": sum(read(len(ids)) for ids in set(map(tuple, work.skills))),
        "teacher": logits + sum(read(turn.length, len(ids)) for turn, ids in zip(work.turns, work.skills, strict=True)),
        "training": 3 * one_pass,
    }
