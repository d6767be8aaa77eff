"""Evaluations that are no run's own result: those of a plain model, and those of a run with other settings."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from pcsd_jax.runs.folder import Workdir
from pcsd_jax.settings import differing_keys


@dataclasses.dataclass(frozen=True)
class LooseEvaluation:
    folder: str  # The name that evaluate gave it.
    result: dict[str, Any]

    @property
    def fields(self) -> dict[str, Any]:
        """The few config fields that a result records."""
        keys = {"model.path": "model", "eval.temperature": "temperature", "env.max_turns": "max_turns"}
        return {field: self.result[key] for field, key in keys.items()}


def find_loose_evaluations(path: str) -> list[LooseEvaluation]:
    """Those in the folder, or up to two folders below it."""
    root = Workdir(path).path
    files = [file for depth in range(3) for file in sorted(root.glob("*/" * depth + "evaluations/*-update*-x*.json"))]
    folders = {file: Workdir(file.parent.parent) for file in files}
    return [
        LooseEvaluation(folder.path.name, folder.read_json(f"evaluations/{file.name}"))
        for file, folder in folders.items()
        if not folder.is_started
    ]


def evaluation_names(evaluations: Sequence[LooseEvaluation]) -> list[str]:
    """The model and whatever differs. Where that is not enough, the name of the folder follows."""
    varied = [key for key in differing_keys([item.fields for item in evaluations]) if key != "model.path"]
    varied_update = len({item.result["update"] for item in evaluations}) > 1
    names = []
    for item in evaluations:
        parts = [item.result["model"], *(f"{key}={item.fields[key]}" for key in varied)]
        parts += [f"update={item.result['update']}"] * varied_update + ["with skills"] * item.result["skills"]
        names.append(" ".join(parts))
    places = [(name, x.result["split"], x.result["repeats"]) for name, x in zip(names, evaluations, strict=True)]
    ambiguous = {place[0] for place, count in collections.Counter(places).items() if count > 1}
    return [f"{name} ({x.folder})" if name in ambiguous else name for name, x in zip(names, evaluations, strict=True)]
