"""The data folder: finding its files, and fetching the published questions."""

import shlex
import tempfile
from pathlib import Path

from filelock import FileLock

from pcsd_jax.envs.downloads import download, hub_url
from pcsd_jax.envs.search_qa.index import PassageIndex
from pcsd_jax.envs.search_qa.questions import as_json_line, read_questions
from pcsd_jax.envs.search_qa.records import find_file
from pcsd_jax.errors import UserError, cache_folder, command_line, user_path

DATASET = "PeterJinGo/nq_hotpotqa_train"
REVISION = "b7d80abfee334a7a91cb377544f09180d58b34f6"
# Split → the SHA-256 of its Parquet file at that revision.
SHA256 = {
    "train": "c3cc21e862a8469105de666101578cbff23cdc77e91a803cef102622c89cc4f6",
    "test": "30aa887b6d47e06e8c0f6f5307c88fe4e13461ac25a20ec0a5433ad7a4fe25dc",
}
SPLITS = tuple(SHA256)


def data_folder(data_dir: str | Path) -> Path:
    return user_path(data_dir or cache_folder("search_qa"))


def questions_file(data_dir: str | Path, split: str) -> Path:
    """The file of a split's questions.

    The default folder is filled on first use. If a folder that the user named lacks the file, its path is more likely
    mistyped, so that is an error.
    """
    folder = data_folder(data_dir)
    if not data_dir:
        _add_missing_questions(folder)
    if path := find_file(folder, split):
        return path
    raise UserError(
        f"{folder} has no {split}.jsonl or {split}.parquet. Check env.data_dir, or fetch the published questions with "
        f"`{command_line('prepare')} search_qa --data_dir={shlex.quote(str(folder))}`."
    )


def corpus_file(data_dir: str | Path) -> Path:
    folder = data_folder(data_dir)
    if path := find_file(folder, "corpus"):
        return path
    raise UserError(
        f"{folder} has no corpus.jsonl to search. Put one there, name another folder with --config.env.data_dir, or "
        "name a retrieval server with --config.env.retriever_url. See docs/search-qa.md."
    )


def prepare(data_dir: str | Path = "") -> Path:
    """Fetches the splits that the folder lacks, checks both, indexes any corpus, and returns the folder."""
    folder = data_folder(data_dir)
    _add_missing_questions(folder)
    for split in SPLITS:
        read_questions(questions_file(folder, split))
    if corpus := find_file(folder, "corpus"):
        PassageIndex(corpus)
    return folder


def _add_missing_questions(folder: Path) -> None:
    if all(find_file(folder, split) for split in SPLITS):
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            for split in SPLITS:
                # Another process may have fetched it while this one waited for the lock.
                if not find_file(folder, split):
                    _fetch_questions(folder, split)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error}. Free some space, or give another --data_dir.") from error


def _fetch_questions(folder: Path, split: str) -> None:
    """Only the questions, answers and sources are kept. Most of a published file is passages that we do not use."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".prepare-") as scratch:
        published = Path(scratch) / f"{split}.parquet"
        download(hub_url(DATASET, REVISION, published.name), published, SHA256[split])
        converted = published.with_suffix(".jsonl")
        converted.write_text("".join(map(as_json_line, read_questions(published))), encoding="utf-8")
        converted.replace(folder / converted.name)
