"""How long does a GRPO update on the reading task take here, and in TRL's GRPOTrainer? Do the two learn the same?

    python benchmarks/beside_trl.py [--ours_only] [--tunix=PYTHON] [--skip_rows] [--config.a.b=VALUE ...]

Each side trains in a process of its own, on the same questions, and samples its own replies. Then both compute the loss
and the gradient of one batch, with the same advantages and old log-probs. Every side trains on every row.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from measuring import flag_parser, in_new_process, peak_host_bytes, run_script
from ml_collections import ConfigDict

from pcsd_jax.envs.dataset.rewards import load_rewards
from pcsd_jax.errors import UserError
from pcsd_jax.settings import load_config, parse_overrides

# TRL steps through the rows that have no advantage too, so ours must not skip them.
SETTINGS = {"method": "grpo", "train.updates": 5, "train.every_row": True}
SETTINGS |= {"eval.episodes": 1, "eval.every": 0, "checkpoint.every": 0}
PHASES = ("rollout", "scoring", "optimising")


def run_ours(fields: dict[str, Any], scratch: Path) -> dict[str, Any]:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(scratch / "compiled")  # It is empty, so all compiling is counted.
    from pcsd_jax.training.loop import train

    config = ConfigDict(fields)
    rows = train(config, str(scratch / "run"))
    return {
        "seconds": [sum(row[f"time/{phase}"] for phase in PHASES) for row in rows[1:]],
        "phases": {phase: np.mean([row[f"time/{phase}"] for row in rows[1:]]) for phase in PHASES},
        "compile_seconds": sum(row["time/compile"] for row in rows),
        "reply_tokens": np.mean([row["train/response_tokens"] for row in rows[1:]]),
        "idle_rows": np.mean([row.get("steps/idle_rows", 0) for row in rows[1:]]),
        "peak_bytes": peak_host_bytes(),
    }


def our_gradient(fields: dict[str, Any], scratch: Path) -> tuple[float, list[dict[str, Any]], list[dict[str, Any]]]:
    """Writes the gradient of the first update's batch. Returns the loss, that batch, and all updates' questions."""
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(scratch / "compiled")
    from pcsd_jax.episodes import turns_of
    from pcsd_jax.learning.samples import Sample
    from pcsd_jax.model.weights import hf_config, save_model
    from pcsd_jax.rollout.task_source import training_tasks
    from pcsd_jax.training.trainer import Trainer

    config, random = ConfigDict(fields), np.random.default_rng(0)
    with Trainer(config) as trainer:
        samples = []
        for turn in turns_of(trainer.play()):
            # The untrained model's own advantages are nearly all 0, and with its own log-probs nothing is clipped.
            old_logp = turn.sampler_logp + random.normal(0, 0.2, len(turn.response_ids))
            columns = dict.fromkeys(("old_logp", "sampler_logp", "teacher_logp"), old_logp)
            columns |= {"advantage": random.normal(size=1), "has_teacher": np.array([False])}
            samples.append(Sample(turn.prompt_ids, turn.response_ids, columns))
        gradient, _, values = trainer.programs.learner.gradient(trainer.snapshot.state, samples, update=1)

    save_model(scratch / "ours", hf_config(trainer.experiment.plan.spec), gradient["params"])
    loss = sum(float(x["loss/total"].sum()) for x in values.values()) / sum(len(x.response_ids) for x in samples)
    batch = [{"prompt_ids": x.prompt_ids, "response_ids": x.response_ids, **x.columns} for x in samples]
    questions = [
        task.data | {"prompt": [{"role": role, "content": content} for role, content in task.prompt]}
        for update in range(1, config.train.updates + 1)
        for task in training_tasks(trainer.environments.tasks("train"), config.seed, update, config.rollout.tasks)
    ]
    return loss, batch, questions


def run_trl(*arguments: Any) -> dict[str, Any]:
    from trl_side import run  # Only this process imports PyTorch.

    return run(*arguments)


def run_tunix(
    python: str, fields: dict[str, Any], questions: list[dict], micro_tasks: int, scratch: Path
) -> dict[str, Any]:
    from pcsd_jax.model.folder import find_folder

    rewards = [reward.path for reward in load_rewards(fields["env"]["reward"]).values()]
    job = {"fields": fields, "folder": str(find_folder(fields["model"]["path"])), "rewards": rewards}
    (scratch / "tunix.json").write_text(json.dumps(job | {"questions": questions, "micro_tasks": micro_tasks}), "utf-8")
    here = Path(__file__).resolve().parent
    # Its environment has not installed this package, whose reward it calls.
    environment = os.environ | {"PYTHONPATH": str(here.parent), "JAX_COMPILATION_CACHE_DIR": str(scratch / "tunix")}
    done = subprocess.run(
        [python, here / "tunix_side.py", scratch / "tunix.json"], env=environment, stdout=subprocess.PIPE
    )
    if done.returncode:
        raise UserError(f"Tunix's side failed. benchmarks/README.md says what {python} must have installed.")
    return json.loads(done.stdout.splitlines()[-1])


def relative_difference(ours: Path, theirs: Path) -> float:
    """Of two whole gradients: the norm of their difference, over the second one's norm."""
    first, second = safetensors.numpy.load_file(ours), safetensors.numpy.load_file(theirs)
    difference = sum(np.square(first[name] - x).sum(dtype=np.float64) for name, x in second.items())
    return float(np.sqrt(difference / sum(np.square(x).sum(dtype=np.float64) for x in second.values())))


def describe(name: str, side: dict[str, Any]) -> None:
    seconds = ", ".join(f"{x:.1f}" for x in side["seconds"])
    print(
        f"{name}: {np.mean(side['seconds']):.1f} s an update ({seconds}), {side['peak_bytes'] / 2**30:.1f} GiB at the "
        f"peak, {side['reply_tokens']:.1f} tokens in a reply.",
        flush=True,
    )


def main() -> None:
    parser = flag_parser(__doc__)
    parser.add_argument("--ours_only", action="store_true", help="only time our side")
    parser.add_argument("--tunix", metavar="PYTHON", help="also time Tunix, with the Python of its own environment")
    parser.add_argument(
        "--tunix_tasks", type=int, default=2, help="in one of Tunix's micro-batches, each with its group"
    )
    parser.add_argument("--skip_rows", action="store_true", help="also time ours without the rows of advantage 0")
    flags, rest = parser.parse_known_args()
    if flags.tunix and (flags.ours_only or not shutil.which(flags.tunix)):
        raise UserError("--tunix takes the path of a Python that has Tunix, and does not go with --ours_only.")
    config = load_config("reading", SETTINGS | parse_overrides(rest))
    if config.method != "grpo" and not flags.ours_only:
        raise UserError("TRL's trainer is compared with the method grpo. To time another, add --ours_only.")
    if flags.tunix and (flags.tunix_tasks < 1 or config.rollout.tasks % flags.tunix_tasks):
        raise UserError(f"--tunix_tasks must divide rollout.tasks, which is {config.rollout.tasks}.")
    if config.loss.kl_coef or config.loss.entropy_coef:
        raise UserError("The two sides are compared without regularisers. Leave loss.kl_coef and entropy_coef at 0.")

    with tempfile.TemporaryDirectory() as folder:
        fields, scratch = config.to_dict(), Path(folder)
        ours = in_new_process(run_ours, fields, scratch)
        describe("Ours", ours)
        result: dict[str, Any] = {"ours": ours}
        if flags.skip_rows:
            skipping = fields | {"train": fields["train"] | {"every_row": False}}
            result["ours_skipping"] = in_new_process(run_ours, skipping, scratch / "skipping")
            describe("Ours, skipping rows", result["ours_skipping"])
            result["skipping_speedup"] = sum(ours["seconds"]) / sum(result["ours_skipping"]["seconds"])
        if not flags.ours_only:
            ours["loss"], batch, questions = in_new_process(our_gradient, fields, scratch)
            trl = result["trl"] = in_new_process(run_trl, fields, questions, batch, scratch / "trl.safetensors")
            describe("TRL", trl)
            result["speedup"] = sum(trl["seconds"]) / sum(ours["seconds"])
            result["gradient_difference"] = relative_difference(
                scratch / "ours/model.safetensors", scratch / "trl.safetensors"
            )
            if flags.tunix:
                result["tunix"] = run_tunix(flags.tunix, fields, questions, flags.tunix_tasks, scratch)
                describe("Tunix", result["tunix"])
                result["tunix_speedup"] = sum(result["tunix"]["seconds"]) / sum(ours["seconds"])
    print(json.dumps(result))


if __name__ == "__main__":
    run_script(main)
