import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import noisy_params, plain_forward, sample, tiny_spec

from pcsd_jax.hardware.layout import Layout
from pcsd_jax.model.chat import Chat
from pcsd_jax.model.folder import read_spec
from pcsd_jax.model.layers import Compute
from pcsd_jax.model.logprobs import LanguageModel
from pcsd_jax.model.pages import single_row
from pcsd_jax.model.spec import ModelSpec
from pcsd_jax.model.weights import TensorFiles, hf_config, param_shapes, save_model
from pcsd_jax.sampling.sampler import Request, Sampler, SamplerShape

pytestmark = pytest.mark.slow


def compare(folder, prompts, tolerance):
    import torch
    import transformers

    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    spec, layout = read_spec(str(folder)), Layout(jax.devices()[:1], "pmap")
    model = LanguageModel(spec, Compute(), spec.vocab)
    variables = {"params": TensorFiles(folder, spec).load(layout.sharded_shapes(param_shapes(spec)))}

    @jax.jit
    def logits(variables, ids):
        hidden, head, _ = model.forward(variables, single_row(jnp.pad(ids[0], (0, -ids.size % 128))))
        return model.logits(hidden[: ids.size], head, 1.0)

    with torch.no_grad():
        error = np.abs(logits(variables, prompts[0][None]) - theirs(torch.tensor(prompts[0][None])).logits.numpy())
    print(f"largest logit error: {error.max():.1e}")
    assert error.max() < tolerance

    sampler = Sampler(model, (), SamplerShape(2, 320, 20), layout, layout)
    requests = [Request(tag, prompt, (0,), 20) for tag, prompt in enumerate(prompts)]
    theirs.generation_config = transformers.GenerationConfig(do_sample=False, max_new_tokens=20, min_new_tokens=0)
    for prompt, response in zip(prompts, sample(sampler, variables, requests, 0.0)[0], strict=True):
        generated = theirs.generate(torch.tensor(prompt[None]).long())[0, len(prompt) :].tolist()
        assert len(generated) > 5 and response.ids.tolist()[: len(generated)] == generated


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", ["Qwen2", "Qwen3"])
def test_random_qwen(tmp_path, family, tied):
    import torch
    import transformers

    config = getattr(transformers, f"{family}Config")(
        vocab_size=300,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=tied,
        rope_theta=1e6,
        **({"head_dim": 32} if family == "Qwen3" else {}),
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.15)
    model.save_pretrained(tmp_path, max_shard_size="1GB" if tied else "100kB")
    rng = np.random.default_rng(0)
    compare(tmp_path, [rng.integers(300, size=length, dtype=np.int32) for length in (300, 9, 120)], 1e-4)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"type": "yarn", "factor": 4.0},
        {"rope_type": "yarn", "factor": 8.0, "beta_fast": 8, "beta_slow": 2, "attention_factor": 1.5},
        {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False},
    ],
)
def test_scaled_rope(tmp_path, scaling):
    import torch
    import transformers

    spec = dataclasses.replace(tiny_spec("llama"), layers=1, head_size=64)
    config = hf_config(spec) | {"rope_scaling": scaling | {"original_max_position_embeddings": 128}}
    save_model(tmp_path, config, params := noisy_params(spec))
    spec, ids = read_spec(str(tmp_path)), np.random.default_rng(0).integers(20, size=(1, 300))
    assert ModelSpec.from_hf(hf_config(spec)) == spec
    hidden, head, _ = jax.jit(plain_forward, static_argnums=0)(
        LanguageModel(spec, Compute(), 20), {"params": params}, ids
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor(ids)).logits.detach()
    np.testing.assert_allclose(hidden @ head.T, theirs, atol=1e-4)


def test_real_smollm2(smollm2):
    import transformers

    chat, tokenizer = Chat(smollm2), transformers.AutoTokenizer.from_pretrained(smollm2)
    messages = ["You see a café, 2 mugs and a sink.\n" * 18 + "How would you clean a mug?", "Describe a fridge."]
    for message in messages:
        expected = tokenizer.apply_chat_template([{"role": "user", "content": message}], add_generation_prompt=True)
        assert chat.prompt(message).tolist() == expected["input_ids"]
    assert "".join(chat.pieces(chat.prefix("a 猫 🙂"))) == "a 猫 🙂\n\n"
    compare(smollm2, [chat.prompt(message) for message in messages], 1e-3)
