"""An exported checkpoint gives our logits in transformers."""

import jax
import numpy as np
import pytest
from tiny import plain_forward, tiny_config, tiny_spec, write_model

from pcsd_jax.runs import identity
from pcsd_jax.runs.checkpoints import Checkpoints
from pcsd_jax.runs.export import export
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.training.experiment import set_up
from pcsd_jax.training.state import initial_snapshot, load_frozen

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize(("family", "tied"), [("qwen3", True), ("qwen2", False)])
def test_same_logits(tmp_path, family, tied, lora_rank):
    import torch
    import transformers

    config = tiny_config(write_model(tmp_path / "base", tiny_spec(family, tied)), model__lora_rank=lora_rank)
    experiment, workdir, rng = set_up(config, jax.devices()[:1]), Workdir(tmp_path / "run"), np.random.default_rng(0)
    state = initial_snapshot(experiment.plan, experiment.method, experiment.tensors).state
    moved = jax.tree.map(lambda x: x + 0.03 * rng.standard_normal(x.shape, np.float32), state.trained)
    identity.record(workdir, config, experiment.fingerprints(), "")
    checkpoints = Checkpoints(workdir)
    checkpoints.save(1, {"weights": moved}, {})
    checkpoints.wait()
    export(workdir.path, str(tmp_path / "out"))

    ids = rng.integers(14, size=(2, 12))
    model = experiment.plan.model(experiment.environments.chat.size)
    hidden, head, _ = plain_forward(model, load_frozen(experiment.plan, experiment.tensors) | moved, ids)

    def theirs(folder):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        return model(torch.tensor(ids)).logits.detach().numpy()

    np.testing.assert_allclose(theirs(tmp_path / "out"), hidden @ head.T, atol=1e-4)
    assert np.abs(theirs(tmp_path / "base") - hidden @ head.T).max() > 0.05
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    text = tokenizer.apply_chat_template([{"role": "user", "content": "left"}], tokenize=False)
    assert text == "<|user|>left<|end|>"
