"""Reads what supervised training imitates, and deals it into mini-batches."""

import functools
import hashlib
import logging
from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from pcsd_jax.envs.dataset.sources import Source
from pcsd_jax.envs.rows import is_csv
from pcsd_jax.episodes import groups_of
from pcsd_jax.errors import UserError
from pcsd_jax.learning.packing import Row
from pcsd_jax.model.chat import Chat
from pcsd_jax.objective.methods import winners
from pcsd_jax.rollout.task_source import ROW_ORDER, shuffled
from pcsd_jax.runs.episode_log import as_episode, episodes_file, read_episode_file, saved_updates
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import read_metrics, run_has_success
from pcsd_jax.training.records import RecordReader

log = logging.getLogger(__name__)

Found = tuple[str, list[Row]]  # where a chat stands in the data, and its turns


class Demonstrations:
    """An endless stream of turns. Each epoch shuffles the chats, and keeps a chat's turns together to share pages."""

    def __init__(self, chats: Sequence[Sequence[Row]], seed: int) -> None:
        self._chats, self._seed = chats, seed
        self.rows = [row for chat in chats for row in chat]
        self._epoch = functools.lru_cache(2)(self._shuffled)

    def minibatch(self, step: int, size: int) -> list[Row]:
        """Returns the turns of an optimiser step, counted from 0. There is no position that a resume could lose."""
        places = (divmod(index, len(self.rows)) for index in range(step * size, (step + 1) * size))
        return [self._epoch(epoch)[place] for epoch, place in places]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for chat in self._chats:
            lengths = [(len(row.prompt_ids), len(row.response_ids)) for row in chat]
            # A chat's last turn holds all the earlier ones.
            digest.update(repr(lengths).encode() + chat[-1].paged_ids().tobytes())
        return digest.hexdigest()[:16]

    def _shuffled(self, epoch: int) -> list[Row]:
        order = shuffled(len(self._chats), (ROW_ORDER, self._seed, epoch))
        return [row for index in order for row in self._chats[index]]


def read_demonstrations(config: ConfigDict, chat: Chat) -> Demonstrations:
    """Checks and tokenises everything in `sft.data`."""
    found = [x for path in config.sft.data for x in _read(path, chat, config.sft.episodes)]
    if too_long := [f"{where}: {excess}" for where, rows in found for row in rows if (excess := _excess(row, config))]:
        if config.sft.too_long != "skip":
            raise UserError(f"{too_long[0]} Raise that, or leave such turns out with sft.too_long=skip.")
        log.warning("Turns that are left out as too long: %d. The first is in %s", len(too_long), too_long[0])
    if unlearnt := [where for where, rows in found if not rows]:
        log.warning("Rows that are marked as not to be learnt: %d. The first is %s.", len(unlearnt), unlearnt[0])
    chats = [fitting for _, rows in found if (fitting := [row for row in rows if not _excess(row, config)])]
    if not chats:
        raise UserError("Every turn in sft.data is too long or marked as not to be learnt, as the warnings above say.")
    return Demonstrations(chats, config.seed)


def _excess(row: Row, config: ConfigDict) -> str:
    for part, ids in (("prompt", row.prompt_ids), ("response", row.response_ids)):
        if len(ids) > (limit := config.rollout[f"max_{part}_tokens"]):
            return f"A {part} has {len(ids)} tokens, and rollout.max_{part}_tokens is {limit}."
    return ""


def _read(path: str, chat: Chat, episodes: str) -> list[Found]:
    run = Workdir(path)
    if path.endswith(".jsonl.gz") and run.path.parent.name == "episodes":
        run, files = Workdir(run.path.parent.parent), [run.path]
    elif run.is_remote or any((run.path / name).exists() for name in ("episodes", "metrics.jsonl")):
        files = [run.path / episodes_file(update) for update in saved_updates(run)]
    else:
        return list(_read_chats(Source(path), chat))
    has_success = run_has_success(read_metrics(run))
    found = [x for file in files for x in _read_episodes(file, chat, episodes == "won", has_success)]
    if not found:
        raise UserError(f"{path} has no saved episodes that sft.episodes={episodes} takes. Give another run.")
    return found


def _read_chats(source: Source, chat: Chat) -> Iterator[Found]:
    if any(map(is_csv, source.files)):
        raise UserError(f"{source.name} is a table, whose cells lose the spaces at their ends. Use JSON or Parquet.")
    reader, ignored = RecordReader(chat, source.is_padded), dict[str, str]()
    for place, record in list(source.rows()):  # A fault in the file shows before the slow tokenising.
        try:
            rows, keys = reader.read(record)
        except UserError as error:
            raise UserError(f"{place}: {error}") from error
        for key in keys:
            ignored.setdefault(key, f"{key!r:.60} (first in {place})")
        yield place, rows
    if ignored:
        log.warning(
            "Keys of the demonstrations that are not understood, and are ignored: %.9000s", "; ".join(ignored.values())
        )


def _read_episodes(file: epath.Path, chat: Chat, only_won: bool, has_success: bool) -> Iterator[Found]:
    """The ids are used as they were sampled. Turns form a chat for as long as each extends the one before."""
    records = read_episode_file(file)
    # A lone reward that turns out to pass 1 has no success. Its few wins are then among its worst episodes.
    episodes = [as_episode(record if has_success else record | {"won": None}) for record in records]
    chosen = {episode for episode in episodes if not (episode.unscored or episode.failure)}
    if only_won:
        chosen = {episode for group in groups_of(list(chosen)) for episode in winners(group)}
    for number, (episode, record) in enumerate(zip(episodes, records, strict=True), 1):
        where, chats = f"{file}, episode {number}", list[list[Row]]()
        for turn in record["turns"] if episode in chosen else ():
            row = Row(np.array(turn["prompt_ids"], np.int32), np.array(turn["response_ids"], np.int32))
            if not _means_the_same(row, turn, chat):
                raise UserError(f"{where} was played with another tokenizer. Set model.path to the model of that run.")
            if chats and row.extends(chats[-1][-1]):
                chats[-1].append(row)
            else:
                chats.append([row])
        yield from ((where, rows) for rows in chats)


def _means_the_same(row: Row, turn: dict, chat: Chat) -> bool:
    """Says whether this tokenizer reads the ids as the texts that were saved beside them."""
    ids = row.paged_ids()
    if ids.min() < 0 or ids.max() >= chat.size:
        return False
    return (
        chat.text(row.prompt_ids, controls=True) == turn["prompt"] and chat.pieces(row.response_ids) == turn["tokens"]
    )
