"""The field's ways to distil beside GRPO and PCSD, each with its published teacher, coefficient and clip.

python launch/sweep.py --sweep=distillation                       both benchmarks, with Qwen2.5-3B-Instruct
python launch/sweep.py --sweep=distillation --only=opd --only=grpo --config=quickstart      two of them on a CPU
"""

from typing import Any

from pcsd_jax.configs.sweeps import Sweep

ALONE: dict[str, Any] = {"loss.kl_coef": 0.0}  # These methods have no KL penalty, so no reference need be scored.

sweep = Sweep(
    configs=["alfworld", "webshop"],
    settings={
        "grpo": {"method": "grpo"},
        "pcsd": {"method": "pcsd"},
        "pcsd_full": {"method": "pcsd_full"},
        "opd": {"method": "opd", "pcsd.coef": 1.0},
        "gkd": {"method": "gkd", "teacher_path": "Qwen/Qwen2.5-7B-Instruct", **ALONE},
        "opsd_full": {"method": "opsd_full", "loss.entry_clip": 0.05, **ALONE},
        "sdpo": {"method": "sdpo", "teacher": "ema", "teacher_decay": 0.95, **ALONE},
        "sdft": {"method": "sdft", "teacher": "ema", "teacher_decay": 0.99, **ALONE},
    },
    seeds=3,
    against=["grpo", "pcsd"],
)
