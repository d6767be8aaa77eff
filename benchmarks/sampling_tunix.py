"""Tunix's side of sampling.py, run by Tunix's own Python. Reads a job as JSON, and prints seconds as JSON."""

import importlib.metadata
import json
import sys

import jax
import jax.numpy as jnp
from measuring import jax_clock, warm_heap
from transformers import AutoTokenizer
from tunix.generate.sampler import CacheConfig, Sampler
from tunix.models.llama3.model import ModelConfig
from tunix.models.llama3.params import create_model_from_safe_tensors

from pcsd_jax.hardware.cpu import keep_freed_memory


def main() -> None:
    job = json.load(sys.stdin)
    spec = job["spec"]
    if spec["family"] != "llama" or jax.default_backend() != job["platform"]:
        sys.exit(f"This needs a Llama model, and a JAX that runs on the {job['platform']} as ours did.")
    if job["platform"] == "cpu":
        keep_freed_memory()
    config = ModelConfig(
        num_layers=spec["layers"],
        vocab_size=spec["vocab"],
        embed_dim=spec["width"],
        hidden_dim=spec["mlp_width"],
        num_heads=spec["heads"],
        head_dim=spec["head_size"],
        num_kv_heads=spec["kv_heads"],
        rope_theta=spec["rope_base"],
        norm_eps=spec["norm_eps"],
        weight_tying=spec["tied"],
    )
    model = create_model_from_safe_tensors(job["folder"], config, dtype=jnp.float32)
    tokenizer, clock = AutoTokenizer.from_pretrained(job["folder"]), jax_clock()
    warm_heap()
    for prompts, tokens in job["batches"]:
        # It reads its whole cache for every token, so each batch gets the smallest that will do.
        cache = CacheConfig(len(prompts[0]) + tokens, spec["layers"], spec["kv_heads"], spec["head_size"])
        sampler = Sampler(model, tokenizer, cache)
        with clock.phase("sampling"):
            output = sampler(
                prompt_token_ids=prompts,
                max_generation_steps=tokens,
                max_prompt_length=len(prompts[0]),
                eos_tokens=[-1],
                temperature=1.0,
                top_p=1.0,
            )
        if {len(ids) for ids in output.tokens} != {tokens} or sampler.dtype != jnp.float32:
            raise RuntimeError(f"Tunix did not write {tokens} tokens a row in float32")
    print(f"Tunix {importlib.metadata.version('google-tunix')} ran on JAX {jax.__version__}.")
    print(json.dumps(clock.seconds))


if __name__ == "__main__":
    main()
