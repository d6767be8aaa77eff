"""The data folder: finding it, fetching WebShop's two files and tagging the titles' nouns."""

import json
import shlex
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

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
from pcsd_jax.errors import UserError
from pcsd_jax.paths import cache_folder, user_path

NOUNS_FILE = "title_nouns.json"
SPACY_MODEL = "en_core_web_sm"
SILENCE_SECONDS = 60.0  # after which a download is given up
# File → its address, from the original's set-up script, and its top-level JSON type.
SOURCES: dict[str, tuple[str, type]] = {
    PRODUCTS_FILE: ("https://drive.google.com/uc?id=1EgHdxQ_YxqIQlvvq5iKlCrkEKR6-j0Ib", list),
    INSTRUCTIONS_FILE: ("https://drive.google.com/uc?id=1IduG0xl544V_A_jv3tHXC0kyFi7PnyBu", dict),
}


def prepared_folder(data_dir: str | Path) -> Path:
    """Only the default folder is filled unasked: a named one that lacks files is likely a mistake."""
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
            with FileLock(folder / ".lock"), tempfile.TemporaryDirectory(dir=folder) as scratch:
                _fill(folder, Path(scratch))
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
        return [name for name in (*SOURCES, NOUNS_FILE) if not (folder / name).is_file()]
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error.strerror}. Check the path and its permissions.") from error


def _fill(folder: Path, scratch: Path) -> None:
    """Each file is finished in `scratch` and then renamed, so an interruption leaves no half of one."""
    missing = _missing(folder)  # another process may have done the work while we waited for the lock
    tagger = _load_tagger() if NOUNS_FILE in missing else None  # fails before any download
    for name in SOURCES:
        if name in missing:
            _download(scratch / name, folder)
            (scratch / name).replace(folder / name)
    if tagger is not None:
        products = read_products(folder)
        titles = tagger.pipe(product.title for product in products.values())
        nouns = {
            asin: [token.text.lower() for token in title if token.pos_ in ("NOUN", "PROPN")]
            for asin, title in zip(products, titles, strict=True)
        }
        (scratch / NOUNS_FILE).write_text(json.dumps(nouns), encoding="utf-8")
        (scratch / NOUNS_FILE).replace(folder / NOUNS_FILE)


def _download(target: Path, folder: Path) -> None:
    import gdown  # here, so that actors need not load it

    url, kind = SOURCES[target.name]
    advice = f"Try again later, or save {url} from a browser as {folder / target.name} and run this again."
    try:
        gdown.download(url, str(target), use_cookies=False, timeout=SILENCE_SECONDS)
    except Exception as error:  # gdown passes on the errors of several libraries
        raise UserError(f"Cannot download {target.name}: {str(error).strip()}\n{advice}") from error
    try:
        read_json(target, kind)
    except UserError as error:
        raise UserError(f"What was downloaded is not WebShop's {target.name}. {advice}") from error


def _load_tagger() -> Any:
    python = shlex.quote(sys.executable)
    get_model = f"{python} -m spacy download {SPACY_MODEL}"
    try:
        import spacy  # here, because it takes seconds and is needed once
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
