"""The data folder: finding it, fetching WebShop's two files and tagging the titles' nouns."""

import json
import shlex
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from pcsd_jax.envs.downloads import download, hub_url
from pcsd_jax.envs.webshop.catalogue import (
    INSTRUCTIONS_FILE,
    PRODUCTS_FILE,
    Product,
    how_to_replace,
    prepare_command,
    read_json,
    read_products,
    strings,
)
from pcsd_jax.errors import UserError, cache_folder, user_path

NOUNS_FILE = "title_nouns.json"
SPACY_MODEL = "en_core_web_sm"
# The authors' own links to Google Drive are reported gone. These Hugging Face data sets hold copies of their files.
COPIES = (
    ("YWZBrandon/webshop-data", "ce990fff5aee388db2706f07820c578ab68e0453"),
    ("HongbangYuan/webshop", "0129d4a81dbdb827e76afd20a1e2c38b61098613"),
)
SHA256 = {
    PRODUCTS_FILE: "30a4765c3a327af72d9a9a95a6b2486d516f0fa1d3ecd83681901ce82a21b269",
    INSTRUCTIONS_FILE: "f88a36314a397b53b3d9c3fa5878e5f7b26d35019a51ec83fbedeca61a948f6f",
}


def prepared_folder(data_dir: str | Path) -> Path:
    """The folder, with its three files.

    The default folder is prepared on first use. If a folder that the user named lacks files, its path is more likely
    mistyped, so that is an error.
    """
    folder = _folder(data_dir)
    missing = _missing(folder)
    if missing and data_dir:
        raise UserError(
            f"{folder} lacks WebShop's {', '.join(missing)}. Check env.data_dir, or run {prepare_command(folder)}."
        )
    return prepare() if missing else folder


def prepare(data_dir: str | Path = "") -> Path:
    """Adds to the folder whichever of the three files it lacks, checks them, and returns the folder."""
    folder = _folder(data_dir)
    if _missing(folder):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / ".lock"):
                _add_missing_files(folder)
        except OSError as error:
            raise UserError(f"Cannot write to {folder}: {error}. Give another --data_dir.") from error
    read_nouns(folder, read_products(folder))
    return folder


def read_nouns(folder: Path, products: Mapping[str, Product]) -> dict[str, tuple[str, ...]]:
    path = folder / NOUNS_FILE
    nouns = read_json(path, dict)
    try:
        return {asin: strings(nouns.get(asin), f"the entry for {asin!r}") for asin in products}
    except ValueError as error:
        raise UserError(f"{path} does not fit the products: {error}. {how_to_replace(path)}") from error


def _folder(data_dir: str | Path) -> Path:
    return user_path(data_dir or cache_folder("webshop"))


def _missing(folder: Path) -> list[str]:
    try:
        return [name for name in (*SHA256, NOUNS_FILE) if not (folder / name).is_file()]
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error.strerror}. Check the path and its permissions.") from error


def _add_missing_files(folder: Path) -> None:
    # Another process may have done the work while this one waited for the lock.
    missing = _missing(folder)
    # The tagger is loaded first, so that a user who lacks it hears of that before any download.
    tagger = _load_tagger() if NOUNS_FILE in missing else None
    for name in SHA256:
        if name in missing:
            _download_from_any_copy(folder / name)
    if tagger is not None:
        _write_nouns(folder, tagger)


def _download_from_any_copy(target: Path) -> None:
    failures = []
    for dataset, revision in COPIES:
        try:
            download(hub_url(dataset, revision, target.name), target, SHA256[target.name])
            return
        except UserError as error:
            failures.append(str(error))
    advice = f"If you can get WebShop's {target.name} another way, save it as {target} and run this again."
    raise UserError("\n".join([*failures, advice]))


def _write_nouns(folder: Path, tagger: Any) -> None:
    products = read_products(folder)
    titles = tagger.pipe(product.title for product in products.values())
    nouns = {
        asin: [token.text.lower() for token in title if token.pos_ in ("NOUN", "PROPN")]
        for asin, title in zip(products, titles, strict=True)
    }
    # The file is finished elsewhere and then renamed, so that an interruption cannot leave half of it.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        finished = Path(scratch) / NOUNS_FILE
        finished.write_text(json.dumps(nouns), encoding="utf-8")
        finished.replace(folder / NOUNS_FILE)


def _load_tagger() -> Any:
    python = shlex.quote(sys.executable)
    get_model = f"{python} -m spacy download {SPACY_MODEL}"
    try:
        import spacy  # It takes seconds to import, and only preparing the data needs it.
    except ImportError as error:
        raise UserError(
            f"Tagging WebShop's titles needs spaCy ({error}). Run `{python} -m pip install spacy && {get_model}`."
        ) from error
    try:
        return spacy.load(SPACY_MODEL, exclude=["lemmatizer", "ner"])
    except OSError as error:
        raise UserError(
            f"Tagging WebShop's titles needs spaCy's model {SPACY_MODEL}. Run `{get_model}`, "
            f"or with conda `conda install -c conda-forge spacy-model-{SPACY_MODEL}`."
        ) from error
