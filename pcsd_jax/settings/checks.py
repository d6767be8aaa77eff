"""What each config field may hold, and which fields may change when a run resumes."""

import difflib
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from pcsd_jax.errors import UserError

CHOICES = {
    "teacher": ("frozen", "live"),
    "parallel": ("pmap", "fsdp"),
    "model.dtype": ("auto", "float32", "bfloat16"),
    "model.attention": ("auto", "xla"),
    "train.remat": ("auto", "light", "full"),
    "train.old_logp": ("auto", "sampler", "recompute"),
}
RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "above 0": (
        lambda x: x > 0,
        """env.max_turns env.timeout model.lora_alpha rollout.tasks rollout.group_size rollout.max_prompt_tokens
        rollout.max_response_tokens rollout.temperature rollout.slots rollout.sync_tokens train.updates
        train.minibatch_rows train.micro_tokens train.adam_eps train.max_grad_norm
        train.max_skipped_steps loss.clip eval.episodes checkpoint.keep""",
    ),
    "0 or more": (
        lambda x: x >= 0,
        """env.history env.actors model.lora_rank train.learning_rate train.weight_decay train.length_step loss.kl_coef
        pcsd.coef reward.format_penalty eval.every eval.temperature checkpoint.every log.episodes_every
        log.groups""",
    ),
    "from 0 to 2**31 - 1": (lambda x: 0 <= x < 2**31, "seed"),
    "at least 0 and below 1": (lambda x: 0 <= x < 1, "train.adam_b1 train.adam_b2"),
    "from 0 to 1": (lambda x: 0 <= x <= 1, "reward.gigpo_discount"),
    "above 1": (lambda x: x > 1, "loss.dual_clip"),
}
# These change what is logged, how long the run goes on, or its results only by rounding.
FREE_ON_RESUME = frozenset(
    """parallel model.attention env.data_dir env.engine env.actors env.timeout rollout.slots rollout.sync_tokens
    train.updates train.micro_tokens train.length_step train.remat train.max_skipped_steps eval.every
    checkpoint.every checkpoint.keep log.episodes_every log.groups""".split()  # noqa: SIM905
)


def flatten(config: Mapping[str, Any] | ConfigDict, prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} → {"a.b": 1}"""
    fields: dict[str, Any] = {}
    for name, value in config.items():
        nested = isinstance(value, Mapping | ConfigDict)
        fields |= flatten(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return fields


def fixed_fields(config: Mapping[str, Any] | ConfigDict) -> dict[str, Any]:
    return {name: value for name, value in flatten(config).items() if name not in FREE_ON_RESUME}


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def check_config(config: ConfigDict) -> None:
    fields = flatten(config)

    def require(name: str, holds: Callable[[Any], bool], wanted: str) -> None:
        if name not in fields:
            raise UserError(f"The config lacks {name}. Build it from pcsd_jax.configs.base.get_config().")
        if not holds(fields[name]):
            raise UserError(f"config.{name} is {fields[name]!r}. Make it {wanted}.")

    for name, value in fields.items():
        if isinstance(value, float):
            require(name, math.isfinite, "a finite number")
    for name, choices in CHOICES.items():
        require(name, choices.__contains__, " or ".join(choices))
    for wanted, (holds, names) in RANGES.items():
        for name in names.split():
            require(name, holds, wanted)
