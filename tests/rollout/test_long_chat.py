"""A chat's history is computed once, in sampling and in scoring, and that changes no log-prob."""

import jax
import numpy as np
import pytest
from tiny import plain_scores, tiny_config

from pcsd_jax.envs.protocol import Observation
from pcsd_jax.episodes import turns_of
from pcsd_jax.learning.packing import Row
from pcsd_jax.rollout.player import Player
from pcsd_jax.rollout.task_source import training_jobs
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.programs import build_programs_for
from pcsd_jax.training.state import load_frozen

EPISODES = 6  # More than the sampler has slots.


class EndlessGames:
    """Stands in for the actors. No two observations are alike, so only an episode's own history can be shared."""

    threads = 1

    def __init__(self):
        self.dice = np.random.default_rng(0)

    def result(self, key, stop_signal):
        return Observation("task", " ".join(self.dice.choice(["left", "right", "wait"], 60)), ())

    def start(self, key, task):
        pass

    act = start

    def finish(self, key):
        pass

    def scores_groups(self, task):
        return False


@pytest.mark.slow
def test_the_tokens_computed_grow_linearly_with_the_turns(tiny_model):
    fields = {"rollout__max_prompt_tokens": 1000, "rollout__max_response_tokens": 8, "train__micro_tokens": 2048}
    config = tiny_config(tiny_model, env__dialogue="chat", **fields)
    experiment = set_up(config, jax.devices()[:1])
    environments, weights = experiment.environments, load_frozen(experiment.plan, experiment.tensors)
    programs = build_programs_for(experiment, weights)
    scorer, jobs = programs.reference, training_jobs(environments.tasks("train"), 0, 1, EPISODES, 1)
    player = Player(config, {"": environments.parts[""].dialogue}, programs.sampler, EndlessGames())

    for length in (5, 10):
        config.env.max_turns = length
        episodes, statistics = player.play(weights, jobs, 1.0)
        turns = turns_of(episodes)
        assert len(turns) == EPISODES * length and not any(turn.prompt_cut for turn in turns)
        rows = [Row(turn.prompt_ids, turn.response_ids) for turn in turns]
        scorer.collator.tokens.clear()
        together = scorer.score(weights, rows)

        # Each token of a chat is computed once. In scoring, a chat that is split between
        # two micro-batches has its beginning in both.
        once = sum(episode.turns[-1].length for episode in episodes)
        assert sum(turn.length for turn in turns) > 0.5 * length * once
        assert statistics["prefill_tokens"] <= once
        assert scorer.collator.tokens["computed"] - scorer.collator.tokens["unused"] <= 1.3 * once

    pairs = [(row.prompt_ids, row.response_ids) for row in rows[:20]]
    separate, _ = plain_scores(scorer.model, weights, pairs, width=8)
    for turn, row, expected in zip(turns, rows, np.asarray(separate), strict=False):
        expected = expected[: len(row.response_ids)]
        np.testing.assert_allclose(together[row].logp, expected, atol=1e-4)
        np.testing.assert_allclose(turn.sampler_logp, expected, atol=1e-4)
