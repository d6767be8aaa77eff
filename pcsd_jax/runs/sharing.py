"""Chooses what of a config may leave the machine, in an export or to a logging service."""

import os
import re
from collections.abc import Mapping
from typing import Any

from pcsd_jax.configs import base
from pcsd_jax.mixtures import plain_name
from pcsd_jax.settings import flatten

_MODULE_OR_CHOICE = r"(?!.*\.py:)[\w.]+(:\w+)?(, *[\w.]+:\w+)*"
_HUB_NAME = r"\w[\w.-]*(/[\w.@-]+)?"
# The fields whose text may be shared, each with the form that the text must have.
_SHARED_TEXTS = {
    **{name: _MODULE_OR_CHOICE for name, x in flatten(base.get_config()).items() if x and isinstance(x, str)},
    **dict.fromkeys(("env.name", "env.reward", "env.make", "env.agent", "env.engine", "env.won_by"), _MODULE_OR_CHOICE),
    **dict.fromkeys(("dialogue.parser", "rollout.task_source", "log.loggers"), _MODULE_OR_CHOICE),
    **dict.fromkeys(("model.path", "teacher_path"), _HUB_NAME),
    **dict.fromkeys(("dialogue.system_prompt", "dialogue.stop_strings", "env.prompt", "env.privileged"), ".*"),
    "env.games": r"\w[\w:.-]*(/[\w.-]+)?",
}


def shareable(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns a config's dict with None in place of each text that could be a path, a URL or a credential.

    An environment can add any field, so a text stays only if its field is listed above. Numbers always stay.
    """
    shared: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, Mapping):
            shared[name] = shareable(value, f"{prefix}{name}.")
        else:
            shared[name] = value if _may_share(value, _SHARED_TEXTS.get(plain_name(prefix + name), "")) else None
    return shared


def _may_share(value: Any, form: str) -> bool:
    if isinstance(value, list | tuple):
        return all(_may_share(item, form) for item in value)
    if isinstance(value, str) and value:
        is_local_model = form == _HUB_NAME and os.path.exists(value)
        return bool(re.fullmatch(form, value, re.DOTALL)) and not is_local_model
    return isinstance(value, str | int | float | None)
