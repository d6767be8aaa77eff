"""Folders that PEFT and transformers wrote give the logits that those libraries compute from them."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny import tiny_spec, write_model

from pcsd_jax.hardware.layout import Layout
from pcsd_jax.model.folder import read_config, read_spec
from pcsd_jax.model.weights import TensorFiles, param_shapes, save_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

IDS = np.random.default_rng(0).integers(20, size=(2, 12))


def logits(model):
    import torch

    return model.eval()(torch.tensor(IDS)).logits.detach().numpy()


def from_folder(folder):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def as_we_load_it(folder, out):
    """Our weights, written back as a plain model. test_transformers_parity.py checks our own forward pass."""
    spec = read_spec(str(folder))
    params = TensorFiles(folder, spec).load(Layout(jax.devices(), "fsdp").sharded_shapes(param_shapes(spec)))
    save_model(out, read_config(folder), params)
    return from_folder(out)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.self_attn.v_proj": 3}},
        {"modules_to_save": ["lm_head", "norm"], "bias": "all"},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head", "q_proj"], "bias": "lora_only"},
        {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_adapters(tmp_path, settings, tied):
    import peft
    import torch

    base = write_model(tmp_path / "base", tiny_spec("qwen2", tied))
    torch.manual_seed(0)
    model = peft.get_peft_model(from_folder(base), peft.LoraConfig(r=4, lora_alpha=6, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "adapter")
    expected = logits(model)
    assert np.abs(expected - logits(from_folder(base))).max() > 0.05
    np.testing.assert_allclose(logits(as_we_load_it(tmp_path / "adapter", tmp_path / "out")), expected, atol=1e-4)


def test_a_head_of_its_own_under_a_tied_config(tmp_path):
    folder = write_model(tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    head = tensors["model.embed_tokens.weight"][::-1].copy()
    save_file(tensors | {"lm_head.weight": head}, folder / "model.safetensors", {"format": "pt"})
    expected = logits(from_folder(folder))
    np.testing.assert_allclose(logits(as_we_load_it(folder, tmp_path / "out")), expected, atol=1e-5)
