"""AgentOPSD (arXiv 2608.05987): a turn gets more credit the more it moves the teacher's belief in success.

The teacher reads the skills, as PCSD's does. The constants are the paper's, which its released code does not all share.
"""

import numpy as np

from pcsd_jax.episodes import Episode, Group
from pcsd_jax.objective.methods import Factors, Update, scaled_advantages

DISCOUNT = 0.95  # γ, of the earlier turns' evidence
SHARE = 0.5  # λ, the part of the advantage that is scaled
BAND = 0.2  # b, the most by which that part is scaled up or down


def beliefs(episode: Episode, prior: float) -> np.ndarray:
    """V [turns + 1]. V_0 is the prior, and V_k = σ(logit V_0 + c_k) with c_k = γ c_(k−1) + Σ_t (ℓ_T − ℓ_old)."""
    prior = np.clip(prior, 1e-4, 1 - 1e-4)
    evidence, values = 0.0, [prior]
    for turn in episode.turns:
        evidence = DISCOUNT * evidence + np.sum(turn.teacher_logp - turn.old_logp, dtype=float)
        log_odds = np.log(prior / (1 - prior)) + evidence
        belief = (1 + np.tanh(log_odds / 2)) / 2  # This form of the sigmoid cannot overflow.
        values.append(np.clip(belief, 1e-6, 1 - 1e-6))
    return np.array(values)


def factors(group: Group, update: Update) -> Factors:
    """1 − λ + λ clip(1 + b sign(A) z, 1 − b, 1 + b), where z is V_k − V_(k−1), standardised within the episode."""
    success_rate = float(np.mean([episode.won for episode in group]))
    by_turn = {}
    for episode in group:
        changes = np.diff(beliefs(episode, success_rate))
        standardised = (changes - changes.mean()) / (changes.std() + 1e-6)
        for turn, z in zip(episode.turns, standardised, strict=True):
            by_turn[turn] = 1 - SHARE + SHARE * np.clip(1 + BAND * np.sign(turn.advantage) * z, 1 - BAND, 1 + BAND)
    return by_turn


method = scaled_advantages(factors)
