"""Train language-model agents by GRPO with self-distillation (PCSD), in JAX.

The names below are loaded when they are first used, because the actors import this package and must not import JAX.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_MODULES = {
    "settings": ["load_config"],
    "mixtures": ["mix"],
    "training.loop": ["train"],
    "training.trainer": ["Trainer"],
    "training.evaluation": ["evaluate"],
    "training.agent": ["load_agent"],
    "runs.export": ["export"],
    "runs.episode_log": ["load_episodes"],
    "objective.methods": ["Method", "Credit"],
    "objective.losses": ["Tokens"],
    "episodes": ["Context"],
    "weighting": ["pcsd_weights", "PCSDConfig"],
    "envs.protocol": ["Task", "Observation"],
    "envs.conformance": ["check_environment"],
    "configs.sweeps": ["Sweep"],
    "errors": ["UserError"],
}
__all__ = [name for names in _MODULES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
