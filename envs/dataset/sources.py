"""Finds the rows that a field such as `env.train_data` names.

The `datasets` library says which files make up a split of a folder or of a hub data set. Our own reader reads them,
because that library turns a CSV cell such as 007 into a number.
"""

import functools
import glob
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast
from unittest import mock

from pcsd_jax.envs.rows import PlacedRows, is_columnar, read_rows
from pcsd_jax.errors import UserError, cache_folder, gist, user_path
from pcsd_jax.files import staged
from pcsd_jax.user_code import import_object, is_in_memory

DATA_ENDING = re.compile(r"(\.(jsonl?|csv|tsv|parquet|pq|arrow|feather|gz))+$")
_WITH_SPLIT = re.compile(r"(?P<place>[^:]+)(:(?P<subset>[^:/]+))?:(?P<split>[^:/]+)")
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>.+))?")
# By default `datasets` reports each load to a counter, asks the hub's viewer about it, and lists installed frameworks.
_REPORTING = ("HF_UPDATE_DOWNLOAD_COUNTS", "USE_PARQUET_EXPORT", "TORCH_AVAILABLE", "TF_AVAILABLE", "JAX_AVAILABLE")

log = logging.getLogger(__name__)


class Source:
    """A file, a pattern with *, a folder, a split of a folder or of a hub data set, or rows from Python."""

    def __init__(self, name: str) -> None:
        self.name, self.in_memory = name, is_in_memory(name)
        self.identity = name if self.in_memory else str(user_path(name).resolve())

    def rows(self) -> PlacedRows:
        if not self.in_memory:
            yield from ((f"{file}, {place}", row) for file in self.files for place, row in read_rows(file))
            return
        rows = import_object(self.name)
        if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
            raise UserError(f"The data is a {type(rows).__name__}. Give one split's Dataset, or a list of dicts.")
        if getattr(rows, "format", {}).get("type") not in (None, "custom"):  # It gives tensors or data frames.
            rows = cast(Any, rows).with_format(None)
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise UserError(f"Row {number} of the data is {row!r:.60}. Give a Dataset, or a list of dicts.")
            yield f"row {number} of the data", dict(row)

    @property
    def is_padded(self) -> bool:
        """Whether the rows come from Arrow, which gives each object in a column the keys of all the others."""
        return hasattr(import_object(self.name), "features") if self.in_memory else any(map(is_columnar, self.files))

    def digests(self) -> list[str]:
        if self.in_memory:
            return [hashlib.sha256(repr([row for _, row in self.rows()]).encode()).hexdigest()]
        return [_digest(file) for file in self.files]

    @functools.cached_property
    def files(self) -> list[Path]:
        if self.in_memory:
            return []
        path = user_path(self.name)
        if path.is_dir():
            _check_none_is_left_out(self.name, files := _split_files(self.name, None, None))
            return files
        if not path.exists() and (named := _WITH_SPLIT.fullmatch(self.name)):
            return _split_files(named["place"], named["subset"], named["split"])
        if not path.exists() and _HUB_NAME.fullmatch(self.name) and not path.parent.exists():
            raise UserError(f"{path} does not exist. For a data set on the hub, add its split, as in {path}:train.")
        pattern = glob.escape(str(path)).replace("[*]", "*")
        return sorted(map(Path, glob.glob(pattern))) or [path]


def sources_of(names: str | Path | Sequence[str | Path]) -> list[Source]:
    """A string holds names between commas, unless it is itself the name of a file."""
    if isinstance(names, str) and not glob.glob(glob.escape(str(user_path(names)))):
        is_list = re.fullmatch(r"\[.*\]|\(.*\)", names)  # verl's flags write several files as a Python list.
        names = [name.strip(" '\"" if is_list else " ") for name in (names[1:-1] if is_list else names).split(",")]
    return [Source(str(name)) for name in ([names] if isinstance(names, str | Path) else names) if name]


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _split_files(place: str, subset: str | None, split: str | None) -> list[Path]:
    """Returns the files of one split, and downloads them if `place` is on the hub."""
    import datasets  # It is large, and actors never need it.
    import huggingface_hub

    is_folder = user_path(place).is_dir()
    # The library cannot list a hub data set's files while it is offline, so the last list is kept.
    listing = cache_folder("datasets") / hashlib.sha256(repr((place, subset, split)).encode()).hexdigest()
    quiet = mock.patch.dict(vars(datasets.config), dict.fromkeys(_REPORTING, False))
    try:
        with quiet, mock.patch.object(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True):
            splits = _splits(place, subset)
            if split is None and len(splits) == 1:
                (split,) = splits
            if split not in splits:
                raise UserError(f"{place} has the splits {list(splits)}. Name one, as in {place}:{next(iter(splits))}.")
            files = [Path(file) if is_folder else _downloaded(file) for file in splits[split]]
    except UserError:
        raise
    except Exception as error:  # The library raises errors of many kinds.
        if listing.exists() and not is_folder:
            log.warning("Cannot load %s (%s), so the files of the last download are used.", place, gist(error))
            return [Path(file) for file in json.loads(listing.read_bytes())]
        raise UserError(
            f"Cannot load the data set {place} ({gist(error)}). Write FOLDER, FOLDER:SPLIT, OWNER/NAME:SPLIT or "
            "OWNER/NAME:SUBSET:SPLIT."
        ) from error
    if not is_folder:
        with staged(listing) as draft:
            draft.write_text(json.dumps(list(map(str, files))))
    log.info("The split %s of %s has %d files. The first is %s.", split, place, len(files), files[0])
    return files


def _splits(place: str, subset: str | None) -> dict[str, list[str]]:
    import datasets

    folder = user_path(place).absolute()
    if not folder.is_dir():
        if not (hub := _HUB_NAME.fullmatch(place)):
            raise FileNotFoundError("there is no such folder")
        return _data_files(datasets.load_dataset_builder(hub["name"], subset, revision=hub["revision"]))
    if _was_saved_to_disk(folder):
        saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
        parts = saved if isinstance(saved, dict) else {"train": saved}
        return {name: [file["filename"] for file in part.cache_files] for name, part in parts.items()}
    with tempfile.TemporaryDirectory() as scratch:  # The library would read a [ in the path as a pattern.
        links = shutil.copytree(folder, Path(scratch).resolve() / "data", copy_function=os.symlink)
        splits = _data_files(datasets.load_dataset_builder(str(links), subset))
        return {name: list(map(os.readlink, files)) for name, files in splits.items()}


def _check_none_is_left_out(place: str, files: list[Path]) -> None:
    """The library guesses splits from the files' names, and passes over those that fit none or have another format."""
    folder = user_path(place).absolute()
    found = [folder / x for x in glob.glob("**", root_dir=folder, recursive=True) if DATA_ENDING.search(x.lower())]
    if (others := sorted(x.name for x in set(found) - set(files))) and not _was_saved_to_disk(folder):
        raise UserError(
            f"{place} also has {others!r:.200}, which would be left out. Name the files, as in {place}/*.parquet."
        )


def _was_saved_to_disk(folder: Path) -> bool:
    return (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()


def _data_files(builder: Any) -> dict[str, list[str]]:
    if builder.name not in ("json", "csv", "parquet", "arrow"):
        raise ValueError("it has no JSON, CSV, Parquet or Arrow files within reach")
    return {str(name): list(files) for name, files in builder.config.data_files.items()}


def _downloaded(file: str) -> Path:
    import huggingface_hub

    found: Any = huggingface_hub.HfFileSystem().resolve_path(file)
    return Path(
        huggingface_hub.hf_hub_download(found.repo_id, found.path_in_repo, repo_type="dataset", revision=found.revision)
    )
