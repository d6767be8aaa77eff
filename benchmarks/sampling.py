"""How fast are responses of uneven lengths sampled, by ours and by transformers' `generate`?

    python benchmarks/sampling.py [--requests=16] [--config.a.b=VALUE ...]

Both run SmolLM2-135M in float32, with 8 rows in flight and distinct prompts of one length. `generate` takes the
requests in order, 8 at a time, and each batch ends with its longest response. Prefill counts; compiling does not.
"""

import importlib.util
import json
from pathlib import Path

import numpy as np
from measuring import SMALL_MODEL, flag_parser, in_new_process, jax_clock, response_lengths, run_script, warm_heap

from pcsd_jax.errors import UserError
from pcsd_jax.model.folder import find_folder, read_spec
from pcsd_jax.settings import load_config, parse_overrides, restore_config

Batches = list[tuple[list[list[int]], int]]  # each batch's prompts, and its longest response


def run_ours(fields: dict, prompts: np.ndarray, lengths: np.ndarray) -> tuple[dict[str, float], str]:
    """Seconds by phase, and the platform. Making the sampler's copy of the weights counts as sampling."""
    import jax

    from pcsd_jax.hardware.devices import start_jax
    from pcsd_jax.model.weights import TensorFiles
    from pcsd_jax.sampling.sampler import Request
    from pcsd_jax.training.plan import make_plan
    from pcsd_jax.training.state import load_frozen

    start_jax()
    config = restore_config(fields)
    plan = make_plan(config, jax.devices()[:1], trains=False)
    sampler = plan.sampler(plan.model(plan.spec.vocab), (), prompts.shape[1], config.rollout.max_response_tokens)
    variables = load_frozen(plan, TensorFiles(find_folder(config.model.path), plan.spec))
    clock, written = jax_clock(), {}
    warm_heap()
    with clock.phase("sampling"), sampler.open(variables, temperature=1.0) as stream:
        for tag, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
            stream.submit(Request(tag, prompt, (tag,), int(length)))
        while len(written) < len(prompts):
            stream.launch()
            written |= {response.tag: len(response.ids) for response in stream.collect()}
    if written != dict(enumerate(lengths)):
        raise RuntimeError(f"ours wrote {written} tokens instead of {lengths}")
    return dict(clock.seconds), plan.layout.platform


def run_transformers(folder: Path, batches: Batches, platform: str) -> dict[str, float]:
    import torch
    from torch_model import generate, load, start_torch

    device, clock = start_torch(platform)
    model = load(folder, torch.float32, device)
    generate(model, [prompt[:16] for prompt in batches[0][0]], 3)  # a warm-up
    warm_heap()
    with clock.phase("sampling"):
        for prompts, tokens in batches:
            generate(model, prompts, tokens)
    return dict(clock.seconds)


def main() -> None:
    parser = flag_parser(__doc__)
    parser.add_argument("--ours_only", action="store_true")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--rows", type=int, default=8, help="in flight")
    parser.add_argument("--prompt_tokens", type=int, default=500)
    parser.add_argument("--mean_tokens", type=int, default=130, help="of a response")
    flags, rest = parser.parse_known_args()
    if min(flags.requests, flags.rows, flags.prompt_tokens, flags.mean_tokens) < 1:
        parser.error("the numbers must be positive")
    if not flags.ours_only and not importlib.util.find_spec("torch"):
        raise UserError("transformers needs PyTorch. Run `make install-dev`, or pass --ours_only.")
    fixed = {"model.dtype": "float32", "rollout.slots": flags.rows, "rollout.tasks": flags.requests}
    config = load_config("alfworld", {"model.path": SMALL_MODEL} | parse_overrides(rest) | fixed)
    folder, vocabulary = find_folder(config.model.path), read_spec(config.model.path).vocab
    prompts = np.random.RandomState(0).randint(1, vocabulary, (flags.requests, flags.prompt_tokens), np.int32)
    lengths = response_lengths(flags.requests, flags.mean_tokens, config.rollout.max_response_tokens)
    config.rollout.max_response_tokens = int(lengths.max())
    chunks = [slice(start, start + flags.rows) for start in range(0, flags.requests, flags.rows)]
    batches = [(prompts[chunk].tolist(), int(lengths[chunk].max())) for chunk in chunks]
    print(f"{flags.requests} prompts of {flags.prompt_tokens} tokens. Response lengths: {lengths.tolist()}")
    rates = {}

    def note(name: str, seconds: dict[str, float]) -> None:
        rates[name] = lengths.sum() / seconds["sampling"]
        compiling = f" (and {seconds['compile']:.1f} s compiling)" if "compile" in seconds else ""
        print(f"{name:13}{rates[name]:7.1f} useful tokens/s in {seconds['sampling']:.1f} s{compiling}", flush=True)

    seconds, platform = in_new_process(run_ours, config.to_dict(), prompts, lengths)
    note("ours", seconds)
    if platform == "tpu":
        print("transformers was left out: PyTorch has no device on a TPU.")
    elif not flags.ours_only:
        note("transformers", in_new_process(run_transformers, folder, batches, platform))
    ratios = {f"speedup_over_{name}": rates["ours"] / rate for name, rate in rates.items() if name != "ours"}
    print(json.dumps({"platform": platform, "useful_tokens": int(lengths.sum()), "tokens_per_second": rates} | ratios))


if __name__ == "__main__":
    run_script(main)
