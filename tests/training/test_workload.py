import numpy as np
import pytest

from pcsd_jax.analysis.forecast import synthetic_workload
from pcsd_jax.settings import load_config


def test_the_papers_workload_has_the_published_lengths_and_shares_no_more_than_real_games():
    episodes = synthetic_workload(load_config("alfworld", {}), 50_000).episodes
    prompts, responses = zip(*((x.prompt_ids, x.response_ids) for episode in episodes for x in episode), strict=True)
    assert len(episodes) == 128
    means = len(prompts) / 128, np.mean([len(x) for x in prompts]), np.mean([len(x) for x in responses])
    assert means == pytest.approx((45, 500, 130), rel=0.02)
    # On real games with random actions, 97.6% of the prompts and 79% of their pages of 16 tokens are distinct.
    assert 0.976 < len({prompt.tobytes() for prompt in prompts}) / len(prompts) < 1
    pages = [hash(prompt[:end].tobytes()) for prompt in prompts for end in range(16, len(prompt) + 1, 16)]
    assert 0.79 < len(set(pages)) / len(pages) < 0.9


def test_the_workload_keeps_within_the_configs_caps():
    settings = {"rollout.tasks": 2, "env.max_turns": 3, "rollout.max_prompt_tokens": 40}
    config = load_config("alfworld", settings | {"rollout.max_response_tokens": 8})
    for episode in synthetic_workload(config, 100, prompt_tokens=40, response_tokens=8).episodes:
        assert 1 <= len(episode) <= 3
        assert all(0 < len(turn.prompt_ids) <= 40 and 0 < len(turn.response_ids) <= 8 for turn in episode)
