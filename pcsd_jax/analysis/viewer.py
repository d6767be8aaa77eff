"""A run's saved episodes as one self-contained page, with every token's gap and weights."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.errors import UserError
from pcsd_jax.objective.methods import pcsd_config, token_gate
from pcsd_jax.runs.episode_log import read_records, saved_updates
from pcsd_jax.runs.workdir import Workdir
from pcsd_jax.weighting import weight_parts

TURN_FIELDS = ("observation", "prompt", "tokens", "valid_format", "admissible", "advantage", "gap", "weight")
EPISODE_FIELDS = ("group", "goal", "last_observation", "won", "reward")


def episode_page(workdir: str, update: int | None = None) -> str:
    """The HTML of the episodes saved in `update`, by default the last that has any."""
    folder = Workdir(workdir)
    config = folder.config()
    update = updates_to_read(folder, update)[-1]
    episodes = [
        {name: record[name] for name in EPISODE_FIELDS}
        | {"turns": [{name: turn[name] for name in TURN_FIELDS} for turn in record["turns"]]}
        for record in read_records(folder, update)
    ]
    scored = [turn for episode in episodes for turn in episode["turns"] if turn["gap"] is not None]
    if scored:
        _add_weights(scored, config)
    data = {"run": folder.path.name, "method": config.method, "update": update, "episodes": episodes}
    data = json.loads(json.dumps(data), parse_constant=str)  # a browser's JSON has no NaN or Infinity
    # With no "<" in the data, no text can close the script element that holds it.
    payload = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return Path(__file__).with_name("viewer.html").read_text("utf-8").replace("EPISODE_DATA", payload)


def updates_to_read(workdir: Workdir, update: int | None) -> list[int]:
    """`update`, or else all that have saved episodes."""
    if not (saved := saved_updates(workdir)):
        raise UserError(f"{workdir.path} has no saved episodes. Train for an update, with log.groups above 0.")
    return saved if update is None else [update]


def padded(rows: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Rows of any lengths as values and a mask, both [rows, longest]."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    values = np.zeros(mask.shape, np.float32)
    values[mask] = np.concatenate(rows)
    return values, mask


def _add_weights(turns: list[dict[str, Any]], config: ConfigDict) -> None:
    """Both methods' weights for the same gaps, whichever method trained."""

    def weigh(gap: jax.Array, mask: jax.Array) -> dict[str, jax.Array]:
        parts = weight_parts(gap, mask, pcsd_config(config))._asdict()
        return {"pcsd": parts.pop("weight"), "sdar": token_gate(gap, mask, config), **parts}

    for name, values in jax.jit(weigh)(*padded([turn["gap"] for turn in turns])).items():
        for turn, row in zip(turns, np.asarray(values, float).round(3), strict=True):
            turn[name] = row[: len(turn["gap"])].tolist()
