"""SDAR's kinds of Search-QA question, by which its skill libraries are keyed."""

import re

from pcsd_jax.envs.protocol import Task

_MULTI_HOP = "multi_hop_reasoning"
_BY_SOURCE = {
    "nq": "direct_retrieval",
    "triviaqa": "direct_retrieval",
    "popqa": "entity_attribute_lookup",
    "hotpotqa": _MULTI_HOP,
}
QUESTION_KINDS = frozenset({*_BY_SOURCE.values(), "compare"})
_COMPARISON = re.compile(r"\bwhich\b.*\bor\b", re.IGNORECASE | re.DOTALL)


def question_kind(task: Task) -> str:
    return _BY_SOURCE.get(task.type) or ("compare" if _COMPARISON.search(task.text) else _MULTI_HOP)
