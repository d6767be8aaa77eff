"""Qwen3.5 on this CPU: a training step and sampling against transformers, and the sampler's log-probs in bfloat16.

    python benchmarks/qwen35.py [--mismatch] [--layers=4] [--rows=8] [--prompt_tokens=440] [--response_tokens=146]

The weights are random, with the 0.8B model's widths. The vocabulary shrinks with the layers, so that the head keeps
its share of the work. All rows have one length and share nothing, so packing and continuous batching gain nothing.
Compiling is left out. On a CPU, transformers computes the delta rule in plain PyTorch; on a GPU it can use kernels.
"""

import argparse
import dataclasses
import functools
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from measuring import in_new_process, jax_clock, warm_heap

from pcsd_jax.model.spec import ATTENTION, STANDARD_SPECS, ModelSpec

MICRO_ROWS = 4  # in a micro-batch, on both sides
LEARNING_RATE = 1e-6
STEPS = ("first_step", "step")  # The first also waits for fresh memory, which can take as long as computing.


def random_model(spec: ModelSpec, dtype: str) -> tuple[Any, dict]:
    import jax

    from pcsd_jax.hardware.devices import start_jax
    from pcsd_jax.model.layers import Compute
    from pcsd_jax.model.logprobs import LanguageModel
    from pcsd_jax.model.weights import random_params

    start_jax()
    params = jax.jit(random_params, static_argnums=0)(spec, jax.random.key(0, impl="rbg"))
    compute = Compute(dtype=jax.numpy.dtype(dtype), remat="light", logit_chunk=256)
    return LanguageModel(spec, compute, spec.vocab), {"params": params}


def sample(model: Any, variables: dict, prompts: np.ndarray, tokens: int) -> list:
    import jax

    from pcsd_jax.hardware.layout import Layout
    from pcsd_jax.sampling.sampler import Request, Sampler, SamplerShape

    layout, responses = Layout(jax.devices()[:1]), []
    with Sampler(model, (), SamplerShape(*prompts.shape, tokens), layout, layout).open(variables, 1.0) as stream:
        for tag, prompt in enumerate(prompts):
            stream.submit(Request(tag, prompt, (tag,), tokens))
        while len(responses) < len(prompts):
            stream.launch()
            responses += stream.collect()
    return sorted(responses, key=lambda response: response.tag)


def micro_batches(prompts: np.ndarray, responses: np.ndarray) -> list[tuple]:
    from pcsd_jax.learning.packing import Packer, Row, Shape, lay_out

    rows, length = list(map(Row, prompts, responses)), prompts.shape[1] + responses.shape[1]
    length += -length % 16
    shape = Shape(MICRO_ROWS * length + -MICRO_ROWS * length % 128, MICRO_ROWS, length)
    parts = [rows[start : start + MICRO_ROWS] for start in range(0, len(rows), MICRO_ROWS)]
    return [lay_out(x.bins[0], shape, responses.shape[1]) for part in parts for x in Packer(1, (shape,)).split(part)]


def response_logp(model: Any, variables: dict, batch: tuple) -> Any:
    pages, responses = batch
    return model.score(model.forward(variables, pages), pages, responses)[0]


def run_ours(spec: ModelSpec, folder: Path, prompts: np.ndarray, tokens: int) -> tuple[dict[str, float], np.ndarray]:
    """Also writes the model into `folder`, and returns the responses, for transformers to learn from."""
    import jax
    import optax

    from pcsd_jax.hardware.devices import compiler_options
    from pcsd_jax.model.weights import hf_config, save_model

    (model, variables), optimizer = random_model(spec, "float32"), optax.adamw(LEARNING_RATE)
    save_model(folder, hf_config(spec), variables["params"])

    def accumulate(sums: Any, variables: dict, batch: tuple) -> Any:
        def loss(variables: dict) -> Any:
            return -response_logp(model, variables, batch).sum() / (len(prompts) * tokens)

        return optax.tree.add(sums, jax.value_and_grad(loss)(variables))

    def apply(variables: dict, state: Any, grads: dict) -> tuple:
        changes, state = optimizer.update(grads, state, variables)
        return optax.apply_updates(variables, changes), state, optax.tree.norm(grads)

    add = jax.jit(accumulate, donate_argnums=0, compiler_options=compiler_options("cpu"))
    clear = jax.jit(optax.tree.zeros_like, donate_argnums=0, keep_unused=True)
    finish, state, clock = jax.jit(apply, donate_argnums=(0, 1)), optimizer.init(variables), jax_clock()
    sums = optax.tree.zeros_like((np.float32(0), variables))
    warm_heap()
    with clock.phase("sampling"):
        responses = np.stack([response.ids for response in sample(model, variables, prompts, tokens)])
    for phase in STEPS:
        with clock.phase(phase):
            sums = clear(sums)
            for batch in micro_batches(prompts, responses):
                sums = add(sums, variables, batch)
            variables, state, norm = finish(variables, state, sums[1])
    return dict(clock.seconds, loss=float(sums[0]), grad_norm=float(norm)), responses


def run_transformers(folder: Path, prompts: np.ndarray, responses: np.ndarray) -> dict[str, float]:
    import torch
    from torch_model import generate, load, start_torch

    (device, clock), tokens = start_torch("cpu"), responses.shape[1]
    model, rows = load(folder, torch.float32, device), torch.tensor(np.c_[prompts, responses]).long()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def backward(ids: torch.Tensor) -> float:
        logits = model(ids[:, :-1], logits_to_keep=tokens, use_cache=False).logits
        summed = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, -tokens:].flatten(), reduction="sum")
        (summed / responses.size).backward()
        return summed.item() / responses.size

    generate(model, prompts[:, :16], 3)  # a warm-up
    warm_heap()
    with clock.phase("sampling"):
        generate(model, prompts, tokens)
    for phase in STEPS:
        with clock.phase(phase):
            optimizer.zero_grad()
            loss = sum(map(backward, rows.split(MICRO_ROWS)))
            norm = torch.nn.utils.get_total_norm([x.grad for x in model.parameters()])
            optimizer.step()
    return dict(clock.seconds, loss=loss, grad_norm=float(norm))


def mismatch(spec: ModelSpec, prompts: np.ndarray, tokens: int) -> dict[str, Any]:
    """How far the sampler's log-probs are from the trainer's, both in bfloat16."""
    import jax

    (model, variables), differences = random_model(spec, "bfloat16"), []
    score = jax.jit(functools.partial(response_logp, model))
    for prompt, response in zip(prompts, sample(model, variables, prompts, tokens), strict=True):
        (batch,) = micro_batches(prompt[None], response.ids[None])
        differences.append(np.abs(score(variables, batch)[0] - response.logp))
    by_quarter = [float(x.mean()) for x in np.array_split(np.stack(differences), 4, axis=1)]
    return {"mean": float(np.mean(differences)), "largest": float(np.max(differences)), "by_quarter": by_quarter}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mismatch", action="store_true", help="in place of the timings")
    parser.add_argument("--layers", type=int, default=4, choices=range(4, 25, 4))
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--prompt_tokens", type=int, default=440)
    parser.add_argument("--response_tokens", type=int, default=146)
    flags, whole = parser.parse_args(), STANDARD_SPECS["Qwen/Qwen3.5-0.8B"]
    spec = dataclasses.replace(whole, layers=flags.layers, vocab=whole.vocab * flags.layers // whole.layers)
    prompts = np.random.RandomState(0).randint(1, spec.vocab, (flags.rows, flags.prompt_tokens), np.int32)
    if flags.mismatch:
        specs = {"qwen3_5": spec, "attention_only": dataclasses.replace(spec, period=(ATTENTION,))}
        print(json.dumps({name: mismatch(x, prompts, flags.response_tokens) for name, x in specs.items()}))
        return
    with tempfile.TemporaryDirectory() as folder:
        ours, responses = in_new_process(run_ours, spec, Path(folder), prompts, flags.response_tokens)
        theirs = in_new_process(run_transformers, Path(folder), prompts, responses)
    if not all(math.isclose(ours[name], theirs[name], rel_tol=1e-3) for name in ("loss", "grad_norm")):
        raise RuntimeError(f"The two sides did not compute the same step: {ours} against {theirs}")
    speedups = {f"{phase}_speedup": theirs[phase] / ours[phase] for phase in ("sampling", *STEPS)}
    print(json.dumps({"ours": ours, "transformers": theirs} | speedups))


if __name__ == "__main__":
    main()
