"""A tiny random model and a tiny environment, for tests of the machinery."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers

from pcsd_jax.model.decoder import Decoder
from pcsd_jax.model.delta_net import convolve
from pcsd_jax.model.spec import ATTENTION, DELTA_NET, DeltaNetSpec, ModelSpec, delta_net_memory
from pcsd_jax.model.weights import hf_config, param_shapes, save_model
from pcsd_jax.settings import load_config

ROOT = Path(__file__).resolve().parents[1]
CONTROLS = ["<|end|>", "<|user|>", "<|assistant|>"]
WORDS = ["<unk>", "<think>", "</think>", "<action>", "</action>", "left", "right", "wait", "secret", "hint", "task"]


def tiny_spec(family="qwen3", tied=True):
    if family == "qwen3_5":  # No two of its sizes are equal, so that mixing them up shows.
        period, sizes = (DELTA_NET, ATTENTION), DeltaNetSpec(2, 4, 8, 12)
        return dataclasses.replace(
            tiny_spec("qwen3", tied), family=family, layers=4, rope_share=0.25, period=period, delta_net=sizes
        )
    return ModelSpec(family, 2, 32, 48, 4, 2, 8 if family != "qwen3" else 16, vocab=20, tied=tied, rope_base=1e4)


def noisy_params(spec, seed=0):
    """Biases and norms are random too, so that leaving one out shows. Recurrent states fade slowly, so leaks show."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        name = jax.tree_util.keystr(path)
        centre = "norm" in name and ("linear_attn" in name or not spec.zero_centred_norms)
        return (-3 if "A_log" in name else centre) + 0.15 * rng.standard_normal(leaf.shape, np.float32)

    return jax.tree.map_with_path(draw, param_shapes(spec))


def write_model(folder, spec=None, seed=0):
    """A Hugging Face folder with a word-level tokenizer, which is smaller than the embedding."""
    spec = spec or tiny_spec()
    save_model(folder, hf_config(spec) | {"eos_token_id": 0}, noisy_params(spec, seed))
    vocabulary = {word: index for index, word in enumerate(CONTROLS + WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "<|user|>{{ messages[0].content }}<|end|>{% if add_generation_prompt %}<|assistant|>{% endif %}"
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|end|>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def tiny_config(model_folder, **overrides):
    """tests/corridor's config. In `overrides`, two underscores stand for a dot."""
    fields = {name.replace("__", "."): value for name, value in overrides.items()}
    return load_config(str(ROOT / "tests/corridor/config.py"), {"model.path": str(model_folder)} | fields)


def plain_forward(model, variables, ids):
    """The decoder on whole weights and plain rows, `ids` [rows, length], with JAX's attention and no chunks."""

    def attend(q, k, v, memory):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True), None

    def recur(tokens, filters, memory):
        def one_token(state, token):
            q, k, v, log_decay, rate = token
            state *= jnp.exp(log_decay)[..., None, None]
            error = v - jnp.einsum("rhk,rhkv->rhv", k, state)
            state += jnp.einsum("rhk,rh,rhv->rhkv", k, rate, error)
            return state, jnp.einsum("rhk,rhkv->rhv", q, state)

        empty = [jnp.zeros((len(ids), *x.shape)) for x in delta_net_memory(model.spec.delta_net, jnp.float32)]
        by_token = [jnp.moveaxis(x, 2, 0) for x in convolve(model.spec.delta_net, empty[1], tokens, filters)]
        return jax.lax.scan(one_token, empty[0], by_token)[1].swapaxes(0, 1), None

    decoder = Decoder(model.spec, dataclasses.replace(model.compute, sharded=False), attend, recur)
    return decoder.apply(variables, ids, jnp.arange(ids.shape[1]))


def plain_scores(model, variables, rows, width=16):
    """Log-probs and entropies [rows, width] of (prompt, response) pairs: each row by itself, with all its logits."""
    longest = max(len(prompt) for prompt, _ in rows) + width
    ids = np.array([np.pad(np.concatenate(row), (0, longest - len(row[0]) - len(row[1]))) for row in rows])
    positions = np.array([len(prompt) + np.arange(width) for prompt, _ in rows])
    mask, index = np.arange(width) < np.array([[len(x)] for _, x in rows]), np.arange(len(rows))[:, None]

    @jax.jit
    def scores(variables):
        hidden, head, _ = plain_forward(model, variables, ids)
        logp = jax.nn.log_softmax(hidden @ head[: model.known_ids].T / model.temperature)
        entropy = -(jnp.exp(logp) * logp).sum(-1)
        return logp[index, positions - 1, ids[index, positions]] * mask, entropy[index, positions - 1] * mask

    return scores(variables)


def reproducible(row):
    """A row of metrics without those that measure time or memory."""
    return {name: value for name, value in row.items() if not name.startswith(("time/", "speed/"))}


def launch(command, *flags, **options):
    """Runs a launch script as a user would, on one device."""
    arguments = [sys.executable, ROOT / "launch" / f"{command}.py", *map(str, flags)]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    return subprocess.run(arguments, **{"capture_output": True, "text": True, "env": env, "timeout": 300} | options)


def sample(sampler, variables, requests, temperature):
    """The responses by tag, and the stream's statistics."""
    responses = []
    with sampler.open(variables, temperature) as stream:
        for request in requests:
            stream.submit(request)
        while len(responses) < len(requests):
            stream.launch()
            responses += stream.collect()
    return sorted(responses, key=lambda response: response.tag), stream.statistics
