"""How long does one PCSD update take here, and with the reference's recipe in PyTorch?

    python benchmarks/update.py [--ours_only] [--paper] [--config.a.b=VALUE ...]

SmolLM2-135M plays the ALFWorld games in $ALFWORLD_DATA on a fixed schedule: 2 tasks × 4 episodes of 2, 3, 4 and 5
turns, with log-normal response lengths. Each side runs in a process of its own, on the same prompts and lengths.
--config.env.engine=official selects the official engine.
"""

import importlib.util
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from measuring import SMALL_MODEL, flag_parser, in_new_process, run_script
from update_work import PHASES, Side, Work, useful_flops

from pcsd_jax.errors import UserError
from pcsd_jax.model.folder import TOKENIZER_FILES, find_folder
from pcsd_jax.model.spec import STANDARD_SPECS, ModelSpec
from pcsd_jax.settings import load_config, parse_overrides

TURNS = [2, 3, 4, 5]
PAPER_TURNS = [20, 40, 50, 50, 50, 50, 50, 50]  # the published logs begin at a mean of 45


def write_random_model(folder: Path, spec: ModelSpec, tokenizer: Path) -> None:
    import jax

    from pcsd_jax.model.weights import hf_config, param_shapes, save_model

    rng = np.random.default_rng(0)

    def draw(path: tuple, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        centre = "norm" in jax.tree_util.keystr(path)
        return (centre + 0.02 * rng.standard_normal(leaf.shape, np.float32)).astype(np.float16)

    for file in tokenizer.iterdir():
        if any(map(file.match, TOKENIZER_FILES)):
            shutil.copyfile(file, folder / file.name)
    save_model(folder, hf_config(spec), jax.tree.map_with_path(draw, param_shapes(spec)))


def run_ours(*args: object) -> tuple[Side, Work]:
    import update_ours

    return update_ours.run(*args)


def run_baseline(work: Work) -> Side:
    import update_baseline

    return update_baseline.run(work)


def report(work: Work, sides: dict[str, Side]) -> dict:
    """Prints the comparison, and returns its figures."""
    flops, rate = useful_flops(work), max(side.matmul_rate for side in sides.values())
    result: dict = {"hardware": work.hardware, "turns": len(work.turns), "distinct_prompts": len(work.prompts)}
    for name, side in sides.items():
        total = sum(side.seconds.get(phase, 0) for phase in PHASES)
        result[name] = {
            "seconds": {phase: side.seconds.get(phase, 0) for phase in PHASES} | {"total": total},
            "step_share_of_matmul_rate": flops["training"] / side.seconds["training"] / rate,
            "update_share_of_matmul_rate": sum(flops.values()) / total / rate,
            "computed_per_token": side.computed_per_token,
            "loss": side.loss,
            "grad_norm": side.grad_norm,
            "matmul_gflops": side.matmul_rate / 1e9,
        }
    result |= {f"{phase}_seconds": sides["ours"].seconds.get(phase, 0) for phase in ("environment", "compile")}

    def line(label: str, cells: list[str]) -> None:
        print(f"{label:30}" + "".join(f"{cell:>14}" for cell in cells))

    line("\nseconds".ljust(31), [*sides, *["ratio"] * (len(sides) - 1), "useful TFLOP"])
    for phase in (*PHASES, "total"):
        ours, *others = times = [result[name]["seconds"][phase] for name in sides]
        ratios = [f"{other / ours:.2f}×" if ours and other else "" for other in others]
        useful = flops.get(phase, sum(flops.values()))
        line(phase, [*(f"{seconds:.2f}" for seconds in times), *ratios, f"{useful / 1e12:.2f}"])
    print()
    for key in list(result["ours"])[1:]:
        style = ".1%" if "share" in key else ".5g"
        line(key.replace("_", " "), [format(result[name][key], style) for name in sides])
    print(
        f"\nLeft out: the environment, {result['environment_seconds']:.2f} s, and tracing and compiling ours, "
        f"{result['compile_seconds']:.1f} s.\n"
        "A frozen teacher reads each set of skills once in a run; that time is counted in ours all the same.\n"
        f"Computed per token is the training step's. Shares are of the best matmul rate, {rate / 1e9:.0f} GFLOP/s.\n"
        f"Useful FLOPs: {' '.join(str(useful_flops.__doc__).split())}"
    )
    if "baseline" in sides:
        result["speedup"] = result["baseline"]["seconds"]["total"] / result["ours"]["seconds"]["total"]
    return result


def main() -> None:
    parser = flag_parser(__doc__)
    parser.add_argument("--ours_only", action="store_true", help="no baseline, and so no speedup")
    parser.add_argument("--paper", action="store_true", help="a random Qwen2.5-3B, and 16 × 8 episodes of 45 turns")
    parser.add_argument("--turns", type=int, nargs="+", help="of each episode of a task")
    parser.add_argument("--mean_tokens", type=int, default=130, help="of a response")
    flags, rest = parser.parse_known_args()
    turns = flags.turns or (PAPER_TURNS if flags.paper else TURNS)
    if len(turns) < 2 or min(*turns, flags.mean_tokens) < 1:
        parser.error("--turns needs two numbers or more, and they and --mean_tokens must be positive")
    if not flags.ours_only and not importlib.util.find_spec("torch"):
        raise UserError("The baseline needs PyTorch. Run `make install-dev`, or pass --ours_only.")
    defaults = {"model.path": SMALL_MODEL, "rollout.tasks": 16 if flags.paper else 2}
    config = load_config("alfworld", defaults | parse_overrides(rest) | {"rollout.group_size": len(turns)})

    if config.train.old_logp == "recompute":
        raise UserError("This benchmark times ours with the sampler's old log-probs. Leave train.old_logp as it is.")

    with tempfile.TemporaryDirectory() as scratch:
        if flags.paper:
            tokenizer, config.model.path = find_folder(config.model.path, TOKENIZER_FILES), scratch
            in_new_process(write_random_model, Path(scratch), STANDARD_SPECS["Qwen/Qwen2.5-3B-Instruct"], tokenizer)
        ours, work = in_new_process(run_ours, config.to_dict(), turns, flags.mean_tokens, not flags.ours_only)
        print(
            f"{work.hardware}: {len(work.turns)} turns with {len(work.prompts)} distinct prompts. Mean tokens: "
            f"{np.mean([len(turn.prompt_ids) for turn in work.turns]):.0f} in a prompt, "
            f"{np.mean([len(turn.response_ids) for turn in work.turns]):.0f} in a response, "
            f"{np.mean([len(ids) for ids in work.skills]):.0f} of skills.",
            flush=True,
        )
        sides = {"ours": ours}
        if work.platform == "tpu":
            print("PyTorch has no device on a TPU, so ours is reported alone.")
        elif not flags.ours_only:
            sides["baseline"] = in_new_process(run_baseline, work)
    print(json.dumps(report(work, sides)))


if __name__ == "__main__":
    run_script(main)
