"""The built-in divergences and their gradients against TRL's functions, on a vocabulary that exceeds SDPO's top 100."""

import jax
import numpy as np
import pytest

from pcsd_jax.configs.base import get_config
from pcsd_jax.objective.builtin import METHODS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["gkd", "opsd_full", "sdpo", "sdft", "pcsd_full"])
def test_the_divergence_is_trls(name):
    import torch
    from trl.experimental.gkd import GKDTrainer
    from trl.experimental.sdpo import loss_utils

    student, teacher = 2 * np.random.default_rng(0).standard_normal((2, 9, 500), np.float32)
    s, t = torch.tensor(student[None], dtype=torch.float64, requires_grad=True), torch.tensor(teacher[None]).double()
    if name == "gkd":
        expected = GKDTrainer.generalized_jsd_loss(s, t, beta=0.5, reduction="none").sum(-1)
    elif name == "opsd_full":
        expected = GKDTrainer.generalized_jsd_loss(s, t, beta=0, reduction="none").clamp(max=0.05).sum(-1)
    elif name == "sdpo":
        options = {"distillation_topk": 100, "distillation_alpha": 0.5, "distillation_add_tail": True}
        expected = loss_utils.compute_topk_self_distillation_loss(s, t, **options)
    else:
        expected = loss_utils.compute_divergence(s.log_softmax(-1), t.log_softmax(-1), float(name == "pcsd_full"))
    expected.sum().backward()

    def ours(logits):
        return METHODS[name].divergence(jax.nn.log_softmax(logits), jax.nn.log_softmax(teacher), get_config())

    np.testing.assert_allclose(ours(student), expected.detach()[0], rtol=1e-4)
    np.testing.assert_allclose(jax.grad(lambda x: ours(x).sum())(student), s.grad[0], atol=1e-6)
