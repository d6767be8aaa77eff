"""A run's saved episodes as one self-contained page, with every token's gap and weights."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.analysis.stored_runs import updates_to_read
from pcsd_jax.learning.samples import padded
from pcsd_jax.objective.methods import pcsd_config, token_gate
from pcsd_jax.runs.episode_log import read_records
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.weighting import weight_parts

EPISODE_FIELDS = ("group", "goal", "last_observation", "won", "score", "reward", "unscored", "failure")
TURN_FIELDS = ("observation", "prompt", "tokens", "valid_format", "admissible", "reward")
TRAINING_FIELDS = ("advantage", "token_advantages", "gap", "weight")
GATE_SCALE, GAP_SCALE = (0, 0.5, 1), (-2, 0, 2)  # A scale is the values that are orange, white and blue.

Record = dict[str, Any]


def episode_page(workdir: str, update: int | None = None) -> str:
    """The HTML of the episodes saved in `update`, by default the last that has any."""
    folder = Workdir(workdir)
    config = folder.config()
    update = updates_to_read(folder, update)[-1]
    return records_page(read_records(folder, update), f"{folder.path.name}: {config.method}, update {update}", config)


def records_page(records: Sequence[Record], title: str, config: ConfigDict | None = None) -> str:
    """The HTML of an episode log's records. `config` is that of the run that trained on them, if any did."""
    texts: dict[str, int] = {}  # Many turns share a teacher's context, so the page holds each text once, by number.

    def shown(turn: Record) -> Record:
        fields: Record = {name: turn.get(name) for name in TURN_FIELDS}
        if config is not None:
            fields |= {name: turn[name] for name in TRAINING_FIELDS if turn.get(name) is not None}
            # Logs without contexts are the first release's, which saved SDAR's weights for these two methods.
            if "contexts" not in turn and config.method in ("skill_sd", "rlsd"):
                fields.pop("weight", None)
        fields["contexts"] = []
        for view, context in turn.get("contexts", {}).items():
            for place, text in context.items():
                if place == "earlier_turns":
                    text = "\n\n".join(f"{role}: {message}" for role, message in text)
                if text:
                    number = texts.setdefault(text, len(texts))
                    fields["contexts"].append((f"{view} view, {place}", number))
        return fields

    episodes: list[Record] = [
        {name: record.get(name) for name in EPISODE_FIELDS}
        | {"goal": record["goal"] or record["task"]["id"], "turns": list(map(shown, record["turns"]))}
        for record in records
    ]
    turns = [turn for episode in episodes for turn in episode["turns"]]
    modes = []
    if config is not None:
        _add_gates([turn for turn in turns if "gap" in turn], config)
        _complete_token_advantages(turns)
        modes = _modes(turns, config.method)
    data = {"title": title, "modes": modes, "texts": list(texts), "episodes": episodes}
    data = json.loads(json.dumps(data), parse_constant=str)  # A browser's JSON has no NaN or Infinity.
    # With no "<" in the data, no text can close the script element that holds it.
    payload = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return Path(__file__).with_name("viewer.html").read_text("utf-8").replace("EPISODE_DATA", payload)


def _modes(turns: Sequence[Record], method: str) -> list[Record]:
    """The fields that the tokens can be coloured by. The page opens with the first, which is the run's own weight."""

    def values(field: str) -> np.ndarray:
        numbers = np.array([value for turn in turns for value in turn.get(field, ())], float)
        return numbers[np.isfinite(numbers)]

    weights = values("weight")
    gates = {"pcsd": "PCSD weight", "sdar": "SDAR weight"}
    is_gate = np.all((weights >= 0) & (weights <= 1))  # Other weights are factors, for which 1 changes nothing.
    modes = [
        ("weight", gates.get(method, "weight in training"), GATE_SCALE if is_gate else _scale_around(1, weights)),
        ("token_advantages", "token advantage", _scale_around(0, values("token_advantages"))),
        ("gap", "gap", GAP_SCALE),
        *((name, f"{label} (not used)", GATE_SCALE) for name, label in gates.items() if name != method),
    ]
    return [
        {"field": field, "label": label, "scale": scale}
        for field, label, scale in modes
        if any(field in turn for turn in turns)
    ]


def _scale_around(middle: float, values: np.ndarray) -> tuple[float, float, float]:
    """The narrowest scale that is white at `middle` and covers all the values."""
    reach = float(np.abs(values - middle).max(initial=0.01))
    return round(middle - reach, 2), middle, round(middle + reach, 2)


def _complete_token_advantages(turns: Sequence[Record]) -> None:
    """The log has them only for the turns in which they differ from the turn's own advantage."""
    if any("token_advantages" in turn for turn in turns):
        for turn in turns:
            turn.setdefault("token_advantages", [turn["advantage"]] * len(turn["tokens"]))


def _add_gates(turns: Sequence[Record], config: ConfigDict) -> None:
    """Adds the weights that PCSD and SDAR give these turns' gaps, and the parts of PCSD's."""
    if not turns:
        return

    def weigh(gap: jax.Array, mask: jax.Array) -> dict[str, jax.Array]:
        parts = weight_parts(gap, mask, pcsd_config(config))._asdict()
        return {"pcsd": parts.pop("weight"), "sdar": token_gate(gap, mask, config), **parts}

    for name, values in jax.jit(weigh)(*padded([turn["gap"] for turn in turns])).items():
        for turn, row in zip(turns, np.asarray(values, float).round(3), strict=True):
            turn[name] = row[: len(turn["gap"])].tolist()
