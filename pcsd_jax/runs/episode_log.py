"""Saves and loads episodes as gzipped JSON lines, with one episode in a line. This module imports no JAX."""

import dataclasses
import gzip
import json
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from etils import epath

from pcsd_jax.envs.protocol import Task
from pcsd_jax.episodes import Context, Episode, ScoredTurn, TokenReport, Turn, View
from pcsd_jax.errors import UserError, gist
from pcsd_jax.runs.folder import FORMAT, Workdir, check_format
from pcsd_jax.runs.metrics import Choice, find_update

if TYPE_CHECKING:
    from pcsd_jax.model.chat import Chat

ID_ARRAYS = ("prompt_ids", "response_ids")
FLOAT_ARRAYS = ("sampler_logp", "old_logp", "ref_logp", "entropy", "gap", "weight", "token_advantages")
TASK_FIELDS = ("id", "type", "text", "privileged", "source")  # A task's `data` can be large, and need not be JSON.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SavedTurn(ScoredTurn):
    """A turn from a log. Evaluations and older logs have no `views` or `ref_logp`, and `old_logp` is the sampler's."""

    token_advantages: np.ndarray | None = None  # [response] if the method gave each token its own
    contexts: Mapping[str, Context] | None = None  # what the teacher read, by the name of the view


def load_episodes(run: str | os.PathLike, update: Choice = None) -> list[Episode]:
    """Returns the scored episodes that the run in the folder `run` saved in `update`, or else its latest.

    A turn has `old_logp`, `ref_logp` and `teacher_logp`, and the `gap` and `weight` that the step used.
    """
    workdir = Workdir(str(run))
    number = max(saved_updates(workdir), default=0) if update is None else find_update(workdir, update)
    return [as_episode(record) for record in read_records(workdir, number)]


def episodes_file(update: int) -> str:
    return f"episodes/{update:06d}.jsonl.gz"


def saved_updates(workdir: Workdir) -> list[int]:
    names = [file.name for file in workdir.glob("episodes/*.jsonl.gz")]
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"([0-9]+)\.jsonl\.gz", name)))


def encode_episodes(episodes: Sequence[Episode], reports: Mapping[Turn, TokenReport], chat: "Chat") -> bytes:
    """`reports` has the step's report on each turn that was trained on."""
    lines = []
    for episode in episodes:
        turns = [_turn_record(turn, reports.get(turn), chat) for turn in episode.turns]
        task = {name: getattr(episode.task, name) for name in TASK_FIELDS}
        record = {"format": FORMAT, **vars(episode), "task": task, "turns": turns}
        lines.append(json.dumps(record, default=_as_list) + "\n")
    return gzip.compress("".join(lines).encode(), compresslevel=6, mtime=0)


def _turn_record(turn: Turn, report: TokenReport | None, chat: "Chat") -> dict[str, Any]:
    """`prompt` and `tokens` are added as text, so that a reader needs no tokenizer."""
    record = {field.name: getattr(turn, field.name) for field in dataclasses.fields(Turn)}
    record |= {"prompt": chat.text(turn.prompt_ids, controls=True), "tokens": chat.pieces(turn.response_ids)}
    record |= {"gap": report.gap if report else None, "weight": report.weight if report else None}
    if report and np.any(report.advantage != np.float32(turn.advantage)):
        record["token_advantages"] = report.advantage
    if isinstance(turn, ScoredTurn):
        record |= {"old_logp": turn.old_logp, "ref_logp": turn.ref_logp}
        record["contexts"] = {name: dataclasses.asdict(view.context) for name, view in turn.views.items()}
        record["views"] = {name: {"logp": view.logp, "entropy": view.entropy} for name, view in turn.views.items()}
    return record


def _as_list(array: np.ndarray) -> list:
    return (array.astype(float).round(5) if array.dtype.kind == "f" else array).tolist()


def read_records(workdir: Workdir, update: int) -> list[dict[str, Any]]:
    file = workdir.path / episodes_file(update)
    if not file.exists():
        raise UserError(f"{workdir.path} has no episodes of update {update}. It has: {saved_updates(workdir)}.")
    return read_episode_file(file)


def read_episode_file(file: epath.Path) -> list[dict[str, Any]]:
    """Returns one record for each episode."""
    if not file.exists():
        raise UserError(f"There is no file {file}. Give one from a run's episodes/ folder.")
    content = file.read_bytes()
    try:
        records = [json.loads(line) for line in gzip.decompress(content).splitlines() if line.strip()]
        check_format(records[0], file)
        as_episode(records[0])
    except (AttributeError, EOFError, LookupError, OSError, RecursionError, TypeError, ValueError, zlib.error) as error:
        raise UserError(f"{file} is damaged ({gist(error)}). Delete it, or choose another update.") from error
    return records


def as_episode(record: dict[str, Any]) -> Episode:
    parts = {"task": Task(**record["task"]), "turns": tuple(map(_as_turn, record["turns"]))}
    return Episode(**_fields_of(Episode, record | parts))


def _as_turn(record: dict[str, Any]) -> SavedTurn:
    fields: dict[str, Any] = {"old_logp": record["sampler_logp"], "ref_logp": None} | _fields_of(SavedTurn, record)
    fields |= {name: np.array(fields[name], np.int32) for name in ID_ARRAYS}
    fields |= {name: np.array(fields[name], np.float32) for name in FLOAT_ARRAYS if fields.get(name) is not None}
    if "contexts" in record:
        fields["contexts"] = {name: _as_context(parts) for name, parts in record["contexts"].items()}
    fields["views"] = {
        name: View(fields["contexts"][name], np.array(view["logp"], np.float32), np.array(view["entropy"], np.float32))
        for name, view in record.get("views", {}).items()
    }
    return SavedTurn(**fields)


def _as_context(record: dict[str, Any]) -> Context:
    earlier_turns = tuple((role, text) for role, text in record.get("earlier_turns", ()))
    return dataclasses.replace(Context(**record), earlier_turns=earlier_turns)


def _fields_of(kind: type, record: dict[str, Any]) -> dict[str, Any]:
    return {field.name: record[field.name] for field in dataclasses.fields(kind) if field.name in record}
